"""Tell which documents are copies, or near copies, of held-out ones."""

import numpy as np
import xxhash

from ...text.tokenization.vocabulary import offsets_of
from .ngrams import NONE, NgramSet, distinct, ngram_hashes

NGRAM = 10
_COPY_SHARE = 1 / 3  # Of a held-out document's n-grams. One edit in twelve tokens leaves that many intact.
_EXCERPT_SHARE = 1 / 2  # Of the other document's n-grams.
_MAX_OWNERS = 8  # An n-gram in more held-out documents than this is boilerplate, and is ignored.
LONGEST_COPY = 4  # A document this many times longer only quotes the held-out one.


class CopyIndex:
    """The n-grams of the documents `tokens[offsets[i]:offsets[i + 1]]`. `weights` counts each one's own."""

    def __init__(self, tokens: np.ndarray, offsets: np.ndarray, separator: int | None) -> None:
        self._separator, self.sizes = -1 if separator is None else separator, np.diff(offsets)
        count, every = len(self.sizes), ngram_hashes(tokens, offsets, NGRAM, self._separator)
        self._ngrams = NgramSet(every)
        positions, slots = self._ngrams.find(every)
        slots, owners = np.divmod(distinct(slots * count + np.repeat(np.arange(count), self.sizes)[positions]), count)
        distinctive = np.bincount(slots)[slots] <= _MAX_OWNERS
        self._owners = owners[distinctive]
        self._first_owners = offsets_of(np.bincount(slots[distinctive], minlength=len(self._ngrams.keys)))
        self.weights = np.bincount(self._owners, minlength=count)

    def copies(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pairs of a document among these, and the indexed one that it copies or quotes. And where n-grams match."""
        hashes = ngram_hashes(tokens, offsets, NGRAM, self._separator)
        positions, slots = self._ngrams.find(hashes)
        rows = np.searchsorted(offsets, positions, "right") - 1
        rows, slots = np.divmod(distinct(rows * len(self._ngrams.keys) + slots), len(self._ngrams.keys))
        firsts, counts = self._first_owners[slots], self._first_owners[slots + 1] - self._first_owners[slots]
        owners = self._owners[np.repeat(firsts - offsets_of(counts)[:-1], counts) + np.arange(counts.sum())]
        pairs, shared = np.unique(np.repeat(rows, counts) * len(self.sizes) + owners, return_counts=True)
        rows, owners = np.divmod(pairs, len(self.sizes))
        ngram_counts = np.add.reduceat(hashes != NONE, offsets[:-1], dtype=np.int64)
        is_copy = (shared >= _COPY_SHARE * self.weights[owners]) | (shared >= _EXCERPT_SHARE * ngram_counts[rows])
        return rows[is_copy], owners[is_copy], positions


def document_hashes(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Checkpoints store them, to know the held-out documents in a corpus that has changed."""
    return span_hashes(tokens, np.column_stack([offsets[:-1], offsets[1:]]))


def span_hashes(tokens: np.ndarray, spans: np.ndarray) -> np.ndarray:
    ids = tokens.astype("<i4")
    hashes = (xxhash.xxh3_64_intdigest(ids[start:stop].data) for start, stop in spans.tolist())
    return np.fromiter(hashes, np.uint64, len(spans)).view(np.int64)
