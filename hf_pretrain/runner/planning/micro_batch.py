"""Fit the micro-batch to the GPUs. The global batch stays the same."""

import torch

from ...distributed.collectives import gather
from ...interfaces import Json
from ..settings.arguments import RecipeArguments
from .budget import set_by_hand
from .machines import Machine
from .step import StepModel

BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def fitted_batch(model: torch.nn.Module, args: RecipeArguments, machine: Machine, given: Json, grow: bool) -> Json:
    """Values for the flags, or none where the user has set the batch. Every rank must call this.

    A recipe's own default is only lowered. DeepSpeed's config may name the micro-batch too, so there it stays.
    """
    is_cuda = args.plan_gpus or (args.device.type == "cuda" and args.n_gpu == 1)
    if not is_cuda or args.deepspeed_plugin is not None or given.keys() & BATCH_FLAGS:
        return {}
    usual = args.per_device_train_batch_size
    share = usual * args.gradient_accumulation_steps
    rows = min(gather(StepModel(model, args, machine, compiled=True).micro_batch(share, usual)))
    if not grow or set_by_hand(args, given).keys() & BATCH_FLAGS:
        rows = min(rows, usual)
    values = dict(zip(BATCH_FLAGS, (rows, share // rows), strict=True))
    if "per_device_eval_batch_size" not in given and args.per_device_eval_batch_size == usual:
        values["per_device_eval_batch_size"] = rows
    return values
