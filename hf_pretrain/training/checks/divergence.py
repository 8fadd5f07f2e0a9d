"""Stop a run whose loss is no longer a number, before it replaces a good checkpoint."""

import math

import torch

from ...compat.deepspeed import local_part
from ...distributed.collectives import gather
from ...errors import InputError
from ...metrics.step_stats import read_totals

PATIENCE = 10  # Steps. The losses are read this often, so the device is not waited for at every step.


class DivergenceGuard:
    def __init__(self, most_bad_steps: int) -> None:
        self._most_bad_steps = most_bad_steps
        self._unread: list[tuple[int, range | None, torch.Tensor]] = []
        self._bad: list[tuple[int, range | None]] = []  # The steps since the last finite loss.
        self._latest: tuple[int, range | None] = 0, None

    def record(self, step: int, samples: range | None, totals: torch.Tensor) -> None:
        self._unread.append((step, samples, totals))
        self._latest = step, samples
        if len(self._unread) == PATIENCE:
            self._read()

    def check(self, model: torch.nn.Module, skips: bool) -> None:
        """Raise unless the model is fit to be saved. If `skips`, a few bad steps have left it as it was."""
        self._read()
        if self._bad and not skips:
            raise self._error("The loss has not been finite since", *self._bad[0])
        shards = (local_part(parameter).detach() for parameter in model.parameters())
        ends = [end.float() for shard in shards if shard.numel() for end in shard.aminmax()]  # One pass, and no copy.
        if not all(gather(not ends or bool(torch.stack(ends).isfinite().all()))):
            raise self._error("The weights are not finite after", *(self._bad or [self._latest])[0])

    def _read(self) -> None:
        steps = read_totals([totals for _, _, totals in self._unread])
        for (number, samples, _), step in zip(self._unread, steps, strict=True):
            self._bad = [] if math.isfinite(step.loss) else [*self._bad, (number, samples)]
        self._unread = []
        if len(self._bad) >= self._most_bad_steps:
            raise self._error("The loss has not been finite since", *self._bad[0])

    def _error(self, what: str, step: int, samples: range | None) -> InputError:
        data = "" if samples is None else f" (samples {samples[0]:,} to {samples[-1]:,})"
        return InputError(
            f"{what} step {step}{data}. The last good checkpoint is kept. Resume from it with a lower --learning_rate, "
            "with --bf16 in place of --fp16, or with --skip_samples to jump past that data."
        )
