"""Find a run's held-out documents again in a corpus that has changed."""

import numpy as np

from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from .copy_index import document_hashes
from .selection import Spans


def hashes_in(corpus: TokenCorpus, spans: Spans, separator: int | None) -> np.ndarray:
    blocks = Blocks(corpus, separator)
    return np.concatenate([np.empty(0, np.int64), *(document_hashes(*blocks.read(*span)) for span in spans)])


def find_again(corpus: TokenCorpus, spans: Spans, hashes: np.ndarray | None, separator: int | None) -> Spans:
    """The first of the documents with each hash. `spans` are where they were, as they still are if text was appended.

    Older checkpoints have no `hashes`. Their spans count if each still begins and ends with a document.
    """
    blocks = Blocks(corpus, separator)
    if spans and spans[-1][1] <= corpus.num_tokens:
        if hashes is not None and np.array_equal(hashes_in(corpus, spans, separator), hashes):
            return spans
        edges = (edge for span in spans for edge in span if 0 < edge < corpus.num_tokens)
        if hashes is None and all(len(blocks.read(edge - 1, edge + 1)[1]) > 2 for edge in edges):
            return spans
    found: dict[int, tuple[int, int]] = {}
    for start, stop in blocks.spans() if hashes is not None and len(hashes) else ():
        tokens, offsets = blocks.read(start, stop)
        own = document_hashes(tokens, offsets)
        for number in np.flatnonzero(np.isin(own, np.asarray(hashes))).tolist():
            found.setdefault(int(own[number]), (start + int(offsets[number]), start + int(offsets[number + 1])))
    return sorted(found.values())
