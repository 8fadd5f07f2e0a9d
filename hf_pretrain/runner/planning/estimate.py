"""Estimate a run's tokens, memory, time and disk. A run logs this first, and a dry run logs nothing else."""

import dataclasses
import functools
import logging
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...checkpointing.host_memory import fits
from ...checkpointing.rotation import TIMED_KEPT
from ...compat.deepspeed import full_shape
from ...data.sampling.stream import SampleStream
from ...interfaces import CollateFn, MapDataset
from ...metrics.step_stats import StepTotals, count_batch
from ...modeling.facts import bare_model, class_name, is_causal
from ...training.compilation import obstacle_to_blocks, wants_blocks
from ...training.loader import first_batches, micro_batch_place
from ...training.plan import RunPlan
from ...training.saves import copy_bytes
from ..settings.arguments import RecipeArguments
from ..settings.rules import CAUSAL_SIZES, DENOISER_SIZES, MANY_PASSES, TOKENS_PER_PARAMETER, size_for
from .advice import sharding_within_nodes, way_to_fit
from .machines import Machine
from .step import StateBytes, StepModel

logger = logging.getLogger(__name__)

_FEW_TOKENS, _MANY_TOKENS = 2, 2000  # For each parameter.
_LONG_WAIT_HOURS = 2
_MEASURED_ROWS = 128
_OPTIMIZER_FLAGS = (
    "optimizer learning_rate embedding_lr_ratio head_lr_ratio position_lr_ratio weight_decay adam_beta1 adam_beta2 "
    "muon_momentum lr_scheduler_type warmup_steps decay_steps max_grad_norm dropout init"
)


class CorpusUse(NamedTuple):
    name: str
    size: str
    passes: float | None


@dataclasses.dataclass
class RunEstimate:
    """Estimates for a `plan`."""

    model: torch.nn.Module
    args: RecipeArguments
    machine: Machine
    plan: RunPlan
    stream: SampleStream
    collator: CollateFn
    steps_done: int = 0  # Those of the checkpoint that the run resumes.
    compiled: bool | None = None  # Whether the blocks are compiled. By default it is predicted.
    may_save_in_background: bool = False
    parent_step: int = 0  # A branch's folder has no checkpoint up to this one.

    @functools.cached_property
    def row(self) -> StepTotals:
        """Mean token counts per row."""
        counts = sum(count_batch(batch, False) for batch in first_batches(self.stream, self.collator, _MEASURED_ROWS))
        tokens, source, target, slots, rows, labels = (torch.as_tensor(counts) / _MEASURED_ROWS).tolist()
        return StepTotals(tokens, source, target, slots, rows, labels, correct=0, loss=0)

    @functools.cached_property
    def step(self) -> StepModel:
        model, args, machine, compiled = self.model, self.args, self.machine, self.compiled
        if compiled is None:
            is_wanted = wants_blocks(args, machine.is_gpu, self.plan.max_steps)
            compiled = is_wanted and not obstacle_to_blocks(model, args, machine.topology)
        return StepModel(model, args, machine, compiled)

    @property
    def memory(self) -> float:
        return self._memory(self.step, self.plan.micro_batch, self.plan.accumulation)

    @functools.cached_property
    def seconds(self) -> float:
        return self.step.seconds(self.plan.micro_batch * self._padding(), self.plan.accumulation, self.row)

    @property
    def mfu(self) -> float | None:
        flops = self.plan.micro_batch * self.plan.accumulation * self.step.flops(self.row)
        flops /= self.machine.topology.context_size
        return self.machine.tflops and flops / (self.seconds * self.machine.tflops * 1e12)

    def log(self, corpora: Sequence[CorpusUse]) -> None:
        args, machine, plan = self.args, self.machine, self.plan
        sizes = [(full_shape(one).numel(), one.requires_grad) for one in self.model.parameters()]
        size, trained = sum(count for count, _ in sizes), sum(count for count, trains in sizes if trains)
        logger.info("Model: %s, %s parameters.", class_name(bare_model(self.model)), f"{size:,}")
        if trained < size:
            logger.info("Training %s of them (%.1f%%).", f"{trained:,}", 100 * trained / size)
        logger.info("Hardware: %s. Back end: %s.", machine.description, machine.topology.description)
        for name, tokens, passes in corpora:
            remark = "" if passes is None else f" The run makes {_rounded(passes)} passes over it."
            logger.info("Corpus %s: %s.%s", name, tokens, remark)
        step_tokens = plan.global_batch * self.row.tokens
        total = step_tokens * plan.max_steps
        logger.info(
            "Batch: %s rows (%d x %d accumulated x %d %s), about %s tokens. %s steps, %s tokens in all.",
            *(f"{plan.global_batch:,}", plan.micro_batch, plan.accumulation, machine.topology.data_size),
            "device(s)" if machine.topology.context_size == 1 else "group(s) of devices",
            *(count(step_tokens), f"{plan.max_steps:,}", count(total)),
        )
        logger.info("Optimizer: %s", _describe_optimizer(args))
        self._log_memory()
        self._log_time()
        self._log_disk()
        if not args.model_name_or_path:
            self._log_fit(size, total)
        for name, _, passes in corpora:
            if (passes or 0) > MANY_PASSES:
                logger.warning(
                    "The run goes through %s %s times. Beyond about %d, repeated text teaches little. Add text, or "
                    "shorten the run.",
                    *(name, _rounded(passes or 0), MANY_PASSES),
                )

    def _memory(self, step: StepModel, rows: int, accumulation: int) -> float:
        """On a GPU, what PyTorch reserves. On a CPU, all that the process holds."""
        return step.memory(rows, accumulation) + self.machine.overhead * (not self.machine.is_gpu)

    def _padding(self) -> float:
        """The width of the slowest rank's micro-batches, as a multiple of the average row."""
        lengths = sorted(self.stream.lengths(range(_MEASURED_ROWS)), reverse=True)
        ranks, turns = self.machine.topology.data_size, self.plan.accumulation
        places = [micro_batch_place(0, ranks, turn) * self.args.regroup_by_length for turn in range(turns)]
        widths = [lengths[len(lengths) * place // (ranks * turns)] for place in places]
        return statistics.fmean(widths) / statistics.fmean(lengths) if any(lengths) else 1

    def _log_memory(self) -> None:
        machine, plan = self.machine, self.plan
        besides = f" CUDA itself takes about {machine.overhead / 1e9:g} GB more." * machine.is_gpu
        sizes = gigabytes(self.memory), gigabytes(machine.memory)
        logger.info("Memory: about %s for each device, of %s.%s", *sizes, besides)
        if self.step.fits(plan.micro_batch, plan.accumulation):
            if advice := sharding_within_nodes(self.step, plan):
                message = (
                    "The weights are gathered across machines. To do that within each, use %s, which takes about %s."
                )
                logger.info(message, advice.flags, gigabytes(self._memory(*advice[1:])))
            return
        if advice := way_to_fit(self.step, plan):
            needed = gigabytes(self._memory(*advice[1:]))
            logger.warning("That does not fit. Use %s, which takes about %s.", advice.flags, needed)
            return
        sharding = "" if self.args.load_in_4bit else "sharded and "
        less = " or --use_peft" if not self.args.use_peft else "" if self.args.load_in_4bit else " or --load_in_4bit"
        logger.warning("That does not fit, even %srow by row. Use more GPUs, a smaller model%s.", sharding, less)

    def _log_time(self) -> None:
        args, machine = self.args, self.machine
        if self.mfu is None:
            logger.info("Time: unknown. Give --peak_tflops to estimate it.")
            return
        step, steps_left = self.seconds / 3600, max(self.plan.max_steps - self.steps_done, 0)
        hours = step * steps_left
        time = f"{_rounded(hours)} hours" if hours >= 1 else f"{math.ceil(60 * hours)} minute(s)"
        message = "Time: about %s, at an estimated mfu of %.0f%% of %g TFLOP/s a device%s."
        logger.info(message, time, 100 * self.mfu, machine.tflops, ", with compiled blocks" * self.step.compiled)
        waits = {
            "evaluation": ("--eval_steps", self._every(args.eval_strategy, args.eval_steps)),
        }
        if args.save_strategy == "no" or not 0 < args.save_minutes <= 60 * _LONG_WAIT_HOURS:
            waits["checkpoint"] = "--save_steps", self._every(args.save_strategy, args.save_steps)
        for event, (flag, every) in waits.items():
            hours = step * min(every or steps_left, steps_left)
            if hours > _LONG_WAIT_HOURS:
                hourly = max(int(float(f"{1 / step:.1g}")), 1)
                message = "The first %s is %.3g hours away. %s %d gives one about hourly."
                logger.warning(message, event, hours, flag, hourly)

    def _log_disk(self) -> None:
        args, state = self.args, StateBytes.of(self.model, self.args)
        saves, final = self._every(args.save_strategy, args.save_steps), state.final
        if not (saves := saves or args.keep_every or 0):
            logger.info("Disk: %s for the final model, and no checkpoints.", gigabytes(final))
            return
        first, last = self.parent_step, self.plan.max_steps
        kept = min(math.ceil(last / saves) - first // saves, args.save_total_limit or last)
        kept += (self.plan.keep_step or 0) > first
        kept += last // args.keep_every - first // args.keep_every if args.keep_every else 0
        if self.mfu is not None and args.save_strategy != "no" and 0 < 60 * args.save_minutes < saves * self.seconds:
            kept += TIMED_KEPT
        one = state.trained + state.optimizer
        disk = gigabytes(one), kept, gigabytes((kept + 1) * one + final)
        logger.info("Disk: %s a checkpoint. With %d kept, one being written and the final model, %s.", *disk)
        if args.remote_dir:
            logger.info("While uploads lag, up to two more checkpoints wait on the disk.")
        if self.may_save_in_background and not self.machine.topology.is_deepspeed:
            size = copy_bytes(self.model, args)
            has_room = args.plan_gpus or fits(size + self.memory * (not self.machine.is_gpu) * args.dry_run, 0)
            outcome = (
                ""
                if has_room
                else " This host has no room for it" + ("." if args.background_save else ", so saves will block.")
            )
            logger.info(
                "Background saves: %s of host memory, over all ranks.%s", gigabytes(size), outcome * args.dry_run
            )

    def _log_fit(self, parameters: int, tokens: float) -> None:
        nearest = size_for(tokens, CAUSAL_SIZES if is_causal(self.model) else DENOISER_SIZES)
        suited = f"about {count(tokens / TOKENS_PER_PARAMETER)} parameters (nearest: --model_size {nearest})"
        ratio = tokens / parameters
        logger.info("Budget: %.3g tokens a parameter. At %d, it would suit %s.", ratio, TOKENS_PER_PARAMETER, suited)
        if ratio < _FEW_TOKENS:
            logger.warning("That is few tokens for this model. Unless this is a trial, train longer or shrink it.")
        elif ratio > _MANY_TOKENS:
            logger.warning("That is many tokens for this model. A larger one would reach a lower loss as quickly.")

    def _every(self, strategy: str, steps: float | None) -> int:
        """Steps between two events, or 0 for never."""
        if strategy == "epoch":
            return math.ceil(self.plan.max_steps / self.args.num_train_epochs)
        return self.plan.interval(steps) if strategy == "steps" else 0


def size_of(dataset: MapDataset, scale: float | None = None) -> str:
    """Only our own datasets know their tokens. With a `scale`, the size is an estimate."""
    tokens = getattr(dataset, "num_tokens", None)
    if getattr(dataset, "is_estimate", False) and not scale:
        return f"about {size_of(dataset, 1)}, by a sample"
    if scale:
        return f"{count(scale * (tokens or len(dataset)))} {'tokens' if tokens else 'rows'}"
    return f"{tokens:,} tokens in {len(dataset):,} rows" if tokens else f"{len(dataset):,} rows"


def _describe_optimizer(args: RecipeArguments) -> str:
    values = {name: getattr(args, name) for name in _OPTIMIZER_FLAGS.split() if name not in args.unused_settings}
    return " ".join(f"--{name} {getattr(value, 'value', value)}" for name, value in values.items() if value is not None)


def _rounded(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def count(number: float) -> str:
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{unit}"
    return f"{number:,.0f}"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size < 1e10 else f"{size / 1e9:,.0f} GB"
