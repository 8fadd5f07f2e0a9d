"""Which checkpoints a run keeps, and how the others leave its folder."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Collection
from pathlib import Path

from ..storage import remove
from .manifest import MANIFEST, DamagedCheckpoint, check_files, checkpoints_in, read_manifest

logger = logging.getLogger(__name__)

SET_ASIDE = "set-aside"


@dataclasses.dataclass
class Retention:
    """The same rule holds in `output_dir` and at the remote."""

    limit: int | None = None  # How many of the newest to keep. None keeps all.
    every: int | None = None
    kept: Collection[int] = ()  # What `every` has kept so far. They stay if a later start has another value.
    steps: Collection[int | None] = ()  # Others that this start keeps.
    best_step: int | None = None
    before_spikes: int | None = None  # While updates are being skipped, the checkpoint to go back to.

    def note(self, step: int) -> None:
        if self.every and step % self.every == 0:
            self.kept = sorted({*self.kept, step})

    def is_lasting(self, step: int) -> bool:
        is_named = step in (*self.steps, self.best_step, self.before_spikes)
        return is_named or step in self.kept or bool(self.every and step % self.every == 0)


def rotate(output_dir: Path, retention: Retention, in_use: Collection[str], in_parts: bool) -> None:
    """A damaged checkpoint takes no place among the newest. `in_parts` says that other disks have some of the files."""
    valid = 0
    for step, folder in reversed(checkpoints_in(output_dir).items()) if retention.limit else ():
        if valid < (retention.limit or 0):
            with contextlib.suppress(DamagedCheckpoint):
                if not (in_parts and (folder / MANIFEST).exists()):
                    check_files(folder, read_manifest(folder), checksums=False)
                valid += 1
        elif not retention.is_lasting(step) and folder.name not in in_use:
            trash = output_dir / ".deleting"
            remove(trash)
            remove(folder.rename(trash))


def set_aside(folder: Path, why: str = "the run has gone on from an earlier step") -> None:
    names = (folder.parent / SET_ASIDE / f"{folder.name}.{number}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    target.parent.mkdir(exist_ok=True)
    folder.rename(target)
    logger.warning("Moved %s to %s, since %s.", folder.name, target, why)
