"""How far a model's positions reach, and how its RoPE changes for a longer context."""

import math

from transformers import PreTrainedConfig

from ..errors import InputError
from ..interfaces import Json

ORIGINAL_LENGTH = "original_max_position_embeddings"
_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_WINDOW_FIELDS = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}
_WITH_FACTOR = ("linear", "yarn", "llama3", "proportional")
_NO_ROPE_IN_FULL_LAYERS = ("afmoe", "cohere2", "exaone4", "exaone_moe", "llama4")  # How a `model_type` starts.


def rope_parameters(config: object) -> Json | None:
    """Where layers differ, as in Gemma 3, those of the layers that see furthest."""
    ropes = _ropes(config.get_text_config()) if isinstance(config, PreTrainedConfig) else {}
    return ropes.get(_FULL) or next(iter(ropes.values()), None)


def covered_length(config: PreTrainedConfig) -> int:
    """The longest row that the model knows, or 0 if its config does not say.

    A config may allow more positions than its model has seen, so ours also have `trained_length`. One with YaRN may
    state fewer: Qwen's cards add the factor and leave `max_position_embeddings`.
    """
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    positions = max(positions, yarn_length(rope_parameters(config) or {}))
    return min(positions, getattr(config, "trained_length", positions))


def unscaled_length(config: PreTrainedConfig) -> int:
    """What the model covers without its RoPE's scaling. A new kind of scaling starts from there."""
    rope, covered = rope_parameters(config) or {}, covered_length(config)
    if rope.get("rope_type") == "linear":
        return round(covered / rope["factor"])
    return min(rope.get(ORIGINAL_LENGTH, covered), covered)


def has_wider_window(config: PreTrainedConfig, before: PreTrainedConfig) -> bool:
    return any(_window(config, kind) > _window(before, kind) for kind in _ropes(config))


def stretch_rope(config: PreTrainedConfig, before: PreTrainedConfig, length: int) -> None:
    """For rows of `length`: each RoPE's slowest rotation turns as far between any two tokens as it did `before`.

    Layers with a window see no further than that, so their RoPE stays unless the window has grown.
    """
    for kind, rope in _ropes(config).items():
        known = min(covered_length(before), _window(before, kind))
        wanted = min(length, _window(config, kind))
        if wanted > known:
            _stretch(rope, before, known, wanted)


def _stretch(rope: Json, before: PreTrainedConfig, known: float, wanted: float) -> None:
    """A RoPE that is scaled already gets a larger factor. Any other gets a larger base ("NTK-aware" scaling)."""
    kind, positions = rope["rope_type"], before.max_position_embeddings
    if kind == "longrope":
        raise InputError(
            f"--max_length {wanted} is beyond the model's {known} positions, and LongRoPE has no rule for that. "
            "Lower it, or give the new RoPE settings with --config_overrides."
        )
    if kind == "yarn":
        rope["factor"] = rope.get("factor") or positions / rope[ORIGINAL_LENGTH]
        if rope[ORIGINAL_LENGTH] <= known:  # Its factor may reach further than the model has trained.
            known = min(max(known, yarn_length(rope)), wanted)
    ratio = wanted / known
    if kind in _WITH_FACTOR:
        rope["factor"] = rope.get("factor", 1.0) * ratio
        return
    if kind == "dynamic":  # The base that it gave such a row itself, which it stops doing once its positions cover it.
        ratio = max(ratio, rope["factor"] * (wanted / positions - 1) + 1)
    head = getattr(before, "head_dim", None) or before.hidden_size // before.num_attention_heads
    channels = int(head * rope.get("partial_rotary_factor", 1))
    rope["rope_theta"] = float(round(rope["rope_theta"] * ratio ** (channels / max(channels - 2, 1))))


def yarn_length(rope: Json) -> int:
    """How far its factor reaches. 0 for any other kind."""
    return round(rope[ORIGINAL_LENGTH] * (rope.get("factor") or 1)) if rope.get("rope_type") == "yarn" else 0


def _ropes(config: PreTrainedConfig) -> dict[str, Json]:
    """By the kind of layer. A RoPE that all layers share goes by the kind that sees furthest."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" not in parameters:
        return {kind: rope for kind, rope in parameters.items() if isinstance(rope, dict)}
    kinds = set(getattr(config, "layer_types", None) or [_SLIDING])  # Without that list, a window is every layer's.
    if config.model_type.startswith(_NO_ROPE_IN_FULL_LAYERS):
        kinds.discard(_FULL)
    return {next((kind for kind in (_FULL, _SLIDING, _CHUNKED) if kind in kinds), _FULL): parameters}


def _window(config: PreTrainedConfig, kind: str) -> float:
    return getattr(config, _WINDOW_FIELDS.get(kind, ""), None) or math.inf
