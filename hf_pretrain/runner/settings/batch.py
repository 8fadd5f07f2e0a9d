"""Divide a global batch among devices and micro-batches."""

from ...arithmetic import ceil_div

BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")


def divisors(rows: int) -> list[int]:
    return [size for size in range(1, rows + 1) if rows % size == 0]


def split_batch(rows: int, largest: int, devices: int) -> tuple[int, int]:
    """The micro-batch, of at most `largest` rows, and the accumulation steps. Each device gets an equal share."""
    share = ceil_div(rows, devices)
    micro_batch = max(size for size in divisors(share) if size <= largest)
    return micro_batch, share // micro_batch
