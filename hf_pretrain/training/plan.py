"""The numbers that a run derives from its arguments."""

import dataclasses
import math
from typing import Self

from ..checkpointing.position import Progress, steps_for
from ..distributed.collectives import global_batch
from .arguments import PretrainArguments
from .optim.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """Made anew at each start, from the arguments and the checkpoint. Neither is changed.

    Attributes:
        global_batch: Samples in a step, over all ranks and micro-batches.
        max_steps: The last step. A length in epochs or tokens stays the same data if the global batch changes.
        schedule: The learning rate's course. None for the kinds that only `transformers` has.
        keep_step: The step before the decay, if a checkpoint of it is to be kept.
    """

    global_batch: int
    max_steps: int
    schedule: Schedule | None
    keep_step: int | None

    @classmethod
    def of(cls, args: PretrainArguments, samples: float | None, progress: Progress) -> Self:
        """`samples` is the run's length, unless that is given in steps."""
        max_steps = args.max_steps if samples is None else steps_for(samples, global_batch(args), progress)
        schedule = Schedule.of(args, max_steps)
        keep = schedule is not None and args.save_plateau_end and args.save_strategy != "no"
        return cls(global_batch(args), max_steps, schedule, schedule.plateau_end if schedule and keep else None)

    def interval(self, steps: float | None) -> int:
        """A setting such as `logging_steps`, as a number of steps. Below 1 it is a share of the run."""
        return math.ceil(steps * self.max_steps if steps < 1 else steps) if steps else 0
