"""Divide a corpus's files into stretches by their sizes alone, and deal those into groups."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ...arithmetic import ceil_div
from ...remote.paths import AnyPath
from ...rng import permute, subkey

GROUP = 64  # The stretches that are mixed at a time. Stored runs depend on it.


class Stretch(NamedTuple):
    """The documents that begin from byte `start` and before byte `stop` of one file. With no `stop`, whole files."""

    files: tuple[AnyPath, ...]
    start: int = 0
    stop: int | None = None


class Stretches:
    """Each has about `size` bytes, or as many as `unit` says that a file can be read in. Small files share one."""

    def __init__(self, sizes: Mapping[AnyPath, int], size: int, unit: Callable[[AnyPath], int]) -> None:
        self._runs: list[tuple[list[AnyPath], int]] = []  # Whole files and 0, or one file and its stretches' bytes.
        self._first_bytes: list[int] = []  # Of each run, among those of all files.
        counts, room, before = [], -1, 0
        for path, own in sizes.items():
            before += own
            if own <= room:
                self._runs[-1][0].append(path)
                room -= own
                continue
            step = max(size, unit(path)) if own > size else size
            self._runs.append(([path], step if own > step else 0))
            self._first_bytes.append(before - own)
            counts.append(max(ceil_div(own, step), 1))
            room = size - own
        self._firsts = [0, *itertools.accumulate(counts)]
        self.groups = ceil_div(self._firsts[-1], GROUP)

    def __getitem__(self, number: int) -> Stretch:
        run = bisect.bisect_right(self._firsts, number) - 1
        (files, step), within = self._runs[run], number - self._firsts[run]
        return Stretch(tuple(files), within * step, (within + 1) * step) if step else Stretch(tuple(files))

    def __iter__(self) -> Iterator[Stretch]:
        return map(self.__getitem__, range(self._firsts[-1]))

    def at(self, byte: int) -> Stretch:
        """The one with this byte, of all the files' bytes in turn."""
        run = bisect.bisect_right(self._first_bytes, byte) - 1
        step = self._runs[run][1]
        return self[self._firsts[run] + ((byte - self._first_bytes[run]) // step if step else 0)]

    def group(self, key: int, number: int) -> list[Stretch]:
        """A random stretch from each 64th of the corpus, so that a group of a sorted corpus resembles the whole.

        Under one `key`, each stretch is in exactly one group.
        """
        edges = itertools.pairwise(self._firsts[-1] * part // GROUP for part in range(GROUP + 1))
        chosen = ((first + permute(int(subkey(key, first)), number, self.groups), stop) for first, stop in edges)
        return [self[stretch] for stretch, stop in chosen if stretch < stop]
