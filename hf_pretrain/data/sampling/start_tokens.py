"""Put a start token before each document and each row, for a corpus that was stored without."""

import bisect
from collections.abc import Sequence
from typing import cast

import numpy as np

from ...jit import kernel
from ...text.segmentation.boundaries import DOCUMENT, SENTENCE
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.indexes import with_starts
from ..formats.arrays import TokenFile


class StartTokens:
    """Reads the `spans` of a corpus as if `token` stood before each document. `length` counts those tokens too.

    Read its `files`: one that had no index of its documents now has one.

    A row that begins within a document gets the token as well. Models such as Gemma and Llama 3 rely on it in every
    layer, and at inference their context always begins with it.
    """

    def __init__(
        self, files: Sequence[TokenFile], spans: Sequence[tuple[int, int]], token: int, separator: int | None
    ) -> None:
        self.token = token
        # Another tool may have stored it already. And where it is also the end token, it precedes each document anyway.
        self._per_document = token not in (separator, int(files[0].tokens.values[0]))
        finds_ends = self._per_document and separator is not None
        self.files = [with_starts(file, cast(int, separator)) if finds_ends else file for file in files]
        self._starts = [(0,) if file.starts is None else file.starts for file in self.files]
        self._first_tokens = offsets_of([file.tokens.length for file in files]).tolist()
        self._first_documents = offsets_of(list(map(len, self._starts))).tolist()
        self._spans: list[tuple[int, range, int]] = []  # First token, documents that start in it, tokens before it.
        self._offsets, stored = [0], 0
        for start, stop in spans:
            documents = range(self._documents_before(start), self._documents_before(stop))
            self._spans.append((start, documents, stored))
            self._offsets.append(self._offsets[-1] + stop - start + len(documents))
            stored += stop - start
        self.length = self._offsets[-1]

    def read(
        self, stored: ConcatenatedTokens, positions: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' tokens, offsets and boundary levels. A row is one token longer if it needed a start token."""
        found = np.array([self._locate(at % self.length) for at in positions.tolist()], np.int64).reshape(-1, 2)
        firsts, are_on_starts = found.T.copy()
        pieces, offsets = stored.locate(firsts, lengths)
        tokens, levels = (read(pieces, int(offsets[-1])) for read in (stored.tokens, stored.boundaries))
        return _insert_starts(tokens, offsets, levels, are_on_starts, self.token, self._per_document)

    def position_of(self, span: int, token: int) -> int:
        """Of a stored `token` in span number `span`, or of the start token before it."""
        first, documents, _ = self._spans[span]
        return self._offsets[span] + token - first + self._documents_before(token) - documents.start

    def _documents_before(self, token: int) -> int:
        documents = range(self._first_documents[-1] if self._per_document else 0)
        return bisect.bisect_left(documents, token, key=self._document_start)

    def _document_start(self, document: int) -> int:
        number = bisect.bisect_right(self._first_documents, document) - 1
        return self._first_tokens[number] + self._starts[number][document - self._first_documents[number]]

    def _locate(self, position: int) -> tuple[int, bool]:
        """The first stored token at or after `position`, and whether a start token stands at `position`."""
        span = bisect.bisect_right(self._offsets, position) - 1
        (first, documents, stored_before), offset = self._spans[span], position - self._offsets[span]

        def place(document: int) -> int:
            return self._document_start(document) - first + document - documents.start

        inserted = bisect.bisect_left(documents, offset, key=place)
        return stored_before + offset - inserted, inserted < len(documents) and place(documents[inserted]) == offset


@kernel
def _insert_starts(
    tokens: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    are_on_starts: np.ndarray,
    token: int,
    per_document: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each token that is put in pushes one out at the row's end, but for one that only begins the row."""
    size, count = len(tokens) + len(are_on_starts), 0
    new_tokens, new_offsets, new_levels = np.empty(size, np.int64), np.zeros_like(offsets), np.empty(size, np.uint8)
    for row in range(len(are_on_starts)):
        first, last = offsets[row], offsets[row + 1]
        is_on_start = are_on_starts[row] != 0 if per_document else tokens[first] == token
        stop = count + last - first + (not is_on_start)
        for at in range(first, last):
            level = levels[at]
            if count < stop and ((per_document and level == DOCUMENT) or (at == first and tokens[at] != token)):
                new_tokens[count], new_levels[count] = token, DOCUMENT
                count, level = count + 1, min(level, SENTENCE)
            if count < stop:
                new_tokens[count], new_levels[count] = tokens[at], level
                count += 1
        new_offsets[row + 1] = count
    return new_tokens[:count], new_offsets, new_levels[:count]
