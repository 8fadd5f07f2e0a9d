"""LoRA with `peft`: add adapters and the rows of new tokens, save them alone, or merge them into a stock model."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from ..compat.deepspeed import without_zero3_init
from ..errors import InputError
from .facts import is_causal, original_class, without_adapters
from .tensors import tied_groups

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def add_lora(
    model: PreTrainedModel, name: str, r: int, alpha: int, dropout: float, targets: list[str] | None, new_ids: range
) -> PreTrainedModel:
    """Wrap `model`, which was loaded from `name`. The wrapper forwards attributes, so it serves as the model."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError('--use_peft needs the peft package. Install it: pip install "peft>=0.18".') from None
    if getattr(model, "reads_labels", False):
        raise InputError("--use_peft is for the text recipes. Train the pinyin model without it.")
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM" if is_causal(model) else None,
        r=r,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=_targets(model, targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_token_rows(model, new_ids),
    )
    try:
        wrapped = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"Cannot add LoRA: {' '.join(str(error).split())[:300]} Check --lora_target_modules."
        ) from error
    if os.path.exists(name):  # Checkpoints may be uploaded. settings.json has the whole path.
        wrapped.peft_config["default"].base_model_name_or_path = Path(name).resolve().name
    return cast(PreTrainedModel, wrapped)


def _targets(model: PreTrainedModel, wanted: list[str] | None) -> str | list[str]:
    """`peft` would pass over a misspelt name if another one matches."""
    if not wanted or wanted == ["all-linear"]:
        return "all-linear"
    kinds = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
    names = [f".{name}" for name, module in model.named_modules() if isinstance(module, kinds)]
    tied = {f".{name}".rpartition(".")[0] for group, _ in tied_groups(model) if len(group) > 1 for name in group}
    for target in wanted:
        if any(name.endswith(f".{target}") for name in tied):
            raise InputError(
                f"--lora_target_modules names {target!r}, whose weight is tied: merging its adapter would change the "
                "other layer too. Leave it out."
            )
        if not any(name.endswith(f".{target}") for name in names):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(f"--lora_target_modules names {target!r}, which the model does not have. It has: {known}.")
    return wanted


def _token_rows(model: PreTrainedModel, ids: Sequence[int]) -> list[int] | dict[str, list[int]] | None:
    """The embedding's rows. `peft` shares them with a tied head; an untied one has rows of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not ids or head.weight is embedding.weight:
        return list(ids) or None
    return {name: list(ids) for name, module in model.named_modules() if module in (embedding, head)}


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
