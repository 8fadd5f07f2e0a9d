"""A stop request at each point of a run, from start-up to publishing."""

import functools
import importlib
import os
import signal

import pytest

from ..hub.test_hub import PUSH, hub  # noqa: F401
from .runs import assert_identical, read, series, train


def signal_in(target):
    """Send this rank SIGUSR1 whenever it calls `module:Class.method` or `module:function`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)

    def interrupted(*arguments, **named):
        os.kill(os.getpid(), signal.SIGUSR1)
        return original(*arguments, **named)

    setattr(owner, name, interrupted)


def at(target):
    return functools.partial(signal_in, target)


def status(folder):
    return read(folder / "status.json")


def test_while_preparing(text, finished, tmp_path, monkeypatch):
    expected = finished("bart", "ddp")
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "cache"))
    output = train(text, tmp_path, "bart", "ddp", before=at("hf_pretrain.data.prepare.shards:ShardWriter.write")).check(
        75
    )
    assert status(tmp_path) == {"status": "stopped", "reason": "SIGUSR1"} and "Traceback" not in output
    train(text, tmp_path, "bart", "ddp").check()
    assert_identical(tmp_path, expected)


@pytest.mark.parametrize("recipe", ["bart", "accelerate_loop"])
def test_during_an_evaluation(recipe, text, finished, tmp_path):
    train(text, tmp_path, recipe, "fsdp2", before=at("hf_pretrain.evaluation.evaluation:Evaluation.run")).check(75)
    assert status(tmp_path)["status"] == "stopped" and not series(tmp_path, "eval_loss")
    assert "Training steps 3 to 4" in train(text, tmp_path, recipe, "fsdp2").check()
    assert_identical(tmp_path, finished(recipe, "fsdp2"))


def test_during_the_final_save(text, finished, tmp_path):
    train(text, tmp_path, "bart", "ddp", before=at("transformers:Trainer.save_state")).check()
    assert status(tmp_path) == {"status": "finished"}
    assert_identical(tmp_path, finished("bart", "ddp"))


def test_during_the_final_metrics(text, tmp_path):
    train(text, tmp_path, "pinyin", before=at("hf_pretrain:InputMethod.candidates")).check(75)
    assert status(tmp_path)["status"] == "stopped"
    train(text, tmp_path, "pinyin").check()
    assert "eval_p_at_1_full" in read(tmp_path / "eval_results.json")


@pytest.mark.parametrize(
    ("more", "target", "statuses"),
    [
        ("", "hf_pretrain.evaluation.evaluation:Evaluation.run", [75, 75]),
        ("--hub_strategy end", "transformers:Trainer.save_state", [75, 0]),
    ],
)
def test_while_an_upload_hangs(more, target, statuses, hub, text, tmp_path):  # noqa: F811
    hub.fault = lambda kind: kind == "upload" and hub.closing.wait() and None
    more += f" {PUSH} --stop_timeout 1 --hub_timeout 10000"
    result = train(text, tmp_path, "bart", "ddp", more=more, before=at(target), timeout=200)
    assert result.statuses == statuses and status(tmp_path)["status"] == "stopped", result.output
    hub.fault = lambda kind: None
    train(text, tmp_path, "bart", "ddp", more=more).check()
    assert status(tmp_path) == {"status": "finished"} and "model.safetensors" in hub.files


def as_on_gpus():
    """NCCL's conditions: no second group can be made, and the answer is read a step late."""
    import torch.distributed as dist

    from hf_pretrain.training.stopping import StopRequests

    dist.new_group, dist.get_backend = None, lambda *_: "nccl"
    StopRequests.reads_late = lambda self: True
    if os.environ["RANK"] == "1":
        signal_in("hf_pretrain.loss.computer:LossComputer.__call__")


def test_ranks_agree_without_a_second_group(text, finished, tmp_path):
    assert "Stopping after step 2" in train(text, tmp_path, "bart", "ddp", before=as_on_gpus).check(75)
    train(text, tmp_path, "bart", "ddp").check()
    assert_identical(tmp_path, finished("bart", "ddp"))


def with_locks_of_its_own():
    import fcntl

    if os.environ["RANK"] == "1":
        fcntl.lockf = lambda *_: None


def test_a_shared_cache_with_local_locks_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "cache"))
    assert "but its locks are not" in train(text, tmp_path, "bart", "ddp", before=with_locks_of_its_own).check(2)
    assert not any((tmp_path / "cache").iterdir())


def crash_on_rank_1():
    from hf_pretrain.training.run import TrainingRun

    if os.environ["RANK"] == "1":
        TrainingRun.loss = lambda *_: 1 / 0


def test_the_status_has_another_ranks_failure(text, tmp_path):
    assert all(train(text, tmp_path, "bart", "ddp", before=crash_on_rank_1).statuses)
    assert status(tmp_path) == {"status": "failed", "reason": "On rank 1: ZeroDivisionError: division by zero"}
