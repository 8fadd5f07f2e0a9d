"""Stream text through the readers of `prepare`, so that both give the same documents."""

import bisect
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ...remote.paths import AnyPath
from ...remote.retries import Unreachable
from ...text.reading.chunks import Chunk, File, as_lines, may_have_lines
from ...text.reading.compression import is_compressed, line_range, open_lines, unpack_start, watching_files
from ...text.reading.documents import Document, Documents, explain_read_errors
from ...text.reading.encodings import detect_encoding, is_ascii_text
from ...text.reading.formats import format_of, unpacked
from ...text.reading.tables import row_groups, text_bytes
from ..prepare.batches import BatchEncoder, batches_of
from ..prepare.shards import Tokenized
from .sources import Counts, Encode, StreamSource, first_documents, size_of
from .stretches import Stretch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HEAD = 1 << 17
_WEIGHED_BYTES, _MOST_UNPACKED = 1 << 18, 1 << 24  # Of a compressed file. The order of stored runs depends on them.
_LEAST_DEPTH, _MOST_DEPTH = 1 << 21, 1 << 25  # The text by which a file is measured, if it must be read from its start.
_SMALL_CORPUS = 1 << 19  # It is done before tokie has even loaded.


class TextSource(StreamSource):
    """Plain text and JSON Lines are read by ranges of bytes, Parquet by row groups, and the rest from the start."""

    def __init__(self, documents: Documents, segments: bool = True) -> None:
        sizes = {path: path.stat().st_size for path in documents.files}
        options = dataclasses.replace(documents.options, skip_broken=False)  # A resume may add it: no order changes.
        super().__init__(str(documents), sizes, [options.as_key(), True, segments])  # Stored runs have this very key.
        self._documents, self.is_segmented = documents, segments
        self._divisible: dict[AnyPath, File | None] = {}
        self._encodings: dict[AnyPath, str] = {}
        self._largest = {_kind(path): path for path in sorted(sizes, key=sizes.__getitem__)}
        documents.warn_about_guesses(documents.files[:3])

    def unit(self, path: AnyPath) -> int:
        """The largest file of each kind stands for all."""
        largest = self._largest[_kind(path)]
        if (file := self._divided(largest)) is None:
            return self.sizes[largest]
        return self.sizes[largest] // max(len(row_groups(largest)), 1) if file.format == "parquet" else 1

    def read(self, stretch: Stretch, skipped: Counts) -> Iterator[Document]:
        for file in self._parts(stretch):
            yield from self._documents.read(Chunk([self._with_encoding(file)], None), skipped)

    def weight(self, stretch: Stretch) -> int:
        if not (parts := self._parts(stretch)):
            return 0
        first, stored = parts[0], sum(map(self._stored, parts))
        with explain_read_errors(first.path):
            if is_compressed(first.path):
                size = self._size_by_start(first)
            elif first.format == "parquet":
                size = sum(group.unpacked for group in row_groups(first.path)[slice(*first.span or (0, None))])
            else:
                size = self._stored(first)
        return round(size * stored / self._stored(first) if size else stored)

    def is_divisible(self, path: AnyPath) -> bool:
        return self._divided(path) is not None

    def stored(self, stretch: Stretch) -> float:
        def taken(file: File) -> float:
            if not file.span or file.format == "parquet":
                return self._stored(file)
            with explain_read_errors(file.path), file.path.open("rb") as opened:
                return len(line_range(opened, *file.span, self.sizes[file.path]))

        return sum(map(taken, self._parts(stretch)))

    def measure(self, stretch: Stretch, depth: int) -> float:
        depth = min(max(depth, _LEAST_DEPTH), _MOST_DEPTH)
        return sum(self._size(file, depth) for file in self._parts(stretch))

    def encoder(self, tokenizer: "PreTrainedTokenizerBase") -> Encode:
        encode = BatchEncoder(tokenizer, surveys=False, segments=self.is_segmented)
        head = self.read(Stretch(tuple(self.sizes)[:3]), Counts())
        first = next(batches_of(_until_broken(head)), [])
        encode.rows_are_packed = encode.look_packed(first)
        if sum(self.sizes.values()) > _SMALL_CORPUS:
            encode.try_tokie(first)

        def tokenized(batch: Sequence[Document], counts: Counts) -> Tokenized:
            counts.update((encoded := encode(batch, Counts())).counts)
            return encoded.documents

        return tokenized

    def _parts(self, stretch: Stretch) -> list[File]:
        if stretch.stop is None or (file := self._divided(stretch.files[0])) is None:
            return [] if stretch.start else list(map(self._documents.file, stretch.files))
        if file.format != "parquet":
            span = stretch.start, min(stretch.stop, self.sizes[file.path])
            return [self._documents.snapped(file._replace(span=span))]
        firsts = list(itertools.accumulate((group.packed for group in row_groups(file.path)), initial=0))[:-1]
        first, last = (bisect.bisect_left(firsts, edge) for edge in (stretch.start, stretch.stop))
        return [file._replace(span=(first, last))] * (first < last)

    def _divided(self, path: AnyPath) -> File | None:
        """The file, ready for a span. None if it must be read from its start."""
        if path not in self._divisible:
            with explain_read_errors(path):
                self._divisible[path] = None if is_compressed(path) else self._examine(self._documents.file(path))
        return self._divisible[path]

    def _examine(self, file: File) -> File | None:
        options = self._documents.options
        if file.format == "parquet" or not may_have_lines(file, options):
            return file if file.format == "parquet" else None
        with file.path.open("rb") as opened:
            head = opened.read(_HEAD)
        if b"\n" not in head.strip() and b'"' in head and self.sizes[file.path] <= 1 << 20:  # Perhaps {"data": [...]}.
            return None
        # Detection reads on until something is not ASCII. That can wait for a stretch that needs it.
        is_open = not options.encoding and is_ascii_text(head)
        by_lines = as_lines(file._replace(encoding="utf_8" if is_open else self._encoding(file.path)), options)
        return by_lines._replace(encoding=None) if by_lines and is_open else by_lines

    def _with_encoding(self, file: File) -> File:
        if file.encoding or not file.span or file.format == "parquet":
            return file
        with explain_read_errors(file.path), open_lines(file.path, *file.span) as lines:
            is_ascii = all(block.isascii() for block in iter(lambda: lines.read(_HEAD), b""))
            return file._replace(encoding="utf_8" if is_ascii else self._encoding(file.path))

    def _encoding(self, path: AnyPath) -> str:
        if path not in self._encodings:
            self._encodings[path] = self._documents.options.encoding or detect_encoding(path)
        return self._encodings[path]

    def _stored(self, file: File) -> float:
        if file.span is None or file.format != "parquet":
            return file.span[1] - file.span[0] if file.span else self.sizes[file.path]
        packed = [group.packed for group in row_groups(file.path)]
        return self.sizes[file.path] * sum(packed[slice(*file.span)]) / max(sum(packed), 1)

    def _size(self, file: File, depth: int) -> float:
        skipped = Counts()
        documents = _until_broken(self._documents.read(Chunk([self._with_encoding(file)], None), skipped))
        if file.format != "parquet":
            return sum(map(size_of, documents)) if file.span else self._size_by_position(file, documents, depth)
        read = first_documents(documents, depth)
        size = sum(map(size_of, read))
        if next(documents, None) is None:
            return size
        groups = range(len(row_groups(file.path)))[slice(*file.span or (0, None))]
        # The first rows may be unlike the rest. But ids, and text that repeats, take fewer bytes than they stand for.
        if isinstance(read[0], str) and (stated := text_bytes(file.path, self._documents.options, groups)) > size:
            return stated
        return size * sum(row_groups(file.path)[group].rows for group in groups) / (len(read) + skipped.total())

    def _size_by_position(self, file: File, documents: Iterator[Document], depth: int) -> float:
        """A reader asks for more bytes when it has used up the last ones. At that moment, its position is exact."""
        size = position = 0
        with watching_files() as opened:
            for document in documents:
                now = max((one.tell() for one in opened if not one.closed), default=0)
                if size > depth and 0 < position < now:
                    return size * self.sizes[file.path] / position
                size += size_of(document)
                position = now
        return size

    def _size_by_start(self, file: File) -> float:
        """By the documents in its first bytes. A reader's position would depend on the library's version."""
        count, options = min(_WEIGHED_BYTES, self.sizes[file.path]), self._documents.options
        with tempfile.TemporaryDirectory() as folder:
            start = Path(folder, unpacked(file.path).name)
            start.write_bytes(unpack_start(file.path, count, _MOST_UNPACKED))
            encoding = options.encoding or detect_encoding(start)
            documents = Documents([()], dataclasses.replace(options, encoding=encoding, skip_broken=True))
            read = documents.read(Chunk([file._replace(path=start)], None), Counts())
            return sum(map(size_of, _until_broken(read))) * self.sizes[file.path] / max(count, 1)


def _kind(path: AnyPath) -> tuple[str | None, bool]:
    return format_of(path), unpacked(path) != path


def _until_broken(documents: Iterator[Document]) -> Iterator[Document]:
    """For an estimate. A broken record is reported when training comes to it."""
    try:
        yield from documents
    except Unreachable:
        raise
    except InputError:
        return
