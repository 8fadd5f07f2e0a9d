"""Typing samples, drawn from text and its readings by a compiled kernel."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..data.formats.arrays import DiskArray
from ..jit import kernel, leaf
from ..rng import below, choose, generator, uniform
from ..text.characters import text_of
from .alphabet import encode
from .store import BLOCK, READING, WORD_START
from .syllables import KEYS, SLOTS

_TRIES = 64
_NO_PREFIX, _NO_SUFFIX = 0.1, 0.5  # People mostly type at the end of what they have written.
_WHOLE_WORDS = 4  # How much likelier a segment is for each of its ends that is a word boundary.


class TypingSettings(NamedTuple):
    lengths: np.ndarray  # Cumulative weights of the segment lengths 0 to 8.
    styles: np.ndarray  # Cumulative weights: in full, the initial, the first letter.
    abbreviated_styles: np.ndarray  # The same for a segment that is abbreviated throughout.
    abbreviated_share: float
    max_context: int


class TypingSamples(NamedTuple):
    """A batch. `extents` has per row the starts of the prefix, segment, label and suffix, and the suffix's end."""

    input_ids: np.ndarray
    sizes: np.ndarray  # Per row: the tokens of type 0, and all its tokens.
    pinyin_ids: np.ndarray
    history_slot_ids: np.ndarray
    labels: np.ndarray
    extents: np.ndarray


class TypingSample(Mapping[str, Any]):
    """One row of `TypingSamples`. It is not a `dict`, so the Trainer's column removal leaves it alone."""

    __slots__ = ("index", "key", "points", "rows")
    _FIELDS = "input_ids token_type_ids attention_mask pinyin_ids history_slot_ids label prefix suffix pinyin"

    def __init__(self, rows: TypingSamples, index: int, points: DiskArray, key: int) -> None:
        self.rows, self.index, self.points, self.key = rows, index, points, key

    def __getitem__(self, name: str) -> Any:
        rows, index = self.rows, self.index
        before, size = rows.sizes[index]
        match name:
            case "input_ids":
                return rows.input_ids[index, :size]
            case "token_type_ids":
                return (np.arange(size) >= before).astype(np.int64)
            case "attention_mask":
                return np.ones(size, np.int64)
            case "pinyin_ids" | "history_slot_ids":
                return getattr(rows, name)[index]
            case "label":
                return int(rows.labels[index])
            case "prefix":
                return self._text(0, 1)
            case "suffix":
                return self._text(3, 4)
            case "pinyin":
                return [KEYS[key] for key in rows.pinyin_ids[index] if key]
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._FIELDS.split())

    def __len__(self) -> int:
        return len(self._FIELDS.split())

    def __repr__(self) -> str:
        run = f"{self.history}|{self.run[len(self.history) :]}"
        return f"TypingSample({self['prefix']!r} [{run}] {self['suffix']!r}, {self['pinyin']})"

    @property
    def run(self) -> str:
        """All the characters that the keys stand for."""
        return self._text(1, 3)

    @property
    def history(self) -> str:
        """Those already chosen."""
        return self._text(1, 2)

    def _text(self, first: int, last: int) -> str:
        extents = self.rows.extents[self.index]
        return text_of(self.points.values[extents[first] : extents[last]])


@kernel
def nth_label(marks: np.ndarray, counts: np.ndarray, number: int) -> int:
    block = np.searchsorted(counts, number, side="right") - 1
    at, left = block * BLOCK, number - counts[block]
    while left or not marks[at] & READING:
        left -= (marks[at] & READING) != 0
        at += 1
    return int(at)


@kernel
def _place_segment(state: np.ndarray, marks: np.ndarray, label: int, length: int) -> tuple[int, int]:
    """A segment of up to `length` labels around `label`, as its first character and its length."""
    first, last = label, label + 1
    while label - first < length - 1 and marks[first - 1] & READING:
        first -= 1
    while last - label < length and marks[last] & READING:
        last += 1
    length = min(length, last - first)
    weights = np.empty(last - first - length + 1)
    for i in range(len(weights)):
        aligned_ends = (marks[first + i] >= WORD_START) + (marks[first + i + length] >= WORD_START)
        weights[i] = (weights[i - 1] if i else 0) + _WHOLE_WORDS**aligned_ends
    return first + choose(state, weights), length


@leaf
def _draw_context(state: np.ndarray, empty_share: float, limit: int) -> int:
    """How many characters to show on one side of the cursor."""
    return 0 if uniform(state) < empty_share else min(1 + below(state, 2 * limit), limit)


@kernel
def reach(points: np.ndarray, start: int, step: int, limit: int) -> int:
    """How many characters from `start` on, up to `limit`, come before the document's start or end."""
    count = 0
    while count < limit and points[start + count * step]:
        count += 1
    return count


@kernel
def draw_samples(
    indices: np.ndarray,
    keys: np.ndarray,
    text: tuple[np.ndarray, np.ndarray, np.ndarray, int],
    settings: TypingSettings,
    table: np.ndarray,
    kinds: np.ndarray,
    styles: np.ndarray,
    special_ids: tuple[int, int, int],
) -> TypingSamples:
    """Row i is about the i-th label, unless its clause is too short for the segment: then another is drawn."""
    points, marks, counts, labels = text
    start, end, pad = special_ids
    count = len(indices)
    out = TypingSamples(
        np.full((count, 2 * settings.max_context + 3), pad, np.int64),
        np.empty((count, 2), np.int64),
        np.zeros((count, SLOTS), np.int64),
        np.full((count, SLOTS), pad, np.int64),
        np.empty(count, np.int64),
        np.empty((count, 5), np.int64),
    )
    for row in range(count):
        state = generator(keys[row])
        wanted = choose(state, settings.lengths)
        label = nth_label(marks, counts, indices[row])
        first, length = _place_segment(state, marks, label, wanted)
        for _ in range(_TRIES):
            if length == wanted:
                break
            other = nth_label(marks, counts, below(state, labels))
            other_first, other_length = _place_segment(state, marks, other, wanted)
            if other_length > length:
                label, first, length = other, other_first, other_length

        weights = settings.abbreviated_styles if uniform(state) < settings.abbreviated_share else settings.styles
        for slot in range(length):
            out.pinyin_ids[row, slot] = styles[marks[first + slot] & READING, choose(state, weights)]
            if first + slot < label:
                out.history_slot_ids[row, slot] = table[0, points[first + slot]]
        out.labels[row] = table[0, points[label]]

        last = first + length
        before = _draw_context(state, _NO_PREFIX, settings.max_context)
        after = _draw_context(state, _NO_SUFFIX, settings.max_context)
        before, after = reach(points, first - 1, -1, before), reach(points, last, 1, after)
        out.extents[row] = first - before, first, label, last, last + after
        ids = out.input_ids[row]
        ids[0] = start
        middle = encode(points[first - before : first], table, kinds, ids, 1)
        size = encode(points[last : last + after], table, kinds, ids, middle + 1)
        ids[middle] = ids[size] = end
        out.sizes[row] = middle + 1, size + 1
    return out
