"""Expand folders and globs to the files that hold data."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...remote.paths import AnyPath, RemotePath, as_path, stamp
from ...storage import PathLike, cached, digest, read_json, write_json
from .compression import READ_ERRORS, open_bytes
from .formats import FORMATS, format_of, has_dump_name, refuse_loader_shard, unpacked
from .records import ReadOptions
from .splits import splits_of

logger = logging.getLogger(__name__)

_COMPARED = 1 << 20
# Files that describe a dataset and hold no data.
_NOT_DATA = re.compile(r"(readme|license)(\.\w+)?|state\.json|dataset_(info|infos|dict)\.json", re.IGNORECASE)
# What marks the folder of a run, a checkpoint or a tokenizer, and what a run writes at the top of its folder.
_OUTPUT_MARKS = ({"train.log", "status.json"}, {"checkpoint.json"}, {"trainer_state.json"}, {"tokenizer_config.json"})
_RUN_FILES = re.compile(
    r"(settings|status|config|evaluation|\w+_(config|results|state)|tokenizer)\.json|metrics\.jsonl|vocab\.txt|"
    r"train\.log|loss\.png|training_args\.bin|.*\.safetensors|wandb|adapter"
)


class Selection(NamedTuple):
    """Which files of a folder or a glob count."""

    split: str = "train"  # Of a dataset that has several, the one to read: train or validation.
    without: Collection[str] = ()  # The resolved paths to leave out, because they are the validation data.


def matches(name: PathLike | AnyPath) -> list[AnyPath]:
    """The path itself if it exists, even with brackets in its name. Otherwise its matches as a glob, sorted."""
    if not (found := _matches(as_path(name))):
        raise InputError(f"{name} does not exist, and no file matches it as a pattern. Check the path.")
    return found


def _matches(path: AnyPath) -> list[AnyPath]:
    if isinstance(path, RemotePath):
        return [*path.matches()]
    return [path] if path.exists() else [*sorted(map(Path, glob.glob(str(path), recursive=True)))]


def resolved(path: AnyPath) -> str:
    return str(path.resolve())


def walk(path: AnyPath, is_unit: Callable[[AnyPath], bool] = lambda _: False) -> Iterator[AnyPath]:
    """The files at or below `path`, sorted. A folder for which `is_unit` holds counts as one."""
    entered: set[AnyPath] = set()

    def checked(file: AnyPath) -> Iterator[AnyPath]:
        refuse_loader_shard(file)
        yield file

    def below(folder: AnyPath) -> Iterator[AnyPath]:
        if is_unit(folder):
            yield folder
            return
        entries: list[AnyPath] = [*folder.iterdir()]
        entries.sort(key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        is_output = any(marks <= names for marks in _OUTPUT_MARKS)
        if folder.resolve() in entered or (is_output and folder != path):
            logger.info("Skipping %s: %s.", folder, "it holds a run or a tokenizer" if is_output else "a second link")
            return
        entered.add(folder.resolve())
        for entry in entries:
            name = entry.name
            hidden = name.startswith((".", "~$", "__MACOSX")) or _NOT_DATA.fullmatch(name)
            if not hidden and not (is_output and _RUN_FILES.fullmatch(name)):
                yield from below(entry) if entry.is_dir() else checked(entry)

    return below(path) if path.is_dir() else checked(path)


def select(name: PathLike | AnyPath, files: list[AnyPath], selection: Selection) -> list[AnyPath]:
    """Of the `files` that a folder or a glob stands for, those of the wanted split that are not validation data."""
    if len(files) < 2:
        return files
    splits = [split or "train" for split in splits_of(relative_names(files))]
    if selection.split in splits and len(found := set(splits)) > 1:
        kept = [split == selection.split for split in splits]
        others = (path for path, keep in zip(files, kept, strict=True) if not keep)
        unnamed = [path for path in others if resolved(path) not in selection.without]
        if unnamed and selection.split == "train":
            logger.warning(
                "%s has the splits %s. Reading only train, and leaving out %d file(s), such as %s. To use one, name "
                "it, as --validation_file or beside the others.",
                *(name, ", ".join(sorted(found)), len(unnamed), unnamed[0]),
            )
        files = [path for path, keep in zip(files, kept, strict=True) if keep]
    rest = [path for path in files if resolved(path) not in selection.without] if selection.without else files
    if rest and len(rest) < len(files):
        logger.info("Leaving the %d validation file(s) in %s out of training.", len(files) - len(rest), name)
    return rest or files


def files_of(name: PathLike | AnyPath, selection: Selection) -> list[AnyPath]:
    """The folders and the files of any type that `name` stands for. Empty if there is no such path."""
    paths = _matches(as_path(name))
    every = [file for path in paths for file in walk(path)]
    chosen = select(name, every, selection)
    return [*paths, *every] if chosen == every else chosen


def relative_names(files: list[AnyPath]) -> list[str]:
    """Each file's path below the folder that holds them all."""
    names = [os.path.abspath(path) if isinstance(path, Path) else f"/{path.path}" for path in files]
    root = os.path.commonpath([os.path.dirname(name) for name in names])
    return [os.path.relpath(name, root) for name in names]


def once_each(files: Iterable[AnyPath]) -> list[AnyPath]:
    """Drop repeated files: a second name or link, or the compressed copy of an uncompressed file."""
    named = dict.fromkeys(files)
    first: dict[object, AnyPath] = {}
    repeats = []
    for path in named:
        plain = unpacked(path)
        status = path.stat() if isinstance(path, Path) and path.exists() else None
        identity = (status.st_dev, status.st_ino) if status and status.st_ino else str(path)
        if identity in first or (plain != path and plain in named and _same_content(path, plain)):
            repeats.append((path, first.get(identity, plain)))
        else:
            first[identity] = path
    if repeats:
        logger.warning("Skipping %d file(s) that repeat others: %s is the same as %s.", len(repeats), *repeats[0])
    return list(first.values())


def _same_content(packed: AnyPath, plain: AnyPath) -> bool:
    """Files that begin alike must be alike throughout: neither may hide a part of the other."""

    def compare(result: Path) -> None:
        with open_bytes(packed) as one, open_bytes(plain) as other:
            while (ours := one.read(_COMPARED)) == (theirs := other.read(_COMPARED)) and ours:
                pass
        write_json(result, ours == theirs)

    try:
        with open_bytes(packed) as one, open_bytes(plain) as other:
            ours, theirs = one.read(_COMPARED), other.read(_COMPARED)
        if not (ours and theirs) or not (ours.startswith(theirs) or theirs.startswith(ours)):
            return ours == theirs
        key = digest([[resolved(path), stamp(path)] for path in (packed, plain)])
        is_same = ours == theirs and (len(ours) < _COMPARED or read_json(cached(f"pairs/{key}", compare)))
    except READ_ERRORS:  # The reader will report it.
        return False
    if not is_same:
        raise InputError(
            f"{plain} and {packed.name} begin alike, and then differ: one was probably unpacked or packed only in "
            "part. Move that one away, or name the files to read with a glob."
        )
    return True


def find_text_files(name: PathLike | AnyPath, selection: Selection, options: ReadOptions) -> list[AnyPath]:
    by_file = options.document_unit == "file"
    takes_any = by_file and options.file_format == "text"

    def is_readable(path: AnyPath) -> bool:
        return bool(format_of(path)) or has_dump_name(path) or (takes_any and _is_text(path))

    files = []
    for path in matches(name):
        found = list(walk(path, _is_corpus))
        readable = list(filter(is_readable, found)) if path.is_dir() else found
        if not readable:
            raise InputError(
                f"The folder {path} holds no text files. These are read: {', '.join(FORMATS)}, each also as .gz, .zst, "
                ".bz2 or .xz. For source code, pass --file_format text --document_unit file."
            )
        if others := sorted(set(found) - set(readable), key=str):
            logger.warning("Skipping %d file(s) of other types in %s, such as %s.", len(others), path, others[0].name)
        files += readable
    if by_file and not all(map(format_of, files)):  # Source code, in which `eval_model.py` is no split.
        return [path for path in files if resolved(path) not in selection.without] or files
    return select(name, files, selection)


def _is_text(path: AnyPath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(1 << 13)


def _is_corpus(folder: AnyPath) -> bool:
    """`prepare` may write into the folder that it reads."""
    return (folder / "shard-00000.boundaries").exists() and {"manifest.json", "tokenizer"} >= {
        path.name for path in folder.iterdir() if not path.name.startswith((".", "shard-"))
    }
