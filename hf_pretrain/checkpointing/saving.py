"""Make a checkpoint appear whole or not at all, and delete old ones."""

import contextlib
import dataclasses
import itertools
import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from .. import __version__
from ..compat.trainer import STAGING
from ..distributed.collectives import on_all, on_main, rank, world_size
from ..errors import InputError
from ..hub.backup import Backup
from ..interfaces import Json
from ..storage import checksum, digest, explain_write_errors, is_visible, remove, sync, write_json
from .manifest import FORMAT_VERSION, MANIFEST, DamagedCheckpoint, check_files, checkpoints_in, read_manifest

logger = logging.getLogger(__name__)

_SHARED_WAIT_SECONDS = 30


@dataclasses.dataclass
class CheckpointManager:
    """Saves a run's checkpoints, backs them up to the Hub, and deletes old ones. Every rank makes the same calls."""

    folder: Path
    limit: int | None  # How many checkpoints to keep. None keeps all.
    facts: Json  # What each manifest says about the run.
    keep_steps: Collection[int | None]  # These are never deleted.
    backup: Backup | None  # Only rank 0 has one.
    best_step: int | None = None

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None = None) -> None:
        checkpoint = save_checkpoint(self.folder, step, write, self.facts)
        logger.info("Saved %s.", checkpoint)
        self.best_step = best_step
        if self.backup is not None:
            self.backup.submit(checkpoint)
        if rank() == 0:
            self._rotate()

    def wait_for_backup(self, give_up: Callable[[], bool]) -> None:
        backup, self.backup = self.backup, None
        if backup is not None:
            backup.wait(give_up)
            self._rotate()

    def _rotate(self) -> None:
        keep = {f"checkpoint-{step}" for step in (*self.keep_steps, self.best_step)}
        rotate(self.folder, self.limit, keep | (self.backup.in_use() if self.backup else set()))


def check_shared(new: Path, output_dir: Path) -> None:
    """Refuse a folder in which some rank cannot see what rank 0 has just made. Every rank must call this."""

    def check() -> None:
        if not is_visible(new, _SHARED_WAIT_SECONDS):
            raise InputError(f"Rank {rank()} does not see {output_dir}. Put it on a file system that all nodes share.")

    on_all(check)


def save_checkpoint(output_dir: Path, step: int, write: Callable[[Path], None], facts: Json) -> Path:
    """Have every rank `write` into one hidden folder, then flush it, list it with `facts`, and rename it."""
    final = output_dir / f"checkpoint-{step}"
    draft = output_dir / STAGING / final.name

    guarded = explain_write_errors(output_dir)

    def begin() -> None:
        remove(draft.parent)
        draft.mkdir(parents=True)

    def commit(listed: list[Json]) -> None:
        files = dict(sorted(item for part in listed for item in part.items()))
        if not files:
            raise RuntimeError(f"Nothing was written into {draft}.")
        manifest: Json = {"format_version": FORMAT_VERSION, "package_version": __version__, "step": step}
        manifest |= facts | {"files": files}
        write_json(draft / MANIFEST, manifest | {"digest": digest(manifest)})
        for later, folder in checkpoints_in(output_dir).items():
            if later >= step:
                _set_aside(folder)
        draft.rename(final)
        sync(output_dir)

    try:
        on_main(guarded(begin))
        check_shared(draft, output_dir)
        on_all(guarded(lambda: write(draft)))
        names = on_main(lambda: sorted(str(path.relative_to(draft)) for path in draft.rglob("*")))
        listed = on_all(guarded(lambda: _flush_and_list(draft, names[rank() :: world_size()])))
        on_main(guarded(lambda: commit(listed)))
    finally:
        if rank() == 0:
            shutil.rmtree(draft.parent, ignore_errors=True)
    return final


def _flush_and_list(folder: Path, names: list[str]) -> Json:
    for name in names:
        sync(folder / name)
    files = [name for name in names if (folder / name).is_file()]
    return {name: {"bytes": (folder / name).stat().st_size, "xxh3_128": checksum(folder / name)} for name in files}


def _set_aside(folder: Path) -> None:
    """A checkpoint at or past the step being saved is damaged, or from a branch that the run has abandoned."""
    names = (folder.parent / "set-aside" / f"{folder.name}.{number}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    target.parent.mkdir(exist_ok=True)
    folder.rename(target)
    logger.warning("Moved %s to %s, since the run has gone on from an earlier step.", folder.name, target)


def rotate(output_dir: Path, limit: int | None, keep: Collection[str]) -> None:
    """Delete all but the newest `limit` checkpoints and those named in `keep`. A damaged one takes no place."""
    valid = 0
    for folder in reversed(checkpoints_in(output_dir).values()) if limit else ():
        if valid < (limit or 0):
            with contextlib.suppress(DamagedCheckpoint):
                check_files(folder, read_manifest(folder), checksums=False)
                valid += 1
        elif folder.name not in keep:
            trash = output_dir / ".deleting"
            remove(trash)
            remove(folder.rename(trash))
