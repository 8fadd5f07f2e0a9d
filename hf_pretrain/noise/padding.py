"""From rows of any lengths to padded matrices."""

import numpy as np

from ..jit import kernel
from .spans import copy

IGNORE_INDEX = -100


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
        end = copy(before[row], 0, min(before.shape[1], width), line, 0)
        end = copy(tokens, offsets[row], min(offsets[row + 1], offsets[row] + width - end), line, end)
        end = copy(after[row], 0, min(after.shape[1], width - end), line, end)
        line[end:] = pad_value
    return out


@kernel
def attention_mask(offsets: np.ndarray, num_special: int, width: int) -> np.ndarray:
    out = np.empty((len(offsets) - 1, width), np.int64)
    for row in range(len(out)):
        length = offsets[row + 1] - offsets[row] + num_special
        out[row, :length] = 1
        out[row, length:] = 0
    return out
