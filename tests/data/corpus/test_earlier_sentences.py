"""Corpora and runs from when only Chinese and Latin text had sentence ends."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest

import hf_pretrain as hp
from hf_pretrain.data.corpus.token_files import TokenFiles
from hf_pretrain.data.prepare import preparation
from hf_pretrain.data.sampling import windows
from hf_pretrain.data.streaming.sources import Counts
from hf_pretrain.data.streaming.tokens import TokenSource
from hf_pretrain.text import characters
from hf_pretrain.text.reading.files import Selection
from hf_pretrain.text.segmentation import boundaries
from hf_pretrain.text.segmentation.boundaries import SENTENCE
from hf_pretrain.text.tokenization.vocabulary import Vocabulary

from ...launching import flags, run_recipe
from ...parts import documents, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer("bpe")


def hindi(count, seed=0):
    generator = random.Random(seed)
    words = ["".join(generator.choices("कखगघचछजझ", k=3)) for _ in range(4 * count)]
    return ["। ".join(words[at : at + 4]) + "।" for at in range(0, len(words), 4)]


@contextlib.contextmanager
def earlier_release():
    kinds, write = characters.kinds().copy(), preparation.write_json
    kinds[ord("।")] = characters.PUNCTUATION

    def write_unmarked(path, manifest):
        write(path, {name: value for name, value in manifest.items() if name != "sentence_ends"})

    with (
        mock.patch.object(boundaries, "kinds", lambda: kinds),
        mock.patch.object(preparation, "write_json", write_unmarked),
        mock.patch.object(windows, "lacks_sentence_ends", return_value=False),
    ):
        yield


def levels(dataset):
    return np.concatenate([sample.boundaries for sample in dataset]).tolist()


def test_a_prepared_corpus_gets_its_sentences_whole_and_by_eras(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", hindi(10))
    with earlier_release():
        hp.prepare(text, tmp_path / "old", TOKENIZER)
    wanted = levels(hp.MemmapDataset(hp.prepare(text, tmp_path / "new", TOKENIZER), 32, split="sentences"))
    assert wanted.count(SENTENCE) == 30
    for tokenizer in (TOKENIZER, None):
        assert levels(hp.MemmapDataset(tmp_path / "old", 32, split="sentences", tokenizer=tokenizer)) == wanted
    source = TokenSource(TokenFiles([tmp_path / "old"], None, Selection()), Vocabulary.of(TOKENIZER), None, True)
    era = source.encoder(TOKENIZER)(source.sample(1 << 20).documents, Counts())
    assert era.levels[era.tokens != TOKENIZER.eos_token_id].tolist().count(SENTENCE) == 30


def test_a_corpus_of_chinese_and_english_keeps_its_own(tmp_path):
    with earlier_release():
        corpus = hp.prepare(write_jsonl(tmp_path / "a.jsonl", documents(200) + hindi(1)), tmp_path / "old", TOKENIZER)
    dataset = hp.MemmapDataset(corpus, 512, split="sentences", tokenizer=TOKENIZER)
    assert levels(dataset).count(SENTENCE) > 200 and SENTENCE not in dataset[-1].boundaries


def test_a_stored_run_resumes_on_whole_sentences_and_says_so(tmp_path, capsys):
    """Its default weights change too, with the number of rows."""
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    files = write_jsonl(tmp_path / "hi.jsonl", hindi(60, 1)), write_jsonl(tmp_path / "zh.jsonl", documents(30))
    more = f"--tokenizer_name {tmp_path}/tokenizer --max_length 26 --num_previews 0"
    words = [*flags(None, tmp_path / "run", more), "--train_file", *files]
    with earlier_release():
        assert run_recipe("bart", [*words, "--max_steps", 1]) == 0
    assert run_recipe("bart", [*words, "--max_steps", 2, "--max_length", 30]) == 2
    assert run_recipe("bart", [*words, "--max_steps", 2]) == 0
    assert capsys.readouterr().out.count("A fix since this run began changes the rows of hi.") == 1


def test_sentence_windows_of_another_tools_file_need_the_tokenizer(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5, 50))
    with pytest.raises(hp.InputError, match="Pass tokenizer="):
        hp.MemmapDataset(tmp_path, 8, split="sentences")
