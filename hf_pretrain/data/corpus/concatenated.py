"""Read a corpus's files as one circular sequence of tokens: any ranges of it, or all of it in blocks."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...jit import kernel
from ...text.segmentation.boundaries import DOCUMENT
from ..formats.arrays import TokenFile
from .gather import Gather
from .token_corpus import TokenCorpus

_BLOCK = 1 << 20
_SEARCHED = (1 << 10, 1 << 17)


class ConcatenatedTokens:
    """`spans` are sorted (start, stop) among the tokens of all `files`, by default all. Reading wraps around."""

    def __init__(self, files: Sequence[TokenFile], spans: Sequence[tuple[int, int]] | None = None) -> None:
        self.files = files
        segments = []  # File number, first token in the file, first token in the concatenation.
        self.length = 0
        file_starts = [0, *itertools.accumulate(file.tokens.length for file in files)]
        for start, stop in [(0, file_starts[-1])] if spans is None else spans:
            for number in range(bisect.bisect_right(file_starts, start) - 1, len(files)):
                first, last = max(start, file_starts[number]), min(stop, file_starts[number + 1])
                if first >= stop:
                    break
                segments.append((number, first - file_starts[number], self.length))
                self.length += last - first
        self._segments = np.array([*segments, (0, 0, self.length)], np.int64).T.copy()
        self.segmented = all(file.boundaries is not None for file in files)
        self.tokens = Gather([file.tokens for file in files])
        self._is_one_map = len(files) == 1 and isinstance(files[0].tokens.path, str)

    def locate(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the rows lie on disk, as pieces for `tokens` and `boundaries`, and the offsets of the rows."""
        return locate(self._segments, starts, lengths)

    def boundaries(self, pieces: np.ndarray, size: int) -> np.ndarray:
        """Boundary levels. A file with no sidecar gives only the documents that its index has."""
        out = np.zeros(size, np.uint8)
        if self._is_one_map and (sidecar := self.files[0].boundaries):
            _unpack_all(sidecar.values, pieces, out)
            return out
        for number, first, length, at in pieces.tolist():
            file = self.files[number]
            if file.boundaries is not None:
                _unpack(
                    file.boundaries.values[first >> 2 : (first + length + 3) >> 2], first & 3, out[at : at + length]
                )
                continue
            starts = (0,) if file.starts is None else file.starts
            for document in range(bisect.bisect_left(starts, first), bisect.bisect_left(starts, first + length)):
                out[at + starts[document] - first] = DOCUMENT
        return out

    def read(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        pieces, _ = self.locate(np.array([start]), np.array([length]))
        return self.tokens(pieces, length), self.boundaries(pieces, length)


@kernel
def locate(segments: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pieces are (file number, first token in the file, length, first token in the output)."""
    numbers, firsts, segment_offsets = segments[0], segments[1], segments[2]
    pieces = np.empty((len(starts) + 2, 4), np.int64)
    offsets = np.zeros(len(starts) + 1, np.int64)
    count = filled = 0
    for row in range(len(starts)):
        at = starts[row]
        offsets[row + 1] = filled + lengths[row]
        while filled < offsets[row + 1]:
            at %= segment_offsets[-1]
            segment = np.searchsorted(segment_offsets, at, side="right") - 1
            length = min(offsets[row + 1] - filled, segment_offsets[segment + 1] - at)
            if count == len(pieces):
                pieces = np.concatenate((pieces, pieces))
            pieces[count] = numbers[segment], firsts[segment] + at - segment_offsets[segment], length, filled
            count, at, filled = count + 1, at + length, filled + length
    return pieces[:count], offsets


@kernel
def _unpack(packed: np.ndarray, skipped: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        token = np.uint64(i + skipped)
        out[i] = packed[token >> np.uint64(2)] >> (token & np.uint64(3)) * np.uint64(2) & np.uint64(3)


@kernel
def _unpack_all(packed: np.ndarray, pieces: np.ndarray, out: np.ndarray) -> None:
    for _, first, length, at in pieces:
        _unpack(packed[first >> 2 :], first & 3, out[at : at + length])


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
