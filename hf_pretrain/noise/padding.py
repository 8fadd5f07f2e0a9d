"""From rows of any lengths to padded matrices."""

import numpy as np

from ..jit import kernel, leaf
from .spans import copy

IGNORE_INDEX = -100
ABSENT = -1  # In what goes before or after the rows: this row has no such token.


@kernel
def longest(offsets: np.ndarray) -> int:
    return (offsets[1:] - offsets[:-1]).max()


@kernel
def in_range(tokens: np.ndarray, size: int) -> bool:
    largest = np.uint64(0)
    for i in range(len(tokens)):
        largest = max(largest, np.uint64(tokens[i]))  # A negative id wraps round to a huge one.
    return bool(largest < np.uint64(size))


@kernel
def pad_rows(
    tokens: np.ndarray, offsets: np.ndarray, before: np.ndarray, after: np.ndarray, width: int, pad_value: int
) -> np.ndarray:
    """Row i is `before[i]`, its tokens, `after[i]`, then `pad_value`; cut off at `width`."""
    out = np.empty((len(offsets) - 1, width), np.int64)
    for row in range(len(out)):
        line = out[row]
        end = _write_present(before[row], line, 0)
        end = copy(tokens, offsets[row], min(offsets[row + 1], offsets[row] + width - end), line, end)
        end = _write_present(after[row], line, end)
        line[end:] = pad_value
    return out


@leaf
def _write_present(tokens: np.ndarray, line: np.ndarray, end: int) -> int:
    for token in tokens:
        if token != ABSENT and end < len(line):
            line[end] = token
            end += 1
    return end


@kernel
def row_lengths(offsets: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Of the rows that `pad_rows` writes, without their padding."""
    return offsets[1:] - offsets[:-1] + (before != ABSENT).sum(axis=1) + (after != ABSENT).sum(axis=1)


@kernel
def unlabelled(special: np.ndarray) -> np.ndarray:
    """The labels of the tokens before or after the rows, where these are not to be predicted."""
    return np.where(special == ABSENT, ABSENT, IGNORE_INDEX)


@kernel
def attention_mask(lengths: np.ndarray, width: int) -> np.ndarray:
    out = np.empty((len(lengths), width), np.int64)
    for row, length in enumerate(lengths):
        out[row, :length] = 1
        out[row, length:] = 0
    return out


@leaf
def ignore_token(labels: np.ndarray, token: int) -> None:
    """In place, in a flat array."""
    for i in range(len(labels)):
        labels[i] = IGNORE_INDEX if labels[i] == token else labels[i]
