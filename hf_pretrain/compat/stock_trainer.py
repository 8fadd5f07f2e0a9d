"""Hooks into a stock Trainer, for the public callbacks. `PretrainTrainer` needs none of this."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from ..interfaces import Batch


class TrainerHooks:
    """Wraps a Trainer's methods, once. A callback then sets the hooks that it needs, as often as it likes.

    Attributes:
        before_train: Gets the checkpoint that `train()` will resume from. `on_train_begin` comes too late to change
            the number of steps.
        planned_samples: The run's length, if it is given in epochs.
        train_dataset: Gives the dataset for the training loader. The Trainer's own attribute stays the user's.
        after_fetch: Gets the seconds that a step's batches took to arrive.
        after_micro_batch: By name. Each gets a micro-batch and its loss.
        before_log: May add keys. Those added in `on_log` would reach neither `log_history` nor the trackers.
        load_weights: Loads a checkpoint's weights, or returns False to leave that to the Trainer.
    """

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        if "_hf_pretrain_hooks" not in vars(trainer):
            vars(trainer)["_hf_pretrain_hooks"] = cls(trainer)
        return vars(trainer)["_hf_pretrain_hooks"]

    def __init__(self, trainer: Trainer) -> None:
        self.before_train: Callable[[Path | None], None] = lambda checkpoint: None
        self.planned_samples: float | None = None
        self.train_dataset: Callable[[], object] = lambda: trainer.train_dataset
        self.after_fetch: Callable[[float], None] = lambda seconds: None
        self.after_micro_batch: dict[str, Callable[[Batch, torch.Tensor], None]] = {}
        self.before_log: Callable[[dict[str, float]], None] = lambda logs: None
        self.load_weights: Callable[[Path], bool] = lambda checkpoint: False
        self._trainer = trainer
        wrappers: dict[str, Callable[..., object]] = {
            "train": self._train,
            "get_train_dataloader": self._loader,
            "get_batch_samples": self._fetch,
            "training_step": self._step,
            "log": self._log,
            "_load_from_checkpoint": self._load,
            "_load_best_model": self._load_best,
        }
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))

    def _train(
        self, train: Callable[..., object], resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> object:
        wanted = resume_from_checkpoint
        folder = get_last_checkpoint(self._trainer.args.output_dir) if wanted is True else wanted
        self.before_train(Path(folder) if folder else None)
        return train(resume_from_checkpoint, *args, **kwargs)

    def _loader(self, make: Callable[[], object]) -> object:
        with mock.patch.object(self._trainer, "train_dataset", self.train_dataset()):
            return make()

    def _fetch(self, fetch: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        start = time.perf_counter()
        batches = fetch(*args, **kwargs)
        self.after_fetch(time.perf_counter() - start)
        return batches

    def _step(
        self, step: Callable[..., torch.Tensor], model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        batch = dict(inputs)  # The Trainer takes the labels out of `inputs`.
        loss = step(model, inputs, *args, **kwargs)
        for hook in list(self.after_micro_batch.values()):
            hook(batch, loss)
        return loss

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self.before_log(logs)
        log(logs, *args, **kwargs)

    def _load(self, load: Callable[..., None], resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self.load_weights(Path(resume_from_checkpoint)):
            load(resume_from_checkpoint, *args, **kwargs)

    def _load_best(self, load: Callable[[], None]) -> None:
        if not self.load_weights(Path(str(self._trainer.state.best_model_checkpoint))):
            load()


def replace_dataset(loader: object, dataset: object) -> None:
    """The Trainer makes its loader before a callback learns where the run resumes."""
    vars(getattr(loader, "base_dataloader", loader))["dataset"] = dataset


def isolate_loader_seed(loader: object) -> None:
    """A loader draws a seed from the global generator when it starts, which after a resume would shift dropout."""
    vars(getattr(loader, "base_dataloader", loader))["generator"] = torch.Generator()
