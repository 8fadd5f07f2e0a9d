"""Save and load the weights and the optimizer, in the layouts that any of one process, DDP and FSDP2 can read.

`full` is what the stock Trainer writes on one process: `model.safetensors` and `optimizer.pt`. In `sharded`, each rank
writes its own rows into `shards/`, as safetensors, and `optimizer.pt` holds only what is not sharded.
"""

import contextlib
import copy
import functools
from pathlib import Path

import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..compat.optimizers import converted
from ..distributed.collectives import on_main, rank
from ..errors import InputError
from ..interfaces import ModelLoader
from ..modeling.facts import config_of, original_class
from ..modeling.lora import ADAPTER_WEIGHTS, adapter_tensors, has_adapter, write_adapter
from ..modeling.tensors import (
    assign,
    assign_from_main,
    full_state_dict,
    parameters_on_disk,
    reshard,
    tied_groups,
    to_main,
)
from ..storage import explain_write_errors
from .layout import CheckpointLayout
from .shards import SHARDS, StoredShards, write_shards
from .stored_tensors import read_tensors

OPTIMIZER = "optimizer.pt"


def save_weights(model: torch.nn.Module, folder: Path, layout: CheckpointLayout) -> None:
    """Write the whole model, or its adapter, the same on every back end. Every rank must call this."""
    deepspeed, adapter = layout.kind == "deepspeed", has_adapter(model)
    weights = full_state_dict(model, deepspeed=deepspeed, trainable_only=adapter)

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if adapter:
            write_adapter(model, weights, folder)
        elif isinstance(model, PreTrainedModel):
            model.save_pretrained(folder, state_dict=weights)
        else:
            names = {id(tensor): name for name, tensor in weights.items()}.values()
            tensors = {name: weights[name].contiguous() for name in names}
            safetensors.torch.save_file(tensors, folder / "model.safetensors")
        if deepspeed and (config := config_of(model)) is not None:
            config.dtype = torch.float32  # save_pretrained has noted that of the 16-bit working copy.
        if deepspeed or adapter:
            _save_configs(model, folder)

    on_main(explain_write_errors(folder)(write))


def save_optimizer(optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """Write the whole optimizer. Every rank must call this."""
    stored = optimizer.state_dict()
    stored["state"] = {
        index: {key: to_main(value) if isinstance(value, DTensor) else value for key, value in state.items()}
        for index, state in sorted(stored["state"].items())
    }
    on_main(explain_write_errors(folder)(lambda: torch.save(stored, folder / OPTIMIZER)))


def save_shards(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """Write the `sharded` layout. Every rank must call this."""
    tensors = _named_shards(model)
    stored, rest = optimizer.state_dict(), {}
    for index, state in stored["state"].items():
        tensors |= {f"optimizer.{index}.{key}": value for key, value in state.items() if isinstance(value, DTensor)}
        rest[index] = {key: value for key, value in state.items() if not isinstance(value, DTensor)}
    write_shards(tensors, folder)
    if rank() == 0:
        torch.save(stored | {"state": rest}, folder / OPTIMIZER)
        _save_configs(model, folder)


def load_weights(model: torch.nn.Module, folder: Path, device: torch.device) -> None:
    """Every rank must call this."""
    if (folder / SHARDS).is_dir():
        shards = StoredShards(folder)
        for name, target in _named_shards(model).items():
            shards.fill(name, target)
    elif has_adapter(model) and (folder / ADAPTER_WEIGHTS).exists():
        reshard(model)
        stored = load_file(folder / ADAPTER_WEIGHTS)
        for name, target in adapter_tensors(model).items():
            if name not in stored:
                raise InputError(f"{folder} has no weights for {name}. Use the LoRA settings that made it.")
            assign(target, stored[name])
    elif isinstance(model, FSDPModule):
        weights: dict[str, torch.Tensor] = {}
        on_main(lambda: weights.update(_read_weights(model, folder)))
        assign_from_main(model, weights, device)
    else:
        weights = _read_weights(model, folder)
        for names, target in tied_groups(model):
            assign(target, next(weights[name] for name in names if name in weights))


def load_optimizer(optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """Each rank reads the memory-mapped files for itself, and keeps only its own shards."""
    path = folder / OPTIMIZER if (folder / OPTIMIZER).exists() else folder / "optimizer.bin"  # Accelerate's name.
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    shards = StoredShards(folder)
    for name in shards.parts:
        kind, index, key = [*name.split(".", 2), ""][:3]
        if kind == "optimizer":
            stored["state"][int(index)][key] = functools.partial(shards.fill, name)
    stored = converted(optimizer, stored)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, state in stored["state"].items():
        for key, value in state.items():
            if callable(value):
                state[key] = value(torch.empty_like(parameters[index]))
            elif torch.is_tensor(value):
                per_weight = value.ndim and value.shape == parameters[index].shape
                state[key] = assign(torch.empty_like(parameters[index]), value) if per_weight else value.clone()
    optimizer.load_state_dict(stored)


def has_whole_weights(model: torch.nn.Module, folder: Path) -> bool:
    """Whether `load_weights` should replace the stock Trainer's loading, which skips weights that were renamed."""
    paths = list(folder.glob("model*.safetensors"))
    if not paths or not isinstance(model, PreTrainedModel) or getattr(model, "is_quantized", False):
        return False
    stored = {name for path in paths for name in safe_open(path, "pt").keys()}  # noqa: SIM118
    groups = [names for names, _ in tied_groups(model)]
    # Weights that are simply absent are the stock code's to warn of.
    return not any(map(stored.isdisjoint, groups)) or bool(stored.difference(*groups))


def _save_configs(model: torch.nn.Module, folder: Path) -> None:
    for config in (
        config_of(model),
        *(getattr(model, f"{kind}_config", None) for kind in ("generation", "active_peft")),
    ):
        if config is not None:
            config.save_pretrained(str(folder))


def _named_shards(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    groups = tied_groups(model, trainable_only=has_adapter(model))
    return {f"model.{names[0]}": tensor.detach() for names, tensor in groups}


def _read_weights(model: torch.nn.Module, folder: Path) -> dict[str, torch.Tensor]:
    """The stored weights, memory-mapped, under the names that they have in `model`.

    `save_pretrained` writes a model's published layout, such as BERT's `LayerNorm.gamma` or Mixtral's separate
    experts, and only `from_pretrained` converts it back.
    """
    weights = dict(read_tensors(folder))
    missing = [names[0] for names, _ in tied_groups(model) if weights.keys().isdisjoint(names)]
    if missing and isinstance(model, PreTrainedModel):
        widest = max((parameter.dtype for parameter in model.parameters()), key=lambda dtype: dtype.itemsize)
        with parameters_on_disk(folder.parent) if isinstance(model, FSDPModule) else contextlib.nullcontext():
            loader: ModelLoader = original_class(model)
            loaded, report = loader.from_pretrained(
                folder, config=copy.deepcopy(model.config), dtype=widest, output_loading_info=True, use_kernels=False
            )
        weights, missing = loaded.state_dict(), sorted(report["missing_keys"])
    if missing:
        raise InputError(f"{folder} has no weights for {missing[0]}. Use the model that made it.")
    return weights
