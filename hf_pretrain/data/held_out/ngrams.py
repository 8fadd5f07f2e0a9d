"""Hashes of token n-grams, and a set of them with fast lookup."""

import numpy as np

from ...jit import kernel

_BASE, _MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
NONE = np.uint64(0)  # Marks a position at which no n-gram begins.


class NgramSet:
    """An n-gram's slot is its index in the sorted `keys`."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.keys = distinct(hashes[hashes != NONE])
        # Most lookups miss, and a bit filter rejects them quickly.
        bits = max(32 * len(self.keys), 64).bit_length()
        self._shift = np.uint64(64 - bits)
        self._filter = np.zeros(1 << bits - 3, np.uint8)
        places = self.keys >> self._shift
        np.bitwise_or.at(self._filter, places >> np.uint64(3), (1 << (places & np.uint64(7))).astype(np.uint8))

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `hashes` of those that are in the set, and their slots."""
        positions = _passing(hashes, self._filter, self._shift) if len(self.keys) else np.empty(0, np.int64)
        order = np.argsort(hashes[positions])  # In order, the keys stay cached.
        slots = np.empty(len(positions), np.int64)
        slots[order] = np.searchsorted(self.keys, hashes[positions[order]]).clip(max=len(self.keys) - 1)
        found = self.keys[slots] == hashes[positions]
        return positions[found], slots[found]


def distinct(values: np.ndarray) -> np.ndarray:
    """Sorted. Without the counts, NumPy uses a hash table, which is many times slower for millions of values."""
    return np.unique(values, return_counts=True)[0]


@kernel
def _passing(hashes: np.ndarray, bits: np.ndarray, shift: np.uint64) -> np.ndarray:
    out = np.empty(len(hashes) + 1, np.int64)
    count = 0
    for at in range(len(hashes)):
        place = hashes[at] >> shift
        out[count] = at
        count += int(bits[place >> np.uint64(3)] >> (place & np.uint64(7)) & np.uint64(1))
    return out[:count]


@kernel
def ngram_hashes(tokens: np.ndarray, offsets: np.ndarray, length: int, separator: int) -> np.ndarray:
    """For each position, the hash of the n-gram of `length` tokens that begins there, if it fits in its row.

    A shorter row has one hash, of all its tokens, at its first position. A closing `separator` is ignored.
    """
    out = np.zeros(len(tokens), np.uint64)
    leaving = np.uint64(1)
    for _ in range(length):
        leaving *= _BASE
    for row in range(len(offsets) - 1):
        ids, hashes = tokens[offsets[row] : offsets[row + 1]], out[offsets[row] : offsets[row + 1]]
        size = len(ids) - (len(ids) > 0 and ids[-1] == separator)
        value = np.uint64(0)
        for at in range(size):
            value = value * _BASE + np.uint64(ids[at] + 1)
            if at >= length:
                value -= leaving * np.uint64(ids[at - length] + 1)
            if at >= length - 1 or at == size - 1:
                hashes[max(at + 1 - length, 0)] = (value ^ value >> np.uint64(32)) * _MIX
    return out
