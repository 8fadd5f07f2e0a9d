"""How far a run has read its data, and the checks before it continues from there."""

import json
import logging
import math
import re
from collections.abc import Iterable

import torch

from ..compat.columns import ModelColumnsOnly
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank
from ..errors import InputError
from ..interfaces import HasNoiseSettings, Json
from ..metrics.step_stats import field_of
from ..ownership import DifferentRun
from .checkpoint import Checkpoint
from .metadata import StoredPosition
from .mixture_state import MixtureState

logger = logging.getLogger(__name__)


def epoch_length(stream: SampleStream, checkpoint: Checkpoint | None) -> int:
    """The rows of an epoch. A resumed run ends where it was planned to."""
    stored = checkpoint.position if checkpoint and not checkpoint.is_parent else None
    return stream.full_length if stored and stored.counts_unused_corpora else stream.epoch_length


def steps_for(samples: float, global_batch: int, checkpoint: Checkpoint | None) -> int:
    """The step at which a run has trained on `samples`, whatever its global batch was before."""
    step = checkpoint.step if checkpoint else 0
    trained = checkpoint.position.trained if checkpoint and checkpoint.position else step * global_batch
    return step + max(math.ceil((samples - trained) / global_batch), 0)


class DataPosition:
    """Counts a run's samples. Between steps, those counts are all that a resume needs: see `StoredPosition`."""

    def __init__(
        self, stream: SampleStream, collator: object, global_batch: int, max_steps: int, planned_samples: float | None
    ) -> None:
        """`planned_samples` is the run's length, if that is given in tokens or epochs."""
        self.global_batch, self.max_steps, self._planned_samples = global_batch, max_steps, planned_samples
        self.mixture = MixtureState(stream)
        self.epoch_length = stream.epoch_length
        self.mixture_changed = False  # In the last step.
        self.has_other_data = False  # Than the checkpoint had.
        self.samples, self.trained, self.skipped = stream.offset, 0, 0
        self.tokens: int | torch.Tensor = 0  # A tensor while training, so that counting does not wait for the device.
        collator = collator.collator if isinstance(collator, ModelColumnsOnly) else collator
        collator = getattr(collator, "collator", collator)  # A user's wrapper.
        noise = collator.settings() if isinstance(collator, HasNoiseSettings) else {}
        named = stream.fingerprint(self.mixture.fingerprints)
        named |= {f"collator {name}": value for name, value in noise.items()}
        self.fingerprint = json.loads(json.dumps(named | {"collator": type(collator).__name__}, default=str))

    @property
    def stream(self) -> SampleStream:
        """A view of the samples that are left to train on."""
        return self.mixture.stream.sliced(self.samples, max(self.max_steps - self._step, 0) * self.global_batch)

    def start(
        self,
        step: int,
        stored: StoredPosition | None,
        skip_samples: int,
        accept_data_change: bool,
        branches: bool = False,
    ) -> None:
        """Continue where the checkpoint of `step` stopped. `stored` is None if it holds no position.

        A run that `branches` from it may have other corpora, weights, rows and noise.
        """
        self._step, self._first_batch = step, stored.first_batch if stored else self.global_batch
        if stored is not None:
            self.samples, self.tokens = stored.samples, stored.tokens
            self.trained, self.skipped = stored.trained, stored.skipped
            if stored.counts_unused_corpora and not branches:
                self.epoch_length = self.mixture.stream.full_length
        if step and not branches:
            self._check(stored, step, accept_data_change)
        elif stored is not None and not accept_data_change:
            self.mixture.check_same_texts(stored.mixture)
        self._skip_to_total(skip_samples)
        end_of_run = self.samples + (self.max_steps - step) * self.global_batch
        self.mixture.stream = self.mixture.stream.staged(self._stage_position, end_of_run)
        if stored is not None:
            self.mixture.restore(stored.mixture, stored.samples, branches)

    def _stage_position(self, point: float, unit: str) -> int:
        """The sample at which a stage starts or ends. A `point` up to 1 is a fraction of the run."""
        if point > 1 and unit == "samples":
            return int(point)
        if point <= 1 and self._planned_samples and (batch := self._first_batch):
            # A length in tokens or epochs fixes the data, so a later change of the batch must not move a stage.
            return self.samples - self.trained + round(point * math.ceil(self._planned_samples / batch)) * batch
        at_step = round(point * self.max_steps) if point <= 1 else int(point)
        return self.samples + (at_step - self._step) * self.global_batch

    def stage_metrics(self) -> dict[str, float]:
        """Keys for a log line, once the mixture has changed."""
        history = self.mixture.history
        return {"stage": len(history), "stage_start": history[-1]["step"]} if len(history) > 1 else {}

    def level(self, sample: int) -> str:
        """Changes with whatever makes the loss and the gradient of a step jump for good: the mixture and the batch."""
        segment = self.mixture.stream.schedule.segment_at(sample)
        return f"{self.global_batch} rows from sample {segment.start}"

    def advance(self, totals: torch.Tensor) -> None:
        """Count a step, given its totals from `StepStats`."""
        self._step += 1
        self.mixture_changed = self.mixture.note_step(self._step, self.samples + self.global_batch - 1)
        self.samples += self.global_batch
        self.trained += self.global_batch
        self.tokens = self.tokens + field_of(totals, "tokens").long()

    @property
    def last_samples(self) -> range:
        return range(self.samples - self.global_batch, self.samples)

    def state(self) -> Json:
        return StoredPosition(
            samples=self.samples,
            tokens=int(self.tokens),
            trained=self.trained,
            skipped=self.skipped,
            max_steps=self.max_steps,
            global_batch=self.global_batch,
            fingerprint=self.fingerprint,
            mixture=self.mixture.state(self.samples),
            first_batch=self._first_batch,
            counts_unused_corpora=self.epoch_length != self.mixture.stream.epoch_length,
        )._asdict()

    def _check(self, stored: StoredPosition | None, step: int, accept_data_change: bool) -> None:
        if stored is None:
            self.samples = self.trained = step * self.global_batch
            _warn(
                f"The checkpoint holds no data offset. Continuing at sample {self.samples:,}: step {step:,} times the "
                f"global batch of {self.global_batch}, which is right only if that batch has not changed."
            )
            return
        fixed = self.mixture.changed_by_a_fix(stored.mixture)
        excused = {f"dataset {number + 1} windows" for number in fixed}
        if any(stored.fingerprint.get(name) != self.fingerprint.get(name) for name in excused):
            excused.add("weights")  # By default they follow the numbers of rows.
        compared = {name: value for name, value in stored.fingerprint.items() if name not in excused}
        self._check_fingerprint(compared, accept_data_change)
        if fixed:
            _warn(rows_changed(fixed.values()))
        if stored.global_batch != self.global_batch:
            left, before = max(self.max_steps - step, 0), max(stored.max_steps - step, 0)
            _warn(
                f"The global batch changed from {stored.global_batch} to {self.global_batch}. The data continues at "
                f"sample {self.samples:,}. The schedule counts steps: it continues at step {step:,} of "
                f"{self.max_steps:,} (was {stored.max_steps:,}) with the same peak rate. The remaining steps cover "
                f"{left * self.global_batch:,} samples, where they would have covered "
                f"{before * stored.global_batch:,}."
            )

    def _skip_to_total(self, total: int) -> None:
        """Skip until `total` samples have been skipped in the whole run, so that the same command skips only once."""
        if total < 0:
            raise InputError(f"skip_samples is {total}: give 0 or more.")
        if total > self.skipped:
            first, self.samples = self.samples, self.samples + total - self.skipped
            _warn(f"Skipping samples {first:,} to {self.samples - 1:,}.")
            self.skipped = total

    def _check_fingerprint(self, stored: Json, accept: bool) -> None:
        """Only what the checkpoint recorded counts, so a later release may add settings."""
        changed = (name for name, value in stored.items() if self.fingerprint.get(name) != value)
        changes = list(dict.fromkeys(self._describe(name, stored) for name in changed))
        self.has_other_data = bool(changes)
        if changes and not accept:
            raise other_data("; ".join(changes))
        if changes:
            _warn(f"Resuming although this has changed: {'; '.join(changes)}.")

    def _describe(self, name: str, stored: Json) -> str:
        """A corpus goes by its name. Once its text is another, the rest of its entries say nothing more."""
        names = self.mixture.stream.names
        if name == "weights" and len(stored[name]) < len(names):
            return f"the corpora (there were {len(stored[name])}, and now they are {', '.join(names)})"
        if found := re.match(r"dataset (\d+) ", name):
            number = int(found[1])
            if number > len(names):
                return f"corpus {number} is gone"
            digests = (f"dataset {number} {kind}" for kind in ("text", "rows"))
            if any(stored.get(key) != self.fingerprint.get(key) for key in digests):
                return f"the text (it is now that of {names[number - 1]})"
        return f"{name} (was {stored[name]}, is {self.fingerprint.get(name, 'gone')})"


def other_data(change: str) -> DifferentRun:
    return DifferentRun(
        f"The checkpoint's run cannot go on exactly, because this has changed: {change}. For a new run, give a new "
        "folder, such as --output_dir new-run. To resume anyway, add --accept_data_change."
    )


def rows_changed(corpora: Iterable[str]) -> str:
    return (
        f"A fix since this run began changes the rows of {', '.join(corpora)}. It goes on from the same sample, so it "
        "may repeat or miss some text until the epoch ends."
    )


def _warn(message: str) -> None:
    if rank() == 0:
        logger.warning(message)
