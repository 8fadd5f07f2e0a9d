"""Which checkpoint a recipe's command means."""

from pathlib import Path

from ..checkpointing.manifest import latest_checkpoint
from ..distributed.collectives import on_main
from ..errors import InputError
from ..interfaces import Json
from ..training.run import TrainingRun
from .settings.arguments import RecipeArguments
from .settings.stored import was_saved_by


def find_checkpoint(run: TrainingRun, args: RecipeArguments, given: Json) -> Path | None:
    """The one to resume or to evaluate. `given` are the flags of the command."""
    folder, named = run.folder.path, args.resume_from_checkpoint
    named = None if named is None or named.lower() in ("true", "auto") else named
    if not args.trains:  # A model that is named is the one to evaluate, whatever output_dir holds.
        checkpoint = run.find_checkpoint(named or not args.model_name_or_path)
        if checkpoint is None and not (args.model_name_or_path or args.config_name):
            raise InputError(f"{folder} has no checkpoint to evaluate. Name a model with --model_name_or_path.")
        return checkpoint
    checkpoint = run.find_checkpoint(named or True)
    if named and not named.startswith("hf://"):
        # A restart of this very command must not go back to the named checkpoint once more.
        newest = on_main(lambda: latest_checkpoint(folder))
        if newest and was_saved_by(Path(newest), given):
            return Path(newest)
    if checkpoint is None and any(folder.glob("*model*.safetensors")):
        raise InputError(f"{folder} holds a model, and no checkpoint to resume. Choose another --output_dir.")
    return checkpoint
