"""The three starts of a model: from nothing, from an architecture, from weights."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..arithmetic import ceil_div
from ..checkpointing.pretrained import load_config, load_pretrained
from ..compat.deepspeed import without_zero3_init
from ..errors import InputError, first_line
from ..interfaces import Json, ModelLoader
from ..modeling.init import initialize
from ..modeling.token_ids import sub_configs
from ..storage import read_json
from ..text.tokenization.vocabulary import first_id
from .origin import weights_digest
from .settings.arguments import RecipeArguments, init_std

_DROPOUTS = (
    "dropout dropout_rate attention_dropout activation_dropout hidden_dropout hidden_dropout_prob "
    "attention_probs_dropout_prob attn_pdrop embd_pdrop resid_pdrop embedding_dropout mlp_dropout"
)


def load_model(
    args: RecipeArguments,
    auto_class: ModelLoader,
    tokenizer: PreTrainedTokenizerBase,
    own_config: Callable[[], PreTrainedConfig],
    checkpoint: Path | None,
    empty: bool = False,
) -> tuple[PreTrainedModel, str | None]:
    """The model, and a digest of its weights if they were loaded. An `empty` one has only shapes."""
    name = args.model_name_or_path or args.config_name
    options: Json = {"attn_implementation": args.attn_implementation} if args.attn_implementation else {}
    if empty and args.plan_gpus:  # Its kernels need not be installed here.
        options.clear()
    if auto_class.__name__.startswith("Auto"):  # False, and not None, which would ask at the terminal.
        options["trust_remote_code"] = args.trust_remote_code
    try:
        config = load_config(name, args.trust_remote_code) if name else own_config()
        for part in (config, *sub_configs(config)):
            for field in _DROPOUTS.split():
                if args.dropout is not None and hasattr(part, field):
                    setattr(part, field, args.dropout)
        _override(config, args.config_overrides)
        if args.model_name_or_path and not empty:
            model, missing = load_pretrained(auto_class, args.model_name_or_path, config, options)
            return model, weights_digest(model, skipped=missing)
        if not args.model_name_or_path:
            _fit_to_tokenizer(config, tokenizer, _vocabulary_rows(args, tokenizer, checkpoint))
            _override(config, args.config_overrides)  # The init follows an overridden width, and can be overridden too.
        if empty:
            for part in (config, *sub_configs(config)) if args.model_name_or_path else ():
                part.vocab_size = max(getattr(part, "vocab_size", 0), len(tokenizer))
            with without_zero3_init(), torch.device("meta"), torch.random.fork_rng([]):
                return auto_class.from_config(config, dtype=torch.float32, **options), None
        model = auto_class.from_config(config, dtype=torch.float32, **options)
        if args.init == "shaped" and checkpoint is None:
            initialize(model)
        return model, None
    except InputError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, StrictDataclassError) as error:
        given = [f"--{flag}" for flag in ("attn_implementation", "config_overrides") if getattr(args, flag)]
        advice = (
            f"Check {' and '.join(given)}." if given else "Give a Hub id or a folder of a model that suits this recipe."
        )
        reason = first_line(error.__cause__ or error if isinstance(error, StrictDataclassError) else error)
        raise InputError(
            f"Cannot load {name or 'the model'!r} with {auto_class.__name__}: {reason} {advice}"
        ) from error


def _override(config: PreTrainedConfig, overrides: str | None) -> None:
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


def _vocabulary_rows(args: RecipeArguments, tokenizer: PreTrainedTokenizerBase, checkpoint: Path | None) -> int:
    """Tensor cores want a multiple of 64. A checkpoint keeps its size on any device."""
    rounded = ceil_div(len(tokenizer), 64) * 64
    if checkpoint is not None and (checkpoint / "config.json").exists():
        return rounded if read_json(checkpoint / "config.json").get("vocab_size") == rounded else len(tokenizer)
    return rounded if args.device.type == "cuda" or args.plan_gpus else len(tokenizer)


def _fit_to_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    """Fresh weights: the tokenizer's ids, and an init that suits the width. T5 scales its own.

    A config needs valid ids to build a model. `token_ids.py` has the last word on them, once there is a collator.
    """
    start, end = (
        first_id(tokenizer.bos_token_id, tokenizer.cls_token_id),
        first_id(tokenizer.eos_token_id, tokenizer.sep_token_id),
    )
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
