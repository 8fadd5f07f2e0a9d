"""Count each training step's tokens, rows and loss, without a device sync."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..device_batch import DeviceBatch, to_device
from ..distributed.collectives import world_size
from ..interfaces import Batch
from ..noise.padding import IGNORE_INDEX


class StepTotals(NamedTuple):
    """One optimizer step, summed over its micro-batches and ranks. Checkpoints store these names."""

    tokens: float  # Real tokens; of an encoder-decoder row, those of its longer side.
    source: float  # Real tokens that went into the encoder, or into the only stack.
    target: float  # Real tokens that went into the decoder.
    slots: float  # The same positions, padding included.
    rows: float
    labels: float
    correct: float  # NaN if the loss function does not count correct tokens.
    loss: float
    router_loss: float = 0.0  # Times the number of labels.


def count_labels(batch: Batch, causal: bool) -> torch.Tensor:
    return (batch["labels"][..., int(causal) :] != IGNORE_INDEX).sum()


def reach(is_marked: torch.Tensor) -> torch.Tensor:
    """Each row's length up to its last marked token. An unknown token before that is a real one, with no label."""
    return (is_marked * torch.arange(1, is_marked.shape[-1] + 1, device=is_marked.device)).amax(-1)


def count_batch(batch: Batch, causal: bool) -> torch.Tensor:
    """The fields of `StepTotals` from `tokens` to `labels`."""
    ids = batch.get("input_ids", next(value for value in batch.values() if torch.is_tensor(value)))
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if mask is not None and mask.ndim == 2:
        source = mask.sum(1)
    elif causal and labels is not None and "position_ids" in batch:
        source = reach((labels != IGNORE_INDEX) | (batch["position_ids"] == 0))
    else:
        source = ids.new_full((len(ids),), ids[0].numel(), dtype=torch.int64)
    target, slots = torch.zeros_like(source), ids.numel()
    if labels is not None and "decoder_input_ids" in batch:
        target, slots = reach(labels != IGNORE_INDEX), slots + labels.numel()
    sums = torch.stack([torch.maximum(source, target), source, target]).sum(1)
    labelled = sums[0] if labels is None else count_labels(batch, causal)
    return torch.stack([*sums, sums.new_full((), slots), sums.new_full((), len(ids)), labelled])


def field_of(totals: torch.Tensor, name: str) -> torch.Tensor:
    """One field of a step's totals, while they are still a tensor."""
    return totals[StepTotals._fields.index(name)]


def read_totals(totals: Sequence[torch.Tensor]) -> list[StepTotals]:
    """This syncs with the device, so callers collect several steps first."""
    return [StepTotals(*values) for values in torch.stack(list(totals)).tolist()] if totals else []


class StepStats:
    """Adds up the micro-batches of the running step, on the device."""

    def __init__(self, device: torch.device, causal: bool, counts_rows: bool = True) -> None:
        """Of the ranks that split the same rows, only one `counts_rows`."""
        self.device, self.causal, self._counts_rows = device, causal, counts_rows
        self.data_seconds = 0.0  # Spent waiting for batches, since it was last taken.
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._sums, self._last, self._last_step = self._zeros(), self._zeros(), -1

    def add(self, batch: Batch, loss: torch.Tensor, correct: torch.Tensor | None = None) -> None:
        """`loss` is scaled as for `backward`: summed over micro-batches and averaged over ranks, it is the step's."""
        if isinstance(batch, DeviceBatch) and batch.is_unchanged("labels"):
            batch = batch.host
        counts = to_device(count_batch(batch, self.causal) * self._counts_rows, self.device)
        self._sums[: len(counts)] += counts
        field_of(self._sums, "correct").add_(torch.nan if correct is None else correct)
        field_of(self._sums, "loss").add_(loss.detach() / world_size())

    def add_router_loss(self, weighted: torch.Tensor) -> None:
        field_of(self._sums, "router_loss").add_(weighted)

    def add_data_seconds(self, seconds: float) -> None:
        self.data_seconds += seconds

    def totals(self, step: int) -> torch.Tensor:
        """End `step`, and sum it over the ranks. Every rank must call this; calling it again changes nothing."""
        if step != self._last_step:
            self._last, self._sums, self._last_step = self._sums, self._zeros(), step
            if world_size() > 1:
                dist.all_reduce(self._last)
        return self._last

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(len(StepTotals._fields), dtype=self._dtype, device=self.device)
