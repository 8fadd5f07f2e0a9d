"""Tell which documents are copies, or near copies, of held-out ones."""

import itertools
from collections.abc import Sequence

import numpy as np
import xxhash

from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from .ngrams import NONE, NgramSet, distinct, ngram_hashes

_NGRAM = 10
_COPY_SHARE = 1 / 3  # Of a held-out document's n-grams. One edit in twelve tokens leaves that many intact.
_EXCERPT_SHARE = 1 / 2  # Of the other document's n-grams.
_MAX_OWNERS = 8  # An n-gram in more held-out documents than this is boilerplate, and is ignored.
LONGEST_COPY = 4  # A document this many times longer only quotes the held-out one.
_STOCK_PHRASE = 20  # In n-grams. Any text may quote a document that has fewer.
_LONGEST_DROPPED = 1 << 15  # In tokens, for a quote in it.


class CopyIndex:
    """The n-grams of the documents `tokens[offsets[i]:offsets[i + 1]]`. `weights` counts each one's own."""

    def __init__(self, tokens: np.ndarray, offsets: np.ndarray, separator: int | None) -> None:
        self._separator, self.sizes = -1 if separator is None else separator, np.diff(offsets)
        count, every = len(self.sizes), ngram_hashes(tokens, offsets, _NGRAM, self._separator)
        self._ngrams = NgramSet(every)
        positions, slots = self._ngrams.find(every)
        slots, owners = np.divmod(distinct(slots * count + np.repeat(np.arange(count), self.sizes)[positions]), count)
        distinctive = np.bincount(slots)[slots] <= _MAX_OWNERS
        self._owners = owners[distinctive]
        self._first_owners = offsets_of(np.bincount(slots[distinctive], minlength=len(self._ngrams.keys)))
        self.weights = np.bincount(self._owners, minlength=count)

    def copies(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pairs of a document among these, and the indexed one that it copies or quotes. And where n-grams match."""
        hashes = ngram_hashes(tokens, offsets, _NGRAM, self._separator)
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


class HeldOutFilter:
    """For data that is checked as it is read. `hashes` are of more documents, whose exact copies must stay out too."""

    def __init__(self, corpora: Sequence[TokenCorpus], hashes: Sequence[np.ndarray], separator: int | None) -> None:
        read = [Blocks(corpus, None).read(0, corpus.num_tokens) for corpus in corpora]
        tokens = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in read)])
        offsets = offsets_of([size for _, own in read for size in np.diff(own).tolist()])
        self._index, self._separator = CopyIndex(tokens, offsets, separator), separator
        self.hashes = set(np.concatenate([document_hashes(tokens, offsets), *hashes]).tolist())

    def divide(self, tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New offsets, and whether each document must stay out of training.

        It must if it is held out, copies one that is, or quotes more than a phrase of it. But a long document, or a
        piece of one, is cut around the quotes: in a file with no separators, it may be much of the corpus.
        """
        found = np.array([one in self.hashes for one in document_hashes(tokens, offsets).tolist()], np.bool_)
        if not len(found):
            return offsets, found
        tokens, sizes = tokens.astype(np.int64), np.diff(offsets)
        can_cut = (sizes > _LONGEST_DROPPED) | (tokens[offsets[1:] - 1] != self._separator)
        rows, owners, matches = self._index.copies(tokens, offsets)
        is_quote = sizes[rows] > LONGEST_COPY * self._index.sizes[owners]
        found[rows[~is_quote | (~can_cut[rows] & (self._index.weights[owners] >= _STOCK_PHRASE))]] = True
        if not can_cut.any():
            return offsets, found
        is_out = np.repeat(found, sizes) | (np.repeat(can_cut, sizes) & _quoted(matches, len(tokens)))
        offsets = np.union1d(offsets, np.flatnonzero(np.diff(is_out)) + 1)
        return offsets, is_out[offsets[:-1]]


def _quoted(matches: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` tokens, whether it is in a run of matching n-grams that is longer than a phrase."""
    ahead, depth = matches[_STOCK_PHRASE - 1 :], np.zeros(count + _NGRAM, np.int32)
    starts = matches[: len(ahead)][ahead - matches[: len(ahead)] < _STOCK_PHRASE]
    depth[starts] += 1
    depth[starts + _STOCK_PHRASE + _NGRAM - 1] -= 1
    return depth.cumsum()[:count] > 0


def document_hashes(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Checkpoints store them, to know the held-out documents in a corpus that has changed."""
    ids, edges = tokens.astype("<i4"), offsets.tolist()
    hashes = (xxhash.xxh3_64_intdigest(ids[start:stop].data) for start, stop in itertools.pairwise(edges))
    return np.fromiter(hashes, np.uint64, len(edges) - 1).view(np.int64)
