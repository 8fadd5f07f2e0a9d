"""Change a model's config: its dropout, the user's overrides, and what fresh weights take from the tokenizer."""

import json
import re

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import InputError
from ..interfaces import Json
from ..text.tokenization.vocabulary import first_id
from .init import init_std
from .rope import rope_parameters
from .token_ids import sub_configs

_DROPOUTS = (
    "dropout dropout_rate attention_dropout activation_dropout hidden_dropout hidden_dropout_prob "
    "attention_probs_dropout_prob attn_pdrop embd_pdrop resid_pdrop embedding_dropout mlp_dropout"
)
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor", "mrope")  # These do not depend on the kind of scaling.


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    for part in (config, *sub_configs(config)):
        part.update({field: rate for field in _DROPOUTS.split() if hasattr(part, field)})


def apply_overrides(config: PreTrainedConfig, overrides: str | None) -> None:
    """`a=1,b.c=false`, as in transformers' examples. Their parser cannot set a field that is None, a list or nested."""
    for entry in override_entries(overrides):
        path, equals, word = (part.strip() for part in entry.partition("="))
        *parents, name = path.split(".")
        target: object = config
        for parent in parents:
            target = target.get(parent) if isinstance(target, dict) else getattr(target, parent, None)
        rope = rope_parameters(target) if name in ("rope_scaling", "rope_theta", "rope_parameters") else None
        if not equals or not (isinstance(target, dict) or hasattr(target, name) or rope):
            raise InputError(f"--config_overrides has {entry!r}, and the config has no such field. Give name=value,...")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
        except ValueError:
            value = word
        if rope and not (isinstance(value, dict) and "full_attention" in value):
            _change_rope(rope, name, value)
            continue
        if isinstance(target, dict):
            target[name] = value
            continue
        current = getattr(target, name)
        if isinstance(current, int | float) and isinstance(value, str):
            raise InputError(f"--config_overrides sets {path} to {word!r}. Give a value of the same kind as {current}.")
        if name == "num_hidden_layers" and isinstance(value, int):
            _resize_layer_lists(target, current, value)
        setattr(target, name, float(value) if isinstance(current, float) and value is not None else value)
    try:
        for part in (config, *sub_configs(config)) if overrides else ():
            if "rope" in str(overrides) and rope_parameters(part) and hasattr(part, "rope_parameters"):
                part.standardize_rope_params()
            part.validate()
    except (KeyError, TypeError) as error:
        raise InputError(f"--config_overrides gives a config that is not valid: {error}") from error


def override_entries(overrides: str | None) -> list[str]:
    return re.split(r",\s*(?=[\w.]+=)", overrides) if overrides else []


def is_about_rope(entry: str) -> bool:
    return "rope" in entry.partition("=")[0]


def _change_rope(rope: Json, name: str, value: object) -> None:
    """Model cards give `rope_scaling` and `rope_theta` apart. transformers keeps both in `rope_parameters`."""
    changes = {name: value} if name == "rope_theta" else {"rope_type": "default"} if value is None else value
    if not isinstance(changes, dict) or not isinstance(changes.get("rope_theta", 0), int | float):
        example = 'rope_theta=500000, or rope_scaling={"rope_type":"yarn","factor":4.0}'
        raise InputError(f"--config_overrides sets {name} to {value!r}. Write it like {example}.")
    kind = changes.get("rope_type", changes.get("type", rope["rope_type"]))
    if kind not in ("default", rope["rope_type"], *ROPE_INIT_FUNCTIONS):
        raise InputError(
            f"--config_overrides has the rope type {kind!r}. Choose from {', '.join(ROPE_INIT_FUNCTIONS)}."
        )
    for old in [key for key in rope if kind != rope["rope_type"] and not key.startswith(_ROPE_BASICS)]:
        del rope[old]
    rope |= {key: one for key, one in changes.items() if key != "type"} | {"rope_type": kind}


def _resize_layer_lists(config: object, old: int, new: int) -> None:
    """Fields such as `layer_types` have one entry for each layer. More layers repeat their pattern."""
    for name, values in vars(config).items():
        if "layer" in name and isinstance(values, list) and len(values) == old > 0:
            period = next(size for size in range(1, old + 1) if values[size:] == values[: old - size])
            setattr(config, name, [values[layer % period] for layer in range(new)])


def fit_to_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    """For fresh weights: set the tokenizer's ids, and an init scale that suits the width. T5 scales its own.

    A config needs valid ids to build a model. `token_ids.py` sets the final ones, once there is a collator.
    """
    start = first_id(tokenizer.bos_token_id, tokenizer.cls_token_id)
    end = first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
    pad = first_id(tokenizer.pad_token_id, end) if config.is_encoder_decoder else tokenizer.pad_token_id
    parts = [config, *sub_configs(config)]
    width = next(part.hidden_size for part in parts if hasattr(part, "hidden_size"))
    optional = {"cls_token_id": start, "sep_token_id": end, "forced_eos_token_id": end, "forced_bos_token_id": None}
    for part in parts:
        part.update({"vocab_size": rows, "pad_token_id": pad, "bos_token_id": start, "eos_token_id": end})
        values = optional | dict.fromkeys(["init_std", "initializer_range"], init_std(width))
        part.update({field: value for field, value in values.items() if hasattr(part, field)})
    if config.is_encoder_decoder:
        config.decoder_start_token_id = pad if "t5" in config.model_type else end
