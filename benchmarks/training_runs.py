"""Timed runs of the recipes and of the stock Trainer, with the same text, tokenizer and held-out rows."""

import argparse
import contextlib
import importlib
import io
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

import hf_pretrain as hp
from hf_pretrain.modeling.init import initialize, initialize_output_bias
from hf_pretrain.training.loader import first_batches

from .bench import QUIET, Stopwatch

ROW = 64
# What the first release did at the size `tiny`, and its shapes.
FIRST_RELEASE = (
    "--init normal --per_device_train_batch_size 32 --learning_rate 8e-3 --weight_decay 0.01 --adam_beta1 0.9 "
    "--embedding_lr_ratio 1 --head_lr_ratio 1 --position_lr_ratio 1 --muon_momentum 0.85 --warmup_steps 0.03 "
    "--decay_steps 0.4 --dropout 0"
)


class Result(NamedTuple):
    seconds: float
    loss: float


class Baseline(NamedTuple):
    """The stock Trainer with AdamW and its linear decay. `shaped` gives it our init."""

    rate: float
    batch: int
    shaped: bool


class Run(NamedTuple):
    recipe: str
    rows: int  # In the whole run.
    seed: int = 0
    flags: str = ""
    baseline: Baseline | None = None


class Runs:
    """Each result is printed, and kept in `log`, so that a benchmark that was cut short goes on where it was."""

    def __init__(self, text: Path, common: str, log: Path) -> None:
        self.text, self.common, self.log = text, common, log

    def __call__(self, run: Run) -> Result:
        key = repr((self.text.name, self.common, *run))
        known = dict(map(json.loads, self.log.read_text().splitlines())) if self.log.exists() else {}
        if key not in known:
            known[key] = _measure(run, self.text, self.common)
            with self.log.open("a") as file:
                print(json.dumps([key, known[key]]), file=file)
            print(run._replace(flags=run.flags.replace(FIRST_RELEASE, "first release")), known[key], flush=True)
        return Result(*known[key])


def _measure(run: Run, text: Path, common: str) -> Result:
    """Runs the recipe's own script, up to where it would train."""
    module = importlib.import_module(f"hf_pretrain.recipes.{run.recipe}")
    results: list[Result] = []

    class Timed(hp.Recipe):
        def train(self, model, collator, train, held_out, final_metrics=dict):  # type: ignore[no-untyped-def]
            self.plan_run(model, collator, train)
            results.append(_train(self.args, run, model, collator, train, held_out))

    flags = f"--model_size tiny --max_tokens {run.rows * ROW} --seed {run.seed} --eval_strategy no {common} {run.flags}"
    flags += " --tokenizer_kind wordpiece"  # The same for every recipe.
    if run.baseline or run.flags.startswith(FIRST_RELEASE):
        flags += " --architecture llama" * (run.recipe == "causal_lm")
    if run.baseline:  # The stock dropout: BART has some, and Llama none.
        flags += f" --init normal --dropout {0.1 * (run.recipe != 'causal_lm')}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        words = ["--train_file", str(text), "--output_dir", folder, *flags.split()]
        module.Recipe = lambda kind: Timed(kind, words)  # type: ignore[attr-defined]
        module.main()
    return results[0]


def _train(
    args: hp.RecipeArguments,
    run: Run,
    model: torch.nn.Module,
    collator: object,
    train: hp.SampleStream,
    held_out: hp.SampleStream,
) -> Result:
    folder, precision = args.output_dir + "/timed", {"bf16": args.bf16, "use_cpu": args.use_cpu}
    judge_args = hp.PretrainArguments(folder, per_device_eval_batch_size=64, **QUIET | precision)

    def held_out_loss(rows: int) -> float:
        judge = hp.PretrainTrainer(model, judge_args, collator)
        judge.remove_callback(PrinterCallback)
        (dataset,) = held_out.datasets
        return judge.evaluate(hp.SampleStream(dataset, num_samples=min(len(dataset), rows)))["eval_loss"]

    if run.baseline is None:
        args.max_tokens, args.max_steps = (
            None,
            math.ceil(run.rows / args.train_batch_size / args.gradient_accumulation_steps),
        )
        args.save_strategy = args.logging_strategy = "no"
        trainer = hp.PretrainTrainer(model, args, collator, train)
    else:
        rate, batch, shaped = run.baseline
        if shaped:
            initialize(model)
            initialize_output_bias(model, first_batches(train, collator, 2048))
        settings = {"learning_rate": rate, "warmup_steps": 0.05, "adam_beta2": 0.98, "weight_decay": 0.01}
        length = {"per_device_train_batch_size": batch, "max_steps": run.rows // batch, "seed": run.seed}
        stock = TrainingArguments(folder, remove_unused_columns=False, **QUIET | precision | settings | length)
        trainer = Trainer(model, stock, collator, train.datasets[0])
    trainer.add_callback(watch := Stopwatch())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return Result(watch.marks[-1] - watch.marks[0], held_out_loss(512))


def parse(description: str, **choices: tuple[str, ...]) -> tuple[argparse.Namespace, Runs]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path)
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--bf16", action="store_true", help="For all runs alike. A CPU needs AVX-512 BF16 or AMX.")
    parser.add_argument("--log", type=Path, default=Path("runs.jsonl"), help="Runs that are in it are not repeated.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # On a CPU, SDPA's backward pass is slow in bf16.
    eager = " --attn_implementation eager" * (not torch.cuda.is_available())
    return args, Runs(args.text, f"--bf16{eager}" if args.bf16 else "", args.log)
