"""Plain text, in which a document is a line, a block, the file, or what lies between two marks."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from .encodings import has_bad_bytes
from .layout import Unit, is_end_mark
from .records import MAX_DOCUMENT_CHARS, TOO_LONG, BrokenRecord, ReadOptions, Record, lines

_Line = tuple[int, str | BrokenRecord]
_PART_CHARS = 1 << 22  # More than War and Peace.


def plain_records(file: IO[str], options: ReadOptions, unit: Unit, end_token: str | None) -> Iterator[Record]:
    """`unit` is the one in the `options`, or what "auto" has chosen. Only then do end tokens count."""
    is_chosen = options.document_unit == "auto"
    if options.separators and unit != "block":
        yield from _between_marks(lines(file), separator_pattern(options.separators))
    elif unit == "line":
        for number, line in lines(file):
            if isinstance(line, BrokenRecord):
                yield number, line
            elif not (is_chosen and is_end_mark(line, end_token)):
                yield number, line.rstrip(" \t\n")
    elif is_chosen:
        yield from _running_text(lines(file), unit, end_token)
    elif unit == "file":
        text = file.read(MAX_DOCUMENT_CHARS + 1)
        yield 1, BrokenRecord(TOO_LONG) if len(text) > MAX_DOCUMENT_CHARS else text.removeprefix("\ufeff").strip("\n")
    else:
        for blank, block in itertools.groupby(lines(file), lambda item: not str(item[1]).strip()):
            if not blank:
                yield join_lines(block)


def _running_text(numbered: Iterator[_Line], unit: Unit, end_token: str | None) -> Iterator[Record]:
    """Text that never ends a document, such as a library in one file, is cut into parts, at a blank line if it can."""
    parts: list[str] = []
    first = size = 0
    for number, line in numbered:
        if isinstance(line, BrokenRecord) or has_bad_bytes(line):  # It is named or skipped alone, not with its book.
            yield number, line
            continue
        is_blank = not line.strip()
        is_end = is_end_mark(line, end_token) or (is_blank and (unit == "block" or size > _PART_CHARS))
        if parts and (is_end or size > 2 * _PART_CHARS):
            yield first, "".join(parts).rstrip()
            parts, size = [], 0
        if not is_end and (parts or not is_blank):
            first = first if parts else number
            is_hard_break = line.endswith("  \n")  # In Markdown.
            parts.append(line if is_hard_break else line.rstrip(" \t\n") + "\n")
            size += len(line)
    if parts:
        yield first, "".join(parts).rstrip()


def separator_pattern(marks: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))


def join_lines(block: Iterable[_Line]) -> tuple[int, str | BrokenRecord]:
    parts: list[str] = []
    first = size = 0
    for number, line in block:
        first, size = first or number, size + len(line)
        if isinstance(line, BrokenRecord) or size > MAX_DOCUMENT_CHARS:
            return first, BrokenRecord(TOO_LONG)
        parts.append(line)
    return first, "".join(parts).removesuffix("\n")


def _between_marks(numbered: Iterator[_Line], marks: re.Pattern[str]) -> Iterator[Record]:
    def pieces() -> Iterator[tuple[int, _Line]]:
        document = 0
        for number, line in numbered:
            for index, piece in enumerate([line] if isinstance(line, BrokenRecord) else marks.split(line)):
                document += index > 0
                yield document, (number, piece)

    for _, group in itertools.groupby(pieces(), lambda item: item[0]):
        number, text = join_lines(line for _, line in group)
        if isinstance(text, BrokenRecord) or text.strip():
            yield number, text if isinstance(text, BrokenRecord) else text.strip("\n ")
