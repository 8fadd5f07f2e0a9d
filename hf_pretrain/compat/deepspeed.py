"""DeepSpeed's partitioned parameters."""

import contextlib
from collections.abc import Iterable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter is empty except while its module runs. In 4 bits it is packed into one column."""
    unpacked = getattr(parameter, "quant_state", None) or parameter
    return torch.Size(getattr(parameter, "ds_shape", unpacked.shape))


def local_part(parameter: torch.Tensor) -> torch.Tensor:
    """What this rank stores of a parameter, on any back end."""
    if isinstance(parameter, DTensor):
        return parameter.to_local().detach()
    partition = getattr(parameter, "ds_tensor", None)
    if partition is None:
        return parameter.detach()
    # The last ranks' partitions end in padding, which is never initialised.
    return partition[: max(full_shape(parameter).numel() - dist.get_rank() * len(partition), 0)]


def master_weight(parameter: torch.Tensor) -> torch.Tensor:
    """The whole parameter in the precision that the optimizer keeps. Every rank must call this."""
    import deepspeed

    if parameter.requires_grad and (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")):
        return deepspeed.utils.safe_get_full_fp32_param(parameter)
    with deepspeed.zero.GatheredParameters(parameter):  # It is frozen, or training has not begun.
        return parameter.detach().to(torch.float32, copy=True)


@contextlib.contextmanager
def gathered(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Make parameters whole, to change them. ZeRO-3 partitions the weights as they are made, on every rank."""
    with contextlib.ExitStack() as stack:
        if partitioned := [one for one in parameters if hasattr(one, "ds_id")]:
            import deepspeed

            stack.enter_context(deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0))
        yield


def partition_like(old: torch.nn.Parameter, new: torch.nn.Parameter) -> torch.nn.Parameter:
    """Make `new` ready to replace `old`, which ZeRO-3 may have partitioned. Every rank must call this."""
    if convert := getattr(old, "convert_to_zero_parameters", None):
        convert([new])
    return new


def refill_config(args: TrainingArguments) -> None:
    """A `--deepspeed` file's "auto" values are filled in when the arguments are made. Do that again, after a change."""
    if args.deepspeed:
        config = args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(args.deepspeed)
        config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=config)


def honour_zero3_init_flag(args: TrainingArguments) -> contextlib.AbstractContextManager[None]:
    """transformers 5.27 partitions a model while it builds it, even if the config says `zero3_init_flag: false`.

    The same seed then gives other weights than on every other back end.
    """
    wanted = args.deepspeed_plugin is None or args.deepspeed_plugin.zero3_init_flag
    return contextlib.nullcontext() if wanted else without_zero3_init()


@contextlib.contextmanager
def without_zero3_init() -> Iterator[None]:
    """Make `from_pretrained` give an ordinary model, without the other ranks."""
    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
        yield
