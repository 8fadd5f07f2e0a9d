"""Evaluation with fixed noise, flat memory, and each row counted exactly once."""

import logging
import math
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from accelerate import Accelerator

from ..data.held_out.rows import HeldOutStream
from ..data.sampling.stream import SampleStream
from ..device_batch import DeviceBatch
from ..distributed.collectives import gather, on_main, rank, world_size
from ..errors import InputError
from ..interfaces import Batch, CollateFn, HasTokenizer, HasVariants, TextCollator
from ..loss.computer import LossComputer
from ..loss.cross_entropy import Score
from ..modeling.facts import config_of
from ..noise.padding import IGNORE_INDEX
from ..training.arguments import PretrainArguments

if TYPE_CHECKING:
    from evaluate import EvaluationModule

logger = logging.getLogger(__name__)

_SORTED_BATCHES = 32


class Evaluator:
    """Results do not depend on the batch size, the number of ranks or the step."""

    def __init__(
        self, loss_computer: LossComputer, collator: CollateFn, accelerator: Accelerator, args: PretrainArguments
    ) -> None:
        self.loss_computer, self.collator, self.accelerator, self.rows = (
            loss_computer,
            collator,
            accelerator,
            args.eval_batch_size,
        )
        self._modules: list[EvaluationModule] = []
        on_main(lambda: self._modules.extend(map(_load_metric, args.metrics or [])))
        self.before_batch: Callable[[], None] = lambda: None  # May raise, on all ranks, to end the evaluation.
        self._has_modules = bool(args.metrics)

    def __call__(self, stream: SampleStream, on_batch: Callable[[], object] = lambda: None) -> dict[str, float]:
        model = self.loss_computer.model
        was_training = model.training
        model.eval()
        try:
            with torch.no_grad(), self.accelerator.autocast():
                return self._results(stream, on_batch)
        finally:
            model.train(was_training)

    def _results(self, stream: SampleStream, on_batch: Callable[[], object]) -> dict[str, float]:
        """The pooled results, and for a `HeldOutStream` those of each corpus."""
        parts, names = (stream.parts, stream.pooled) if isinstance(stream, HeldOutStream) else ({"": stream}, [""])
        sums = {name: self._sums(part, on_batch, feed=name in names) for name, part in parts.items()}
        pooled, pooled_sums = [parts[name] for name in names], np.sum([sums[name] for name in names], axis=0)
        if not pooled_sums[1]:
            raise InputError("The evaluation data has no token to predict. Give more of it.")
        results = _means(*pooled_sums.tolist())
        results["perplexity"] = math.exp(min(results["loss"], 700))
        config = config_of(self.loss_computer.model)
        if config and config.is_encoder_decoder and (several := [part for part in pooled if len(part) > 1]):
            results["loss_wrong_source"] = self._loss(several, self.collator, wrong_source=True)
        if isinstance(self.collator, HasVariants):
            results |= {f"loss_{name}": self._loss(pooled, one) for name, one in self.collator.variants().items()}
        for name, own in sums.items():
            results |= {f"{name}_{key}": value for key, value in _means(*own.tolist()).items() if name}
        return results | (on_main(self._module_results) if self._has_modules else {})

    def _sums(self, stream: SampleStream, on_batch: Callable[[], object], feed: bool) -> np.ndarray:
        """Over all ranks: the loss, the labels, those predicted rightly, and their bytes."""
        widths = None
        if self.loss_computer.causal and isinstance(self.collator, TextCollator):
            widths = torch.from_numpy(np.diff(self.collator.vocabulary.spellings[1]))
        sums = np.zeros(4)
        for batch, score in self._scores(stream, self.collator):
            size = 0 if widths is None else widths[score.labels.cpu()].sum()
            sums += [float(score.loss), len(score.labels), float(score.correct), float(size)]
            if self._has_modules and feed:
                self._feed_modules(batch, score)
            on_batch()
        return np.sum(gather(sums), axis=0)

    def _loss(self, streams: list[SampleStream], collator: CollateFn, wrong_source: bool = False) -> float:
        scores = (score for stream in streams for _, score in self._scores(stream, collator, wrong_source))
        sums = sum((np.array([float(score.loss), len(score.labels)]) for score in scores), np.zeros(2))
        loss, labels = np.sum(gather(sums), axis=0).tolist()
        return loss / labels

    def _scores(
        self, stream: SampleStream, collator: CollateFn, wrong_source: bool = False
    ) -> Iterator[tuple[Batch, Score]]:
        for indices in self._batches(stream):
            self.before_batch()
            batch = dict(collator(stream.__getitems__(indices or [0])))
            if not indices:  # A sharded model needs every rank in every forward pass.
                batch["labels"] = torch.full_like(batch["labels"], IGNORE_INDEX)
            if wrong_source:  # From far away: the next window of the same document would be a hint.
                other = collator(stream.__getitems__([(i + len(stream) // 2) % len(stream) for i in indices or [0]]))
                batch |= {name: other[name] for name in ("input_ids", "attention_mask") if name in other}
            yield (
                batch,
                self.loss_computer(self.loss_computer.model, DeviceBatch.from_host(batch, self.accelerator.device)),
            )

    def _batches(self, stream: SampleStream) -> Iterator[list[int]]:
        """This rank's batches, of like lengths. All ranks get equally many, so the last may be empty."""
        turn = self.rows * world_size()
        for first in range(0, len(stream), turn * _SORTED_BATCHES):
            indices = range(first, min(first + turn * _SORTED_BATCHES, len(stream)))
            ordered = [index for _, index in sorted(zip(stream.lengths(indices), indices, strict=True))]
            for at in range(rank() * self.rows, len(ordered) + rank() * self.rows, turn):
                yield ordered[at : at + self.rows]

    def _feed_modules(self, batch: Batch, score: Score) -> None:
        """A module that takes strings gets each row decoded. Any other gets token ids."""
        labels = batch["labels"].reshape(len(batch["labels"]), -1)[:, int(self.loss_computer.causal) :]
        sizes = [size for size in (labels != IGNORE_INDEX).sum(1).tolist() if size]
        mine = [
            [row.tolist() for row in values.split(sizes)] if sizes else []
            for values in (score.predictions, score.labels)
        ]
        for sides in gather(mine):
            for module in self._modules if sides[0] else []:
                if "string" in str(module.features):
                    values = [
                        cast(HasTokenizer, self.collator).tokenizer.batch_decode(rows, skip_special_tokens=True)
                        for rows in sides
                    ]
                else:
                    values = [[token for row in rows for token in row] for rows in sides]
                module.add_batch(predictions=values[0], references=values[1])

    def _module_results(self) -> dict[str, float]:
        results = {}
        for module in self._modules:
            try:
                values = module.compute()
            except (ValueError, TypeError) as error:
                logger.warning("The metric %s failed and is left out: %s", module.name, error)
                continue
            for name, value in values.items():
                if isinstance(value, int | float | np.number):
                    results[name if name == module.name and name != "accuracy" else f"{module.name}_{name}"] = float(
                        value
                    )
        return results


def _means(loss: float, labels: float, correct: float, size: float) -> dict[str, float]:
    means = {"loss": loss / labels, "accuracy": correct / labels} if labels else {}
    return means | ({"bits_per_byte": loss / math.log(2) / size} if size else {})


def _load_metric(name: str) -> "EvaluationModule":
    import evaluate

    try:
        return evaluate.load(name, experiment_id=uuid.uuid4().hex)
    except (OSError, ImportError, ValueError) as error:
        raise InputError(
            f"Cannot load the metric {name!r}: {error} Give --metrics a Hub name or a script's path."
        ) from error
