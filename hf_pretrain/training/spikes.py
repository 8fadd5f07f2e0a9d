"""`--skip_spikes`: leave out the update of a step whose loss or gradient norm is far above the recent ones."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.tensor import DTensor

from ..compat.updates import skipping, skips_on_device, watching_norms
from ..distributed.collectives import rank, world_size
from ..errors import InputError
from ..interfaces import Json

logger = logging.getLogger(__name__)

_WINDOW, _FEWEST = 64, 16  # Of the steps that were taken.
_SPREADS = 8  # Median absolute deviations above the median, of the logarithm. For a normal variable, 5.4 sigma.
_LEAST_RATIOS = 1.1, 3.0  # To the median, for the loss and the norm. Large batches have hardly any spread.
_MOST_SKIPS, RECENT_STEPS = 25, 50


class SpikeSkipper:
    """Every rank makes the same calls. The device decides, and the host learns of it later.

    The bar comes from medians, so a spike that gets through does not raise it.
    """

    def __init__(self, device: torch.device, stored: Json) -> None:
        self._count: int = stored.get("count", 0)
        self._recent: list[int] = stored.get("recent", [])  # The skipped ones among the last `RECENT_STEPS`.
        self._regime: object = stored.get("regime")
        rows = stored.get("window", [])
        self._window = torch.tensor([[math.nan] * 2] * (_WINDOW - len(rows)) + rows, device=device)[-_WINDOW:]
        self._least = torch.tensor(_LEAST_RATIOS, device=device).log()
        self._norm: torch.Tensor | None = None
        self._unread: list[tuple[int, torch.Tensor]] = []

    @contextlib.contextmanager
    def attached(
        self,
        accelerator: Accelerator,
        optimizer: torch.optim.Optimizer,
        measure: Callable[[], tuple[int, torch.Tensor, object]],
    ) -> Iterator[None]:
        """`measure` gives the running step's number, its loss over all ranks, and what sets their level."""
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = inner
        if not skips_on_device(optimizer) and self._window.is_cuda and rank() == 0:
            logger.warning("With %s, --skip_spikes makes each step wait for the device.", type(optimizer).__name__)
        is_scaled = accelerator.scaler is not None
        with watching_norms(accelerator, self._note), skipping(optimizer, lambda: self.judge(*measure(), is_scaled)):
            yield

    def judge(self, step: int, loss: torch.Tensor, regime: object, is_scaled: bool = False) -> torch.Tensor:
        """Whether to skip. A new `regime` starts the window anew. A loop that does not clip is judged by its loss."""
        if regime != self._regime:
            self._regime, self._window = regime, torch.full_like(self._window, math.nan)
        norm, self._norm = torch.ones_like(loss) if self._norm is None else self._norm, None
        values = torch.stack([loss.float(), norm.float().to(loss.device)])
        logs, count = values.log(), self._window[:, :1].isfinite().sum(0, keepdim=True)
        median = _median(self._window, count)
        bar = median + torch.maximum(_SPREADS * _median((self._window - median).abs(), count), self._least)
        is_finite = values.isfinite().all()
        skip = torch.where(is_finite, (logs > bar).any() & (count.squeeze() >= _FEWEST), not is_scaled)
        moved = torch.cat([self._window[1:], logs[None]])
        self._window = torch.where(~skip & logs.isfinite().all(), moved, self._window)
        self._unread.append((step, torch.cat([skip[None], values, median.exp()])))
        return skip

    def suspect_step(self) -> int | None:
        """The one before the first recent skip, since its update may be the cause."""
        self._read()
        return self._recent[0] - 1 if self._recent else None

    def stuck_since(self) -> int | None:
        """The `suspect_step`, if the run hardly trains any more."""
        step = self.suspect_step()
        return step if len(self._recent) > _MOST_SKIPS else None

    def line(self) -> dict[str, float]:
        self._read()
        return {"skipped_steps": self._count}

    def state(self) -> Json:
        self._read()
        window = [row for row in self._window.tolist() if math.isfinite(row[0])]
        return {"count": self._count, "recent": self._recent, "regime": self._regime, "window": window}

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        rows = torch.stack([row for _, row in unread]).tolist() if unread else []
        for (step, _), (skipped, *values) in zip(unread, rows, strict=True):
            self._recent = [one for one in self._recent if one > step - RECENT_STEPS] + [step] * int(skipped)
            self._count += int(skipped)
            if skipped and rank() == 0:
                message = "Skipped step %d: its loss is %.3f and its gradient norm %.3g. The medians are %.3f and %.3g."
                logger.warning(message, step, *values)

    def _note(self, norm: torch.Tensor) -> None:
        """Ranks on different hardware may differ in its last bit, and must not decide differently."""
        self._norm = (norm.full_tensor() if isinstance(norm, DTensor) else norm).detach().to(self._window, copy=True)
        if world_size() > 1:
            dist.all_reduce(self._norm.div_(world_size()))


def stuck_error(since: int, checkpoint: Path | None, skip_samples: int) -> InputError:
    advice = "No checkpoint is from before that. Start anew with a lower --learning_rate, or with other data."
    if checkpoint:
        advice = (
            f"Go on with --resume_from_checkpoint {checkpoint}, and with --skip_samples {skip_samples} or a lower "
            "--learning_rate."
        )
    return InputError(
        f"--skip_spikes has skipped most updates since step {since + 1}. {advice} If the text is meant to be harder "
        "from there on, give --skip_spikes false."
    )


def _median(window: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """Of each column's `count` numbers. NaN sorts last. `nanmedian` has no deterministic kernel on a GPU."""
    return window.sort(0).values.gather(0, (count // 2).clamp(max=len(window) - 1).expand(1, 2))[0]
