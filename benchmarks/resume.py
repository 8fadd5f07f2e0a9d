"""The time from `train()` to the end of the first step, after a resume at ever later steps."""

import json
import shutil
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import hf_pretrain as hp
from hf_pretrain.runner.settings.arguments import Shape

from .bench import QUIET, Bench, Stopwatch, bart, clock, table

ROWS = 4
ROW = {"input_ids": list(range(200, 216))}


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self) -> Any:
        while True:
            yield ROW


class OneStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop, control.should_save = True, state.global_step == 1


def first_step(bench: Bench, with_stream: bool, step: int) -> float:
    """The stock Trainer both times. A checkpoint of step 1 is edited to say that it is of `step`."""
    shutil.rmtree(folder := bench.scratch / "resume", ignore_errors=True)
    collator = hp.DataCollatorForBartDenoising(bench.tokenizer)
    for checkpoint in (None, str(folder / "checkpoint-1")):
        args = TrainingArguments(str(folder), per_device_train_batch_size=ROWS, max_steps=2 * 10**6, **QUIET)
        data, callbacks = (
            (hp.SampleStream([ROW] * 1000), [hp.CheckpointOffsetCallback()]) if with_stream else (Endless(), [])
        )
        model = bart(bench.tokenizer, Shape(16, 1, 2))
        trainer = Trainer(model, args, collator, data, callbacks=[*callbacks, OneStep(), watch := Stopwatch()])
        trainer.remove_callback(PrinterCallback)
        start = clock()
        trainer.train(checkpoint)
        state = json.loads((path := folder / "checkpoint-1/trainer_state.json").read_text())
        if with_stream:
            state["stateful_callbacks"]["CheckpointOffsetCallback"]["position"]["samples"] = step * ROWS
        path.write_text(json.dumps(state | {"global_step": step}))
    return watch.marks[1] - start


def run(bench: Bench) -> None:
    rows = [
        [
            f"{step:,}",
            f"{first_step(bench, True, step):.2f}",
            f"{first_step(bench, False, step):.2f}" if step <= 10**4 else "not run",
        ]
        for step in (100, 1000, 10_000, 1_000_000)
    ]
    table("Seconds to the first step after a resume", ["Step", "SampleStream and callback", "Iterable dataset"], rows)
