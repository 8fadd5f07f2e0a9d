"""CSV and TSV as spreadsheets save them, Parquet and Arrow."""

import collections
import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ...errors import InputError
from ...remote.paths import AnyPath, stamp, will_read
from .columns import find_column, find_name, is_text_name, mapping_records, no_column
from .compression import open_bytes
from .encodings import open_text
from .records import MAX_DOCUMENT_CHARS, MOST_PACKED, TOO_LONG, BrokenRecord, ReadOptions, Record, lines

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_ROWS = 256
_HIGH_RATIO, _MOST_UNPACKED = 100, 1 << 27
_ROWS_SEARCHED = 50
_NO_DELIMITER = "\x1f"
_NUMERIC = re.compile(r"[-+\d\s.,:/%TZ]*")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def csv_records(path: AnyPath, options: ReadOptions, *, usual_delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    with open_text(path, options.encoding) as file:
        remaining = _checked_lines(path, file)
        sample = list(itertools.islice(remaining, _ROWS_SEARCHED))
        if not "".join(sample).strip():
            return
        header = _find_header(path, sample, options, usual_delimiter)
        dialect = _dialect(header, sample[header.line :], usual_delimiter, options.quoting)
        rows = [row for row in csv.reader(sample[header.line :], **dialect) if "".join(row).strip()]
        columns = [_column(path, header, rows, name) for name in options.columns]
        # Some programs end every row with a delimiter.
        widest = max(len(header.cells), min(map(len, rows), default=0) if len(rows) > 1 else 0)
        quoting_is_unclear = options.quoting == "auto" and header.delimiter == "\t"

        body = _Lines(itertools.chain(sample[header.line :], remaining))
        reader, number = csv.reader(body, strict=True, **dialect), header.line + 1
        while True:
            value: str | BrokenRecord | None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                quotes = f"its quotes do not pair up ({error}); if quotes are plain text here, pass --quoting none"
                value = BrokenRecord(TOO_LONG if "field limit" in str(error) else quotes)
            else:
                value = _cell(cells, header, columns, widest)
                if quoting_is_unclear and any("\n" in cell and "\t" in cell for cell in cells):
                    value = BrokenRecord(
                        "its quotes enclose several rows, or one text; choose with --quoting none or excel"
                    )
            yield number, value
            number += body.consume(first_only=isinstance(value, BrokenRecord))


class _Lines:
    """Lines for the CSV reader. A stray quote swallows the lines after it, so those can be read again."""

    def __init__(self, source: Iterator[str]) -> None:
        self._source, self._replay = source, collections.deque[str]()
        self._taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        self._taken.append(self._replay.popleft() if self._replay else next(self._source))
        return self._taken[-1]

    def consume(self, first_only: bool) -> int:
        """Discard the lines of the current record, or only its first line. Returns how many were discarded."""
        taken, self._taken = self._taken, []
        if first_only:
            self._replay.extendleft(reversed(taken[1:]))
        return 1 if first_only else len(taken)


def _cell(cells: list[str], header: _Header, columns: list[int], widest: int) -> str | BrokenRecord | None:
    if not "".join(cells).strip() or cells == header.cells:
        return None
    if not max(columns) < len(cells) <= widest or "".join(cells[len(header.cells) :]).strip():
        reason = f"it has {len(cells)} cells where the header has {len(header.cells)}"
        return BrokenRecord(f"{reason}; a text that holds {header.delimiter!r} or a line end needs quotes")
    return "\n".join(filter(None, (cells[column] for column in columns)))


def _checked_lines(path: AnyPath, file: IO[str]) -> Iterator[str]:
    for number, line in lines(file):
        if isinstance(line, BrokenRecord):
            raise InputError(f"{path}, line {number}: {line.reason}.")
        yield line


def _find_header(path: AnyPath, sample: list[str], options: ReadOptions, usual: str) -> _Header:
    """The first line that names the text column. Lines above it are titles."""
    given = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter)
    if given is not None and len(given) != 1:
        raise InputError(f"--delimiter {given!r} is not one character. For a tab, write: tab")
    delimiters = [given] if given else list(dict.fromkeys([usual, ",", ";", "\t", "|"]))
    readings = [
        [_Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), [])) for delimiter in delimiters]
        for number, line in enumerate(sample, 1)
    ]
    for candidates in readings:
        named = [one for one in candidates if any(is_text_name(cell, options.columns) for cell in one.cells)]
        split = [one for one in named if len(one.cells) > 1]
        if len(split) > 1:
            raise InputError(
                f"{path}, line {split[0].line}: the header splits at both {split[0].delimiter!r} and "
                f"{split[1].delimiter!r}. Choose one with --delimiter."
            )
        if split and _continues_a_table(split[0], sample):
            break  # A cell that happens to say "text".
        if named and not split and _has_text_above(named[0], sample):
            raise InputError(
                f"{path}, line {named[0].line}: {named[0].cells[0]!r} may be the header of its one column, or a row "
                "like those above it. Put the header on line 1, or pass --file_format text if there is none."
            )
        if named:
            return split[0] if split else named[0]._replace(delimiter=given or _NO_DELIMITER)
    return max((one for candidates in readings[:5] for one in candidates), key=lambda one: len(one.cells))


def _has_text_above(row: _Header, sample: list[str]) -> bool:
    """With one column, a title looks like any row, unless a blank line sets it apart."""
    above = [line.strip(' \t\n,;"') for line in sample[: row.line - 1] if not line.startswith("sep=")]
    return bool(above and above[-1]) or sum(map(bool, above)) > 2


def _continues_a_table(row: _Header, sample: list[str]) -> bool:
    above = next(csv.reader(sample[max(row.line - 2, 0) : row.line - 1], delimiter=row.delimiter), [])
    return sum(map(bool, above)) >= max(sum(map(bool, row.cells)), 2)


def _dialect(header: _Header, body: list[str], usual: str, quoting: str) -> dict[str, Any]:
    """Programs write TSV with no quoting, spreadsheets with. A quote that closes inside a cell means no quoting."""
    dialect: dict[str, Any] = {"delimiter": header.delimiter}
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        dialect["skipinitialspace"] = True
    if quoting == "none":
        dialect["quoting"] = csv.QUOTE_NONE
    elif quoting == "auto" and "\t" in (header.delimiter, usual):
        try:
            list(csv.reader(body, strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _column(path: AnyPath, header: _Header, rows: list[list[str]], wanted: str) -> int:
    textual = [
        name
        for index, name in enumerate(header.cells)
        if is_text_name(name, [wanted]) or any(not _NUMERIC.fullmatch(row[index]) for row in rows if index < len(row))
    ]
    name = find_name(wanted, header.cells, textual)
    if name is None:
        first = itertools.zip_longest(header.cells, rows[0][: len(header.cells)] if rows else [], fillvalue="")
        raise no_column(path, {name: cell if name in textual else 0 for name, cell in first}, [wanted])
    if header.cells.count(name) > 1:
        raise InputError(f"{path}, line {header.line}: two columns are named {name!r}. Rename one of them.")
    return header.cells.index(name)


class RowGroup(NamedTuple):
    rows: int
    packed: int  # In bytes, of all its columns.
    unpacked: int


@functools.lru_cache(maxsize=256)
def _row_groups(path: AnyPath, version: object) -> list[RowGroup]:
    import pyarrow.parquet as pq

    with open_bytes(path) as file, _arrow_errors(path, "Parquet"):
        metadata = pq.read_metadata(file)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [RowGroup(group.num_rows, *_sizes(group, range(group.num_columns))) for group in groups]


def row_groups(path: AnyPath) -> list[RowGroup]:
    return _row_groups(path, stamp(path))


def text_bytes(path: AnyPath, options: ReadOptions, groups: range) -> int:
    """What a Parquet file states of the size of its text columns. A text that it repeats may count only once."""
    import pyarrow.parquet as pq

    with open_bytes(path) as file, _arrow_errors(path, "Parquet"):
        metadata = pq.read_metadata(file)
    columns = _columns_named(metadata, _columns_to_read(metadata.schema.to_arrow_schema(), options))
    return sum(_sizes(metadata.row_group(group), columns)[1] for group in groups)


def _columns_to_read(schema: "pa.Schema", options: ReadOptions) -> list[str]:
    """If none holds the text, all of them, for the error message."""
    column = find_column({field.name: _blank(field.type) for field in schema}, options.columns)
    return list(dict.fromkeys(keys[0] for keys in column)) if column else schema.names


def _sizes(group: "pq.RowGroupMetaData", columns: Iterable[int]) -> tuple[int, int]:
    chunks = list(map(group.column, columns))
    return sum(one.total_compressed_size for one in chunks), sum(one.total_uncompressed_size for one in chunks)


def _bytes_of(chunk: "pq.ColumnChunkMetaData") -> range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _columns_named(metadata: "pq.FileMetaData", names: list[str]) -> list[int]:
    """Their numbers, with those of the columns that are nested in them."""
    paths = (metadata.schema.column(number).path for number in range(metadata.num_columns))
    nested = tuple(f"{name}." for name in names)
    return [number for number, path in enumerate(paths) if path in names or path.startswith(nested)]


def _parquet_batches(
    path: AnyPath, table: "pq.ParquetFile", group: int, names: list[str]
) -> Iterator["pa.RecordBatch"]:
    """A tiny file can unpack to gigabytes. It is refused as soon as that shows, before any of its text is used."""
    metadata, own = table.metadata, table.metadata.row_group(group)
    columns = _columns_named(metadata, names)
    packed, unpacked = _sizes(own, columns)
    values = max((own.column(number).num_values for number in columns), default=0)
    is_bomb = unpacked > max(_MOST_UNPACKED, MOST_PACKED * packed)
    if is_bomb or max(unpacked / 4, values) > MAX_DOCUMENT_CHARS * max(own.num_rows, 1):
        raise _too_packed(path, packed, max(unpacked, values))
    # The metadata counts a dictionary's text once, though every row of a batch may repeat it.
    dictionary = sum(own.column(number).data_page_offset - _bytes_of(own.column(number)).start for number in columns)
    longest = max(dictionary * unpacked // max(packed, 1), 1)
    rows_per_batch = 1 if unpacked > _HIGH_RATIO * packed else min(max(_MOST_UNPACKED // longest, 1), _BATCH_ROWS)
    stored = path.stat().st_size
    size = rows = 0
    for batch in table.iter_batches(rows_per_batch, [group], names, use_threads=False):
        size += batch.nbytes
        rows += len(batch)
        expected = size * metadata.num_rows // max(rows, 1)
        is_repeating = size > 2 * unpacked or unpacked > MOST_PACKED * packed
        if is_repeating and expected > max(_MOST_UNPACKED, MOST_PACKED * stored):
            raise _too_packed(path, stored, expected)
        yield batch


def _too_packed(path: AnyPath, packed: int, unpacked: int) -> InputError:
    return InputError(
        f"{path} has {packed:,} bytes that unpack to {unpacked:,} or so. The limits are {MAX_DOCUMENT_CHARS:,} "
        f"characters in a document, and {MOST_PACKED:,} times the packed size above {_MOST_UNPACKED >> 20} MB. Write "
        "it again, with shorter rows and no repeated ones."
    )


def arrow_records(
    path: AnyPath, options: ReadOptions, *, parquet: bool, groups: range | None = None
) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        random_access = file.read(6) == b"ARROW1"
    first = 1
    batches: Iterable[pa.RecordBatch]
    with open_bytes(path) as file, _arrow_errors(path, "Parquet" if parquet else "Arrow"):
        if parquet:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
            groups, names = groups or range(table.num_row_groups), _columns_to_read(schema, options)
            columns = _columns_named(table.metadata, names)
            chunks = (table.metadata.row_group(group).column(number) for group in groups for number in columns)
            will_read(file, map(_bytes_of, chunks), at_once=len(columns))
            batches = (batch for group in groups for batch in _parquet_batches(path, table, group, names))
            first += sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
        elif random_access:
            table = pa.ipc.open_file(file)
            schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
        else:
            stream = pa.ipc.open_stream(file)
            schema, batches = stream.schema, stream
        names, blank = _columns_to_read(schema, options), {field.name: _blank(field.type) for field in schema}
        slices = (batch.select(names)[at : at + 256] for batch in batches for at in range(0, len(batch), 256))
        rows = enumerate(itertools.chain.from_iterable(rows.to_pylist() for rows in slices), first)
        if (column := find_column(blank, options.columns)) is None:
            raise no_column(path, next(rows, (0, blank))[1], options.columns)
        yield from mapping_records(path, rows, options, column)


def _blank(kind: "pa.DataType") -> object:
    """A value with the structure of this type."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return {field.name: _blank(field.type) for field in kind}
    if hasattr(kind, "value_field"):
        return [_blank(kind.value_type)]
    return "" if "string" in str(kind) else 0


@contextlib.contextmanager
def _arrow_errors(path: AnyPath, kind: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole {kind} file ({error}). Copy or export it again.") from error
