"""What a recipe evaluates on is not in its training data."""

import collections
import json
import random
import re
import shutil

import datasets
import numpy as np
import pytest
from transformers import AutoTokenizer

import hf_pretrain as hp
from hf_pretrain.data.held_out.record import HeldOut
from hf_pretrain.data.held_out.spans import outside, pack_spans, tokens_in, unpack_spans
from hf_pretrain.data.held_out.whole import WholeCorpus
from hf_pretrain.runner.prepared import split_corpora

from ..crawl import edited, make_crawl
from ..launching import final_weights, flags, run_recipe
from ..parts import distinct_documents, from_hub, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer("wordpiece")
TEXTS = distinct_documents(400)
END = TOKENIZER.sep_token_id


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
    assert len(shares) > 15 and max(shares) <= 0.5
    assert sum(one.num_tokens for one in train.datasets) > 0.88 * sum(one.corpus.num_tokens for one in train.datasets)
    log = (tmp_path / "run/train.log").read_text()
    assert "exact duplicates" in log and "copies or near copies" in log


def test_on_a_crawl_of_real_text(real_data, tmp_path):
    from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
    lines = (real_data / "zh/csl_abstracts.jsonl").read_text().splitlines()
    path = write_jsonl(tmp_path / "a.jsonl", make_crawl([json.loads(line)["text"] for line in lines])[0])
    words = f"--train_file {path} --tokenizer_name google-bert/bert-base-chinese --max_length 64"
    shares = seen_shares(*streams(tmp_path, words))
    assert len(shares) > 100 and max(shares) <= 0.5


def test_exactly_the_copies_leave_training_and_a_stored_split_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._BLOCK", 1000)
    short = [text[:6] for text in TEXTS]
    originals = [text for pair in zip(TEXTS, short, strict=True) for text in pair]
    one = hp.prepare([originals], tmp_path / "one", TOKENIZER)
    others = [edited(text, random.Random(0), 25) if len(text) > 6 else text for text in originals]
    two = hp.prepare([others + distinct_documents(400, 1)], tmp_path / "two", TOKENIZER)
    shares = {"one": 0.05, "two": 0}
    texts, _ = split_corpora({"one": one, "two": two}, {}, shares, 10**6, END, record := {})
    held_out = sorted(unpack_spans(record["splits"]["one"]["held_out"]["spans"]))
    assert texts["one"].trained == outside(held_out, one.num_tokens)
    assert texts["two"].trained == outside(held_out, two.num_tokens)

    # A corpus that is added holds out nothing that the first has been trained on.
    split_corpora({"one": one}, {}, shares, 10**6, END, record := {})
    texts, _ = split_corpora({"one": one, "two": two}, {}, shares | {"two": 0.05}, 10**6, END, record)
    assert texts["one"].trained == outside(held_out, one.num_tokens)
    added = unpack_spans(record["splits"]["two"]["held_out"]["spans"])
    assert len(added) > 10 and all(span in held_out for span in added if span[0] < one.num_tokens)


@pytest.mark.parametrize("form", ["text", "tokens", "streamed"])
@pytest.mark.parametrize("count", [1, 3, 30])
def test_of_books_about_the_share_is_held_out(count, form, saved_tokenizer, tmp_path):
    books = ["".join(distinct_documents(600 // count, seed)) for seed in range(count)]
    path = write_jsonl(tmp_path / "a.jsonl", books)
    if form == "tokens":
        np.save(path := tmp_path / "a.npy", np.concatenate(list(hp.prepare([books], tmp_path / "corpus", TOKENIZER))))
    words = f"--train_file {path} --tokenizer_name {saved_tokenizer} --max_length 48 --validation_share 0.02"
    train, held_out = streams(tmp_path, words + " --streaming" * (form == "streamed"))
    total = sum(map(len, books))
    assert 0.01 < sum(len(row["input_ids"]) for row in held_out.datasets[0]) / total < 0.03
    assert train.datasets[0].num_tokens > 0.96 * total and max(seen_shares(train, held_out)) == 0


def test_pieces_of_books_stay_held_out_wherever_the_books_move(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._BLOCK", 3000)
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._SEARCHED", (100,))

    def held_out(texts, name, record):
        corpus = hp.prepare([texts], tmp_path / name, TOKENIZER)
        trained, chosen = split_corpora({"a": corpus}, {}, {"a": 0.1}, 10**6, END, record)
        pieces, ids = [ids.tolist() for ids in chosen.texts["a"]], np.concatenate(list(corpus)).tolist()
        seen = {run for start, stop in trained["a"].trained for run in runs(ids[start:stop])}
        assert seen.isdisjoint(run for piece in pieces for run in runs(piece))
        return pieces

    books = ["".join(distinct_documents(150, seed)) for seed in range(3)]
    pieces = held_out(books, "first", record := {})
    assert len(pieces) > 5 and held_out(books[::-1], "reversed", {}) == pieces
    assert held_out(["你好", *(book[3:] for book in books[::-1])], "edited", record) == pieces


def test_a_streamed_run_finds_its_pieces_again_with_no_cache(saved_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._BLOCK", 3000)
    monkeypatch.setattr("hf_pretrain.data.corpus.concatenated._SEARCHED", (100,))
    path = write_jsonl(tmp_path / "a.jsonl", ["".join(distinct_documents(150, seed)) for seed in range(3)])
    more = f"--tokenizer_name {saved_tokenizer} --streaming --validation_share 0.1 --max_steps 1"
    assert run_recipe("causal_lm", flags(path, tmp_path / "run", more)) == 0
    before, _ = resumed_streams(tmp_path, "")
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "empty"))
    assert resumed_streams(tmp_path, "")[0] == before


def test_a_corpus_that_repeats_a_few_documents_holds_out_one(tmp_path):
    corpus = hp.prepare([[text[:40] for text in TEXTS[:5]] * 4000], tmp_path, TOKENIZER)
    texts, held_out = split_corpora({"a": corpus}, {}, {"a": 0.0001}, 10**6, END, {})
    assert len(held_out.texts["a"]) == 1 and tokens_in(texts["a"].trained) == 0.8 * corpus.num_tokens


def trained_passages(train):
    return {run for dataset in train.datasets for row in dataset for run in runs(row["input_ids"].tolist())}


def passages_of(texts):
    return {run for ids in TOKENIZER(texts, add_special_tokens=False)["input_ids"] for run in runs(ids)}


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_a_validation_file_leaves_the_training_text(more, saved_tokenizer, tmp_path):
    validation = [*TEXTS[:20], *(edited(text, random.Random(0)) for text in TEXTS[20:40])]
    more += f" --tokenizer_name {saved_tokenizer} --validation_file {write_jsonl(tmp_path / 'v.jsonl', validation)}"
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    train, _ = streams(tmp_path, f"--train_file {path} --validation_share 0 {more}")
    assert trained_passages(train).isdisjoint(passages_of(TEXTS[:40]))
    assert train.datasets[0].num_tokens == sum(len(text) + 2 for text in TEXTS[40:])
    assert "0.0% of the text of v " in (tmp_path / "run/train.log").read_text()


@pytest.fixture
def trained_rows(monkeypatch):
    """Those of every step from now on, in their order."""
    step, rows = hp.PretrainTrainer.training_step, []

    def noting(trainer, model, batch, *more):
        rows.extend(tuple(ids[mask == 1].tolist()) for ids, mask in zip(batch["input_ids"], masks(batch), strict=True))
        return step(trainer, model, batch, *more)

    def masks(batch):
        return batch.get("attention_mask", batch["input_ids"] * 0 + 1)

    monkeypatch.setattr(hp.PretrainTrainer, "training_step", noting)
    return rows


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_a_branch_keeps_a_new_validation_file_out_and_its_card_is_true(more, trained_rows, saved_tokenizer, tmp_path):
    """Another run has used the cache with the same files, and has kept that one out from its start."""
    path, validation = write_jsonl(tmp_path / "a.jsonl", TEXTS[:100]), write_jsonl(tmp_path / "v.jsonl", TEXTS[:20])
    more += f" --tokenizer_name {saved_tokenizer} --max_length 32 --global_batch_size 32 --eval_strategy no"
    more += " --per_device_train_batch_size 32 --lr_scheduler_type constant --max_steps 2"
    assert run_recipe("causal_lm", flags(path, tmp_path / "other", f"{more} --validation_file {validation}")) == 0
    assert "| v | 0.0% |" in (tmp_path / "other/README.md").read_text()
    assert run_recipe("causal_lm", flags(path, tmp_path / "parent", more)) == 0
    trained_rows.clear()
    branch = f"--branch_from {tmp_path}/parent --validation_file {validation} --output_dir {tmp_path}/branch"
    assert run_recipe("causal_lm", f"{branch} --max_steps 16".split()) == 0  # Into the second epoch.
    trained = {run for row in trained_rows for run in runs(row)}
    assert len(trained_rows) == 14 * 32 and trained.isdisjoint(passages_of(TEXTS[:20]))
    assert "| v | unknown |" in (tmp_path / "branch/README.md").read_text()


@pytest.mark.parametrize("added", ["--validation_file {b}", "--train_file {a} {b} --train_weights 1000 1"])
def test_a_streamed_resume_that_holds_out_more_repeats_no_row_and_resumes_exactly(
    added, trained_rows, saved_tokenizer, tmp_path
):
    a, b = write_jsonl(tmp_path / "a.jsonl", TEXTS[:100]), write_jsonl(tmp_path / "b.jsonl", TEXTS[:10])
    more = f"--tokenizer_name {saved_tokenizer} --streaming --max_length 32 --eval_strategy no --save_steps 2"
    more += " --per_device_train_batch_size 32 --lr_scheduler_type constant --accept_data_change"
    assert run_recipe("causal_lm", flags(a, tmp_path / "run", f"{more} --max_steps 4")) == 0
    words = flags(a, tmp_path / "run", f"{more} {added.format(a=a, b=b)} --max_steps 8")
    assert run_recipe("causal_lm", words) == 0
    assert len(trained_rows) == 8 * 32
    assert max(collections.Counter(run for row in trained_rows for run in runs(row)).values()) == 1
    log = (tmp_path / "run/train.log").read_text()
    rows, passes = re.findall(r"Corpus a.jsonl: .* in (\d+) rows. The run makes ([\d.]+)", log)[-1]
    assert int(rows) * float(passes) == pytest.approx(8 * 32, abs=1)
    last = trained_rows[-64:]
    shutil.rmtree(tmp_path / "run/checkpoint-8")
    assert run_recipe("causal_lm", words) == 0 and trained_rows[8 * 32 :] == last


def test_a_validation_file_is_left_out_of_its_folder(saved_tokenizer, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", TEXTS[:100])
    write_jsonl(folder / "mine.jsonl", TEXTS[90:130])
    more = (
        f"--tokenizer_name {saved_tokenizer} --validation_file {folder}/mine.jsonl --validation_share 0 --max_steps 1"
    )
    assert run_recipe("causal_lm", flags(folder, tmp_path / "run", more)) == 0
    assert "| mine | 0.0% |" in (tmp_path / "run/README.md").read_text()
    tokens = sum(len(text) + 2 for text in TEXTS[:90])
    assert f"Corpus a.jsonl: {tokens:,} tokens" in (tmp_path / "run/train.log").read_text()


def test_text_that_is_all_copies_of_one_document_is_refused(saved_tokenizer, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:1] * 100)
    assert run_recipe("causal_lm", flags(path, tmp_path / "run", f"--tokenizer_name {saved_tokenizer}")) == 2
    assert "--validation_file with other text" in capsys.readouterr().err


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
    monkeypatch.delattr("hf_pretrain.runner.overlap.seen_tokens")
    next(tmp_path.glob("cache/corpora/*/shard-00000.bin")).unlink()
    monkeypatch.delattr("hf_pretrain.data.held_out.filter.HeldOutFilter.scan")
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
    assert set(train) ^ set(held_out) == set(TEXTS) and len(set(held_out)) == 8


def resumed_streams(folder, words):
    """The evaluation rows and the training tokens that a resume would have."""
    train, held_out = streams(folder, f"{words} --accept_data_change")
    return [row["input_ids"].tolist() for one in held_out.datasets for row in one], seen_shares(train, held_out)


@pytest.mark.parametrize("more", ["", "--streaming"])
@pytest.mark.parametrize("change", ["appended", "inserted", "1,500 in front"])
def test_what_was_held_out_stays_so_when_text_is_added(change, more, saved_tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:200])
    words = flags(path, tmp_path / "run", f"--tokenizer_name {saved_tokenizer} --max_steps 1 {more}")
    assert run_recipe("causal_lm", words) == 0
    before, _ = resumed_streams(tmp_path, "")
    added = TEXTS[200:] + TEXTS[:200]  # With a copy of every held-out document.
    in_front = {"appended": [], "inserted": TEXTS[200:201], "1,500 in front": distinct_documents(1500, 9, 2)}[change]
    write_jsonl(path, in_front + TEXTS[:200] + added)
    after, shares = resumed_streams(tmp_path, "")
    assert after == before and max(shares) == 0


def test_an_older_checkpoint_keeps_its_spans_only_while_they_are_whole_documents(tmp_path):
    def found(texts, name):
        return WholeCorpus(hp.prepare([texts], tmp_path / name, TOKENIZER), name, END).find(stored, thorough=True)[1]

    start = len(TEXTS[0]) + 1
    stored = HeldOut(None, np.empty(0, np.int64), {"spans": pack_spans([(start, start + len(TEXTS[1]) + 1)])})
    assert [ids.tolist() for ids in found(TEXTS, "appended")] == [TOKENIZER(TEXTS[1])["input_ids"][1:]]
    assert found(["你好", *TEXTS], "moved") is None


def test_a_held_out_document_that_was_edited_is_counted_and_stays_out_if_it_comes_back(tmp_path, caplog):
    def untrained(texts, name):
        corpus = hp.prepare([texts], tmp_path / name, TOKENIZER)
        spans = split_corpora({"a": corpus}, {}, {"a": 0.05}, 10**6, END, record)[0]["a"].trained
        starts = map(corpus.document_start, range(len(corpus)))
        return [number for number, at in enumerate(starts) if not any(start <= at < stop for start, stop in spans)]

    record = {}
    first, *others = untrained(TEXTS[:200], "before")
    changed = [text[::-1] if number == first else text for number, text in enumerate(TEXTS[:200])]
    assert untrained(changed, "after") == others and "has lost 1 of its held-out documents" in caplog.text
    assert untrained(TEXTS[:200], "restored") == [first, *others]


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
    assert re.search(r"\| b \| 0.0% \|\n\| c \| 0.0% \|", (tmp_path / "run/README.md").read_text())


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
