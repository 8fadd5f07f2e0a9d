"""Which source fills each position of a weighted mixture."""

import math
from collections.abc import Sequence
from fractions import Fraction

from ...errors import InputError


class Mixture:
    """Split the sources in two recursively, and assign positions to the halves in proportion to their weights.

    So any position is found in log(sources) steps, and no source is ever more than half a sample per halving from
    its share. Weights are exact fractions: no error builds up over a long run.
    """

    def __init__(self, weights: Sequence[float | Fraction]) -> None:
        if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not sum(weights):
            raise InputError(f"The weights {list(weights)} must be finite, none negative, and not all zero.")
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact) for weight in exact]
        scale = math.lcm(*(share.denominator for share in self.shares))
        self._sums = [int(sum(self.shares[:end]) * scale) for end in range(len(exact) + 1)]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at `position`, and how many samples it has given before."""
        first, last = 0, len(self.shares)
        while last - first > 1:
            middle, before = self._split(first, last, position)
            if self._split(first, last, position + 1)[1] > before:
                last, position = middle, before
            else:
                first, position = middle, position - before
        return first, position

    def counts(self, positions: int, first: int = 0, last: int | None = None) -> list[int]:
        """How many of the first `positions` each source fills."""
        last = len(self.shares) if last is None else last
        if last - first == 1 or not positions:
            return [positions] * (last - first)
        middle, left = self._split(first, last, positions)
        return self.counts(left, first, middle) + self.counts(positions - left, middle, last)

    def _split(self, first: int, last: int, positions: int) -> tuple[int, int]:
        """Where sources[first:last] are halved, and how many of their first `positions` the left half fills."""
        middle = (first + last) // 2
        left, whole = self._sums[middle] - self._sums[first], self._sums[last] - self._sums[first]
        return middle, (2 * positions * left + whole) // (2 * whole)
