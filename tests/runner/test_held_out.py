"""What a recipe evaluates on is not in its training data."""

import json
import random
import re
import shutil

import datasets
import numpy as np
import pytest
from hf_pretrain.data.held_out.recovery import find_again
from hf_pretrain.data.held_out.split import Split, split_corpora
from hf_pretrain.runner.held_out import choose_splits
from transformers import AutoTokenizer

import hf_pretrain as hp
from hf_pretrain.data.held_out.selection import hold_out

from ..crawl import edited, make_crawl
from ..launching import final_weights, flags, run_recipe
from ..parts import distinct_documents, from_hub, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer("wordpiece")
TEXTS = distinct_documents(400)


@pytest.fixture(scope="module")
def saved_tokenizer(tmp_path_factory):
    TOKENIZER.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def streams(folder, words, split="tokens"):
    with hp.Recipe(hp.RecipeArguments, ["--output_dir", str(folder / "run"), *words.split()]) as recipe:
        collator = hp.DataCollatorForCausalLM(recipe.load_tokenizer(), **recipe.collator_options)
        return recipe.load_windows(collator, split)


def runs(ids):
    return [tuple(ids[at : at + 20]) for at in range(len(ids) - 19)]


def seen_shares(train, held_out):
    """By brute force, over all training tokens in their order."""
    tokens = [int(token) for dataset in train.datasets for row in dataset for token in row["input_ids"]]
    known = set(runs(tokens))
    rows = [runs(list(row["input_ids"])) for dataset in held_out.datasets for row in dataset]
    return [sum(run in known for run in row) / len(row) for row in rows if row]


@pytest.mark.parametrize("split", ["tokens", "sentences"])
@pytest.mark.parametrize("form", ["text", "tokens", "two corpora"])
def test_no_evaluation_row_was_trained_on(form, split, saved_tokenizer, tmp_path):
    pages = make_crawl(TEXTS)[0]
    files = [write_jsonl(tmp_path / "a.jsonl", pages)]
    if form == "tokens":
        np.save(tmp_path / "a.npy", np.concatenate(list(hp.prepare(files, tmp_path / "corpus", TOKENIZER))))
        files = [tmp_path / "a.npy"]
    elif form == "two corpora":
        files = [write_jsonl(tmp_path / f"{half}.jsonl", pages[half::2]) for half in range(2)]
    words = f"--train_file {' '.join(map(str, files))} --tokenizer_name {saved_tokenizer} --max_length 48"
    train, held_out = streams(tmp_path, words, split)
    shares = seen_shares(train, held_out)
    assert len(shares) > 30 and max(shares) <= 0.5
    assert sum(one.num_tokens for one in train.datasets) > 0.88 * sum(one.corpus.num_tokens for one in train.datasets)
    log = (tmp_path / "run/train.log").read_text()
    assert "exact duplicates" in log and "copies or near copies" in log


def test_on_a_crawl_of_real_text(real_data, tmp_path):
    from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
    lines = (real_data / "zh/csl_abstracts.jsonl").read_text().splitlines()
    path = write_jsonl(tmp_path / "a.jsonl", make_crawl([json.loads(line)["text"] for line in lines])[0])
    words = f"--train_file {path} --tokenizer_name google-bert/bert-base-chinese --max_length 64"
    shares = seen_shares(*streams(tmp_path, words))
    assert len(shares) > 200 and max(shares) <= 0.5


def test_exactly_the_copies_leave_training_and_a_stored_split_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._BLOCK", 1000)
    short = [text[:6] for text in TEXTS]
    originals = [text for pair in zip(TEXTS, short, strict=True) for text in pair]
    one = hp.prepare([originals], tmp_path / "one", TOKENIZER)
    others = [edited(text, random.Random(0), 25) if len(text) > 6 else text for text in originals]
    two = hp.prepare([others + distinct_documents(400, 1)], tmp_path / "two", TOKENIZER)
    proposed = hold_out(one, 0.05, TOKENIZER.sep_token_id)[1]
    first, second = split_corpora([one, two], [proposed, []], 0.05, TOKENIZER.sep_token_id)
    assert first == Split(proposed) and second == Split([], proposed)
    assert Split.from_json(second.to_json()) == second

    # A corpus that is added holds out nothing that the first has been trained on.
    kept, added = split_corpora([one, two], [first, hold_out(two, 0.05, None)[1]], 0.05, TOKENIZER.sep_token_id)
    assert kept == first and added.copies == proposed and added.held_out[0][0] >= one.num_tokens


def test_a_validation_file_is_measured_and_left_out_of_its_folder(saved_tokenizer, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", TEXTS[:100])
    write_jsonl(folder / "mine.jsonl", TEXTS[90:130])
    more = (
        f"--tokenizer_name {saved_tokenizer} --validation_file {folder}/mine.jsonl --validation_share 0 --max_steps 1"
    )
    assert run_recipe("causal_lm", flags(folder, tmp_path / "run", more)) == 0
    share = re.search(r"warning: (\d+\.\d)% of the text of mine", (tmp_path / "run/train.log").read_text())[1]
    assert 22 < float(share) < 28 and f"| mine | {share}% |" in (tmp_path / "run/README.md").read_text()


def test_text_that_is_all_copies_is_said_to_be(saved_tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:2] * 100)
    streams(tmp_path, f"--train_file {path} --tokenizer_name {saved_tokenizer} --max_length 32")
    assert re.search(r"warning: (9\d|100)\.\d% of the text of a ", (tmp_path / "run/train.log").read_text())


def test_a_run_inside_its_data_folder_resumes_with_its_split_after_the_cache_is_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", make_crawl(TEXTS[:100])[0])
    words = flags(folder, folder / "run", "--max_steps 4 --save_steps 2 --deduplicate")
    assert run_recipe("causal_lm", words) == 0
    whole = final_weights(folder / "run")
    shutil.rmtree(folder / "run/checkpoint-4")
    shutil.rmtree(tmp_path / "cache/splits")
    shutil.rmtree(tmp_path / "cache/overlap")
    monkeypatch.delattr("hf_pretrain.runner.held_out.seen_tokens")
    next(tmp_path.glob("cache/corpora/*/shard-00000.bin")).unlink()
    monkeypatch.delattr("hf_pretrain.runner.held_out.split_corpora")
    assert run_recipe("causal_lm", words) == 0 and final_weights(folder / "run") == whole


def test_a_cache_that_cannot_be_written_is_named(text_file, saved_tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(text_file / "cache"))
    assert run_recipe("causal_lm", flags(text_file, tmp_path, f"--tokenizer_name {saved_tokenizer}")) == 2
    assert "set HF_PRETRAIN_CACHE" in capsys.readouterr().err


def test_a_saved_dataset_of_ids_trains_if_its_tokenizer_is_named(saved_tokenizer, tmp_path, capsys):
    datasets.Dataset.from_dict(dict(TOKENIZER(TEXTS[:50]))).save_to_disk(tmp_path / "saved")
    words = flags(tmp_path / "saved", tmp_path / "run", "--max_steps 1")
    assert run_recipe("mlm", words) == 2 and "--tokenizer_name" in capsys.readouterr().err
    assert run_recipe("mlm", [*words, "--tokenizer_name", saved_tokenizer]) == 0


def test_texts_for_a_recipes_own_datasets_have_no_copies(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS * 3)
    with hp.Recipe(hp.RecipeArguments, ["--output_dir", str(tmp_path / "run"), "--train_file", str(path)]) as recipe:
        (train,), (held_out,) = recipe.load_texts(TOKENIZER)
    assert set(train) ^ set(held_out) == set(TEXTS) and 10 < len(set(held_out)) < 40


def resumed_streams(folder, words):
    """The evaluation rows and the training tokens that a resume would have."""
    train, held_out = streams(folder, f"{words} --accept_data_change")
    return [row["input_ids"].tolist() for one in held_out.datasets for row in one], seen_shares(train, held_out)


@pytest.mark.parametrize("more", ["", "--streaming"])
@pytest.mark.parametrize("change", ["appended", "inserted"])
def test_what_was_held_out_stays_so_when_text_is_added(change, more, saved_tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:200])
    words = flags(path, tmp_path / "run", f"--tokenizer_name {saved_tokenizer} --max_steps 1 {more}")
    assert run_recipe("causal_lm", words) == 0
    before, _ = resumed_streams(tmp_path, "")
    added = TEXTS[200:] + TEXTS[:200]  # With a copy of every held-out document.
    write_jsonl(path, TEXTS[200:201] + TEXTS[:200] + added if change == "inserted" else TEXTS[:200] + added)
    after, shares = resumed_streams(tmp_path, "")
    assert after == before and max(shares) == 0


def test_an_older_checkpoint_keeps_its_spans_only_while_they_are_whole_documents(tmp_path):
    spans = hold_out(hp.prepare([TEXTS[:200]], tmp_path / "before", TOKENIZER), 0.05, None)[1]
    assert find_again(hp.prepare([TEXTS], tmp_path / "appended", TOKENIZER), spans, None, None) == spans
    assert find_again(hp.prepare([["你好", *TEXTS]], tmp_path / "moved", TOKENIZER), spans, None, None) == []


@pytest.mark.parametrize("is_reread", [False, True])
def test_held_out_documents_that_have_changed_are_counted_and_after_a_fix_stay_out(is_reread, tmp_path, caplog):
    def held_out(texts, record, name):
        corpus = hp.prepare([texts], tmp_path / name, TOKENIZER)
        split = choose_splits({"a": corpus}, {"a": 0.05}, None, record, ["a"] * is_reread)["a"]
        starts = [corpus.document_start(number) for number in range(len(corpus))]
        return [number for number, at in enumerate(starts) if any(start <= at < stop for start, stop in split.held_out)]

    first, *others = held_out(TEXTS[:200], record := {}, "before")
    changed = [text[::-1] if number == first else text for number, text in enumerate(TEXTS[:200])]
    assert held_out(changed, record, "after") == [first] * is_reread + others
    assert "1 of its held-out documents are not found" in caplog.text
    assert record["a"].get("may_be_trained_on", False) == is_reread


def test_the_card_gives_no_overlap_once_the_held_out_text_is_gone(saved_tokenizer, tmp_path):
    words = flags(
        path := write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "run", f"--tokenizer_name {saved_tokenizer}"
    )
    assert run_recipe("causal_lm", [*words, "--max_steps", 1]) == 0
    write_jsonl(path, ["你" + text for text in TEXTS])
    assert run_recipe("causal_lm", [*words, "--max_steps", 2, "--accept_data_change"]) == 0
    assert "| a | unknown |" in (tmp_path / "run/README.md").read_text()
    assert "a holds out new documents" in (tmp_path / "run/train.log").read_text()


def test_a_streamed_corpus_keeps_its_held_out_text_under_a_new_name(saved_tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:200])
    given = write_jsonl(tmp_path / "given.jsonl", distinct_documents(400, 7))  # More than the first limit takes of it.
    more = f"--tokenizer_name {saved_tokenizer} --streaming --validation_file {given} --cache_limit 1MB"
    assert run_recipe("causal_lm", flags(path, tmp_path / "run", f"{more} --max_steps 1")) == 0
    before, _ = resumed_streams(tmp_path, "")
    more = f"{more} --max_steps 2 --cache_limit 9MB"  # Neither that nor the name is a change of the data.
    assert run_recipe("causal_lm", flags(path.rename(tmp_path / "b.jsonl"), tmp_path / "run", more)) == 0
    longer = write_jsonl(tmp_path / "c.jsonl", TEXTS[:300])
    assert resumed_streams(tmp_path, f"--train_file {longer}")[0] == before

    more += f" --train_file {tmp_path}/b.jsonl {longer} --max_steps 3 --accept_data_change"
    assert run_recipe("causal_lm", flags(path, tmp_path / "run", more)) == 0
    assert re.search(r"\| b \| 0.0% \|\n\| c \| unknown \|", (tmp_path / "run/README.md").read_text())


@pytest.mark.parametrize("limit", ["2MB", "20GB"])
def test_a_streamed_file_with_no_separators_loses_only_the_held_out_passages(limit, saved_tokenizer, tmp_path):
    np.save(tmp_path / "a.npy", ids := np.random.default_rng(0).integers(10, len(TOKENIZER), 120_000, "uint16"))
    words = f"--train_file {tmp_path}/a.npy --tokenizer_name {saved_tokenizer} --streaming --cache_limit {limit}"
    train, held_out = streams(tmp_path, f"{words} --max_length 64")
    assert 0.9 * len(ids) < train.datasets[0].num_tokens < len(ids) and np.mean(seen_shares(train, held_out)) < 0.01


def test_streamed_causal_rows_know_their_documents_without_words(saved_tokenizer, tmp_path, monkeypatch):
    monkeypatch.delattr("hf_pretrain.text.segmentation.boundaries.BoundaryFinder.__call__")
    words = f"--train_file {write_jsonl(tmp_path / 'a.jsonl', TEXTS)} --tokenizer_name {saved_tokenizer} --streaming"
    rows = streams(tmp_path, f"{words} --max_length 512")[0].__getitems__([0])
    batch = hp.DataCollatorForCausalLM(TOKENIZER, 512, isolate_documents=True)(rows)
    after_ends = batch["position_ids"][0, 1:][batch["input_ids"][0, :-1] == TOKENIZER.sep_token_id]
    assert len(after_ends) and not after_ends.any()
