"""The defaults of a run from fresh weights, as rules of the model's width and the run's length.

They are tuned at width 128 only. `docs/scaling.md` gives the reason for each, and how well they transfer.
"""

import math
from typing import NamedTuple

from ...arithmetic import ceil_div
from ...interfaces import Json

TOKENS_PER_PARAMETER = 20  # The ratio that gives the lowest loss for its compute (Hoffmann et al., 2022).
MANY_PASSES = 4  # Up to here, repeated text is nearly as good as new (Muennighoff et al., 2023).

_BATCH_FACTOR, _BATCH_EXPONENT = 0.58, 0.571  # Tokens in a step, by the run's tokens (Li et al., 2025).
_FEWEST_ROWS = 8
_TUNED_WIDTH, _TUNED_STEPS = 128, 400
_STEPS_TO_COPY, _ROWS_TO_COPY = 1500, 24_000  # By then, a BART has learnt to copy from a plain init too.
CAUSAL_SIZES = {"tiny": 1.8e6, "small": 1.3e7, "125m": 1.25e8, "350m": 3.5e8, "1b": 1e9, "3b": 3e9}  # Parameters.
DENOISER_SIZES = {"tiny": 1.5e6, "small": 1e7, "base": 1.2e8, "large": 3.8e8}
BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")


class Scale(NamedTuple):
    """`rows` are those of a step. `passes` is how often the run sees an average sample."""

    width: int
    rows: int
    steps: int
    passes: float
    unit_embedding: bool  # Whether the embedding starts at a scale near 1. A tied one usually cannot.
    init: str = "shaped"


def batch_rows(tokens: float, row_length: int) -> int:
    """A power of two, so that it divides among the usual numbers of GPUs."""
    rows = _BATCH_FACTOR * tokens**_BATCH_EXPONENT / row_length
    return 1 << round(math.log2(max(rows, _FEWEST_ROWS)))


def budget_of(steps: int) -> float:
    """The token budget whose best batch size gives this many steps."""
    return (_BATCH_FACTOR * steps) ** (1 / (1 - _BATCH_EXPONENT))


def size_for(tokens: float, sizes: dict[str, float]) -> str:
    return min(sizes, key=lambda size: abs(math.log(TOKENS_PER_PARAMETER * sizes[size] / tokens)))


def init_for(is_bart: bool, steps: int, rows: int) -> str:
    """The shaped init gives BART a head start at copying. A run that has time to learn that ends better without it."""
    return "normal" if is_bart and steps >= _STEPS_TO_COPY and steps * rows >= _ROWS_TO_COPY else "shaped"


def rule_values(scale: Scale, given: Json) -> Json:
    """Values for the flags. Some depend on what the user has `given`."""
    narrowness, brevity = _TUNED_WIDTH / scale.width, min(_TUNED_STEPS / scale.steps, 1)
    is_muon = given.get("optimizer", "muon") == "muon"
    # Muon's update has a spectral norm of rate * 0.2 * sqrt(width), and AdamW's one that grows with the width itself.
    rate = (8e-3 * narrowness**0.5 if is_muon else 2e-3 * narrowness**0.75) * brevity**0.2
    table_rate = 8e-3 * narrowness**0.5 * brevity**0.2
    values = {
        "init": scale.init,
        "global_batch_size": scale.rows,
        "optimizer": "muon",
        "learning_rate": rate,
        "embedding_lr_ratio": table_rate / rate * (25 if scale.unit_embedding else 0.5),
        "head_lr_ratio": table_rate / rate * narrowness**0.5,
        "position_lr_ratio": table_rate / rate / 8,
        # Keep lr x weight_decay x steps at or below 2.
        "weight_decay": min(2 / (max(given.get("learning_rate", rate), 1e-9) * scale.steps), 0.1),
        "muon_momentum": 1 - max(0.15 * brevity**0.5, 0.05),
        "adam_beta1": 0.8 if is_muon else 0.9,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": 0.03 * brevity**0.25,
        "decay_steps": 0.65,
        "min_lr_ratio": 0.05,
        "dropout": 0.1 if scale.passes > MANY_PASSES else 0.0,
    }
    return {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in values.items()}


def divisors(rows: int) -> list[int]:
    return [size for size in range(1, rows + 1) if rows % size == 0]


def split_batch(rows: int, largest: int, devices: int) -> tuple[int, int]:
    """The micro-batch, of at most `largest` rows, and the accumulation steps. Each device gets an equal share."""
    share = ceil_div(rows, devices)
    micro_batch = max(size for size in divisors(share) if size <= largest)
    return micro_batch, share // micro_batch
