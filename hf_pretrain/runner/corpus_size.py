"""The size of the training data, from a sample, before any of it is prepared."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from ..storage import cached, digest, read_json, write_json
from ..text.reading.documents import Document, Documents, NamedInput
from ..text.reading.sample import sample_of
from ..text.tokenization.vocabulary import Vocabulary
from .corpora import Source

SAMPLE_CHARS, _DRY_RUN_CHARS = 2_000_000, 4_000_000
_TOKENIZED_CHARS, _PASSAGE_CHARS = 200_000, 2000


def estimate_tokens(source: Source, vocabulary: Vocabulary) -> int | None:
    """None for a dataset of unknown length. A prepared copy is not consulted: the cache must not change a run."""
    if not isinstance(source, Documents):
        return source.num_tokens

    def build(path: Path) -> None:
        documents, share = sample_of(source, SAMPLE_CHARS)
        texts = [document for document in documents if isinstance(document, str)]
        characters = sum(map(len, texts))
        passages = [text[at : at + _PASSAGE_CHARS] for text in texts for at in range(0, len(text), _PASSAGE_CHARS)]
        passages = passages[:: characters // _TOKENIZED_CHARS + 1]
        rate = len(vocabulary.encode(passages)[0]) / max(sum(map(len, passages)), 1)
        tokens = rate * characters + len(texts) + sum(map(len, documents)) - characters
        write_json(path, share and round(tokens / share))

    return read_json(cached(f"sizes/{digest(source.signature(), vocabulary.fingerprint())}", build))


class TextSample(NamedInput):
    """A dry run's stand-in for a text. `share` is how much of the text it holds, if that is known."""

    def __init__(self, source: Documents, characters: int) -> None:
        self._source, (self._documents, self.share) = source, sample_of(source, characters)
        self._fingerprint = digest(source.signature(), characters)  # As a `datasets` object has.

    def __iter__(self) -> Iterator[Document]:
        return iter(self._documents)

    def __str__(self) -> str:
        return str(self._source)


def sampled(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Text is replaced by a sample of it. Tokens stay as they are."""
    characters = _DRY_RUN_CHARS // max(len(sources), 1)
    texts = {name: source for name, source in sources.items() if isinstance(source, Documents)}
    return dict(sources) | {name: Documents([TextSample(text, characters)]) for name, text in texts.items()}


def sampled_share(source: Source) -> float | None:
    """For a value of `sampled`."""
    return cast(TextSample, source.sources[0]).share if isinstance(source, Documents) else 1
