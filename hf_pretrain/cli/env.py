"""`hf-pretrain env`."""

import argparse
import contextlib
import importlib.metadata
import os
import platform

import torch

from .. import __version__
from ..data.workers import available_cores

_PACKAGES = (
    "torch transformers accelerate datasets tokenizers huggingface_hub numba numpy pyarrow rjieba pypinyin tokie "
    "evaluate wandb mlflow deepspeed"
)


def run(args: argparse.Namespace) -> None:
    facts = {"hf_pretrain": __version__, "platform": platform.platform(), "python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    devices = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    facts["cores"] = str(available_cores())
    facts["GPUs"] = ", ".join(devices) or "none"
    facts["CUDA"] = torch.version.cuda or "none"
    shown = ("ACCELERATE_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")
    facts |= {name: value for name, value in sorted(os.environ.items()) if name.startswith(shown)}
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))
