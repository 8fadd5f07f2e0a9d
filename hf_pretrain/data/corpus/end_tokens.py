"""Read another tool's file as if an end token followed each document of its index."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self, cast

import numpy as np

from ...arithmetic import ceil_div
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..formats.arrays import DiskArray, DocumentStarts, TokenFile

_SAMPLED_DOCUMENTS = 64
_MARKED_SHARE = 1 / 8  # An era has long documents in pieces, of which only the last has the end token.
Span = tuple[int, int]


def with_end_tokens(files: Sequence[TokenFile], vocabulary: Vocabulary) -> list[TokenFile]:
    return [_with_ends(file, vocabulary) for file in files]


def moved_spans(spans: Sequence[Span], stored: Sequence[TokenFile], ended: Sequence[TokenFile]) -> list[Span]:
    """Where the `spans` of the `stored` files' tokens lie, once those are read `with_end_tokens`."""
    stored_offsets = offsets_of([file.tokens.length for file in stored]).tolist()
    offsets = offsets_of([file.tokens.length for file in ended]).tolist()

    def moved(position: int) -> int:
        number = bisect.bisect_right(stored_offsets, position) - 1
        inside = position - stored_offsets[number]
        if inside and isinstance(ended[number].tokens, _EndedTokens):
            inside += bisect.bisect_right(cast(DocumentStarts, stored[number].starts), inside) - 1
        return offsets[number] + inside

    return [(moved(start), moved(stop)) for start, stop in spans]


def _with_ends(file: TokenFile, vocabulary: Vocabulary) -> TokenFile:
    if file.format == "hf_pretrain" or file.starts is None or vocabulary.separator is None:
        return file
    if _is_separated(file.tokens, file.starts, vocabulary):
        return file
    starts = _MovedStarts(file.starts, file.tokens.length)
    tokens = _EndedTokens(file.tokens, starts, vocabulary.separator)
    return dataclasses.replace(file, tokens=cast(DiskArray, tokens), starts=starts)


def _is_separated(tokens: DiskArray, starts: DocumentStarts, vocabulary: Vocabulary) -> bool:
    """Whether the documents have end tokens already, by a sample of them."""
    numbers = range(0, len(starts), ceil_div(len(starts), _SAMPLED_DOCUMENTS))
    edges = ((starts[one], starts[one + 1] if one + 1 < len(starts) else tokens.length) for one in numbers)
    documents = [tokens.values[start:stop] for start, stop in edges if start < stop]
    # Some tools end a document with another special token, and some put the end token first.
    special = set(np.flatnonzero(vocabulary.special).tolist())
    marked = sum(int(one[-1]) in special or int(one[0]) == vocabulary.separator for one in documents)
    if marked >= _MARKED_SHARE * len(documents):
        return True
    # Rows that were packed to one length are no documents, and have their end tokens inside.
    has_one_length = all(len(one) == len(other) for one, other in itertools.pairwise(documents[:-1]))
    return len(documents) > 2 and has_one_length and any(vocabulary.separator in one for one in documents)


@dataclasses.dataclass(frozen=True)
class _MovedStarts:
    """Each document starts later, by the end tokens before it. Number `len(self)` gives the end of the last one."""

    stored: DocumentStarts
    stored_tokens: int

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, document: int) -> int:
        return (self.stored[document] if document < len(self) else self.stored_tokens) + document


@dataclasses.dataclass(frozen=True)
class _EndedTokens:
    """As much of a `DiskArray` as reading windows needs. Nothing is copied until it is read."""

    stored: DiskArray
    starts: _MovedStarts
    token: int
    dtype = "<i8"

    @property
    def path(self) -> object:
        return self.stored.path

    @property
    def length(self) -> int:
        return self.starts[len(self.starts)]

    @property
    def values(self) -> Self:
        return self

    def __getitem__(self, index: int | slice) -> np.ndarray:
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        start, stop, _ = index.indices(self.length)
        first, last = self._ends_before(start), self._ends_before(stop)
        is_stored = np.ones(stop - start, np.bool_)
        is_stored[[self.starts[document + 1] - 1 - start for document in range(first, last)]] = False
        tokens = np.full(stop - start, self.token, np.int64)
        tokens[is_stored] = self.stored.values[start - first : stop - last]
        return tokens

    def _ends_before(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position, hi=len(self.starts) + 1) - 1
