"""Fit the micro-batch to the GPUs. The global batch stays the same."""

import torch

from ...checkpointing.checkpoint import Checkpoint
from ...distributed.collectives import gather
from ...interfaces import Json
from ..settings.batch import BATCH_FLAGS
from ..settings.resolve import Arguments, Settings
from .machines import machine_for
from .step import StepModel


def fitted_batch(model: torch.nn.Module, settings: Settings[Arguments], checkpoint: Checkpoint | None) -> Json:
    """Values for the flags, or none if the user or the script has set the batch. Every rank must call this.

    A recipe's own default is only lowered. So is a resumed run's, and only if the run fitted it in the first place.
    DeepSpeed's config may name the micro-batch too, so there it stays.
    """
    args = settings.args
    is_cuda = args.plan_gpus or (args.device.type == "cuda" and args.n_gpu == 1)
    is_fixed = settings.overrides.keys() & BATCH_FLAGS or (checkpoint and not checkpoint.metadata.fitted_micro_batch)
    if not is_cuda or is_fixed or args.deepspeed_plugin is not None:
        return {}
    usual = args.per_device_train_batch_size
    share = usual * args.gradient_accumulation_steps
    rows = min(gather(StepModel(model, args, machine_for(args), compiled=True).micro_batch(share, usual)))
    if checkpoint or settings.by_hand.keys() & BATCH_FLAGS:
        rows = min(rows, usual)
    return dict(zip(BATCH_FLAGS, (rows, share // rows), strict=True))
