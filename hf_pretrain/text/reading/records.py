"""What the readers of all formats share: their options and their limits."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import IO, Literal, NamedTuple, get_args

from ...errors import InputError

MAX_DOCUMENT_CHARS = 32_000_000  # Ten times War and Peace.
TOO_LONG = (
    f"a document is longer than the limit of {MAX_DOCUMENT_CHARS:,} characters; split it into several lines or rows"
)

_MOST_EMPTY, _EMPTY_FOR_EACH = 1 << 21, 100  # A spreadsheet may be saved with all its 2 ** 20 rows.
MOST_PACKED = 1000  # Prose packs to about a third.

TEXT_NAMES = {"text", "content", "正文", "内容", "內容", "文本"}
FileFormat = Literal["auto", "text", "jsonl", "json", "csv", "tsv"]
DocumentUnit = Literal["auto", "line", "block", "file"]
Quoting = Literal["auto", "excel", "none"]
_LATER_OPTIONS = ("document_separator", "file_format")


class NamedInput:
    """An iterable of rows whose `str()` is its name in messages."""


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The flags that say how text is read."""

    text_column: str | Sequence[str] = "text"
    encoding: str | None = None
    document_unit: DocumentUnit = "auto"
    delimiter: str | None = None
    quoting: Quoting = "auto"
    skip_broken: bool = False
    max_documents: int | None = None
    document_separator: str | Sequence[str] | None = None
    file_format: FileFormat = "auto"

    @classmethod
    def from_flags(cls, flags: object) -> "ReadOptions":
        return cls(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(cls)})

    @property
    def columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else list(self.text_column)

    @property
    def separators(self) -> list[str]:
        marks = self.document_separator
        return [marks] if isinstance(marks, str) else list(marks or [])

    def as_key(self) -> dict[str, object]:
        """Part of a stored corpus's signature, so an option that was added later counts only when it is set."""
        values = dataclasses.asdict(self) | {"document_separator": self.separators or None}
        values["text_column"] = self.columns[0] if len(self.columns) == 1 else self.columns
        unset = [name for name in _LATER_OPTIONS if values[name] == getattr(ReadOptions, name)]
        return {name: value for name, value in values.items() if name not in unset}

    def __post_init__(self) -> None:
        if not self.columns or "" in self.separators:
            raise InputError("text_column and document_separator cannot be empty. Give a value, or leave them out.")
        for name, kind in (("file_format", FileFormat), ("document_unit", DocumentUnit), ("quoting", Quoting)):
            if getattr(self, name) not in get_args(kind):
                raise InputError(f"{name} is {getattr(self, name)!r}: choose from {', '.join(get_args(kind))}.")
        if self.max_documents is not None and self.max_documents < 1:
            raise InputError(f"max_documents is {self.max_documents}: give 1 or more, or leave it out.")


class BrokenRecord(NamedTuple):
    """A placeholder for a record that cannot be read."""

    reason: str


# A line or row number, and the value of its text column.
Record = tuple[int, object]


class MostlyEmpty(Exception):
    """A few packed bytes can hold more blank lines or empty rows than anyone would wait for."""


def check_empty(empty: int, total: int) -> None:
    if empty > _MOST_EMPTY + _EMPTY_FOR_EACH * (total - empty):
        raise MostlyEmpty(f"{empty:,} of its first {total:,} lines or rows are empty")


def lines(file: IO[str]) -> Iterator[tuple[int, str | BrokenRecord]]:
    """Numbered lines with their line ends. A line over the limit is never loaded whole."""
    number = blank = 0
    while line := file.readline(MAX_DOCUMENT_CHARS + 1):
        number += 1
        if line.isspace():
            blank += 1
            check_empty(blank, number)
        if len(line) > MAX_DOCUMENT_CHARS and not line.endswith("\n"):
            yield number, BrokenRecord(TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(1 << 20)
        else:
            yield number, line.removeprefix("\ufeff")  # Concatenated files have a byte-order mark for each part.
