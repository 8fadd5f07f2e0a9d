"""Split each row of a causal model over a group of ranks, in the way of DeepSpeed-Ulysses (Jacobs et al., 2023).

A rank holds one stretch of every row. Only attention needs more: `attention.py` trades tokens for heads around it, so
that it sees whole rows and their documents. Accelerate's own mode drops the mask, which would end their isolation.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..compat.modules import attention_implementation
from ..device_batch import on_host, to_device
from ..errors import InputError
from ..interfaces import Batch
from . import attention
from .facts import bare_model, class_name, config_of
from .inputs import DECODERS, Inputs, isolating_mask, pads_last
from .rope import rope_parameters

SPLITTABLE = DECODERS - {"Gemma2ForCausalLM"}  # SDPA cannot cap its scores.


def obstacle_to_splitting(model: torch.nn.Module, ranks: int, max_length: int) -> str | None:
    """Why the model's rows cannot be split over so many ranks, and what to do about it."""
    name, config = class_name(bare_model(model)), config_of(bare_model(model))
    if config is None or name not in SPLITTABLE or not getattr(config, "is_causal", True):
        return f"It splits only {', '.join(sorted(SPLITTABLE))}. Use fsdp2.yaml"
    heads, window = config.num_attention_heads, getattr(config, "sliding_window", None) or max_length
    rope = rope_parameters(config) or {}
    obstacles = {
        f"Give a --parallelism_config_cp_size that divides its {heads} heads": heads % ranks,
        "It needs --attn_implementation sdpa": attention_implementation(config) not in ("sdpa", ""),
        f"The model's sliding window of {window} is shorter than a row. Use fsdp2.yaml": window < max_length,
        "LongRoPE would differ from rank to rank. Use fsdp2.yaml": rope.get("rope_type") == "longrope",
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def own_part(values: torch.Tensor, group: dist.ProcessGroup, padding: int = 0) -> torch.Tensor:
    """This rank's columns. The rows are first padded to a width that divides."""
    padded = F.pad(values, (0, -values.shape[1] % group.size()), value=padding)
    return padded.chunk(group.size(), 1)[group.rank()].contiguous()


def split_inputs(batch: Batch, group: dist.ProcessGroup) -> Inputs:
    """The model's arguments for this rank's part of the batch. The mask is that of the whole rows."""
    if batch.get("attention_mask") is not None and not pads_last(batch):
        raise InputError("Context parallelism needs rows whose padding comes last. Pad them on the right.")
    attention.install()
    ids = batch["input_ids"]
    places = on_host(batch, "position_ids") if "position_ids" in batch else torch.arange(ids.shape[1])
    places = places.expand_as(ids)
    padding = places[:, -1:] + 1 + torch.arange(-ids.shape[1] % group.size())
    return {
        "input_ids": own_part(ids, group),
        "position_ids": to_device(own_part(places, group), ids.device),
        "attention_mask": isolating_mask(torch.cat([places, padding], 1), ids.device),
        "use_cache": False,
        "context_group": group,
    }
