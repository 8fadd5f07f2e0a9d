"""Runs and `prepare` against a real S3 server, and against the Hub's real client."""

import collections
import contextlib
import functools
import importlib
import itertools
import os
import threading
import time

import numpy as np
import pytest
from datatrove.executor import LocalPipelineExecutor

import hf_pretrain as hp
from hf_pretrain.cli import main

from ..cluster.ranks import run
from ..launching import final_weights
from ..parts import make_tokenizer
from . import s3 as seaweedfs
from .conftest import TEXTS
from .runs import HUB_TOKEN, STEPS, die, hand_over

SOURCES = {
    "s3": "--train_file s3://data/corpus",
    "dataset": f"--dataset_name owner/text --hub_token {HUB_TOKEN}",
    "hub": f"--train_file hf://datasets/owner/text/data/*.parquet --hub_token {HUB_TOKEN}",
}
TOKENIZER = make_tokenizer("wordpiece")


@contextlib.contextmanager
def meanwhile(runs, action, then=lambda: None):
    """Gives the `at` for a run that waits at step 3 for `action`. `then` follows while it goes on."""

    def act():
        while not (runs.folder / "reached").exists():
            time.sleep(0.02)
        action()
        (runs.folder / "go").touch()
        then()

    (thread := threading.Thread(target=act, daemon=True)).start()
    yield 3, functools.partial(hand_over, runs.folder)
    thread.join(120)


def once_logged(runs, words, action):
    def wait():
        deadline = time.monotonic() + 100
        while words not in (runs.output / "train.log").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        action()

    return wait


@pytest.mark.parametrize("source", ["s3", "dataset"])
def test_a_killed_run_that_loses_its_cache_ends_with_the_same_weights(source, runs, s3, hub, left_alone):
    runs.train(SOURCES[source], at=(14, die)).check(-9)
    if source == "dataset":  # It goes on at its commit.
        hub.add_commit("main", "Remove some", {"data/train-0.parquet": b""})
    runs.train(SOURCES[source]).check()
    assert runs.outcome() == left_alone
    assert min(int(path.name.split("-")[1]) for path in runs.cache.glob("eras/*/*.json")) > 2
    assert not any(secret.encode() in runs.written() for secret in (HUB_TOKEN, seaweedfs.KEY, seaweedfs.SECRET))


@pytest.mark.parametrize("source", ["s3", "dataset"])
def test_another_number_of_ranks_sees_the_same_samples(source, runs, s3, hub, left_alone):
    runs.train(SOURCES[source], at=(10, die)).check(-9)
    runs.train(f"{SOURCES[source]} --dataloader_num_workers 1", ranks=2).check()
    assert runs.outcome()[0] == left_alone[0]


def test_a_run_waits_for_an_s3_server_that_goes_away(runs, s3, left_alone):
    with meanwhile(runs, s3.stop, once_logged(runs, "Cannot reach s3://data/corpus", s3.start)) as at:
        output = runs.train(SOURCES["s3"], at=at, AWS_MAX_ATTEMPTS="1").check()
    assert runs.outcome() == left_alone and "Cannot reach" in output


def test_a_run_rides_out_the_hubs_errors(runs, hub, left_alone):
    statuses = iter([429, 520, 503, 520])  # The client retries all but 520 by itself.
    hub.fault = lambda kind: next(statuses, None) if kind == "resolve" else None
    assert "Cannot reach" in runs.train(SOURCES["hub"]).check() and runs.outcome() == left_alone


def test_after_a_long_outage_every_rank_saves_and_stops(runs, hub, left_alone):
    with meanwhile(runs, lambda: setattr(hub, "fault", lambda kind: 520)) as at:
        url = f"--train_file {hub.url}/datasets/owner/text/resolve/main/data/train-0.parquet"
        hub.token = None
        output = runs.train(url, ranks=2, at=at, HF_PRETRAIN_RETRY_SECONDS="1").check(75)
    assert "has not answered for 1 seconds (status 520" in output and 3 <= runs.last_step() < STEPS
    assert runs.status() == {"status": "stopped", "reason": "data that cannot be read"}
    hub.fault = lambda kind: None
    runs.train(url).check()
    assert len(runs.outcome()[0]) == len(left_alone[0])


@pytest.mark.parametrize(
    ("more", "variables", "message"),
    [
        (SOURCES["s3"], {"AWS_SECRET_ACCESS_KEY": "wrongsecret"}, "Access to s3://data/corpus is denied"),
        ("--train_file s3://data/other", {}, "s3://data/other does not exist"),
        ("--train_file s3://key:wrongsecret@data/corpus", {}, "has a password"),
        (
            "--dataset_name owner/text --hub_token hf_wrongsecret",
            {},
            "Access to the dataset owner/text (train) is denied",
        ),
        (f"{SOURCES['dataset']} --dataset_revision v9", {}, "--dataset_revision"),
        (f"{SOURCES['dataset']} --dataset_split test", {}, "has the splits train"),
    ],
)
def test_wrong_keys_or_a_missing_object_fail_at_once(more, variables, message, runs, s3, hub):
    output = runs.train(more, **variables).check(2)
    assert message in output and "Trying again" not in output and b"wrongsecret" not in output.encode() + runs.written()


def test_an_object_that_changes_stops_the_run_and_its_resume(runs, s3, files):
    s3.fs.pipe({f"data/edited/{name}": content for name, content in files.items()})
    with meanwhile(runs, lambda: s3.fs.pipe("data/edited/data/train-1.parquet", files["data/train-2.parquet"])) as at:
        assert "train-1.parquet has changed" in runs.train("--train_file s3://data/edited", at=at).check(2)
    assert runs.status()["status"] == "failed" and runs.last_step() >= 3
    s3.fs.rm("data/edited/data/train-3.parquet")
    assert "(changed: train-1.parquet; gone: train-3.parquet)" in runs.train("").check(2)
    assert "begins a new epoch" in runs.train("--accept_data_change").check()


def in_proportion():
    """Samples and blocks as small beside this corpus as the real ones are beside a large one."""
    sizes = importlib.import_module("hf_pretrain.runner.corpus_size")
    sizes.SAMPLE_BYTES = sizes._LEARNT_BYTES = 20_000
    paths = importlib.import_module("hf_pretrain.remote.paths")
    paths._BLOCK = paths._PARQUET_BLOCK = 4096


def test_without_the_flag_a_dataset_is_read_once_at_one_commit(runs, hub, files):
    runs.train(SOURCES["dataset"], usual="--max_steps 1 --vocab_size 420", at=(None, in_proportion)).check()
    assert hub.sent < 1.8 * sum(map(len, files.values()))  # One pass, the samples, and the footers in each process.
    hub.add_commit("main", "Swap", {"data/train-0.parquet": files["data/train-1.parquet"]})
    runs.train(f"--hub_token {HUB_TOKEN}", usual="--max_steps 2").check()
    assert "has changed" in runs.train(f"--hub_token {HUB_TOKEN} --dataset_revision main", usual="--max_steps 3").check(
        2
    )


def documents_of(corpus):
    return collections.Counter(map(tuple, corpus))


@pytest.fixture(scope="module")
def prepared(local, tmp_path_factory):
    return hp.prepare(local, tmp_path_factory.mktemp("prepared"), TOKENIZER)


@pytest.mark.parametrize(("kind", "more"), [("prepared", "--streaming"), ("megatron", "--streaming"), ("prepared", "")])
def test_tokens_at_a_url_train_as_local_ones_do(kind, more, prepared, runs, s3, saved_tokenizer):
    s3.fs.put(f"{prepared.path}/", f"data/{kind}", recursive=True)
    if kind == "megatron":
        s3.fs.rm([f"data/{kind}/manifest.json", f"data/{kind}/shard-00000.boundaries"])
    name = "/shard-00000" * (kind == "megatron")
    usual, results = f"--max_steps 4 --tokenizer_name {saved_tokenizer} {more}", []
    for number, place in enumerate([prepared.path, f"s3://data/{kind}"]):
        runs.train(f"--train_file {place}{name} --output_dir {runs.folder}/{number}", usual=usual).check()
        results.append(final_weights(runs.folder / str(number)))
    assert results[0] == results[1] and (runs.cache / "downloads").exists() == (not more)


def test_prepare_reads_from_the_hub_and_writes_to_s3(prepared, s3, hub, saved_tokenizer, capsys):
    words = f"prepare {SOURCES['dataset']} --tokenizer {saved_tokenizer} --output s3://data/made".split()
    assert "8,000 documents" in run(main, [words]).check()
    assert s3.fs.cat("data/made/shard-00000.bin") == prepared.files[0].tokens.values.tobytes()
    assert (
        np.array_equal(hp.TokenCorpus("s3://data/made")[7], prepared[7])
        and "Preparing" not in run(main, [words]).check()
    )
    main(["inspect", "s3://data/made"])
    assert "owner/text (train)" in capsys.readouterr().out
    with pytest.raises(hp.InputError, match="--overwrite"):
        hp.prepare([TEXTS[:5]], "s3://data/made", TOKENIZER)
    assert len(hp.prepare([TEXTS[:5]], "s3://data/made", TOKENIZER, overwrite=True)) == 5
    assert not s3.fs.exists("data/made/.preparing") and not any(
        os.scandir(f"{os.environ['HF_PRETRAIN_CACHE']}/uploads")
    )


def test_datatrove_prepares_the_same_corpus_and_redoes_only_a_part_that_failed(
    prepared, s3, saved_tokenizer, tmp_path, monkeypatch
):
    tasks, output, uploads = 3, "s3://data/parts", itertools.count()
    step, upload = hp.PrepareStep(output, saved_tokenizer, "s3://data/corpus"), hp.data.prepare.preparation.upload

    def failing(file, target):
        if f"part-{tasks - 1:05}" in str(target) and next(uploads) == 2:
            raise hp.InputError("The node is lost.")
        upload(file, target)

    monkeypatch.setattr("hf_pretrain.data.prepare.preparation.upload", failing)
    execute = LocalPipelineExecutor([step], tasks=tasks, workers=1, logging_dir=str(tmp_path)).run
    with pytest.raises(hp.InputError, match="lost"):
        execute()
    with pytest.raises(hp.InputError, match=rf"not finished.*\[{tasks - 1}\]"):
        hp.TokenCorpus(output)
    first = s3.fs.find(f"{output}/part-00000-of-{tasks:05}", detail=True)
    LocalPipelineExecutor([step], tasks=tasks, workers=1, logging_dir=str(tmp_path)).run()
    assert s3.fs.find(f"{output}/part-00000-of-{tasks:05}", detail=True) == first
    assert documents_of(hp.MemmapDataset(output, 8).corpus) == documents_of(prepared)
