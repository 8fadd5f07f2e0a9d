"""Measure how much of each evaluation row also occurs in the training data."""

from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from ...text.tokenization.vocabulary import concatenate
from ..corpus.blocks import document_offsets
from ..corpus.concatenated import ConcatenatedTokens
from ..workers import available_cores, ordered_map
from .ngrams import RunSet, run_hashes

RUN = 20
_BLOCK = 1 << 20


def seen_tokens(
    rows: Sequence[np.ndarray], training: Sequence[ConcatenatedTokens], separator: int | None
) -> np.ndarray:
    """For each row, how many of its tokens lie in a run of 20 that `training` has, or in a shorter document of it."""
    end = -1 if separator is None else separator
    tokens, offsets = concatenate(rows)
    pieces = np.union1d(offsets, np.flatnonzero(tokens == end) + 1)
    whole = offsets[[0, -1]]  # A run may go on in the next row, which lets a short last row be found too.
    across, within = run_hashes(tokens, whole, RUN, -1), _short_documents(tokens, pieces, end)
    runs = RunSet(np.concatenate([across, within]))

    def search(task: tuple[int, int]) -> np.ndarray:
        source, start = training[task[0]], task[1]
        first = max(start - RUN - 1, 0)  # Blocks overlap, so that every run and short document is whole in one.
        ids, levels = source.read(first, min(start + _BLOCK, source.length) - first)
        edges = document_offsets(ids, levels, separator)
        edges = edges[(first > 0) : len(edges) - (start + _BLOCK < source.length)]
        hashes = run_hashes(ids, np.array([0, len(ids)]), RUN, -1), _short_documents(ids, edges, end)
        return np.unique(runs.find(np.concatenate([hashes[0], hashes[1][edges[:-1]]]))[1])

    tasks = [(number, start) for number, source in enumerate(training) for start in range(0, source.length, _BLOCK)]
    seen = np.zeros(len(runs.keys), np.bool_)
    results = ordered_map(search, tasks, available_cores() if len(tasks) > 16 + len(training) else 1)
    for slots in tqdm(results, "Checking the evaluation rows", len(tasks), unit="M tokens", delay=2):
        seen[slots] = True

    depth = np.zeros(len(tokens) + 1, np.int64)
    for hashes, edges in ((across, whole), (within, pieces)):
        positions, slots = runs.find(hashes)
        starts = positions[seen[slots]]
        depth[starts] += 1
        np.subtract.at(depth, np.minimum(starts + RUN, edges[np.searchsorted(edges, starts, "right")]), 1)
    covered = np.append(0, np.cumsum(depth.cumsum()[:-1] > 0))
    return covered[offsets[1:]] - covered[offsets[:-1]]


def _short_documents(tokens: np.ndarray, offsets: np.ndarray, separator: int) -> np.ndarray:
    """Hashes as from `run_hashes`, for the documents that are too short for a run."""
    hashes = np.zeros(len(tokens), np.uint64)
    short = np.flatnonzero(np.diff(offsets) <= RUN)
    if len(short):
        hashes[offsets[short]] = run_hashes(tokens, offsets, RUN, separator)[offsets[short]]
    return hashes
