"""Shards that `prepare` has written but not yet published: read them back, and copy them without some documents."""

import bisect
from pathlib import Path

import numpy as np

from ...interfaces import Json
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.manifest import open_shard
from .shards import ShardWriter, Tokenized

_BLOCK = 1 << 20


class WrittenShards:
    def __init__(self, folder: Path, shards: list[Json]) -> None:
        self._folder, self._shards = folder, shards
        self._files = [open_shard(folder, shard) for shard in shards]
        self._first_tokens = offsets_of([shard["tokens"] for shard in shards]).tolist()
        self._first_documents = offsets_of([shard["documents"] for shard in shards]).tolist()
        self.tokens = ConcatenatedTokens(self._files, [(0, self._first_tokens[-1])])

    def document_start(self, document: int) -> int:
        number = bisect.bisect_right(self._first_documents, document) - 1
        starts = self._files[number].starts if number < len(self._files) else None
        return self._first_tokens[number] + (starts[document - self._first_documents[number]] if starts else 0)

    def copy_without(self, dropped: np.ndarray, writer: ShardWriter, counted: int | None) -> int:
        """Write the documents for which `dropped` is false. Returns how often they have the token `counted`."""
        count = 0
        for number, shard in enumerate(self._shards):
            lengths = np.fromfile(self._folder / f"{shard['name']}.lengths", "<i4").astype(np.int64)
            offsets, keep = offsets_of(lengths), ~dropped[self._first_documents[number] :][: len(lengths)]
            first = 0
            while first < len(lengths):
                last = min(int(np.searchsorted(offsets, offsets[first] + _BLOCK)), len(lengths))
                start, size = self._first_tokens[number] + int(offsets[first]), int(offsets[last] - offsets[first])
                kept, sizes = np.repeat(keep[first:last], lengths[first:last]), lengths[first:last][keep[first:last]]
                tokens, levels = (values[kept] for values in self.tokens.read(start, size))
                writer.write(Tokenized(tokens, levels, sizes, sizes))
                count += int(np.count_nonzero(tokens == counted))
                first = last
        writer.close_shard()
        return count
