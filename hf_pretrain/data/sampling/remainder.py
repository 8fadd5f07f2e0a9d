"""Go on in the middle of an epoch with windows of another length, and repeat no text.

The unseen text lies in stretches between the old windows that were drawn. The epoch's remaining rows are made of those
stretches, in the corpus's order. Later epochs have ordinary windows.
"""

import numpy as np

from ...text.segmentation.boundaries import DOCUMENT
from ..corpus.concatenated import locate
from .sample import Rows
from .stream import shuffled
from .windows import MemmapDataset

# For each earlier length of the windows, oldest first: the capacity, and the draw at which it ended.
Cuts = list[list[int]]


class RemainingWindows(MemmapDataset):
    """`windows`, but for the epoch in which `earlier` ended after `draws` draws.

    The draws from `first_draw` to `end_draw` give the rest of that epoch, of which the share `seen` was drawn before.
    `key` is that of the shuffle.
    """

    def __init__(self, windows: MemmapDataset, earlier: MemmapDataset, draws: int, key: int) -> None:
        vars(self).update(vars(windows))
        self._epoch = draws // len(earlier)
        starts, lengths, _ = earlier.stretches(*_rest_of_epoch(key, draws, len(earlier)))
        order = np.argsort(starts % self.num_tokens)
        starts, lengths = starts[order] % self.num_tokens, lengths[order]
        offsets = np.append(0, lengths.cumsum())  # Among the unseen tokens.
        is_new = np.append(True, starts[1:] != (starts + lengths)[:-1])
        columns = [np.append(one[is_new], last) for one, last in ((starts, 0), (offsets[:-1], offsets[-1]))]
        self._unseen = np.stack([np.zeros_like(columns[0]), *columns])
        if self.split == "tokens":
            firsts = np.arange(0, offsets[-1], self.capacity)
        else:  # A row is what is left of one window.
            own = windows.stretches(np.arange(len(self)), np.zeros(len(self), np.int64))[0]
            before = np.maximum(np.searchsorted(starts, own, side="right") - 1, 0)
            firsts = offsets[before] + np.clip(own - starts[before], 0, lengths[before])
        self._edges = np.union1d(firsts, [0, offsets[-1]])
        self.end_draw = (self._epoch + 1) * len(self)
        self.first_draw = self.end_draw - (len(self._edges) - 1)
        self._slots = np.sort(_rest_of_epoch(key, self.first_draw, len(self))[0])  # The rows that the shuffle asks for.
        self.seen = 1 - float(offsets[-1]) / self.num_tokens

    def stretches(self, indices: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        left = np.flatnonzero(epochs == self._epoch)
        starts, lengths, rows = super().stretches(indices, epochs)
        at = np.searchsorted(self._slots, indices[left]) % len(self._slots)
        pieces, offsets = locate(self._unseen, self._edges[at], self._edges[at + 1] - self._edges[at])
        owners, whole = left[np.searchsorted(offsets, pieces[:, 3], side="right") - 1], epochs != self._epoch
        rows = np.append(rows[whole], owners)
        order = np.argsort(rows, kind="stable")
        return (
            np.append(starts[whole], pieces[:, 1])[order],
            np.append(lengths[whole], pieces[:, 2])[order],
            rows[order],
        )

    def lengths(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        _, lengths, rows = self.stretches(indices, epochs)
        return np.bincount(rows, lengths, len(indices)).astype(np.int64)

    def read(self, starts: np.ndarray, lengths: np.ndarray, rows: np.ndarray, keys: np.ndarray | None) -> Rows:
        pieces, is_first = super().read(starts, lengths, rows, None), np.diff(rows, prepend=-1) > 0
        levels, kept = pieces.boundaries.copy(), np.ones(len(pieces.tokens), bool)
        # A stretch may have been given a start token, for which only a row's first one has room.
        extra = ~is_first & (np.diff(pieces.offsets) > lengths)
        kept[pieces.offsets[:-1][extra]] = False
        if self.split == "tokens":  # Another document may have begun in the gap.
            levels[(pieces.offsets[:-1] + extra)[~is_first]] = DOCUMENT
        offsets = np.append(0, kept.cumsum())[pieces.offsets[np.append(is_first, True)]]
        languages = pieces.languages and pieces.languages[: len(offsets) - 1]
        return Rows(pieces.tokens[kept], offsets, levels[kept], pieces.segmented, keys, languages)


def after_cuts(windows: MemmapDataset, cuts: Cuts, key: int) -> MemmapDataset:
    """`windows`, for a run that has read the same text at the lengths of `cuts`."""
    if not cuts:
        return windows
    capacity, draws = cuts[-1]
    return RemainingWindows(windows, after_cuts(windows.with_capacity(capacity), cuts[:-1], key), draws, key)


def _rest_of_epoch(key: int, draw: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    return shuffled(key, np.arange(draw, (draw // size + 1) * size), size, True)
