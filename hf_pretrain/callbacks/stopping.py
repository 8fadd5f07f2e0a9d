"""Leave at a signal or a time limit, with every rank at the same step."""

import logging
import os
import signal
import threading
import time
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from .ranks import rank, world_size

logger = logging.getLogger(__name__)

STOPPED_EXIT_STATUS = 75  # EX_TEMPFAIL: try again later.
_REASONS = [None, "--max_runtime", "SIGUSR1", "SIGTERM"]


class StopRequests:
    """While entered, SIGTERM and SIGUSR1 only ask to stop. `max_runtime` counts seconds from the process's start."""

    def __init__(self, max_runtime: float | None) -> None:
        self._deadline = None if max_runtime is None else psutil.Process().create_time() + max_runtime
        self._asked = 0
        self.reason: str | None = None

    def __enter__(self) -> Self:
        self._asked, self.reason = 0, None
        # Agreeing over gloo keeps the flag off the GPU, where reading it would stall every step.
        self._group = dist.new_group(backend="gloo") if world_size() > 1 and dist.get_backend() != "gloo" else None
        numbers = (signal.SIGTERM, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def agree(self, step: int) -> bool:
        """Whether any rank was asked to stop. Every rank must call this at the same point."""
        flag = torch.tensor(max(self._asked, self._deadline is not None and time.time() >= self._deadline) + 0)
        if world_size() > 1:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        self.reason = _REASONS[int(flag)]
        if self.reason and rank() == 0:
            logger.warning("Stopping after step %d for %s. The same command goes on from there.", step, self.reason)
        return self.reason is not None

    def _on_signal(self, number: int, frame: Any) -> None:
        self._asked = _REASONS.index(signal.Signals(number).name)


def shield_worker(worker: int) -> None:
    """Keep a loader worker alive through a SIGTERM to the whole job: its death would crash the rank before it saves.

    The rank's own SIGTERM, which is how PyTorch ends a worker that hangs, still works.
    """
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()


class StopCallback(TrainerCallback):
    def __init__(self, requests: StopRequests) -> None:
        self.requests = requests

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step < state.max_steps and self.requests.agree(state.global_step):
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # There may be only seconds left.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.requests.reason:
            control.should_save = control.should_evaluate = False
