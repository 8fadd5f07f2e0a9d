"""What kind of model something is, under whatever wraps it."""

import copy
from typing import TypeVar, cast

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..compat.deepspeed import full_shape, without_zero3_init
from ..compat.modules import uncompiled
from ..interfaces import CausalCollator

Model = TypeVar("Model", bound=torch.nn.Module)
# Parts of a `model_type`. These were trained in bf16, and have activations beyond the range of fp16.
_BEYOND_FP16 = ("t5", "switch_transformers", "gemma2", "gemma3")


def is_causal(model: torch.nn.Module, collator: object = None) -> bool:
    """Whether the model predicts the next token, so that its labels need shifting."""
    names = [kind.__name__ for kind in type(without_adapters(uncompiled(model))).__mro__]
    known = any(name.endswith("ForCausalLM") or name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for name in names)
    return known or isinstance(collator, CausalCollator) or is_multimodal(config_of(model))


def is_multimodal(config: PreTrainedConfig | None) -> bool:
    """Whether it is a causal language model with other parts around it, such as a vision tower."""
    has_parts = hasattr(config, "text_config") and not getattr(config, "is_encoder_decoder", False)
    return has_parts and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def without_adapters(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside PEFT's wrapper, or `model` itself."""
    return getattr(model, "get_base_model", lambda: model)()


def bare_model(wrapper: torch.nn.Module) -> torch.nn.Module:
    """The transformers model inside DDP, DeepSpeed, PEFT or `torch.compile`. If there is none, `wrapper` itself."""
    return next((module for module in wrapper.modules() if isinstance(module, PreTrainedModel)), wrapper)


def class_name(module: object) -> str:
    """The name of a module's class, as it was before FSDP2 gave it a subclass."""
    return type(module).__name__.removeprefix("FSDP")


def original_class(model: Model) -> type[Model]:
    """The class that the model had before FSDP2 gave it a subclass."""
    return cast(type[Model], next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule)))


def config_of(model: torch.nn.Module) -> PreTrainedConfig | None:
    config = getattr(model, "config", None)
    return config if isinstance(config, PreTrainedConfig) else None


def config_parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """`config`, and all the configs within it."""
    inner = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return [config, *(part for one in inner for part in config_parts(one))]


def overflows_fp16(config: PreTrainedConfig | None) -> bool:
    parts = config_parts(config) if config else []
    return any(family in part.model_type for part in parts for family in _BEYOND_FP16)


def skeleton(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """A model that has shapes and no values."""
    with without_zero3_init(), torch.device("meta"), torch.random.fork_rng([]):
        return kind(copy.deepcopy(config))


def output_head(model: torch.nn.Module) -> torch.nn.Linear | None:
    if hasattr(model, "lm_predictions"):  # DeBERTa-v3 has no such layer, and names the one before it.
        return None
    return getattr(model, "get_output_embeddings", lambda: None)()


def head_matrix(model: torch.nn.Module) -> torch.Tensor | None:
    """Not `head.weight`: if peft has wrapped the head, that merges the adapter, which fails on a sharded model."""
    head = output_head(model)
    return None if head is None else max(head.parameters(), key=lambda part: full_shape(part).numel(), default=None)


def router_coefficient(model: torch.nn.Module) -> float:
    """The weight of a mixture of experts' balance loss. 0 if it has no routers.

    Published configs switch the loss off with `output_router_logits: false`, which suits inference only.
    """
    config = config_of(bare_model(model))
    text_config = config and config.get_text_config()
    if not hasattr(text_config, "output_router_logits"):
        return 0.0
    return float(getattr(text_config, "router_aux_loss_coef", None) or 0)
