"""Arrays in files, memory-mapped for reading or appended to, and a file of tokens in whichever format."""

import dataclasses
import functools
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ...arithmetic import round_up
from ...errors import InputError
from ...storage import sync


class DiskArray(NamedTuple):
    """Mapped when first used in each process. It pickles as its path."""

    path: str
    dtype: str
    offset: int
    length: int
    stamp: tuple[int, int]  # Size and time of change: a rewritten file is another array.

    @classmethod
    def at(cls, path: Path, dtype: str, offset: int = 0, length: int | None = None) -> "DiskArray":
        """`length` defaults to all that the file holds."""
        status = path.stat()
        length = (status.st_size - offset) // np.dtype(dtype).itemsize if length is None else length
        return cls(str(path.absolute()), dtype, offset, length, (status.st_size, status.st_mtime_ns))

    @property
    def values(self) -> np.ndarray:
        return _map(self)


@functools.lru_cache(maxsize=200)  # Each map holds a file descriptor, and the limit is often 256 or 1,024.
def _map(array: DiskArray) -> np.ndarray:
    if not array.length:
        return np.frombuffer(b"", array.dtype)
    with open(array.path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(memory) != array.stamp[0]:
        raise InputError(f"{array.path} has changed size since it was opened. Do not rewrite a corpus that is in use.")
    return np.frombuffer(memory, array.dtype, array.length, array.offset)


def unmap_all() -> None:
    """Call this before deleting arrays: NFS cannot delete a folder while a file in it is mapped."""
    _map.cache_clear()


class AppendedFiles:
    """Files that only grow. `save` returns their sizes, and an instance that is given those continues from there."""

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


class DocumentStarts(Protocol):
    """The token at which each document starts, read from an index on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, document: int, /) -> int: ...


@dataclasses.dataclass(frozen=True)
class TokenFile:
    format: str
    tokens: DiskArray
    starts: DocumentStarts | None = None
    boundaries: DiskArray | None = None  # Two bits per token, the first token in the lowest.


def pack_levels(levels: np.ndarray | Sequence[int]) -> bytes:
    padded = np.zeros(round_up(len(levels), 4), np.uint8)
    padded[: len(levels)] = levels
    return (padded[0::4] | padded[1::4] << 2 | padded[2::4] << 4 | padded[3::4] << 6).tobytes()
