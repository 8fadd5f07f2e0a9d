"""Choose spans of words that cover a given share of a text. BART and masked language models share this.

Hot loops use unsigned indices, so that numba skips its check for negative ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..jit import kernel, leaf
from ..rng import below, choose, shuffle, uniform


def make_length_cdf(weights: Sequence[float]) -> np.ndarray:
    """The table that `draw_lengths` takes, from the weights of lengths 0, 1, 2, ...

    Row 0 is the cumulative weights. Row 1 is the same, with each weight multiplied by its length.
    """
    return np.cumsum([weights, [length * weight for length, weight in enumerate(weights)]], axis=1)


def poisson_cdf(mean: float) -> np.ndarray:
    lengths = range(int(mean + 10 * math.sqrt(mean) + 10))
    return make_length_cdf([math.exp(n * math.log(mean) - mean - math.lgamma(n + 1)) for n in lengths])


def ngram_cdf(longest: int) -> np.ndarray:
    """Spans of 1 to `longest` words, with weight 1/n."""
    return make_length_cdf([0.0, *(1 / n for n in range(1, longest + 1))])


@kernel
def draw_lengths(state: np.ndarray, words: int, ratio: float, length_cdf: np.ndarray, room: int) -> np.ndarray:
    """Span lengths that add up to `ratio * words` on average, in random order. At most `room` of them are 0.

    Truncating the last span would change the length distribution, and keeping it whole would hide too much. So we
    imagine an endless sequence of spans, and take those that start inside a window of `ratio * words`. The window
    begins at a random point of a span, and that span is drawn in proportion to its length. Both the distribution and
    the mean are then exact, and a row is rarely more than one span away from its target.
    """
    lengths = np.empty(words + room, np.int64)
    count = total = 0
    at = uniform(state) * choose(state, length_cdf[1]) if ratio < 1 else 0.0
    while at < ratio * words and total < words:
        length = min(choose(state, length_cdf[0]), words - total)
        if length or room:
            lengths[count] = length
            count, total, at, room = count + 1, total + length, at + length, room - (length == 0)
    shuffle(state, lengths[:count])
    return lengths[:count]


@kernel
def place(state: np.ndarray, words: int, lengths: np.ndarray, apart: bool) -> np.ndarray:
    """The first word of each span, uniformly among the layouts with no overlap.

    With `apart`, a word stays between any two spans, if there are enough words: two spans that touch are one.
    """
    count, kept = len(lengths), words - lengths.sum()
    apart = apart and count <= kept + 1
    slots = kept + 1 if apart else kept + count
    taken = np.zeros(slots, np.bool_)
    for slot in range(slots - count, slots):  # Floyd's algorithm to sample `count` of the slots.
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
