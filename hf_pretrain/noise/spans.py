"""Choose spans of words that cover a given share of a text. BART and masked language models share this.

An unsigned index spares the hot loops numba's check for negative ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..jit import kernel, leaf
from ..rng import below, choose, shuffle, uniform


def length_law(weights: Sequence[float]) -> np.ndarray:
    """The table that `draw_lengths` takes, from the weights of lengths 0, 1, 2, ..."""
    return np.cumsum([weights, [length * weight for length, weight in enumerate(weights)]], axis=1)


def poisson_law(mean: float) -> np.ndarray:
    lengths = range(int(mean + 10 * math.sqrt(mean) + 10))
    return length_law([math.exp(n * math.log(mean) - mean - math.lgamma(n + 1)) for n in lengths])


def ngram_law(longest: int) -> np.ndarray:
    """Runs of 1 to `longest` words, with weight 1/n."""
    return length_law([0.0, *(1 / n for n in range(1, longest + 1))])


@kernel
def draw_lengths(state: np.ndarray, words: int, ratio: float, law: np.ndarray, room: int) -> np.ndarray:
    """Span lengths that add up to `ratio * words` on average, in random order. At most `room` of them are 0.

    Cutting the last span to fit would bend the law, and keeping it whole would overshoot. So picture spans laid end
    to end along a line without end, and take those that start within a stretch of the wanted size. The stretch
    begins at a random point of a span, which is met in proportion to its length. Both the law and the mean are then
    exact, and a row is rarely more than one span from its share.
    """
    lengths = np.empty(words + room, np.int64)
    count = total = 0
    at = uniform(state) * choose(state, law[1]) if ratio < 1 else 0.0
    while at < ratio * words and total < words:
        length = min(choose(state, law[0]), words - total)
        if length or room:
            lengths[count] = length
            count, total, at, room = count + 1, total + length, at + length, room - (length == 0)
    shuffle(state, lengths[:count])
    return lengths[:count]


@kernel
def place(state: np.ndarray, words: int, lengths: np.ndarray, apart: bool) -> np.ndarray:
    """The first word of each span, uniformly among the layouts with no overlap.

    With `apart`, a word stays between any two spans, if there are words enough: two spans that touch are one.
    """
    count, kept = len(lengths), words - lengths.sum()
    apart = apart and count <= kept + 1
    slots = kept + 1 if apart else kept + count
    taken = np.zeros(slots, np.bool_)
    for slot in range(slots - count, slots):  # Floyd's way to choose `count` of the slots.
        pick = below(state, slot + 1)
        taken[slot if taken[pick] else pick] = True
    firsts = np.empty(count + 1, np.int64)
    span = 0
    for slot in range(slots):
        firsts[np.uint64(span)] = slot
        span += taken[slot]
    hidden = 0
    for span in range(count):
        firsts[span] += hidden
        hidden += lengths[span] - (not apart)
    return firsts[:count]


@kernel
def unit_starts(levels: np.ndarray, level: int) -> np.ndarray:
    """The first token of each word (or sentence, by `level`), and then the end."""
    starts = np.empty(len(levels) + 1, np.int64)
    starts[0], count = 0, min(len(levels), 1)
    for i in range(1, len(levels)):
        starts[np.uint64(count)] = i
        count += levels[np.uint64(i)] >= level
    starts[count] = len(levels)
    return starts[: count + 1]


@leaf
def text_end(tokens: np.ndarray, start: int, special: np.ndarray) -> int:
    """The first special token from `start` on, or the end. Noise never crosses one."""
    rest = tokens[start:]
    for i in range(len(rest)):
        if special[np.uint64(rest[i])]:
            return start + i
    return len(tokens)


@leaf
def copy(source: np.ndarray, first: int, last: int, target: np.ndarray, at: int) -> int:
    """`target[at:] = source[first:last]`, without the checks of slice assignment. Returns the new end."""
    for i in range(last - first):
        target[np.uint64(at + i)] = source[np.uint64(first + i)]
    return at + last - first
