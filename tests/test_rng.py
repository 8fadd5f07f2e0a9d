import numpy as np
import pytest
from scipy import stats

from hf_pretrain.rng import below, generator, make_key, permute, subkey, uniform


@pytest.mark.parametrize("size", sorted({2**k + step for k in range(1, 13) for step in (-1, 0, 1)}))
def test_the_shuffle_is_a_bijection(size):
    assert sorted(permute(make_key(size), index, size) for index in range(size)) == list(range(size))


@pytest.mark.parametrize("size", [4096, 5000, 10**12])
def test_the_shuffle_mixes_the_low_bits(size):
    table = np.zeros((8, 8))
    for index in range(4000):
        table[index % 8, permute(make_key(1), index, size) % 8] += 1
    assert stats.chi2_contingency(table).pvalue > 0.001


def test_a_small_shuffle_reaches_every_order_evenly():
    orders = [tuple(permute(make_key(key), index, 4) for index in range(4)) for key in range(4800)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001


def test_keys_are_not_sums():
    assert len({subkey(make_key(seed), position) for seed in range(50) for position in range(50)}) == 2500


def test_the_generator_is_splitmix64():
    assert uniform(generator(0)) == (0xE220A8397B1DCDAF >> 11) / 2**53


def test_draws_are_uniform():
    state = generator(make_key(0))
    assert stats.chisquare(np.bincount([below(state, 7) for _ in range(7000)])).pvalue > 0.001
