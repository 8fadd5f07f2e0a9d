"""A run's log lines, as its folder and its checkpoints store them."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..storage import read_json

HISTORY = "metrics.jsonl"
ARCHIVE = "earlier_log_history.jsonl.gz"
History = list[dict[str, Any]]
_RECENT_LINES = 100


class HistoryArchive:
    """Keeps a save from getting slower as the run ages.

    A checkpoint's `trainer_state.json` has only the recent lines. Each earlier one is encoded and compressed once, and
    a save writes those bytes as they are.
    """

    def __init__(self, checkpoint: Path | None = None) -> None:
        path = checkpoint and checkpoint / ARCHIVE
        self._parts = [path.read_bytes()] if path and path.exists() else []  # gzip members, which can be joined.
        self._count = len(self.lines())

    def lines(self) -> History:
        return list(map(json.loads, gzip.decompress(b"".join(self._parts)).splitlines()))

    def recent(self, history: History) -> History:
        """Take in the earlier lines of the run's whole `history`, and return the others."""
        if len(history) < self._count:  # A callback has emptied it.
            self._parts, self._count = [], 0
        if earlier := history[self._count : -_RECENT_LINES]:
            text = "".join(json.dumps(line) + "\n" for line in earlier)
            self._parts.append(gzip.compress(text.encode(), compresslevel=6, mtime=0))
            self._count += len(earlier)
        return history[self._count :]

    def writer(self, checkpoint: Path) -> Callable[[], object]:
        """A function that writes the lines taken in so far. A save's thread can call it later."""
        parts = tuple(self._parts)
        return lambda: parts and (checkpoint / ARCHIVE).write_bytes(b"".join(parts))


def read_history(run: Path) -> History:
    """The log lines of a run, finished or not, ours or the stock Trainer's."""
    history: History = []
    if (run / HISTORY).exists():
        for line in (run / HISTORY).read_text(encoding="utf-8").splitlines():
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                history.append(json.loads(line))
        return history
    for state in [*run.glob("trainer_state.json"), *run.glob("checkpoint-*/trainer_state.json")]:
        with contextlib.suppress(ValueError, gzip.BadGzipFile, EOFError, zlib.error):
            history = max(history, HistoryArchive(state.parent).lines() + read_json(state)["log_history"], key=len)
    return history
