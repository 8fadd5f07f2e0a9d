"""The base of our callbacks."""

import weakref
from typing import TYPE_CHECKING

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpointing.reservation import check_not_reserved
from ..compat.modules import model_of
from ..compat.stock_trainer import TrainerHooks, calling_trainer
from ..interfaces import Batch, Json
from ..loss.stock_mean import StockTokenMean
from ..metrics.step_stats import StepStats
from ..modeling.facts import is_causal
from ..modeling.token_ids import apply_ids

if TYPE_CHECKING:
    from ..training.run import TrainingRun

_stock_stats: weakref.WeakKeyDictionary[Trainer, StepStats] = weakref.WeakKeyDictionary()


class AttachedCallback(TrainerCallback):
    """A callback that needs its Trainer.

    `PretrainTrainer` hands itself over with `attach`, and its run does the work. The stock Trainer hands over nothing,
    so there the callback looks it up, and does the work itself. Any one of them gives that Trainer the true loss,
    fixed noise in evaluations, and a model that generates with the batches' ids.
    """

    run: "TrainingRun | None" = None
    _attached: Trainer | None = None

    def attach(self, trainer: Trainer | None, run: "TrainingRun | None") -> None:
        self._attached, self.run = trainer, run

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.run is None:
            check_not_reserved(args.output_dir, "The stock Trainer", "Use a PretrainTrainer, and add")
            self.hook_stock_trainer()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self.run is None:
            self.hook_stock_trainer()  # The callback may have been added after the Trainer was made.
            apply_ids(model_of(self.trainer), self.trainer.data_collator)

    def on_micro_batch(self, batch: Batch, loss: torch.Tensor) -> None:
        """`PretrainTrainer` calls this after each backward pass."""

    @property
    def trainer(self) -> Trainer:
        return self._attached or calling_trainer()

    def hook_stock_trainer(self) -> None:
        hooks = TrainerHooks.of(self.trainer)
        if not hooks.averages_loss:
            StockTokenMean(self.trainer).install()
            hooks.averages_loss = True

    def count_stock_steps(self) -> None:
        """At the start of training, begin `stock_stats` anew. Callbacks share it, so a step is counted once."""
        trainer = self.trainer
        causal = is_causal(model_of(trainer), trainer.data_collator)
        stats = _stock_stats[trainer] = StepStats(trainer.args.device, causal)
        hooks = TrainerHooks.of(trainer)
        hooks.after_micro_batch["stats"], hooks.after_fetch = stats.add, stats.add_data_seconds
        self._stock_trainer = weakref.ref(trainer)

    @property
    def stock_stats(self) -> StepStats:
        return _stock_stats[self._stock_trainer() or self.trainer]


def stored_state(callback: TrainerCallback, state: TrainerState) -> Json:
    """What a callback saved in the checkpoint that training resumes from. Empty on a fresh start."""
    entries: Json = vars(state)["stateful_callbacks"]
    stored = entries.setdefault(type(callback).__name__, {})  # The next save needs the entry.
    return stored if state.global_step else {}
