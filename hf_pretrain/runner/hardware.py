"""The defaults that depend on the device and the launcher.

`accelerate launch` exports the same variables for "not chosen" as for "fp32" and "one thread". Each rule below
settles that, the log says what it chose, and a flag overrides it.
"""

import os

import psutil
import torch
from transformers.utils import is_torch_tf32_available

from ..data.workers import available_cores
from ..interfaces import Json
from .arguments import RecipeArguments


def hardware_defaults(given: Json) -> Json:
    """Fused attention and AdamW, and pinned memory, are the libraries' own defaults already.

    On Ampere or newer, training is in bf16 unless the launcher or a flag names a 16-bit precision. `--bf16 false`
    gives fp32.
    """
    compiled = any(given.get(name) for name in ("torch_compile", "torch_compile_backend", "torch_compile_mode"))
    values: Json = {"pad_to_multiple_of": 64} if compiled else {}
    on_cpu = given.get("use_cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if on_cpu or not torch.cuda.is_available():
        return values
    values = {"pad_to_multiple_of": 8} | values
    if torch.cuda.get_device_capability()[0] >= 8:
        values |= {"tf32": True} if is_torch_tf32_available() else {}  # AMD's cards have bf16 only.
        if not given.keys() & {"bf16", "fp16"} and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no":
            values["bf16"] = True
    return values


def set_threads(args: RecipeArguments) -> None:
    """The only CPU process of an `accelerate launch` takes all physical cores, if it was given just one thread."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if args.num_threads is not None:
        torch.set_num_threads(args.num_threads)
    elif launched and args.device.type == "cpu" and args.world_size == 1:
        torch.set_num_threads(min(available_cores(), psutil.cpu_count(logical=False) or 1))


def describe_hardware(args: RecipeArguments) -> str:
    precision = {"no": "fp32"}.get(args.mixed_precision, args.mixed_precision)
    if args.device.type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread(s) a process (--num_threads), in {precision} (--bf16)"
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    return f"{name}, in {precision} (--bf16, --fp16)"
