import itertools
import pickle

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import DataCollatorForLanguageModeling, default_data_collator

from hf_pretrain import InputError, MemmapDataset, Sample, SampleStream
from hf_pretrain.data.corpus import indexes
from hf_pretrain.text.segmentation.boundaries import DOCUMENT, SENTENCE

from ...parts import make_tokenizer

TOKENIZER = make_tokenizer("wordpiece")


def counting(folder, *sizes):
    for number, part in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        np.save(folder / f"{number}.npy", part)
    return folder


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 12))
def test_every_epoch_sees_every_token_once(tmp_path_factory, sizes, length):
    dataset = MemmapDataset(counting(tmp_path_factory.mktemp("ids"), *sizes), min(length, sum(sizes)))
    stream = SampleStream(dataset, num_samples=3 * len(dataset))
    for epoch in range(3):
        rows = [stream[epoch * len(dataset) + index]["input_ids"] for index in range(len(dataset))]
        assert sorted(np.concatenate(rows)) == list(range(sum(sizes)))
        assert all((np.diff(row) % sum(sizes) == 1).all() for row in rows)


def test_the_shifting_grid_reaches_every_window(tmp_path):
    stream = SampleStream(MemmapDataset(counting(tmp_path, 9), 8), num_samples=16)
    assert {tuple(range(8)), tuple(range(1, 9))} <= {tuple(sample["input_ids"]) for sample in stream}
    with pytest.raises(InputError, match="fewer than one window"):
        MemmapDataset(tmp_path, 10)


def test_token_windows_keep_one_separator_per_document(corpus):
    samples = list(MemmapDataset(corpus, 8))
    tokens = np.concatenate([sample["input_ids"] for sample in samples])
    levels = np.concatenate([sample.boundaries for sample in samples])
    assert np.array_equal(tokens, np.concatenate(list(corpus)))
    assert (tokens == TOKENIZER.sep_token_id).sum() == (levels == DOCUMENT).sum() == len(corpus)


@pytest.mark.parametrize("length", [3, 9, 64])
def test_sentence_windows_lose_nothing_and_stay_in_one_document(corpus, length, monkeypatch):
    monkeypatch.setattr(indexes, "_CHUNK", 500)
    samples = list(MemmapDataset(corpus, length, split="sentences"))
    assert np.array_equal(
        np.concatenate([one["input_ids"] for one in samples]), np.concatenate([one[:-1] for one in corpus])
    )
    assert all(len(one["input_ids"]) <= length - 2 and (one.boundaries[1:] < DOCUMENT).all() for one in samples)


def test_sentence_windows_hold_as_many_whole_sentences_as_fit(corpus):
    samples = list(MemmapDataset(corpus, 64, split="sentences"))
    assert all(sample.boundaries[0] >= SENTENCE for sample in samples)
    continued = [(one, other) for one, other in itertools.pairwise(samples) if other.boundaries[0] < DOCUMENT]
    assert continued
    for one, other in continued:
        first_sentence = [*np.flatnonzero(other.boundaries >= SENTENCE), len(other.boundaries)][1]
        assert len(one["input_ids"]) + first_sentence > 62


def test_a_sample_is_a_mapping_that_stock_collators_take(corpus):
    samples = MemmapDataset(corpus, 16).__getitems__([0, 1])
    assert isinstance(samples[0], Sample) and not isinstance(samples[0], dict) and list(samples[0]) == ["input_ids"]
    assert default_data_collator(samples)["input_ids"].shape == (2, 16)
    assert DataCollatorForLanguageModeling(TOKENIZER)(samples)["labels"].shape == (2, 16)


def test_a_huge_file_costs_no_private_memory_and_pickles_as_its_path(tmp_path):
    SampleStream(MemmapDataset(counting(tmp_path, 9), 8))[0]
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2 * 10**10)

    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    stream = SampleStream(MemmapDataset(tmp_path / "huge.bin", 512, "uint16"))
    stream[0]
    before = private()
    assert sum(len(sample["input_ids"]) for sample in stream.__getitems__(range(100))) == 51200
    assert private() - before < 20e6 and len(pickle.dumps(stream)) < 5000
    assert pickle.loads(pickle.dumps(stream))[7] == stream[7]
