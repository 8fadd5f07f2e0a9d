"""Dumps that put a header before each document: WikiExtractor's tags, and Common Crawl's WET files."""

import itertools
from collections.abc import Iterator
from typing import IO

from ...errors import InputError
from ...remote.paths import AnyPath
from .compression import open_bytes
from .plain import join_lines
from .records import MAX_DOCUMENT_CHARS, TOO_LONG, BrokenRecord, Record, lines


def wikiextractor_records(file: IO[str]) -> Iterator[Record]:
    """An article, with its title as the first line. Not an XML parser: the text between the tags is not escaped."""
    numbered = lines(file)
    closed = False

    def article() -> Iterator[tuple[int, str | BrokenRecord]]:
        nonlocal closed
        for number, line in numbered:
            if closed := isinstance(line, str) and line.rstrip() == "</doc>":
                return
            yield number, line

    for number, line in numbered:
        if isinstance(line, str) and line.startswith("<doc "):
            closed, rest = False, article()
            text = join_lines(rest)[1]
            for _ in rest:  # What is left of one that is too long.
                pass
            if isinstance(text, str) and (not closed or "\n<doc id=" in text):
                text = BrokenRecord("its <doc> is never closed, so the file was probably cut short")
            yield number, text.strip("\n") if isinstance(text, str) else text
        elif str(line).strip():
            yield number, BrokenRecord("it lies outside any <doc>")


def wet_records(path: AnyPath) -> Iterator[Record]:
    from warcio import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    numbers = itertools.count(1)
    with open_bytes(path) as file:
        try:
            for record in ArchiveIterator(file):
                if record.rec_type in ("response", "request"):
                    raise InputError(
                        f"{path} is a WARC file of raw pages. Use its WET file, or extract the text first."
                    )
                if record.rec_type != "conversion":
                    continue
                if (record.length or 0) > 4 * MAX_DOCUMENT_CHARS:
                    yield next(numbers), BrokenRecord(TOO_LONG)
                elif len(data := record.content_stream().read()) != record.length:
                    yield next(numbers), BrokenRecord("it is shorter than its header says, so the file was cut short")
                else:
                    yield next(numbers), data.decode(errors="surrogateescape").strip("\r\n")
        except ArchiveLoadFailed as error:
            raise InputError(f"{path} is not a whole WET file ({error}). Download it again.") from error
