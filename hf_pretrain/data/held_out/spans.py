"""Ranges of a corpus's tokens."""

from collections.abc import Iterable

import numpy as np

from ...storage import pack_numbers, unpack_numbers

Spans = list[tuple[int, int]]


def joined(spans: Iterable[tuple[int, int]]) -> Spans:
    """The same tokens, as sorted spans that do not overlap."""
    result: Spans = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], stop)
        else:
            result.append((start, stop))
    return result


def outside(spans: Spans, total: int) -> Spans:
    """The parts of the range from 0 to `total` that the sorted `spans` do not cover."""
    cuts = [0, *(cut for span in spans for cut in span), total]
    return [(start, stop) for start, stop in zip(cuts[::2], cuts[1::2], strict=True) if start < stop]


def without(spans: Spans, others: Spans) -> Spans:
    """The parts of the sorted `spans` that `others` do not cover."""
    total = max((stop for _, stop in spans + others), default=0)
    return outside(joined(outside(spans, total) + others), total)


def among_the_rest(spans: Spans, removed: Spans) -> Spans:
    """Where what is left of `spans` lies, once the `removed` tokens are gone. Both are sorted."""
    left = np.array(without(spans, removed), np.int64).reshape(-1, 2)
    starts, stops = np.array(removed, np.int64).reshape(-1, 2).T
    gone = np.append(0, (stops - starts).cumsum())[np.searchsorted(stops, left[:, 0], "right")]
    return as_spans(left - gone[:, None])


def tokens_in(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def as_spans(edges: np.ndarray) -> Spans:
    """From each start and stop in turn."""
    flat = edges.ravel().tolist()
    return list(zip(flat[::2], flat[1::2], strict=True))


def pack_spans(spans: Spans) -> str:
    return pack_numbers(np.diff(np.array(spans, "<i8").ravel(), prepend=0))


def unpack_spans(text: str) -> Spans:
    return as_spans(unpack_numbers(text).cumsum())
