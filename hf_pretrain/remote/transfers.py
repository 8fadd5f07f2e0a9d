"""Copy whole files between a URL and the local disk."""

import functools
import shutil
from pathlib import Path

from ..errors import InputError
from ..storage import cached, digest
from .paths import AnyPath, RemotePath
from .retries import retried

_REQUEST_BYTES = 1 << 24


def download(files: list[RemotePath], root: RemotePath) -> Path:
    """The cache's copy of the folder `root`, with these `files` in it. Each is fetched once."""
    folder = f"downloads/{digest(str(root), [[file.path, file.stat()] for file in files])}"

    def copy(file: RemotePath, target: Path) -> None:
        with file.open() as source, target.open("wb") as out:
            shutil.copyfileobj(source, out, _REQUEST_BYTES)
        if file.has_changed():
            raise InputError(f"{file} changed while it was downloaded. Run the same command again once it is written.")

    copies = [cached(folder + file.path.removeprefix(root.path), functools.partial(copy, file)) for file in files]
    return copies[0].parents[files[0].path.removeprefix(root.path).count("/") - 1]


def local_folder(folder: AnyPath) -> Path:
    """The folder itself, or the cache's copy of one that is at a URL."""
    if isinstance(folder, Path):
        return folder
    if not (files := list(folder.files())):
        raise InputError(f"{folder} does not exist, or is empty. Copy it again.")
    return download(files, folder)


def upload(file: Path, target: RemotePath) -> None:
    def put() -> None:
        if not (fs := target.store.fs).async_impl:  # An object store has no folders, and would make a bucket.
            fs.makedirs(target.parent.path, exist_ok=True)
        fs.put_file(str(file), target.path)

    retried(target, put)


def delete(file: RemotePath) -> None:
    retried(file, lambda: file.store.fs.rm_file(file.path))
