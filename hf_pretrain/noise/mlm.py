"""Whole-word masking for BERT-style models."""

import numpy as np

from ..jit import kernel, leaf
from ..rng import below, generator, uniform
from ..text.segmentation.boundaries import WORD
from .padding import IGNORE_INDEX
from .spans import copy, draw_lengths, place, text_end, unit_starts

_TRIES = 32


@kernel
def mask_rows(
    tokens: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    keys: np.ndarray,
    ratio: float,
    length_cdf: np.ndarray,
    mask: int,
    special: np.ndarray,
    ordinary: np.ndarray,
    unknown: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the labels, in the layout of `tokens`. Every row with any text gets a label.

    A row whose labels are all `unknown`, which the collator takes out, is drawn again.
    """
    inputs, labels = tokens.copy(), np.full(len(tokens), IGNORE_INDEX, np.int64)
    for row in range(len(keys)):
        state = generator(keys[row])
        first, last = offsets[row], offsets[row + 1]
        own_inputs, own_labels = inputs[first:last], labels[first:last]
        for _ in range(_TRIES):
            _mask_row(state, own_inputs, own_labels, levels[first:last], ratio, length_cdf, mask, special, ordinary)
            if _has_known_label(own_labels, unknown):
                break
            copy(tokens, first, last, own_inputs, 0)
            own_labels[:] = IGNORE_INDEX
    return inputs, labels


@kernel
def _mask_row(
    state: np.ndarray,
    inputs: np.ndarray,
    labels: np.ndarray,
    levels: np.ndarray,
    ratio: float,
    length_cdf: np.ndarray,
    mask: int,
    special: np.ndarray,
    ordinary: np.ndarray,
) -> None:
    chosen = False
    at = fallback_first = fallback_last = 0
    while at < len(inputs):
        stop = text_end(inputs, at, special)
        starts = unit_starts(levels[at:stop], WORD) + at
        words = len(starts) - 1
        lengths = draw_lengths(state, words, ratio, length_cdf, 0)
        for span, first in enumerate(place(state, words, lengths, False)):
            _hide(state, starts[first], starts[first + lengths[span]], inputs, labels, mask, ordinary)
            chosen = True
        if words and not chosen:
            word = below(state, words)
            fallback_first, fallback_last = starts[word], starts[word + 1]
        at = stop + 1
    if not chosen:
        _hide(state, fallback_first, fallback_last, inputs, labels, mask, ordinary)


@leaf
def _has_known_label(labels: np.ndarray, unknown: int) -> bool:
    for label in labels:  # noqa: SIM110  numba has no generator expressions.
        if label != IGNORE_INDEX and label != unknown:
            return True
    return False


@leaf
def _hide(
    state: np.ndarray, first: int, last: int, inputs: np.ndarray, labels: np.ndarray, mask: int, ordinary: np.ndarray
) -> None:
    """Each token on its own is masked (80%), replaced at random (10%) or kept (10%)."""
    for at in range(first, last):
        labels[at] = inputs[at]
        draw = uniform(state)
        if draw < 0.8:
            inputs[at] = mask
        elif draw < 0.9:
            inputs[at] = ordinary[below(state, len(ordinary))]
