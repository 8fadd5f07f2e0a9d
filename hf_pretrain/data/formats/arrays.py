"""An array in a file, mapped when first used in each process. It pickles as its path."""

import functools
import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError


class DiskArray(NamedTuple):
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
