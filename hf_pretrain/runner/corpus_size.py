"""The size of the training data, from a sample, before any of it is prepared."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..data.corpus.token_corpus import open_corpus
from ..data.corpus.token_files import TokenFiles
from ..data.streaming.sources import flattened, size_of
from ..data.streaming.text import TextSource
from ..remote.paths import RemotePath
from ..storage import cached, digest, read_json, write_json
from ..text.reading.documents import Document, Documents
from ..text.reading.records import NamedInput
from ..text.reading.sample import sample_of
from ..text.tokenization.vocabulary import Vocabulary
from .corpora import SCANNED_BYTES
from .sources import Source

SAMPLE_CHARS, _DRY_RUN_CHARS = 2_000_000, 4_000_000
_TOKENIZED_CHARS, _PASSAGE_CHARS = 200_000, 2000
_LEARNT_BYTES, _LONG_PASS_BYTES = 1 << 25, 1 << 30


def estimate_tokens(source: Source, vocabulary: Vocabulary) -> int | None:
    """None for a dataset of unknown length. A prepared copy is not consulted: the cache must not change a run."""
    if isinstance(source, TokenFiles):
        size, largest = sum(source.sizes.values()), max(source.sizes, key=source.sizes.__getitem__, default=None)
        if largest is None or (size <= SCANNED_BYTES and not source.is_remote):
            return open_corpus(source).num_tokens
        return size * source.open(largest).tokens.length // max(source.sizes[largest], 1)
    sample = TextSample(source, SAMPLE_CHARS)

    def build(path: Path) -> None:
        documents, share = list(sample), sample.share
        texts = [document for document in documents if isinstance(document, str)]
        characters = sum(map(len, texts))
        passages = [text[at : at + _PASSAGE_CHARS] for text in texts for at in range(0, len(text), _PASSAGE_CHARS)]
        passages = passages[:: characters // _TOKENIZED_CHARS + 1]
        rate = len(vocabulary.encode(passages)[0]) / max(sum(map(len, passages)), 1)
        tokens = rate * characters + len(texts) + sum(map(len, documents)) - characters
        write_json(path, share and round(tokens / share))

    return read_json(cached(f"sizes/{digest(sample._fingerprint, vocabulary.fingerprint())}", build))


class TextSample(NamedInput):
    """About `size` characters of a text, or bytes of a large or remote one. It is read when it is first used."""

    def __init__(self, source: Documents, size: int) -> None:
        self._source, self._size = source, size
        self._streamed = TextSource(source) if _is_costly(source, SCANNED_BYTES) else None
        key = self._streamed.cache_key if self._streamed else source.signature()
        self._fingerprint = digest(key, size)  # As a `datasets` object has.

    @property
    def share(self) -> float | None:
        """How much of the text it holds, if that is known."""
        return self._read[1]

    @functools.cached_property
    def _read(self) -> tuple[list[Document], float | None]:
        if self._streamed is None:
            return sample_of(self._source, self._size)
        documents = flattened(self._streamed.sample(self._size))
        return documents, min(sum(map(size_of, documents)) / max(self._streamed.size, 1), 1)

    def __iter__(self) -> Iterator[Document]:
        return iter(self._read[0])

    def __str__(self) -> str:
        return str(self._source)


def to_learn_from(texts: Sequence[Documents], streaming: bool) -> list[Documents]:
    """For a tokenizer: the texts, or samples in proportion to their sizes where a pass would take long."""
    if not any(_is_costly(text, SCANNED_BYTES if streaming else _LONG_PASS_BYTES) for text in texts):
        return list(texts)
    sizes = [sum(path.stat().st_size for path in text.files) for text in texts]
    shares = (max(size / max(sum(sizes), 1), 0.01) for size in sizes)
    return [
        Documents([TextSample(text, round(_LEARNT_BYTES * share))]) for text, share in zip(texts, shares, strict=True)
    ]


def _is_costly(text: Documents, size: int) -> bool:
    """Whether it is all in files, and those are at a URL or larger than `size`."""
    if len(text.files) < len(text.sources) or text.options.max_documents:
        return False
    return (
        any(isinstance(path, RemotePath) for path in text.files)
        or sum(path.stat().st_size for path in text.files) > size
    )


def sampled(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Text is replaced by a sample of it. Tokens stay as they are."""
    characters = _DRY_RUN_CHARS // max(len(sources), 1)
    texts = {name: source for name, source in sources.items() if isinstance(source, Documents)}
    return dict(sources) | {name: Documents([TextSample(text, characters)]) for name, text in texts.items()}


def sampled_share(source: Source) -> float | None:
    """How much of its corpus a source holds."""
    first = source.sources[0] if isinstance(source, Documents) else None
    return first.share if isinstance(first, TextSample) else 1
