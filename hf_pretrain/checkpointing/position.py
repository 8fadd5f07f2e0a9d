"""How far a run has read its data, and the checks before it continues from there."""

import json
import logging
import math
from fractions import Fraction

import torch

from ..compat.columns import ModelColumnsOnly
from ..data.sampling.mixture import Mixture
from ..data.sampling.stages import Segment
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank
from ..errors import InputError
from ..interfaces import HasNoiseSettings, Json
from ..metrics.step_stats import field_of
from .checkpoint import Checkpoint
from .metadata import StoredPosition

logger = logging.getLogger(__name__)


def epoch_length(stream: SampleStream, stored: StoredPosition | None) -> int:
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
        self.mixture_changed = False  # In the last step.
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

    def start(self, step: int, stored: StoredPosition | None, skip_samples: int, accept_data_change: bool) -> None:
        """Continue where the checkpoint of `step` stopped. `stored` is None if it holds no position."""
        self._step, self._first_batch = step, stored.first_batch if stored else self.global_batch
        self.epoch_length = epoch_length(self.mixture.stream, stored)
        if step:
            self._restore(stored, step, accept_data_change)
        self._skip_to_total(skip_samples)
        end_of_run = self.samples + (self.max_steps - step) * self.global_batch
        self.mixture.stream = self.mixture.stream.staged(self._stage_position, end_of_run)
        if stored is not None:
            self.mixture.restore(stored.mixture, stored.samples)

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

    def _restore(self, stored: StoredPosition | None, step: int, accept_data_change: bool) -> None:
        if stored is None:
            self.samples = self.trained = step * self.global_batch
            _warn(
                f"The checkpoint holds no data offset. Continuing at sample {self.samples:,}: step {step:,} times the "
                f"global batch of {self.global_batch}, which is right only if that batch has not changed."
            )
            return
        self._check_fingerprint(stored.fingerprint, accept_data_change)
        self.samples, self.tokens = stored.samples, stored.tokens
        self.trained, self.skipped = stored.trained, stored.skipped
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
        changes = [
            f"{name} (was {value}, is {self.fingerprint.get(name, 'gone')})"
            for name, value in stored.items()
            if self.fingerprint.get(name) != value
        ]
        if changes and not accept:
            raise InputError(
                f"Cannot resume exactly, because this has changed since the checkpoint: {'; '.join(changes)}. Undo "
                "that, start a new run in another output_dir, or resume anyway with --accept_data_change."
            )
        if changes:
            _warn(f"Resuming although this has changed: {'; '.join(changes)}.")


def _warn(message: str) -> None:
    if rank() == 0:
        logger.warning(message)


class MixtureState:
    """The corpora that a run has had, and the mixtures that it has used.

    A corpus is known by its fingerprint, not by its place in the list. It keeps the number that seeds its order.
    """

    def __init__(self, stream: SampleStream) -> None:
        self.stream = stream
        self.history: list[Json] = []  # For each mixture so far, its first step, and its shares by corpus name.
        self.fingerprints = stream.dataset_fingerprints()
        self._absent: list[Json] = []  # Corpora that the run has had, and may get back.
        self._segment_start: int | None = None

    def restore(self, stored: Json, samples: int) -> None:
        """Replace `stream` by a view that continues from the `stored` state, at position `samples`."""
        corpora, self.history = stored["corpora"], list(stored["history"])
        active = [corpus for corpus in corpora if "share" in corpus]
        mixture = Mixture([Fraction(corpus["share"]) for corpus in active])
        segment = Segment(stored["start"], mixture, tuple(corpus["before"] for corpus in active))
        given = {corpus["order"]: corpus["before"] for corpus in corpora}
        given |= {corpus["order"]: count for corpus, count in zip(active, segment.counts(samples), strict=True)}

        orders = self._match(corpora, active)
        self._absent = [
            {key: corpus[key] for key in ("fingerprint", "order", "era") if key in corpus}
            | {"before": given[corpus["order"]]}
            for corpus in corpora
            if corpus["order"] not in orders
        ]
        new = [name for name, order in zip(self.stream.names, orders, strict=True) if order not in given]
        if new and rank() == 0 and any(corpus["order"] not in orders for corpus in active):
            logger.warning(
                "A corpus has gone, and these start from their beginning: %s. If they hold its text, that is trained "
                "on again, and their held-out part may have been trained on.",
                ", ".join(new),
            )
        self._segment_start = segment.start
        if orders != [corpus["order"] for corpus in active]:
            segment = Segment(samples, self.stream.mixture_at(samples), tuple(given.get(one, 0) for one in orders))
        self.stream = self.stream.resumed(samples, segment, orders)
        memos = {corpus["order"]: corpus["era"] for corpus in corpora if "era" in corpus}
        for number, dataset, rows in self.stream.streamed(samples):
            if orders[number] in memos:
                dataset.remember(memos[orders[number]], rows)

    def note_step(self, step: int, sample: int) -> bool:
        """Add the mixture of this step to `history` if it is a new one. Returns whether the mixture has changed."""
        segment = self.stream.schedule.segment_at(sample)
        changed = self._segment_start not in (None, segment.start)
        if changed or not self.history:
            shares = dict(zip(self.stream.names, map(float, segment.mixture.shares), strict=True))
            self.history.append({"step": step if changed else 1, "shares": shares})
        self._segment_start = segment.start
        return changed

    def state(self, samples: int) -> Json:
        segment = self.stream.schedule.segment_at(max(samples - 1, 0))
        shares = zip(self.stream.order_numbers, segment.mixture.shares, segment.before, strict=True)
        active = [
            {"name": name, "fingerprint": fingerprint, "order": order, "share": str(share), "before": before}
            for name, fingerprint, (order, share, before) in zip(
                self.stream.names, self.fingerprints, shares, strict=True
            )
        ]
        for number, dataset, rows in self.stream.streamed(samples):
            active[number]["era"] = dataset.memo(rows)
        return {"start": segment.start, "corpora": active + self._absent, "history": self.history}

    def _match(self, corpora: list[Json], active: list[Json]) -> list[int]:
        """The order number of each dataset of the stream. One that the run has never had gets a new number."""
        free = list(corpora)
        found: list[Json | None] = []
        for fingerprint in self.fingerprints:
            found.append(next((corpus for corpus in free if corpus["fingerprint"] == fingerprint), None))
            free = [corpus for corpus in free if corpus is not found[-1]]
        if len(found) == len(active):  # A corpus that was edited, or cut into other windows, keeps its place.
            for number, (old, name) in enumerate(zip(active, self.stream.names, strict=True)):
                if found[number] is None and old in free and old.get("name", name) == name:
                    found[number] = old
        fresh = iter(range(len(corpora), len(corpora) + len(found)))
        return [next(fresh) if corpus is None else corpus["order"] for corpus in found]
