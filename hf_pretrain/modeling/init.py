"""Initialise each fresh weight by its role. The model stays a stock one: only its initial values differ."""

import math
import re
from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from ..compat.deepspeed import full_shape, gathered
from ..interfaces import Batch
from ..noise.padding import IGNORE_INDEX
from .facts import output_head
from .roles import Role, weights_of

# The last layer of an attention or feed-forward block, in the usual families.
_BLOCK_OUTPUT = re.compile(
    r"\.\d+\..*(?<!\w)(o_proj|out_proj|down_proj|fc2|o|wo|Wo|c_proj|output\.dense|dense_4h_to_h)$"
)
_UNTIED_EMBEDDING_STD, _UNTIED_HEAD_STD = 0.8, 1e-3
_LONGEST_PERIOD = 100
_POSITION_GAIN = 1.5  # Against the tokens. With less, the first updates outweigh the positions.
_QUERY_GAIN = 2.7


def init_std(width: int) -> float:
    """The stock 0.02 suits a width of 768. A narrower model that starts so small learns to ignore its encoder."""
    return round(math.sqrt(2 / (5 * width)), 4)


@torch.no_grad()
def initialize(model: PreTrainedModel) -> None:
    """A layer that this does not recognise keeps the values that transformers gave it."""
    roles = {id(weight.parameter): weight.role for weight in weights_of(model)}
    is_untied = Role.HEAD in roles.values()
    token_std = _UNTIED_EMBEDDING_STD if is_untied else _std_of(model.get_input_embeddings().get_parameter("weight"))
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if not isinstance(weight, torch.nn.Parameter) or len(full_shape(weight)) != 2 or not weight.requires_grad:
            continue
        role = roles.get(id(weight))
        with gathered([weight]):
            if role == Role.POSITION:
                weight.copy_(_sinusoids(*weight.shape) * _POSITION_GAIN * token_std)
            elif role in (Role.EMBEDDING, Role.HEAD) and is_untied:
                weight.normal_(0, _UNTIED_HEAD_STD if role == Role.HEAD else token_std)
            elif _BLOCK_OUTPUT.search(name):  # Each block starts as the identity, at any depth.
                weight.zero_()
    for attention in copiers(model):
        _start_as_copier(attention)


def copiers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The cross-attention layers of BART-style models."""
    return [one for name, one in model.named_modules() if name.endswith("encoder_attn") and hasattr(one, "out_proj")]


def _std_of(weight: torch.Tensor) -> float:
    with gathered([weight]):
        return float(weight[-1024:].float().std())


def _sinusoids(positions: int, width: int) -> torch.Tensor:
    """With a mean square of 1. Neighbouring positions get similar rows."""
    angles = torch.arange(positions)[:, None] * _LONGEST_PERIOD ** -(torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width] * 2**0.5


def _start_as_copier(attention: torch.nn.Module) -> None:
    """BART's target is mostly a copy of its source, and from random weights it takes long to find that out.

    With keys equal to queries, a position attends to the source near itself. With an output that undoes the values, it
    passes on the token there. Trockman and Kolter (2023) start self-attention in a similar way.
    """
    query, key, value, output = (attention.get_parameter(f"{name}_proj.weight") for name in ("q", "k", "v", "out"))
    with gathered([query, key, value, output]):
        width = query.shape[1]
        head_width = getattr(attention, "head_dim", width)  # A query's product with itself grows with the square root.
        key.copy_(query.normal_(0, _QUERY_GAIN / head_width**0.25 / width**0.5))
        value.copy_(torch.nn.init.orthogonal_(torch.empty(value.shape)))
        output.copy_(value.T)


@torch.no_grad()
def initialize_output_bias(model: torch.nn.Module, batches: Iterable[Batch]) -> None:
    """If the head has a bias that is still 0, set it from the frequencies of the labels in `batches`."""
    is_beside = hasattr(model, "final_logits_bias")
    bias = model.get_buffer("final_logits_bias")[0] if is_beside else getattr(output_head(model), "bias", None)
    if bias is None:
        return
    labels = torch.cat([batch["labels"][batch["labels"] != IGNORE_INDEX] for batch in batches])
    with gathered([bias]):
        if not bias.any():
            counts = torch.bincount(labels, minlength=len(bias)) + 0.5
            bias.copy_(counts.log() - counts.log().mean())
