"""The Trainer for pre-training: it connects `transformers.Trainer` to a `TrainingRun`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import EvalPrediction, PreTrainedTokenizerBase, TrainerCallback, TrainingArguments
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..callbacks.base import AttachedCallback, stored_state
from ..callbacks.metrics import SmoothedMetricsCallback
from ..callbacks.offset import CheckpointOffsetCallback, as_stream, is_map_style, read_in_order
from ..callbacks.trackers import TrackerRunsCallback
from ..checkpointing import weights
from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.identity import has_group_rates
from ..checkpointing.manifest import TRAINER_STATE
from ..checkpointing.reservation import check_not_reserved
from ..compat.columns import ModelColumnsOnly
from ..compat.stock_trainer import with_fixed_noise
from ..compat.trainer import ExtensibleTrainer
from ..data.sampling.stream import SampleStream
from ..device_batch import DeviceBatch
from ..distributed.collectives import on_main
from ..distributed.topology import Topology
from ..errors import InputError
from ..interfaces import Batch, CollateFn, MapDataset, tokenizer_of
from ..metrics.step_stats import count_labels
from ..modeling.lora import has_adapter
from ..storage import explain_write_errors
from .arguments import PretrainArguments, copy_arguments, restore_given, set_derived
from .checks.unused_parameters import has_unused_parameters
from .folder import RunFolder
from .loader import train_loader
from .optim.earlier_groups import accept_earlier_groups, groups_by_name
from .optim.optimizers import OptimizerSettings, make_optimizer, without_vectors
from .optim.schedule import Schedule
from .run import TrainingRun
from .step_callbacks import EndStepCallback, StartCallback, StopCallback
from .stopping import Stopped

logger = logging.getLogger(__name__)

Data = MapDataset | IterableDataset[object]
Callback = TypeVar("Callback", bound=TrainerCallback)
_INTERVALS = ("logging_steps", "eval_steps", "save_steps")


class PretrainTrainer(ExtensibleTrainer):
    """A `Trainer` whose loss is the mean over the global batch's label tokens, and whose runs resume exactly.

        args = PretrainArguments("out", max_steps=4, save_steps=2)
        trainer = PretrainTrainer(model, args, collator, texts, texts)
        trainer.train(resume_from_checkpoint=True)  # The newest valid checkpoint, or a fresh start.

    It takes the Trainer's arguments, and wraps a map-style dataset in a `SampleStream`. It works on a copy of `args`:
    to change a setting afterwards, set it on `trainer.args`. Ctrl-C, SIGTERM, SIGUSR1 and `max_runtime` make it save
    and return early, with the reason in `stopped_by`. Inside a `Recipe`, give it `run=recipe.plan_run(...)`.
    """

    args: PretrainArguments
    model: torch.nn.Module
    hub_model_id: str | None  # type: ignore[assignment]

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: CollateFn | None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | dict[str, Data] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        model_init: Callable[..., torch.nn.Module] | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LambdaLR | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        *,
        run: TrainingRun | None = None,
    ) -> None:
        args = args or PretrainArguments()
        train_dataset = as_stream(train_dataset, args)
        if train_dataset is not None and not isinstance(train_dataset, SampleStream):
            logger.warning("An iterable dataset cannot resume exactly: it is read again from its start.")
        if run is None:
            check_not_reserved(args.output_dir, "A PretrainTrainer")
        run = self.run = run or TrainingRun(RunFolder(args.output_dir))
        run.set_arguments(copy_arguments(args))
        self._given_model, self._given_collator = model, data_collator
        self._own_scheduler: torch.optim.lr_scheduler.LambdaLR | None = None
        callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks or []]
        with self._attached(callbacks):
            super().__init__(
                model,
                run.args,
                data_collator,
                cast(Any, train_dataset),
                cast(Any, eval_dataset),
                processing_class,
                cast(Any, model_init),
                compute_loss_func,
                compute_metrics,
                callbacks,
                optimizers,
                optimizer_cls_and_kwargs,
                preprocess_logits_for_metrics,
            )
        ModelColumnsOnly.install(self)
        self._set_model()
        self._add_callbacks()
        run.make_plan(self._stream)
        self._apply_plan()

    @property
    def stopped_by(self) -> str | None:
        """Why the last `train()` ended early: "SIGINT", "SIGTERM", "SIGUSR1" or "--max_runtime". Otherwise None."""
        return self.run.stopped_by

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        restore_given(self.args)
        with contextlib.nullcontext() if trial is None else self._in_trial(trial):
            return self._train(resume_from_checkpoint, trial, *args, **kwargs)

    @contextlib.contextmanager
    def _in_trial(self, trial: Any) -> Iterator[None]:
        """Each trial of a search is a run of its own, in a folder of its own. None is uploaded."""
        own = {"output_dir": self.begin_trial(trial), "remote_dir": None, "push_to_hub": False}
        before = {name: getattr(self.args, name) for name in own}
        vars(self.args).update(own)
        try:
            if self.model_init is not None:  # The run is planned for the trial's model.
                self.model = self.call_model_init(trial)
            self._set_model()
            yield
        finally:
            vars(self.args).update(before)
            self.run.set_arguments(self.args)

    def _train(self, resume_from_checkpoint: str | bool | None, *args: Any, **kwargs: Any) -> TrainOutput:
        run, smoothing = self.run, self._callback(SmoothedMetricsCallback) or SmoothedMetricsCallback()
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        run.set_arguments(self.args)
        run.collator, run.stream = self.data_collator, self._stream
        if self.args.chunked_loss != self._chunked_loss:
            self._set_model()
        run.args.peak_tflops = smoothing.peak_tflops or run.args.peak_tflops
        if offset := self._callback(CheckpointOffsetCallback):
            run.args.skip_samples = offset.skip_samples or run.args.skip_samples
            run.args.accept_data_change |= offset.accept_data_change
        with run.training("PretrainTrainer", resume, smoothing.window), self._attached():
            self._apply_plan()
            run.choose_speedups(self._has_own_loss())
            # A subclass's own loader reads `train_dataset` too, so that is the run's view of it while training.
            view = self._for_whole_run(run.position.stream) if run.position else self.train_dataset
            with mock.patch.object(self, "train_dataset", view):
                return super().train(str(run.checkpoint.path) if run.checkpoint else None, *args, **kwargs)

    def before_first_step(self) -> None:
        """The Trainer has now prepared the model, and loaded the checkpoint."""
        self.run.end_loading()
        for callback in self.callback_handler.callbacks:  # restore_callback_states_from_checkpoint makes new ones.
            if isinstance(callback, AttachedCallback):
                callback.attach(self, self.run)
        self.run.set_length(self.state.max_steps)
        if self.run.checkpoint and self.run.checkpoint.is_parent:  # A branch has trackers and a best model of its own.
            stored_state(TrackerRunsCallback(), self.state).pop("runs", None)
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None
        self.state.log_history[:0] = self.run.history.lines()
        assert self.optimizer is not None
        self.run.watch_updates(self.optimizer, lambda: self.state.global_step + 1)
        if self.args.background_save is None and self._sees_saves():
            self.run.saves.in_background = False
        if self.is_deepspeed_enabled:
            self.run.probe_model()
        if self.state.global_step:
            self._optimizer_settings.reapply()
        self.run.metrics.restart_clock()

    def get_train_dataloader(self) -> DataLoader[Batch]:
        if self._stream is None:
            return super().get_train_dataloader()
        return train_loader(self._for_whole_run(self._stream), self.data_collator, self.args, self.run.topology)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], torch.Tensor | int | None]:
        self.run.compile()  # Only before the first step. Not earlier, since a callback may refuse the run at its start.
        start = time.perf_counter()
        if self._has_own_loss():
            batches = list(itertools.islice(epoch_iterator, num_batches))
            num_labels: torch.Tensor | int | None = self.run.count_labels(batches)
        else:
            batches, num_labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.run.stats.add_data_seconds(time.perf_counter() - start)
        return batches, num_labels

    def move_to_device(self, batch: Batch, stock: Callable[[Batch], Batch]) -> Batch:
        if self._has_own_loss() and not self.is_deepspeed_enabled:
            return DeviceBatch.from_host(batch, self.args.device)
        copied = DeviceBatch(stock(batch))  # DeepSpeed needs floating-point inputs in its own dtype.
        copied.host = batch
        return copied

    def training_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        batch = dict(inputs)  # The stock loss takes the labels out of `inputs`.
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.run.add_micro_batch(batch, loss)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, AttachedCallback):
                callback.on_micro_batch(batch, loss)
        return loss

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, Any]:
        if self._has_own_loss() and not return_outputs:
            return self.run.loss(model, inputs, num_items_in_batch)
        if not (model.training and self.run.loss_computer.router_coefficient):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = count_labels(inputs, self.run.loss_computer.causal)
        loss, outputs = super().compute_loss(model, {**inputs, "output_router_logits": True}, True, num_items_in_batch)
        self.run.stats.add_router_loss(outputs["aux_loss"].detach() * labels)
        if self.compute_loss_func is None and self.label_smoother is not None:  # A function finds it in `outputs`.
            share = 1 if num_items_in_batch is None else labels * self.run.topology.data_size / num_items_in_batch
            loss = loss + self.run.loss_computer.router_coefficient * outputs["aux_loss"] * share
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and "learning_rate" in logs and self._callback(SmoothedMetricsCallback) and self.is_in_train:
            filtered = {"loss": logs["loss"]} if self.args.logging_nan_inf_filter else {}
            logs.update(self.run.log_line() | filtered)
        super().log(logs, start_time)

    def log_evaluate_save(self, stock: Callable[[], None]) -> None:
        try:
            with self.run.interruptible_evaluation():
                stock()
        except Stopped:
            self.control.should_evaluate, self.control.should_training_stop = False, True
            self.save_checkpoint()
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        if self.control.should_training_stop:  # The stock code may load the best checkpoint next.
            self.run.saves.manager.wait()

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return super().create_optimizer(model)
        args, own = self.args, self.run.model
        checkpoint = self.run.checkpoint.path if self.run.checkpoint else None
        if args.optimizer == "muon" or has_group_rates(args):
            self.optimizer = make_optimizer(own, args, checkpoint)
            return super().create_optimizer(model)
        optimizer = super().create_optimizer(model)
        earlier = groups_by_name(own, super().get_decay_parameter_names(own))
        accept_earlier_groups(optimizer, earlier, own, args, checkpoint)
        return optimizer

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        return without_vectors(model, super().get_decay_parameter_names(model))

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> torch.optim.lr_scheduler.LRScheduler:
        optimizer, schedule = optimizer or self.optimizer, Schedule.of(self.args, num_training_steps)
        assert optimizer is not None
        if schedule is not None and self.lr_scheduler in (None, self._own_scheduler):
            self.lr_scheduler = self._own_scheduler = schedule.scheduler(optimizer)
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        self._optimizer_settings = OptimizerSettings(optimizer, scheduler)
        return scheduler

    def may_have_unused_parameters(self) -> bool:
        model = self._given_model
        is_ddp = Topology.of(self.args).backend == "ddp"
        return model is None or not is_ddp or has_unused_parameters(model, self._given_collator)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # train() makes the model anew.
            self.model = model
            self._set_model()
        return model

    # Evaluating

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._attached():
            return super().evaluate(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Batch]:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, dict):
            dataset = self.eval_dataset[dataset]
        if not is_map_style(dataset):
            return with_fixed_noise(self, super().get_eval_dataloader, eval_dataset)
        stream = dataset if isinstance(dataset, SampleStream) else SampleStream(dataset, shuffle=False)
        return DataLoader(cast(Dataset[Batch], stream), self.args.eval_batch_size, collate_fn=self.data_collator)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Batch]:
        return with_fixed_noise(self, super().get_test_dataloader, test_dataset)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Batch],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """The stock loop runs only for what needs all the logits: `predict`, `compute_metrics` and iterables."""
        stream: object = dataloader.dataset
        stock_loop, prefix = super().evaluation_loop, metric_key_prefix
        if description != "Evaluation" or not isinstance(stream, SampleStream):
            return stock_loop(dataloader, description, prediction_loss_only, ignore_keys, prefix)
        stock: dict[str, float] = {}
        if self.compute_metrics is not None:
            output = stock_loop(self.accelerator.prepare(dataloader), description, None, ignore_keys, prefix)
            stock = output.metrics or {}
            stock.pop(f"{prefix}_loss", None)
        if not self.is_in_train and self.optimizer is None and not self.is_fsdp_enabled:
            self.run.model.to(self.args.device)
        self.callback_handler.eval_dataloader = dataloader
        results = self.run.evaluate(
            stream, lambda: self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        )
        metrics = {f"{prefix}_{name}": value for name, value in results.items()} | stock
        return EvalLoopOutput(cast(Any, None), None, metrics, len(stream))

    # Saving and loading. One process, DDP and DeepSpeed keep the stock files, and so mostly the stock code.

    def save_checkpoint(self) -> None:
        def write(draft: Path) -> None:
            self.write_checkpoint_files()
            best = self.run.folder.path / f"checkpoint-{self.state.best_global_step}"
            if self.state.best_global_step and (best.name == draft.name or best.exists()):
                self.state.best_model_checkpoint = str(best)  # The stock code has looked for it among the drafts.
                if self.args.should_save:
                    self.state.save_to_json(str(draft / TRAINER_STATE))
            if self.args.should_save:
                self.run.saves.manager.defer(self.run.history.writer(draft))

        def write_with_recent_lines(draft: Path) -> None:
            with mock.patch.object(self.state, "log_history", self.run.history.recent(self.state.log_history)):
                write(draft)

        if self.run.save(write_with_recent_lines, self.state.best_global_step, self.after_save()):
            self.hold_back_on_save()

    def saving_model(self) -> contextlib.AbstractContextManager[None]:
        return self.run.saving_model(together=self.run.layout.backend not in ("single", "ddp"))

    def model_saved(self) -> None:
        if not self.is_in_train:
            self.run.upload_model()

    def save_weights(self, folder: Path, in_checkpoint: bool) -> bool:
        layout = self.run.layout
        if layout.backend in ("single", "ddp") and not self._has_our_adapter():
            return False
        if not (in_checkpoint and layout.kind == "sharded"):
            weights.save_weights(self.run.model, folder, layout)
        if (tokenizer := self.processing_class or tokenizer_of(self.data_collator)) is not None:
            on_main(explain_write_errors(folder)(lambda: tokenizer.save_pretrained(folder)))
        return True

    def save_optimizer(self, checkpoint: Path) -> bool:
        if self.run.layout.backend != "fsdp2" or self.optimizer is None or self.lr_scheduler is None:
            return False
        if self.run.layout.kind == "sharded":
            weights.save_shards(self.run.model, self.optimizer, checkpoint)
        else:
            weights.save_optimizer(self.optimizer, checkpoint)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), checkpoint / SCHEDULER_NAME)
        return True

    def load_weights(self, checkpoint: Path) -> bool:
        model = self.run.model
        is_whole = self.run.layout.portable and (
            self._has_our_adapter() or weights.has_whole_weights(model, checkpoint)
        )
        if ours := is_whole or self._reshards(checkpoint):
            weights.load_weights(model, checkpoint, self.args.device)
        return ours

    def load_optimizer(self, checkpoint: Path) -> bool:
        if ours := self._reshards(checkpoint):
            assert self.optimizer is not None and self.lr_scheduler is not None
            weights.load_optimizer(self.optimizer, checkpoint)
            self.lr_scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
        return ours

    # Publishing

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.hub_model_id = self.run.open_repo(token, private)

    def push_to_hub(  # type: ignore[override]
        self, commit_message: str | None = "End of training", *args: Any, token: str | None = None, **kwargs: Any
    ) -> str | None:
        """Save the model and publish it with a card. Returns its address, or None after a failure that is logged."""
        if self.hub_model_id is None:
            self.init_hf_repo(token)
        with self.saving_model():
            self.save_without_pushing()
        self.save_state()
        on_main(self.run.write_card)
        return self.run.publish(commit_message)

    # Wiring

    @property
    def _stream(self) -> SampleStream | None:
        dataset: object = self.train_dataset
        return dataset if isinstance(dataset, SampleStream) else None

    def _for_whole_run(self, stream: SampleStream) -> SampleStream:
        """The Trainer works out its steps from the loader's length, which must cover even the steps before a resume."""
        return stream.sliced(stream.offset, self.run.plan.max_steps * self.run.plan.global_batch)

    def _has_own_loss(self) -> bool:
        """A `compute_loss_func` or label smoothing gets the stock path, with whole logits."""
        return self.compute_loss_func is None and self.label_smoother is None

    def _sees_saves(self) -> bool:
        """Whether a user's code is called for a save. It may expect the model to be still at the checkpoint's step."""
        homes = (str(callback.on_save.__module__) for callback in self.callback_handler.callbacks)
        is_known = all(home.startswith(("transformers.", "hf_pretrain.callbacks.")) for home in homes)
        return not is_known or type(self) is not PretrainTrainer

    def _has_our_adapter(self) -> bool:
        """One that a user has made may rely on `peft` saving the embeddings as well, and so gets the stock code."""
        return has_adapter(self.run.model) and getattr(self.args, "use_peft", False)

    def _reshards(self, path: Path) -> bool:
        """`path` is the checkpoint that the run resumes from, or its best one."""
        resumed = self.run.checkpoint
        stored = resumed if resumed and resumed.path == path else Checkpoint.open(path, verify=False)
        return self.run.layout.reshards(stored.layout)

    def _set_model(self) -> None:
        if Topology.of_accelerator(self.accelerator).context_size > 1 and (
            self.compute_metrics or not self._has_own_loss()
        ):
            raise InputError(
                "Under context parallelism no rank has a row's logits. Leave out label smoothing, compute_loss_func "
                "and compute_metrics, or use fsdp2.yaml."
            )
        self._chunked_loss = self.args.chunked_loss
        self.run.set_model(self.accelerator, self.model, self.data_collator)
        if not self.is_deepspeed_enabled:  # Until it has prepared the model, ZeRO-3 may not be able to run it.
            self.run.probe_model()
        if self._has_own_loss():
            self.loss_is_scaled_for_ga = True

    def _add_callbacks(self) -> None:
        """Checkpoints store the run's state under the public callbacks' names, as the stock Trainer's do."""
        callbacks = self.callback_handler.callbacks
        first: list[TrainerCallback] = [StartCallback(self.before_first_step), EndStepCallback(self.run)]
        first.append(TrackerRunsCallback())
        if self._stream is not None:
            read_in_order(self.args)
            if not self._callback(CheckpointOffsetCallback):
                first.append(CheckpointOffsetCallback())
        callbacks[1:1] = first  # After the stock flow, which decides what is due, and before the trackers.
        if not self._callback(SmoothedMetricsCallback):
            callbacks.append(SmoothedMetricsCallback(peak_tflops=self.args.peak_tflops))
        callbacks.append(StopCallback(self.run))

    def _callback(self, kind: type[Callback]) -> Callback | None:
        return next((callback for callback in self.callback_handler.callbacks if isinstance(callback, kind)), None)

    @contextlib.contextmanager
    def _attached(self, callbacks: list[TrainerCallback] | None = None) -> Iterator[None]:
        """Hand ourselves to our callbacks, for the length of a call. Another Trainer may have the same ones."""
        callbacks = self.callback_handler.callbacks if callbacks is None else callbacks
        with contextlib.ExitStack() as stack:
            for callback in callbacks:
                if isinstance(callback, AttachedCallback) and callback.run is not self.run:
                    callback.attach(self, self.run)
                    stack.callback(callback.attach, None, None)
            yield

    def _apply_plan(self) -> None:
        plan = self.run.plan
        if plan.max_steps > 0:
            intervals = {name: plan.interval(steps) for name in _INTERVALS if (steps := getattr(self.args, name))}
            set_derived(self.args, intervals | {"max_steps": plan.max_steps})
