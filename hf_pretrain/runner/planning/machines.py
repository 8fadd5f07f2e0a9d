"""The hardware that a plan is for: this job's, or what `--plan_gpus` names."""

import os
from typing import NamedTuple

import psutil
import torch

from ...distributed.topology import Topology
from ...metrics.gpus import GPUS, gpu_of
from ..settings.arguments import RecipeArguments
from ..settings.hardware import describe_hardware, parse_gpus, precision_of

_CPU_TFLOPS, _CPU_BANDWIDTH = 0.1, 0.01  # For each thread, roughly.
_GPU_OVERHEAD = 1.5e9  # CUDA's context and NCCL's buffers.


class Machine(NamedTuple):
    """The memory and the speeds are those of one device."""

    description: str
    topology: Topology
    is_gpu: bool
    half: bool
    has_flash: bool  # Whether FlashAttention runs, in this precision.
    recomputes: bool  # Whether the launcher's config asks for activation checkpointing.
    memory: float
    overhead: float  # The memory in use before training.
    tflops: float | None  # The peak that `mfu` is relative to, if it is known.
    flops: float  # The peak in this precision, per second.
    bandwidth: float


def machine_for(args: RecipeArguments) -> Machine:
    precision, gpu, generation = precision_of(args), gpu_of(args.device), 0
    description, devices, overhead = describe_hardware(args), None, _GPU_OVERHEAD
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
    if is_gpu:  # An unknown card is assumed to have an A100's ratio of compute to bandwidth.
        tflops = args.peak_tflops or (gpu.tflops if gpu else None)
        scale = (tflops or like.tflops) / like.tflops
        speeds = scale * (like.tflops if half else like.fp32_tflops), scale * like.bandwidth
    else:
        tflops = args.peak_tflops or _CPU_TFLOPS * torch.get_num_threads()
        speeds = tflops, _CPU_BANDWIDTH * torch.get_num_threads()
    topology = Topology.of(args, devices)
    recomputes = topology.is_fsdp and os.environ.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    features = is_gpu, half, half and generation >= 8, recomputes
    return Machine(description, topology, *features, memory, overhead, tflops, speeds[0] * 1e12, speeds[1] * 1e12)
