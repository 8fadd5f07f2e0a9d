"""What PyTorch and transformers record about a module or a tensor, and do not make public, or have renamed."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from transformers import PreTrainedConfig, Trainer, TrainingArguments


def model_of(trainer: Trainer) -> torch.nn.Module:
    """A Trainer always has one once it is made, although its annotation allows None."""
    assert trainer.model is not None
    return trainer.model


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled(wrapper: torch.nn.Module) -> bool:
    """Whether `torch.compile` runs this model, outside or inside DDP or DeepSpeed."""
    if hasattr(wrapper, "_orig_mod") or getattr(wrapper, "_compiled_call_impl", None) is not None:
        return True
    inner = getattr(wrapper, "module", None)
    return isinstance(inner, torch.nn.Module) and is_compiled(inner)


def block_classes(model: torch.nn.Module) -> set[str]:
    """The names of the classes that a model's authors call its indivisible layers."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def attention_implementation(config: PreTrainedConfig) -> str:
    return config._attn_implementation or ""


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def varlen_causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    longest: int,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """PyTorch's FlashAttention on sequences that lie end to end. Its public `varlen_attn` has no dropout."""
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, offsets, offsets, longest, longest, dropout, True, False, scale=scale)[0]


def all_to_all(parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Send `parts[i]` to rank i. This form has a gradient, and compiles."""
    return _functional_collectives.wait_tensor(
        _functional_collectives.all_to_all_single_autograd(parts, None, None, group)
    )


def checkpoint_activations(model: torch.nn.Module, args: TrainingArguments) -> None:
    """If `args` ask for it. transformers 5.18 has only the older name; 5.27 has both."""
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, name):
        enable_activation_checkpointing(model, getattr(args, f"{name}_kwargs"))


def enable_activation_checkpointing(model: torch.nn.Module, options: dict[str, object] | None = None) -> None:
    name = "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"
    getattr(model, f"{name}_enable")(options)
