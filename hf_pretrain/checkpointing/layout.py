"""How a checkpoint stores its weights and optimizer, and which launches can resume it."""

import dataclasses
from pathlib import Path
from typing import Literal, Self

from accelerate import Accelerator

from ..distributed.collectives import backend_of
from ..errors import InputError
from .manifest import read_manifest

_BACKEND_NAMES = {"single": "one process", "ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}


@dataclasses.dataclass(frozen=True)
class Storage:
    """The back end that wrote a checkpoint, or that would write this run's.

    The layouts `full` (whole tensors) and `sharded` (each rank's rows) load under one process, DDP and FSDP2, with any
    number of ranks. `deepspeed` and `accelerate_fsdp` are those libraries' own, and only they can read them.
    """

    backend: str
    ranks: int
    layout: Literal["full", "sharded", "deepspeed", "accelerate_fsdp"]

    @classmethod
    def of_run(cls, accelerator: Accelerator) -> Self:
        backend, ranks = backend_of(accelerator), accelerator.num_processes
        if backend.startswith("zero"):
            return cls(backend, ranks, "deepspeed")
        if backend == "fsdp1":
            return cls(backend, ranks, "accelerate_fsdp")
        sharded = backend == "fsdp2" and "FULL" not in str(accelerator.state.fsdp_plugin.state_dict_type)
        return cls(backend, ranks, "sharded" if sharded else "full")

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        if "storage" in manifest:
            return cls(**manifest["storage"])
        # Format version 1 and the stock Trainer record nothing, but their file names tell.
        ranks = max(len([*folder.glob("rng_state*.pth"), *folder.glob("random_states_*.pkl")]), 1)
        if any(folder.glob("global_step*")):
            return cls("zero3" if any(folder.glob("*/zero_pp_*_model_states.pt")) else "zero2", ranks, "deepspeed")
        if any(folder.glob("pytorch_model_fsdp*")):
            return cls("fsdp2", ranks, "accelerate_fsdp")
        return cls("ddp" if ranks > 1 else "single", ranks, "full")

    @property
    def portable(self) -> bool:
        return self.layout in ("full", "sharded")

    def reshards(self, stored: "Storage") -> bool:
        """Whether loading `stored` into this run cuts or joins tensors."""
        return stored.layout == "sharded" or (stored.layout == "full" and self.backend == "fsdp2")

    def __str__(self) -> str:
        name = _BACKEND_NAMES.get(self.backend) or f"DeepSpeed ZeRO-{self.backend[-1]}"
        return name if self.backend == "single" else f"{name} on {self.ranks} rank(s)"


def check_storage(checkpoint: Path, run: Storage) -> None:
    """Refuse a checkpoint whose optimizer this run could not load."""
    stored = Storage.of_checkpoint(checkpoint)
    if stored.portable:
        fits = run.portable
    elif stored.layout == "deepspeed":  # Stages 1 and 2 partition the optimizer in the same way.
        same_partitions = (stored.ranks, stored.backend == "zero3") == (run.ranks, run.backend == "zero3")
        fits = run.layout == "deepspeed" and same_partitions
    else:
        fits = run.backend.startswith("fsdp")
    if fits:
        return
    advice = f"Resume it under {stored}"
    if stored.layout == "accelerate_fsdp":
        advice += " (under FSDP2 its next checkpoint can move)"
    if any(checkpoint.glob("model*.safetensors")):
        advice += (
            f", or start a new run from its weights with --model_name_or_path {checkpoint} in another --output_dir"
        )
    raise InputError(f"{checkpoint} was written by {stored}, and its optimizer cannot be moved to {run}. {advice}.")
