"""Give a trained model a longer context, and keep it at each resume.

A config may allow more positions than its model has seen. So ours also have `trained_length`.
"""

import logging
from pathlib import Path

from transformers import PreTrainedConfig

from ..checkpointing.checkpoint import Checkpoint
from ..errors import InputError
from ..interfaces import Json
from ..modeling.config import apply_overrides, is_about_rope, override_entries, rope_parameters, stretch_rope
from ..storage import read_json
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)


def fit_context(config: PreTrainedConfig, args: RecipeArguments, checkpoint: Checkpoint | None, given: Json) -> int:
    """Set the config's positions and RoPE. Returns the length that the model had, if this start makes it longer."""
    text, own_rope = config.get_text_config(), _rope_overrides(given)
    wanted = getattr(text, "max_position_embeddings", None) or 0
    if rope_parameters(text) and not args.model_name_or_path:
        text.trained_length = (
            checkpoint and checkpoint.is_parent and stored_length(checkpoint.path)
        ) or args.max_length
    if checkpoint and (checkpoint.metadata.parent or checkpoint.metadata.short_length):
        _keep_stored(text, checkpoint.path / "config.json")
        apply_overrides(config, own_rope)
    rope, positions = rope_parameters(text), getattr(text, "max_position_embeddings", None) or 0
    if not (args.trains and rope and positions):
        return 0
    is_new = checkpoint.is_parent if checkpoint else bool(args.model_name_or_path)
    is_asked = is_new and "max_length" in given  # A default changes no RoPE, and `check_model` may refuse it.
    length = min(positions, getattr(text, "trained_length", positions))
    text.max_position_embeddings = max(positions, wanted * is_new, args.max_length * is_asked)
    if args.max_length > length:
        text.trained_length = args.max_length
    if args.max_length <= length or not is_asked:
        return 0
    if not own_rope:
        if rope["rope_type"] == "longrope":
            raise InputError(
                f"--max_length {args.max_length} is beyond the model's {length} positions, and LongRoPE has no rule "
                "for that. Lower it, or give the new RoPE settings with --config_overrides."
            )
        stretch_rope(text, args.max_length / length)
    return length


def log_longer_context(config: PreTrainedConfig, length: int, max_length: int) -> None:
    rope = ", ".join(f"{name} {value}" for name, value in (rope_parameters(config) or {}).items())
    logger.info("The context grows from %s to %s tokens. RoPE now has %s.", f"{length:,}", f"{max_length:,}", rope)


def stored_length(folder: Path) -> int:
    """The longest input that a saved tokenizer allows. 0 if it has none."""
    path = folder / "tokenizer_config.json"
    return read_json(path).get("model_max_length", 0) if path.exists() else 0


def _rope_overrides(given: Json) -> str:
    return ",".join(filter(is_about_rope, override_entries(given.get("config_overrides"))))


def _keep_stored(config: PreTrainedConfig, path: Path) -> None:
    stored = read_json(path) if path.exists() else {}
    names = ["max_position_embeddings", "trained_length", "rope_parameters"]
    config.update({name: value for name, value in stored.get("text_config", stored).items() if name in names})
