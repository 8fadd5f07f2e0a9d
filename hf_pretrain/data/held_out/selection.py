"""Choose held-out text by its hashes, so that the choice depends on nothing but the text."""

import numpy as np

from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from .copy_index import LONGEST_COPY, span_hashes
from .spans import Spans, as_spans

_MOST_DOCUMENTS = 10_000  # It bounds the size of a checkpoint's record.
_LEAST_PIECE = 32  # The filter finds no shorter passage within a document.
_SPARE = 64  # This many times the wanted text is kept in view during the search.


def piece_size(wanted: int, total: int) -> int:
    """A document is cut in pieces if it would be over half of the held-out text, unless all of that is short."""
    return max(wanted // (2 * LONGEST_COPY), min(total // 64, 512), _LEAST_PIECE)


def candidates(offsets: np.ndarray, piece: int) -> np.ndarray:
    """Rows of (start, stop): the documents, with a long one in pieces. No piece has its document's last token."""
    documents = np.column_stack([offsets[:-1], offsets[1:]])
    is_long = np.diff(offsets) > (LONGEST_COPY * piece or np.inf)
    starts = [np.arange(start, stop - piece, piece) for start, stop in documents[is_long]]
    return np.concatenate([documents[~is_long], *(np.column_stack([own, own + piece]) for own in starts)])


def propose(corpus: TokenCorpus, wanted: int, piece: int, separator: int | None) -> Spans:
    """About `wanted` tokens: the documents with the lowest hashes, in that order. Exact copies count toward it."""
    blocks = Blocks(corpus, separator)
    highest = np.uint64(min(2**64 * _SPARE * max(wanted, piece) // corpus.num_tokens, 2**64 - 1))
    found_hashes, found_spans = [], []
    for start, stop in blocks.spans():
        tokens, offsets = blocks.read(start, stop)
        spans = candidates(offsets, piece)
        hashes = span_hashes(tokens, spans).view(np.uint64)
        found_hashes.append(hashes[hashes <= highest])
        found_spans.append(start + spans[hashes <= highest])

    _, firsts, counts = np.unique(np.concatenate(found_hashes), return_index=True, return_counts=True)
    spans = np.concatenate(found_spans)[firsts]
    costs = counts * (spans[:, 1] - spans[:, 0])
    is_repeated_often = (counts > 1) & (2 * costs > wanted)  # These come last, or one could be all that is held out.
    order = np.argsort(costs * is_repeated_often, kind="stable")
    count = np.searchsorted(costs[order].cumsum() - costs[order] / 2, wanted)
    return as_spans(spans[order[: np.clip(count, 1, _MOST_DOCUMENTS)]])
