"""A file or a folder at a URL, with as much of `Path`'s interface as our readers use.

Not `universal_pathlib`: it asks the server at each `stat` and `exists`, where a corpus must be listed once.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import io
import os
import posixpath
import re
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, Self, TypeAlias

from ..errors import InputError, first_line
from ..interfaces import Json
from ..storage import PathLike
from .retries import Missing, retried

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_BLOCK = 1 << 18  # Smaller reads fetch whole blocks, so that a header or a footer is fetched once.
_PARQUET_BLOCK = 1 << 16  # What pyarrow reads to find a footer.
_BUFFER = (1 << 20) + (1 << 16)  # A range of lines, and the rest of its last line.
_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]+://")
_SECRET = re.compile(r"://[^/:]*:(?!\d+/)[^@:]*@|https?://([^/]*@|.*\?)")  # Not a revision, as in repo@main.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash", "Content-MD5", "mtime", "Last-Modified", "created")


class Stat(NamedTuple):
    st_size: int
    version: str  # The ETag, or whatever else the store has that changes with the content.


class Store:
    """What has been listed of one URL. A folder is listed once, with all that is below it."""

    def __init__(self, url: str, hub_token: str | None) -> None:
        self.url, self._token = url, hub_token if url.startswith("hf://") else None
        self.is_immutable = False  # As a commit on the Hub is.
        self._files: dict[str, Stat | None] = {}
        self._folders: dict[str, set[str] | None] = {}  # The names in each. None until it is listed.

    def __getstate__(self) -> Json:
        return vars(self) | {"_files": {}, "_folders": {}}  # Each task of a worker would carry the whole listing.

    @property
    def fs(self) -> "AbstractFileSystem":
        return _connect(self, os.getpid())[0]

    def ask(self, path: str) -> Json | None:
        """What the server says now. None if it has nothing there."""
        with contextlib.suppress(Missing):
            return retried(self.name_of(path), lambda: self.fs.info(path))
        return None

    def stat(self, path: str) -> Stat | None:
        is_listed = any(self._folders.get(str(parent)) for parent in PurePosixPath(path).parents)
        if path not in self._files and path not in self._folders and not is_listed:
            found = self.ask(path)
            if found and found["type"] == "directory":
                self._folders[path] = None
            self._files[path] = _stat_of(found) if found and found["type"] != "directory" else None
        return self._files.get(path)

    def is_folder(self, path: str) -> bool:
        return self.stat(path) is None and path in self._folders

    def names_in(self, folder: str) -> set[str]:
        if self._folders.get(folder) is None:
            # By default fsspec's own `find` leaves out a folder that it cannot list.
            options = {} if "find" in vars(type(self.fs)) else {"on_error": "raise"}
            found = retried(self.name_of(folder), lambda: self.fs.find(folder, detail=True, **options))
            self._folders[folder] = set()
            for path in (path for path in found if path.startswith(f"{folder}/") and not path.endswith("/")):
                self._files[path] = _stat_of(found[path])
                while path != folder:
                    path, _, name = path.rpartition("/")
                    names = self._folders[path] = self._folders.get(path) or set()
                    names.add(name)
        return self._folders[folder] or set()

    def name_of(self, path: str) -> str:
        return self.fs.unstrip_protocol(path)


@dataclasses.dataclass(frozen=True)
class RemotePath:
    store: Store
    path: str  # As its file system names it.

    def __str__(self) -> str:
        return self.store.name_of(self.path)

    def __lt__(self, other: Self) -> bool:
        return self.path.split("/") < other.path.split("/")

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / (self.name.removesuffix(self.suffix) + suffix)

    def resolve(self) -> Self:
        return self

    def is_file(self) -> bool:
        return self.store.stat(self.path) is not None

    def is_dir(self) -> bool:
        return self.store.is_folder(self.path)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Stat:
        if (found := self.store.stat(self.path)) is None:
            raise Missing(f"{self} does not exist. Check the address.")
        return found

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in sorted(self.store.names_in(self.path) if self.is_dir() else ()))

    def glob(self, pattern: str) -> Iterator[Self]:
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))

    def files(self) -> Iterator[Self]:
        """Those at or below this path."""
        for path in self.iterdir():
            yield from path.files()
        yield from [self] * self.is_file()

    def matches(self) -> list[Self]:
        """The path itself if it exists. Otherwise its matches as a glob."""
        from fsspec.utils import glob_translate

        if not re.search(r"[*?]", self.path) and self.exists():
            return [self]
        root, pattern = self, re.compile(glob_translate(self.path))
        while glob.has_magic(root.path):
            root = root.parent
        found = set()
        for path in root.files():
            while path != root and not pattern.match(path.path):
                path = path.parent
            found.add(path)
        return sorted(found - {root})

    def open(self, mode: Literal["rb"] = "rb") -> IO[bytes]:
        """Parquet's reader asks for just the ranges that it needs, so nothing is read ahead for it."""
        return io.BufferedReader(_Reader(self), 1 if self.suffix == ".parquet" else _BUFFER)

    def read_bytes(self) -> bytes:
        return self.read(0, self.stat().st_size)

    def read(self, start: int, stop: int) -> bytes:
        size, block = self.stat().st_size, _PARQUET_BLOCK if self.suffix == ".parquet" else _BLOCK
        if (stop := min(stop, size)) - start > block:
            return (_recent if stop - start <= 2 * _BUFFER else _fetch)(self, start, stop)
        first = start - start % block
        blocks = [_recent(self, at, min(at + block, size)) for at in range(first, stop, block)]
        return b"".join(blocks)[start - first : stop - first]

    def has_changed(self) -> bool:
        """Since it was listed."""
        if self.store.is_immutable:
            return False
        self.store.fs.invalidate_cache()
        found = self.store.ask(self.path)
        return found is None or _stat_of(found) != self.stat()


AnyPath: TypeAlias = Path | RemotePath


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def is_hub_repo(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def as_path(name: PathLike | RemotePath, hub_token: str | None = None, pinned: bool = True) -> AnyPath:
    """A repo on the Hub is `pinned` to its current commit, to which nothing can be written."""
    if isinstance(name, RemotePath):
        return name
    if not is_url(name):
        return Path(name).expanduser()
    if _SECRET.search(url := str(name)):
        raise InputError(
            f"A {url.partition(':')[0]} URL has a password or a query in it, which would end up in the log. Give the "
            "bare URL, and put the keys in the environment or in fsspec's config."
        )
    if re.match(r"https?://.*(\*|/$)", url):
        raise InputError(f"Cannot list {url}: HTTP has no folders. Name each file.")
    store = Store(url, hub_token)
    try:
        fs, path = _connect(store, os.getpid())
    except (ImportError, ValueError) as error:
        advice = ' Run: pip install "hf_pretrain[s3]"' * url.startswith("s3")
        raise InputError(f"Cannot open {url}: {first_line(error)}.{advice}") from None
    if pinned and is_hub_repo(url):
        path, store.is_immutable = retried(url, lambda: _at_current_commit(fs, path)), True
    return RemotePath(store, path.rstrip("/"))


def stamp(path: AnyPath) -> tuple[int, int | str]:
    """The size, and what changes when the file is written again."""
    status = path.stat()
    return status.st_size, status.version if isinstance(status, Stat) else status.st_mtime_ns


def _at_current_commit(fs: "AbstractFileSystem", path: str) -> str:
    from huggingface_hub import HfApi

    found = fs.resolve_path(path)
    info = HfApi(fs.endpoint, fs.token).repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type)
    return f"{found.root.partition('@')[0]}@{info.sha}/{found.path_in_repo}"


@functools.lru_cache(maxsize=64)
def _connect(store: Store, process: int) -> tuple["AbstractFileSystem", str]:
    """A forked process needs a client of its own."""
    import fsspec

    options = {"token": store._token} if store._token else {}
    return retried(store.url, lambda: fsspec.url_to_fs(store.url, skip_instance_cache=True, **options))


def _stat_of(info: Json) -> Stat:
    if info.get("size") is None:
        raise InputError(f"The server does not tell the size of {info['name']}. Download it, and name the file.")
    return Stat(info["size"], next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), ""))


def _fetch(file: RemotePath, start: int, stop: int) -> bytes:
    def get() -> bytes:
        fs = file.store.fs
        return fs.cat_file(file.path, start=start, end=stop, **{} if fs.async_impl else {"cache_type": "none"})

    if len(data := retried(file, get)) != stop - start:
        raise InputError(
            f"Asked for {stop - start:,} bytes of {file}, and got {len(data):,}: it has changed, or its server cannot "
            "send a part of a file. Copy it to a place where it stays as it is."
        )
    return data


def _recent(file: RemotePath, start: int, stop: int) -> bytes:
    """Threads that want the same range share one request."""
    lock, fetched = (_small_slot if stop - start <= _BLOCK else _large_slot)(file, start, stop)
    if not fetched:
        with lock:
            fetched[:] = fetched or [_fetch(file, start, stop)]
    return fetched[0]


def _slot(file: RemotePath, start: int, stop: int) -> tuple[threading.Lock, list[bytes]]:
    return threading.Lock(), []


# The samples at a start read the same 64 places. Their data and their files' footers must not evict each other.
_small_slot, _large_slot = functools.lru_cache(maxsize=384)(_slot), functools.lru_cache(maxsize=96)(_slot)


class _Reader(io.RawIOBase):
    """It keeps no connection open, so a reader may rest for hours."""

    def __init__(self, file: RemotePath) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.stat().st_size)[whence]
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        stop = self._at + len(buffer)
        data = self._file.read(self._at, min(stop, _BLOCK) if self._at < _BLOCK else stop)  # Most only want the head.
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
