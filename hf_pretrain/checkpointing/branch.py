"""Make another run's checkpoint the start of a branch."""

import dataclasses
import os
from pathlib import Path

from ..errors import InputError
from ..remote.paths import is_url
from ..storage import digest
from .checkpoint import Checkpoint
from .manifest import SETTINGS, DamagedCheckpoint, read_settings, run_of, step_of
from .resume import newest_checkpoint

_PARENTS_OWN = ("kept", "best_step", "before_spikes")  # They name checkpoints in its folder.


def local_parent(folder: Path) -> Checkpoint:
    """`folder` is a checkpoint, or a run."""
    if not folder.is_dir():
        raise InputError(
            f"--branch_from {folder} does not exist. --keep_every and --save_total_limit keep checkpoints."
        )
    try:
        return newest_checkpoint(folder) or Checkpoint.open(folder)
    except DamagedCheckpoint as damage:
        raise InputError(f"--branch_from {folder} is not a valid checkpoint: {damage}. Name another.") from None


def as_parent(checkpoint: Checkpoint, named: str, command: object) -> Checkpoint:
    """`named` is what `--branch_from` says. `command` tells this branch from the parent's others."""
    if checkpoint.position is None:
        raise InputError(f"{named} has no data position. Start from its weights with --model_name_or_path instead.")
    parent = {"run": _run_and_step(named)[0], "step": checkpoint.step}
    manifest = {name: value for name, value in checkpoint.manifest.items() if name not in _PARENTS_OWN}
    manifest["run"] = digest(run_of(checkpoint.manifest), checkpoint.step, command)
    metadata = dataclasses.replace(checkpoint.metadata, parent=parent)
    return dataclasses.replace(checkpoint, is_parent=True, manifest=manifest, metadata=metadata)


def check_is_branch(checkpoint: Checkpoint, named: str) -> None:
    """The parent itself is not opened: it may have been deleted since."""
    (run, step), parent = _run_and_step(named), checkpoint.metadata.parent
    if parent.get("run") != run or step not in (None, parent["step"]):
        raise InputError(
            f"{checkpoint.path.parent} holds a run that is no branch of {named}. Choose another --output_dir, or leave "
            "out --branch_from to resume that run."
        )


def check_apart(named: str, output_dir: str, remote_dir: str | None) -> None:
    """Call this before anything is written."""
    parent = _parts(named)
    runs = [parent[:-1] if step_of(parent[-1]) is not None else parent]
    if not is_url(named) and (mirror := read_settings(Path("/".join(runs[0]), SETTINGS)).get("remote_dir")):
        runs.append(_parts(mirror))
    for flag, place in (("output_dir", output_dir), ("remote_dir", remote_dir)):
        if place and ((own := _parts(place)) in runs or own[: len(parent)] == parent != runs[0]):
            raise InputError(f"--{flag} {place} is the parent's. A branch is a new run: choose another.")


def _parts(name: str) -> list[str]:
    return (name if is_url(name) else str(Path(os.path.expanduser(name)).resolve())).rstrip("/").split("/")


def _run_and_step(named: str) -> tuple[str, int | None]:
    """Only the run's last name, since checkpoints and cards may be uploaded."""
    *_, above, last = _parts(named)
    return (last, None) if step_of(last) is None else (above, step_of(last))
