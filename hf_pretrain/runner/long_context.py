"""Give a trained model a longer context, and keep it at each resume."""

import copy
import logging
from pathlib import Path

from transformers import PreTrainedConfig

from ..checkpointing.checkpoint import Checkpoint
from ..interfaces import Json
from ..modeling.config import apply_overrides, is_about_rope, override_entries
from ..modeling.rope import (
    ORIGINAL_LENGTH,
    covered_length,
    has_wider_window,
    rope_parameters,
    stretch_rope,
    unscaled_length,
    yarn_length,
)
from ..storage import read_json
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)


def fit_context(
    config: PreTrainedConfig,
    published: PreTrainedConfig,
    args: RecipeArguments,
    checkpoint: Checkpoint | None,
    given: Json,
) -> int:
    """Set the config's positions and RoPE. Returns the length that the model had, if this start makes it longer.

    `published` is the config as it was before `--config_overrides`.
    """
    text, overrides = config.get_text_config(), override_entries(given.get("config_overrides"))
    own_rope = ",".join(filter(is_about_rope, overrides))
    wanted = getattr(text, "max_position_embeddings", None) or 0
    if rope_parameters(text) and not args.model_name_or_path:
        text.trained_length = (
            checkpoint and checkpoint.is_parent and stored_length(checkpoint.path)
        ) or args.max_length
    before = published.get_text_config()
    if checkpoint and (checkpoint.metadata.parent or rope_parameters(text)):
        _keep_stored(text, checkpoint.path / "config.json")
        before = copy.deepcopy(text)
        apply_overrides(config, own_rope)
    if not (rope := rope_parameters(text)) or not (length := covered_length(before)):
        return 0
    is_new = checkpoint.is_parent if checkpoint else bool(args.model_name_or_path)
    has_own_positions = any(entry.startswith("max_position_embeddings") for entry in overrides)
    is_new_kind = rope["rope_type"] != (rope_parameters(before) or rope)["rope_type"]
    if is_new and is_new_kind and ORIGINAL_LENGTH in rope and ORIGINAL_LENGTH not in own_rope:
        rope[ORIGINAL_LENGTH] = unscaled_length(before)
        text.max_position_embeddings = yarn_length(rope) or text.max_position_embeddings  # Or transformers warns.
    if not args.trains:
        return 0
    is_asked = is_new and "max_length" in given  # A default changes no RoPE, and `check_model` may refuse it.
    is_wanted = has_own_positions or (not is_new and args.max_length > text.max_position_embeddings)
    text.max_position_embeddings = max(text.max_position_embeddings, wanted * is_wanted, args.max_length * is_asked)
    if max(length, args.max_length) < covered_length(text) or args.max_length > length:
        text.trained_length = max(length, args.max_length)
    if is_new and not own_rope and (is_asked or has_wider_window(text, before)):
        stretch_rope(text, before, args.max_length)
    return length if is_asked and args.max_length > length else 0


def log_longer_context(config: PreTrainedConfig, length: int, max_length: int) -> None:
    rope = ", ".join(f"{name} {value}" for name, value in (rope_parameters(config) or {}).items())
    logger.info("The context grows from %s to %s tokens, with RoPE's %s.", f"{length:,}", f"{max_length:,}", rope)


def stored_length(folder: Path) -> int:
    """The longest input that a saved tokenizer allows. 0 if it has none."""
    path = folder / "tokenizer_config.json"
    return read_json(path).get("model_max_length", 0) if path.exists() else 0


def _keep_stored(config: PreTrainedConfig, path: Path) -> None:
    stored = read_json(path) if path.exists() else {}
    names = ["max_position_embeddings", "trained_length", "rope_parameters"]
    config.update({name: value for name, value in stored.get("text_config", stored).items() if name in names})
