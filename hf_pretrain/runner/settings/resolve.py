"""The one place that writes `Recipe.args`. `RunPlan` later turns its epochs, tokens and fractions into steps."""

import dataclasses
import os
from typing import Generic, TypeVar

from transformers import SchedulerType

from ...checkpointing.checkpoint import Checkpoint
from ...compat.deepspeed import refill_config
from ...distributed.collectives import launched_size, on_main
from ...distributed.topology import context_size_of
from ...errors import InputError
from ...interfaces import Json
from .arguments import RecipeArguments
from .hardware import hardware_defaults, parse_gpus
from .rules import split_batch
from .stored import settings_to_resume
from .trained_length import within_trained_length
from .trust import without_unknown_code

Arguments = TypeVar("Arguments", bound=RecipeArguments)

_MICRO_BATCH, _EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"


class Settings(Generic[Arguments]):
    """The constructor resolves all that is known at the start. `update` adds what depends on the model."""

    def __init__(self, kind: type[Arguments], flags: Json, checkpoint: Checkpoint | None, folder: str) -> None:
        self.given = given_in(flags)  # The flags and the config file. A None in `flags` only removes a stored value.
        self.stored = settings_to_resume(kind, checkpoint, flags) if checkpoint else {}
        if checkpoint and not flags.get("trust_remote_code"):  # The ranks may have different caches.
            self.stored = on_main(lambda: without_unknown_code(self.stored, checkpoint))
        chosen: Json = self.stored | self.given
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" or chosen.get("deepspeed"):
            chosen.setdefault("optimizer", "adamw")  # DeepSpeed cannot run Muon.

        # From weakest to strongest: the field's default, the model size and the recipe, the hardware, `chosen`.
        # For a new run from fresh weights, the rules later replace the first two: see `planning/by_rule.py`.
        declared, by_recipe = field_defaults(kind), kind.defaults(chosen)
        if "max_length" not in chosen and checkpoint is None:
            by_recipe["max_length"] = within_trained_length((declared | by_recipe)["max_length"], chosen)
        by_hardware = hardware_defaults(chosen, (declared | by_recipe | chosen)["max_length"])
        values = by_recipe | by_hardware | chosen
        devices = parse_gpus(values["plan_gpus"])[0] if values.get("plan_gpus") else launched_size()
        self.data_size = devices // context_size_of(devices)
        values |= self._split_batch(values.get("global_batch_size"), (declared | values)[_MICRO_BATCH])
        values.setdefault(_EVAL_BATCH, (declared | values)[_MICRO_BATCH])
        args = self.args = make_arguments(kind, values)  # What the script sees as `recipe.args`.

        values |= {name: args.mixed_precision == name for name in ("bf16", "fp16")}  # The launcher may have chosen.
        self.values = declared | values  # What `settings.json` holds.
        del self.values["hub_token"], self.values["config"]
        args.output_dir = folder  # A script's class may name a new one each time that it is built.
        args.resume_from_checkpoint = str(checkpoint.path) if checkpoint else None
        self._written = {name: getattr(args, name) for name in self.values}

    def update(self, values: Json) -> None:
        """Set what `planning/` has worked out: the rules' values, or a micro-batch that fits the GPU."""
        args = self.args
        values = values | self._split_batch(values.get("global_batch_size"), args.per_device_train_batch_size)
        if _MICRO_BATCH in values and _EVAL_BATCH not in self.pinned and args.eval_batch_size == args.train_batch_size:
            values[_EVAL_BATCH] = values[_MICRO_BATCH]
        self.values |= values
        self._written |= values
        vars(args).update(values)
        args.lr_scheduler_type = SchedulerType(args.lr_scheduler_type)
        refill_config(args)

    def set_size(self, size: str) -> None:
        """Give a new run the defaults of another `model_size`, before anything has been made of them."""
        args, pinned = self.args, self.pinned
        values = type(args).defaults(self.given | {"model_size": size})
        names = ("model_size", "vocab_size", "max_length", _MICRO_BATCH)  # The rules give the others.
        values = {name: values[name] for name in names if name not in pinned}
        length = values.get("max_length", args.max_length)
        if "pad_to_multiple_of" not in pinned:
            values["pad_to_multiple_of"] = hardware_defaults(self.given, length).get("pad_to_multiple_of")
        self.update(values)
        if args.global_batch_size:
            self.update({"global_batch_size": args.global_batch_size})

    @property
    def has_length(self) -> bool:
        """Whether the user or the recipe has said how long the run is."""
        return self.args.max_steps > 0 or bool(self.args.max_tokens) or "num_train_epochs" in self.pinned

    @property
    def overrides(self) -> Json:
        """What the user gave, and what the script has set on `recipe.args` since."""
        current = vars(self.args)
        return self.given | {name: current[name] for name, value in self._written.items() if current[name] != value}

    @property
    def pinned(self) -> Json:
        """The `overrides`, and the defaults that the recipe's own class sets. No rule replaces these."""
        own, usual = type(self.args).defaults(self.given), RecipeArguments.defaults(self.given)
        return {name: value for name, value in own.items() if usual.get(name) != value} | self.overrides

    def _split_batch(self, rows: int | None, largest: int) -> Json:
        """The micro-batch and the accumulation that give a global batch of `rows`."""
        if not rows or min(rows, largest) < 1:
            return {}
        micro_batch, accumulation = split_batch(rows, largest, self.data_size)
        if (given := self.given.get("gradient_accumulation_steps", accumulation)) != accumulation:
            raise InputError(
                f"--global_batch_size {rows} takes {accumulation} accumulation step(s) here, not {given}. Leave one of "
                "the two out."
            )
        return {_MICRO_BATCH: micro_batch, "gradient_accumulation_steps": accumulation}


def make_arguments(kind: type[Arguments], values: Json) -> Arguments:
    try:
        return kind(**values)
    except ValueError as error:
        raise InputError(str(error)) from error


def field_defaults(kind: type[RecipeArguments]) -> Json:
    fields = dataclasses.fields(kind)
    return {field.name: field.default for field in fields if field.init and field.default is not dataclasses.MISSING}


def given_in(flags: Json) -> Json:
    return {name: value for name, value in flags.items() if value is not None}
