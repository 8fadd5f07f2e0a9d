"""Make each epoch of the stock Trainer read the next samples of a `SampleStream`, so that it gets new noise.

A `set_epoch` on the stream would not do. Accelerate does not call it on several ranks, persistent workers never see it,
and it is also called for a loader that evaluates. So the epoch travels with the indices.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderShard

from ..data.sampling.stream import SampleStream


class _ShiftedBatches:
    """A batch sampler's indices, plus `shift`. A stream has samples beyond its length."""

    def __init__(self, batches: Any) -> None:
        self.batches, self.shift = batches, 0

    def __iter__(self) -> Iterator[list[int]]:
        batches: Iterable[list[int]] = self.batches
        return ([index + self.shift for index in batch] for batch in batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


@functools.cache
def continue_streams_by_epoch() -> None:
    """From now on, a prepared loader of a stream starts at `epoch * len(stream)` once it is told its epoch."""
    stock = DataLoaderShard.set_epoch

    @functools.wraps(stock)
    def set_epoch(loader: DataLoaderShard, epoch: int) -> None:
        stock(loader, epoch)
        frame = inspect.currentframe()
        is_own_call = frame and frame.f_back and frame.f_back.f_locals.get("self") is loader  # Every pass makes one.
        fields = vars(loader.base_dataloader)
        if not is_own_call and isinstance(loader.dataset, SampleStream) and fields["batch_sampler"] is not None:
            if not isinstance(fields["batch_sampler"], _ShiftedBatches):
                fields["batch_sampler"] = _ShiftedBatches(fields["batch_sampler"])
            fields["batch_sampler"].shift = epoch * len(loader.dataset)

    DataLoaderShard.set_epoch = set_epoch
