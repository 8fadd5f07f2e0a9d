"""Streamed runs on local files."""

import collections
import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import threading

import numpy as np
import psutil
import pytest
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.filters import LambdaFilter
from datatrove.pipeline.readers import ParquetReader

import hf_pretrain as hp

from ..cluster.runs import series
from ..launching import final_weights
from ..parts import distinct_documents, make_tokenizer, write_jsonl
from .conftest import TEXTS
from .runs import BATCH, STEPS, die, row_hash

TOKENIZER = make_tokenizer("wordpiece")


def ids_of(texts):
    return [np.array(ids) for ids in TOKENIZER(texts, add_special_tokens=False)["input_ids"]]


def bytes_below(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def larger_eras():
    """They are quicker to make, and harder to keep within the limit."""
    importlib.import_module("hf_pretrain.runner.streaming")._ERAS_IN_LIMIT = 6


def test_two_epochs_of_a_corpus_of_ten_times_the_limit(runs, saved_tokenizer):
    texts = distinct_documents(43_000, sentences=4)  # Each is one row.
    path = write_jsonl(runs.folder / "a.jsonl", texts)
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            sizes.append(bytes_below(runs.cache))

    threading.Thread(target=watch, daemon=True).start()
    usual = f"--streaming --num_train_epochs 2 --tokenizer_name {saved_tokenizer} --save_steps 999"
    more = f"--train_file {path} --global_batch_size 512 --per_device_train_batch_size 512"
    output = runs.train(more, "mlm", usual=usual, at=(None, larger_eras)).check()
    done.set()
    assert path.stat().st_size >= 10**7 and 2e5 < max(sizes) <= 10**6

    rows = [row for _, row in sorted(runs.samples().items())]
    epoch = int(re.search(r"Epoch 1 of \S+ ends after ([\d,]+) rows", output)[1].replace(",", ""))
    first, second = rows[:epoch], rows[epoch : 2 * epoch]
    records = runs.cache.glob("samples/*/where.json")
    (record,) = (path for path in records if "share" not in json.loads(path.read_text()))  # A sample's has that.
    held_out = hp.TokenCorpus(record.with_name("tokens.bin"))
    wanted = set(map(row_hash, ids_of(texts))) - {row_hash(ids[:-1]) for ids in held_out}
    assert sorted(first) == sorted(wanted) and len(set(second)) == len(second) and set(second) <= wanted
    assert len(rows) == pytest.approx(2 * epoch, rel=0.02) and first[:50] != second[:50]


def test_a_plain_loop_on_a_staged_mixture_with_a_learnt_tokenizer_resumes_exactly(runs, local):
    small = write_jsonl(runs.folder / "small.jsonl", distinct_documents(60, 7))  # One era serves all its epochs.
    more = f"--train_file {local} {small} --train_weights 1 0 --global_batch_size 32 --cache_limit 1.2MB "
    more += '--stages {"start":0.3,"weights":[1,1]}'
    usual = "--streaming --max_tokens 40k --vocab_size 420"
    runs.train(more, "accelerate_loop", usual=usual).check()
    whole, steps = final_weights(runs.output), runs.last_step()
    for path in runs.output.glob("checkpoint-*"):
        if int(path.name.split("-")[1]) > 4:
            shutil.rmtree(path)
    output = runs.train(more, "accelerate_loop", usual=usual).check()
    assert "Training steps 5 to" in output and "Training a tokenizer" not in output and steps > 6
    assert final_weights(runs.output) == whole
    assert {"eval_small_loss", "eval_corpus_loss"} <= json.loads((runs.output / "eval_results.json").read_text()).keys()


def sample_little():
    """Or else the start would read all of so small a corpus, and find its fault."""
    importlib.import_module("hf_pretrain.runner.corpus_size").SAMPLE_BYTES = 5000


def test_a_broken_record_stops_every_rank_after_the_run_has_saved(runs):
    lines = write_jsonl(path := runs.folder / "a.jsonl", TEXTS[:2400]).read_text().splitlines()
    lines[1234] = lines[1234][:-3]
    path.write_text("\n".join(lines))
    more = f"--train_file {path} --dataloader_num_workers 1"
    output = runs.train(more, ranks=2, at=(None, sample_little)).check(2)
    assert re.search(r"error: \S+a.jsonl, line 1235: it is not valid JSON.*--skip_broken.*has saved", output)
    assert runs.last_step() == len(series(runs.output)) < STEPS and "line 1235" in runs.status()["reason"]
    before = runs.samples()
    assert "Skipped 1 broken" in runs.train("--skip_broken").check()
    assert len(runs.samples()) == STEPS * BATCH > len(before)


def kill_the_maker():
    (maker,) = (child for child in psutil.Process().children() if child.name() != "sh")
    maker.send_signal(signal.SIGKILL)
    shutil.rmtree(f"{os.environ['HF_PRETRAIN_CACHE']}/eras", ignore_errors=True)


def test_the_cache_and_its_process_may_vanish_during_a_run(runs, local, left_alone):
    runs.train(f"--train_file {local}", at=(5, kill_the_maker)).check()
    assert runs.outcome() == left_alone


def test_large_token_files_are_never_scanned_and_a_run_keeps_its_way(runs, saved_tokenizer):
    block = np.concatenate([[*ids, TOKENIZER.sep_token_id] for ids in ids_of(TEXTS)]).astype("<u2")
    np.tile(block, 30).tofile(path := runs.folder / "a.bin")
    more, usual = f"--train_file {path} --dtype uint16", f"--max_steps 6 --tokenizer_name {saved_tokenizer}"
    runs.train(more, "bart", usual=usual, at=(5, die)).check(-9)
    runs.train(more, "bart", usual=usual).check()
    assert {path.name for path in runs.cache.iterdir()} == {"eras", "samples", "sizes"}
    assert "in a sample of the training data" in (runs.output / "README.md").read_text()
    assert "its order cannot change" in runs.train("--streaming false", "bart", usual=usual).check(2)


def test_a_validation_file_and_its_copies_never_reach_training(runs):
    train, given = (
        write_jsonl(runs.folder / "a.jsonl", TEXTS[:900]),
        write_jsonl(runs.folder / "b.jsonl", TEXTS[800:999]),
    )
    runs.train(f"--train_file {train} --validation_file {given} --validation_share 0", "mlm").check()
    assert set(runs.samples().values()) == set(map(row_hash, ids_of(TEXTS[:800])))


def test_a_dry_run_plans_for_a_larger_corpus(runs, local, saved_tokenizer):
    for more in ("", "--streaming"):
        usual = f"--tokenizer_name {saved_tokenizer} --dry_run --plan_tokens 2T --num_train_epochs 1 {more}"
        output = runs.train(f"--train_file {local}", usual=usual).check()
        assert "about 2T tokens, by --plan_tokens" in output
        assert 2 <= float(re.search(r"([\d.]+)T tokens in all", output)[1]) < 2.05  # With the rows' start tokens.
    assert not runs.output.exists() and len(list(runs.cache.glob("eras/*/*.json"))) == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--deduplicate", "Run `hf-pretrain prepare --deduplicate` once"),
        ("--max_documents 9", "--max_tokens"),
        ("--cache_limit lots", "such as 20GB"),
        ("--plan_tokens 2T", "--dry_run"),
        ("--dataset_revision main", "needs --dataset_name"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way(more, message, runs, local):
    assert message in runs.train(f"--train_file {local} {more}").check(2)


def test_a_step_takes_the_documents_of_the_step_before(local, saved_tokenizer, tmp_path):
    steps = [ParquetReader(str(local)), LambdaFilter(lambda page: "你" in page.text)]
    steps.append(hp.PrepareStep(tmp_path / "parts", saved_tokenizer))
    LocalPipelineExecutor(steps, tasks=3, workers=2, logging_dir=str(tmp_path / "logs"), start_method="fork").run()
    wanted = hp.prepare([[text for text in TEXTS if "你" in text]], tmp_path / "one", TOKENIZER)
    assert collections.Counter(map(tuple, hp.TokenCorpus(tmp_path / "parts"))) == collections.Counter(
        map(tuple, wanted)
    )
    assert json.loads((tmp_path / "parts/part-00002-of-00003/manifest.json").read_text())["documents"]
