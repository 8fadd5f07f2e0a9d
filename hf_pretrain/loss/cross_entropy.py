"""Cross-entropy, summed over label tokens: from logits, or in chunks from hidden states."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..compat.modules import model_of
from ..compat.stock_trainer import count_shifted_labels, running_trainer
from ..device_batch import to_device
from ..errors import InputError
from ..modeling.facts import router_coefficient
from ..noise.padding import IGNORE_INDEX
from .fused import ChunkLoss, fused_loss

# Logits held at once. A CPU wants them near its cache; a GPU wants few, large launches.
CHUNK_ELEMENTS = {"cpu": 1 << 23, "other": 1 << 27}


class Score(NamedTuple):
    """`labels`, `predictions` and `losses` hold the label positions only, row after row."""

    loss: torch.Tensor
    labels: torch.Tensor
    predictions: torch.Tensor
    losses: torch.Tensor | None = None  # Only without gradients, as in an evaluation.
    router_loss: torch.Tensor | None = None  # Times the number of labels. `loss` includes it, with its coefficient.

    @property
    def correct(self) -> torch.Tensor:
        return (self.predictions == self.labels).sum()


class Targets(NamedTuple):
    """The labels that count, and their positions in the flattened batch."""

    positions: torch.Tensor
    labels: torch.Tensor
    shape: torch.Size

    @classmethod
    def from_host(cls, labels: torch.Tensor, device: torch.device) -> "Targets":
        """Found on the CPU, because indexing by a mask on the device makes the host wait for the result's size."""
        flat = labels.flatten()
        positions = (flat != IGNORE_INDEX).nonzero()[:, 0]
        return cls(to_device(positions, device), to_device(flat[positions], device), labels.shape)

    def select(self, values: torch.Tensor) -> torch.Tensor:
        """The vectors at the label positions, row after row."""
        if values.shape[:-1] != self.shape:
            raise InputError(
                f"The labels have shape {tuple(self.shape)}, but the model predicts {tuple(values.shape[:-1])} tokens. "
                "Give one label for each, with -100 where there is nothing to predict."
            )
        return values.flatten(0, -2).index_select(0, self.positions.to(values.device))


def shifted(labels: torch.Tensor) -> torch.Tensor:
    """What each position of a causal model must predict."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)


def token_mean_loss(
    outputs: Mapping[str, torch.Tensor], labels: torch.Tensor, num_items_in_batch: torch.Tensor | int | None = None
) -> torch.Tensor:
    """The mean loss over the label tokens of the whole global batch, for the stock Trainer.

        trainer = Trainer(model, args, collator, stream, compute_loss_func=token_mean_loss)
        trainer.train()

    Without it or one of our callbacks, the loss and gradients of BART, T5 and BERT are multiplied by accumulation steps
    times ranks. It shifts the labels for a causal model, and applies the Trainer's `label_smoothing_factor`. An
    encoder-decoder batch must have `decoder_input_ids`, as our collators' do.
    """
    if "CausalLM" in type(outputs).__name__:
        count_shifted_labels(labels, num_items_in_batch)
        labels = shifted(labels)
    trainer = running_trainer()
    smoothing = 0.0 if trainer is None else trainer.args.label_smoothing_factor
    logits = outputs["logits"].flatten(0, -2).float()
    total = F.cross_entropy(logits, labels.to(logits.device).flatten(), reduction="sum", label_smoothing=smoothing)
    count = (labels != IGNORE_INDEX).sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    if trainer is not None:
        total = total + _router_term(outputs, model_of(trainer)) * (labels != IGNORE_INDEX).sum()
    return total / count.to(total.device).flatten()[0].clamp(min=1)


def _router_term(outputs: Mapping[str, torch.Tensor], model: torch.nn.Module) -> torch.Tensor | float:
    """What a mixture of experts adds to its own loss while it trains. The coefficient is in its config."""
    if not hasattr(outputs, "aux_loss") or not torch.is_grad_enabled():
        return 0.0
    coefficient = router_coefficient(model)
    if coefficient and outputs.get("aux_loss") is None:
        raise InputError(
            "The experts would train with no balance loss. Set model.config.output_router_logits = True, or use "
            "PretrainTrainer. To train without that loss, set model.config.router_aux_loss_coef = 0."
        )
    return coefficient and coefficient * outputs["aux_loss"]


def score_logits(logits: torch.Tensor, targets: Targets) -> Score:
    logits, labels = targets.select(logits).float(), targets.labels.to(logits.device)
    losses = F.cross_entropy(logits, labels, reduction="none")
    return Score(losses.sum(), labels, logits.argmax(-1), None if torch.is_grad_enabled() else losses)


def score_hidden(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cap: float | None,
    targets: Targets,
    fuse: bool = True,
) -> Score:
    """The same as `score_logits` on `cap * tanh((hidden @ weight.T + bias) / cap)`, which it never builds."""
    hidden, labels = targets.select(hidden), targets.labels.to(hidden.device)
    losses = None if torch.is_grad_enabled() else hidden.new_empty(len(labels), dtype=torch.float32)
    loss, predictions = _ChunkedLoss.apply(hidden, weight, bias, labels, cap, losses, fuse)
    return Score(loss, labels, predictions, losses)


class _ChunkedLoss(torch.autograd.Function):
    """Works out each chunk's gradients while its logits are at hand, so nothing is kept or computed twice.

    `F.linear_cross_entropy` gives no predictions and no cap, and is slower on a CPU. The gradients here are those of
    the summed loss, of order 1, so they need no loss scale in fp16; `backward` applies it in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Any,
        weight: Any,
        bias: Any,
        labels: Any,
        cap: float | None,
        losses: torch.Tensor | None,
        fuse: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Given `losses`, it fills them with that of each label, and works out no gradients."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        needed = [losses is None and flag for flag in ctx.needs_input_grad[:3]]
        grads = [
            torch.zeros_like(x, dtype=exact) if flag else None
            for x, flag in zip((hidden, weight, bias), needed, strict=True)
        ]
        loss, predictions = hidden.new_zeros((), dtype=exact), torch.empty_like(labels)
        rows = max(CHUNK_ELEMENTS["cpu" if device == "cpu" else "other"] // len(weight), 128)
        with torch.autocast(device, enabled=False):
            inputs, matrix = hidden.to(dtype), weight.to(dtype)
            buffer = inputs.new_empty(min(rows, len(labels)), len(weight))
            shape = rows, len(weight)
            fused = fused_loss(hidden.device, dtype, shape, bias is not None, cap) if fuse and any(needed) else None
            score_chunk = fused or functools.partial(_loss_in_place, with_gradient=any(needed))
            for chunk in (slice(at, at + rows) for at in range(0, len(labels), rows)):
                x = inputs[chunk]
                logits = torch.mm(x, matrix.T, out=buffer[: len(x)])
                part, predictions[chunk], error = score_chunk(logits, bias, labels[chunk], cap)
                loss += part.sum()
                if losses is not None:
                    losses[chunk] = part
                if error is not None:
                    _accumulate(grads, chunk, error, x, matrix)
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(predictions)
        return loss, predictions

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None


def _loss_in_place(
    logits: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor, cap: float | None, with_gradient: bool
) -> ChunkLoss:
    """One operator at a time, each writing over the logits."""
    logits, targets = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels[:, None]
    if bias is not None:
        logits += bias
    if cap is not None:
        slope = 1 - logits.div_(cap).tanh_().square()
        logits *= cap
    largest, predictions = _max(logits)
    wanted = logits.sub_(largest).gather(1, targets)
    total = logits.exp_().sum(1, keepdim=True)
    losses = (total.log() - wanted)[:, 0]
    if not with_gradient:
        return losses, predictions, None
    error = logits.div_(total).scatter_add_(1, targets, torch.full_like(total, -1))
    return losses, predictions, error if cap is None else error.mul_(slope)


def _max(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest value, as a column, and its index. NumPy's argmax is vectorised where PyTorch's is not."""
    indices = torch.from_numpy(logits.numpy().argmax(1)) if logits.device.type == "cpu" else logits.argmax(1)
    return logits.gather(1, indices[:, None]), indices


def _accumulate(grads: list[Any], chunk: slice, error: torch.Tensor, x: torch.Tensor, matrix: torch.Tensor) -> None:
    of_hidden, of_weight, of_bias = grads
    if of_bias is not None:
        of_bias += error.sum(0, dtype=of_bias.dtype)
    error = error.to(x.dtype)
    if of_hidden is not None:
        of_hidden[chunk] = error @ matrix
    if of_weight is not None and of_weight.dtype == x.dtype:
        of_weight.addmm_(error.T, x)
    elif of_weight is not None:
        of_weight += error.T @ x
