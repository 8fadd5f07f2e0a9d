"""Measure how much of each evaluation row also occurs in the training data."""

from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from ...text.tokenization.vocabulary import concatenate
from ..corpus.concatenated import ConcatenatedTokens, document_offsets
from ..workers import available_cores, ordered_map
from .ngrams import NgramSet, distinct, ngram_hashes

_NGRAM = 20
_BLOCK = 1 << 20


def seen_tokens(
    rows: Sequence[np.ndarray], training: Sequence[ConcatenatedTokens], separator: int | None
) -> np.ndarray:
    """For each row, how many of its tokens lie in a 20-gram, or a shorter document, that `training` has."""
    end = -1 if separator is None else separator
    tokens, offsets = concatenate(rows)
    pieces = np.union1d(offsets, np.flatnonzero(tokens == end) + 1)
    whole = offsets[[0, -1]]  # An n-gram may continue in the next row, so a short last row is found too.
    across, within = ngram_hashes(tokens, whole, _NGRAM, -1), _short_documents(tokens, pieces, end)
    ngrams = NgramSet(np.concatenate([across, within]))

    def search(task: tuple[int, int]) -> np.ndarray:
        source, start = training[task[0]], task[1]
        first = max(start - _NGRAM - 1, 0)  # Blocks overlap, so that each n-gram and short document fits in one.
        ids, levels = source.read(first, min(start + _BLOCK, source.length) - first)
        edges = document_offsets(ids, levels, separator)
        edges = edges[(first > 0) : len(edges) - (start + _BLOCK < source.length)]
        hashes = ngram_hashes(ids, np.array([0, len(ids)]), _NGRAM, -1), _short_documents(ids, edges, end)
        return distinct(ngrams.find(np.concatenate([hashes[0], hashes[1][edges[:-1]]]))[1])

    tasks = [(number, start) for number, source in enumerate(training) for start in range(0, source.length, _BLOCK)]
    seen = np.zeros(len(ngrams.keys), np.bool_)
    results = ordered_map(search, tasks, available_cores() if len(tasks) > 16 + len(training) else 1)
    for slots in tqdm(results, "Checking the evaluation rows", len(tasks), unit="M tokens", delay=2):
        seen[slots] = True

    depth = np.zeros(len(tokens) + 1, np.int64)
    for hashes, edges in ((across, whole), (within, pieces)):
        positions, slots = ngrams.find(hashes)
        starts = positions[seen[slots]]
        depth[starts] += 1
        np.subtract.at(depth, np.minimum(starts + _NGRAM, edges[np.searchsorted(edges, starts, "right")]), 1)
    covered = np.append(0, np.cumsum(depth.cumsum()[:-1] > 0))
    return covered[offsets[1:]] - covered[offsets[:-1]]


def _short_documents(tokens: np.ndarray, offsets: np.ndarray, separator: int) -> np.ndarray:
    """Hashes as from `ngram_hashes`, for the documents that are shorter than an n-gram."""
    hashes = np.zeros(len(tokens), np.uint64)
    short = np.flatnonzero(np.diff(offsets) <= _NGRAM)
    if len(short):
        hashes[offsets[short]] = ngram_hashes(tokens, offsets, _NGRAM, separator)[offsets[short]]
    return hashes
