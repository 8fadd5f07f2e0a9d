"""Read a chunk of the input in batches, and tokenize and sketch each one. This is the workers' half of `prepare`."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from ...errors import InputError
from ...text.encoder import Encoder
from ...text.reading.documents import Document
from ...text.segmentation.boundaries import WORD
from ...text.tokenization.unknown import UnknownCharacters
from ...text.tokenization.vocabulary import Vocabulary, concatenate
from ..formats.megatron import dtype_for
from ..report.sketches import Sketches, sketch
from .shards import Tokenized

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_CHARS = 1 << 17
Item = TypeVar("Item", bound=Document)


class Encoded(NamedTuple):
    """`counts` has the unknown tokens, and the records that were left out."""

    documents: Tokenized
    sketches: Sketches
    counts: collections.Counter[str]
    unknown_characters: collections.Counter[str]


def batches_of(documents: Iterable[Item]) -> Iterator[list[Item]]:
    """Each has only texts, or only rows of ids."""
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


class BatchEncoder:
    """`rows_are_packed` says that rows of ids mark their own documents, so that no end token is added to them."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.vocabulary = Vocabulary.of(tokenizer)
        self.encoder = Encoder.shared(self.vocabulary)
        self.dtype = dtype_for(len(self.vocabulary))
        self.rows_are_packed = False
        self._unknown = UnknownCharacters(self.vocabulary)
        marks = (tokenizer.eos_token, tokenizer.bos_token, tokenizer.sep_token, "<|endoftext|>")
        self._marks = list(dict.fromkeys(str(mark) for mark in marks if mark))
        first = tokenizer("a", return_special_tokens_mask=True)
        self._start = first["input_ids"][0] if first["special_tokens_mask"][:1] == [1] else None
        self._pad = tokenizer.pad_token_id

    def look_packed(self, batch: Sequence[Document]) -> bool:
        """Whether these are rows of ids that were cut to one length, or that have end tokens inside."""
        rows = [self._unpadded(row) for row in batch if not isinstance(row, str)]
        same_length = len(rows) > 2 and len({len(row) for row in rows[:-1]}) == 1
        return same_length or any(self.vocabulary.separator in row[:-1] for row in rows)

    def __call__(self, batch: Sequence[Document], skipped: collections.Counter[str]) -> Encoded:
        vocabulary, separator = self.vocabulary, self.vocabulary.separator
        if is_text := all(isinstance(document, str) for document in batch):
            texts = cast(Sequence[str], batch)
            tokens, offsets, levels = self.encoder.compact(texts, self.dtype)
        else:
            ids, offsets = concatenate([self._bare(cast(np.ndarray, row)) for row in batch])
            tokens, levels = ids.astype(self.dtype), self.encoder.find_boundaries(ids, offsets)
            texts = list(vocabulary.spell(ids, offsets))
        lengths = np.diff(offsets)
        filled = lengths > 0
        unknown = int(np.count_nonzero(tokens == vocabulary.unknown)) if vocabulary.unknown is not None else 0
        characters = self._unknown.count(texts) if unknown and is_text else collections.Counter[str]()
        if separator is not None and (is_text or not self.rows_are_packed):
            ends = offsets[1:][filled]
            tokens, levels, lengths = (
                np.insert(tokens, ends, separator),
                np.insert(levels, ends, WORD),
                lengths + filled,
            )
        counts = skipped + collections.Counter(unknown_tokens=unknown, empty=int((~filled).sum()))
        sketches = sketch([text for text, keep in zip(texts, filled.tolist(), strict=True) if keep], self._marks)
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
