"""The core of a training run, which `PretrainTrainer`, `ResumableLoop` and `Recipe` share."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import TrainingArguments

from ..checkpointing.identity import check_same_training, describe_training
from ..checkpointing.layout import Storage, check_storage
from ..checkpointing.manager import CheckpointManager
from ..checkpointing.manifest import read_manifest
from ..checkpointing.position import DataPosition, read_progress
from ..checkpointing.resume import choose_checkpoint
from ..compat.columns import ModelColumnsOnly
from ..data.sampling.stream import SampleStream
from ..device_batch import to_device
from ..distributed.collectives import on_all, on_main, rank, world_size
from ..errors import InputError
from ..evaluation.evaluators import Evaluator
from ..hub.backup import Backup
from ..hub.publisher import create_repo, publish
from ..hub.repo import Repo
from ..interfaces import Batch, CollateFn, Json
from ..loss.computer import LossComputer
from ..metrics.smoothed import SmoothedMetrics
from ..metrics.step_stats import StepStats, count_labels
from ..modeling.facts import config_of
from ..modeling.sharding import keep_gradients_sharded, shard
from ..modeling.token_ids import save_ids
from .arguments import PretrainArguments, copy_arguments
from .checks.divergence import DivergenceGuard
from .checks.isolation import check_isolation
from .checks.preflight import check_savable
from .checks.setup import check_launch, check_model
from .compilation import FEWEST_STEPS, BlockCompiler, takes_blocks
from .folder import RunFolder
from .loader import planned_samples
from .plan import RunPlan
from .stopping import STOP_REQUESTS

logger = logging.getLogger(__name__)

_INHERITED = (
    "origin",
    "conventions",
    "corpora",
)  # What a recipe has recorded stays true when another script resumes its run.
_open_run: contextvars.ContextVar["TrainingRun | None"] = contextvars.ContextVar("open_run", default=None)


class TrainingRun:
    """Everything about a run that does not depend on who drives the steps. Every rank makes the same calls:

        run = TrainingRun.for_arguments(args)
        run.set_model(accelerator, model, collator)
        run.set_data(stream)
        run.choose_speedups()
        with run.opened(), run.training("MyLoop", resume=True):   # Chooses a checkpoint, checks it, seeks the data.
            ...                                                   # The adapter loads weights and optimizer.
            run.compile()
            num_labels = run.count_labels(batches)
            loss = run.loss(model, batch, num_labels)             # For each micro-batch, with backward.
            run.add_micro_batch(batch, loss)
            run.end_step(step)                                    # After the optimizer's step.
            run.save(write)                                       # When one is due, or `run.should_stop()`.

    Attributes:
        args: The run's own copy of the arguments.
        checkpoint: The one that training resumes from, if any.
        step: The last step that has ended.
        stopped_by: Why the last training ended early, if it was asked to.
        notes: More entries for each checkpoint's manifest.
    """

    # From `set_model` and `set_data`:
    accelerator: Accelerator
    model: torch.nn.Module
    collator: CollateFn
    storage: Storage
    loss_computer: LossComputer
    chunked_loss: bool
    evaluator: Evaluator
    plan: RunPlan
    # From `training`:
    stats: StepStats
    metrics: SmoothedMetrics

    def __init__(self, args: TrainingArguments) -> None:
        self.stop = STOP_REQUESTS
        self.folder = RunFolder(Path(str(args.output_dir)), self.stop)
        self.checkpoint: Path | None = None
        self.position: DataPosition | None = None
        self.stream: SampleStream | None = None
        self.stopped_by: str | None = None
        self.notes: Json = {}
        self.step = 0
        self._repo: Repo | None = None
        self._checkpoints: CheckpointManager | None = None
        self._correct: torch.Tensor | None = None
        self._token: str | None = None
        self._depth = 0
        self._compiles = False
        self._compiled = contextlib.ExitStack()
        self._use_arguments(args)

    @classmethod
    def for_arguments(cls, args: TrainingArguments) -> "TrainingRun":
        """The run that a `Recipe` has opened in `args.output_dir`, unless that is training already. Else a new one.

        This is how a Trainer or a loop, whose constructors take no run, comes to share the recipe's.
        """
        run = _open_run.get()
        if run is None or run.folder.path != Path(str(args.output_dir)) or run._depth > 1:
            return cls(args)
        run._use_arguments(args)
        return run

    def follow(self, args: PretrainArguments) -> None:
        """Take up changes that the user has made to the run's own arguments since it was set up."""
        if Path(str(args.output_dir)) != self.folder.path:
            if self._depth:
                raise InputError("output_dir cannot change inside a Recipe. Give it with --output_dir.")
            self.folder = RunFolder(Path(str(args.output_dir)), self.stop)
        self.args, self._token, args.hub_token = args, args.hub_token or self._token, None
        if args.chunked_loss != self.chunked_loss:
            self.set_model(self.accelerator, self.model, self.collator)

    # Setting up

    def set_model(self, accelerator: Accelerator, model: torch.nn.Module, collator: CollateFn) -> None:
        """Check the launch and the model, and under FSDP2 shard it. Call this before `accelerator.prepare`."""
        check_launch(self.args, accelerator, model)
        check_model(model, collator)
        shard(model, accelerator)
        self.accelerator, self.model, self.collator = accelerator, model, collator
        self.storage = Storage.of_run(accelerator)
        self.chunked_loss = self.args.chunked_loss
        self.loss_computer = LossComputer(model, self.chunked_loss and self.args.n_gpu <= 1, collator)
        self.evaluator = Evaluator(self.loss_computer, collator, accelerator, self.args)

    def set_data(self, stream: SampleStream | None) -> None:
        """`stream` is None for an iterable dataset, which cannot seek."""
        self.stream = stream
        self._make_plan(None)

    def set_length(self, max_steps: int) -> None:
        """For an iterable dataset, whose run only the Trainer can measure."""
        self.plan = dataclasses.replace(self.plan, max_steps=max_steps)

    def choose_speedups(self, own_loss: bool = True) -> None:
        """Call this once the data is set, and before `accelerator.prepare`."""
        args, steps, ddp = self.args, self.plan.max_steps, self.accelerator.ddp_handler
        obstacle = None if own_loss else "the loss is not ours"
        obstacle = "the dataset is iterable" if self.stream is None else obstacle
        self._compiles = takes_blocks(self.model, args, self.accelerator, steps, obstacle)
        self.loss_computer.fuses = bool(args.torch_compile) or steps >= FEWEST_STEPS
        if self.storage.backend == "ddp" and args.device.type == "cuda" and ddp is not None:
            ddp.gradient_as_bucket_view = True  # Gradients are not copied back from the buckets.

    def probe_model(self) -> None:
        """Run the checks that need a forward pass. Call this once the model can run on its device."""
        collator = self.collator.collator if isinstance(self.collator, ModelColumnsOnly) else self.collator
        with self.accelerator.autocast():
            check_isolation(self.model, collator, self.args.device)
            self.loss_computer.check_head(self.args.device)

    def open_repo(self, token: str | None = None, private: bool | None = None) -> str:
        """Create the run's repo on the Hub, and return its name."""
        args, name = self.args, self.args.hub_model_id or self.folder.path.absolute().name
        private = args.hub_private_repo if private is None else private
        self._repo = Repo(name, token or self._token, private, args.hub_revision, args.hub_timeout)
        return create_repo(self._repo)

    # Opening and closing

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder and the signals, and keep `status.json` true. A `Recipe` has done so already."""
        with contextlib.ExitStack() as stack:
            self._depth += 1
            stack.callback(lambda: setattr(self, "_depth", self._depth - 1))
            if self._depth > 1:
                yield
                return
            stack.enter_context(
                self.folder.held(self.args.save_strategy != "no" and getattr(self.args, "trains", True))
            )
            stack.callback(_open_run.reset, _open_run.set(self))
            yield
            self.wait_for_backup()

    def find_checkpoint(self, resume: str | bool | None) -> Path | None:
        """True takes the newest valid one, if there is any. A path, or `hf://owner/repo`, must exist and be valid."""
        return on_main(lambda: choose_checkpoint(self.folder.path, resume, self._token))

    @contextlib.contextmanager
    def training(self, adapter: str, resume: str | bool | None, window: int = 20) -> Iterator[None]:
        """Choose the checkpoint, refuse it if it is not this run's, and put the data and the metrics where it stopped.

        Args:
            adapter: The name that checkpoints record, since each adapter lays out its files differently.
            resume: As for `find_checkpoint`.
            window: How many steps the metrics are smoothed over.
        """
        args, facts = self.args, describe_training(self.model, self.args, adapter)
        self.stop.begin_training(args.max_runtime, args.stop_timeout, args.device)
        if self.folder.has_started or resume != str(self.checkpoint):  # Otherwise a `Recipe` has just checked it.
            self.checkpoint = self.find_checkpoint(resume)
        if self.checkpoint is not None:
            check_storage(self.checkpoint, self.storage)
            check_same_training(self.checkpoint, self.model, facts)
            logger.info("Resuming from %s.", self.checkpoint)
        progress = read_progress(self.checkpoint)
        self._make_plan(self.checkpoint)
        self.step = progress.step
        if self.stream is not None:
            self.position = DataPosition(self.stream, self.collator, self.plan.global_batch, self.plan.max_steps)
            self.position.start(progress.step, progress.position, args.skip_samples, args.accept_data_change)
        self.stats, self._guard = StepStats(args.device, self.loss_computer.causal), DivergenceGuard()
        self.metrics = SmoothedMetrics(self.model, args, window, args.peak_tflops, progress.metrics)
        self._keep_objective_of_format_1()
        save_ids(self.model, self.collator)
        on_all(lambda: check_savable(self.model, self.collator))
        self._start_saving(facts)
        self.folder.has_started, self.stopped_by = True, None
        with self.loss_computer.attached(), self._compiled:
            yield
        self.check_finite()
        self.stopped_by = self.stop.reason
        self.folder.ended_early = "the training script" if self.step < self.plan.max_steps else None

    # A step

    def compile(self) -> None:
        """If `choose_speedups` chose to, once the model is prepared. Calling it again changes nothing."""
        if self._compiles and self.stream is not None and self.step < self.plan.max_steps:
            self._compiles, compiler = False, BlockCompiler(self.loss_computer, self.args.device)
            self._compiled.enter_context(compiler.compiled(self.stream, self.collator, self.args.train_batch_size))
            self.metrics.restart_clock()

    def count_labels(self, batches: list[Batch]) -> torch.Tensor:
        """Given this rank's micro-batches of a step, on the CPU: how many labels all ranks have."""
        labels = torch.as_tensor(sum(count_labels(batch, self.loss_computer.causal) for batch in batches))
        return self.accelerator.reduce(to_device(labels, self.args.device), "sum").clamp(min=1)

    def loss(self, wrapper: torch.nn.Module, batch: Batch, num_labels: torch.Tensor | int | None) -> torch.Tensor:
        """A micro-batch's part of the mean over the step's `num_labels`. `wrapper` is the prepared model."""
        keep_gradients_sharded(self.model)
        score = self.loss_computer(wrapper, batch)
        self._correct = score.correct
        if score.router_loss is not None:
            self.stats.add_router_loss(score.router_loss)
        if num_labels is None:
            return score.loss / max(len(score.labels), 1)
        return score.loss * world_size() / num_labels  # DDP and FSDP average the ranks' gradients.

    def add_micro_batch(self, batch: Batch, loss: torch.Tensor) -> None:
        """Count it for the metrics. `loss` is what went into `backward`."""
        self.stats.add(batch, loss, self._correct)
        self._correct = None

    def end_step(self, step: int) -> None:
        """Count `step`, after its last micro-batch. Calling it again changes nothing."""
        if step == self.step:
            return
        totals, self.step = self.stats.totals(step), step
        if self.position is not None:
            self.position.advance(totals)
        self.metrics.add_step(self.step, self.stats)
        self._guard.record(self.step, self.position.last_samples if self.position else None, totals)

    def should_stop(self) -> bool:
        """Whether to save and leave now. Ask once after each step."""
        return self.step < self.plan.max_steps and self.stop.agree(self.step)

    def log_line(self) -> dict[str, float]:
        stage = self.position.stage_metrics() if self.position else {}
        return self.metrics.line(steps_left=self.plan.max_steps - self.step) | stage

    @contextlib.contextmanager
    def interruptible_evaluation(self) -> Iterator[None]:
        """A signal makes an evaluation in this block raise `Stopped`, on all ranks. The caller then saves."""
        self.evaluator.before_batch, self.stop.device = self.stop.raise_if_signalled, self.args.device
        try:
            yield
        finally:
            self.evaluator.before_batch = lambda: None

    # Saving and publishing

    def check_finite(self) -> None:
        """Raise if the run has diverged. Under a gradient scaler a few bad steps are skipped, and do no harm."""
        fp16_deepspeed = self.storage.layout == "deepspeed" and self.args.mixed_precision == "fp16"
        self._guard.check(self.model, scaled=self.accelerator.scaler is not None or fp16_deepspeed)

    def save(self, write: Callable[[Path], None], best_step: int | None = None) -> None:
        """Make a checkpoint of this step, whole or not at all. Every rank's `write` fills the same folder."""
        assert self._checkpoints is not None
        self.check_finite()
        self._checkpoints.save(self.step, write, best_step)
        self.metrics.restart_clock()

    def wait_for_backup(self) -> None:
        """After a stop request, for `stop_timeout` seconds at most."""
        if self._checkpoints is not None:
            self._checkpoints.wait_for_backup(self.stop.overdue)

    def publish(self, message: str | None) -> str | None:
        """Upload the final model, from rank 0. The others do not wait for it."""
        if self._repo is None or rank() != 0:
            return None
        self.wait_for_backup()
        return publish(self._repo, self.folder.path, message, self.stop.overdue)

    def _use_arguments(self, args: TrainingArguments) -> None:
        self.args = copy_arguments(args)
        self._token, self.args.hub_token = args.hub_token, None  # The Trainer pickles its arguments.

    def _keep_objective_of_format_1(self) -> None:
        """There, a mixture of experts had a balance loss only if its config asked for the routers' logits."""
        stored = read_manifest(self.checkpoint) if self.checkpoint else {}
        asked = getattr(config_of(self.model), "output_router_logits", False)
        if (
            self.loss_computer.router_coefficient
            and not asked
            and (stored.get("format_version") == 1 or stored.get("no_router_loss"))
        ):
            logger.warning("This run began with no balance loss. To add it, set the config's output_router_logits.")
            self.loss_computer.router_coefficient, self.notes["no_router_loss"] = 0.0, True

    def _make_plan(self, checkpoint: Path | None) -> None:
        samples = None if self.stream is None else planned_samples(self.stream, self.collator, self.args)
        self.plan = RunPlan.of(self.args, samples, read_progress(checkpoint))

    def _start_saving(self, facts: dict[str, str]) -> None:
        args, backup = self.args, None
        self.wait_for_backup()
        if self._repo is not None and args.hub_strategy != "end" and rank() == 0:
            backup = Backup(self._repo, keep_all=args.hub_strategy == "all_checkpoints")
        stored = read_manifest(self.checkpoint) if self.checkpoint else {}
        inherited = {name: stored[name] for name in _INHERITED if name in stored}
        manifest = facts | inherited | self.notes | {"storage": dataclasses.asdict(self.storage)}
        self._checkpoints = CheckpointManager(
            self.folder.path, args.save_total_limit, manifest, self.plan.keep_step, backup
        )
