"""The settings that a checkpoint records, and how a resume takes them up again."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

from transformers import TrainingArguments

from ...checkpointing.manifest import read_manifest
from ...errors import InputError
from ...interfaces import Json
from ...storage import digest, read_json, write_json
from .arguments import RecipeArguments

SETTINGS = "settings.json"
_FORMAT_1_SETTINGS = ".settings-of-format-1.json"

# A run is defined by our own flags and by these of transformers. The rest describe one launch: devices,
# trackers and the Hub.
_STOCK_FLAGS = """
    activation_checkpointing bf16 fp16 gradient_checkpointing
    adam_beta1 adam_beta2 adam_epsilon data_seed eval_steps eval_strategy full_determinism gradient_accumulation_steps
    greater_is_better label_smoothing_factor learning_rate load_best_model_at_end logging_steps logging_strategy
    lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps metric_for_best_model num_train_epochs optim
    optim_args per_device_eval_batch_size per_device_train_batch_size save_steps save_strategy save_total_limit seed
    torch_compile warmup_steps weight_decay
""".split()
_LAUNCH_FLAGS = (
    "accept_data_change attn_implementation config hub_timeout max_runtime num_threads pad_to_multiple_of peak_tflops "
    "dry_run plan_gpus do_train stop_timeout trust_remote_code"
).split()
_PATH_FLAGS = ("train_file", "validation_file")
_NAME_OR_PATH_FLAGS = ("model_name_or_path", "config_name", "tokenizer_name", "dataset_name", "metrics")
# Giving one of a group replaces all that the checkpoint has of it.
_ALTERNATIVES = [
    {"max_steps", "max_tokens", "num_train_epochs"},
    {"train_file", "dataset_name"},
    {"model_name_or_path", "config_name"},
    {"bf16", "fp16"},
    {"torch_compile", "torch_compile_backend", "torch_compile_mode"},
    {"activation_checkpointing", "gradient_checkpointing"},
]


def record_settings(kind: type[RecipeArguments], settings: Json, given: Json) -> Json:
    """Entries for a checkpoint's manifest. It may be uploaded, so of a local path it gets only the last part."""
    defining = _as_json({name: settings[name] for name in _defining_flags(kind) if name in settings})
    local = {name: _base_names(value) for name, value in defining.items() if _is_local(name, value)}
    shared = {name: value for name, value in defining.items() if name not in local}
    return {"settings": shared, "local_settings": local, "command": _command_digest(given)}


def stored_settings(kind: type[RecipeArguments], checkpoint: Path) -> Json:
    """Local paths, and all the settings of a checkpoint in format 1, come from the `settings.json` beside it."""
    manifest, beside = read_manifest(checkpoint), _read_settings(checkpoint.parent / SETTINGS)
    stored = beside
    if "settings" in manifest:
        local = manifest["local_settings"]
        stored = manifest["settings"] | {k: beside[k] for k in local if _base_names(beside.get(k)) == local[k]}
    stored = {"torch_compile": False} | stored  # A run that does not record it began before it was the default.
    return {name: stored[name] for name in _defining_flags(kind) if name in stored}


def resume_defaults(kind: type[RecipeArguments], checkpoint: Path, given: Json) -> Json:
    """The stored settings that `given` leaves in force. Refuses a change that could not take effect."""
    stored, local = stored_settings(kind, checkpoint), read_manifest(checkpoint).get("local_settings", {})
    replaced = set(given).union(*(group for group in _ALTERNATIVES if group & given.keys()))
    if stored.get("dataset_name") and (stored.get("train_file") or "train_file" in local):  # It has used both.
        replaced -= {"train_file", "dataset_name"} - given.keys()
    if "gradient_accumulation_steps" in given:  # The batch is now set by hand.
        replaced.add("global_batch_size")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":  # The launcher has named a precision.
        replaced |= {"bf16", "fp16"}
    if unknown := sorted(local.keys() - stored.keys() - replaced):
        raise InputError(
            f"{checkpoint} was trained with --{unknown[0]} {local[unknown[0]]}, and does not record its full path. "
            f"Give --{unknown[0]} again."
        )
    fixed = ["add_unknown_characters", "extend_vocab", "use_peft", "lora_r", "lora_alpha", "lora_target_modules"]
    if not (stored.get("model_name_or_path") or stored.get("config_name")):
        fixed += ["model_size"] if stored.get("tokenizer_name") else ["model_size", "vocab_size"]
    for name in fixed:
        if name in given and stored.get(name, given[name]) != given[name]:
            raise InputError(
                f"{checkpoint} was made with --{name} {stored[name]}, which cannot become {given[name]} during a run. "
                "Leave the flag out, or start a new run in another --output_dir."
            )
    if len(given.get("train_file") or []) not in (0, len(stored.get("train_file") or local.get("train_file") or [])):
        replaced |= {"train_weights", "languages", "stages"}  # They have one entry for each file.
    return {name: value for name, value in stored.items() if name not in replaced}


def was_saved_by(checkpoint: Path, given: Json) -> bool:
    """Whether the command that gave these flags saved `checkpoint`."""
    manifest = read_manifest(checkpoint)
    if "settings" in manifest:
        return manifest["command"] == _command_digest(given)
    # Format 1 has a digest of its settings.json.
    candidates = (_read_settings(checkpoint.parent / name) for name in (SETTINGS, _FORMAT_1_SETTINGS))
    used = next((settings for settings in candidates if digest(settings) == manifest.get("command")), {})
    return bool(used) and all(used.get(name) == value for name, value in _as_json(given).items() if name != "hub_token")


def write_settings(folder: Path, settings: Json, checkpoint: Path | None) -> None:
    """While the newest checkpoint has format 1, the settings that it was saved with are needed too."""
    if checkpoint and read_manifest(checkpoint).get("command") == digest(_read_settings(folder / SETTINGS)):
        shutil.copy(folder / SETTINGS, folder / _FORMAT_1_SETTINGS)
    write_json(folder / SETTINGS, settings)


def _defining_flags(kind: type[RecipeArguments]) -> list[str]:
    stock = {field.name for field in dataclasses.fields(TrainingArguments)}
    names = (field.name for field in dataclasses.fields(kind) if field.init and field.name not in _LAUNCH_FLAGS)
    return [name for name in names if name not in stock or name in _STOCK_FLAGS]


def _read_settings(path: Path) -> Json:
    try:
        return read_json(path) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and give the data's flags again.") from error


def _command_digest(given: Json) -> str:
    return digest({name: value for name, value in given.items() if name != "hub_token"})


def _as_json(values: Json) -> Json:
    return json.loads(json.dumps(values, default=str))


def _is_local(name: str, value: object) -> bool:
    words = [word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str)]
    return any(
        name in _PATH_FLAGS or os.path.isabs(word) or (name in _NAME_OR_PATH_FLAGS and os.path.exists(word))
        for word in words
    )


def _base_names(value: object) -> object:
    if isinstance(value, list):
        return [_base_names(item) for item in value]
    return Path(value).name if isinstance(value, str) else value
