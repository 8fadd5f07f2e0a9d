"""Move tensors between their whole form and the shards of a back end, one tensor at a time."""

import contextlib
import contextvars
import ctypes
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
import xxhash
from accelerate.utils import patch_environment
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..compat.deepspeed import master_weight
from ..distributed.collectives import rank
from ..storage import digest, explain_write_errors

_LARGE_BYTES = 1 << 20
_SAMPLED_VALUES = 1024
_to_host = contextvars.ContextVar[Callable[[torch.Tensor], torch.Tensor]]("to_host", default=torch.Tensor.cpu)


def reshard(model: torch.nn.Module) -> None:
    """An evaluation leaves FSDP2's root with its weights gathered, in 16 bits."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def tied_groups(model: torch.nn.Module, *, trainable_only: bool = False) -> list[tuple[list[str], torch.Tensor]]:
    """Each stored tensor of the model once, with all the names that it has."""
    reshard(model)
    groups: dict[int, tuple[list[str], torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or not trainable_only:
            groups.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(groups.values())


def replace_tensor(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, own = name.rpartition(".")
    setattr(model.get_submodule(owner), own, tensor)


def tie(model: torch.nn.Module, groups: Iterable[Sequence[str]]) -> None:
    """Make each group of names one tensor. `tie_weights` goes by the config, which may tie more than the model has."""
    own = model.state_dict(keep_vars=True)
    for names in ([name for name in group if name in own] for group in groups):
        for other in names[1:]:
            replace_tensor(model, other, own[names[0]])


def weights_digest(model: torch.nn.Module, skipped: Collection[str], dtype: torch.dtype) -> str | None:
    """A hash of some values of each loaded parameter, whatever its name. None if ZeRO-3 has partitioned them.

    The values are rounded to `dtype`. Quantized ones do not count, since devices round them differently.
    """
    hashes = []
    for name, parameter in model.named_parameters():
        if not parameter.numel():
            return None
        if name not in skipped and parameter.is_floating_point():
            values = parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED_VALUES, 1)]
            hashes.append(xxhash.xxh3_64_hexdigest(values.to(dtype).float().cpu().numpy().tobytes()))
    return digest(sorted(hashes))


def to_main(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor on rank 0's CPU, and an empty one elsewhere. Every rank must call this."""
    whole = tensor.detach()
    if isinstance(whole, DTensor):  # With offloading it is on the CPU.
        whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
    return _to_host.get()(whole) if rank() == 0 else torch.empty(0)


@contextlib.contextmanager
def gathering_into(copy: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """In the block, `to_main` uses `copy` to bring a tensor into host memory."""
    token = _to_host.set(copy)
    try:
        yield
    finally:
        _to_host.reset(token)


def full_state_dict(
    model: torch.nn.Module, *, deepspeed: bool = False, trainable_only: bool = False
) -> dict[str, torch.Tensor]:
    """On rank 0, what an unsharded model's `state_dict()` gives: full precision, and tied weights still tied."""
    state: dict[str, torch.Tensor] = {}
    for names, tensor in tied_groups(model, trainable_only=trainable_only):
        from_optimizer = deepspeed and isinstance(tensor, torch.nn.Parameter)
        state |= dict.fromkeys(names, to_main(master_weight(tensor) if from_optimizer else tensor))
    return state


@torch.no_grad()
def assign(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Copy into `target` this rank's part of `whole`."""
    if isinstance(target, DTensor):
        part = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target.to_local().copy_(part.to_local())
    else:
        target.copy_(whole)
    return target


def assign_from_main(model: torch.nn.Module, weights: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """Give a sharded model the `weights` that rank 0 holds. Those of the other ranks are not read."""
    for names, target in tied_groups(model):
        whole = torch.empty(target.shape, dtype=target.dtype, device=device)
        if rank() == 0:
            whole.copy_(next(weights[name] for name in names if name in weights))
        dist.broadcast(whole, src=0)
        assign(target, whole)


@contextlib.contextmanager
def parameters_on_disk(folder: Path) -> Iterator[None]:
    """Keep each large parameter that is created meanwhile in a memory-mapped scratch file, which has no name.

    A model larger than the host's memory can then be initialised or loaded, to the same values as in memory.
    """

    # glibc would keep the freed copies, which can add up to most of the model.
    release_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", int)

    def move(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if parameter.device.type != "cpu" or parameter.nbytes < _LARGE_BYTES:
            return
        if parameter.untyped_storage().filename:  # It is mapped already, and is being tied.
            return
        with explain_write_errors(folder, "Nothing was lost."), tempfile.NamedTemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, parameter.nbytes)  # Otherwise a full disk would be a SIGBUS.
            values = torch.from_file(file.name, shared=True, size=parameter.numel(), dtype=parameter.dtype)
        parameter.data = values.view(parameter.shape).copy_(parameter.data)
        release_freed_memory(0)

    # transformers' loading threads would otherwise read ahead, into memory.
    with register_module_parameter_registration_hook(move), patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
        yield
