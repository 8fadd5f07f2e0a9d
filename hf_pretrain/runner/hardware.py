"""The defaults that depend on the device and the launcher."""

import itertools
import os
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

from ..data.workers import available_cores


def hardware_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fused attention and AdamW, and pinned memory, are the libraries' own defaults already."""
    values: dict[str, Any] = {"pad_to_multiple_of": 64} if given.get("torch_compile") else {}
    on_cpu = given.get("use_cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if on_cpu or not torch.cuda.is_available():
        return values
    values = {"pad_to_multiple_of": 8, "accelerator_config": {"non_blocking": True}} | values
    if torch.cuda.get_device_capability()[0] >= 8:
        values["tf32"] = True
        commands = [parent.cmdline() for parent in psutil.Process().parents()[:2]]
        if not given.keys() & {"bf16", "fp16"} and not any(map(launcher_chose_precision, commands)):
            values["bf16"] = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no"
    return values


def use_idle_cores(args: Any) -> None:
    """`accelerate launch` gives a process one thread unless told otherwise, which suits GPUs and not a lone CPU run."""
    launcher = psutil.Process().parent()
    if args.device.type != "cpu" or args.world_size > 1 or launcher is None or not _is_launcher(launcher.cmdline()):
        return
    if "OMP_NUM_THREADS" not in launcher.environ() and not any("threads" in word for word in launcher.cmdline()):
        torch.set_num_threads(min(available_cores(), psutil.cpu_count(logical=False) or 1))


def _is_launcher(command: list[str]) -> bool:
    return any(
        Path(word).name in ("accelerate", "accelerate-launch", "accelerate.commands.launch") for word in command[:3]
    )


def launcher_chose_precision(command: list[str]) -> bool:
    """`accelerate launch` exports "no" both when that was chosen and when nothing was, so look at its command."""
    from accelerate.commands.config.config_args import default_config_file

    if not _is_launcher(command):
        return False
    words = [part for word in command for part in word.split("=", 1)]
    flags = {flag.replace("-", "_"): value for flag, value in itertools.pairwise(words) if flag.startswith("--")}
    config = Path(flags.get("__config_file", default_config_file))
    return "__mixed_precision" in flags or (
        config.is_file() and "mixed_precision" in yaml.safe_load(config.read_text())
    )
