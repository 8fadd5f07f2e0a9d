"""Upload checkpoints in the background."""

import logging
import threading
from pathlib import Path

from .hub import BACKUP_FOLDER, HubError, Repo

logger = logging.getLogger(__name__)


class Backup:
    """One upload at a time. Unless `keep_all`, a new checkpoint takes the place of one that is still waiting."""

    def __init__(self, repo: Repo, keep_all: bool) -> None:
        self.repo, self.keep_all = repo, keep_all
        self._queue: list[Path] = []  # The first is being uploaded.
        self._changed = threading.Condition()

    def submit(self, checkpoint: Path) -> None:
        with self._changed:
            self._queue = [*(self._queue if self.keep_all else self._queue[:1]), checkpoint]
            if len(self._queue) == 1:
                threading.Thread(target=self._work, daemon=True).start()

    def in_use(self) -> set[str]:
        """The names of the checkpoints that must not be deleted yet."""
        with self._changed:
            return {checkpoint.name for checkpoint in self._queue}

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def _work(self) -> None:
        while True:
            checkpoint = self._queue[0]
            try:
                for path_in_repo in [checkpoint.name] * self.keep_all + [BACKUP_FOLDER]:
                    self.repo.back_up(checkpoint, path_in_repo)
                logger.info("Backed up %s to %s.", checkpoint.name, self.repo.name)
            except (HubError, OSError) as error:
                logger.warning("%s Training goes on, and the local copy is whole.", error)
            with self._changed:
                self._queue.pop(0)
                self._changed.notify_all()
                if not self._queue:
                    return
