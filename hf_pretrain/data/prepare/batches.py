"""Divide the input into batches for the workers of `prepare` and the parts of `--shard`, and tokenize each batch."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from ...errors import InputError
from ...text.encoder import Encoder
from ...text.reading.chunks import Chunk
from ...text.reading.documents import Document, Documents
from ...text.reading.plain import separator_pattern
from ...text.segmentation.boundaries import WORD
from ...text.tokenization.unknown import UnknownCharacters
from ...text.tokenization.vocabulary import Vocabulary, concatenate
from ..formats.megatron import dtype_for
from ..report.sketches import Sketches, sketch
from .shards import Tokenized

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_CHARS = 1 << 17
_SAMPLE_CHARS = 1 << 15
Item = TypeVar("Item", bound=Document)
Position = tuple[int, int]  # A chunk's number, and that of a batch in it.


class Encoded(NamedTuple):
    """`counts` has the unknown tokens, and the records that were left out."""

    documents: Tokenized
    sketches: Sketches
    counts: collections.Counter[str]
    unknown_characters: collections.Counter[str]


def batches_of(documents: Iterable[Item]) -> Iterator[list[Item]]:
    """Batches of about equal size. Each has only texts, or only rows of ids."""
    batch: list[Item] = []
    size = 0
    for document in documents:
        if batch and isinstance(document, str) != isinstance(batch[0], str):
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += len(document) + 1
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class DocumentBatch(NamedTuple):
    """`after` is where reading continues. `skipped` counts the records left out since the previous batch."""

    after: Position
    documents: list[Document]
    skipped: collections.Counter[str]


class Unread(NamedTuple):
    """A chunk for a worker to read."""

    number: int
    chunk: Chunk


class Reading:
    """Part i of n takes every n-th file where there are enough files, and else every n-th chunk or batch."""

    def __init__(self, documents: Documents, part: tuple[int, int]) -> None:
        self.documents = documents
        self._index, self._count = part
        self.by_files = self._count <= len(documents.sources) and documents.options.max_documents is None

    def tasks(self, start: Position, workers: int) -> Iterator[DocumentBatch | Unread]:
        """Chunks for the workers. The first chunk, and any that is too large for one worker, come as batches."""
        chunks = list(self.documents.chunks(slice(self._index, None, self._count) if self.by_files else slice(None)))
        fair = 1.5 * sum(chunk.size or 0 for chunk in chunks) / workers
        is_first = True
        for number, chunk in itertools.islice(enumerate(chunks), start[0], None):
            if not self.by_files and chunk.is_range and number % self._count != self._index:
                continue
            if is_first or chunk.size is None or chunk.size > fair:
                yield from self.batches(Unread(number, chunk), start[1] if number == start[0] else 0)
            else:
                yield Unread(number, chunk)
            is_first = False

    def batches(self, task: DocumentBatch | Unread, first: int = 0) -> Iterator[DocumentBatch]:
        if isinstance(task, DocumentBatch):
            yield task
            return
        skipped = collections.Counter[str]()
        step = 1 if self.by_files or task.chunk.is_range else self._count
        # The empty batch at the end takes the records that were skipped after the last document.
        for number, documents in enumerate(itertools.chain(batches_of(self.documents.read(task.chunk, skipped)), [[]])):
            if number >= first and (number + task.number) % step == self._index % step:
                after = (task.number, number + 1) if documents else (task.number + 1, 0)
                yield DocumentBatch(after, documents, skipped.copy())
            skipped.clear()


class BatchEncoder:
    """`rows_are_packed` says that rows of ids mark their own documents, so that no end token is added to them.

    Without `surveys`, the sketches and the unknown characters for the report are left empty.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", surveys: bool = True, segments: bool = True) -> None:
        self._surveys, self._segments = surveys, segments
        self.vocabulary = Vocabulary.of(tokenizer)
        self.encoder = Encoder.shared(self.vocabulary)
        self.dtype = dtype_for(len(self.vocabulary))
        self.rows_are_packed = False
        self._unknown = UnknownCharacters(self.vocabulary)
        special = (self.vocabulary.tokens[index] for index in np.flatnonzero(self.vocabulary.special))
        self._marks = separator_pattern([*filter(str.strip, special), "<|endoftext|>"])
        first = tokenizer("a", return_special_tokens_mask=True)
        self._start = first["input_ids"][0] if first["special_tokens_mask"][:1] == [1] else None
        self._pad = tokenizer.pad_token_id

    def look_packed(self, batch: Sequence[Document]) -> bool:
        """Whether these are rows of ids that were cut to one length, or that have end tokens inside."""
        rows = [self._unpadded(row) for row in batch if not isinstance(row, str)]
        same_length = len(rows) > 2 and len({len(row) for row in rows[:-1]}) == 1
        return same_length or any(self.vocabulary.separator in row[:-1] for row in rows)

    def try_tokie(self, sample: Sequence[Document]) -> None:
        texts = [text[:_SAMPLE_CHARS] for text in sample if isinstance(text, str)]
        enough = np.searchsorted(np.cumsum([len(text) for text in texts]), _SAMPLE_CHARS)
        self.encoder.try_tokie(texts[: enough + 1])

    def __call__(self, batch: Sequence[Document], skipped: collections.Counter[str]) -> Encoded:
        vocabulary, separator = self.vocabulary, self.vocabulary.separator
        if is_text := all(isinstance(document, str) for document in batch):
            texts = cast(Sequence[str], batch)
            tokens, offsets, levels = self.encoder.compact(texts, self.dtype, self._segments)
        else:
            ids, offsets = concatenate([self._bare(cast(np.ndarray, row)) for row in batch])
            tokens, levels = ids.astype(self.dtype), self.encoder.find_boundaries(ids, offsets)
            texts = list(vocabulary.spell(ids, offsets))
        lengths = np.diff(offsets)
        filled = lengths > 0
        unknown = int(np.count_nonzero(tokens == vocabulary.unknown)) if vocabulary.unknown is not None else 0
        characters = self._unknown.count(texts if unknown and is_text and self._surveys else [])
        if separator is not None and (is_text or not self.rows_are_packed):
            ends = offsets[1:][filled]
            tokens, levels = np.insert(tokens, ends, separator), np.insert(levels, ends, WORD)
            lengths = lengths + filled
        counts = skipped + collections.Counter(unknown_tokens=unknown, empty=int((~filled).sum()))
        sketches = sketch(list(itertools.compress(texts, (filled & self._surveys).tolist())), self._marks)
        sizes = np.fromiter(map(len, batch), np.int64, len(batch))
        return Encoded(Tokenized(tokens, levels, lengths, sizes), sketches, counts, characters)

    def _bare(self, row: np.ndarray) -> np.ndarray:
        """A row as a corpus stores it: the collators add the start token."""
        if row.min() < 0 or row.max() >= len(self.vocabulary):
            raise InputError(
                f"The ids in the data run from {row.min():,} to {row.max():,}, beyond the vocabulary of "
                f"{len(self.vocabulary):,} tokens. Name the tokenizer that made them, and check --text_column."
            )
        row, separator = self._unpadded(row), self.vocabulary.separator
        if self._start not in (None, separator) and len(row):
            row = row[~((row == self._start) & np.append(True, row[:-1] == separator))]
        return row[:-1] if len(row) and row[-1] == separator and not self.rows_are_packed else row

    def _unpadded(self, row: np.ndarray) -> np.ndarray:
        real = np.flatnonzero(row != self._pad)
        pads_end = self._pad == self.vocabulary.separator  # Then the first of them is the end token.
        return row[real[0] : real[-1] + 1 + pads_end] if len(real) else row[:0]
