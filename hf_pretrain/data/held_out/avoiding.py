"""Keep text out of a run that has begun, without changing the order of its other rows."""

import numpy as np

from ...errors import InputError
from ..sampling.stream import shuffled
from ..sampling.windows import MemmapDataset
from .spans import Spans


class AvoidingWindows(MemmapDataset):
    """`windows`, with another row in place of each that has any of the corpus's tokens in `spans`.

    The replacements are the rows that come first in the shuffle of `key`. In the epoch of draw number `since`, they
    are the first from there on: a run that goes on `skipped` draws later repeats no row in that epoch.
    """

    def __init__(self, windows: MemmapDataset, spans: Spans, key: int = 0, since: int = 0) -> None:
        vars(self).update(vars(windows))
        self._windows = windows
        edges = windows.positions_of(spans)
        self._edges = np.append(edges, edges + self.num_tokens)  # A row may wrap around the end.
        self._key = key
        self._since = since
        self._replaced: dict[int, dict[int, int]] = {}  # For the latest epoch.

    @property
    def skipped(self) -> int:
        epoch, drawn = divmod(self._since, len(self))
        return int(self._order(epoch)[1][drawn:].sum())

    def extents(self, indices: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = indices.copy()
        for at in np.flatnonzero(self._is_avoided(indices, epochs)).tolist():
            indices[at] = self._replacements(int(epochs[at]))[indices[at]]
        return self._windows.extents(indices, epochs)

    def _is_avoided(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        starts, lengths = self._windows.extents(indices, epochs)
        starts = starts % self.num_tokens
        before = np.searchsorted(self._edges, starts, "right")
        return (before % 2 == 1) | (np.searchsorted(self._edges, starts + lengths, "left") > before)

    def _order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's rows, and whether each is avoided."""
        rows, epochs = shuffled(self._key, epoch * len(self) + np.arange(len(self)), len(self), True)
        return rows, self._is_avoided(rows, epochs)

    def _replacements(self, epoch: int) -> dict[int, int]:
        if epoch not in self._replaced:
            rows, is_avoided = self._order(epoch)
            if is_avoided.all():
                raise InputError(f"All of {self.corpus.path} is now held out. Give another --validation_file.")
            drawn = self._since % len(self) if epoch == self._since // len(self) else 0
            spare = np.roll(rows, -drawn)[~np.roll(is_avoided, -drawn)]
            avoided = rows[is_avoided][::-1]  # The last get the first, which are those that were skipped.
            self._replaced = {epoch: dict(zip(avoided.tolist(), np.resize(spare, len(avoided)).tolist(), strict=True))}
        return self._replaced[epoch]
