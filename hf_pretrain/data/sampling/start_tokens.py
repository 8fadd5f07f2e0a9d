"""Put a start token before each document and each row, for a corpus that was stored without."""

import bisect
from collections.abc import Sequence

import numpy as np

from ...text.segmentation.boundaries import DOCUMENT, SENTENCE
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.token_corpus import TokenCorpus


class StartTokens:
    """Reads the `spans` of a corpus as if `token` stood before each document. `length` counts those tokens too.

    A row that begins within a document gets the token as well. Models such as Gemma and Llama 3 rely on it in every
    layer, and at inference their context always begins with it.
    """

    def __init__(
        self, corpus: TokenCorpus, spans: Sequence[tuple[int, int]], token: int, separator: int | None
    ) -> None:
        self.corpus, self.token = corpus, token
        # Another tool may have stored it already. And where it is also the end token, it precedes each document anyway.
        self._per_document = token not in (separator, int(corpus.files[0].tokens.values[0]))
        self._spans: list[tuple[int, range, int]] = []  # First token, documents that start in it, tokens before it.
        self._offsets, stored = [0], 0
        for start, stop in spans:
            documents = range(self._documents_before(start), self._documents_before(stop))
            self._spans.append((start, documents, stored))
            self._offsets.append(self._offsets[-1] + stop - start + len(documents))
            stored += stop - start
        self.length = self._offsets[-1]

    def read(self, stored: ConcatenatedTokens, position: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and boundary levels from `position`. There is one more than `length` if the row needed one."""
        first, is_on_start = self._locate(position % self.length)
        tokens, levels = stored.read(first, length)
        if self._per_document:
            starts = np.flatnonzero(levels == DOCUMENT)
            levels[starts] = SENTENCE
            tokens, levels = np.insert(tokens, starts, self.token), np.insert(levels, starts, DOCUMENT)
        else:
            is_on_start = tokens[0] == self.token
        if tokens[0] != self.token:
            levels[0] = min(levels[0], SENTENCE)
            tokens, levels = np.insert(tokens, 0, self.token), np.insert(levels, 0, DOCUMENT)
        return tokens[: length + (not is_on_start)], levels[: length + (not is_on_start)]

    def _documents_before(self, token: int) -> int:
        documents = range(len(self.corpus) if self._per_document else 0)
        return bisect.bisect_left(documents, token, key=self.corpus.document_start)

    def _locate(self, position: int) -> tuple[int, bool]:
        """The first stored token at or after `position`, and whether a start token stands at `position`."""
        span = bisect.bisect_right(self._offsets, position) - 1
        (first, documents, stored_before), offset = self._spans[span], position - self._offsets[span]

        def place(document: int) -> int:
            return self.corpus.document_start(document) - first + document - documents.start

        inserted = bisect.bisect_left(documents, offset, key=place)
        return stored_before + offset - inserted, inserted < len(documents) and place(documents[inserted]) == offset
