"""Give a trained model a longer context, and keep it at each resume."""

import logging
from pathlib import Path

from transformers import PreTrainedConfig

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.manifest import SETTINGS, read_settings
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
    if checkpoint and (checkpoint.metadata.parent or checkpoint.metadata.short_length):
        _keep_stored(text, checkpoint.path, keeps_rope=not (checkpoint.is_parent and sets_rope))
    is_new = checkpoint.is_parent if checkpoint else args.model_name_or_path and args.trains
    if not is_new or not (rope := rope_parameters(text)) or "max_length" not in given:
        return 0  # `check_model` refuses rows that are longer than a table of learned positions.
    positions = text.max_position_embeddings
    length = min(positions, _own_length(args, checkpoint) or positions)
    text.max_position_embeddings = max(positions, wanted, args.max_length)
    if args.max_length <= length:
        return 0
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


def _own_length(args: RecipeArguments, checkpoint: Checkpoint | None) -> int:
    """Of a model that we trained from nothing, the tokenizer has the rows' length. Its config may allow more."""
    if checkpoint:
        return 0 if args.model_name_or_path else stored_length(checkpoint.path)
    folder = Path(str(args.model_name_or_path))
    settings = read_settings(folder / SETTINGS) or read_settings(folder.parent / SETTINGS)
    return stored_length(folder) if "max_length" in settings and not settings.get("model_name_or_path") else 0


def _keep_stored(config: PreTrainedConfig, checkpoint: Path, keeps_rope: bool) -> None:
    stored = read_json(checkpoint / "config.json")
    names = ["max_position_embeddings", *["rope_parameters"] * keeps_rope]
    config.update({name: value for name, value in stored.get("text_config", stored).items() if name in names})
