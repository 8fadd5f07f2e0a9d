"""Make the libraries' own saving code copy a checkpoint's tensors, and leave the writing for later.

So a background save gives the same files as a blocking one, whichever Trainer, loop or subclass writes them.
"""

import collections
import contextlib
import copy
import functools
import os
import pkgutil
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map

_WRITERS = (
    "torch.save",
    "safetensors.torch.save_file",
    "transformers.modeling_utils.safe_save_file",
    "accelerate.utils.other.safe_save_file",
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LARGE_FILES = re.compile(r"(model.*|shards/.*)\.safetensors|optimizer.*\.(pt|bin)")


class DeferredWrites:
    """It keeps its buffers from one save to the next: fresh memory takes several times as long to fill."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}  # Those of this save, by address.
        self._free: dict[object, list[torch.Tensor]] = {}
        self._writes: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def collecting(self, folder: Path) -> Iterator[None]:
        """In the block, the weights and the optimizer are not written into `folder`. `write` does that."""
        self._free = collections.defaultdict(list)
        for buffer in self._buffers.values():
            self._free[_kind(buffer)].append(buffer)
        self._buffers, self._writes = {}, []
        with contextlib.ExitStack() as stack:
            stack.callback(self._free.clear)
            for name in _WRITERS:
                deferring = functools.partial(self._defer, pkgutil.resolve_name(name), folder)
                stack.enter_context(mock.patch(name, deferring))
            yield

    def add(self, write: Callable[[], object]) -> None:
        self._writes.append(write)

    def write(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write()

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in host memory, which training does not change."""
        if tensor.untyped_storage().data_ptr() in self._buffers:
            return tensor
        free = self._free[_kind(tensor)]
        buffer = free.pop() if free else torch.empty_like(tensor, device="cpu")
        if buffer.numel():
            self._buffers[buffer.data_ptr()] = buffer
        return buffer.copy_(tensor.detach())

    def _defer(self, save: Callable[..., None], folder: Path, *args: Any, **kwargs: Any) -> None:
        file = args[1] if len(args) > 1 else None
        if not (isinstance(file, str | Path) and _LARGE_FILES.fullmatch(os.path.relpath(file, folder))):
            save(*args, **kwargs)
            return
        kept = tree_map(lambda leaf: self.keep(leaf) if type(leaf) in _PLAIN else copy.deepcopy(leaf), args[0])
        self.add(functools.partial(save, kept, *args[1:], **kwargs))


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype
