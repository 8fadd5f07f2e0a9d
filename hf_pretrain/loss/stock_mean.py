"""Make a stock Trainer's loss the mean over label tokens, in training and in evaluation."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..compat.modules import model_of
from ..compat.stock_trainer import wrap_methods
from ..interfaces import Batch
from ..modeling.facts import is_causal
from ..noise.padding import IGNORE_INDEX
from .cross_entropy import token_mean_loss


class StockTokenMean:
    """Weighs the loss of each micro-batch by its labels.

    The Trainer gives a model the step's number of labels, and trusts it to divide by that. BART, T5 and BERT do not.
    But without that number every model returns its own mean, with whatever it adds to it, and so does label smoothing.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._step_labels: torch.Tensor | None = None  # What a micro-batch's own number of labels is divided by.
        self._evaluated: list[torch.Tensor] = []  # For each batch of an evaluation: its summed loss, and its labels.

    def install(self) -> None:
        wrappers: dict[str, Callable[..., object]] = {
            "get_batch_samples": self._fetch,
            "compute_loss": self._loss,
            "prediction_step": self._predict,
            "evaluation_loop": self._evaluation,
        }
        wrap_methods(self._trainer, wrappers)

    def _applies(self, batch: Batch) -> bool:
        """A user's own loss may be no mean at all. Rows that ranks split between them are left to the Trainer too."""
        trainer = self._trainer
        is_stock = type(trainer).compute_loss is Trainer.compute_loss
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        return (
            is_stock
            and trainer.compute_loss_func in (None, token_mean_loss)
            and (parallelism is None or parallelism.non_data_parallel_size == 1)
            and torch.is_tensor(batch.get("labels"))
        )

    def _labels_by_row(self, batch: Batch) -> torch.Tensor:
        trainer, labels = self._trainer, batch["labels"]
        first = int(is_causal(model_of(trainer), trainer.data_collator))
        return (labels.reshape(len(labels), -1)[:, first:] != IGNORE_INDEX).sum(1).to(trainer.args.device)

    def _fetch(
        self, fetch: Callable[..., Any], epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], object]:
        trainer = self._trainer
        batches, count = fetch(epoch_iterator, num_batches, device)
        if not batches or not self._applies(batches[0]):
            return batches, count
        labels = torch.cat([self._labels_by_row(batch) for batch in batches]).sum().float()
        if trainer.args.average_tokens_across_devices:
            labels = trainer.accelerator.reduce(labels, "mean")
        if trainer.compute_loss_func is None:  # The Trainer divides the loss by the number of micro-batches.
            labels = labels / len(batches)
        self._step_labels = labels
        return batches, None

    def _loss(
        self,
        compute: Callable[..., Any],
        model: torch.nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: object = None,
    ) -> object:
        if not self._applies(inputs):
            return compute(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs or self._step_labels is None or not self._trainer.is_in_train:
            return compute(model, inputs, return_outputs)
        labels = self._labels_by_row(inputs).sum()  # The Trainer may take them out of `inputs`.
        return _weighted(compute(model, inputs), torch.where(labels > 0, labels / self._step_labels, 0))

    def _predict(
        self, predict: Callable[..., Any], model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any
    ) -> object:
        labels = self._labels_by_row(inputs) if self._applies(inputs) else None
        loss, *others = predict(model, inputs, *args, **kwargs)
        if labels is not None and loss is not None:
            by_row = torch.stack([_weighted(loss.float(), labels), labels.float()], 1)
            self._evaluated.append(self._trainer.accelerator.gather_for_metrics(by_row).sum(0))
        return loss, *others

    def _evaluation(self, loop: Callable[..., EvalLoopOutput], *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """The Trainer's own result weighs the batches by their rows."""
        self._evaluated = []
        output = loop(*args, **kwargs)
        if self._evaluated and output.metrics:
            loss, labels = torch.stack(self._evaluated).cpu().double().sum(0)
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = float(loss / labels)
        return output


def _weighted(mean: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The mean over no labels is NaN, and counts as 0."""
    weight = weight.to(mean.device)
    return torch.where(weight > 0, mean * weight, 0)
