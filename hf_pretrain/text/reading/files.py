"""Expand folders and globs to the files that hold data."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...storage import PathLike
from .compression import READ_ERRORS, open_bytes
from .formats import FORMATS, format_of, has_dump_name, unpacked

logger = logging.getLogger(__name__)

# Files that describe a dataset and hold no data.
_NOT_DATA = re.compile(r"(readme|license)(\.\w+)?|state\.json|dataset_(info|infos|dict)\.json", re.IGNORECASE)
# What marks the folder of a run, a checkpoint or a tokenizer, and what a run writes at the top of its folder.
_OUTPUT_MARKS = ({"train.log", "status.json"}, {"checkpoint.json"}, {"trainer_state.json"}, {"tokenizer_config.json"})
_RUN_FILES = re.compile(
    r"(settings|status|config|evaluation|\w+_(config|results|state)|tokenizer)\.json|metrics\.jsonl|vocab\.txt|"
    r"train\.log|loss\.png|training_args\.bin|.*\.safetensors|wandb|adapter"
)
_SPLIT = re.compile(r"(?<![^\W\d_])(train|val|valid|validation|dev|eval|test)(?:ing|set)?(?![^\W\d_])", re.IGNORECASE)


class Selection(NamedTuple):
    """Which files of a folder or a glob count."""

    split: str = "train"  # Of a dataset that has several, the one to read: train or validation.
    without: Collection[Path] = ()  # Resolved paths to leave out, because they are the validation data.
    literal: bool = False  # Take every file, also repeated ones, those of other splits, and those of a run.


def matches(name: PathLike) -> list[Path]:
    """The path itself if it exists, even with brackets in its name. Otherwise its matches as a glob, sorted."""
    path = Path(name).expanduser()
    found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
    if not found:
        raise InputError(f"{name} does not exist, and no file matches it as a pattern. Check the path.")
    return sorted(found)


def walk(path: Path, selection: Selection, is_unit: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """The files at or below `path`, sorted. A folder for which `is_unit` holds counts as one."""
    entered: set[Path] = set()

    def below(folder: Path) -> Iterator[Path]:
        if is_unit(folder):
            yield folder
            return
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        is_output = not selection.literal and any(marks <= names for marks in _OUTPUT_MARKS)
        if not selection.literal and (folder.resolve() in entered or (is_output and folder != path)):
            logger.info("Skipping %s: %s.", folder, "it holds a run or a tokenizer" if is_output else "a second link")
            return
        entered.add(folder.resolve())
        for entry in entries:
            name = entry.name
            hidden = name.startswith((".", "~$", "__MACOSX")) or _NOT_DATA.fullmatch(name)
            if not hidden and not (is_output and _RUN_FILES.fullmatch(name)):
                yield from below(folder / name) if os.path.isdir(entry) else [folder / name]

    return below(path) if path.is_dir() else iter([path])


def select(name: PathLike, files: list[Path], selection: Selection) -> list[Path]:
    """Of the `files` that a folder or a glob stands for, those of the wanted split that are not validation data."""
    if selection.literal or len(files) < 2:
        return files
    root = len(os.path.commonpath(files))
    splits = [_split_of(str(path)[root:]) for path in files]
    if selection.split in splits and len(found := set(splits) - {None}) > 1:
        kept = [(split or "train") == selection.split for split in splits]
        others = (path for path, keep in zip(files, kept, strict=True) if not keep)
        unnamed = [path for path in others if path.resolve() not in selection.without]
        if unnamed and selection.split == "train":
            logger.warning(
                "%s has the splits %s. Reading only train, and leaving out %d file(s), such as %s. To use one, name "
                "it, as --validation_file or beside the others.",
                *(name, ", ".join(sorted(map(str, found))), len(unnamed), unnamed[0]),
            )
        files = [path for path, keep in zip(files, kept, strict=True) if keep]
    rest = [path for path in files if path.resolve() not in selection.without] if selection.without else files
    if rest and len(rest) < len(files):
        logger.info("Leaving the %d validation file(s) in %s out of training.", len(files) - len(rest), name)
    return rest or files


def files_of(name: PathLike, selection: Selection) -> list[Path]:
    """The folders and the files of any type that `name` stands for. Empty if there is no such path."""
    paths = matches(name) if Path(name).expanduser().exists() or glob.glob(str(name), recursive=True) else []
    every = [file for path in paths for file in walk(path, selection)]
    chosen = select(name, every, selection)
    return [*paths, *every] if chosen == every else chosen


def _split_of(relative: str) -> str | None:
    found = _SPLIT.search(relative)
    word = found and found[1].lower()
    return word if word in (None, "train", "test") else "validation"


def once_each(files: Iterable[Path], selection: Selection) -> list[Path]:
    """Drop repeated files: a second name or link, or the compressed copy of an uncompressed file."""
    named = dict.fromkeys(files)
    if selection.literal:
        return list(named)
    first: dict[object, Path] = {}
    repeats = []
    for path in named:
        plain = unpacked(path)
        status = path.stat() if path.exists() else None
        identity = (status.st_dev, status.st_ino) if status and status.st_ino else path
        if identity in first or (plain != path and plain in named and _same_content(path, plain)):
            repeats.append((path, first.get(identity, plain)))
        else:
            first[identity] = path
    if repeats:
        logger.warning("Skipping %d file(s) that repeat others: %s is the same as %s.", len(repeats), *repeats[0])
    return list(first.values())


def _same_content(packed: Path, plain: Path) -> bool:
    """Compares the first megabyte."""
    try:
        with open_bytes(packed) as one, open_bytes(plain) as other:
            return one.read(1 << 20) == other.read(1 << 20)
    except READ_ERRORS:  # The reader will report it.
        return False


def find_text_files(name: PathLike, selection: Selection) -> list[Path]:
    files = []
    for path in matches(name):
        if not path.is_dir():
            files.append(path)
            continue
        found = list(walk(path, selection, lambda folder: not selection.literal and _is_corpus(folder)))
        readable = [one for one in found if format_of(one) or (has_dump_name(one) and not selection.literal)]
        if not readable:
            known = f"{', '.join(FORMATS)}, each also as .gz, .zst, .bz2 or .xz"
            raise InputError(f"The folder {path} holds no text files. These are read: {known}.")
        if others := sorted(set(found) - set(readable)):
            logger.warning("Skipping %d file(s) of other types in %s, such as %s.", len(others), path, others[0].name)
        files += readable
    return select(name, files, selection)


def _is_corpus(folder: Path) -> bool:
    """`prepare` may write into the folder that it reads."""
    return (folder / "shard-00000.boundaries").exists() and {"manifest.json", "tokenizer"} >= {
        path.name for path in folder.iterdir() if not path.name.startswith((".", "shard-"))
    }
