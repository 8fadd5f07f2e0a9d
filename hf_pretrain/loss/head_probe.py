"""Measure what a model does to the logits after its last linear layer."""

from typing import NamedTuple

import torch

from ..interfaces import Batch
from ..modeling.inputs import Inputs


class HeadTransform(NamedTuple):
    """The model's logits are `cap * tanh(scale * head(hidden) / cap)`, or without a cap `scale * head(hidden)`."""

    scale: float = 1.0
    cap: float | None = None


def measure_head(model: torch.nn.Module, head: torch.nn.Linear, inputs: Inputs) -> HeadTransform | None:
    """Put known values in the place of the head's output, and see what comes out. None if it has another form."""
    values = torch.tensor([2.0**-20, 2.0**60, 2.0**61, -40, -3, 0.5, 7, 25], device=head.weight.device)

    def replace(module: torch.nn.Module, args: object, logits: torch.Tensor) -> torch.Tensor:
        return values.repeat(logits.shape[-1] // len(values) + 1)[: logits.shape[-1]].expand(logits.shape).clone()

    with head.register_forward_hook(replace):
        found = model(**inputs)["logits"].flatten()[: len(values)].float()
    scale, large, larger = float(found[0] / values[0]), float(found[1]), float(found[2])
    cap = large if large == larger else None
    expected = values * scale if cap is None else cap * torch.tanh(values * scale / cap)
    if not torch.allclose(found, expected, rtol=1e-4, atol=0):
        return None
    return HeadTransform(1.0 if abs(scale - 1) < 1e-6 else scale, cap)


def probe_batch(vocabulary_size: int) -> Batch:
    ids = torch.linspace(vocabulary_size // 2, vocabulary_size - 1, 12).long().view(2, 6)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.flip(1)}
