"""One evaluation of a model: fixed noise, flat memory, and each row counted exactly once."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from ..data.held_out.rows import HeldOutStream
from ..data.sampling.stream import SampleStream
from ..device_batch import DeviceBatch
from ..distributed.topology import Topology
from ..interfaces import Batch, CollateFn
from ..loss.computer import LossComputer
from ..loss.cross_entropy import Score, shifted
from ..modeling.context_parallel import own_part
from ..noise.padding import IGNORE_INDEX

# Every rank calls each evaluator in turn. Its keys are logged with the prefix `eval_`.
Evaluator = Callable[["Evaluation"], dict[str, float]]

_SORTED_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What an evaluator works with. Scores do not depend on the batch size, the number of ranks or the step."""

    loss_computer: LossComputer
    collator: CollateFn
    stream: SampleStream
    topology: Topology
    device: torch.device
    batch_size: int
    before_batch: Callable[[], None]  # May raise, on all ranks, to end the evaluation.
    on_batch: Callable[[], object]  # Reports progress through the held-out rows.

    @property
    def model(self) -> torch.nn.Module:
        return self.loss_computer.model

    @property
    def corpora(self) -> dict[str, SampleStream]:
        """The held-out rows of each corpus. A plain stream is one corpus with no name."""
        return self.stream.parts if isinstance(self.stream, HeldOutStream) else {"": self.stream}

    @property
    def pooled(self) -> dict[str, SampleStream]:
        """The corpora that the overall results cover."""
        names = self.stream.pooled if isinstance(self.stream, HeldOutStream) else [""]
        return {name: self.corpora[name] for name in names}

    def run(self, evaluators: Sequence[Evaluator]) -> dict[str, float]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                return {name: value for evaluator in evaluators for name, value in evaluator(self).items()}
        finally:
            self.model.train(was_training)

    def scores(self, stream: SampleStream, wrong_source: bool = False) -> Iterator[tuple[Batch, Score]]:
        """This rank's batches of `stream`. With `wrong_source`, each row gets another row's encoder input."""
        for indices in self._batches(stream):
            self.before_batch()
            batch = dict(self.collator(stream.__getitems__(indices or [0])))
            if not indices:  # A sharded model needs every rank in every forward pass.
                batch["labels"] = torch.full_like(batch["labels"], IGNORE_INDEX)
            if wrong_source:  # From far away: the next window of the same document would be a hint.
                others = [(index + len(stream) // 2) % len(stream) for index in indices or [0]]
                other = self.collator(stream.__getitems__(others))
                batch |= {name: other[name] for name in ("input_ids", "attention_mask") if name in other}
            score = self.loss_computer(self.model, DeviceBatch.from_host(batch, self.device))
            group = self.loss_computer.context_group
            yield (batch, score) if group is None else _joined(batch, score, group)

    def _batches(self, stream: SampleStream) -> Iterator[list[int]]:
        """Rows of similar length go together. All ranks get equally many batches, so the last may be empty."""
        turn, own = self.batch_size * self.topology.data_size, self.batch_size * self.topology.data_rank
        for first in range(0, len(stream), turn * _SORTED_BATCHES):
            indices = range(first, min(first + turn * _SORTED_BATCHES, len(stream)))
            ordered = [index for _, index in sorted(zip(stream.lengths(indices), indices, strict=True))]
            for at in range(own, len(ordered) + own, turn):
                yield ordered[at : at + self.batch_size]


def _joined(batch: Batch, score: Score, group: dist.ProcessGroup) -> tuple[Batch, Score]:
    """Of rows that were split, the group's first rank gets the whole score. The others get a batch with no labels."""
    assert score.losses is not None
    labels = shifted(batch["labels"]).to(score.labels.device)
    is_own = own_part(labels, group, IGNORE_INDEX) != IGNORE_INDEX
    whole = labels.new_zeros(2, group.size(), *is_own.shape, dtype=torch.float32)  # It holds ids up to 16 million.
    whole[:, group.rank()][:, is_own] = torch.stack([score.predictions.float(), score.losses])
    dist.all_reduce(whole, group=group)
    if group.rank():
        batch, labels = {**batch, "labels": torch.full_like(batch["labels"], IGNORE_INDEX)}, labels.fill_(IGNORE_INDEX)
    predictions, losses = whole.transpose(1, 2).flatten(2)[..., : labels.shape[1]][:, labels != IGNORE_INDEX]
    return batch, Score(losses.sum(), labels[labels != IGNORE_INDEX], predictions.long(), losses)
