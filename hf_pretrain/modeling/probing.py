"""Run a model outside a training step, and leave no trace of it."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def probing(
    model: torch.nn.Module, device: torch.device, *, training: bool, stance: str = "force_eager"
) -> Iterator[None]:
    """Set the model's mode, and by default compile nothing. Modes, buffers and random states are restored."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(module, module._buffers) for module in model.modules() if training]
    devices, states = [] if device.type == "cpu" else [device], (random.getstate(), np.random.get_state())
    model.train(training)
    try:
        for module, own in buffers:
            module._buffers = {name: None if value is None else value.clone() for name, value in own.items()}
        with torch.random.fork_rng(devices, device_type=device.type), torch.compiler.set_stance(stance):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, mode in modes:
            module.training = mode
        for module, own in buffers:
            module._buffers = own
