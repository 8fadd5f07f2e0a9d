"""Documents that only an index tells apart get an end token."""

import gzip
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_pretrain as hp
from hf_pretrain.data.formats.megatron import index_bytes
from hf_pretrain.data.sampling import windows
from hf_pretrain.text.segmentation.boundaries import DOCUMENT
from hf_pretrain.training.run import TrainingRun

from ...launching import flags, run_recipe
from ...parts import counting_tokenizer

TOKENIZER = counting_tokenizer()
START, END = TOKENIZER.cls_token_id, TOKENIZER.sep_token_id


def counting(lengths, first=105):
    return [part.tolist() for part in np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])]


def write(folder, documents, kind="megatron", name="a"):
    tokens, lengths = np.concatenate(documents).astype("<u2"), np.array(list(map(len, documents)))
    ends = lengths.cumsum()
    spans = "".join(f"{end - length},{end}\n" for end, length in zip(ends, lengths, strict=True))
    files = {
        "megatron": {".bin": tokens.tobytes(), ".idx": index_bytes(lengths, "<u2")},
        "datatrove": {".ds": tokens.tobytes(), ".ds.index": ends.astype("<u8").tobytes()},
        "olmo": {".npy": tokens.tobytes(), ".csv.gz": gzip.compress(spans.encode())},
    }
    for suffix, content in files[kind].items():
        (folder / f"{name}{suffix}").write_bytes(content)
    return folder


def ids(dataset):
    return [token for sample in dataset for token in sample["input_ids"].tolist()]


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=8),
    st.integers(1, 12),
    st.sampled_from(["megatron", "datatrove", "olmo"]),
)
def test_each_document_of_each_file_and_span_ends_once(tmp_path_factory, lengths, width, kind):
    bare, ended = counting(lengths), [[*one, END] for one in counting(lengths, 500)]
    folder = tmp_path_factory.mktemp("ids")
    for name, documents in zip("abc", (bare, ended, bare), strict=True):
        write(folder, documents, kind, name)
    corpus = hp.TokenCorpus(folder, "uint16")
    spans = [(0, corpus.document_start(1)), (corpus.document_start(2), corpus.num_tokens)]
    dataset = pickle.loads(pickle.dumps(hp.MemmapDataset(corpus, width, tokenizer=TOKENIZER, spans=spans)))
    wanted = [[*one, END] for one in bare]
    wanted = [wanted[0], *wanted[2:], *ended, *wanted]
    assert ids(dataset) == np.concatenate(wanted).tolist()
    starts = np.concatenate([sample.boundaries for sample in dataset]) == DOCUMENT
    assert np.array(ids(dataset))[starts].tolist() == [one[0] for one in wanted]


def test_the_start_token_follows_the_end_token(tmp_path):
    dataset = hp.MemmapDataset(write(tmp_path, counting([2, 1])), 8, tokenizer=TOKENIZER, start_token_id=START)
    assert ids(dataset) == [START, 105, 106, END, START, 107, END]


@pytest.mark.parametrize(
    "documents",
    [
        [[END, 105, 106], [END, 107]],
        [[105, 106, TOKENIZER.mask_token_id], [107, TOKENIZER.mask_token_id]],
        [[105, 106, 107], [108, END, 109], [110, 111, 112], [113]],  # Packed rows.
    ],
)
def test_documents_that_are_separated_in_another_way_stay_as_they_are(documents, tmp_path):
    assert (
        ids(hp.MemmapDataset(write(tmp_path, documents), 2, tokenizer=TOKENIZER)) == np.concatenate(documents).tolist()
    )


@pytest.fixture
def more(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    write(tmp_path, counting([7, 13] * 100))
    return f"--tokenizer_name {tmp_path}/tokenizer --num_previews 0"


@pytest.mark.parametrize("streaming", ["true", "false"])
def test_a_recipe_trains_on_separated_documents(streaming, more, tmp_path):
    rows, stock = [], TrainingRun.add_micro_batch

    def note(run, batch, loss):
        rows.extend(batch["labels"].numpy())
        stock(run, batch, loss)

    with mock.patch.object(TrainingRun, "add_micro_batch", note):
        words = flags(tmp_path / "a", tmp_path / "run", f"{more} --streaming {streaming} --max_steps 1")
        assert run_recipe("causal_lm", words) == 0
    before, after = np.concatenate([np.stack([row[:-1], row[1:]]) for row in rows], axis=1)
    is_last = (before >= 105) & np.isin((before - 105) % 20, [6, 19]) & (after >= 0)
    assert is_last.sum() > 5 and np.array_equal(after == END, is_last)


def test_a_run_that_had_no_end_tokens_resumes_and_says_so(more, tmp_path, capsys):
    words = flags(tmp_path / "a", tmp_path / "run", more)
    with mock.patch.object(windows, "with_end_tokens", lambda files, _: files):
        assert run_recipe("causal_lm", [*words, "--max_steps", 1]) == 0
    assert run_recipe("causal_lm", [*words, "--max_steps", 2]) == 0
    output = capsys.readouterr().out
    assert output.count("A fix since this run began changes the rows of a") == 1 and "new documents" not in output
