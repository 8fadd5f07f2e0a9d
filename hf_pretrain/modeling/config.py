"""Change a model's config: its dropout, the user's overrides, and what fresh weights take from the tokenizer."""

import json
import re

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..errors import InputError
from ..text.tokenization.vocabulary import first_id
from .init import init_std
from .token_ids import sub_configs

_DROPOUTS = (
    "dropout dropout_rate attention_dropout activation_dropout hidden_dropout hidden_dropout_prob "
    "attention_probs_dropout_prob attn_pdrop embd_pdrop resid_pdrop embedding_dropout mlp_dropout"
)


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    for part in (config, *sub_configs(config)):
        part.update({field: rate for field in _DROPOUTS.split() if hasattr(part, field)})


def apply_overrides(config: PreTrainedConfig, overrides: str | None) -> None:
    """`a=1,b.c=false`, as in transformers' examples. Their parser cannot set a field that is None, a list or nested."""
    for entry in re.split(r",\s*(?=[\w.]+=)", overrides) if overrides else []:
        path, equals, word = (part.strip() for part in entry.partition("="))
        *parents, name = path.split(".")
        target: object = config
        for parent in parents:
            target = target.get(parent) if isinstance(target, dict) else getattr(target, parent, None)
        if not equals or not (isinstance(target, dict) or hasattr(target, name)):
            raise InputError(f"--config_overrides has {entry!r}, and the config has no such field. Give name=value,...")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(word, word))
        except ValueError:
            value = word
        if isinstance(target, dict):
            target[name] = value
            continue
        current = getattr(target, name)
        if isinstance(current, int | float) and isinstance(value, str):
            raise InputError(f"--config_overrides sets {path} to {word!r}. Give a value of the same kind as {current}.")
        if name == "num_hidden_layers" and isinstance(value, int):
            _resize_layer_lists(target, current, value)
        setattr(target, name, float(value) if isinstance(current, float) and value is not None else value)
    if overrides:
        config.validate()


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
