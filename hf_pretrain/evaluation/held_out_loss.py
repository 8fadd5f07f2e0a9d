"""The evaluators that every run has: loss, accuracy and bits per byte on held-out text."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
import torch

from ..data.sampling.stream import SampleStream
from ..distributed.collectives import gather
from ..errors import InputError
from ..interfaces import Batch, HasVariants, HidesTokens, TextCollator
from ..loss.cross_entropy import Score, shifted
from ..modeling.facts import config_of
from ..noise.padding import IGNORE_INDEX
from .evaluation import Evaluation


def held_out_loss(evaluation: Evaluation) -> dict[str, float]:
    """The pooled results, and those of each corpus."""
    by_position = _ByPosition(evaluation)
    sums = {
        name: _sums(evaluation, stream, by_position if name in evaluation.pooled else None)
        for name, stream in evaluation.corpora.items()
    }
    pooled = np.sum([sums[name] for name in evaluation.pooled], axis=0)
    if not pooled[1]:
        raise InputError("The evaluation data has no token to predict. Give more of it.")
    results = _means(*pooled.tolist())
    results["perplexity"] = math.exp(min(results["loss"], 700))
    for name, own in sums.items():
        results |= {f"{name}_{key}": value for key, value in _means(*own.tolist()).items() if name}
    return results | by_position.results() | _masked_results(evaluation, float(pooled[1]))


def wrong_source_loss(evaluation: Evaluation) -> dict[str, float]:
    """For an encoder-decoder. If this is no higher than the loss, the model ignores its encoder."""
    config, streams = config_of(evaluation.model), [one for one in evaluation.pooled.values() if len(one) > 1]
    if not (config and config.is_encoder_decoder and streams):
        return {}
    return {"loss_wrong_source": _loss(evaluation, streams, wrong_source=True)}


def variant_losses(evaluation: Evaluation) -> dict[str, float]:
    """For a mixture of objectives, such as UL2: the loss of each."""
    if not isinstance(evaluation.collator, HasVariants):
        return {}
    return {
        f"loss_{name}": _loss(dataclasses.replace(evaluation, collator=collator), evaluation.pooled.values())
        for name, collator in evaluation.collator.variants().items()
    }


class _ByPosition:
    """For a causal model: the loss by how many tokens a prediction can see. Each range ends at twice the last."""

    def __init__(self, evaluation: Evaluation) -> None:
        longest = (getattr(evaluation.collator, "max_length", None) or 0) * evaluation.loss_computer.causal
        self._ends = [longest >> halvings for halvings in range(5, -1, -1) if longest >> halvings >= 8]
        self._sums = np.zeros((2, len(self._ends)))

    def add(self, batch: Batch, score: Score) -> None:
        if self._ends and score.losses is not None:
            places = batch.get("position_ids", torch.arange(batch["labels"].shape[1]))
            is_scored = shifted(batch["labels"]) != IGNORE_INDEX
            if places.ndim <= 2:
                ranges = np.searchsorted(self._ends[:-1], places.expand_as(is_scored)[is_scored].numpy(), side="right")
                self._sums += [np.bincount(ranges, one, len(self._ends)) for one in (score.losses.cpu().numpy(), None)]

    def results(self) -> dict[str, float]:
        ranges = zip([0, *self._ends], self._ends, *np.sum(gather(self._sums), axis=0).tolist(), strict=False)
        return {f"loss_position_{first}_{end}": loss / count for first, end, loss, count in ranges if count}


def _masked_results(evaluation: Evaluation, labels: float) -> dict[str, float]:
    """For BART: the results on the tokens that the noise hid, and their share of all `labels`."""
    collator = evaluation.collator.masked_only() if isinstance(evaluation.collator, HidesTokens) else None
    if collator is None or "masked" in evaluation.corpora:  # A corpus of that name has these keys.
        return {}
    masked = dataclasses.replace(evaluation, collator=collator, on_batch=lambda: None)
    sums = np.sum([_sums(masked, stream) for stream in evaluation.pooled.values()], axis=0).tolist()
    results = _means(*sums) | {"share": sums[1] / labels}
    return {f"masked_{name}": value for name, value in results.items() if sums[1]}


def _sums(evaluation: Evaluation, stream: SampleStream, by_position: _ByPosition | None = None) -> np.ndarray:
    """Over all ranks: the loss, the number of labels, the number of correct predictions, and the labels' bytes."""
    widths = None
    if evaluation.loss_computer.causal and isinstance(evaluation.collator, TextCollator):
        widths = torch.from_numpy(np.diff(evaluation.collator.vocabulary.spellings[1]))
    sums = np.zeros(4)
    for batch, score in evaluation.scores(stream):
        if by_position:
            by_position.add(batch, score)
        size = 0 if widths is None else widths[score.labels.cpu()].sum()
        sums += [float(score.loss), len(score.labels), float(score.correct), float(size)]
        evaluation.on_batch()
    return np.sum(gather(sums), axis=0)


def _loss(evaluation: Evaluation, streams: Iterable[SampleStream], wrong_source: bool = False) -> float:
    scores = (score for stream in streams for _, score in evaluation.scores(stream, wrong_source))
    sums = sum((np.array([float(score.loss), len(score.labels)]) for score in scores), np.zeros(2))
    loss, labels = np.sum(gather(sums), axis=0).tolist()
    return loss / labels


def _means(loss: float, labels: float, correct: float, size: float) -> dict[str, float]:
    means = {"loss": loss / labels, "accuracy": correct / labels} if labels else {}
    return means | ({"bits_per_byte": loss / math.log(2) / size} if size else {})
