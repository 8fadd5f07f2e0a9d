"""A recipe's process: how it joins the other ranks and finds its checkpoint, and the status that it exits with."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.resume import choose_checkpoint, newest_checkpoint
from ..distributed.collectives import (
    announce_failure,
    check_one_job,
    launched_rank,
    launched_size,
    leave_job,
    main_fails_too,
    rank,
)
from ..errors import InputError
from ..interfaces import Json
from ..training.arguments import PretrainArguments
from ..training.stopping import STOP_REQUESTS, STOPPED_EXIT_STATUS, Stopped
from .settings.arguments import RecipeArguments
from .settings.resolve import field_defaults, given_in, make_arguments
from .settings.stored import command_of

_PROCESS_FLAGS = ("use_cpu", "ddp_backend", "ddp_timeout", "deepspeed", "accelerator_config")


class Launch:
    """The few flags that say where the run is. The checkpoint is needed to resolve the others."""

    def __init__(self, kind: type[RecipeArguments], flags: Json) -> None:
        values = field_defaults(kind) | kind.defaults(given_in(flags)) | given_in(flags)
        is_computed = not values.keys() >= {"output_dir", *_PROCESS_FLAGS}  # By a `default_factory`.
        if is_computed or kind.__post_init__ is not RecipeArguments.__post_init__:  # A script's class may set them.
            values |= vars(make_arguments(kind, values))
        self._flags, self._values = flags, values
        self.output_dir, self.dry_run = os.path.expanduser(values["output_dir"]), values["dry_run"]
        self.trains = values["do_train"] and values["max_steps"] != 0
        self.saves = self.trains and values["save_strategy"] != "no"

    def join_ranks(self) -> None:
        if launched_size() > 1:
            PretrainArguments(**{name: self._values[name] for name in _PROCESS_FLAGS})  # Starts the process group.
        check_one_job()

    def find_checkpoint(self) -> Checkpoint | None:
        """The one to resume or to evaluate. Call this on one rank."""
        folder, named, token = Path(self.output_dir), self._values["resume_from_checkpoint"], self._values["hub_token"]
        named = None if named and named.lower() in ("true", "auto") else named
        if self.dry_run and named and named.startswith("hf://"):  # It must not write into the run's folder.
            self._download = tempfile.TemporaryDirectory()
            return newest_checkpoint(folder) or choose_checkpoint(Path(self._download.name), named, token)
        if not self.trains:  # A model that is named is the one to evaluate, whatever output_dir holds.
            checkpoint = choose_checkpoint(folder, named or not self._values["model_name_or_path"], token)
            if checkpoint is None and not (self._values["model_name_or_path"] or self._values["config_name"]):
                raise InputError(f"{folder} has no checkpoint to evaluate. Name a model with --model_name_or_path.")
            return checkpoint
        # A restart of this very command must not go back to the named checkpoint once more.
        newest = newest_checkpoint(folder) if named and not named.startswith("hf://") else None
        if newest and (newest.path == Path(str(named)) or newest.was_saved_by(command_of(self._flags))):
            return newest
        checkpoint = choose_checkpoint(folder, named or True, token)
        if checkpoint is None and any(folder.glob("*model*.safetensors")):
            raise InputError(f"{folder} holds a model, and no checkpoint to resume. Choose another --output_dir.")
        return checkpoint


@contextlib.contextmanager
def as_process() -> Iterator[None]:
    """Exit with status 2 and one line for a mistake, with 75 for a stop request, and with 130 for a second Ctrl-C."""
    with STOP_REQUESTS:
        try:
            STOP_REQUESTS.at_once = True  # Until training begins, the next start loses nothing.
            yield
        except InputError as error:
            _report(str(error))
            _leave_alone()
            raise SystemExit(2) from None
        except SystemExit as error:
            (_leave_alone if error.code else leave_job)()
            raise
        except Stopped:
            _leave_alone()
            raise SystemExit(STOPPED_EXIT_STATUS) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        leave_job()


def _report(message: str) -> None:
    """The first rank of each machine prints an error. The others print only one that rank 0 does not have."""
    if rank() == 0:
        announce_failure(message)
    if int(os.environ.get("LOCAL_RANK", launched_rank())) == 0 or not main_fails_too(message):
        print(f"error: {message}", file=sys.stderr, flush=True)


def _leave_alone() -> None:
    """The other ranks may be going on. Ending an NCCL group would wait for them."""
    if not (dist.is_initialized() and "nccl" in dist.get_backend()):
        leave_job()
