"""Count the FLOPs of a training step."""

import torch
from transformers import PreTrainedConfig

from ..compat.deepspeed import full_shape
from ..modeling.facts import config_of, head_matrix
from ..modeling.roles import Role, Weight, unwrapped, weights_of
from .step_stats import StepTotals

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")  # Kinds of layers.


class FlopCounter:
    """6 FLOPs per weight and token, plus attention. Padding and recomputation do no useful work, and do not count.

    A frozen weight has no gradient, and so takes 4. Of a mixture of experts, only the chosen ones count.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        config, weights = config_of(unwrapped(model)), weights_of(model)
        two_stacks = getattr(config, "is_encoder_decoder", False)
        blocks = [weight for weight in weights if weight.in_blocks]
        self._decoder = sum(_flops(one) for one in blocks if two_stacks and "decoder" in one.name.split("."))
        self._encoder = sum(map(_flops, blocks)) - self._decoder
        head = head_matrix(unwrapped(model))
        if head is None:  # It may multiply by the embedding itself.
            head = next((weight.parameter for weight in weights if weight.role == Role.EMBEDDING), None)
        self._head = 0 if head is None else _per_value(head) * full_shape(head).numel()
        self._attention = 0 if config is None else 2 * _attention_width(config)

    def __call__(self, step: StepTotals) -> float:
        weights = self._encoder * step.source + self._decoder * step.target + self._head * step.labels
        return weights + self.attention(step)

    def attention(self, step: StepTotals) -> float:
        return 6 * self._attention * (step.source**2 + step.target**2 + step.source * step.target) / step.rows


def _per_value(parameter: torch.Tensor) -> int:
    return 6 if parameter.requires_grad else 4


def _flops(weight: Weight) -> float:
    return _per_value(weight.parameter) * weight.share * weight.shape.numel()


def _attention_width(config: PreTrainedConfig) -> int:
    """Summed over the layers that attend. A state-space model has none."""
    config = config.get_text_config() if hasattr(config, "text_config") else config
    if not hasattr(config, "num_attention_heads"):
        return 0
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    layers = getattr(config, "num_hidden_layers", 0) - sum(kind in _WITHOUT_ATTENTION for kind in kinds)
    return layers * getattr(config, "hidden_size", 0)
