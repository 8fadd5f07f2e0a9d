"""Save and load a model that `peft` has wrapped: its adapter alone, or merged into a stock model."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ..compat.deepspeed import without_zero3_init
from .facts import original_class, without_adapters

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def has_adapter(model: torch.nn.Module) -> bool:
    return without_adapters(model) is not model


def write_adapter(model: torch.nn.Module, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """Only what trains: left to itself, `peft` would add a grown model's whole embedding."""
    card = folder / "README.md"
    had_card = card.exists()
    cast("PeftModel", model).save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
    if not had_card:  # It is an empty form, with the base model's local path.
        card.unlink(missing_ok=True)


def adapter_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's own tensors, under the names that an adapter file gives them."""
    from peft import get_peft_model_state_dict

    # Given sharded tensors, peft would return gathered copies. So it renames each tensor's number instead.
    own = model.state_dict(keep_vars=True)
    numbers, tensors = {name: torch.tensor(number) for number, name in enumerate(own)}, list(own.values())
    renamed = get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
    return {name: tensors[number] for name, number in renamed.items()}


@without_zero3_init()
def merged_copy(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> PreTrainedModel:
    """A stock model on the CPU, from the whole `weights` of `model`, which may itself be sharded."""
    from peft import get_peft_model

    base, wrapper = cast(PreTrainedModel, without_adapters(model)), cast("PeftModel", model)
    with no_init_weights():
        plain = original_class(base)(copy.deepcopy(base.config))
    plain.tie_weights()
    if hasattr(base, "generation_config"):
        plain.generation_config = base.generation_config
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    settings = copy.deepcopy(wrapper.active_peft_config)
    settings.base_model_name_or_path = None
    twin = get_peft_model(plain.to(dtype), settings, wrapper.active_adapter)
    twin.load_state_dict(weights)
    return twin.merge_and_unload()
