"""Reach into an optimizer's step: see the gradient's norm, and skip an update on the device's word."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator


def watching_norms(
    accelerator: Accelerator, watch: Callable[[torch.Tensor], None]
) -> contextlib.AbstractContextManager[Any]:
    """The Trainer and a plain loop both clip through Accelerate, which returns the norm before clipping."""
    clip = accelerator.clip_grad_norm_

    def watched(*args: Any, **kwargs: Any) -> Any:
        watch(norm := clip(*args, **kwargs))
        return norm

    return mock.patch.object(accelerator, "clip_grad_norm_", watched)


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Fused optimizers take `found_inf` from a gradient scaler, and change nothing if it is 1. So does our Muon."""
    return getattr(optimizer, "_step_supports_amp_scaling", False) or getattr(optimizer, "takes_found_inf", False)


@contextlib.contextmanager
def skipping(optimizer: torch.optim.Optimizer, decide: Callable[[], torch.Tensor]) -> Iterator[None]:
    """In the block, each step first asks `decide`. If that is true, the weights and the state stay as they are."""
    own, has_scaler = vars(optimizer), False

    def before(*_: object) -> None:
        nonlocal has_scaler
        skip, has_scaler = decide(), "found_inf" in own
        if skips_on_device(optimizer):
            own["found_inf"] = (skip.logical_or(own["found_inf"]) if has_scaler else skip).float()
        elif skip:
            optimizer.zero_grad(set_to_none=True)

    def after(*_: object) -> None:
        if not has_scaler:
            own.pop("found_inf", None)

    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after):
        yield
