"""Write the shards of a corpus resumably, and copy them without some documents."""

import bisect
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...interfaces import Json
from ...storage import checksum
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.manifest import DIGEST_KEYS, open_shard
from ..formats.arrays import AppendedFiles, pack_levels
from ..formats.megatron import index_bytes

_SHARD_TOKENS = 1 << 27
_STRIDE = 1 << 17
_COPIED_TOKENS = 1 << 20
_MAX_DOCUMENTS = 1 << 22  # Closing a shard loads all its documents' lengths into memory.


class Tokenized(NamedTuple):
    """Documents, ready to be written. One with no tokens has the length 0. `sizes` counts characters."""

    tokens: np.ndarray
    levels: np.ndarray
    lengths: np.ndarray
    sizes: np.ndarray


class ShardWriter:
    """`shards` describes the finished shards, as the manifest does. `state` is what `save` returned.

    A shard can end only after each `_STRIDE` characters. A stored run identifies its corpus by the shards' digests, so
    they must end at the same documents however the text arrives.
    """

    def __init__(self, folder: Path, dtype: str, state: Json | None = None) -> None:
        self.folder, self.dtype = folder, dtype
        self.shards: list[Json] = state["shards"] if state else []
        self._begin(state or {})

    def _begin(self, state: Json) -> None:
        self._name = f"shard-{len(self.shards):05d}"
        self._files = AppendedFiles(self.folder, state.get("files"))
        self._unpacked = np.array(state.get("unpacked", []), np.uint8)
        self._tokens, self._documents, self._characters = state.get("counts", (0, 0, 0))

    def save(self) -> Json:
        counts = self._tokens, self._documents, self._characters
        files = self._files.save()
        return {"shards": self.shards, "files": files, "unpacked": self._unpacked.tolist(), "counts": counts}

    def write(self, batch: Tokenized) -> None:
        tokens, characters = offsets_of(batch.lengths), offsets_of(batch.sizes + 1)
        first = 0
        while first < len(batch.lengths):
            last = int(np.searchsorted(characters, characters[first] + _STRIDE - self._characters))
            last = min(last, len(batch.lengths))
            span = slice(tokens[first], tokens[last])
            self._write(batch.tokens[span], batch.levels[span], batch.lengths[first:last])
            self._characters += int(characters[last] - characters[first])
            if self._characters >= _STRIDE:
                self._characters = 0
                if self._tokens >= _SHARD_TOKENS or self._documents >= _MAX_DOCUMENTS:
                    self.close_shard()
            first = last

    def _write(self, tokens: np.ndarray, levels: np.ndarray, lengths: np.ndarray) -> None:
        levels, lengths = np.concatenate([self._unpacked, levels]), lengths[lengths > 0]
        whole = len(levels) // 4 * 4
        self._append(".bin", tokens.astype(self.dtype, copy=False).tobytes())
        self._append(".boundaries", pack_levels(levels[:whole]))
        self._append(".lengths", lengths.astype("<i4").tobytes())
        self._unpacked = levels[whole:]
        self._tokens += len(tokens)
        self._documents += len(lengths)

    def close_shard(self) -> None:
        if not self._tokens:
            return
        self._append(".boundaries", pack_levels(self._unpacked))
        lengths = np.fromfile(self.folder / f"{self._name}.lengths", "<i4", self._documents)
        self._append(".idx", index_bytes(lengths, self.dtype))
        self._files.save()
        digests = {key: checksum(self.folder / (self._name + suffix)) for suffix, key in DIGEST_KEYS.items()}
        self.shards.append({"name": self._name, "documents": self._documents, "tokens": self._tokens} | digests)
        self._begin({})

    def _append(self, suffix: str, data: bytes) -> None:
        self._files.append(self._name + suffix, data)


class WrittenShards:
    """Shards that are written but not yet published."""

    def __init__(self, folder: Path, shards: list[Json]) -> None:
        self._folder, self._shards = folder, shards
        self._files = [open_shard(folder, shard) for shard in shards]
        self._first_tokens = offsets_of([shard["tokens"] for shard in shards]).tolist()
        self._first_documents = offsets_of([shard["documents"] for shard in shards]).tolist()
        self.tokens = ConcatenatedTokens(self._files)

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
                last = min(int(np.searchsorted(offsets, offsets[first] + _COPIED_TOKENS)), len(lengths))
                start, size = self._first_tokens[number] + int(offsets[first]), int(offsets[last] - offsets[first])
                kept, sizes = np.repeat(keep[first:last], lengths[first:last]), lengths[first:last][keep[first:last]]
                tokens, levels = (values[kept] for values in self.tokens.read(start, size))
                writer.write(Tokenized(tokens, levels, sizes, sizes))
                count += int(np.count_nonzero(tokens == counted))
                first = last
        writer.close_shard()
        return count
