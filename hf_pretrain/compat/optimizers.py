"""Change a stored optimizer state as it is loaded, whoever loads it. bitsandbytes runs none of torch's hooks."""

from collections.abc import Callable
from typing import Any

import torch

State = dict[str, Any]  # As `Optimizer.state_dict` gives it.


def convert_on_load(optimizer: torch.optim.Optimizer, convert: Callable[[State], State]) -> None:
    """`convert` must leave a state that it has converted as it is."""
    stock = optimizer.load_state_dict

    def load_state_dict(state_dict: State, *args: Any, **kwargs: Any) -> None:
        stock(convert(state_dict), *args, **kwargs)

    vars(optimizer).update(load_state_dict=load_state_dict, convert_stored=convert)


def converted(optimizer: torch.optim.Optimizer, stored: State) -> State:
    """What `optimizer` would load, for a caller that must first know each state's parameter."""
    convert = getattr(getattr(optimizer, "optimizer", optimizer), "convert_stored", None)  # Inside Accelerate's.
    return convert(stored) if convert else stored
