"""The size of the training data, from a sample, before any of it is prepared."""

from pathlib import Path

from ...storage import cached, digest, read_json, write_json
from ...text.reading.documents import Documents
from ...text.reading.sample import sample_of
from ...text.tokenization.vocabulary import Vocabulary
from ..corpora import Source

SAMPLE_CHARS = 2_000_000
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
