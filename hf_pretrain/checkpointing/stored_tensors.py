"""Read a checkpoint's weights without a model, whichever back end wrote them."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from ..errors import InputError
from ..modeling.lora import ADAPTER_WEIGHTS

SHARDS = "shards"


def read_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if (folder / SHARDS).is_dir():
        yield from _join_shards(dcp.HuggingFaceStorageReader(str(folder / SHARDS)))
    elif files := [*folder.glob(ADAPTER_WEIGHTS), *sorted(folder.glob("model*.safetensors"))]:
        for path in files:
            yield from load_file(path).items()  # They are memory-mapped.
    elif (folder / "pytorch_model_fsdp_0").is_dir():
        yield from _join_shards(dcp.FileSystemReader(folder / "pytorch_model_fsdp_0"))
    elif files := list(folder.glob("pytorch_model*.bin")):
        yield from torch.load(files[0], map_location="cpu", weights_only=True, mmap=True).items()
    elif any(folder.glob("global_step*")):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        tensors = get_fp32_state_dict_from_zero_checkpoint(str(folder), lazy_mode=True)
        yield from ((name, tensor.contiguous()) for name, tensor in tensors.items())
    else:
        raise InputError(f"{folder} holds no weights. Name a checkpoint's folder.")


def load_shards(tensors: dict[str, torch.Tensor], reader: dcp.StorageReader) -> None:
    """Fill `tensors`, which may be sharded in another way than the stored ones."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That no process group is used.
        dcp.load(tensors, storage_reader=reader, no_dist=True)


def _join_shards(reader: dcp.StorageReader) -> Iterator[tuple[str, torch.Tensor]]:
    for name, stored in reader.read_metadata().state_dict_metadata.items():
        if name.startswith("model.") and isinstance(stored, dcp.TensorStorageMetadata):
            tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
            load_shards({name: tensor}, reader)
            yield name.removeprefix("model.").replace(".default", ""), tensor  # As in an adapter's own file.
