"""What differs between the versions of transformers that we support. All of it goes when 5.27 is the oldest."""

import torch
from transformers import TrainingArguments


def checkpoint_activations(model: torch.nn.Module, args: TrainingArguments) -> None:
    """If `args` ask for it. transformers 5.18 has this under its older name only."""
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, name):
        enable_activation_checkpointing(model, getattr(args, f"{name}_kwargs"))


def enable_activation_checkpointing(model: torch.nn.Module, options: dict[str, object] | None = None) -> None:
    name = "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"
    getattr(model, f"{name}_enable")(options)
