"""Interpolated Kneser-Ney n-grams over any symbols, in one table of hashes.

The table holds three kinds of value: a symbol's own probability, a context's back-off weight, and an n-gram's
discounted probability. It answers one question: how much likelier does a context make a symbol?
"""

from typing import NamedTuple, Self

import numpy as np

from ..jit import kernel, leaf
from ..rng import subkey

_DISCOUNT = 0.85
_UNSEEN = 2.0  # Added to each context's count. Users also type about topics that the corpus lacks.
_MAX_NGRAMS = 4_000_000  # For each order. Beyond it the rarest are left out.

Table = tuple[np.ndarray, np.ndarray, np.ndarray]  # The fields of `Ngrams`: numba checks a plain tuple faster.


class Ngrams(NamedTuple):
    keys: np.ndarray  # Sorted hashes of 63 bits.
    values: np.ndarray
    buckets: np.ndarray  # Where the keys with each value of the top bits begin.

    @classmethod
    def of(cls, keys: np.ndarray, values: np.ndarray) -> Self:
        count = len(keys) // 4 + 1
        sizes = np.bincount((keys >> 32) * count >> 31, minlength=count)
        return cls(keys, values, np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32))

    @classmethod
    def learn(cls, text: np.ndarray, order: int, symbols: np.ndarray, probabilities: np.ndarray) -> Self:
        """`probabilities` are those of `symbols` with no context, and must cover every symbol of `text`."""
        keys, values = [_pair_keys(np.zeros_like(symbols), symbols)], [probabilities]
        positions = np.arange(order - 1, len(text))
        for length in range(order - 1, 0, -1):
            contexts = np.zeros(len(positions), np.int64)
            for back in range(1, length + 1):
                contexts = _pair_keys(contexts + 1, text[positions - back])
            ngrams, first, counts = np.unique(
                _pair_keys(contexts, text[positions]), return_index=True, return_counts=True
            )
            positions = positions[first]  # A shorter n-gram counts once for each longer one that ends in it.
            contexts, context_of = np.unique(contexts[first], return_inverse=True)
            rarest = np.sort(counts)[-_MAX_NGRAMS - 1] if len(counts) > _MAX_NGRAMS else 0
            kept = counts > rarest
            shares = kept * (counts - _DISCOUNT) / (np.bincount(context_of, counts)[context_of] + _UNSEEN)
            back_off = 1 - np.bincount(context_of, shares)
            keys += [ngrams[kept], contexts[back_off < 1]]
            values += [shares[kept], back_off[back_off < 1]]
        unique, first = np.unique(np.concatenate(keys), return_index=True)
        return cls.of(unique, np.concatenate(values)[first].astype(np.float32))


@leaf
def log_ratio(table: Table, history: np.ndarray, symbol: int) -> float:
    """log P(symbol | history) - log P(symbol). The history has the latest symbol first."""
    alone = _look_up(table, int(subkey(0, symbol)))
    ratio, context = 1.0, 0
    for before in history:
        context = int(subkey(context + 1, before))
        back_off = _look_up(table, context)
        if not back_off:
            break
        ratio *= back_off
        if alone:
            ratio += _look_up(table, int(subkey(context, symbol))) / alone
    return np.log(ratio)


@leaf
def _look_up(table: Table, key: int) -> float:
    keys, values, buckets = table
    bucket = (key >> 32) * (len(buckets) - 1) >> 31
    for at in range(buckets[bucket], buckets[bucket + 1]):
        if keys[at] == key:
            return values[at]
    return 0.0


@kernel
def _pair_keys(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    keys = np.empty(len(firsts), np.int64)
    for i in range(len(keys)):
        keys[i] = subkey(firsts[i], seconds[i])
    return keys
