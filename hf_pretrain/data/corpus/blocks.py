"""Read all of a corpus in blocks of whole documents, whether an index or end tokens mark them."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ...text.segmentation.boundaries import DOCUMENT
from .concatenated import ConcatenatedTokens
from .token_corpus import TokenCorpus

_BLOCK = 1 << 20
_SEARCHED = (1 << 10, 1 << 17)


class Blocks:
    """A document that is far longer than most is cut where a block ends, and counts as several."""

    def __init__(self, corpus: TokenCorpus, separator: int | None) -> None:
        self.tokens = ConcatenatedTokens(corpus.files)
        self._separator = separator

    def spans(self, cuts: Iterable[int] = ()) -> Iterator[tuple[int, int]]:
        """Blocks that cover the corpus. One also ends at each of `cuts`."""
        for start, stop in itertools.pairwise(sorted({0, *cuts, self.tokens.length})):
            while start < stop:
                end = stop if stop - start <= _BLOCK else self._next_start(start + _BLOCK, stop)
                yield start, end
                start = end

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the offsets of their documents."""
        tokens, levels = self.tokens.read(start, stop - start)
        return tokens, document_offsets(tokens, levels, self._separator)

    def _next_start(self, token: int, limit: int) -> int:
        for searched in _SEARCHED:
            if len(offsets := self.read(token - 1, min(token + searched, limit))[1]) > 2:
                return token - 1 + int(offsets[1])
        return token


def document_offsets(tokens: np.ndarray, levels: np.ndarray, separator: int | None) -> np.ndarray:
    starts = np.append(levels == DOCUMENT, True)
    starts[0] = True
    starts[1:] |= tokens == separator
    return np.flatnonzero(starts)
