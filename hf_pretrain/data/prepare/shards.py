"""Write the shards of a corpus, in a way that can be taken up again after a kill."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...interfaces import Json
from ...storage import checksum, sync
from ...text.tokenization.vocabulary import offsets_of
from ..formats.megatron import index_bytes
from ..formats.token_file import pack_levels

_SHARD_TOKENS = 1 << 27
_STRIDE = 1 << 17
_MAX_DOCUMENTS = 1 << 22  # Their lengths are held when the shard closes.


class Tokenized(NamedTuple):
    """Documents, ready to be written. One with no tokens has the length 0. `sizes` counts characters."""

    tokens: np.ndarray
    levels: np.ndarray
    lengths: np.ndarray
    sizes: np.ndarray


class AppendedFiles:
    """Files that only grow. `save` gives their sizes, to which a later instance cuts them back."""

    def __init__(self, folder: Path, sizes: dict[str, int] | None = None) -> None:
        self.folder, self.sizes = folder, dict(sizes or {})

    def append(self, name: str, data: bytes | np.ndarray) -> None:
        at = self.sizes.get(name, 0)
        with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(at)
            self.sizes[name] = at + file.write(data if isinstance(data, bytes) else data.tobytes())

    def save(self) -> dict[str, int]:
        for name, size in self.sizes.items():
            os.truncate(self.folder / name, size)
            sync(self.folder / name)
        return dict(self.sizes)


class ShardWriter:
    """`shards` describes the finished shards, as the manifest does. `state` is what `save` returned.

    A shard can end only after each `_STRIDE` characters. A stored run knows its corpus by the shards' digests, so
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
        data, index, boundaries = (
            checksum(self.folder / (self._name + end)) for end in (".bin", ".idx", ".boundaries")
        )
        counts = {"name": self._name, "documents": self._documents, "tokens": self._tokens}
        self.shards.append(counts | {"digest": data, "idx_digest": index, "boundaries_digest": boundaries})
        self._begin({})

    def _append(self, suffix: str, data: bytes) -> None:
        self._files.append(self._name + suffix, data)
