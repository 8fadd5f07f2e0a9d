"""A run's uploads: its checkpoints in the background, and its final model. A failed upload never stops training."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from ..distributed.collectives import on_main
from ..errors import InputError
from .repo import BACKUP_FOLDER, POLL_SECONDS, HubError, Repo

logger = logging.getLogger(__name__)


class Backup:
    """One upload at a time. Unless `keep_all`, a new checkpoint takes the place of one that is still waiting."""

    def __init__(self, repo: Repo, keep_all: bool) -> None:
        self.repo, self.keep_all = repo, keep_all
        self._queue: list[Path] = []  # The first is being uploaded.
        self._changed = threading.Condition()
        self._cancelled = threading.Event()

    def submit(self, checkpoint: Path) -> None:
        with self._changed:
            self._queue = [*(self._queue if self.keep_all else self._queue[:1]), checkpoint]
            if len(self._queue) == 1:
                threading.Thread(target=self._work, daemon=True).start()

    def in_use(self) -> set[str]:
        """The names of the checkpoints that must not be deleted yet."""
        with self._changed:
            return {checkpoint.name for checkpoint in self._queue}

    def wait(self, give_up: Callable[[], bool] | None = None) -> bool:
        """Wait until no upload is pending. Once `give_up` returns True, cancel them all and return False."""
        with self._changed:
            while self._queue and not (give_up is not None and give_up()):
                self._changed.wait(POLL_SECONDS)
            if not self._queue:
                return True
            names = ", ".join(checkpoint.name for checkpoint in self._queue)
            del self._queue[1:]
            self._cancelled.set()
            self._changed.wait_for(lambda: not self._queue)
        logger.warning("Cancelled the backup of %s to %s. The local copy is complete.", names, self.repo.name)
        return False

    def _work(self) -> None:
        while True:
            try:
                self._upload(self._queue[0])
            except (HubError, OSError) as error:
                if not self._cancelled.is_set():
                    logger.warning("%s Training continues, and the local copy is complete.", error)
            with self._changed:
                self._queue.pop(0)
                self._cancelled.clear()
                self._changed.notify_all()
                if not self._queue:
                    return

    def _upload(self, checkpoint: Path) -> None:
        for path_in_repo in [checkpoint.name] * self.keep_all + [BACKUP_FOLDER]:
            self.repo.back_up(checkpoint, path_in_repo, self._cancelled.is_set)
        logger.info("Backed up %s to %s.", checkpoint.name, self.repo.name)
        self.repo.squash_backups(f"Back up {checkpoint.name}", self._cancelled.is_set)


def create_repo(repo: Repo) -> str:
    """Returns its full name on every rank. A refusal raises an error. An outage does not: each upload retries."""

    def create() -> str:
        try:
            return repo.create()
        except HubError as error:
            if error.refused:
                raise InputError(f"{error} Check --hub_model_id, and that HF_TOKEN may write to it.") from error
            logger.warning("%s Training goes on, and each upload will try again.", error)
            return repo.name

    return on_main(create)


def publish(repo: Repo, folder: Path, message: str | None, give_up: Callable[[], bool]) -> str | None:
    """Upload the final model. Returns its address, or None after a failure, which is logged."""
    try:
        address = repo.publish(folder, message, give_up)
    except HubError as error:
        logger.error("%s The model is safe in %s: publish it later with `hf-pretrain push`.", error, folder)
        return None
    logger.info("Published %s", address)
    return address
