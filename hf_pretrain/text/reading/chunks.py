"""Divide the input into chunks that can be read independently: ranges of a large file, or several small files."""

import codecs
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from ...remote.paths import AnyPath
from .columns import Column
from .compression import is_compressed
from .encodings import detect_encoding
from .json_files import column_of_lines, holds_lines
from .layout import Unit
from .records import ReadOptions
from .tables import row_groups

CHUNK_BYTES = 1 << 20
# In these, a newline byte is never part of another character.
_SPLITTABLE_ENCODINGS = {"utf-8", "utf-8-sig", "gb18030", "gbk", "gb2312", "big5", "cp950", "cp1252", "euc_kr"}


class File(NamedTuple):
    """A file, or the lines that begin in a range of its bytes, or a range of its row groups."""

    path: AnyPath
    format: str
    span: tuple[int, int] | None = None
    encoding: str | None = None
    column: Column | None = None
    unit: Unit = "line"  # Of plain text.


ChunkPart: TypeAlias = File | AnyPath | Iterable[object]


@dataclasses.dataclass
class Chunk:
    """`size` is in bytes. It is None for what only the process that holds it can read, such as a dataset."""

    sources: list[ChunkPart]
    size: int | None

    @property
    def is_range(self) -> bool:
        return any(isinstance(source, File) and source.span for source in self.sources)


def chunks_of(sources: Iterable[ChunkPart], options: ReadOptions) -> Iterator[Chunk]:
    """The chunks depend on the input alone, not on the number of workers."""
    small: list[ChunkPart] = []
    total = 0
    for source in sources:
        size = source.path.stat().st_size if isinstance(source, File) else None
        if small and (size is None or total + size > CHUNK_BYTES):
            yield Chunk(small, total)
            small, total = [], 0
        if not isinstance(source, File) or size is None:
            yield Chunk([source], None)
        elif size > CHUNK_BYTES:
            yield from _ranges(source, size, options)
        else:
            small.append(source)
            total += size
    if small:
        yield Chunk(small, total)


def _ranges(file: File, size: int, options: ReadOptions) -> list[Chunk]:
    whole = [Chunk([file], size)]
    if is_compressed(file.path):
        return whole
    if file.format == "parquet":
        groups = len(row_groups(file.path))
        count = min(groups, size // CHUNK_BYTES)
        edges = itertools.pairwise(groups * number // count for number in range(count + 1)) if count else ()
        return [Chunk([file._replace(span=span)], size // count) for span in edges] or whole
    if not may_have_lines(file, options):
        return whole
    file = file._replace(encoding=file.encoding or options.encoding or detect_encoding(file.path))
    if (by_lines := as_lines(file, options)) is None:
        return [Chunk([file], size)]
    spans = itertools.pairwise([*range(0, size, CHUNK_BYTES), size])
    return [Chunk([by_lines._replace(span=(start, stop))], stop - start) for start, stop in spans]


def may_have_lines(file: File, options: ReadOptions) -> bool:
    """Or documents that end at a line of their own. `--document_unit block` is read whole: stored runs depend on it."""
    has_ends = file.unit == "line" or (file.unit != "file" and options.document_unit == "auto")
    by_line = has_ends and not options.document_separator
    return file.format in ("jsonl", "json") or (file.format == "text" and by_line)


def as_lines(file: File, options: ReadOptions) -> File | None:
    """An uncompressed `file` of known encoding, ready for a `span`. None if its lines cannot be read on their own."""
    if not _is_splittable(str(file.encoding)):
        return None
    if file.format == "text":
        return file
    if not holds_lines(file.path, file.encoding, named_lines=file.format == "jsonl"):
        return None
    return file._replace(column=column_of_lines(file.path, file.encoding, options))


def _is_splittable(encoding: str) -> bool:
    try:
        return codecs.lookup(encoding).name in _SPLITTABLE_ENCODINGS
    except LookupError:  # The reader will report it.
        return False
