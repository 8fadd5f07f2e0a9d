"""Check a branch's length and schedule against its parent's."""

import copy
import logging

from ...checkpointing.checkpoint import Checkpoint
from ...errors import InputError
from ..arguments import PretrainArguments
from ..optim.schedule import Schedule
from ..plan import RunPlan

logger = logging.getLogger(__name__)

_JUMP = 1.2


def check_branch(args: PretrainArguments, parent: Checkpoint, plan: RunPlan) -> None:
    step, stored = parent.step, parent.position
    assert stored is not None
    if plan.max_steps <= step and plan.max_steps != stored.max_steps:
        raise InputError(
            f"The branch begins after step {step:,} and {stored.tokens:,} tokens, so it has nothing left to train on. "
            f"Its length includes the parent's: for 100 more steps, give --max_steps {step + 100}."
        )
    earlier, left = copy.copy(args), plan.max_steps - step
    vars(earlier).update(parent.metadata.settings)
    if not (left and plan.schedule and (schedule := Schedule.of(earlier, stored.max_steps))):
        return
    rate, now = earlier.learning_rate * schedule(step), args.learning_rate * plan.schedule(step)
    if now > _JUMP * rate or rate > _JUMP * now:
        advice = f" To decay from here, give --lr_scheduler_type warmup_stable_decay --decay_steps {left}." * (
            now < rate
        )
        logger.warning("The learning rate jumps from the parent's %.2e to %.2e.%s", rate, now, advice)
