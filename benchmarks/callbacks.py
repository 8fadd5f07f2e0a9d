"""What all the callbacks cost a step, against the step of a `small` model.

The difference between two timings of a whole step would drown in noise. So the callbacks are timed around a model
that does next to nothing, on the same batches, and that difference is set against the real step.
"""

import contextlib
import io
import statistics
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

import hf_pretrain as hp
from hf_pretrain.runner.settings.arguments import SHAPES

from .bench import QUIET, Bench, Stopwatch, bart, table

DEFAULTS = hp.RecipeArguments.defaults({"model_size": "small", "train_file": ["text"]})


class Idle(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels: Any = None, **inputs: Any) -> dict[str, torch.Tensor]:
        return {"loss": self.weight.sum(), "logits": self.weight.expand(*inputs["decoder_input_ids"].shape, 1)}


class IdleTrainer(hp.PretrainTrainer):
    """It has every callback of ours, and the stock loss."""

    def _has_own_loss(self) -> bool:
        return False


def step_seconds(bench: Bench, kind: Any, model: Any, steps: int) -> float:
    settings = QUIET | {
        "logging_strategy": "steps",
        "logging_steps": 20,
        "max_steps": steps,
        "logging_nan_inf_filter": False,
    }
    args = TrainingArguments(
        str(bench.scratch / "run"), per_device_train_batch_size=DEFAULTS["per_device_train_batch_size"], **settings
    )
    collator = hp.DataCollatorForBartDenoising(bench.tokenizer, DEFAULTS["max_length"])
    stream = hp.SampleStream(hp.MemmapDataset(bench.corpus, DEFAULTS["max_length"], split="sentences"))
    previews = [hp.PreviewCallback()] if kind is IdleTrainer else []
    trainer = kind(model, args, collator, stream, callbacks=[*previews, watch := Stopwatch()])
    trainer.remove_callback(PrinterCallback)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return statistics.fmean(np.diff(watch.marks)[2:])


def run(bench: Bench) -> None:
    extra = step_seconds(bench, IdleTrainer, Idle(), 400) - step_seconds(bench, Trainer, Idle(), 400)
    step = step_seconds(bench, hp.PretrainTrainer, bart(bench.tokenizer, SHAPES["small"]), 6)
    table(
        "Callbacks",
        ["Added ms a step", "A small model's step, ms", "Share"],
        [[f"{1e3 * extra:.2f}", f"{1e3 * step:,.0f}", f"{extra / step:.3%}"]],
    )
