"""Deal each global batch to ranks and micro-batches."""

from collections.abc import Iterator
from typing import cast

import torch

from ..data.sampling.stream import SampleStream
from ..distributed.collectives import global_batch
from ..interfaces import Batch, CollateFn
from ..metrics.step_stats import count_batch
from .arguments import PretrainArguments
from .stopping import shield_worker

_MEASURED_SAMPLES = 1024


class StepSampler:
    """This rank's micro-batches, as indices into the stream. Step s always holds the s-th run of samples.

    Regrouping sorts a step's rows by length, so that each micro-batch pads little, and deals the micro-batches back
    and forth, so that the ranks get about equal work.
    """

    def __init__(self, stream: SampleStream, args: PretrainArguments) -> None:
        self.stream, self.size = stream, global_batch(args)
        self.rank, self.ranks, self.rows = args.process_index, args.world_size, args.train_batch_size
        self.regroup = args.regroup_by_length and self.size > self.rows

    def __len__(self) -> int:
        return len(self.stream) // self.size * (self.size // self.rows // self.ranks)

    def __iter__(self) -> Iterator[list[int]]:
        for first in range(0, len(self.stream) - self.size + 1, self.size):
            indices = list(range(first, first + self.size))
            if self.regroup:
                lengths = self.stream.lengths(indices)
                indices.sort(key=lambda index: -lengths[index - first])
            for turn in range(self.size // self.rows // self.ranks):
                at = micro_batch_place(self.rank, self.ranks, turn, self.regroup) * self.rows
                yield indices[at : at + self.rows]


def micro_batch_place(rank: int, ranks: int, turn: int, back_and_forth: bool = True) -> int:
    """Which of a step's micro-batches a rank gets in a turn."""
    return turn * ranks + (ranks - 1 - rank if back_and_forth and turn % 2 else rank)


def train_loader(
    stream: SampleStream, collator: CollateFn, args: PretrainArguments
) -> torch.utils.data.DataLoader[Batch]:
    """It is already sharded: do not pass it to `accelerator.prepare`."""
    return torch.utils.data.DataLoader(
        cast(torch.utils.data.Dataset[Batch], stream),
        batch_sampler=StepSampler(stream, args),
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=shield_worker,
        generator=torch.Generator(),  # Its seed must not come from the generator that dropout uses.
    )


def planned_samples(stream: SampleStream, collator: CollateFn, args: PretrainArguments) -> float | None:
    """The run's length, from `max_tokens` or the epochs. None if it is given in steps."""
    if args.max_tokens is None:
        return None if args.max_steps > 0 else args.num_train_epochs * stream.epoch_length
    stream, count = stream.from_start(), min(_MEASURED_SAMPLES, stream.epoch_length)
    batches = (stream.__getitems__(range(at, min(at + 64, count))) for at in range(0, count, 64))
    return args.max_tokens * count / sum(int(count_batch(collator(rows), False)[0]) for rows in batches)
