"""Deal each global batch to ranks and micro-batches."""

from collections.abc import Iterator
from typing import cast

import torch

from ..data.sampling.stream import SampleStream
from ..distributed.topology import Topology
from ..interfaces import Batch, CollateFn
from .arguments import PretrainArguments
from .stopping import shield_worker


class StepSampler:
    """This rank's micro-batches, as indices into the stream. Step s always holds the s-th global batch of samples.

    Regrouping sorts a step's rows by length, so that each micro-batch pads little, and deals the micro-batches back
    and forth, so that the ranks get about equal work.
    """

    def __init__(self, stream: SampleStream, args: PretrainArguments, topology: Topology) -> None:
        self.stream, self.size, self.rows = stream, topology.global_batch(args), args.train_batch_size
        self.rank, self.ranks, self.turns = topology.data_rank, topology.data_size, args.gradient_accumulation_steps
        self.regroup = args.regroup_by_length and self.size > self.rows

    def __len__(self) -> int:
        return len(self.stream) // self.size * self.turns

    def __iter__(self) -> Iterator[list[int]]:
        for first in range(0, len(self.stream) - self.size + 1, self.size):
            indices = list(range(first, first + self.size))
            if self.regroup:
                lengths = self.stream.lengths(indices)
                indices.sort(key=lambda index: -lengths[index - first])
            for turn in range(self.turns):
                at = micro_batch_place(self.rank, self.ranks, turn, self.regroup) * self.rows
                yield indices[at : at + self.rows]


def micro_batch_place(rank: int, ranks: int, turn: int, back_and_forth: bool = True) -> int:
    """Which of a step's micro-batches a rank gets in a turn."""
    return turn * ranks + (ranks - 1 - rank if back_and_forth and turn % 2 else rank)


def train_loader(
    stream: SampleStream, collator: CollateFn, args: PretrainArguments, topology: Topology
) -> torch.utils.data.DataLoader[Batch]:
    """It is already sharded: do not pass it to `accelerator.prepare`."""
    return torch.utils.data.DataLoader(
        cast(torch.utils.data.Dataset[Batch], stream),
        batch_sampler=StepSampler(stream, args, topology),
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        worker_init_fn=shield_worker,
        generator=torch.Generator(),  # Its seed must not come from the generator that dropout uses.
    )


def first_batches(stream: SampleStream, collator: CollateFn, rows: int) -> Iterator[Batch]:
    """The stream's first `rows` rows, for statistics that must be the same at every start."""
    return (collator(stream.__getitems__(range(at, min(at + 64, rows)))) for at in range(0, rows, 64))
