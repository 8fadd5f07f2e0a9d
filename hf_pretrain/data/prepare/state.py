"""The state of `prepare`, saved often so that a killed job loses little work."""

import collections
import logging
import time
from pathlib import Path

from ...storage import read_json, write_json
from ..report.survey import Survey
from .batches import Encoded, Position
from .shards import ShardWriter

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 30


class PrepareState:
    """What has been written, and how far the input has been read. A new instance resumes from the last `save`."""

    def __init__(self, work: Path, dtype: str) -> None:
        self._path = work / "progress.json"
        state = read_json(self._path) if self._path.exists() else {}
        self.position: Position = tuple(state.get("position", (0, 0)))
        self.rows_are_packed: bool | None = state.get("rows_are_packed")
        self.counts = collections.Counter[str](state.get("counts", {}))
        self.characters = collections.Counter[str](state.get("characters", {}))
        self.writer = ShardWriter(work, dtype, state.get("writer"))
        self.survey = Survey(work, state.get("survey"))
        self._saved_at = time.monotonic()
        if state:
            logger.info("Resuming after %s tokens.", f"{self.counts['tokens']:,}")

    def add(self, position: Position, batch: Encoded) -> None:
        shards = len(self.writer.shards)
        self.writer.write(batch.documents)
        self.survey.add(batch.sketches)
        self.counts.update(batch.counts, tokens=len(batch.documents.tokens))
        self.characters.update(batch.unknown_characters)
        self.position = position
        if len(self.writer.shards) > shards or time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        state = {name: getattr(self, name) for name in ("position", "rows_are_packed", "counts", "characters")}
        write_json(self._path, state | {"writer": self.writer.save(), "survey": self.survey.save()})
        self._saved_at = time.monotonic()
