"""The evaluator for `--metrics`: modules of the `evaluate` library."""

import logging
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from ..distributed.collectives import gather, on_main
from ..errors import InputError
from ..interfaces import Batch, HasTokenizer
from ..loss.cross_entropy import Score
from ..noise.padding import IGNORE_INDEX
from .evaluation import Evaluation

if TYPE_CHECKING:
    from evaluate import EvaluationModule

logger = logging.getLogger(__name__)


class MetricModules:
    """Only rank 0 loads them. It gets the predictions of all ranks."""

    def __init__(self, names: Sequence[str]) -> None:
        self._modules: list[EvaluationModule] = []
        on_main(lambda: self._modules.extend(map(_load_metric, names)))

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        for stream in evaluation.pooled.values():
            for batch, score in evaluation.scores(stream):
                self._add_batch(evaluation, batch, score)
        return on_main(self._results)

    def _add_batch(self, evaluation: Evaluation, batch: Batch, score: Score) -> None:
        """A module that takes strings gets each row decoded. Any other gets token ids."""
        labels = batch["labels"].reshape(len(batch["labels"]), -1)[:, int(evaluation.loss_computer.causal) :]
        sizes = [size for size in (labels != IGNORE_INDEX).sum(1).tolist() if size]
        mine = [
            [row.tolist() for row in values.split(sizes)] if sizes else []
            for values in (score.predictions, score.labels)
        ]
        for sides in gather(mine):
            for module in self._modules if sides[0] else []:
                if "string" in str(module.features):
                    decode = cast(HasTokenizer, evaluation.collator).tokenizer.batch_decode
                    values = [decode(rows, skip_special_tokens=True) for rows in sides]
                else:
                    values = [[token for row in rows for token in row] for rows in sides]
                module.add_batch(predictions=values[0], references=values[1])

    def _results(self) -> dict[str, float]:
        results = {}
        for module in self._modules:
            try:
                values = module.compute()
            except (ValueError, TypeError) as error:
                logger.warning("The metric %s failed and is left out: %s", module.name, error)
                continue
            for name, value in values.items():
                if isinstance(value, int | float | np.number):
                    key = name if name == module.name and name != "accuracy" else f"{module.name}_{name}"
                    results[key] = float(value)
        return results


def _load_metric(name: str) -> "EvaluationModule":
    import evaluate

    try:
        return evaluate.load(name, experiment_id=uuid.uuid4().hex)
    except (OSError, ImportError, ValueError) as error:
        raise InputError(
            f"Cannot load the metric {name!r}: {error} Give --metrics a Hub name or a script's path."
        ) from error
