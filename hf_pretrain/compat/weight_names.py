"""How transformers maps the names in a published file to those that a model has in memory, and back."""

import re
from collections.abc import Iterable

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)


def loaded_as(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, list[str]]:
    """Each `stored` name that `from_pretrained` would load into `model`, and the tensors that it would become."""
    mapping, own, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    targets = {pattern: one.target_patterns for one in converters for pattern in one.source_patterns}
    found = {}
    for name in stored:
        renamed, pattern = rename_source_key(name, renamings, converters, prefix, own)
        if renamed in own:
            parts = targets[pattern] if pattern else [""]
            found[name] = [renamed.replace(parts[0], part) for part in parts]
        elif name in own:
            found[name] = [name]
    return found


def as_published(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would store for these tensors of `model`. It splits fused experts, for example."""
    return revert_weight_conversion(model, tensors)


def needs_fp32(model: PreTrainedModel, name: str) -> bool:
    """Whether the model keeps this tensor in fp32, whatever the others are in."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._keep_in_fp32_modules_strict or ())


def save_every_tensor(model: PreTrainedModel) -> None:
    """Marian does not save its positions, as if they were fixed. But once it has been loaded, they train."""
    model._keys_to_ignore_on_save = set()
