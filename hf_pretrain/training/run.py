"""The core of a training run, which `PretrainTrainer`, `ResumableLoop` and `Recipe` share."""

import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.final_model import replacing_model
from ..checkpointing.identity import check_same_training, describe_training
from ..checkpointing.layout import CheckpointLayout, check_layout
from ..checkpointing.metadata import CheckpointMetadata
from ..checkpointing.position import DataPosition
from ..checkpointing.remote.model import upload_model
from ..checkpointing.shards import row_counts
from ..compat.columns import ModelColumnsOnly
from ..compat.cudnn import guarding_attention_of
from ..compat.fsdp import take_context_group
from ..compat.hub_kernels import guard_bitsandbytes
from ..compat.timeouts import apply_ddp_timeout
from ..data.sampling.stream import SampleStream
from ..device_batch import to_device
from ..distributed.collectives import on_all, on_main, rank, wait_for_all
from ..distributed.topology import Topology
from ..errors import InputError
from ..evaluation.evaluation import Evaluation, Evaluator
from ..evaluation.held_out_loss import held_out_loss, variant_losses, wrong_source_loss
from ..evaluation.metric_modules import MetricModules
from ..evaluation.tasks import Tasks
from ..hub.backup import create_repo, publish
from ..hub.card import TRAINING_SETTINGS, write_card
from ..hub.repo import Repo
from ..interfaces import Batch, CollateFn
from ..loss.computer import LossComputer
from ..metrics.history import HistoryArchive
from ..metrics.smoothed import SmoothedMetrics
from ..metrics.step_stats import StepStats, count_labels, field_of
from ..modeling.sharding import keep_gradients_sharded, shard
from ..modeling.token_ids import apply_ids
from ..ownership import Stamp
from ..storage import FolderWatch
from .arguments import PretrainArguments
from .checks.branch import check_branch
from .checks.divergence import PATIENCE, DivergenceGuard
from .checks.extension import check_extension
from .checks.finished import check_finished
from .checks.isolation import check_causality, check_isolation
from .checks.setup import (
    check_launch,
    check_model,
    check_savable,
    check_splitting,
    explain_forward_errors,
    widen_weights,
)
from .compilation import FEWEST_STEPS, BlockCompiler, obstacle_to_blocks, takes_blocks
from .data_supply import DataSupply
from .folder import RunFolder
from .plan import DataSize, RunPlan
from .saves import Saves
from .spikes import RECENT_STEPS, SpikeSkipper, stuck_error
from .stopping import DATA_FAILURE, LEASE_LOST, STOP_REQUESTS

logger = logging.getLogger(__name__)

_TASK_EXAMPLES = 512


class TrainingRun:
    """Everything about a run that is the same for a Trainer and a plain loop. Every rank makes the same calls:

        run = TrainingRun(RunFolder(args.output_dir))
        run.set_arguments(copy_arguments(args))
        run.set_model(accelerator, model, collator)
        run.make_plan(stream)
        with run.training("MyLoop", resume=True):     # Chooses a checkpoint, checks it, and seeks the data.
            run.choose_speedups()                     # Or earlier: before `accelerator.prepare`.
            ...                                       # The caller loads the weights and the optimizer.
            run.end_loading()
            run.watch_updates(optimizer, lambda: step)
            run.compile()
            num_labels = run.count_labels(batches)
            loss = run.loss(model, batch, num_labels) # For each micro-batch, with backward.
            run.add_micro_batch(batch, loss)
            run.end_step(step)                        # After the optimizer's step.
            run.save(write)                           # When one is due, or `run.should_stop()`.

    Args:
        checkpoint: The one that training resumes from, if a recipe has chosen it already.
        metadata: What a recipe wants its checkpoints to record.
        tasks: Those of `args.eval_tasks`, if a recipe has loaded them already.
    """

    # From `set_arguments`, `set_model` and `make_plan`:
    args: PretrainArguments
    accelerator: Accelerator
    topology: Topology
    layout: CheckpointLayout
    model: torch.nn.Module
    collator: CollateFn
    loss_computer: LossComputer
    evaluators: list[Evaluator]  # Each adds its results to every evaluation.
    stream: SampleStream | None  # The user's own, which stays at its start. Training reads `position.stream`.
    plan: RunPlan
    # From `training`:
    stats: StepStats
    metrics: SmoothedMetrics
    saves: Saves
    history: HistoryArchive

    def __init__(
        self,
        folder: RunFolder,
        checkpoint: Checkpoint | None = None,
        metadata: CheckpointMetadata | None = None,
        tasks: Tasks | None = None,
    ) -> None:
        self._tasks = tasks
        self.folder, self.checkpoint, self._recipe_metadata = folder, checkpoint, metadata
        self.position: DataPosition | None = None
        self._supply: DataSupply | None = None
        self.stopped_by: str | None = None  # Why the last training ended early, if it was asked to.
        self.step = 0  # The last step that has ended.
        self.compiles_blocks = self._is_training = False
        self._repo: Repo | None = None
        self._token: str | None = None
        self._is_time_to_save = False
        self._timed_step: int | None = None  # The last whose checkpoint only the clock has asked for.
        self._correct: torch.Tensor | None = None
        self._spikes: SpikeSkipper | None = None
        self._loading = contextlib.ExitStack()
        self._while_training = contextlib.ExitStack()
        self._compiler: BlockCompiler | None = None
        self._before_eval_batch: Callable[[], None] = lambda: None

    @property
    def metadata(self) -> CheckpointMetadata:
        """When another script resumes a recipe's run, the settings no longer apply. The rest stays true."""
        if self._recipe_metadata is not None or self.checkpoint is None:
            return self._recipe_metadata or CheckpointMetadata()
        stored = self.checkpoint.metadata
        return dataclasses.replace(stored, settings={}, local_settings={}, command=None, fitted_micro_batch=False)

    # Setting up

    def set_arguments(self, args: PretrainArguments) -> None:
        """`args` must be the run's own copy: it loses its Hub token. Call this again if they may have changed."""
        if not self.folder.is_for(args):
            if self.folder.holders:
                raise InputError("output_dir and remote_dir cannot change inside a Recipe. Give them as flags.")
            self.folder = RunFolder(args.output_dir, args.remote_dir)
        self.args, self._token = args, args.hub_token or self._token
        args.hub_token = None  # The Trainer pickles its arguments.

    def set_model(self, accelerator: Accelerator, model: torch.nn.Module, collator: CollateFn) -> None:
        """Check the launch and the model, and under FSDP2 shard it. Call this before `accelerator.prepare`."""
        args, self.topology = self.args, Topology.of_accelerator(accelerator)
        check_launch(args, accelerator, self.topology, model)
        widen_weights(model, accelerator, self.topology)
        apply_ddp_timeout(args)
        wait_for_all()  # Each has loaded its own model and data.
        guard_bitsandbytes()  # For its optimizers.
        check_model(model, collator)
        check_splitting(model, collator, self.topology)
        shard(model, accelerator)
        self.accelerator, self.model, self.collator = accelerator, model, collator
        self.layout = CheckpointLayout.of_run(self.topology, accelerator)
        self.loss_computer = LossComputer(model, args.chunked_loss and args.n_gpu <= 1, collator)
        if self.topology.context_size > 1:
            self.loss_computer.context_group = take_context_group(accelerator)
        self.evaluators = [held_out_loss, wrong_source_loss, variant_losses]
        if args.metrics:
            self.evaluators.append(MetricModules(args.metrics))
        if args.eval_tasks:
            self._tasks = self._tasks or Tasks(args.eval_tasks, model, collator)
            self.evaluators.append(self._task_scores)

    def make_plan(self, stream: SampleStream | None) -> None:
        """Set the data, and the plan for it. `stream` is None for an iterable dataset, which cannot seek."""
        size = None if stream is None else DataSize.of(stream, self.collator, self.args, self.checkpoint)
        self.stream, self.plan = stream, RunPlan.of(self.args, self.topology, size, self.checkpoint)

    def set_length(self, max_steps: int) -> None:
        """For an iterable dataset, whose run only the Trainer can measure."""
        self.plan = dataclasses.replace(self.plan, max_steps=max_steps)

    def choose_speedups(self, own_loss: bool = True) -> None:
        """Call this once the data is set, and before `accelerator.prepare`."""
        args, steps, ddp = self.args, self.plan.max_steps, self.accelerator.ddp_handler
        obstacle = obstacle_to_blocks(self.model, args, self.topology) if own_loss else "the loss is not ours"
        obstacle = "the dataset is iterable" if self.stream is None else obstacle
        self.compiles_blocks = takes_blocks(self.model, args, self.accelerator, steps, obstacle)
        self._compiler = BlockCompiler(self.loss_computer, args.device) if self.compiles_blocks else None
        self.loss_computer.fuses = bool(args.torch_compile) or steps >= FEWEST_STEPS
        if self.topology.backend == "ddp" and args.device.type == "cuda" and ddp is not None:
            ddp.gradient_as_bucket_view = True  # Gradients are not copied back from the buckets.

    def probe_model(self) -> None:
        """Run the checks that need a forward pass. Call this once the model can run on its device."""
        collator = self.collator.collator if isinstance(self.collator, ModelColumnsOnly) else self.collator
        with self.accelerator.autocast():
            check_causality(self.model, collator, self.args.device)
            check_isolation(self.model, collator, self.args.device)
            self.loss_computer.check_head(self.args.device)
            if self._tasks:
                self._evaluation(SampleStream(range(1))).run([functools.partial(self._tasks, is_trial=True)])

    def open_repo(self, token: str | None = None, private: bool | None = None) -> str:
        """Create the run's repo on the Hub, and return its name."""
        args, name = self.args, self.args.hub_model_id or self.folder.path.absolute().name
        private = args.hub_private_repo if private is None else private
        repo = Repo(name, token or self._token, private, args.hub_revision, args.hub_timeout)
        self._repo = self.folder.hub.repo if self.folder.hub and self.folder.hub.repo == repo else repo
        return create_repo(self._repo)

    # Starting and resuming

    def choose_checkpoint(self, resume: str | bool | None) -> None:
        """True takes the newest valid one, if there is any. A path or a URL must exist and be valid."""
        is_chosen = self._recipe_metadata and self.checkpoint and resume == str(self.checkpoint.path)
        with self.folder.held():
            self.folder.connect(self._repo if self.args.push_to_hub else None, self.args.hub_strategy != "end")
            if self.folder.has_started or not is_chosen:
                self.checkpoint = self.folder.finder.choose(resume, self._token)
                self.folder.finder.check_folder(self.checkpoint)

    @contextlib.contextmanager
    def training(self, writer: str, resume: str | bool | None, window: int = 20) -> Iterator[None]:
        """Hold the folder, refuse a checkpoint of another run, and restore the data position and the metrics.

        Args:
            writer: The name that checkpoints record, since a Trainer and a loop lay out their files differently.
            resume: As for `choose_checkpoint`.
            window: How many steps the metrics are smoothed over.
        """
        args, identity = self.args, describe_training(self.model, self.args, writer)
        with self.folder.held(shared=args.save_strategy != "no"), self._loading:
            STOP_REQUESTS.begin_training(args.max_runtime, args.stop_timeout, args.device)
            self.choose_checkpoint(resume)
            if checkpoint := self.checkpoint:
                self._loading.enter_context(FolderWatch.of(checkpoint.path))
                check_layout(checkpoint.path, checkpoint.layout, self.layout)
                check_same_training(checkpoint, self.model, identity)
                self.folder.finder.complete(checkpoint, row_counts(self.model))
                logger.info("%s from %s.", "Branching" if checkpoint.is_parent else "Resuming", checkpoint.path)
            self.step = checkpoint.step if checkpoint else 0
            self.make_plan(self.stream)  # The checkpoint may change the plan.
            if checkpoint and checkpoint.is_parent:
                check_branch(args, checkpoint, self.plan)
            self._seek_data()
            if checkpoint:
                check_finished(checkpoint, self.metadata.settings, self.plan.max_steps, self.position)
            self.stats = StepStats(args.device, self.loss_computer.causal, rank() % self.topology.context_size == 0)
            self._guard = DivergenceGuard(RECENT_STEPS if args.skip_spikes else PATIENCE)
            stored_metrics = checkpoint.metrics if checkpoint else {}
            self.metrics = SmoothedMetrics(self.model, args, window, args.peak_tflops, stored_metrics)
            apply_ids(self.model, self.collator)
            on_all(lambda: check_savable(self.model, self.collator))
            self._start_saving(identity)
            self.folder.has_started, self.stopped_by = True, None
            with self.folder.saving(self.saves.manager), self.loss_computer.attached(), self._while_training:
                self._while_training.enter_context(guarding_attention_of(self.model))
                self._while_training.enter_context(mock.patch.object(self, "_is_training", True))
                yield
            self.check_finite()
            if STOP_REQUESTS.reason in (DATA_FAILURE, LEASE_LOST):
                on_main(self.folder.wait_for_uploads)  # It raises if the lease is lost.
            if self._supply and STOP_REQUESTS.reason == DATA_FAILURE:
                self._supply.explain_stop()
            self.stopped_by = STOP_REQUESTS.reason
            self.folder.ended_early = "the training script" if self.step < self.plan.max_steps else None

    def end_loading(self) -> None:
        """Refuse a checkpoint that was deleted before it was all read. From now on the run does without it."""
        self._loading.close()

    # A step

    def watch_updates(self, optimizer: torch.optim.Optimizer, running_step: Callable[[], int]) -> None:
        """For `--skip_spikes`, once the optimizer is prepared."""

        def measure() -> tuple[int, torch.Tensor, object]:
            step, position = running_step(), self.position
            level = position and position.level(position.samples - 1 + position.global_batch * (step - self.step))
            return step, field_of(self.stats.totals(step), "loss"), level

        if self._spikes is not None:
            self._while_training.enter_context(self._spikes.attached(self.accelerator, optimizer, measure))

    def compile(self) -> None:
        """If `choose_speedups` chose to, once the model is prepared. Calling it again changes nothing."""
        compiler, self._compiler = self._compiler, None
        if compiler is not None and self.stream is not None and self.step < self.plan.max_steps:
            stream = self.stream.for_statistics()
            self._while_training.enter_context(compiler.compiled(stream, self.collator, self.plan.micro_batch))
            self.metrics.restart_clock()

    def count_labels(self, batches: list[Batch]) -> torch.Tensor:
        """Given this rank's micro-batches of a step, on the CPU: how many labels all ranks have."""
        labels = torch.as_tensor(sum(count_labels(batch, self.loss_computer.causal) for batch in batches))
        labels = labels * (rank() % self.topology.context_size == 0)
        return self.accelerator.reduce(to_device(labels, self.args.device), "sum").clamp(min=1)

    def loss(self, wrapper: torch.nn.Module, batch: Batch, num_labels: torch.Tensor | int | None) -> torch.Tensor:
        """A micro-batch's part of the mean over the step's `num_labels`. `wrapper` is the prepared model."""
        keep_gradients_sharded(self.model)
        with self._on_trial():
            score = self.loss_computer(wrapper, batch)
        self._correct = score.correct
        if score.router_loss is not None:
            self.stats.add_router_loss(score.router_loss)
        if num_labels is None:
            return score.loss / max(len(score.labels), 1)
        return score.loss * self.topology.size / num_labels  # DDP and FSDP average the ranks' gradients.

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
        if self._spikes is not None and step % PATIENCE == 0 and (first := self._spikes.stuck_since()):
            kept = max(self.saves.keep_before([first]), default=0)
            samples = self.args.skip_samples + (step - kept) * self.plan.global_batch
            raise stuck_error(first, self.folder.path / f"checkpoint-{kept}" if kept else None, samples)

    def should_stop(self) -> bool:
        """Whether to save and leave now. Ask once after each step. It raises the error of a background save."""
        self.saves.manager.poll(STOP_REQUESTS.reads_late())
        if self._supply:
            self.stats.add_data_seconds(self._supply.wait())
        if self.step >= self.plan.max_steps:
            self._is_time_to_save = False
            return False
        stops, self._is_time_to_save = STOP_REQUESTS.agree(self.step, self.saves.is_time())
        return stops

    def saves_by_the_clock(self) -> bool:
        """Whether `save_minutes` asks for a checkpoint. Ask after `should_stop`, if nothing else asks for one."""
        if self._is_time_to_save:
            self._timed_step = self.step
        return self._is_time_to_save

    def log_line(self) -> dict[str, float]:
        stage = self.position.stage_metrics() if self.position else {}
        return (
            self.metrics.line(steps_left=self.plan.max_steps - self.step)
            | stage
            | (self._spikes.line() if self._spikes else {})
        )

    # Evaluating

    def evaluate(self, stream: SampleStream, on_batch: Callable[[], object] = lambda: None) -> dict[str, float]:
        with self.accelerator.autocast(), self._on_trial():
            return self._evaluation(stream, on_batch).run(self.evaluators)

    @contextlib.contextmanager
    def interruptible_evaluation(self) -> Iterator[None]:
        """A signal makes an evaluation in this block raise `Stopped`, on all ranks. The caller then saves."""
        self._before_eval_batch, STOP_REQUESTS.device = STOP_REQUESTS.raise_if_signalled, self.args.device
        try:
            yield
        finally:
            self._before_eval_batch = lambda: None

    # Saving and publishing

    def check_finite(self) -> None:
        """Raise if the run has diverged. A few bad steps do no harm if their updates are skipped."""
        fp16_deepspeed = self.topology.is_deepspeed and self.args.mixed_precision == "fp16"
        self._guard.check(self.model, skips=bool(self.accelerator.scaler or fp16_deepspeed or self._spikes))

    def save(
        self, write: Callable[[Path], None], best_step: int | None = None, on_saved: Callable[[], object] = bool
    ) -> bool:
        """Make a checkpoint of this step, whole or not at all. Every rank's `write` fills the folder that it gets.

        Returns whether the save goes on in the background. If so, `on_saved` is called once the checkpoint is whole.
        """
        self.check_finite()
        spikes = self._spikes.state() if self._spikes else {}
        suspects = [self._spikes.suspect_step()] if self._spikes else self.metrics.suspect_steps()
        self.saves.keep_before([step for step in suspects if step])
        self.saves.retention.best_step = best_step
        is_last = STOP_REQUESTS.reason or self.step >= self.plan.max_steps
        is_timed = self.step == self._timed_step
        is_pending = self.saves.save(self.step, write, {"spikes": spikes}, None if is_last else on_saved, is_timed)
        self.metrics.restart_clock()
        return is_pending

    def saving_model(self, together: bool) -> contextlib.AbstractContextManager[None]:
        """As `replacing_model`, in the run's folder. An untrained model is no run's result."""
        stamp = self.saves.stamp_at(self.step) if hasattr(self, "saves") else Stamp.new().started()
        return replacing_model(self.folder.path, stamp, together)

    def write_card(self, data: Sequence[str] = (), results: dict[str, float] | None = None) -> None:
        """On rank 0, once the model and `trainer_state.json` are in the folder."""
        final = dataclasses.replace(Checkpoint.open(self.folder.path, verify=False), metadata=self.metadata)
        args, resumed = copy.copy(self.args), self.checkpoint
        if resumed and resumed.step == self.step:  # This start has not trained, so its own settings say nothing.
            vars(args).update(resumed.manifest.get("trained_with", {}))
            final = dataclasses.replace(final, position=resumed.position)
        write_card(final, args, self.collator, data, results)

    def upload_model(self) -> None:
        """Send the model in the folder to `--remote_dir`, from rank 0. The others do not wait for it."""
        if self.args.remote_dir and rank() == 0 and hasattr(self, "saves"):  # An untrained model is no run's result.
            self.folder.wait_for_uploads()
            carried = self.metadata.origin.files if self.metadata.origin else ()
            stamp = self.saves.stamp_at(self.step)
            upload_model(self.args.remote_dir, stamp, self.folder.path, carried, self.folder.link)

    def publish(self, message: str | None) -> str | None:
        """Upload the final model, from rank 0. The others do not wait for it."""
        if self._repo is None or rank() != 0:
            return None
        self.folder.wait_for_uploads()
        # Without `push_to_hub`, or without training, it is the script that asks for this push.
        owner = self.saves.stamp_at(self.step) if self.args.push_to_hub and hasattr(self, "saves") else None
        return publish(self._repo, self.folder.path, message, STOP_REQUESTS.overdue, owner)

    def _evaluation(self, stream: SampleStream, on_batch: Callable[[], object] = lambda: None) -> Evaluation:
        where = self.topology, self.accelerator.device, self.args.eval_batch_size
        return Evaluation(self.loss_computer, self.collator, stream, *where, self._before_eval_batch, on_batch)

    def _task_scores(self, evaluation: Evaluation) -> dict[str, float]:
        """On some of the examples while the run is under way, and on all of them before and after."""
        is_under_way = self._is_training and 0 < self.step < self.plan.max_steps
        limit = getattr(self.args, "max_eval_samples", _TASK_EXAMPLES) if is_under_way else None
        return self._tasks(evaluation, limit) if self._tasks else {}

    def _on_trial(self) -> contextlib.AbstractContextManager[None]:
        """Until a recipe has taken a step, a model that fails is one that does not suit it."""
        is_new = self._recipe_metadata is not None and self.step == 0
        return explain_forward_errors(self.model) if is_new else contextlib.nullcontext()

    def _seek_data(self) -> None:
        args, plan, stored = self.args, self.plan, self.checkpoint.position if self.checkpoint else None
        if self.stream is not None:
            self.position = DataPosition(self.stream, self.collator, plan.global_batch, plan.max_steps, plan.samples)
            branches = bool(self.checkpoint and self.checkpoint.is_parent)
            self.position.start(self.step, stored, args.skip_samples, args.accept_data_change, branches)
            self._supply = DataSupply(self.position, args)

    def _start_saving(self, identity: dict[str, str]) -> None:
        args, checkpoint, position, metadata = self.args, self.checkpoint, self.position, self.metadata
        saves = self.saves = Saves(self.folder, args, self.model, self.layout, checkpoint, self.topology.weight_shards)
        if self._recipe_metadata is None:
            saves.in_background = bool(saves.in_background)
        extended_from = check_extension(args, checkpoint, position) if checkpoint and position else None
        facts = identity | dataclasses.asdict(metadata) | {"layout": dataclasses.asdict(self.layout)}
        facts["trained_with"] = {name: getattr(args, name) for name in TRAINING_SETTINGS}
        saves.start(facts, [self.plan.keep_step, extended_from])
        self.history = HistoryArchive(checkpoint.path if checkpoint else None)
        self._spikes = SpikeSkipper(args.device, saves.stored.get("spikes", {})) if args.skip_spikes else None
