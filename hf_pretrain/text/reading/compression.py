"""Open a file, and decompress it according to its first bytes, not its name.

Not `xopen` or `fsspec`: they trust the suffix, so they fail on a .gz that a browser has already unpacked.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, cast

from ...errors import InputError
from ...remote.paths import AnyPath

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma"}
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError, UnicodeError)

_Opener = Callable[[IO[bytes]], object]
_watched: ContextVar[list[IO[bytes]] | None] = ContextVar("watched", default=None)
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
_OPENERS: dict[bytes, _Opener] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0|\]\0\0..\xff{5}": lzma.open,
    rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": lambda file: zstd.open(file, options=_ANY_WINDOW),
}
_REFUSED = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|%PDF-": "a zip archive, an Office file or a PDF",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive",
    rb"\x04\x22\x4d\x18|\x1f\x9d|LZIP\x01": "packed with lz4, compress or lzip",
}


def open_bytes(path: AnyPath) -> IO[bytes]:
    opener, file = _opener(path), path.open("rb")
    if (watched := _watched.get()) is not None:
        watched.append(file)
    if opener is None:
        return file
    unpacked = cast(IO[bytes], opener(file))
    weakref.finalize(unpacked, file.close)  # A decompressor closes only a file that it has opened itself.
    return unpacked


@contextlib.contextmanager
def watching_files() -> Iterator[list[IO[bytes]]]:
    """The files that `open_bytes` opens in this block, whose positions show a reader's progress."""
    token = _watched.set(opened := list[IO[bytes]]())
    try:
        yield opened
    finally:
        _watched.reset(token)


def unpack_start(path: AnyPath, size: int, most: int) -> bytes:
    """What the first `size` bytes of a file unpack to, up to about `most` bytes."""
    with path.open("rb") as file:
        start = io.BytesIO(file.read(size))
    unpacked, out = cast(io.BufferedIOBase, (_opener(path) or (lambda file: file))(start)), bytearray()
    with contextlib.suppress(*READ_ERRORS):
        while len(out) < most and (part := unpacked.read1()):
            out += part
    return bytes(out[:most])


def is_compressed(path: AnyPath) -> bool:
    return _opener(path) is not None


def _opener(path: AnyPath) -> _Opener | None:
    with path.open("rb") as file:
        head = file.read(10)
    for start, kind in _REFUSED.items():
        if re.match(start, head):
            raise InputError(f"{path} is {kind}. Unpack it, or export it as text or CSV.")
    return next((opener for start, opener in _OPENERS.items() if re.match(start, head, re.DOTALL)), None)


def open_lines(path: AnyPath, start: int, stop: int) -> IO[bytes]:
    """The lines of an uncompressed file that begin from byte `start` and before byte `stop`."""
    file = path.open("rb")
    lines = line_range(file, start, stop, path.stat().st_size)
    file.seek(lines.start)
    return io.BufferedReader(_Limited(file, len(lines)), 1 << 16)


def line_range(file: IO[bytes], start: int, stop: int, size: int) -> range:
    """The bytes of those lines, in a file of `size` bytes."""
    first = _next_line(file, start, stop)
    return range(first, _next_line(file, stop, size) if first < stop else first)


def between_ends(path: AnyPath, start: int, stop: int, is_end: Callable[[bytes], bool]) -> tuple[int, int]:
    """Move each edge on to the next line that `is_end`. The start of the file stays."""

    def next_end(at: int, limit: int) -> int:
        position = _next_line(file, at, limit)
        while 0 < position < limit:
            if is_end(line := file.readline(1 << 16)):
                break
            position = file.tell() if line.endswith(b"\n") else _next_line(file, position + 1, limit)
        return position

    size = path.stat().st_size
    with path.open("rb") as file:
        first = next_end(start, stop)
        return (first, next_end(stop, size)) if first < stop else (stop, stop)


def _next_line(file: IO[bytes], at: int, limit: int) -> int:
    """The first start of a line at or after `at`. If there is none before `limit`, some position from there on."""
    if at:
        file.seek(at - 1)
        while (part := file.readline(1 << 16)) and not part.endswith(b"\n") and file.tell() < limit:
            pass
    return at and file.tell()


class _Limited(io.RawIOBase):
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
