"""`background_save`, `keep_every`, and saves late in a run."""

import errno
import json
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

from hf_pretrain import InputError, ResumableLoop, SampleStream, latest_checkpoint
from hf_pretrain.checkpointing import host_memory
from hf_pretrain.checkpointing.checkpoint import Checkpoint
from hf_pretrain.compat.deferred_writes import DeferredWrites
from hf_pretrain.metrics.history import read_history
from hf_pretrain.runner.log import logging_to, note_in_file

from ..launching import flags, run_recipe
from ..parts import At, arguments, documents, make_model
from .test_checkpoints import COLLATOR, TOKENIZER, make, steps, train


class Gate(TrainerCallback):
    """Holds the first write back until `step` has ended, and then until it is done or has raised the `error`."""

    def __init__(self, monkeypatch, step, error=None):
        self.step, self.opened, self.saves, self.thread, write = step, threading.Event(), [], None, DeferredWrites.write

        def held(deferred):
            if self.thread is None:
                self.thread = threading.current_thread()
                assert self.opened.wait(60)
                if error:
                    raise error
            write(deferred)

        monkeypatch.setattr(DeferredWrites, "write", held)

    def on_step_begin(self, args, state, control, **kwargs):
        self.now = state.global_step + 1
        if state.global_step == self.step:
            self.before = latest_checkpoint(args.output_dir)
            self.opened.set()
            self.thread.join()

    def on_save(self, args, state, control, **kwargs):
        whole = Checkpoint.open(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        self.saves.append((whole.step, self.now))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_checkpoint_holds_its_own_step_and_on_save_waits_for_it(optimizer, tmp_path, monkeypatch):
    settings = {"max_steps": 8, "save_steps": 4, "optimizer": optimizer}
    train(blocking := tmp_path / "blocking", **settings)
    gate = Gate(monkeypatch, 6)
    folder = tmp_path / "background"
    train(folder, gate, background_save=True, **settings)
    assert gate.before is None and gate.saves == [(4, 7), (8, 8)]
    for name in ("model.safetensors", "optimizer.pt", "scheduler.pt"):
        load = (lambda path: path.read_bytes()) if name.endswith("tensors") else torch.load
        found, wanted = (load(one / "checkpoint-4" / name) for one in (folder, blocking))
        if name == "optimizer.pt":
            torch.testing.assert_close(found.pop("state"), wanted.pop("state"), rtol=0, atol=0)
        assert found == wanted


def test_a_failed_write_is_reported_at_the_next_step_and_deletes_nothing(tmp_path, monkeypatch):
    settings = {"max_steps": 9, "save_steps": 4, "save_total_limit": 1, "background_save": True}
    train(tmp_path, At(2), **settings)
    trainer = make(tmp_path, Gate(monkeypatch, 5, OSError(errno.ENOSPC, "No space left on device")), **settings)
    with pytest.raises(InputError, match="is full"):
        trainer.train(True)
    assert trainer.state.global_step == 6 and steps(tmp_path) == [2] and not (tmp_path / ".staging").exists()
    assert json.loads((tmp_path / "status.json").read_text())["status"] == "failed"


def test_a_log_on_a_full_disk_does_not_hide_the_runs_error(tmp_path, capsys):
    (tmp_path / "train.log").symlink_to("/dev/full")
    with pytest.raises(InputError, match="the cause"), logging_to(tmp_path):
        note_in_file("a line")
        raise InputError("the cause")
    assert not capsys.readouterr().err


def test_the_end_of_a_loop_waits_for_the_write(tmp_path, monkeypatch):
    threading.Timer(0.5, Gate(monkeypatch, None).opened.set).start()
    args = arguments(tmp_path, max_steps=9, save_steps=2, background_save=True)
    with ResumableLoop(
        Accelerator(cpu=True), args, make_model("bart", TOKENIZER), COLLATOR, SampleStream(documents(9))
    ) as loop:
        for _ in loop:
            if loop.step == 3:
                break
    assert latest_checkpoint(tmp_path).endswith("-2")


def test_the_buffers_are_reused(tmp_path):
    deferred, places = DeferredWrites(), []
    for value in (1.0, 2.0):
        with deferred.collecting(tmp_path):
            places.append(deferred.keep(tensor := torch.full((9,), value)))
            torch.save({"x": tensor[:4]}, tmp_path / "optimizer.pt")
        tensor.zero_()
        deferred.write()
        assert torch.load(tmp_path / "optimizer.pt")["x"].tolist() == [value] * 4
    assert places[0] is places[1]


@pytest.mark.parametrize(
    ("more", "limits", "deferred"), [("", [], 1), ("", [0], 0), ("--background_save false", [], 0)]
)
def test_a_recipe_saves_in_the_background_if_the_host_has_room(
    more, limits, deferred, text_file, tmp_path, monkeypatch, capsys
):
    calls, collecting = [], DeferredWrites.collecting
    monkeypatch.setattr(DeferredWrites, "collecting", lambda *given: calls.append(1) or collecting(*given))
    monkeypatch.setattr(host_memory, "_limits", lambda: limits)
    words = flags(text_file, tmp_path, f"--max_steps 2 --save_steps 1 --num_previews 0 {more}")
    assert run_recipe("bart", [*words, "--dry_run"]) == 0
    plan = capsys.readouterr().out
    assert ("Background saves: " in plan) == (not more) and ("so saves will block" in plan) == bool(limits)
    assert run_recipe("bart", words) == 0 and len(calls) == deferred and steps(tmp_path) == [1, 2]


def test_keep_every_saves_and_its_checkpoints_outlast_the_flag(tmp_path):
    train(tmp_path, max_steps=7, save_total_limit=1, keep_every=3)
    assert steps(tmp_path) == [3, 6, 7]
    train(tmp_path, max_steps=10, save_total_limit=1)
    assert steps(tmp_path) == [3, 6, 10]


def test_keep_every_does_not_save_the_last_epoch_twice(tmp_path):
    train(tmp_path, save_strategy="epoch", keep_every=3)
    assert steps(tmp_path) == [3, 5, 6] and not (tmp_path / "set-aside").exists()


def test_a_long_history_stays_out_of_trainer_state_and_comes_back_whole(tmp_path):
    lines = [{"step": 0, "note": number} for number in range(5000)]
    trainer = make(tmp_path, At(1, lambda control: trainer.state.log_history.extend(lines)), At(4))
    trainer.train()
    assert len(json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())["log_history"]) == 100
    assert read_history(tmp_path / "checkpoint-4") == trainer.state.log_history[:5004]
    history = train(tmp_path).state.log_history
    assert history[:5000] == lines and [line["step"] for line in history[5000:5006]] == [1, 2, 3, 4, 5, 6]
