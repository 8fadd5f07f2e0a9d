import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_pretrain import InputError, SampleStream


def test_each_pass_is_a_new_order_of_every_row():
    stream = list(SampleStream(range(100), num_samples=200))
    assert sorted(stream[:100]) == sorted(stream[100:]) == list(range(100)) and stream[:100] != stream[100:]
    assert list(SampleStream(range(100), seed=1)) != stream[:100]
    assert list(SampleStream(range(3), shuffle=False, num_samples=5)) == [0, 1, 2, 0, 1]


def test_seeking_gives_the_same_rows_and_keys():
    rows = datasets.Dataset.from_dict({"text": list("abcde")})
    whole, moved = SampleStream([rows, ["x"]], [3, 1], num_samples=10**13), SampleStream([rows, ["x"]], [3, 1])
    moved.seek(10**12)
    assert [(row, row.key) for row in moved] == [(whole[10**12 + at], whole[10**12 + at].key) for at in range(6)]


@given(st.lists(st.integers(0, 30), min_size=2, max_size=8).filter(any), st.integers(0, 10**12))
def test_a_mixture_is_exact_over_short_stretches(weights, start):
    stream = SampleStream([range(1000 * n, 1000 * n + 7) for n in range(len(weights))], weights)
    stream.seek(start)
    sources = np.array(stream.__getitems__(range(sum(weights)))) // 1000
    for length in range(1, sum(weights) + 1):
        error = np.bincount(sources[:length], minlength=len(weights)) - length * np.array(weights) / sum(weights)
        assert np.abs(error).max() < 3
    assert np.bincount(sources, minlength=len(weights)).tolist() == pytest.approx(weights, abs=1)


def test_by_default_one_pass_holds_every_row_of_every_dataset():
    assert sorted(SampleStream([range(7), range(7, 10), range(10, 31)])) == list(range(31))


def test_passes_and_temperature():
    assert SampleStream([range(10), range(100)], [0.5, 0.5], num_samples=100).passes() == [5, 0.5]
    assert SampleStream([range(100), range(900)], temperature=2, num_samples=400).passes() == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize(
    ("data", "weights"), [([], None), (iter("ab"), None), ([range(2)] * 2, [1]), ([range(2)] * 2, [1, -1])]
)
def test_bad_arguments(data, weights):
    with pytest.raises(InputError):
        SampleStream(data, weights)
