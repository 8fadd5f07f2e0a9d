"""Loss, predictions and gradient of a chunk of logits, compiled so that no fp32 copy of the logits is stored.

The matrix products on either side stay with cuBLAS. Liger's kernel is laid out in the same way, but it calls `.item()`,
which makes the host wait, and it is one more package to install. Only training uses it, so an evaluation never
waits for the compiler.
"""

import functools
import logging
from collections.abc import Callable

import torch

from ..compat.compiler import compile_deterministic, mark_dynamic
from ..distributed.collectives import rank
from ..errors import first_line

logger = logging.getLogger(__name__)

FUSED_DEVICES = {"cuda"}

# Each row's loss, each row's prediction, and the gradient of the summed loss by the logits if it was asked for.
ChunkLoss = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
LossFunction = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor, float | None], ChunkLoss]

_failed_devices: set[str] = set()


@functools.cache
def fused_loss(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, int], has_bias: bool, cap: float | None
) -> LossFunction | None:
    """The compiled function for logits of this `shape`, or of fewer rows. None where it is not available.

    It is compiled on a full chunk, not on the first batch: the compiler tunes for the size that it sees first, and a
    resumed run must round as the first run did.
    """
    if device.type not in FUSED_DEVICES or device.type in _failed_devices:
        return None
    try:
        function = _compile()
        logits = torch.zeros(shape, dtype=dtype, device=device)
        labels = torch.zeros(shape[0], dtype=torch.int64, device=device)
        function(logits, logits[0] if has_bias else None, labels, cap)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler, a card that is too old: each fails in its own way.
        _failed_devices.add(device.type)
        reason = first_line(error)
        logger.warning("Rank %d cannot compile the fused loss, and uses the slower unfused one: %s", rank(), reason)
        return None
    return function


def _compile() -> LossFunction:
    compiled = compile_deterministic(_loss)

    def call(logits: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor, cap: float | None) -> ChunkLoss:
        if len(labels) == 1:  # A size of 1 would be compiled apart.
            return _loss(logits, bias, labels, cap)
        # Views and parameters would be, too.
        logits, labels = logits.detach(), labels.clone()
        bias = None if bias is None else bias.detach().to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        mark_dynamic(logits, 0)
        mark_dynamic(labels, 0)
        return compiled(logits, bias, labels, cap)

    return call


def _loss(logits: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor, cap: float | None) -> ChunkLoss:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        scores = scores + bias
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    largest, predictions = scores.max(1, keepdim=True)
    log_total = (scores - largest).exp().sum(1, keepdim=True).log()
    losses = log_total - (scores.gather(1, labels[:, None]) - largest)
    is_label = torch.arange(scores.shape[1], device=scores.device) == labels[:, None]
    error = (scores - largest - log_total).exp() - is_label.to(scores.dtype)
    if cap is not None:
        error = error * (1 - (scores / cap).square())
    return losses[:, 0], predictions[:, 0], error.to(logits.dtype)
