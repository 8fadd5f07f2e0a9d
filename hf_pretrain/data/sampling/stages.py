"""Mixture weights that change along a run."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Self

from ...errors import InputError
from .mixture import Mixture

_EXAMPLE = "such as {start: 0.8, weights: [1, 3]}"


@dataclasses.dataclass(frozen=True)
class Stage:
    """From `start` until `end` (by default the next stage, or the end of the run) the mixture has these `weights`.

    A point up to 1 is a share of the run. A larger one counts `unit`s.
    """

    start: float
    weights: tuple[float, ...]
    end: float | None = None
    unit: Literal["samples", "steps"] = "samples"

    @classmethod
    def parse(cls, value: object, number: int, datasets: int) -> "Stage":
        """`value` is what the user gave as stage `number`: a mapping, or a `Stage`."""
        fields = dataclasses.asdict(value) if isinstance(value, Stage) else value
        known = {field.name for field in dataclasses.fields(cls)}
        if not isinstance(fields, Mapping) or not {"start", "weights"} <= fields.keys() <= known:
            raise InputError(f"Stage {number} is {value!r}. Give it a start, weights and perhaps an end, {_EXAMPLE}.")
        start, end, weights = fields["start"], fields.get("end"), fields["weights"]
        for point in [start] if end is None else [start, end]:
            if not _is_number(point) or point < 0 or (point > 1 and point != int(point)):
                raise InputError(f"Stage {number} starts or ends at {point!r}. Give a share from 0 to 1, or a count.")
        if not isinstance(weights, list | tuple) or len(weights) != datasets:
            raise InputError(
                f"Stage {number} has the weights {weights!r}. Give one for each of the {datasets} corpora."
            )
        if not all(_is_number(weight) and weight >= 0 for weight in weights) or not any(weights):
            raise InputError(f"Stage {number} has the weights {weights!r}. Give numbers of 0 or more, not all 0.")
        return cls(start, tuple(weights), end, fields.get("unit", "samples"))


class Segment(NamedTuple):
    """From position `start` on, `mixture` deals out the samples. Each dataset has given `before` of them by then."""

    start: int
    mixture: Mixture
    before: tuple[int, ...]

    def counts(self, position: int) -> list[int]:
        """How many samples each dataset has given before `position`."""
        since = self.mixture.counts(position - self.start)
        return [earlier + later for earlier, later in zip(self.before, since, strict=True)]


class MixtureSchedule:
    """Mixtures one after another. Each dataset goes on where it stopped, and any position is computed directly."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = list(segments)
        self._starts = [segment.start for segment in segments]

    @classmethod
    def of(cls, changes: Sequence[tuple[int, Mixture]], earlier: Sequence[Segment] = ()) -> Self:
        """Go on from the `earlier` segments, with each mixture from its position. Equal neighbours are one segment."""
        segments = list(earlier)
        for start, mixture in changes:
            if not segments:
                segments.append(Segment(start, mixture, (0,) * len(mixture.shares)))
            elif mixture.shares != segments[-1].mixture.shares:
                segments.append(Segment(start, mixture, tuple(segments[-1].counts(start))))
        return cls(segments)

    def segment_at(self, position: int) -> Segment:
        return self.segments[bisect.bisect_right(self._starts, position) - 1]

    def locate(self, position: int) -> tuple[int, int]:
        """The dataset at `position`, and how many samples it has given before."""
        segment = self.segment_at(position)
        source, turn = segment.mixture.locate(position - segment.start)
        return source, segment.before[source] + turn

    def counts(self, position: int) -> list[int]:
        return self.segment_at(position).counts(position)


def place_stages(
    stages: Sequence[Stage], to_position: Callable[[float, str], int], end_of_run: int | None
) -> list[tuple[int, Sequence[float] | None]]:
    """Where the weights change, in order. None stands for the stream's own weights, outside every stage."""
    starts = [to_position(stage.start, stage.unit) if stage.start else 0 for stage in stages]
    changes: dict[int, Sequence[float] | None] = {0: None}
    points = [point for stage in stages for point in (stage.start, stage.end) if point]
    # Shares and counts can be compared only once the run's length is known.
    if end_of_run is not None:
        _check_order(stages, lambda stage, point: to_position(point, stage.unit), end_of_run)
    elif all(point <= 1 for point in points) or all(point > 1 for point in points):
        _check_order(stages, lambda stage, point: point, 1 if all(point <= 1 for point in points) else math.inf)
    for stage, start in zip(stages, starts, strict=True):
        end = None if stage.end is None else to_position(stage.end, stage.unit)
        changes[max(start, 0)] = stage.weights
        if end is not None and stage.end not in (None, 1):
            changes[max(end, 0)] = None
    return sorted(changes.items(), key=lambda change: change[0])


def _check_order(stages: Sequence[Stage], place: Callable[[Stage, float], float], end_of_run: float) -> None:
    free_from = -math.inf
    for number, stage in enumerate(stages, 1):
        start = place(stage, stage.start)
        end = math.nextafter(start, math.inf) if stage.end is None else place(stage, stage.end)
        if start < free_from:
            raise InputError(f"Stages {number - 1} and {number} overlap. List them in order, each after the last one.")
        if start >= end_of_run:
            raise InputError(f"Stage {number} starts at {stage.start}, when the run is over. Give an earlier start.")
        if end <= start:
            raise InputError(f"Stage {number} ends at {stage.end}, which leaves it no step. Give a later end.")
        free_from = end


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
