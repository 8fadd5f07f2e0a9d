"""Count the FLOPs of a training step."""

from typing import cast

import torch

from ..compat.deepspeed import full_shape
from ..modeling.facts import LINEAR_CLASSES, class_name, config_of, head_matrix, output_head
from .step_stats import StepTotals


class FlopCounter:
    """6 FLOPs per weight and token, plus attention. Padding and recomputation do no useful work, and do not count."""

    def __init__(self, model: torch.nn.Module) -> None:
        head = output_head(model)
        in_head = set() if head is None else set(head.modules())  # peft may have wrapped it.
        linear = [
            (name, full_shape(cast(torch.nn.Linear, module).weight).numel())
            for name, module in model.named_modules()
            if module not in in_head and class_name(module).endswith(LINEAR_CLASSES) and hasattr(module, "weight")
        ]
        config = config_of(model)
        two_stacks = getattr(config, "is_encoder_decoder", False)
        self._decoder = sum(size for name, size in linear if two_stacks and "decoder" in name.split("."))
        self._encoder = sum(size for _, size in linear) - self._decoder
        self._head = 0 if (matrix := head_matrix(model)) is None else full_shape(matrix).numel()
        self._attention = 2 * getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)

    def __call__(self, step: StepTotals) -> float:
        weights = self._encoder * step.source + self._decoder * step.target + self._head * step.labels
        return 6 * weights + self.attention(step)

    def attention(self, step: StepTotals) -> float:
        return 6 * self._attention * (step.source**2 + step.target**2 + step.source * step.target) / step.rows
