"""Sample documents from several places in the input, and estimate what share of the input they are."""

import collections
from collections.abc import Iterator, Sized

from ...arithmetic import ceil_div
from .chunks import Chunk, File
from .compression import watching_files
from .documents import Document, Documents
from .tables import row_groups

_PLACES = 4


def sample_of(documents: Documents, characters: int) -> tuple[list[Document], float | None]:
    """About `characters` of documents, or all. The share is None if the input has no known length."""
    chunks = list(documents.chunks(slice(None)))
    chosen = chunks[:: ceil_div(len(chunks), _PLACES)]
    sample: list[Document] = []
    share: float | None = 0.0
    total = sum(chunk.size or 0 for chunk in chunks)
    for chunk in chosen:
        read, own = _start_of(documents, chunk, characters // len(chosen))
        sample += read
        if share is None or own is None or (len(chunks) > 1 and any(one.size is None for one in chunks)):
            share = None
        else:
            share += own * ((chunk.size or 0) / total if total else 1)
    return sample, share


def _start_of(documents: Documents, chunk: Chunk, characters: int) -> tuple[list[Document], float | None]:
    # A range of lines, or a group of small files, is read whole.
    has_lines = any(isinstance(one, File) and one.span and one.format != "parquet" for one in chunk.sources)
    can_stop_early = chunk.size is None or (len(chunk.sources) == 1 and not has_lines)
    read: list[Document] = []
    with watching_files() as opened:
        for document in documents.read(chunk, collections.Counter()):
            read.append(document)
            characters -= len(document)
            if characters <= 0 and can_stop_early:
                positions = (file.tell() for file in opened if not file.closed)
                return read, _share_read(documents, chunk, len(read), positions)
    return read, 1.0


def _share_read(documents: Documents, chunk: Chunk, count: int, positions: Iterator[int]) -> float | None:
    source = chunk.sources[0]
    if documents.options.max_documents:
        return count / documents.options.max_documents
    if not isinstance(source, File):
        return count / len(source) if isinstance(source, Sized) else None
    if source.format == "parquet":
        start, stop = source.span or (0, None)
        return count / sum(group.rows for group in row_groups(source.path)[start:stop])
    return max(positions, default=0) / (chunk.size or 1) or None
