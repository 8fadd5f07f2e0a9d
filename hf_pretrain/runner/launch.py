"""What a recipe does before its settings are resolved: join the other ranks, and find the checkpoint."""

import os
from pathlib import Path
from typing import NamedTuple, Self

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.resume import choose_checkpoint, newest_checkpoint
from ..distributed.collectives import check_one_job, launched_size
from ..errors import InputError
from ..interfaces import Json
from ..training.arguments import PretrainArguments
from .settings.arguments import RecipeArguments
from .settings.resolve import field_defaults, given_in, make_arguments
from .settings.stored import command_of

_PROCESS_FLAGS = ("use_cpu", "ddp_backend", "ddp_timeout", "deepspeed", "accelerator_config")


class Launch(NamedTuple):
    """The few flags that say where the run is. The checkpoint is needed to resolve the others."""

    output_dir: str
    dry_run: bool
    trains: bool
    saves: bool
    resume_from: str | None
    model_name_or_path: str | None
    config_name: str | None
    hub_token: str | None
    process_flags: Json

    @classmethod
    def of(cls, kind: type[RecipeArguments], flags: Json) -> Self:
        values = field_defaults(kind) | kind.defaults(given_in(flags)) | given_in(flags)
        if kind.__post_init__ is not RecipeArguments.__post_init__:  # The script's class may work out its output_dir.
            values |= vars(make_arguments(kind, values))
        named, trains = values["resume_from_checkpoint"], values["do_train"] and values["max_steps"] != 0
        return cls(
            output_dir=os.path.expanduser(values["output_dir"]),
            dry_run=values["dry_run"],
            trains=trains,
            saves=trains and values["save_strategy"] != "no",
            resume_from=None if named and named.lower() in ("true", "auto") else named,
            model_name_or_path=values["model_name_or_path"],
            config_name=values["config_name"],
            hub_token=values["hub_token"],
            process_flags={name: values[name] for name in _PROCESS_FLAGS},
        )

    def join_ranks(self) -> None:
        if launched_size() > 1:
            PretrainArguments(**self.process_flags)  # This is where transformers starts the process group.
        check_one_job()

    def find_checkpoint(self, flags: Json) -> Checkpoint | None:
        """The one to resume or to evaluate. Call this on one rank."""
        folder, named = Path(self.output_dir), self.resume_from
        if not self.trains:  # A model that is named is the one to evaluate, whatever output_dir holds.
            checkpoint = choose_checkpoint(folder, named or not self.model_name_or_path, self.hub_token)
            if checkpoint is None and not (self.model_name_or_path or self.config_name):
                raise InputError(f"{folder} has no checkpoint to evaluate. Name a model with --model_name_or_path.")
            return checkpoint
        # A restart of this very command must not go back to the named checkpoint once more.
        newest = newest_checkpoint(folder) if named and not named.startswith("hf://") else None
        if newest and (newest.path == Path(str(named)) or newest.was_saved_by(command_of(flags))):
            return newest
        checkpoint = choose_checkpoint(folder, named or True, self.hub_token)
        if checkpoint is None and any(folder.glob("*model*.safetensors")):
            raise InputError(f"{folder} holds a model, and no checkpoint to resume. Choose another --output_dir.")
        return checkpoint
