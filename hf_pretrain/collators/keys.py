"""Noise keys for rows that have none."""

import multiprocessing.context
import os
import weakref
from typing import Any

import numpy as np
import torch

from ..rng import make_key, subkeys


class FreshKeys:
    """Keys that differ for every call, row, worker, rank and epoch, and repeat in a new process with the same seed.

    A loader starts each epoch's workers from the same parent, which has made no call. So the parent counts the
    children that it has started, and that count identifies each child. PyTorch's worker seed would do that
    too, but it is not a function of our seed.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.calls = self.children = 0
        _instances.add(self)

    def __call__(self, count: int) -> np.ndarray:
        self.calls += 1
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", 0))
        child = self.children if torch.utils.data.get_worker_info() else 0
        return subkeys(make_key(self.seed, "fresh", rank, child, self.calls), np.arange(count))

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            self.children += 1
        return vars(self).copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _instances.add(self)


def keys_of_text(seed: int, tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Keys that depend only on each row's tokens, and so not on the batch, the rank or the time."""
    return np.array([make_key(seed, "text", row.tobytes().hex()) for row in np.split(tokens, offsets[1:-1])])


def _count_fork() -> None:
    for keys in _instances:
        keys.children += 1


_instances: weakref.WeakSet[FreshKeys] = weakref.WeakSet()
os.register_at_fork(before=_count_fork)
