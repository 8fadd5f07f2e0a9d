"""The first steps of a recipe's long run, with its default settings, for `roofline` and `plan`."""

import contextlib
import dataclasses
import importlib
import io
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from unittest import mock

import torch
import transformers as tf

import hf_pretrain as hp
from hf_pretrain.interfaces import Batch, CollateFn
from hf_pretrain.metrics.flops import FlopCounter
from hf_pretrain.metrics.step_stats import StepTotals, count_batch
from hf_pretrain.modeling.facts import is_causal
from hf_pretrain.runner.planning.estimate import RunEstimate
from hf_pretrain.runner.planning.machines import machine_for
from hf_pretrain.training.plan import RunPlan
from hf_pretrain.training.run import TrainingRun

from .bench import QUIET

Contender = Literal["ours", "stock", "stock, compiled"]
# A corpus that is seen once gets no dropout, and a large one fills the vocabulary.
COMMON = "--max_steps 1000 --dropout 0 --config_overrides vocab_size=32000 --eval_strategy no --save_strategy no"


class Workload(NamedTuple):
    recipe: str
    flags: str
    rows: int  # Of one rank in a step.


WORKLOADS = {
    "125m": Workload("causal_lm", "--model_size 125m", 8),
    "125m, isolated": Workload("causal_lm", "--model_size 125m --isolate_documents --tokenizer_kind wordpiece", 8),
    "1b": Workload("causal_lm", "--model_size 1b", 16),
    "3b": Workload("causal_lm", "--model_size 3b --config_overrides vocab_size=50048", 8),
    "BART base": Workload("bart", "--model_size base --max_length 512 --vocab_size 32000", 32),
    "1b, long": Workload("causal_lm", "--model_size 1b --max_length 32768", 2),  # Only when asked for: it needs shards.
}


class Steps(NamedTuple):
    """The FLOPs are the useful ones of an average measured step: this rank's, and the mean over all ranks."""

    batch: str
    own_flops: float
    mean_flops: float
    planned_bytes: float
    planned_mfu: float | None


class _Done(Exception):
    pass


@dataclasses.dataclass
class _Window(tf.TrainerCallback):
    steps: range
    meter: contextlib.AbstractContextManager[object]
    stack: contextlib.ExitStack

    def on_step_end(self, args: object, state: tf.TrainerState, control: object, **named: object) -> None:
        if state.global_step == self.steps.start:
            self.stack.enter_context(self.meter)
        elif state.global_step == self.steps.stop:
            raise _Done


def run_steps(
    workload: Workload,
    contender: Contender,
    steps: range,
    meter: contextlib.AbstractContextManager[object],
    ranks: int = 1,
    text: Path | None = None,
) -> Steps:
    """Train up to the end of `steps`, which count from 0, and run those inside `meter`."""
    results = []

    def train(
        recipe: hp.Recipe[hp.RecipeArguments],
        model: tf.PreTrainedModel,
        collator: CollateFn,
        stream: hp.SampleStream,
        held_out: object,
    ) -> None:
        run, args, seen = recipe.plan_run(model, collator, stream), recipe.args, []
        machine = machine_for(args)
        plan = RunPlan.of(args, machine.topology, None, None)
        estimate, batch = (
            RunEstimate(model, args, machine, plan, stream, collator),
            (plan.micro_batch, plan.accumulation),
        )
        planned, flops = (estimate.memory, estimate.mfu), _flops_of(model)
        with contextlib.suppress(_Done), contextlib.ExitStack() as stack:
            trainer = _trainer(contender, model, args, collator, stream, run)
            trainer.remove_callback(tf.PrinterCallback)
            trainer.add_callback(_Window(steps, meter, stack))
            step = trainer.training_step
            trainer.training_step = lambda model, inputs, *rest: seen.append(inputs) or step(model, inputs, *rest)
            trainer.train()
        starts = range(steps.start * plan.global_batch, steps.stop * plan.global_batch, batch[0])
        rows = [range(at, at + batch[0]) for at in starts]
        job = flops([collator(stream.__getitems__(indices)) for indices in rows]) / ranks
        own = flops(seen[steps.start * batch[1] :]) / machine.topology.context_size
        results.append(Steps(f"{batch[0]} x {batch[1]}", own / len(steps), job / len(steps), *planned))

    with tempfile.TemporaryDirectory() as folder:
        flags = f"{COMMON} {workload.flags} --global_batch_size {workload.rows * ranks}"
        flags += " --pad_to_multiple_of 8" * (contender == "stock")
        words = [
            workload.recipe,
            "--output_dir",
            folder,
            *flags.split(),
            *(["--train_file", str(text)] if text else []),
        ]
        with mock.patch.object(hp.Recipe, "train", train), mock.patch.object(sys, "argv", words):
            log = io.StringIO()
            with contextlib.redirect_stdout(log):
                importlib.import_module(f"hf_pretrain.recipes.{workload.recipe}").main()
            sys.stderr.writelines(line for line in log.getvalue().splitlines(True) if "ompil" in line)
    return results[0]


def _flops_of(model: torch.nn.Module) -> Callable[[Sequence[Batch]], float]:
    counter, causal = FlopCounter(model), is_causal(model)

    def flops(batches: Sequence[Batch]) -> float:
        counts = sum(count_batch({name: one.cpu() for name, one in batch.items()}, causal) for batch in batches)
        return counter(StepTotals(*torch.as_tensor(counts).tolist(), correct=0, loss=0))

    return flops


def _trainer(
    contender: Contender,
    model: tf.PreTrainedModel,
    args: hp.RecipeArguments,
    collator: CollateFn,
    stream: hp.SampleStream,
    run: TrainingRun,
) -> tf.Trainer:
    """The stock Trainer gets the same model, rows and micro-batch, and fused AdamW, which costs less than Muon."""
    if contender == "ours":
        return hp.PretrainTrainer(model, args, collator, stream, run=run)
    same = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps", "bf16", "tf32")
    settings = QUIET | {name: getattr(args, name) for name in same} | {"torch_compile": contender != "stock"}
    settings |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    settings |= {"logging_nan_inf_filter": False, "ddp_find_unused_parameters": False}
    stream = stream.sliced(0, args.max_steps * args.global_batch_size)
    return tf.Trainer(model, tf.TrainingArguments(args.output_dir, **settings), collator, stream)
