"""Frozen weights in 4 bits, as QLoRA keeps them (Dettmers et al., 2023)."""

import importlib.util

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from .facts import skeleton

NF4_BYTES = 4.127 / 8  # For each weight, with its share of the scales.


def four_bits(dtype: torch.dtype) -> BitsAndBytesConfig:
    """NormalFloat4, with quantized scales. `dtype` is the one to compute in."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("--load_in_4bit needs the bitsandbytes package. Install it: pip install bitsandbytes.")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def quantization_of(config: PreTrainedConfig | None) -> dict[str, object]:
    """The settings that a model is quantized with. Empty if it is not."""
    settings = getattr(config, "quantization_config", None) or {}
    return dict(settings) if isinstance(settings, dict) else settings.to_dict()


def uses_bitsandbytes(config: PreTrainedConfig | None) -> bool:
    return any(quantization_of(config).get(f"load_in_{bits}bit") for bits in (4, 8))


def keep_trainable(model: PreTrainedModel) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes would repack the weights for inference at the first evaluation."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def dequantize(model: PreTrainedModel) -> None:
    """Give it back its own layers. transformers would leave GPT-2's matrices transposed."""
    model.dequantize(model.dtype)
    for name, own in skeleton(type(model), model.config).named_modules():
        if isinstance(own, Conv1D) and isinstance(layer := model.get_submodule(name), torch.nn.Linear):
            own.weight, own.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, own)
