"""How a job is laid out: its back end, and which part of each batch a process reads."""

import dataclasses
import os
from typing import Self

from accelerate import Accelerator
from transformers import TrainingArguments

_NAMES = {"single": "one process", "ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}


@dataclasses.dataclass(frozen=True)
class Topology:
    """Use it to divide data. Use `rank()` and `world_size()` only to divide other work, such as writing files."""

    backend: str  # One of single, ddp, fsdp1, fsdp2, and zero0 to zero3 (DeepSpeed).
    data_rank: int  # Which part of a global batch this process reads.
    data_size: int  # How many parts a global batch has.

    @classmethod
    def of(cls, args: TrainingArguments, planned_devices: int | None = None) -> Self:
        """What the arguments and the launcher ask for. With `planned_devices`, what they would give on so many GPUs."""
        size = planned_devices or args.world_size
        can_shard = planned_devices or args.distributed_state.distributed_type not in ("NO", "MULTI_CPU")
        backend = "ddp" if size > 1 else "single"
        if args.deepspeed_plugin is not None:
            backend = f"zero{args.deepspeed_plugin.zero_stage}"
        elif can_shard and args.fsdp_plugin_args is not None:
            backend = f"fsdp{args.fsdp_plugin_args.get('fsdp_version', 1)}"
        elif can_shard and os.environ.get("ACCELERATE_USE_FSDP") == "true":
            backend = f"fsdp{os.environ.get('FSDP_VERSION', 1)}"
        return cls(backend, args.process_index, size)

    @classmethod
    def of_accelerator(cls, accelerator: Accelerator) -> Self:
        """What Accelerate has set up. A plain loop may have given it plug-ins that the arguments do not show."""
        backend = "ddp" if accelerator.num_processes > 1 else "single"
        if accelerator.distributed_type == "DEEPSPEED":
            backend = f"zero{accelerator.state.deepspeed_plugin.zero_stage}"
        elif accelerator.distributed_type == "FSDP":
            backend = "fsdp2" if accelerator.is_fsdp2 else "fsdp1"
        return cls(backend, accelerator.process_index, accelerator.num_processes)

    @property
    def is_deepspeed(self) -> bool:
        return self.backend.startswith("zero")

    @property
    def is_fsdp(self) -> bool:
        return self.backend.startswith("fsdp")

    @property
    def optimizer_shards(self) -> int:
        """The gradients are divided in the same way."""
        return 1 if self.backend in ("single", "ddp", "zero0") else self.data_size

    @property
    def weight_shards(self) -> int:
        return self.data_size if self.is_fsdp or self.backend == "zero3" else 1

    def global_batch(self, args: TrainingArguments) -> int:
        """Samples in a step, over all ranks and micro-batches."""
        return args.train_batch_size * args.gradient_accumulation_steps * self.data_size


def backend_name(backend: str) -> str:
    return _NAMES.get(backend) or f"DeepSpeed ZeRO-{backend[-1]}"
