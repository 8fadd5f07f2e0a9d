"""The base of our callbacks."""

import weakref
from typing import Protocol, runtime_checkable

import torch
from transformers import Trainer, TrainerCallback, TrainerState

from ..checkpointing.position import DataPosition
from ..compat.modules import model_of
from ..compat.stack import calling_trainer
from ..compat.stock_trainer import TrainerHooks
from ..interfaces import Batch, Json
from ..metrics.smoothed import SmoothedMetrics
from ..metrics.step_stats import StepStats
from ..modeling.facts import is_causal

_stock_stats: weakref.WeakKeyDictionary[Trainer, StepStats] = weakref.WeakKeyDictionary()


class RunState(Protocol):
    """What callbacks read from a `TrainingRun`."""

    position: DataPosition | None
    metrics: SmoothedMetrics


@runtime_checkable
class BatchObserver(Protocol):
    """A callback that `PretrainTrainer` shows each micro-batch to."""

    def on_micro_batch(self, batch: Batch, loss: torch.Tensor) -> None: ...


class AttachedCallback(TrainerCallback):
    """A callback that needs its Trainer.

    `PretrainTrainer` hands itself over with `attach`, and its run does the work. The stock Trainer hands over nothing,
    so there the callback looks it up, and does the work itself.
    """

    run: RunState | None = None
    _attached: Trainer | None = None

    def attach(self, trainer: Trainer, run: RunState) -> None:
        self._attached, self.run = trainer, run

    def detach(self) -> None:
        """For a callback that is used again, perhaps in a stock Trainer."""
        self._attached = self.run = None

    @property
    def trainer(self) -> Trainer:
        return self._attached or calling_trainer()

    def stored_state(self, state: TrainerState) -> Json:
        return stored_state(type(self).__name__, state)

    def count_stock_steps(self) -> None:
        """At the start of training, begin `stock_stats` anew. Callbacks share it, so a step is counted once."""
        trainer = self.trainer
        stats = _stock_stats[trainer] = StepStats(
            trainer.args.device, is_causal(model_of(trainer), trainer.data_collator)
        )
        hooks = TrainerHooks.of(trainer)
        hooks.after_micro_batch["stats"], hooks.after_fetch = stats.add, stats.add_data_seconds
        self._stock_trainer = weakref.ref(trainer)

    @property
    def stock_stats(self) -> StepStats:
        return _stock_stats[self._stock_trainer() or self.trainer]


def stored_state(callback_name: str, state: TrainerState) -> Json:
    """What a callback saved in the checkpoint that training resumes from. Empty on a fresh start."""
    entries: Json = vars(state)["stateful_callbacks"]
    stored = entries.setdefault(callback_name, {})  # The next save needs the entry.
    return stored if state.global_step else {}
