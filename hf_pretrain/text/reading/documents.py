"""Read documents from files of any supported format, `datasets` objects and Hub datasets."""

import collections
import contextlib
import itertools
import logging
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias
from xml.sax.saxutils import unescape

import numpy as np

from ...errors import InputError
from ...remote.paths import AnyPath, RemotePath, as_path, is_url, stamp
from ...storage import PathLike
from .chunks import Chunk, ChunkPart, File, chunks_of
from .columns import mapping_records
from .compression import READ_ERRORS, between_ends
from .dumps import wet_records, wikiextractor_records
from .encodings import detect_encoding, encoding_hint, open_text, starts_as_ascii
from .files import Selection, find_text_files, once_each
from .formats import detect_format, format_of, has_dump_name, is_wikiextractor
from .hub_datasets import DatasetFlags, HubDataset
from .json_files import json_lines, json_records
from .layout import DESCRIPTIONS, choose_unit, is_end_mark
from .plain import plain_records, separator_pattern
from .records import (
    MAX_DOCUMENT_CHARS,
    MOST_PACKED,
    TOO_LONG,
    BrokenRecord,
    MostlyEmpty,
    NamedInput,
    ReadOptions,
    Record,
    check_empty,
    lines,
)
from .tables import arrow_records, csv_records

logger = logging.getLogger(__name__)

# A path or a URL, a folder, a glob, a dataset of rows, or a list of these.
TextInputs: TypeAlias = PathLike | RemotePath | Iterable[object]
_PathOrRows: TypeAlias = AnyPath | Iterable[object]
Document: TypeAlias = str | np.ndarray  # Text, or the ids of a row that is tokenized already.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Documents(NamedInput):
    """The texts of `inputs`, in order. After a pass, `skipped` counts what was left out, by reason.

    `inputs` is a path, a folder, a glob, a dataset of rows, or a list of these.
    """

    def __init__(
        self, inputs: TextInputs, options: ReadOptions | None = None, selection: Selection | None = None
    ) -> None:
        options = self.options = options or ReadOptions()
        selection = selection or Selection()
        self.sources: list[_PathOrRows] = []
        self._datasets: dict[_PathOrRows, HubDataset] = {}  # By their files.
        for item in inputs if isinstance(inputs, list | tuple) else [inputs]:
            if isinstance(item, dict):
                raise InputError("Got a dict, or a dataset with splits. Pass one dataset, such as dataset['train'].")
            if isinstance(item, str | os.PathLike | RemotePath):
                self.sources += find_text_files(item, selection, options)
            elif isinstance(item, HubDataset) and item.files:
                self.sources += item.files
                self._datasets |= dict.fromkeys(item.files, item)
            else:
                self.sources.append(item)
        kept = dict.fromkeys(once_each(self.files), True)
        self.sources = [one for one in self.sources if not isinstance(one, AnyPath) or kept.pop(one, False)]
        if not self.sources:
            raise InputError("No input was given. Name a file, a folder, a glob or a dataset.")
        self.skipped: collections.Counter[str] = collections.Counter()
        self._formats: dict[AnyPath, tuple[str, str]] = {}
        self._plain: dict[AnyPath, File] = {}
        self._end_token: str | None = None
        self._has_warned = False
        self._warns_of_empty: int | None = os.getpid()  # The process that may, so that no worker repeats it.
        self._warn_of_empty([path for path in self.files if path.is_file() and not path.stat().st_size])

    @classmethod
    def from_flags(cls, inputs: Sequence[str], flags: DatasetFlags) -> "Documents":
        """`flags` are those of a command: one attribute for each option, and those of a Hub dataset."""
        named = [as_path(one, flags.hub_token) if is_url(one) else one for one in inputs]
        return cls([*named, *HubDataset.from_flags(flags)], ReadOptions.from_flags(flags))

    @property
    def files(self) -> list[AnyPath]:
        return [source for source in self.sources if isinstance(source, AnyPath)]

    @property
    def names(self) -> list[str]:
        """The names of the sources without their folders, which makes them safe to publish."""
        names = ((one, _name(one)) for one in self._as_named)
        return [Path(name).name if isinstance(one, RemotePath) or os.path.exists(name) else name for one, name in names]

    def __str__(self) -> str:
        return ", ".join(map(_name, self._as_named[:3])) + ", ..." * (len(self._as_named) > 3)

    def end_documents_at(self, token: str | None) -> None:
        """Name the tokenizer's end token. The well-known ones end documents even without this."""
        unusual = None if token is None or is_end_mark(token, None) else token
        if unusual != self._end_token:
            self._end_token = unusual
            self._plain.clear()

    def options_key(self) -> dict[str, object]:
        """The options for a signature. Where "auto" chooses lines throughout, a corpus that was read by lines fits."""
        key = self.options.as_key()
        if self.options.document_unit != "auto":
            return key
        plain = [path for path in self.files if self._may_be_plain(path)]
        is_costly = self.options.max_documents and any(isinstance(path, RemotePath) for path in plain)
        if not is_costly and all(self.file(path).unit == "line" for path in plain):
            return key | {"document_unit": "line"}
        return key | {"end_token": self._end_token}

    def signature(self) -> list[object]:
        """A cache key, which changes whenever the texts may have changed."""
        key: list[object] = [[_signature(source) for source in self.sources], self.options_key()]
        # These are part of the key only where they apply, so that other stored corpora keep theirs.
        local = {path: self._format(path) for path in self.files if isinstance(path, Path)}
        corrected = [kind for assumed, kind in local.values() if kind != assumed]
        if any(is_wikiextractor(path, kind) for path, (_, kind) in local.items()):
            corrected.append("unescaped")
        return [*key, corrected] if corrected else key

    def __iter__(self) -> Iterator[str]:
        self.skipped.clear()
        for document in self.read(self._whole(slice(None)), self.skipped):
            if not isinstance(document, str):
                raise InputError(
                    f"{self} holds token ids, and here its text is needed. Name the tokenizer that made them with "
                    "--tokenizer_name, and leave out the flags that learn from text."
                )
            yield document

    def chunks(self, part: slice) -> Iterator[Chunk]:
        """A `part` of the sources, divided for several readers."""
        if self.options.max_documents is not None:
            yield self._whole(slice(None))
            return
        with explain_read_errors(self):
            yield from chunks_of(self._whole(part).sources, self.options)

    def read(self, chunk: Chunk, skipped: collections.Counter[str]) -> Iterator[Document]:
        documents = (document for source in chunk.sources for document in self._documents(source, skipped))
        return itertools.islice(documents, self.options.max_documents)

    def file(self, path: AnyPath) -> File:
        """With all that is decided for each file. Only its own start is read for that."""
        if (kind := self._format(path)[1]) != "text":
            return File(path, kind)
        if path not in self._plain:
            with explain_read_errors(path):
                self._plain[path] = self._plain_file(path)
        return self._plain[path]

    def _plain_file(self, path: AnyPath) -> File:
        options = self.options
        if options.document_unit != "auto":
            return File(path, "text", unit=options.document_unit)
        if options.separators:
            return File(path, "text")
        encoding = options.encoding or (None if starts_as_ascii(path) else detect_encoding(path))
        with open_text(path, encoding or "utf_8") as text:
            return File(path, "text", encoding=encoding, unit=choose_unit(path, text, self._end_token))

    def snapped(self, file: File) -> File:
        """With a `span` of whole documents, where these have several lines: those that follow an end in its span."""
        if file.span is None or file.format != "text" or file.unit == "line":
            return file

        def is_end(line: bytes) -> bool:
            text = line.decode(file.encoding or "utf_8", "replace")
            return is_end_mark(text, self._end_token) or (file.unit == "block" and not text.strip())

        with explain_read_errors(file.path):
            return file._replace(span=between_ends(file.path, *file.span, is_end))

    def _may_be_plain(self, path: AnyPath) -> bool:
        kind = self.options.file_format
        return (format_of(path) if kind == "auto" else kind) in ("text", None)

    @property
    def _as_named(self) -> list[_PathOrRows]:
        """A dataset stands for all its files."""
        rest = [one for one in self.sources if not isinstance(one, AnyPath) or one not in self._datasets]
        return [*rest, *dict.fromkeys(self._datasets.values())]

    def _whole(self, part: slice) -> Chunk:
        """With `max_documents` most files may never be read, so each is looked at only when its turn comes."""
        sources, is_lazy = self.sources[part], self.options.max_documents is not None
        self.warn_about_guesses([one for one in sources if isinstance(one, AnyPath)][: 3 if is_lazy else None])
        return Chunk([self.file(one) if isinstance(one, AnyPath) and not is_lazy else one for one in sources], None)

    def _format(self, path: AnyPath) -> tuple[str, str]:
        if path not in self._formats:
            with explain_read_errors(path):
                self._formats[path] = detect_format(path, self.options)
        return self._formats[path]

    def warn_about_guesses(self, paths: Sequence[AnyPath]) -> None:
        """Only the first call does."""
        if self._has_warned:
            return
        options, kinds, self._has_warned = self.options, {path: self._format(path)[1] for path in paths}, True
        guessed = [(path, kind) for path, kind in kinds.items() if kind != format_of(path)]
        guessed = [(path, kind) for path, kind in guessed if not has_dump_name(path)]
        if guessed and options.file_format == "auto":
            path, kind = guessed[0]
            more = f" (and {len(guessed) - 1} more files by their content)" * (len(guessed) > 1)
            logger.warning("Reading %s as %s%s. If that is wrong, pass --file_format.", path, kind, more)
        plain = [self.file(path) for path, kind in kinds.items() if kind == "text"]
        if plain and options.document_unit == "auto" and not options.separators:
            rest = ", and each other file by its own start" if len(paths) < len(self.files) else ""
            logger.info("Reading %s%s. --document_unit chooses otherwise.", _describe_units(plain), rest)

    def _warn_of_empty(self, names: Sequence[object]) -> None:
        if names and len(self.sources) > 1 and self._warns_of_empty == os.getpid():
            self._warns_of_empty = None
            more = f", and neither do {len(names) - 1:,} more file(s)" if len(names) > 1 else ""
            logger.warning("%s holds no text%s. If it should, export it again.", names[0], more)

    def _documents(self, source: ChunkPart, skipped: collections.Counter[str]) -> Iterator[Document]:
        source = self.file(source) if isinstance(source, AnyPath) else source
        source = self.snapped(source) if isinstance(source, File) else source
        unescapes = isinstance(source, File) and is_wikiextractor(source.path, source.format)
        name = source.path if isinstance(source, File) else _name(source)
        marks = separator_pattern(self.options.separators) if self.options.separators else None
        most = (
            max(MAX_DOCUMENT_CHARS, MOST_PACKED * source.path.stat().st_size) if isinstance(source, File) else math.inf
        )
        size = empty = 0
        with explain_read_errors(name):
            for count, (number, value) in enumerate(self._records(source), 1):
                document = _checked(unescape(value) if unescapes and isinstance(value, str) else value)
                if isinstance(document, BrokenRecord):
                    if not self.options.skip_broken:
                        raise InputError(
                            f"{name}, {_place(source, number)}: {document.reason}. "
                            "Fix it, or pass --skip_broken to leave such records out."
                        )
                    skipped["broken"] += 1
                elif not len(document):
                    skipped["empty"] += 1
                    empty += 1
                    check_empty(empty, count)
                elif (size := size + len(document)) > most:
                    raise InputError(
                        f"{name} unpacks to over {MOST_PACKED:,} times its size, so it repeats the same text. Check "
                        "how it was made. To train on it all the same, unpack it."
                    )
                elif marks and isinstance(document, str) and marks.search(document):
                    yield from (part.strip("\n ") for part in marks.split(document) if part.strip())
                else:
                    yield document
        if not size and not (isinstance(source, File) and source.span):
            self._warn_of_empty([name])

    def _records(self, source: File | Iterable[object]) -> Iterator[Record]:
        options = self.options
        if not isinstance(source, File):
            yield from mapping_records(_name(source), enumerate(source, 1), options)
            return
        path, kind, span, encoding = source.path, source.format, source.span, source.encoding or options.encoding
        if kind in ("parquet", "arrow"):
            yield from arrow_records(path, options, parquet=kind == "parquet", groups=range(*span) if span else None)
        elif kind in ("csv", "tsv"):
            yield from csv_records(path, options, usual_delimiter="," if kind == "csv" else "\t")
        elif kind == "wet":
            yield from wet_records(path)
        elif kind in ("json", "jsonl") and not span:
            yield from json_records(path, encoding, options, named_lines=kind == "jsonl")
        else:
            with open_text(path, encoding, span) as file:
                if kind == "text":
                    yield from plain_records(file, options, source.unit, self._end_token)
                elif kind == "wikiextractor":
                    yield from wikiextractor_records(file)
                else:
                    yield from mapping_records(path, json_lines(file), options, source.column)


@contextlib.contextmanager
def explain_read_errors(name: object) -> Iterator[None]:
    try:
        yield
    except MostlyEmpty as error:
        raise InputError(f"Cannot read {name}: {error}. Remove those, and check --text_column.") from None
    except READ_ERRORS as error:
        advice = "Check that the whole file is there and is readable."
        if "ictionary" in str(error):
            advice = "It was packed with a dictionary: unpack it with `zstd -d -D`."
        elif "Not a gzipped" in str(error):
            advice = "Other bytes follow the packed data: unpack it with `gunzip`."
        raise InputError(f"Cannot read {name}: {error}. {advice}") from error


def _describe_units(files: Sequence[File]) -> str:
    by_unit = collections.defaultdict(list)
    for file in files:
        by_unit[file.unit].append(file.path)
    return "; ".join(
        f"{first}{f' and {len(rest):,} more' if rest else ''} with {DESCRIPTIONS[unit]}"
        for unit, (first, *rest) in by_unit.items()
    )


def _place(source: ChunkPart, number: int) -> str:
    if not isinstance(source, File) or source.format in ("parquet", "arrow", "wet"):
        return f"row {number}"
    if source.span and source.span[0]:
        with open_text(source.path, source.encoding, (0, source.span[0])) as before:
            number += sum(1 for _ in lines(before))
    return f"line {number}"


def _checked(value: object) -> Document | BrokenRecord:
    """A record's text, which is empty if it has none."""
    if isinstance(value, BrokenRecord) or (isinstance(value, np.ndarray) and value.dtype.kind in "iu"):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str):
        return BrokenRecord(f"the text is of type {type(value).__name__}, not a string (is --text_column right?)")
    if len(value) > MAX_DOCUMENT_CHARS:
        return BrokenRecord(TOO_LONG)
    if "\0" in value:
        return BrokenRecord(f"it holds NUL bytes, so it is binary{encoding_hint(value)}")
    if not value.isascii() and (found := _SURROGATE.search(value)):
        if "\udc80" <= found[0] <= "\udcff":
            return BrokenRecord(f"it holds bytes that are not text{encoding_hint(value)}")
        return BrokenRecord(f"it holds {found[0]!a}, half of a surrogate pair, as when an emoji is cut in two")
    if "\r" in value:
        value = value.replace("\r\n", "\n").replace("\r", "\n")
    return "" if value.isspace() else value


def _name(source: _PathOrRows) -> str:
    return str(source) if isinstance(source, AnyPath | NamedInput) else f"a {type(source).__name__}"


def _signature(source: _PathOrRows) -> object:
    if isinstance(source, AnyPath):
        return [str(source.resolve()), *stamp(source)]
    if isinstance(source, HubDataset):
        local = Path(source.name)
        version = source.commit or source.revision
        return [str(source), [_signature(path) for path in sorted(local.rglob("*"))] if local.is_dir() else version]
    from datasets.fingerprint import Hasher

    if isinstance(source, Iterator):  # Hashing an iterator would consume it.
        return uuid.uuid4().hex
    return getattr(source, "_fingerprint", None) or Hasher.hash(source)
