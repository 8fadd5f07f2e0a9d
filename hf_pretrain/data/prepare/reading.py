"""Share the reading of the input among the workers of `prepare`, and among the parts of `--shard`."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...text.reading.chunks import Chunk
from ...text.reading.documents import Document, Documents
from .batches import batches_of

Position = tuple[int, int]  # A chunk's number, and that of a batch in it.


class Batch(NamedTuple):
    """`after` is where reading goes on. `skipped` counts the records that were left out since the batch before."""

    after: Position
    documents: list[Document]
    skipped: collections.Counter[str]


class Unread(NamedTuple):
    """A chunk for a worker to read."""

    number: int
    chunk: Chunk


class Reading:
    """Part i of n takes every n-th file where there are enough files, and else every n-th chunk or batch."""

    def __init__(self, documents: Documents, part: tuple[int, int]) -> None:
        self.documents = documents
        self._index, self._count = part
        self.by_files = self._count <= len(documents.sources) and documents.options.max_documents is None

    def tasks(self, start: Position, workers: int) -> Iterator[Batch | Unread]:
        """The first task is a batch. So are all those of a chunk that would keep the other workers waiting."""
        chunks = list(self.documents.chunks(slice(self._index, None, self._count) if self.by_files else slice(None)))
        fair = 1.5 * sum(chunk.size or 0 for chunk in chunks) / workers
        is_first = True
        for number, chunk in itertools.islice(enumerate(chunks), start[0], None):
            if not self.by_files and chunk.is_range and number % self._count != self._index:
                continue
            if is_first or chunk.size is None or chunk.size > fair:
                yield from self.batches(Unread(number, chunk), start[1] if number == start[0] else 0)
            else:
                yield Unread(number, chunk)
            is_first = False

    def batches(self, task: Batch | Unread, first: int = 0) -> Iterator[Batch]:
        if isinstance(task, Batch):
            yield task
            return
        skipped = collections.Counter[str]()
        step = 1 if self.by_files or task.chunk.is_range else self._count
        # The empty batch at the end takes the records that were skipped after the last document.
        for number, documents in enumerate(itertools.chain(batches_of(self.documents.read(task.chunk, skipped)), [[]])):
            if number >= first and (number + task.number) % step == self._index % step:
                after = (task.number, number + 1) if documents else (task.number + 1, 0)
                yield Batch(after, documents, skipped.copy())
            skipped.clear()
