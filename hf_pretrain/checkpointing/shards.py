"""The `sharded` layout's tensors: a file for each rank, in the safetensors format of `torch.distributed.checkpoint`.

Not through that library: its save needs collectives, so it cannot run beside training, and its load needs the files of
all ranks, where a node should fetch only those that hold its rows.
"""

import collections
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import safe_open
from torch.distributed.tensor import DTensor, Shard

from ..arithmetic import ceil_div
from ..distributed.collectives import rank, world_size
from ..errors import InputError

SHARDS = "shards"
_OFFSETS = "DCP_SHARDING_INFO"


def write_shards(tensors: Mapping[str, torch.Tensor], checkpoint: Path) -> None:
    """Every rank must call this. Of tensors that are not sharded, those of rank 0 count, as under DDP."""

    def write(name: str, own: dict[str, torch.Tensor]) -> None:
        parts = {key: _local(tensor) for key, tensor in own.items()}
        offsets = json.dumps({key: {"saved_offsets": at} for key, (_, at) in parts.items()})
        values = {key: part.contiguous() for key, (part, _) in parts.items()}
        metadata = {_OFFSETS: offsets, "DCP_VERSION": "1.0", "format": "pt"}
        safetensors.torch.save_file(values, checkpoint / SHARDS / f"{name}.safetensors", metadata)

    (checkpoint / SHARDS).mkdir(exist_ok=True)
    if own := {name: one for name, one in tensors.items() if isinstance(one, DTensor) and _is_first_replica(one)}:
        write(f"shard-{rank() + 1:05}-model-00001-of-00001", dict(own))
    if rank() == 0 and (whole := {name: one for name, one in tensors.items() if not isinstance(one, DTensor)}):
        write("unsharded", whole)


class _Part(NamedTuple):
    file: safe_open
    offsets: list[int]
    shape: list[int]


class StoredShards:
    """The shard files that are on this disk."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self.parts: dict[str, list[_Part]] = collections.defaultdict(list)
        for path in sorted((checkpoint / SHARDS).glob("*.safetensors")):
            file = safe_open(path, "pt", backend="pread")
            for name, place in json.loads(file.metadata()[_OFFSETS]).items():
                self.parts[name].append(_Part(file, place["saved_offsets"], file.get_slice(name).get_shape()))

    def whole(self, name: str) -> torch.Tensor:
        parts = [part for part in self.parts[name] if math.prod(part.shape)] or self.parts[name]
        ends = zip(*(map(sum, zip(part.offsets, part.shape, strict=True)) for part in parts), strict=True)
        tensor = parts[0].file.get_tensor(name)
        return tensor if len(parts) == 1 else self.fill(name, tensor.new_empty(list(map(max, ends))))

    @torch.no_grad()
    def fill(self, name: str, target: torch.Tensor) -> torch.Tensor:
        """`target` may be sharded in another way than the stored tensor."""
        (local, start), filled = _local(target), 0
        for file, offsets, shape in (part for part in self.parts[name] if math.prod(part.shape) and local.numel()):
            boxes = zip(start, local.shape, offsets, shape, strict=True)
            common = [(max(at, other), min(at + size, other + length)) for at, size, other, length in boxes]
            if all(first < last for first, last in common):
                piece = file.get_tensor(name)[_slices(common, offsets)]
                filled += local[_slices(common, start)].copy_(piece).numel()
        if filled != local.numel():
            raise InputError(f"{self._checkpoint} lacks a part of {name}. Use the model that made it, and all shards.")
        return target


def row_counts(model: torch.nn.Module) -> list[int]:
    """What `is_needed` must know of a model whose rows are divided among all ranks. Empty for any other."""
    sharded = [one for one in model.state_dict().values() if isinstance(one, DTensor)]
    by_rows = all(one.placements == (Shard(0),) and one.device_mesh.size() == world_size() for one in sharded)
    return sorted({one.shape[0] for one in sharded}) if by_rows else []


def is_needed(file: str, rows: Collection[int], writers: int, readers: Iterable[int]) -> bool:
    """Whether these ranks of this job, under FSDP2, read a file that one of `writers` ranks has written."""
    if not (rows and (found := re.match(rf"{SHARDS}/shard-(\d+)-", file))):
        return True
    for reader in readers:
        for count in rows:
            wanted, held = _rows_of(reader, world_size(), count), _rows_of(int(found[1]) - 1, writers, count)
            if max(wanted.start, held.start) < min(wanted.stop, held.stop):
                return True
    return False


def _rows_of(rank: int, ranks: int, rows: int) -> range:
    """FSDP2 cuts rows as `torch.chunk` does."""
    most = ceil_div(rows, ranks)
    return range(rank * most, min((rank + 1) * most, rows))


def _local(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """This rank's part, and where that begins."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), [0] * tensor.ndim
    return tensor.to_local().detach(), list(tensor.__create_chunk_list__()[0].offsets)


def _is_first_replica(tensor: DTensor) -> bool:
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return not any(placement.is_replicate() and at for placement, at in places)


def _slices(box: list[tuple[int, int]], origin: list[int]) -> tuple[slice, ...]:
    return tuple(slice(first - at, last - at) for (first, last), at in zip(box, origin, strict=True))
