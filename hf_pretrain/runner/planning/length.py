"""The length of a run that is given none: its default epochs, cut short so that no corpus is repeated more often."""

import bisect
import logging
import math

from ...data.sampling.mixture import Mixture
from ...data.sampling.stages import MixtureSchedule, place_stages
from ...data.sampling.stream import SampleStream
from ..settings.resolve import Arguments, Settings
from .machines import machine_for

logger = logging.getLogger(__name__)


def limit_repeats(settings: Settings[Arguments], stream: SampleStream) -> None:
    """For a new run, once its batch is known. Checkpoints store the epochs that this sets."""
    args = settings.args
    batch = machine_for(args).topology.global_batch(args)
    if steps := steps_within_epochs(settings, stream, batch):
        message = "No length is given, so the run ends before any corpus is repeated over %g times.%s"
        shares = zip(stream.names, stream.shares, stream.sizes, strict=True)
        if unfinished := [name for name, share, size in shares if 0 < share * steps * batch < size]:
            remark = f" It reads only a part of {', '.join(unfinished)}: change the weights, or give --max_tokens."
            logger.warning(message, args.num_train_epochs, remark)
        else:
            logger.info(message, args.num_train_epochs, " --max_tokens sets another.")
        # Half a step less, since `RunPlan` rounds up.
        settings.update({"num_train_epochs": float(f"{(steps - 0.5) * batch / stream.epoch_length:.6g}")})


def steps_within_epochs(settings: Settings[Arguments], stream: SampleStream, batch: int) -> int | None:
    """The most steps that pass over no corpus more than `num_train_epochs` times. None if the length needs no cut."""
    epochs = settings.args.num_train_epochs
    if settings.has_length or stream.full_length != sum(stream.sizes):  # A script may give its stream a length.
        return None
    planned = epochs * stream.epoch_length / batch

    def repeats_more(steps: float) -> bool:
        def position(point: float, unit: str) -> int:
            if point <= 1:
                return round(point * steps) * batch
            return int(point) * (batch if unit == "steps" else 1)

        changes = place_stages(stream.stages, position, None)
        schedule = MixtureSchedule.of([(start, Mixture(weights or stream.shares)) for start, weights in changes])
        counts = schedule.counts(round(steps * batch))
        return any(count > math.ceil(epochs * size) for count, size in zip(counts, stream.sizes, strict=True))

    if not repeats_more(planned):
        return None
    return max(bisect.bisect(range(1, math.ceil(planned)), False, key=repeats_more), 1)
