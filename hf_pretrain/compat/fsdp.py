"""Accelerate's FSDP2 plug-in, made to work with tied weights (Accelerate 1.16)."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import fsdp2_prepare_model


def apply_fsdp2(model: torch.nn.Module, accelerator: Accelerator) -> None:
    """Shard `model` in place, as the launch config says. Each rank keeps its part of its own weights."""
    plugin = accelerator.state.fsdp_plugin
    policy = plugin.mixed_precision_policy
    if policy is not None and policy.reduce_dtype == policy.param_dtype:
        # Accelerate would sum gradients in 16 bits, where DDP sums them in 32, and may round the loss to 16 as well.
        policy = dataclasses.replace(policy, reduce_dtype=torch.float32, output_dtype=None)
    with (
        mock.patch.multiple(plugin, mixed_precision_policy=policy, cpu_ram_efficient_loading=False),
        _tied_weights_in_root(model),
    ):
        fsdp2_prepare_model(accelerator, model)


def take_context_group(accelerator: Accelerator) -> dist.ProcessGroup:
    """The ranks that share this one's rows. From now on `prepare` leaves out Accelerate's own way to split them."""
    accelerator._prepare_cp = lambda *objects: objects
    return accelerator.torch_device_mesh["cp"].get_group()


@contextlib.contextmanager
def _tied_weights_in_root(model: torch.nn.Module) -> Iterator[None]:
    """All the users of a tied weight must be in one FSDP group, and only the root holds them all.

    Accelerate gives the input embedding and the head a group of their own, which misses BART's and T5's other copies,
    and wraps each class in `_no_split_modules`, which for BERT includes the embeddings. So hide those from it.
    """
    uses = collections.Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    with_tied = {
        type(module).__name__ for module in model.modules() if any(uses[id(p)] > 1 for p in module.parameters())
    }
    hidden: dict[str, Any] = {
        "get_input_embeddings": lambda: None,
        "get_output_embeddings": lambda: None,
        "_no_split_modules": [
            name for name in getattr(model, "_no_split_modules", None) or () if name not in with_tied
        ],
    }
    with mock.patch.multiple(model, create=True, **hidden) if with_tied else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def hidden_from_state(accelerator: Accelerator, *objects: object) -> Iterator[None]:
    """Make `save_state` and `load_state` skip these models and optimizers, and still handle everything else."""
    others: dict[str, Any] = {
        name: [item for item in getattr(accelerator, name) if not any(item is hidden for hidden in objects)]
        for name in ("_models", "_optimizers")
    }
    with mock.patch.multiple(accelerator, **others):
        yield
