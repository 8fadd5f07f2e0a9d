"""`TrainingArguments` with pre-training's defaults and additions."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Literal, cast

import torch
from accelerate.utils import str_to_bool
from transformers import TrainingArguments

from ..compat.cards import check_card
from ..distributed.collectives import launched_size
from ..errors import InputError, check_ratios


def flag(default: Any, help: str) -> Any:
    """A dataclass field that is also a command-line flag.

        from dataclasses import dataclass

        @dataclass
        class MyArguments(RecipeArguments):
            max_ngram: int = flag(3, "The maximum number of words to mask together.")

    Args:
        default: The value when the flag is not given.
        help: What `--help` says about it.
    """
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass
class PretrainArguments(TrainingArguments):
    """All of `TrainingArguments`, with defaults and more fields for pre-training.

        args = PretrainArguments("out", max_tokens=10**9, learning_rate=5e-4, optimizer="muon")

    `docs/flags.md` lists the fields. A Trainer or a loop works on a copy, so one object can serve several runs.
    A recipe replaces many of these defaults: see `docs/recipes.md`.
    """

    learning_rate: float = flag(5e-4, "The peak learning rate.")
    embedding_lr_ratio: float = flag(1.0, "The token embedding's learning rate, as a multiple of --learning_rate.")
    head_lr_ratio: float = flag(1.0, "The same for an output head that is not tied to the embedding.")
    position_lr_ratio: float = flag(1.0, "The same for learned positions.")
    weight_decay: float = flag(0.01, "Decoupled weight decay. Biases, norms and state-space constants get none.")
    adam_beta2: float = flag(0.98, "Adam's beta2.")
    optimizer: Literal["adamw", "muon"] = flag("adamw", "With muon, AdamW still trains all but the hidden matrices.")
    muon_momentum: float = flag(0.95, "Muon's momentum. Short runs do better with a lower value.")
    lr_scheduler_type: str = flag("cosine", "cosine, linear, warmup_stable_decay, or another schedule of transformers.")
    warmup_steps: float = flag(0.05, "Steps of linear warm-up. Below 1, a fraction of the run.")
    warmup_start_factor: float = flag(0.01, "The first step's learning rate, as a fraction of the peak.")
    min_lr_ratio: float = flag(0.1, "The final learning rate, as a fraction of the peak.")
    decay_end_step: int | None = flag(None, "The step that reaches the final learning rate. By default the last step.")
    decay_steps: float = flag(0.2, "For warmup_stable_decay: steps of decay. Below 1, a fraction of the run.")
    save_plateau_end: bool = flag(True, "For warmup_stable_decay: keep the last checkpoint before the decay.")

    max_tokens: int | None = flag(None, "The run's length in tokens, approximately.")
    max_runtime: float | None = flag(None, "Save and stop this many seconds after the process started.")
    remote_dir: str | None = flag(None, "A URL, such as s3://bucket/run, to keep the run at.")
    background_save: bool | None = flag(
        None, "Write checkpoints while training goes on. A recipe does if the host has the memory for a copy."
    )
    save_minutes: float = flag(30.0, "Also save a checkpoint when this long has passed since the last. 0 never does.")
    keep_every: int | None = flag(None, "Save a checkpoint every this many steps, and never delete it.")
    skip_spikes: bool = flag(
        False, "Skip the update of a step whose loss or gradient norm is far above the recent ones."
    )
    skip_samples: int = flag(0, "The total number of samples to skip in this run, to get past a loss spike.")
    accept_data_change: bool = flag(False, "Resume even if the data, the seed or the noise has changed.")

    regroup_by_length: bool = flag(True, "Within a step, put rows of similar length in one micro-batch.")
    chunked_loss: bool = flag(True, "Save memory: compute the head and the loss in chunks, on label positions only.")
    metrics: list[str] | None = flag(None, "Names or paths of `evaluate` modules to add to each evaluation.")
    eval_tasks: list[str] | None = flag(None, "lm-eval's task names or YAML files, to run at each evaluation.")
    peak_tflops: float | None = flag(None, "One device's peak TFLOP/s, for the mfu metric. Not needed for common GPUs.")
    hub_private_repo: bool | None = flag(None, "false makes a new repo public, with its backups. By default private.")
    hub_timeout: float = flag(600.0, "Seconds allowed for an upload and its retries, plus one second per megabyte.")
    stop_timeout: float = flag(120.0, "Seconds allowed for pending uploads after a request to stop.")
    logging_nan_inf_filter: bool = flag(
        False, "Leave NaN and infinite losses out of the log. It makes every step wait for the device."
    )
    remove_unused_columns: bool = flag(False, "Drop columns that the model does not take. Our collators need them.")

    def __post_init__(self) -> None:
        check_ratios(warmup_start_factor=self.warmup_start_factor, min_lr_ratio=self.min_lr_ratio)
        if self.optimizer not in ("adamw", "muon"):
            raise InputError(f"optimizer is {self.optimizer!r}: choose adamw or muon. --optim names the stock ones.")
        if self.max_tokens is not None and self.max_steps > 0:
            raise InputError("Both max_tokens and max_steps are given. Keep one.")
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value) and name != "max_grad_norm":
                raise InputError(f"{name} is {value}: give a finite number.")
        if self.learning_rate < 0:
            raise InputError(f"learning_rate is {self.learning_rate}: give a positive number, such as 5e-4.")
        if self.save_minutes < 0:
            raise InputError(f"save_minutes is {self.save_minutes}: give a number of minutes, or 0 for no such saves.")
        if min(self.embedding_lr_ratio, self.head_lr_ratio, self.position_lr_ratio) < 0:
            raise InputError("embedding_lr_ratio, head_lr_ratio and position_lr_ratio must be 0 or more.")
        sizes = "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs"
        for name in [*sizes.split(), "max_tokens", "max_runtime", "decay_end_step", "decay_steps", "keep_every"]:
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{name} is {getattr(self, name)}: give a value above 0.")
        _check_device(self)
        # With no accelerator, Accelerate joins launched processes, and allows bf16, only if told to use the CPU.
        sharded = self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
        if sharded and not (self.bf16 or self.fp16):  # DeepSpeed's config is checked against these two flags.
            self.bf16, self.fp16 = (os.environ.get("ACCELERATE_MIXED_PRECISION") == kind for kind in ("bf16", "fp16"))
        if (launched_size() > 1 or self.bf16) and not torch.accelerator.is_available() and not sharded:
            self.use_cpu = True
        if not torch.accelerator.is_available():
            self.dataloader_pin_memory = False
        super().__post_init__()
        # transformers sets only the newer of torch's two TF32 switches. Inductor raises if they disagree.
        if self.tf32 is not None or torch.backends.cuda.matmul.fp32_precision == "tf32":
            torch.set_float32_matmul_precision("highest" if self.tf32 is False else "high")


def _check_device(args: TrainingArguments) -> None:
    if not args.use_cpu and not str_to_bool(os.environ.get("ACCELERATE_USE_CPU", "false")):
        check_card()


def copy_arguments(args: TrainingArguments) -> PretrainArguments:
    """A copy for a run to change. Plain `TrainingArguments` gain our fields, and keep the stock schedule."""
    copied = copy.copy(args)
    restore_given(copied)
    if not isinstance(args, PretrainArguments):
        _check_device(args)
        for field in dataclasses.fields(PretrainArguments):
            if not hasattr(copied, field.name):
                setattr(copied, field.name, field.default)
        vars(copied).update(warmup_start_factor=0.0, min_lr_ratio=0.0)
    return cast(PretrainArguments, copied)


def set_derived(args: TrainingArguments, values: Mapping[str, float]) -> None:
    """The stock Trainer reads its numbers from its arguments. So write them there, and remember what they replace."""
    changed = {name: value for name, value in values.items() if value != getattr(args, name)}
    given = {name: (getattr(args, name), value) for name, value in changed.items()}
    vars(args).update(changed, given_values=vars(args).get("given_values", {}) | given)


def restore_given(args: TrainingArguments) -> None:
    """Undo `set_derived`. A value that the user has set since then stays."""
    for name, (given, derived) in vars(args).pop("given_values", {}).items():
        if getattr(args, name) == derived:
            setattr(args, name, given)
