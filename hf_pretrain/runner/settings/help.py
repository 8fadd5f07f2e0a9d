"""A recipe's flags in groups, and the text of `--help` and `--help-all`."""

import dataclasses
import enum
import inspect
import textwrap
import typing
from typing import Literal, NamedTuple

from transformers import TrainingArguments

from .arguments import RecipeArguments
from .rules import Scale, rule_values

RECIPE_GROUP = "This recipe"
OTHER_GROUP = "Other"  # For a flag of ours that `_GROUPS` does not name.

# For each group: the flags that --help describes, and those that it only names.
_GROUPS = {
    "Run": (
        "output_dir config dry_run resume_from_checkpoint branch_from max_runtime",
        "seed plan_gpus plan_tokens skip_samples accept_data_change",
    ),
    "Data": (
        "train_file dataset_name streaming text_column train_weights validation_file max_length",
        "dataset_config dataset_split dataset_revision cache_limit max_documents temperature encoding document_unit "
        "delimiter quoting skip_broken document_separator file_format deduplicate dtype stages remove_unused_columns",
    ),
    "Model and tokenizer": (
        "model_size model_name_or_path config_name tokenizer_name vocab_size",
        "init dropout tokenizer_kind add_unknown_characters attn_implementation config_overrides trust_remote_code",
    ),
    "Continued pre-training": (
        "use_peft extend_vocab",
        "load_in_4bit lora_r lora_alpha lora_dropout lora_target_modules",
    ),
    "Length and batch": (
        "max_steps max_tokens num_train_epochs global_batch_size per_device_train_batch_size",
        "gradient_accumulation_steps",
    ),
    "Optimizer and schedule": (
        "learning_rate optimizer lr_scheduler_type warmup_steps",
        "embedding_lr_ratio head_lr_ratio position_lr_ratio "
        "weight_decay adam_beta2 muon_momentum warmup_start_factor min_lr_ratio decay_steps decay_end_step "
        "skip_spikes",
    ),
    "Evaluation and logging": (
        "eval_steps eval_tasks logging_steps report_to",
        "do_train eval_strategy validation_share max_eval_samples num_previews metrics peak_tflops disable_tqdm "
        "logging_nan_inf_filter",
    ),
    "Checkpoints and the Hub": (
        "save_steps save_total_limit remote_dir push_to_hub hub_model_id",
        "save_minutes keep_every background_save save_plateau_end hub_private_repo hub_timeout stop_timeout",
    ),
    "Speed and memory": ("bf16 torch_compile", "num_threads pad_to_multiple_of regroup_by_length chunked_loss"),
}

# The flags of `TrainingArguments` that everyone needs, described as a recipe uses them.
_STOCK_HELP = {
    "resume_from_checkpoint": "A checkpoint's folder or URL. By default the newest.",
    "seed": "The seed of the weights, the data order and the noise.",
    "max_steps": "The run's length in optimizer steps. 0 only evaluates.",
    "num_train_epochs": "The run's length in passes over the data, if no other is given.",
    "per_device_train_batch_size": "Rows in a micro-batch, on each device. On a GPU, chosen by its memory.",
    "gradient_accumulation_steps": "Micro-batches in an optimizer step.",
    "report_to": "A tracker to log to, such as wandb or mlflow.",
    "save_steps": "Steps between checkpoints. Below 1, a fraction of the run.",
    "push_to_hub": "Upload checkpoints and the final model to the Hub.",
    "hub_model_id": "The repo to upload to, such as me/my-model.",
    "bf16": "Train in bf16: the default on Ampere or newer. false gives fp32.",
}
_NAME_WIDTH = 33


class Flag(NamedTuple):
    """One flag, as the help shows it."""

    name: str
    help: str
    choices: tuple[str, ...]
    default: str  # Empty if there is none to show.
    default_varies: bool  # Whether the model size, or starting from weights, changes the default.
    stock: bool  # Whether only `transformers` declares it.
    common: bool  # Whether `--help` describes it. Otherwise it only names it.


def grouped_flags(kind: type[RecipeArguments]) -> dict[str, list[Flag]]:
    """The flags that `kind` declares or a group names, by group. The other stock flags are left out."""
    flags = _flags_of(kind)
    groups: dict[str, list[Flag]] = {}
    for title, (common, rare) in _GROUPS.items():
        names = [name for name in f"{common} {rare}".split() if name in flags]
        groups[title] = [flags.pop(name)._replace(common=name in common.split()) for name in names]
    shared = _declared_names(RecipeArguments)
    ungrouped = [flags[name] for name in _declared_names(kind) if name in flags]
    groups[RECIPE_GROUP] = [flag for flag in ungrouped if flag.name not in shared]
    groups[OTHER_GROUP] = [flag for flag in ungrouped if flag.name in shared]
    return {title: members for title, members in groups.items() if members}


def help_text(kind: type[RecipeArguments], program: str, width: int, everything: bool = False) -> str:
    """What `--help` prints in a terminal of `width` columns, or with `everything` what `--help-all` prints."""
    groups, width = grouped_flags(kind), min(max(width, 60), 120)
    if everything:
        shown = {flag.name for flags in groups.values() for flag in flags}
        groups["The other flags of transformers"] = [
            flag for flag in _flags_of(kind).values() if flag.name not in shown
        ]
    lines = [f"usage: {program} --train_file FILE [FILE ...] --output_dir FOLDER [flags]"]
    for title, flags in groups.items():
        lines += ["", f"{title}:"]
        lines += [line for flag in flags if flag.common or everything for line in _describe(flag, width)]
        if not everything and (names := [f"--{flag.name}" for flag in flags if not flag.common]):
            lines += textwrap.wrap(" ".join(names), width, initial_indent="  Also: ", subsequent_indent=" " * 8)
    footer = "Defaults are in brackets. Those with * change with --model_size and --model_name_or_path. "
    footer += "--dry_run shows those that go by rule. "
    footer += "Give a switch the value false to turn it off."
    if not everything:
        footer += " --help-all describes every flag, including all those of transformers' TrainingArguments."
    return "\n".join([*lines, "", *textwrap.wrap(footer, width, break_on_hyphens=False)]) + "\n"


def _describe(flag: Flag, width: int) -> list[str]:
    choices = f"One of: {', '.join(flag.choices)}." if flag.choices else ""
    default = f"[{flag.default}{'*' * flag.default_varies}]" if flag.default else ""
    text = " ".join(filter(None, [flag.help, choices, default]))
    name, indent = f"  --{flag.name}", " " * _NAME_WIDTH
    lines = textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    if not lines or len(name) + 2 > _NAME_WIDTH:
        return [name, *lines]
    return [name + lines[0][len(name) :], *lines[1:]]


def _flags_of(kind: type[RecipeArguments]) -> dict[str, Flag]:
    """The defaults are those of a run on the user's own text, from scratch."""
    data = {"train_file": ["corpus.jsonl"]}
    usual = kind.defaults(dict(data))
    ruled = rule_values(Scale(256, 32, 1000, 1, unit_embedding=False), {}) if kind.follows_rules else {}
    others = [kind.defaults(data | {name: "model"}) for name in ("config_name", "model_name_or_path")]
    types, declared = typing.get_type_hints(kind), _declared_names(kind)
    flags = {}
    for field in dataclasses.fields(kind):
        if not field.init:
            continue
        name, stock = field.name, field.name not in declared
        own_default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = usual.get(name, own_default)
        text = field.metadata.get("help", "").replace("%%", "%")  # Texts written for argparse double it.
        flags[name] = Flag(
            name=name,
            help=_STOCK_HELP.get(name, text) if stock or not text else text,
            choices=_choices(types[name]) or tuple(map(str, field.metadata.get("choices", ()))),
            default="by rule" if name in ruled else "" if name == "max_steps" and default == -1 else _as_typed(default),
            default_varies=name not in ("model_size", *ruled)
            and any(other.get(name, own_default) != default for other in others),
            stock=stock,
            common=True,
        )
    return flags


def _declared_names(kind: type[RecipeArguments]) -> list[str]:
    """The names that `kind` and its bases declare, apart from transformers' classes."""
    bases = (base for base in reversed(kind.__mro__) if base not in TrainingArguments.__mro__)
    return list(dict.fromkeys(name for base in bases for name in inspect.get_annotations(base)))


def _choices(annotation: object) -> tuple[str, ...]:
    if typing.get_origin(annotation) is Literal:
        return tuple(map(str, typing.get_args(annotation)))
    if isinstance(annotation, enum.EnumType):
        return tuple(str(member.value) for member in typing.cast(type[enum.Enum], annotation))
    return tuple(choice for part in typing.get_args(annotation) for choice in _choices(part))


def _as_typed(value: object) -> str:
    """A default as a user would type it. Empty for one that means "not set" or "off"."""
    if value is None or value is False or value is dataclasses.MISSING:
        return ""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "true" if value is True else str(value.value if isinstance(value, enum.Enum) else value)
