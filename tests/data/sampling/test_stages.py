import collections
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_pretrain import InputError, MemmapDataset, SampleStream, TokenCorpus
from hf_pretrain.checkpointing.checkpoint import stored_position
from hf_pretrain.checkpointing.position import DataPosition

CORPORA = [range(1000 * number, 1000 * number + size) for number, size in enumerate([7, 3, 20, 11])]
BATCH, STEPS = 3, 20


def weights_for(count):
    return st.lists(st.integers(0, 5), min_size=count, max_size=count).filter(any)


@st.composite
def mixtures(draw):
    """Some of the corpora in any order, with weights and stages."""
    corpora = draw(st.lists(st.sampled_from(CORPORA), min_size=1, unique=True))
    points = sorted(draw(st.sets(st.integers(0, STEPS - 1), max_size=4)))
    stages = [{"start": point / STEPS, "weights": draw(weights_for(len(corpora)))} for point in points]
    for stage in stages:
        stage |= {"end": round(stage["start"] + 1 / STEPS, 6)} if draw(st.booleans()) else {}
    return {"datasets": corpora, "weights": draw(weights_for(len(corpora))), "stages": stages}


def run(legs, shuffle):
    """Each leg is a mixture and its last step. Between legs there is only what a checkpoint stores."""
    seen, step, stored = [], 0, None
    for mixture, last in legs:
        stream = SampleStream(**mixture, shuffle=shuffle, names=list(map(str, mixture["datasets"])))
        position = DataPosition(stream, None, BATCH, STEPS, None)
        position.start(step, stored_position(stored, step), 0, accept_data_change=True)
        seen += position.stream.__getitems__(range((last - step) * BATCH))
        for _ in range(last - step):
            position.advance(torch.zeros(9))
        step, stored = last, json.loads(json.dumps(position.state()))
    return seen, position.stream


stops = st.sets(st.integers(1, STEPS - 1), max_size=4).map(lambda steps: [*sorted(steps), STEPS])


@given(st.data(), stops, st.booleans())
def test_each_corpus_gives_exactly_its_own_samples_in_order(data, lasts, shuffle):
    seen, stream = run([(data.draw(mixtures()), last) for last in lasts], shuffle)
    counts = collections.Counter(row // 1000 for row in seen)
    for number, corpus in enumerate(CORPORA):
        own = [row for row in seen if row in corpus]
        passes = [own[at : at + len(corpus)] for at in range(0, len(own), len(corpus))]
        assert all(len(set(one)) == len(one) for one in passes)
        assert shuffle or own == [corpus[n % len(corpus)] for n in range(counts[number])]
    assert stream.passes(STEPS * BATCH) == [counts[one.start // 1000] / len(one) for one in stream.datasets]


@given(mixtures(), stops)
def test_resumes_change_nothing(mixture, lasts):
    assert run([(mixture, last) for last in lasts], True)[0] == run([(mixture, STEPS)], True)[0]


def test_a_stage_has_its_weights_and_any_position_is_found_directly():
    stages = [{"start": 10**12, "end": 10**12 + 4, "weights": [0, 1]}]
    stream = SampleStream([range(10**13), range(-(10**13), 0)], [1, 0], shuffle=False, num_samples=8, stages=stages)
    stream.seek(10**12 - 2)
    assert [row - 10**12 if row > 0 else row + 10**13 for row in stream] == [-2, -1, 0, 1, 2, 3, 0, 1]


def test_a_checkpoint_of_format_1_goes_on_under_other_weights():
    first = SampleStream(CORPORA[:2], [3, 1], shuffle=False)
    (position := DataPosition(first, None, 4, 9, None)).start(0, None, 0, False)
    stored = position.state() | {"samples": 8, "trained": 8}
    del stored["mixture"], stored["first_batch"]
    second = DataPosition(SampleStream(CORPORA[:2], [1, 1], shuffle=False), None, 4, 9, None)
    second.start(2, stored_position(stored, 2), 0, accept_data_change=True)
    assert sorted(second.stream.__getitems__([0, 1])) == [6, 1002]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"start": 0.2, "end": 0.6, "weights": [1, 1]}, {"start": 0.5, "weights": [1, 2]}], "1 and 2 overlap"),
        ([{"start": 0.5, "weights": [1, 1]}, {"start": 0.5, "weights": [1, 2]}], "1 and 2 overlap"),
        ([{"start": 0.5, "end": 0.4, "weights": [1, 1]}], "leaves it no step"),
        ([{"start": 0.5, "weights": [1]}], "one for each of the 2 corpora"),
        ([{"start": 0.5, "weights": [0, 0]}], "not all 0"),
        ([{"start": "80%", "weights": [1, 1]}], "share from 0 to 1"),
        ([{"begin": 0.5, "weights": [1, 1]}], "Give it a start"),
        ([{"start": 1, "weights": [1, 1]}], "when the run is over"),
    ],
)
def test_stages_that_cannot_be_are_refused(stages, message):
    with pytest.raises(InputError, match=message):
        SampleStream(CORPORA[:2], stages=stages)


@pytest.mark.parametrize("length", [2, 5, 64])
def test_start_tokens_begin_each_document_and_row_and_displace_nothing(length, corpus):
    start, spans = 2, [(0, corpus.document_start(9)), (corpus.document_start(20), corpus.document_start(30))]
    expected = np.concatenate([[start, *corpus[number]] for number in [*range(9), *range(20, 30)]]).tolist()
    windows = MemmapDataset(corpus, length, spans=spans, start_token_id=start)
    assert windows.num_tokens == len(expected)
    for epoch in (0, 3):
        numbers = np.arange(len(windows))
        rows = windows.draw(numbers, numbers * 0 + epoch, None)
        for row, first, size in zip(rows, *windows.extents(numbers, numbers * 0 + epoch), strict=True):
            text = (expected * 2)[first : first + size]
            assert row["input_ids"].tolist() == [start] * (text[0] != start) + text
            assert ((row.boundaries == 3) == (row["input_ids"] == start)).all()


def test_a_token_file_that_has_start_tokens_gets_no_second_one(tmp_path):
    np.array([2, 7, 8, 3, 2, 9, 3, 2], np.uint16).tofile(tmp_path / "a.bin")
    windows = MemmapDataset(TokenCorpus(tmp_path / "a.bin", "uint16"), 3, start_token_id=2)
    assert [row["input_ids"].tolist() for row in windows] == [[2, 7], [2, 8, 3], [2, 9], [2, 3, 2]]


def test_a_stage_that_is_over_does_not_hinder_a_resume_with_a_larger_batch():
    def position(batch):
        stream = SampleStream(CORPORA[:2], [1, 0], stages=[{"start": 0, "end": 0.1, "weights": [0, 1]}])
        return DataPosition(stream, None, batch, STEPS, None)

    (first := position(1)).start(0, None, 0, False)
    for _ in range(10):
        first.advance(torch.zeros(9))
    (second := position(8)).start(10, stored_position(first.state(), 10), 0, False)
    assert second.stream.passes(18) == [16 / 7, 2 / 3]
