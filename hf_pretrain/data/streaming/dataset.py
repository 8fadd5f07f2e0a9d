"""The windows of a corpus that is read one era at a time."""

import bisect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ...errors import InputError
from ...interfaces import Json
from ...rng import make_key
from ...storage import digest
from ..formats.arrays import unmap
from ..held_out.avoiding import AvoidingWindows
from ..held_out.rows import ChosenRows
from ..held_out.spans import unpack_spans
from ..sampling.sample import Sample
from ..sampling.stream import shuffled
from ..sampling.windows import MemmapDataset
from .cache import EraCache
from .eras import Era, EraMaker, EraStart, Removal

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_OPEN_ERAS, _TRIES = 2, 3


class EraDataset:
    """Row n is the corpus's n-th draw in a run: the rows are shuffled already, and go on through every epoch.

    Which era holds row n depends on the rows of all before it. A checkpoint's `memo` only saves making those again.

    Args:
        corpus: The number of its maker in `cache`.
        stand_in: Rows like its own, for statistics that must be the same at every start.
        windows: What decides how the text is cut, for the fingerprint.
    """

    rows: int  # In an epoch. These three are set by `set_size`.
    num_tokens: int
    is_estimate: bool

    def __init__(self, cache: EraCache, corpus: int, stand_in: ChosenRows, windows: Json) -> None:
        self._cache, self._maker, self.stand_in, self._windows = cache, cache.makers[corpus], stand_in, windows
        self._starts = [EraStart(corpus)]
        self._eras: dict[EraStart, Era] = {}
        self._open: dict[EraStart, MemmapDataset] = {}
        self._epoch: int | None = None
        self.skipped = 0  # Row numbers that the run has left out, since more of the text came to be held out.
        self._avoiding_since = 0  # The draw of the begun era from which today's filter applies.

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> Sample:
        return self.draw(np.array([range(len(self))[index]]), np.zeros(1, np.int64), None)[0]

    def draw(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray | None) -> list[Sample]:
        def read(windows: MemmapDataset, rows: np.ndarray, shifts: np.ndarray, at: np.ndarray) -> list[Sample]:
            samples = windows.draw(rows, shifts, None if keys is None else keys[at])
            samples[0].rows.boundaries  # noqa: B018  They are read now, while the era is on disk.
            return samples

        return self._visit(indices, read)

    def lengths(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return np.array(self._visit(indices, lambda windows, rows, shifts, _: [*windows.lengths(rows, shifts, keys)]))

    def fingerprint(self) -> Json:
        return {"text": _text_of(self._maker)} | self._windows

    def first_era(self) -> tuple[Era, MemmapDataset]:
        """The first that has rows."""
        era = self._era_of(0)
        return era, self._read(era, lambda windows: windows)

    def set_size(self, rows: int, tokens: int, is_estimate: bool) -> None:
        self.rows, self.num_tokens, self.is_estimate = rows, tokens, is_estimate

    def wait_for(self, rows: int, gives_up: Callable[[], bool]) -> None:
        """Until the first `rows` can be read. Raises what reading them would raise."""
        self._maker.source.check_cached()
        for era in self._eras_until(rows - 1, gives_up):
            if self._epoch is not None and era.start.epoch > self._epoch:
                numbers = (
                    era.start.epoch,
                    self._maker.source.name,
                    f"{era.start.first:,}",
                    f"{era.start.epoch * self.rows:,}",
                )
                logger.info("Epoch %d of %s ends after %s rows in all. The estimate was %s.", *numbers)
            self._epoch = max(era.start.epoch, self._epoch or 0)

    def memo(self, rows: int) -> Json:
        """Where the era begins that follows the first `rows`, or an earlier one. It never waits."""
        start = self._nearest(rows)
        while (era := self._eras.get(start) or self._cache.describe(start)) and era.next and era.next.first <= rows:
            start = self._note(era.next)
        memo: Json = {"order": self._maker.order, "start": start[1:], "skipped": self.skipped}
        removal = era.removal if era else self._maker.begun.get(start)
        if removal and rows > start.first:
            memo |= {"removal": removal, "avoids": [self._maker.held_out.key, self._avoiding_since]}
        return memo

    def remember(self, memo: Json, rows: int) -> int:
        """Take a `memo` that was made after `rows`, and return the row to go on at.

        If the files have changed since, a new epoch begins. If more is held out, the era has that many fewer rows left.
        """
        start = EraStart(self._starts[0].corpus, *memo["start"])
        if memo["order"] != self._maker.order:
            logger.warning("%s has changed, so it begins a new epoch.", self._maker.source.name)
            start = EraStart(start.corpus, start.number + 1, rows, start.epoch + 1)
        self._starts = [known for known in self._starts if known.first < start.first] + [start]
        self.skipped = memo.get("skipped", 0)
        if start not in self._maker.begun:
            return rows
        self._open = {}
        key, self._avoiding_since = memo["avoids"]
        if key == self._maker.held_out.key:
            return rows
        self._avoiding_since = rows - start.first
        windows = self._read(self._era_of(start.first), lambda windows: windows)
        skipped = windows.skipped if isinstance(windows, AvoidingWindows) else 0
        self.skipped += skipped
        return rows + skipped

    def skip_era(self, row: int) -> None:
        """After `remember`: leave the rest of that era, and let the next one begin at `row`, which is above 0."""
        start = self._starts[-1]
        era = self._cache.wait(start)
        assert era is not None
        following = era.next or start._replace(number=start.number + 1)
        self._starts = [EraStart(start.corpus), following._replace(first=row)]

    def _visit(self, indices: np.ndarray, read: Callable[..., list[Result]]) -> list[Result]:
        """`read(windows, rows, shifts, slots)` of each era, put back in the order of `indices`."""
        found: dict[int, Result] = {}
        left = np.argsort(indices)
        while len(left):
            era = self._era_of(int(indices[left[0]]))
            slots, left = np.split(left, [np.searchsorted(indices[left], era.next.first) if era.next else len(left)])
            where = *shuffled(self._key(era.start), indices[slots] - era.start.first, era.rows, True), slots
            found |= zip(slots.tolist(), self._read(era, read, *where), strict=True)
        return [found[slot] for slot in range(len(indices))]

    def _read(self, era: Era, read: Callable[..., Result], *arguments: object) -> Result:
        """A tight `--cache_limit` can evict an era that is still in use. It is then made again."""
        for _ in range(_TRIES):
            is_open = era.start in self._open or not self._cache.wait(era.start)
            try:
                return read(self._open[era.start] if is_open else self._opened(era), *arguments)
            except (OSError, InputError) as error:
                self._open.pop(era.start, None)
                failure = error
        raise failure

    def _opened(self, era: Era) -> MemmapDataset:
        start = era.start
        unmap(self._cache.folder)  # A deleted file takes its space for as long as it is mapped.
        windows = self._maker.windows(self._cache.folder / str(start))
        assert windows is not None
        if avoided := unpack_spans(era.avoided):
            windows = AvoidingWindows(windows, avoided, self._key(start), self._avoiding_since)
        self._open = dict([*self._open.items(), (start, windows)][-_OPEN_ERAS:])
        return windows

    def _key(self, start: EraStart) -> int:
        return make_key(self._maker.seed, "era", start.number)

    def _era_of(self, row: int) -> Era:
        return list(self._eras_until(row, bool))[-1]

    def _eras_until(self, row: int, gives_up: Callable[[], bool]) -> Iterator[Era]:
        start = self._nearest(row)
        while era := self._eras.get(start) or self._cache.wait(start, gives_up):
            self._eras[start] = era
            if not era.rows and (era.next is None or (era.next.epoch and not era.next.first)):
                raise InputError(
                    f"{self._maker.source.name} has no text to train on, beside the held-out text and its copies. "
                    "Check the files and --text_column, or give more text."
                )
            yield era
            if era.next is None or row < era.next.first:
                return
            start = self._note(era.next)

    def _nearest(self, row: int) -> EraStart:
        return self._starts[bisect.bisect_right(self._starts, row, key=lambda start: start.first) - 1]

    def _note(self, start: EraStart) -> EraStart:
        bisect.insort_right(self._starts, start, key=lambda start: start.first)
        return start


def begun_era(maker: EraMaker, number: int, stored: Sequence[Json]) -> dict[EraStart, Removal]:
    """The era of corpus `number` in which a run has stopped, if another filter made it. `stored` has its corpora."""
    for corpus in stored:
        memo = corpus.get("era", {})
        if "removal" in memo and memo["order"] == maker.order and corpus["fingerprint"]["text"] == _text_of(maker):
            removal = Removal(*memo["removal"])
            return {} if removal.filter == maker.held_out.key else {EraStart(number, *memo["start"]): removal}
    return {}


def _text_of(maker: EraMaker) -> str:
    return digest(list(maker.source.pins.values()), maker.source.settings)
