"""The size of the training data, from a sample, before any of it is prepared."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import cast

from ..data.corpus.token_corpus import open_corpus
from ..data.corpus.token_files import TokenFiles
from ..data.streaming.sources import first_documents
from ..data.streaming.text import TextSource
from ..remote.paths import RemotePath
from ..storage import cached, digest, read_json, write_json
from ..text.lots import sample_passages
from ..text.reading.documents import Document, Documents
from ..text.reading.records import NamedInput
from ..text.tokenization.vocabulary import Vocabulary
from .corpora import SCANNED_BYTES
from .sources import Source

SAMPLE_BYTES, _DRY_RUN_BYTES = 2_000_000, 8_000_000
_TOKENIZED_CHARS = 200_000
_LEARNT_BYTES, _LONG_PASS_BYTES = 1 << 25, 1 << 30


def estimate_tokens(source: Source, vocabulary: Vocabulary | None) -> int | None:
    """None for a dataset of unknown length. A prepared copy is not consulted: the cache must not change a run.

    With no `vocabulary` yet, a token counts as 4 bytes of text.
    """
    if isinstance(source, TokenFiles):
        size, largest = sum(source.sizes.values()), max(source.sizes, key=source.sizes.__getitem__, default=None)
        if largest is None or (size <= SCANNED_BYTES and not source.is_remote):
            return open_corpus(source).num_tokens
        return size * source.open(largest).tokens.length // max(source.sizes[largest], 1)
    sample = TextSample(source, SAMPLE_BYTES)

    def build(path: Path) -> None:
        documents, share = list(sample), sample.share
        texts = [document for document in documents if isinstance(document, str)]
        characters = sum(map(len, texts))
        passages = sample_passages(texts, _TOKENIZED_CHARS)
        count = len("".join(passages).encode()) / 4 if vocabulary is None else len(vocabulary.encode(passages)[0])
        rate = count / max(sum(map(len, passages)), 1)
        tokens = rate * characters + len(texts) + sum(map(len, documents)) - characters
        write_json(path, share and round(tokens / share))

    return read_json(cached(f"sizes/{digest(sample._fingerprint, vocabulary and vocabulary.fingerprint())}", build))


class TextSample(NamedInput):
    """About `size` bytes of a text. It is read when it is first used."""

    def __init__(self, source: Documents, size: int) -> None:
        self._source, self._size = source, size
        self._files = TextSource(source) if _is_in_files(source) else None
        key = self._files.cache_key if self._files else source.signature()
        self._fingerprint = digest(key, size, "by its share of the text")  # As a `datasets` object has.

    @property
    def share(self) -> float | None:
        """How much of the text it holds, if that is known."""
        return self._read[1]

    @functools.cached_property
    def _read(self) -> tuple[list[Document], float | None]:
        if self._files is None:
            return self._start()
        sample = self._files.sample(self._size)
        return sample.documents, self._files.share_of(sample)

    def _start(self) -> tuple[list[Document], float | None]:
        """Of a dataset, or of text that ends after `max_documents`."""
        source = self._source
        documents = (one for chunk in source.chunks(slice(None)) for one in source.read(chunk, collections.Counter()))
        read = first_documents(documents, self._size)
        if next(documents, None) is None:
            return read, 1.0
        lengths = [len(cast(Sized, one)) for one in source.sources if isinstance(one, Sized)]
        total = source.options.max_documents or (sum(lengths) if len(lengths) == len(source.sources) else None)
        return read, total and len(read) / total

    def __iter__(self) -> Iterator[Document]:
        return iter(self._read[0])

    def __str__(self) -> str:
        return str(self._source)


def to_learn_from(texts: Sequence[Documents], streaming: bool) -> list[Documents]:
    """For a tokenizer: the texts, or samples in proportion to their sizes where a pass would take long."""
    sizes = [TextSource(text).size if _is_in_files(text) else 0 for text in texts]
    is_remote = any(isinstance(path, RemotePath) for text in texts for path in text.files)
    if sum(sizes) <= _LONG_PASS_BYTES and not (streaming or is_remote):
        return list(texts)
    # A small corpus gives at least a hundredth, and a dataset of unknown size as much as an average one.
    shares = [max(size / sum(sizes), 0.01) if size else 1 / len(texts) for size in sizes]
    return [
        Documents([TextSample(text, round(_LEARNT_BYTES * share))]) for text, share in zip(texts, shares, strict=True)
    ]


def _is_in_files(text: Documents) -> bool:
    return len(text.files) == len(text.sources) and not text.options.max_documents


def sampled(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Text is replaced by a sample of it. Tokens stay as they are."""
    size = _DRY_RUN_BYTES // max(len(sources), 1)
    texts = {name: source for name, source in sources.items() if isinstance(source, Documents)}
    return dict(sources) | {name: Documents([TextSample(text, size)]) for name, text in texts.items()}


def sampled_share(source: Source) -> float | None:
    """How much of its corpus a source holds."""
    first = source.sources[0] if isinstance(source, Documents) else None
    return first.share if isinstance(first, TextSample) else 1
