"""Try before step 1 what the first save will do."""

import logging
import re
import tempfile

import torch
from transformers import GenerationConfig

from ...errors import InputError
from ...interfaces import tokenizer_of
from ...modeling.facts import bare_model, config_of

logger = logging.getLogger(__name__)


def check_savable(model: torch.nn.Module, collator: object) -> None:
    """Save the config, the generation config and the tokenizer into a scratch folder."""
    bare = bare_model(model)
    generation = getattr(bare, "generation_config", None)
    if isinstance(generation, GenerationConfig):
        _drop_ignored_settings(generation)
    parts = {"config": config_of(bare), "generation config": generation, "tokenizer": tokenizer_of(collator)}
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            try:
                if part is not None:
                    part.save_pretrained(folder)
            except (ValueError, TypeError, AttributeError) as error:
                reason = " ".join(str(error).split())
                raise InputError(f"The model's {name} cannot be saved: {reason} Correct it, then train.") from error


def _drop_ignored_settings(generation: GenerationConfig) -> None:
    """Many published models set a temperature and no `do_sample`. `generate` ignores it, but saving it is refused."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        ignored = [name for name in re.findall(r"(?m)^- `(\w+)`", str(error)) if hasattr(generation, name)]
        dropped = ", ".join(f"{name}={getattr(generation, name)}" for name in ignored)
        for name in ignored:
            setattr(generation, name, None)
        if ignored:
            logger.warning("Dropping %s from the generation config: with its other settings it has no effect.", dropped)
