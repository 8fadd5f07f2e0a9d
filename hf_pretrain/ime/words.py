"""Words, sorted by reading, so that those which begin with the same syllables are one range of rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from ..jit import kernel, leaf
from ..pinyin.readings import read
from ..rng import subkey
from ..text.characters import DIGIT, HAN, LOWER, SPACE, UPPER, code_points, kinds, text_of

# A prefix is (low, high, depth, start): rows low to high share `depth` syllables, typed from key number `start` on.
START = 3
BREAK, NUMBER, LATIN = "\n", "0", "a"  # The n-grams see one of these for each break, number or foreign word.


class Entry(NamedTuple):
    text: str
    readings: Sequence[int]
    log_prob: float
    reading_cost: float = 0.0


class Words(NamedTuple):
    """One row for each reading of each word. Row i has `points[offsets[i]:offsets[i + 1]]`, and likewise `readings`."""

    offsets: np.ndarray
    points: np.ndarray
    readings: np.ndarray  # Ids of `KEYS`.
    log_probs: np.ndarray  # Of the word, in all its readings.
    reading_costs: np.ndarray  # In nats: 0 for the word's usual reading.

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Self:
        rows = list(entries)
        return cls(
            np.cumsum([0, *(len(row.text) for row in rows)], dtype=np.int32),
            code_points("".join(row.text for row in rows)),
            np.fromiter(itertools.chain.from_iterable(row.readings for row in rows), np.uint16),
            np.array([row.log_prob for row in rows], np.float32),
            np.array([row.reading_cost for row in rows], np.float32),
        ).by_reading()

    @property
    def size(self) -> int:
        return len(self.log_probs)

    def text(self, row: int) -> str:
        return text_of(self.points[self.offsets[row] : self.offsets[row + 1]])

    def syllables(self, row: int) -> list[int]:
        return self.readings[self.offsets[row] : self.offsets[row + 1]].tolist()

    def symbols(self) -> np.ndarray:
        """A hash of each row's text."""
        return hashes(self.offsets, self.points)

    def take(self, rows: np.ndarray) -> Self:
        lengths = np.diff(self.offsets)[rows]
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        at = np.repeat(self.offsets[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return type(self)(offsets, self.points[at], self.readings[at], self.log_probs[rows], self.reading_costs[rows])

    def joined(self, other: "Words") -> Self:
        offsets = np.concatenate([self.offsets[:-1], self.offsets[-1] + other.offsets])
        return type(self)(offsets, *map(np.concatenate, zip(self[1:], other[1:], strict=True)))

    def by_reading(self) -> Self:
        """Sorted for `extend`. A word comes before the longer ones that it begins, and before rarer homophones."""
        lengths, last = np.diff(self.offsets), max(len(self.readings) - 1, 0)
        columns = [
            self.readings[np.minimum(self.offsets[:-1] + depth, last)] * (depth < lengths)
            for depth in range(lengths.max(initial=0))
        ]
        return self.take(np.lexsort([self.reading_costs - self.log_probs, *columns[::-1]]))


def cut_into_words(simplified: str, phrases: Mapping[str, list[int]]) -> Words:
    """One row for each word of the text, in order. A word that cannot be typed has a reading of 0."""
    points = code_points(simplified)
    readings, starts = read(simplified, phrases)
    kind = kinds()[points]
    classes = [kind == HAN, kind == DIGIT, (kind == LOWER) | (kind == UPPER)]
    symbols = np.select(classes, [points.astype(np.int64), ord(NUMBER), ord(LATIN)], ord(BREAK)).astype(np.uint32)
    at = np.flatnonzero((kind != SPACE) | (points == ord("\n")))
    at = at[(kind[at] == HAN) | (np.diff(symbols[at], prepend=0) != 0)]
    is_han = kind[at] == HAN
    begins = starts[at] | ~is_han | np.concatenate([[True], ~is_han])[:-1]
    offsets = np.append(np.flatnonzero(begins), len(at)).astype(np.int32)
    return Words(offsets, symbols[at], readings[at], *np.zeros((2, len(offsets) - 1), np.float32))


@leaf
def hash_of(values: np.ndarray) -> int:
    result = 0
    for value in values:
        result = int(subkey(result, value))
    return result


@kernel
def hashes(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(result)):
        result[row] = hash_of(values[offsets[row] : offsets[row + 1]])
    return result


@kernel
def extend(
    offsets: np.ndarray,
    readings: np.ndarray,
    prefixes: np.ndarray,
    costs: np.ndarray,
    syllables: np.ndarray,
    syllable_costs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The prefixes that one of `syllables` leads to, with their costs."""
    found = np.empty((len(prefixes) * len(syllables), 4), np.int64)
    found_costs, count = np.empty(len(found)), 0
    for i in range(len(prefixes)):
        low, high, depth, start = prefixes[i]
        for j in range(len(syllables)):
            first = _first_at_least(offsets, readings, low, high, depth, syllables[j])
            last = _first_at_least(offsets, readings, first, high, depth, syllables[j] + 1)
            if first < last:
                found[count] = first, last, depth + 1, start
                found_costs[count] = costs[i] + syllable_costs[j]
                count += 1
    return found[:count], found_costs[:count]


@kernel
def complete(offsets: np.ndarray, prefixes: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the words that end at a prefix, up to `limit` for each, and the number of that prefix."""
    rows, numbers = [], []
    for i in range(len(prefixes)):
        low, high, depth, _ = prefixes[i]
        for row in range(low, min(high, low + limit)):
            if offsets[row + 1] - offsets[row] > depth:
                break
            rows.append(row)
            numbers.append(i)
    return np.array(rows, np.int64), np.array(numbers, np.int64)


@leaf
def _first_at_least(offsets: np.ndarray, readings: np.ndarray, low: int, high: int, depth: int, syllable: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        at = offsets[middle] + depth
        if at < offsets[middle + 1] and readings[at] >= syllable:
            high = middle
        else:
            low = middle + 1
    return low
