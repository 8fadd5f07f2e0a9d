"""The sizes of a model that decide what a step costs. They need no weights."""

from typing import NamedTuple

import torch

from ...compat.deepspeed import full_shape
from ...modeling.facts import config_of, head_matrix
from ...training.optim.optimizers import is_hidden_matrix, looked_up
from ..settings.arguments import RecipeArguments

_GATES = ("gate_proj", "wi_0", "Wi", "gate_up_proj")


class StateBytes(NamedTuple):
    """Bytes, in fp32."""

    frozen: int
    trained: int
    optimizer: int

    @classmethod
    def of(cls, model: torch.nn.Module, args: RecipeArguments) -> "StateBytes":
        tables = looked_up(model)
        sizes = [(one, 4 * full_shape(one).numel()) for one in model.parameters()]
        trained = [(one, size) for one, size in sizes if one.requires_grad]
        moments = sum(size * (1 if is_hidden_matrix(one, tables, args) else 2) for one, size in trained)
        total = sum(size for _, size in trained)
        return cls(sum(size for _, size in sizes) - total, total, moments)


class BlockSizes(NamedTuple):
    """The model without its embeddings and its head."""

    layers: int
    heads: int
    matrices: int
    weights: int
    features: int  # The inputs and outputs of all the matrices that one token passes through.
    gated: bool

    @classmethod
    def of(cls, model: torch.nn.Module) -> "BlockSizes":
        config, head = config_of(model), head_matrix(model)
        config = config.get_text_config() if hasattr(config, "text_config") and config else config
        shapes = {
            f"{name}.{own}".removesuffix(".weight").removesuffix(".base_layer"): full_shape(weight)
            for name, module in model.named_modules()
            if type(module).__name__.endswith(("Linear", "Conv1D", "Experts"))
            for own, weight in module.named_parameters(recurse=False)
            if weight is not head and len(full_shape(weight)) >= 2
        }
        experts = getattr(config, "num_experts_per_tok", 1)
        return cls(
            layers=getattr(config, "num_hidden_layers", 1) * (1 + getattr(config, "is_encoder_decoder", False)),
            heads=getattr(config, "num_attention_heads", 1),
            matrices=len(shapes),
            weights=sum(shape.numel() for shape in shapes.values()),
            features=sum(sum(shape[-2:]) * (experts if len(shape) == 3 else 1) for shape in shapes.values()),
            gated=any(name.endswith(_GATES) for name in shapes),
        )
