"""Choose held-out text by its hashes, so that the choice depends on nothing but the text."""

from collections.abc import Iterator

import numpy as np

from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from .copy_index import LONGEST_COPY, NGRAM, span_hashes
from .ngrams import ngram_hashes
from .spans import Spans, as_spans

_MOST_DOCUMENTS = 10_000  # It bounds the size of a checkpoint's record.
_LEAST_PIECE = 32  # The filter finds no shorter passage within a document.
_MOST_PIECE = 1 << 15  # So any document that `Blocks` cuts is a long one.
_SPARE = 64  # This many times the wanted text is kept in view during the search.
_HASHES = 1 << 64


def piece_size(wanted: int, total: int) -> int:
    """A document is cut in pieces if it would be over half of the held-out text, unless all of that is short."""
    return min(max(wanted // (2 * LONGEST_COPY), min(total // 64, 512), _LEAST_PIECE), _MOST_PIECE)


def candidates(tokens: np.ndarray, offsets: np.ndarray, piece: int) -> np.ndarray:
    """Rows of (start, stop): the documents, with a long one in pieces. No piece has its document's last token."""
    documents = np.column_stack([offsets[:-1], offsets[1:]])
    is_long = np.diff(offsets) > (LONGEST_COPY * piece or np.inf)
    starts = [start + _piece_starts(tokens[start:stop], piece) for start, stop in documents[is_long]]
    return np.concatenate([documents[~is_long], *(np.column_stack([own, own + piece]) for own in starts)])


def _piece_starts(document: np.ndarray, piece: int) -> np.ndarray:
    """The text there decides, so an edit elsewhere in a book moves none. They are `piece` apart on average."""
    hashes = ngram_hashes(document.astype(np.int64), np.array([0, len(document)]), NGRAM, -1)
    starts = np.flatnonzero(hashes[: len(document) - piece] % np.uint64(piece) == 1)
    starts = starts[np.diff(starts, prepend=-piece) > piece // 16]  # Else a run of one token could have thousands.
    return starts if len(starts) else np.zeros(1, np.int64)


def candidates_in(corpus: TokenCorpus, piece: int, separator: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Block by block, their spans and their hashes. Each is read with a margin, so that its edges change nothing."""
    blocks = Blocks(corpus, separator)
    margin = (LONGEST_COPY + 1) * piece
    for start, stop in blocks.spans():
        first = max(start - margin, 0)
        tokens, offsets = blocks.read(first, min(stop + margin, corpus.num_tokens))
        spans = candidates(tokens, offsets, piece)
        spans = spans[(start <= first + spans[:, 0]) & (first + spans[:, 0] < stop)]
        yield first + spans, span_hashes(tokens, spans)


def propose(corpus: TokenCorpus, wanted: int, piece: int, separator: int | None) -> Spans:
    """About `wanted` tokens: the documents with the lowest hashes, in that order. Exact copies count toward it."""

    def up_to(highest: int) -> tuple[np.ndarray, np.ndarray]:
        found = []
        for spans, hashes in candidates_in(corpus, piece, separator):
            is_low = hashes.view(np.uint64) <= np.uint64(min(highest, _HASHES - 1))
            found.append((spans[is_low], hashes.view(np.uint64)[is_low]))
        return np.concatenate([spans for spans, _ in found]), np.concatenate([hashes for _, hashes in found])

    spans, hashes = up_to(_HASHES * _SPARE * max(wanted, piece) // corpus.num_tokens)
    if not len(spans):  # The corpus repeats a few documents.
        spans, hashes = up_to(_HASHES)
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    spans = spans[firsts]
    costs = counts * (spans[:, 1] - spans[:, 0])
    is_repeated_often = (counts > 1) & (2 * costs > wanted)  # These come last, or one could be all that is held out.
    order = np.argsort(costs * is_repeated_often, kind="stable")
    count = np.searchsorted(costs[order].cumsum() - costs[order] / 2, wanted)
    return as_spans(_without_overlaps(spans[order[: np.clip(count, 1, _MOST_DOCUMENTS)]]))


def _without_overlaps(spans: np.ndarray) -> np.ndarray:
    by_place = np.argsort(spans[:, 0])
    begins_inside_another = spans[by_place[1:], 0] < spans[by_place[:-1], 1]
    return np.delete(spans, by_place[1:][begins_inside_another], axis=0)
