"""The learning rate as a function of the step."""

import dataclasses
import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from ...errors import InputError
from ..arguments import PretrainArguments


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Linear warm-up, a plateau (which may be empty), then decay to a floor. A call gives the share of the peak."""

    start_factor: float
    warmup_end: int
    decay_start: int
    decay_end: int
    floor: float
    cosine: bool

    @classmethod
    def of(cls, args: PretrainArguments, max_steps: int) -> "Schedule | None":
        """None for the kinds that only `transformers` has."""
        kind = args.lr_scheduler_type
        if kind not in ("cosine", "linear", "warmup_stable_decay") or args.lr_scheduler_kwargs:
            return None
        warmup, end = args.get_warmup_steps(max_steps), args.decay_end_step or max_steps
        if args.decay_end_step is not None and end <= warmup:
            raise InputError(f"decay_end_step {end} lies within the warm-up of {warmup} steps. Give a later one.")
        start = warmup
        if kind == "warmup_stable_decay":
            start = max(end - math.ceil(args.decay_steps * (end if args.decay_steps < 1 else 1)), warmup)
        return cls(args.warmup_start_factor, warmup, start, end, args.min_lr_ratio, kind == "cosine")

    @property
    def plateau_end(self) -> int | None:
        """The last step that a longer run would share with this one, if there is a plateau."""
        return self.decay_start if self.decay_start > self.warmup_end else None

    def __call__(self, step: int) -> float:
        if step < self.warmup_end:
            return self.start_factor + (1 - self.start_factor) * step / self.warmup_end
        done = min(max(step - self.decay_start, 0) / max(self.decay_end - self.decay_start, 1), 1)
        left = (1 + math.cos(math.pi * done)) / 2 if self.cosine else 1 - done
        return self.floor + (1 - self.floor) * left

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
        """With a plain function: the fields of a callable object would be saved, and win over new ones on resume."""
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self(step))


def stock_schedule(args: PretrainArguments, max_steps: int) -> Callable[[int], float]:
    """One of transformers' own schedules, as a function of the step."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    options = args.lr_scheduler_kwargs if isinstance(args.lr_scheduler_kwargs, dict) else None
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, args.get_warmup_steps(max_steps), max_steps, options)
    if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        raise InputError("This lr_scheduler_type follows the evaluation loss, which needs the Trainer. Choose another.")
    return scheduler.lr_lambdas[0]
