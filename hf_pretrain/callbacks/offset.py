"""Exact resume for the stock Trainer."""

import copy
from collections.abc import Sized
from pathlib import Path
from typing import Any, cast

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..checkpointing.checkpoint import Checkpoint, stored_position
from ..checkpointing.position import DataPosition, epoch_length, steps_for
from ..checkpointing.weights import has_whole_weights, load_weights
from ..compat.columns import ModelColumnsOnly
from ..compat.modules import model_of
from ..compat.stock_trainer import TrainerHooks, replace_dataset
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import check_one_job
from ..distributed.topology import Topology
from ..errors import InputError
from ..interfaces import Json
from .base import AttachedCallback, stored_state


class CheckpointOffsetCallback(AttachedCallback, ExportableState):
    """Stores the samples and tokens consumed in each checkpoint, and resumes the `SampleStream` from there.

        trainer = Trainer(model, args, collator, stream, callbacks=[CheckpointOffsetCallback()])
        trainer.train(resume_from_checkpoint=latest_checkpoint(args.output_dir))

    It wraps any other map-style dataset in a stream, and turns the run into one long pass over that. So it gives the
    Trainer a view of the stream, and a copy of the arguments with `max_steps` (from the epochs, if not given),
    `ignore_data_skip` and `train_sampling_strategy` set. Logging, saving and evaluating by epoch still happen after
    each pass over the data.

    Args:
        skip_samples: How many samples to have skipped in the whole run. What is not yet skipped is skipped on resume.
        accept_data_change: Resume although the data, the seed or the noise has changed.
    """

    def __init__(self, skip_samples: int = 0, accept_data_change: bool = False) -> None:
        self.skip_samples, self.accept_data_change = skip_samples, accept_data_change
        self.position: DataPosition | None = None
        self._ends_epoch = False  # Whether the last step has had what is due after an epoch.

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        super().on_init_end(args, state, control)
        if self.run is not None:
            return
        trainer = self.trainer
        trainer.train_dataset = as_stream(trainer.train_dataset, args)
        _stream_of(trainer)
        args = trainer.args = copy.copy(args)
        read_in_order(args)
        ModelColumnsOnly.install(trainer)
        hooks, has_steps = TrainerHooks.of(trainer), args.max_steps > 0

        def plan(path: Path | None) -> None:
            if not has_steps:
                checkpoint = Checkpoint.open(path, verify=False) if path else None
                hooks.planned_samples = args.num_train_epochs * epoch_length(_stream_of(trainer), checkpoint)
                args.max_steps = steps_for(hooks.planned_samples, Topology.of(args).global_batch(args), checkpoint)

        def whole_run() -> SampleStream:
            stream = _stream_of(trainer)
            hooks.views.append(stream.sliced(stream.offset, args.max_steps * Topology.of(args).global_batch(args)))
            return hooks.views[-1]

        def load_every_weight(checkpoint: Path) -> bool:
            """The stock resume skips the weights that are stored under other names than they have in memory."""
            sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            if ours := not sharded and has_whole_weights(model_of(trainer), checkpoint):
                load_weights(model_of(trainer), checkpoint, args.device)
            return ours

        plan(None)
        hooks.before_train, hooks.train_dataset, hooks.load_weights = plan, whole_run, load_every_weight

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_begin(args, state, control)
        stream, loader = _stream_of(self.trainer), cast(DataLoader[object], kwargs["train_dataloader"])
        stored = stored_position(stored_state(self, state).get("position"), state.global_step)
        batch = Topology.of(args).global_batch(args)
        _check_arguments(args, state.max_steps * batch, None if self.run else len(cast(Sized, loader.dataset)))
        if state.global_step:
            state.compute_steps(args, state.max_steps)  # The checkpoint's save_steps would win over the new ones.
        if self.run is not None:
            self.position = self.run.position
            return
        check_one_job()
        self.count_stock_steps()
        hooks = TrainerHooks.of(self.trainer)
        self.position = DataPosition(stream, self.trainer.data_collator, batch, state.max_steps, hooks.planned_samples)
        self.position.start(state.global_step, stored, self.skip_samples, self.accept_data_change)
        view = self.position.stream.sliced(self.position.samples, state.max_steps * batch)
        replace_dataset(loader, hooks.views or [stream], view)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        position = self.position
        assert position is not None
        if self.run is None:
            position.advance(self.stock_stats.totals(state.global_step))
        control.should_log |= position.mixture_changed
        length = position.epoch_length
        state.epoch = position.samples / length
        self._ends_epoch = position.samples % length < position.global_batch and state.global_step < state.max_steps
        if self._ends_epoch:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch"
            control.should_save |= args.save_strategy == "epoch"

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """The Trainer's one long epoch also ends at an early stop, where it would evaluate and save a second time."""
        if self._ends_epoch:
            control.should_evaluate &= args.eval_strategy != "epoch"
            control.should_save &= args.save_strategy != "epoch"

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # The Trainer refreshes this only for a checkpoint, and the card needs it even if there was none.
        stored_state(self, state).update(self.state())

    def state(self) -> Json:
        return {"args": {}, "attributes": {}, "position": self.position and self.position.state()}


def read_in_order(args: TrainingArguments) -> None:
    """Make a Trainer read its dataset from the start, in order: the stream has done the shuffling and the seeking."""
    args.ignore_data_skip, args.train_sampling_strategy, args.dataloader_in_order = True, "sequential", True


def is_map_style(dataset: object) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def as_stream(dataset: Any, args: TrainingArguments) -> Any:
    """A map-style dataset as a stream with the Trainer's seed. Anything else stays as it is."""
    if isinstance(dataset, SampleStream) or not is_map_style(dataset):
        return dataset
    return SampleStream(dataset, seed=args.seed if args.data_seed is None else args.data_seed)


def _stream_of(trainer: Trainer) -> SampleStream:
    if not isinstance(trainer.train_dataset, SampleStream):
        raise InputError(
            f"CheckpointOffsetCallback needs a stream, and train_dataset is a {type(trainer.train_dataset).__name__}. "
            "Pass train_dataset=SampleStream(your_dataset), of a dataset that has a length and rows by number."
        )
    return trainer.train_dataset


def _check_arguments(args: TrainingArguments, needed: int, length: int | None) -> None:
    """They are wrong if the callback was added, or they were changed, after the Trainer was made."""
    wrong = {
        "ignore_data_skip=True": not args.ignore_data_skip,
        "train_sampling_strategy='sequential'": args.train_sampling_strategy != "sequential",
        f"SampleStream(num_samples={needed})": length is not None and length < needed,
        "auto_find_batch_size=False": args.auto_find_batch_size,
        "split_batches=False": getattr(args.accelerator_config, "split_batches", False),
    }
    if any(wrong.values()):
        raise InputError(
            f"Exact resume needs {', '.join(name for name, bad in wrong.items() if bad)}. CheckpointOffsetCallback "
            "sets what it can if it is passed to the Trainer's constructor."
        )
