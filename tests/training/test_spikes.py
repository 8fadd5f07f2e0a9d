"""`skip_spikes`."""

import copy
import json
import math
import re

import pytest
import torch
from accelerate import Accelerator

from hf_pretrain import DataCollatorForCausalLM, InputError, PretrainTrainer, ResumableLoop, SampleStream
from hf_pretrain.compat.updates import skipping
from hf_pretrain.training.optim.optimizers import make_optimizer
from hf_pretrain.training.run import TrainingRun
from hf_pretrain.training.spikes import SpikeSkipper

from ..parts import At, arguments, documents, logged, make_model, make_tokenizer, weights

TOKENIZER = make_tokenizer("bpe")
COLLATOR = DataCollatorForCausalLM(TOKENIZER, 32)


def poison(monkeypatch, factors):
    """Multiply the losses of some steps."""
    loss = TrainingRun.loss
    monkeypatch.setattr(TrainingRun, "loss", lambda run, *given: loss(run, *given) * factors.get(run.step + 1, 1))


def train(folder, *callbacks, resume=True, **changes):
    args = arguments(folder, **{"max_steps": 24, "skip_spikes": True, "save_steps": 100} | changes)
    trainer = PretrainTrainer(make_model("llama", TOKENIZER), args, COLLATOR, documents(200), callbacks=list(callbacks))
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize("changes", [{}, {"optimizer": "muon"}, {"optim": "adafactor"}])
def test_a_skipped_update_changes_nothing_and_any_other_is_the_usual_one(changes, tmp_path):
    models = [make_model("llama", TOKENIZER) for _ in range(2)]
    plain, guarded = (make_optimizer(model, arguments(tmp_path, **changes)) for model in models)

    def step(model, optimizer, value):
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) * value
        optimizer.step()

    for value in (1.0, math.nan, 2.0, math.inf):
        with skipping(guarded, lambda: torch.tensor(not math.isfinite(value))):  # noqa: B023
            step(models[1], guarded, value)
        if math.isfinite(value):
            step(models[0], plain, value)
        assert torch.equal(*map(weights, models))
        torch.testing.assert_close(guarded.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)
    assert not hasattr(guarded, "found_inf")


def test_the_bar_follows_the_loss_and_the_norm_and_starts_anew_with_the_data():
    skipper = SpikeSkipper(torch.device("cpu"), {})

    def judge(loss, norm=1.0, regime="a", is_scaled=False):
        (copied := copy.deepcopy(skipper))._note(torch.tensor(norm))
        return bool(copied.judge(99, torch.tensor(loss), regime, is_scaled))

    assert judge(math.nan) and not judge(99.0)
    for step in range(20):
        skipper.judge(step, torch.tensor(4 + step % 3 / 100), "a")
    assert judge(5.0) and judge(4.0, norm=4.0) and judge(4.0, norm=math.inf)
    assert not (judge(4.2, norm=2.0) or judge(1.0) or judge(9.0, regime="b") or judge(4.0, math.inf, is_scaled=True))


def test_spikes_are_counted_and_logged_and_a_resume_is_exact(tmp_path, monkeypatch, caplog):
    poison(monkeypatch, {19: 50, 22: math.nan})
    whole = train(tmp_path / "whole")
    assert re.findall(r"Skipped step (\d+)", caplog.text) == ["19", "22"] and "Loss spike" not in caplog.text
    assert logged(whole, "skipped_steps") == [0] * 18 + [1] * 3 + [2] * 3 and weights(whole.model).isfinite().all()
    assert whole.run.position.samples == 24 * 4
    for step in (18, 22):
        train(tmp_path / "cut", At(step))
    resumed = train(tmp_path / "cut")
    assert torch.equal(weights(resumed.model), weights(whole.model)) and logged(resumed, "skipped_steps")[-1] == 2


def test_a_plain_loop_skips_too(tmp_path, monkeypatch):
    poison(monkeypatch, {19: 50})
    args, accelerator, moved = arguments(tmp_path, max_steps=20, skip_spikes=True), Accelerator(cpu=True), []
    with ResumableLoop(
        accelerator, args, make_model("llama", TOKENIZER), COLLATOR, SampleStream(documents(99))
    ) as loop:
        for (batch,) in loop:
            before = weights(loop.model)
            accelerator.backward(loop.loss(batch))
            loop.optimizer.step()
            loop.optimizer.zero_grad()
            moved.append(not torch.equal(before, weights(loop.model)))
        assert loop.metrics()["skipped_steps"] == 1
    assert moved == [True] * 18 + [False, True]


@pytest.mark.parametrize(("factor", "every", "kept"), [(50, 6, 18), (math.nan, 20, 20)])
def test_a_run_that_keeps_skipping_stops_and_names_a_checkpoint(factor, every, kept, tmp_path, monkeypatch):
    settings, samples = {"max_steps": 52, "save_steps": every, "save_total_limit": 1}, (50 - kept) * 4
    with monkeypatch.context() as patch:
        poison(patch, dict.fromkeys(range(21, 99), factor))
        with pytest.raises(InputError, match="since step 21") as error:
            train(tmp_path, **settings)
    advice = f"--resume_from_checkpoint {tmp_path}/checkpoint-{kept}, and with --skip_samples {samples} "
    assert advice in str(error.value) and advice in json.loads((tmp_path / "status.json").read_text())["reason"]
    resumed = train(tmp_path, resume=str(tmp_path / f"checkpoint-{kept}"), skip_samples=samples, **settings)
    assert logged(resumed, "skipped_steps")[-1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_on_a_gpu_the_host_does_not_wait_for_the_decision(optimizer, tmp_path):
    args, model = arguments(tmp_path, optimizer=optimizer, use_cpu=False), make_model("llama", TOKENIZER).cuda()
    accelerator, stepper, skipper = Accelerator(), make_optimizer(model, args), SpikeSkipper(model.device, {})
    losses, history = list(torch.tensor([4.0] * 17 + [40.0]).cuda()), []
    with skipper.attached(accelerator, stepper, lambda: (len(history), losses[len(history)], "one regime")):
        try:
            while len(history) < len(losses):
                torch.cuda.set_sync_debug_mode("error" if history else "default")  # The first step makes the state.
                for parameter in model.parameters():
                    parameter.grad = torch.ones_like(parameter)
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                stepper.step()
                history.append(weights(model))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(history[-1], history[-2]) and not torch.equal(history[-2], history[-3])
    assert skipper.line() == {"skipped_steps": 1}
