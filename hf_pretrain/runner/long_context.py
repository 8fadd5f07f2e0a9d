"""Give a trained model a longer context, and keep it at each resume.

A config may allow more positions than its model has seen. So ours also have `trained_length`.
"""

import logging
from pathlib import Path

from transformers import PreTrainedConfig

from ..checkpointing.checkpoint import Checkpoint
from ..errors import InputError
from ..interfaces import Json
from ..modeling.config import rope_parameters, stretch_rope
from ..storage import read_json
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)


def fit_context(config: PreTrainedConfig, args: RecipeArguments, checkpoint: Checkpoint | None, given: Json) -> int:
    """Set the config's positions and RoPE. Returns the length that the model had, if this start makes it longer."""
    text, sets_rope = config.get_text_config(), "rope" in given.get("config_overrides", "")
    wanted = getattr(text, "max_position_embeddings", None) or 0
    if rope_parameters(text) and not args.model_name_or_path:
        text.trained_length = (
            checkpoint and checkpoint.is_parent and stored_length(checkpoint.path)
        ) or args.max_length
    if checkpoint and (checkpoint.metadata.parent or checkpoint.metadata.short_length):
        _keep_stored(text, checkpoint.path / "config.json", keeps_rope=not (checkpoint.is_parent and sets_rope))
    is_new = checkpoint.is_parent if checkpoint else args.model_name_or_path and args.trains
    rope, positions = rope_parameters(text), getattr(text, "max_position_embeddings", None) or 0
    if not (is_new and rope and positions) or (args.max_length > positions and "max_length" not in given):
        return 0  # `check_model` refuses rows that are too long.
    length = min(positions, getattr(text, "trained_length", positions))
    text.max_position_embeddings = max(positions, wanted, args.max_length)
    if args.max_length <= length:
        return 0
    text.trained_length = args.max_length
    if not sets_rope:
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


def _keep_stored(config: PreTrainedConfig, path: Path, keeps_rope: bool) -> None:
    stored = read_json(path) if path.exists() else {}
    names = ["max_position_embeddings", "trained_length", *["rope_parameters"] * keeps_rope]
    config.update({name: value for name, value in stored.get("text_config", stored).items() if name in names})
