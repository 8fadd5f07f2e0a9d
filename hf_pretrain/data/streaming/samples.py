"""The documents that a streamed corpus holds out, and a sample for statistics. Both are read again at a resume."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...interfaces import Json
from ...rng import make_key
from ...storage import cached, digest, pack_numbers, read_json, unpack_numbers, write_json
from ...text.reading.documents import Document
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..held_out.copy_index import document_hashes
from ..prepare.batches import batches_of
from ..prepare.shards import Tokenized
from .sources import Counts, StreamSource, flattened, in_threads, size_of
from .stored import joined, only, store
from .stretches import Stretch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHOICE = "choice.json"
_MOVED_DOCUMENTS = 1000  # How much further a changed file is searched.


def stored_sample(source: StreamSource, tokenizer: "PreTrainedTokenizerBase", size: int) -> Path:
    def build(folder: Path) -> None:
        store(folder, _tokenized(source, tokenizer, _about(source.sample(size), size)), source.is_segmented)

    return cached(f"samples/{digest(identity_of(source, tokenizer), size)}", build)


def hold_out(source: StreamSource, tokenizer: "PreTrainedTokenizerBase", size: int) -> tuple[Path, Json]:
    """The stored documents, and the record by which `find_held_out` finds them again. It holds none of their text."""

    def build(folder: Path) -> None:
        sample = source.sample(size)
        documents = _distinct(_tokenized(source, tokenizer, _about(sample, size)))
        places = [
            [source.names[one.files[0]], source.names[one.files[-1]], one.start, one.stop, len(read)]
            for one, read in sample.items()
        ]
        store(folder, documents, source.is_segmented)
        write_json(folder / _CHOICE, {"places": places, "documents": pack_numbers(_hashes(documents))})

    identity = identity_of(source, tokenizer)
    folder = cached(f"samples/{(key := digest(identity, size, 'held out'))}", build)
    return folder, read_json(folder / _CHOICE) | {"pins": digest(source.pins), "cache": [identity, key]}


def find_held_out(source: StreamSource, tokenizer: "PreTrainedTokenizerBase", record: Json) -> Path:
    """Those of the recorded documents that the files still have, near where they were."""
    paths, numbers = list(source.sizes), {name: number for number, name in enumerate(source.names.values())}
    further = 0 if record["pins"] == digest(source.pins) else _MOVED_DOCUMENTS

    def read(place: tuple[str, str, int, int | None, int]) -> list[Document]:
        first, last, start, stop, count = place
        number = numbers.get(first, 0 if len(paths) == 1 else None)  # A single file may have a new name.
        if number is None or start > source.sizes[paths[number]]:
            return []
        files = paths[number : max(numbers.get(last, 0), number) + 1]
        return list(itertools.islice(source.read(Stretch(tuple(files), start, stop), Counts()), count + further))

    def build(folder: Path) -> None:
        documents = _distinct(_tokenized(source, tokenizer, list(itertools.chain(*in_threads(read, record["places"])))))
        is_held_out = np.isin(_hashes(documents), unpack_numbers(record["documents"]))
        store(folder, only(documents, is_held_out), source.is_segmented)
        write_json(folder / _CHOICE, {name: record[name] for name in ("places", "documents")})

    identity, (first_identity, first_key) = identity_of(source, tokenizer), record["cache"]
    return cached(f"samples/{first_key if identity == first_identity else digest(identity, record)}", build)


def identity_of(source: StreamSource, tokenizer: "PreTrainedTokenizerBase") -> str:
    """A cache key for the source's tokens."""
    vocabulary = Vocabulary.of(tokenizer)
    return digest(source.cache_key, vocabulary.fingerprint(), vocabulary.spec)


def _about(sample: dict[Stretch, list[Document]], size: int) -> list[Document]:
    """Each stretch gives a document, even if that is a book. So some may have to go, though never all."""
    turns = [(turn, make_key(place)) for place, read in enumerate(sample.values()) for turn in range(len(read))]
    documents, chosen, room = flattened(sample), [], 1.5 * size
    for number in sorted(range(len(documents)), key=turns.__getitem__):
        if (own := size_of(documents[number])) <= room:
            chosen.append(number)
            room -= own
    return [documents[number] for number in sorted(chosen)] or sorted(documents, key=size_of)[:1]


def _tokenized(source: StreamSource, tokenizer: "PreTrainedTokenizerBase", documents: Sequence[Document]) -> Tokenized:
    encode = source.encoder(tokenizer)
    tokenized = joined([encode(batch, Counts()) for batch in batches_of(documents)])
    return only(tokenized, tokenized.lengths > 0)


def _distinct(documents: Tokenized) -> Tokenized:
    is_first = np.zeros(len(documents.lengths), np.bool_)
    is_first[np.unique(_hashes(documents), return_index=True)[1]] = True
    return only(documents, is_first)


def _hashes(documents: Tokenized) -> np.ndarray:
    return document_hashes(documents.tokens, offsets_of(documents.lengths))
