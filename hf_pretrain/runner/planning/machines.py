"""The hardware that a plan is for: this job's, or what `--plan_gpus` names."""

import os
import re
from typing import NamedTuple

import psutil
import torch

from ...errors import InputError
from ...metrics.gpus import GPUS, peak_tflops
from ..arguments import RecipeArguments
from ..hardware import describe_hardware

_CPU_TFLOPS = 0.1  # For each thread, roughly.
_GPU_OVERHEAD = 1.5e9  # CUDA's context and NCCL's buffers.


class Machine(NamedTuple):
    """`memory`, `tflops` and `overhead`, the memory in use before training, are for one device."""

    description: str
    devices: int
    is_gpu: bool
    half: bool
    backend: str
    memory: float
    overhead: float
    tflops: float | None

    @property
    def shards(self) -> int:
        return self.devices if self.backend in ("FSDP", "DeepSpeed") else 1


def machine_for(args: RecipeArguments, given: dict[str, object]) -> Machine:
    if args.plan_gpus:
        count, name, memory = parse_gpus(args.plan_gpus)
        sixteen = "fp16" if name in ("V100", "Tesla T4") else "bf16"
        precision = sixteen if given.get("bf16", True) or given.get("fp16") else "fp32"
        backend, tflops = _backend(args, count), args.peak_tflops or GPUS[name].tflops
        description = f"{count} x {name} ({memory} GB), in {precision}"
        return Machine(description, count, True, precision != "fp32", backend, memory * 1e9, _GPU_OVERHEAD, tflops)
    count, half = args.world_size, args.mixed_precision in ("bf16", "fp16")
    common = describe_hardware(args), count, args.device.type != "cpu", half, _backend(args, count)
    if args.device.type == "cuda":
        memory = torch.cuda.get_device_properties(args.device).total_memory
        return Machine(*common, memory, _GPU_OVERHEAD, args.peak_tflops or peak_tflops(args.device))
    guess = _CPU_TFLOPS * torch.get_num_threads() if args.device.type == "cpu" else None
    memory = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Machine(*common, memory, psutil.Process().memory_info().rss, args.peak_tflops or guess)


def _backend(args: RecipeArguments, devices: int) -> str:
    for name, flag in {"FSDP": args.fsdp, "DeepSpeed": args.deepspeed}.items():
        if flag or os.environ.get(f"ACCELERATE_USE_{name.upper()}") == "true":
            return name
    return "DDP" if devices > 1 else "one process"


def parse_gpus(text: str) -> tuple[int, str, int]:
    """The count, the card's name and its gigabytes, from such as 8xH100 or 4xA100-40GB."""

    def bare(name: str) -> str:
        return re.sub(r"\W|_|^(rtx|tesla)", "", name.lower())

    found = re.fullmatch(r"(?:([1-9]\d*)\s*[x*×]\s*)?(.+?)(?:[- ](\d+)\s*GB?)?", text.strip(), re.IGNORECASE)
    name = found and next((name for name in GPUS if bare(name) == bare(found[2])), None)
    if not found or not name:
        raise InputError(
            f"--plan_gpus is {text!r}. Give a count and one of {', '.join(GPUS)}, such as 8xH100. For another card, "
            "name a similar one, with its memory, as in 4xA100-40GB, and give --peak_tflops."
        )
    return int(found[1] or 1), name, int(found[3] or GPUS[name].gigabytes)
