"""The hardware that a plan is for: this job's, or what `--plan_gpus` names."""

import os
from typing import NamedTuple

import psutil
import torch

from ...metrics.gpus import GPUS, gpu_of
from ..settings.arguments import RecipeArguments
from ..settings.hardware import describe_hardware, parse_gpus, precision_of

_CPU_TFLOPS, _CPU_BANDWIDTH = 0.1, 0.01  # For each thread, roughly.
_GPU_OVERHEAD = 1.5e9  # CUDA's context and NCCL's buffers.


class Machine(NamedTuple):
    """All that follows `backend` is for one device."""

    description: str
    devices: int
    backend: str
    is_gpu: bool
    half: bool
    has_flash: bool  # Whether FlashAttention runs, in this precision.
    recomputes: bool  # Whether the launcher's config asks for activation checkpointing.
    memory: float
    overhead: float  # The memory in use before training.
    tflops: float | None  # The peak that `mfu` is a share of, if it is known.
    flops: float  # The peak in this precision, per second.
    bandwidth: float

    @property
    def shards(self) -> int:
        """Of the gradients and the optimizer."""
        return self.devices if self.backend.startswith(("FSDP", "DeepSpeed")) and "ZeRO-0" not in self.backend else 1

    @property
    def shards_weights(self) -> bool:
        return self.devices > 1 and self.backend.startswith(("FSDP", "DeepSpeed ZeRO-3"))


def machine_for(args: RecipeArguments) -> Machine:
    precision, gpu, generation = precision_of(args), gpu_of(args.device), 0
    description, devices, overhead = describe_hardware(args), args.world_size, _GPU_OVERHEAD
    if args.plan_gpus:
        devices, name, gpu = parse_gpus(args.plan_gpus)
        description = f"{devices} x {name} ({gpu.gigabytes} GB), in {precision} (--bf16, --fp16)"
        memory, generation = gpu.memory, gpu.generation
    elif args.device.type == "cuda":
        properties = torch.cuda.get_device_properties(args.device)
        memory, generation = properties.total_memory, properties.major
    else:
        memory = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        overhead = psutil.Process().memory_info().rss
    is_gpu, half, like = bool(args.plan_gpus) or args.device.type != "cpu", precision != "fp32", gpu or GPUS["A100"]
    if is_gpu:  # An unknown card is taken to be balanced as an A100 is.
        tflops = args.peak_tflops or (gpu.tflops if gpu else None)
        scale = (tflops or like.tflops) / like.tflops
        speeds = scale * (like.tflops if half else like.fp32_tflops), scale * like.bandwidth
    else:
        tflops = args.peak_tflops or _CPU_TFLOPS * torch.get_num_threads()
        speeds = tflops, _CPU_BANDWIDTH * torch.get_num_threads()
    backend = _backend(args, devices)
    recomputes = backend.startswith("FSDP") and os.environ.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    features = is_gpu, half, half and generation >= 8, recomputes
    return Machine(
        description, devices, backend, *features, memory, overhead, tflops, speeds[0] * 1e12, speeds[1] * 1e12
    )


def _backend(args: RecipeArguments, devices: int) -> str:
    if args.deepspeed_plugin is not None:
        return f"DeepSpeed ZeRO-{args.deepspeed_plugin.zero_stage}"
    can_shard = args.plan_gpus or args.distributed_state.distributed_type not in ("NO", "MULTI_CPU")
    if can_shard and args.fsdp_plugin_args is not None:
        return f"FSDP{args.fsdp_plugin_args.get('fsdp_version', 1)}"
    if can_shard and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        return f"FSDP{os.environ.get('FSDP_VERSION', 1)}"
    return "DDP" if devices > 1 else "one process"
