"""Save a run's checkpoints, back them up to the Hub, and delete old ones."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path

from ..distributed.collectives import rank
from ..hub.backup import Backup
from ..interfaces import Json
from .saving import rotate, save_checkpoint

logger = logging.getLogger(__name__)


class CheckpointManager:
    """Every rank makes the same calls.

    Args:
        folder: The run's folder.
        limit: How many checkpoints to keep. None keeps all.
        facts: What each checkpoint's manifest says about the run.
        keep_steps: The steps whose checkpoints are not deleted.
        backup: Uploads each checkpoint. Only rank 0 has one.
    """

    def __init__(
        self, folder: Path, limit: int | None, facts: Json, keep_steps: Collection[int | None], backup: Backup | None
    ) -> None:
        self.folder, self.limit, self.facts, self.keep_steps, self._backup = folder, limit, facts, keep_steps, backup
        self._best_step: int | None = None

    def save(self, step: int, write: Callable[[Path], None], best_step: int | None = None) -> None:
        checkpoint = save_checkpoint(self.folder, step, write, self.facts)
        logger.info("Saved %s.", checkpoint)
        self._best_step = best_step
        if self._backup is not None:
            self._backup.submit(checkpoint)
        if rank() == 0:
            self._rotate()

    def wait_for_backup(self, give_up: Callable[[], bool]) -> None:
        backup, self._backup = self._backup, None
        if backup is not None:
            backup.wait(give_up)
            self._rotate()

    def _rotate(self) -> None:
        keep = {f"checkpoint-{step}" for step in (*self.keep_steps, self._best_step)}
        rotate(self.folder, self.limit, keep | (self._backup.in_use() if self._backup else set()))
