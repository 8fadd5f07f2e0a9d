"""Check a branch's length and schedule against its parent's."""

import contextlib
import copy
import logging
import math

from ...checkpointing.checkpoint import Checkpoint
from ...errors import InputError
from ..arguments import PretrainArguments
from ..optim.schedule import Schedule, stock_schedule
from ..plan import RunPlan
from .extension import JUMP

logger = logging.getLogger(__name__)


def nothing_left(parent: Checkpoint) -> InputError:
    assert parent.position is not None
    return InputError(
        f"The branch begins after step {parent.step:,} and {parent.position.tokens:,} tokens, so it has nothing left "
        f"to train on. Its length includes the parent's: for 100 more steps, give --max_steps {parent.step + 100}."
    )


def check_branch(args: PretrainArguments, parent: Checkpoint, plan: RunPlan) -> None:
    step, stored = parent.step, parent.position
    assert stored is not None
    if plan.max_steps <= step and plan.max_steps != stored.max_steps:
        raise nothing_left(parent)
    earlier, left = copy.copy(args), plan.max_steps - step
    vars(earlier).update(parent.metadata.settings)
    rate, now = _rate(earlier, stored.max_steps, step), _rate(args, plan.max_steps, step)
    if left and (now > JUMP * rate or rate > JUMP * now):
        advice = f" To decay from here, give --lr_scheduler_type warmup_stable_decay --decay_steps {left}."
        logger.warning("The learning rate jumps from the parent's %.2e to %.2e.%s", rate, now, advice * (now < rate))


def _rate(args: PretrainArguments, max_steps: int, step: int) -> float:
    """NaN for a schedule that follows the loss."""
    with contextlib.suppress(InputError):
        return args.learning_rate * (Schedule.of(args, max_steps) or stock_schedule(args, max_steps))(step)
    return math.nan
