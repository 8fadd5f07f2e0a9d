"""Find a stock Trainer, which hands itself to no callback, and hook into it. `PretrainTrainer` needs none of this."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Self, TypeVar
from unittest import mock

import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from ..data.sampling.stream import SampleStream
from ..errors import InputError
from ..interfaces import Batch, HasFixedNoise

Loader = TypeVar("Loader")


class TrainerHooks:
    """Wraps a Trainer's methods, once. A callback then sets the hooks that it needs, as often as it likes."""

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        if "_hf_pretrain_hooks" not in vars(trainer):
            vars(trainer)["_hf_pretrain_hooks"] = cls(trainer)
        return vars(trainer)["_hf_pretrain_hooks"]

    def __init__(self, trainer: Trainer) -> None:
        # Gets the checkpoint to resume from. `on_train_begin` comes too late to change the number of steps.
        self.before_train: Callable[[Path | None], None] = lambda checkpoint: None
        self.planned_samples: float | None = None  # The run's length, if it is given in epochs.
        self.train_dataset: Callable[[], object] = lambda: trainer.train_dataset  # For the training loader only.
        self.views: list[SampleStream] = []  # What `train_dataset` has returned.
        self.after_fetch: Callable[[float], None] = lambda seconds: None  # Gets the wait for a step's batches.
        self.after_micro_batch: dict[str, Callable[[Batch, torch.Tensor], None]] = {}  # Each gets it, and its loss.
        self.before_log: Callable[[dict[str, float]], None] = lambda logs: None  # `on_log` is too late to add keys.
        self.load_weights: Callable[[Path], bool] = lambda checkpoint: False  # False leaves it to the Trainer.
        self.averages_loss = False  # Whether a callback has wrapped the loss.
        self._trainer = trainer
        wrappers: dict[str, Callable[..., object]] = {
            "train": self._train,
            "get_train_dataloader": self._loader,
            "get_eval_dataloader": functools.partial(with_fixed_noise, trainer),
            "get_test_dataloader": functools.partial(with_fixed_noise, trainer),
            "get_batch_samples": self._fetch,
            "training_step": self._step,
            "log": self._log,
            "_load_from_checkpoint": self._load,
            "_load_best_model": self._load_best,
        }
        wrap_methods(trainer, wrappers)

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


def wrap_methods(trainer: Trainer, wrappers: Mapping[str, Callable[..., object]]) -> None:
    """Each wrapper gets the method of its name, and then that method's arguments."""
    for name, wrapper in wrappers.items():
        method = getattr(trainer, name)
        setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))


def with_fixed_noise(trainer: Trainer, make_loader: Callable[..., Loader], *args: Any, **kwargs: Any) -> Loader:
    """Make one of the Trainer's loaders so that every pass over it has the same noise."""
    collator = trainer.data_collator
    fixed = collator.with_fixed_noise() if isinstance(collator, HasFixedNoise) else collator
    with mock.patch.object(trainer, "data_collator", fixed):
        return make_loader(*args, **kwargs)


def replace_dataset(loader: object, old: Sequence[object], new: object) -> None:
    """The Trainer makes its loader, over one of `old`, before a callback learns where the run resumes.

    The loader also gets a generator of its own: a seed drawn from the global one would shift dropout after a resume.
    """
    fields = vars(getattr(loader, "base_dataloader", loader))
    fields["generator"] = torch.Generator()
    if any(fields["dataset"] is dataset for dataset in old):
        fields["dataset"] = new
    else:  # A subclass has wrapped it in a dataset of its own, which must stay.
        for dataset in old:
            vars(dataset).update(vars(new))


def _trainer_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            yield frame


def running_trainer() -> Trainer | None:
    """The Trainer whose method is running, if there is one."""
    return next((frame.f_locals["self"] for frame in _trainer_frames()), None)


def calling_trainer() -> Trainer:
    if (trainer := running_trainer()) is None:
        raise InputError("This callback works only inside a transformers.Trainer: pass it as callbacks=[...].")
    return trainer


def count_shifted_labels(labels: torch.Tensor, count: torch.Tensor | int | None) -> None:
    """Make the calling Trainer leave each row's first label out of `count`, now and from now on.

    It does so by itself for most causal models, but not for those with no `loss_type`, such as GPT-2.
    """
    frames = list(_trainer_frames())
    if frames and isinstance(count, torch.Tensor) and not (trainer := frames[0].f_locals["self"])._loss_shifts_labels:
        trainer._loss_shifts_labels = True
        step = next((frame.f_locals["batch_samples"] for frame in frames if "batch_samples" in frame.f_locals), None)
        count.copy_(trainer._get_num_items_in_batch(step or [{"labels": labels}], count.device))
