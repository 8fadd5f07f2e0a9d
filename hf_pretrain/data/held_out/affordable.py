"""Keep the filter from taking much of a corpus, as it would if its documents all follow one template.

A proposed document with too many near copies is trained on instead. One that must be held out becomes *common*: only
its exact copies leave training, and the overlap that is measured later tells the rest.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...text.tokenization.vocabulary import offsets_of
from ..corpus.token_corpus import TokenCorpus
from .copy_index import LONGEST_COPY, CopyIndex, document_hashes
from .filter import Passages, each_block, is_among
from .ngrams import distinct

_FREE_COPIES = 2  # Of a document that must be held out. A validation file may well be an edited part of the corpus.


class Searched(NamedTuple):
    """A training corpus, or a sample of it, which may lose the share `allowed` to near copies."""

    corpus: TokenCorpus
    allowed: float
    was_trained_on: bool


@dataclasses.dataclass
class Proposal:
    """Unless it `is_fixed`, only the passages that end up `indexed` are held out. Otherwise the rest are common."""

    passages: Passages
    is_fixed: bool

    def __post_init__(self) -> None:
        self.indexed = np.ones(len(self.passages.sizes), np.bool_)
        self.was_trained_on = False


class _Findings(NamedTuple):
    """For each passage."""

    is_costly: np.ndarray
    is_quoted: np.ndarray  # By a much longer document, or, as boilerplate, by the other passages.
    was_trained_on: np.ndarray


def settle(
    proposals: Sequence[Proposal], settled: Passages, earlier: np.ndarray, corpora: Sequence[Searched], end: int | None
) -> None:
    """Decide on the `proposals`. The filter has the `settled` passages too, and has long had the hashes `earlier`.

    What counts as boilerplate depends on all the passages in the index, so the search goes on until none leaves it.
    """
    has_changed = True
    while has_changed:
        parts = [proposal.passages.only(proposal.indexed) for proposal in proposals]
        exact = [proposal.passages.hashes for proposal in proposals if proposal.is_fixed]
        counts = [len(part.sizes) for part in parts]
        is_fixed = np.repeat([proposal.is_fixed for proposal in proposals], counts)
        found = _examine(Passages.together([*parts, settled]), is_fixed, exact, distinct(earlier), corpora, end)
        leaves = found.is_costly | (~is_fixed & (found.is_quoted | found.was_trained_on))
        has_changed = bool(leaves.any())
        for proposal, first, count in zip(proposals, offsets_of(counts), counts, strict=False):
            own = slice(first, first + count)
            proposal.was_trained_on |= proposal.is_fixed and bool(found.was_trained_on[own].any())
            proposal.indexed[proposal.indexed.copy()] = ~leaves[own]
            if not (proposal.is_fixed or proposal.indexed.any()):  # A corpus must hold something out.
                proposal.is_fixed = True
                proposal.indexed[:] = True


def _examine(
    passages: Passages,
    is_fixed: np.ndarray,
    exact: Sequence[np.ndarray],
    earlier: np.ndarray,
    corpora: Sequence[Searched],
    end: int | None,
) -> _Findings:
    """The findings for the first `len(is_fixed)` of the `passages`."""
    index = CopyIndex(passages.tokens, offsets_of(passages.sizes), end)
    count = len(is_fixed)
    going = distinct(np.concatenate([passages.hashes, earlier, *exact]))

    def pairs(tokens: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        rows, owners, _ = index.copies(tokens, offsets)
        rows, owners = rows[owners < count], owners[owners < count]
        return owners, np.diff(offsets)[rows], document_hashes(tokens, offsets)[rows]

    own_sizes = passages.sizes[:count]
    found = _Findings(np.zeros(count, np.bool_), index.weights[:count] == 0, np.zeros(count, np.bool_))
    for corpus, allowed, was_trained_on in corpora:
        costs = np.zeros(count)
        for _, (owners, sizes, hashes) in each_block(corpus, end, pairs):
            is_quote = sizes > LONGEST_COPY * own_sizes[owners]
            is_cut_out = is_quote & passages.is_cut_out[owners]
            lost = np.where(is_cut_out, own_sizes[owners], sizes) * ~is_among(hashes, going)
            costs += np.bincount(owners, lost, count)
            found.is_quoted[owners[is_quote & ~is_cut_out]] = True
            if was_trained_on:
                is_new = ~is_among(hashes, earlier) & ~is_among(passages.hashes[owners], earlier)
                found.was_trained_on[owners[is_new]] = True
        is_free = costs <= own_sizes * np.where(is_fixed, _FREE_COPIES, passages.is_cut_out[:count])
        order = np.lexsort((passages.hashes[:count], costs / own_sizes))  # The cheapest first.
        order = order[~is_free[order]]
        found.is_costly[order[costs[order].cumsum() > allowed * corpus.num_tokens]] = True
    return found
