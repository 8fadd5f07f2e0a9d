"""BART's noise functions (Lewis et al., 2019, section 2.2)."""

from typing import NamedTuple

import numpy as np

from ..jit import kernel, leaf
from ..rng import below, generator, shuffle, uniform
from ..text.segmentation.boundaries import INSIDE, SENTENCE, WORD
from .padding import longest
from .spans import copy, draw_lengths, place, text_end, unit_starts


class BartNoise(NamedTuple):
    """See `DataCollatorForBartDenoising` for the meaning of these settings."""

    mask_ratio: float
    random_ratio: float
    keep_ratio: float
    permute_sentence_ratio: float
    rotate_ratio: float
    token_mask_ratio: float
    token_deletion_ratio: float
    whole_word: bool
    per_token: bool
    mask: int
    capacity: int


@kernel
def corrupt_rows(
    tokens: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    keys: np.ndarray,
    noise: BartNoise,
    length_cdf: np.ndarray,
    special: np.ndarray,
    ordinary: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Special tokens inside a row stay in place, and the text between them is corrupted one segment at a time."""
    out = np.empty(len(keys) * (max(noise.capacity, longest(offsets)) + 1), np.int64)
    out_offsets = np.zeros(len(offsets), np.int64)
    end = 0
    for row in range(len(keys)):
        state = generator(keys[row])
        at, last = offsets[row], offsets[row + 1]
        while at < last:
            stop = text_end(tokens[:last], at, special)
            room = noise.capacity - (end - out_offsets[row]) - (last - at)
            text, text_levels = _reorder(state, tokens[at:stop], levels[at:stop], noise)
            end = _infill(state, text, text_levels, noise, length_cdf, ordinary, room, out, end)
            at = min(stop + 1, last)
            end = copy(tokens, stop, at, out, end)
        out_offsets[row + 1] = end
    return out[:end], out_offsets


@kernel
def _reorder(
    state: np.ndarray, text: np.ndarray, levels: np.ndarray, noise: BartNoise
) -> tuple[np.ndarray, np.ndarray]:
    """Sentence permutation, then document rotation."""
    if noise.permute_sentence_ratio > 0:
        starts = unit_starts(levels, SENTENCE)
        order = np.arange(len(starts) - 1)
        moving = int(noise.permute_sentence_ratio * len(order) + uniform(state))
        slots = order.copy()
        shuffle(state, slots)
        for i in range(moving - 1, 0, -1):  # Shuffle the sentences in the first few of these slots among themselves.
            one, other = slots[i], slots[below(state, i + 1)]
            order[one], order[other] = order[other], order[one]
        new_text, new_levels = np.empty_like(text), np.empty_like(levels)
        at = 0
        for sentence in order:
            copy(levels, starts[sentence], starts[sentence + 1], new_levels, at)
            new_levels[at] = SENTENCE
            at = copy(text, starts[sentence], starts[sentence + 1], new_text, at)
        text, levels = new_text, new_levels
    if noise.rotate_ratio > 0 and uniform(state) < noise.rotate_ratio:
        starts = unit_starts(levels, WORD if noise.whole_word else INSIDE)
        first = starts[below(state, len(starts) - 1)]
        text, levels = np.roll(text, -first), np.roll(levels, -first)
    return text, levels


@kernel
def _infill(
    state: np.ndarray,
    text: np.ndarray,
    levels: np.ndarray,
    noise: BartNoise,
    length_cdf: np.ndarray,
    ordinary: np.ndarray,
    room: int,
    out: np.ndarray,
    end: int,
) -> int:
    """Write `text` at `out[end:]` with its spans hidden, at most `room` tokens longer. Returns the new end."""
    starts = unit_starts(levels, WORD if noise.whole_word else INSIDE)
    words = len(starts) - 1
    lengths = draw_lengths(state, words, noise.mask_ratio, length_cdf, words)
    excess = len(lengths) - lengths.sum() - room  # Spans of length 0 make the text longer.
    firsts = place(state, words, lengths, True)
    word, begin = 0, end
    for span in range(len(lengths)):
        if lengths[span] == 0 and excess > 0:
            excess -= 1
            continue
        end = _between_spans(state, text, starts, word, firsts[span], noise, ordinary, out, end)
        word = firsts[span] + lengths[span]
        if not noise.per_token:
            out[end] = _replacement(state, noise, ordinary)
            end += 1
            continue
        for at in range(starts[firsts[span]], starts[word]):
            draw = uniform(state)
            if draw < noise.keep_ratio:
                out[end] = text[at]
            elif draw < noise.keep_ratio + noise.random_ratio:
                out[end] = ordinary[below(state, len(ordinary))]
            elif end > begin and out[end - 1] == noise.mask:
                continue  # Neighbouring masks merge.
            else:
                out[end] = noise.mask
            end += 1
    return _between_spans(state, text, starts, word, words, noise, ordinary, out, end)


@leaf
def _replacement(state: np.ndarray, noise: BartNoise, ordinary: np.ndarray) -> int:
    if noise.random_ratio > 0 and uniform(state) < noise.random_ratio:
        return ordinary[below(state, len(ordinary))]
    return noise.mask


@leaf
def _between_spans(
    state: np.ndarray,
    text: np.ndarray,
    starts: np.ndarray,
    first: int,
    last: int,
    noise: BartNoise,
    ordinary: np.ndarray,
    out: np.ndarray,
    end: int,
) -> int:
    """Copy words `first` to `last`, with token masking and deletion. Their ratios are shares of the whole text."""
    if noise.token_mask_ratio + noise.token_deletion_ratio == 0:
        return copy(text, starts[first], starts[last], out, end)
    for word in range(first, last):
        draw = uniform(state) * (1 - noise.mask_ratio)
        if draw < noise.token_mask_ratio:
            for _ in range(starts[word], starts[word + 1]):
                out[end] = _replacement(state, noise, ordinary)
                end += 1
        elif draw >= noise.token_mask_ratio + noise.token_deletion_ratio:
            end = copy(text, starts[word], starts[word + 1], out, end)
    return end
