"""How far a run has come through its data, and the checks that guard going on from there."""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch

from ..compat.columns import ModelColumnsOnly
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank
from ..errors import InputError
from ..interfaces import HasNoiseSettings, Json
from ..metrics.step_stats import field_of
from ..storage import read_json
from .mixture_state import MixtureState

logger = logging.getLogger(__name__)

TRAINER_STATE = "trainer_state.json"


class Progress(NamedTuple):
    """A checkpoint's step, and the stored state of its `DataPosition` and its `SmoothedMetrics`."""

    step: int
    position: Json | None
    metrics: Json


def read_progress(checkpoint: Path | None) -> Progress:
    """The plain loop stores these at the top of `trainer_state.json`, and a Trainer under its callbacks' names."""
    state = read_json(checkpoint / TRAINER_STATE) if checkpoint and (checkpoint / TRAINER_STATE).exists() else {}
    if "position" in state:
        totals = {"tokens": state["position"]["tokens"], "seconds": state["seconds_trained"]}  # All of format 1's.
        return Progress(state["global_step"], state["position"], state.get("metrics", {"totals": totals}))
    callbacks = [entry for entry in state.get("stateful_callbacks", {}).values() if isinstance(entry, dict)]
    position = next((entry["position"] for entry in callbacks if "position" in entry), None)
    metrics = next((entry for entry in callbacks if {"steps", "totals"} <= entry.keys()), {})
    return Progress(state.get("global_step", 0), position, metrics)


def steps_for(samples: float, global_batch: int, progress: Progress) -> int:
    """The step at which a run has trained on `samples`, whatever its global batch was before."""
    trained = progress.step * global_batch if progress.position is None else progress.position["trained"]
    return progress.step + max(math.ceil((samples - trained) / global_batch), 0)


class DataPosition:
    """`samples` is the stream position of the next step. Between steps it is all that a resume needs."""

    def __init__(self, stream: SampleStream, collator: object, global_batch: int, max_steps: int) -> None:
        self.stream, self.global_batch, self.max_steps = stream, global_batch, max_steps
        stream.forget_run()
        self.mixture = MixtureState(stream)
        self.mixture_changed = False  # In the last step.
        self.samples, self.trained, self.skipped = stream.origin, 0, 0
        self.tokens: int | torch.Tensor = 0  # A tensor while training, so that counting does not wait for the device.
        collator = collator.collator if isinstance(collator, ModelColumnsOnly) else collator
        collator = getattr(collator, "collator", collator)  # A user's wrapper.
        noise = collator.settings() if isinstance(collator, HasNoiseSettings) else {}
        named = stream.fingerprint(self.mixture.fingerprints) | {
            f"collator {name}": value for name, value in noise.items()
        }
        self.fingerprint = json.loads(json.dumps(named | {"collator": type(collator).__name__}, default=str))

    def start(self, step: int, stored: Json | None, skip_samples: int, accept_data_change: bool) -> None:
        """Move the stream to where the checkpoint of `step` stopped. `stored` is None if it holds no position."""
        if step:
            self._restore(stored, step, accept_data_change)
        self._skip_to_total(skip_samples)
        self.stream.offset, self._step = self.samples, step

        def to_position(point: float, unit: str) -> int:
            if point > 1 and unit == "samples":
                return int(point)
            at_step = round(point * self.max_steps) if point <= 1 else int(point)
            return self.samples + (at_step - step) * self.global_batch

        self.stream.plan_stages(to_position, self.samples + (self.max_steps - step) * self.global_batch)
        if step and stored is not None:
            self.mixture.restore(stored)

    def stage_metrics(self) -> dict[str, float]:
        """Keys for a log line, once the mixture has changed."""
        history = self.mixture.history
        return {"stage": len(history), "stage_start": history[-1]["step"]} if len(history) > 1 else {}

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
        return {
            "samples": self.samples,
            "tokens": int(self.tokens),
            "trained": self.trained,
            "skipped": self.skipped,
            "max_steps": self.max_steps,
            "global_batch": self.global_batch,
            "fingerprint": self.fingerprint,
            "mixture": self.mixture.state(self.samples),
        }

    def _restore(self, stored: Json | None, step: int, accept_data_change: bool) -> None:
        if stored is None:
            self.samples = self.trained = step * self.global_batch
            _warn(
                f"The checkpoint holds no data offset. Going on at sample {self.samples:,}: step {step:,} times the "
                f"global batch of {self.global_batch}, which is right only if that batch has not changed."
            )
            return
        self._check_fingerprint(stored["fingerprint"], accept_data_change)
        self.samples, self.trained, self.skipped = stored["samples"], stored["trained"], stored["skipped"]
        self.tokens = stored["tokens"]
        if stored["global_batch"] != self.global_batch:
            left, before = max(self.max_steps - step, 0), max(stored["max_steps"] - step, 0)
            _warn(
                f"The global batch changed from {stored['global_batch']} to {self.global_batch}. The data goes on at "
                f"sample {self.samples:,}. The schedule counts steps: it goes on at step {step:,} of "
                f"{self.max_steps:,} (was {stored['max_steps']:,}) with the same peak rate, and the steps left cover "
                f"{left * self.global_batch:,} samples, where they would have covered "
                f"{before * stored['global_batch']:,}."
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
