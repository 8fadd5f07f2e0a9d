"""Span corruption, as in T5 (Raffel et al., 2020, section 3.1.4) and UL2 (Tay et al., 2022)."""

import numpy as np

from ..jit import kernel
from ..rng import choose, generator
from .spans import copy, place


@kernel
def plan(length: int, density: float, mean_span: float) -> tuple[int, int]:
    """How many of a row's tokens are hidden, and in how many spans. It hides at least one, and keeps one if it can."""
    hidden = min(max(round(length * density), 1), max(length - 1, min(length, 1)))
    return hidden, min(max(round(hidden / mean_span), 1), hidden, max(length - hidden, 1))


@kernel
def corrupt_rows(
    tokens: np.ndarray,
    offsets: np.ndarray,
    keys: np.ndarray,
    denoisers: np.ndarray,
    prefixes: np.ndarray,
    prefix_offsets: np.ndarray,
    capacity: int,
    sentinels: np.ndarray,
    special: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """Sources and targets, each with its offsets, and how many tokens had to be cut off.

    `denoisers` has three rows: cumulative weight, density, mean span.
    """
    cut = 0
    size = 2 * len(tokens) + len(keys) * len(prefixes)
    source, target = np.empty(size, np.int64), np.empty(size, np.int64)
    source_offsets, target_offsets = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    for row in range(len(keys)):
        state = generator(keys[row])
        ids = tokens[offsets[row] : offsets[row + 1]]
        mode = choose(state, denoisers[0])
        start = copy(prefixes, prefix_offsets[mode], prefix_offsets[mode + 1], source, source_offsets[row])
        hidden, spans = plan(len(ids), denoisers[1, mode], denoisers[2, mode])
        max_hidden, length = 2 * hidden + 8, len(ids)
        excess = 1
        while excess > 0:
            source_end, target_end, used = _write(
                state, ids[:length], hidden, spans, sentinels, special, source, start, target, target_offsets[row]
            )
            source_offsets[row + 1], target_offsets[row + 1] = source_end, target_end
            # A special token inside a span stays in the source and splits the span, which can overrun the plan.
            excess = source_offsets[row + 1] - source_offsets[row] - capacity
            if (used > len(sentinels) or target_end - target_offsets[row] > capacity) and spans > 1:
                spans, excess = spans - 1, 1
            elif excess > 0 and hidden + excess < min(max_hidden, length - spans):
                hidden += excess
            elif excess > 0:  # Nearly every other token is special, so hiding more does not shorten the source.
                length = max(length - excess, 0)
                hidden, spans = plan(length, denoisers[1, mode], denoisers[2, mode])
        cut += len(ids) - length
    return source[: source_offsets[-1]], source_offsets, target[: target_offsets[-1]], target_offsets, cut


@kernel
def _cuts(state: np.ndarray, total: int, parts: int) -> np.ndarray:
    """The offsets of `parts` segments, none empty, that make up `total`. Every such division is equally likely."""
    cuts = np.zeros(parts + 1, np.int64)
    if parts > 1:
        cuts[1:parts] = place(state, total - 1, np.ones(parts - 1, np.int64), False) + 1
    cuts[parts] = total
    return cuts


@kernel
def _write(
    state: np.ndarray,
    ids: np.ndarray,
    hidden: int,
    spans: int,
    sentinels: np.ndarray,
    special: np.ndarray,
    source: np.ndarray,
    source_end: int,
    target: np.ndarray,
    target_end: int,
) -> tuple[int, int, int]:
    """Kept and hidden spans alternate, ending with a hidden one, as in the code that trained T5."""
    kept_cuts, hidden_cuts = _cuts(state, len(ids) - hidden, spans), _cuts(state, hidden, spans)
    used = 0
    for span in range(spans):
        first = kept_cuts[span + 1] + hidden_cuts[span]
        source_end = copy(ids, kept_cuts[span] + hidden_cuts[span], first, source, source_end)
        opened = False
        for at in range(first, kept_cuts[span + 1] + hidden_cuts[span + 1]):
            if special[ids[at]] or (not opened and used >= len(sentinels)):
                source[source_end] = ids[at]
                source_end, used, opened = source_end + 1, used + (not special[ids[at]]), False
                continue
            if not opened:
                source[source_end] = target[target_end] = sentinels[used]
                source_end, target_end, used, opened = source_end + 1, target_end + 1, used + 1, True
            target[target_end] = ids[at]
            target_end += 1
    return source_end, target_end, used
