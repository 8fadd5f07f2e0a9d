"""T5's span corruption, and UL2's mixture of denoisers."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..errors import InputError
from ..noise.t5 import corrupt_rows, plan
from ..text.tokenization.vocabulary import concatenate
from .base import Ragged
from .denoising import DenoisingCollator


class Denoiser(NamedTuple):
    """One way to corrupt a row, for `DataCollatorForUL2`.

        denoiser = Denoiser("short", noise_density=0.15, mean_span_length=3, prefix="[R]")

    Args:
        name: Evaluation reports one loss for each name.
        noise_density: The share of the tokens that are hidden.
        mean_span_length: The mean length of a hidden span, in tokens. None hides the row's end, as one span.
        prefix: The text that is put before the input, to tell the model which denoiser was used.
        weight: How often this denoiser is drawn, relative to the others.
    """

    name: str
    noise_density: float
    mean_span_length: float | None
    prefix: str = ""
    weight: float = 1.0


UL2_DENOISERS = (
    Denoiser("R", 0.15, 3, "[R]"),
    Denoiser("R", 0.15, 8, "[R]"),
    Denoiser("S", 0.25, None, "[S]"),
    Denoiser("X", 0.5, 3, "[X]"),
    Denoiser("X", 0.5, 8, "[X]"),
    Denoiser("X", 0.15, 64, "[X]"),
    Denoiser("X", 0.5, 64, "[X]"),
)


class _SentinelCollator(DenoisingCollator):
    """`capacity` is the longest text whose source and target both fit: 568 tokens at T5's settings and 512."""

    def _set_denoisers(self, denoisers: Sequence[Denoiser]) -> None:
        for one in denoisers:
            if not 0 < one.noise_density < 1:
                raise InputError(f"noise_density is {one.noise_density}: give a share between 0 and 1, such as 0.15.")
            if one.mean_span_length is not None and not one.mean_span_length >= 1:
                raise InputError(f"mean_span_length is {one.mean_span_length}: give 1 or more.")
        weights = [one.weight for one in denoisers]
        if not sum(weights) > 0 or min(weights) < 0:
            raise InputError(f"The denoisers' weights are {weights}: none may be negative, and one must be above 0.")
        means = [one.mean_span_length or math.inf for one in denoisers]
        self._table = np.array([np.cumsum(weights), [one.noise_density for one in denoisers], means], np.float64)
        names = self.tokenizer.get_vocab()
        prefixes = [self._prefix_ids(one.prefix, names) for one in denoisers]
        self._prefixes = concatenate(prefixes)
        self._room = self.max_length - len(self.token_template)
        settings = list(zip(self._table[1], self._table[2], map(len, prefixes), strict=True))
        self.capacity = min(_longest_text(self._room, *setting) for setting in settings)
        if not self.capacity:
            raise InputError(f"max_length {self.max_length} leaves no room for text beside the prefix and a sentinel.")

        sentinels: list[int] = []
        mark = "" if "<extra_id_0>" in names else "▁"  # mT5's are pieces that start a word.
        while (name := f"{mark}<extra_id_{len(sentinels)}>") in names:
            sentinels.append(names[name])
        needed = max(plan(self.capacity, density, mean)[1] for density, mean, _ in settings)
        if needed > len(sentinels):
            raise InputError(
                f"At max_length {self.max_length} a row needs {needed} sentinels, and the tokenizer has "
                f"{len(sentinels)} (<extra_id_0>, <extra_id_1>, ...). Lower max_length, use longer spans, or add "
                "sentinels as special tokens and resize the model's embeddings."
            )
        self._sentinels = np.array(sentinels, np.int64)
        if self.decoder_start_token_id is None:
            self.decoder_start_token_id = self.pad_id

    def _prefix_ids(self, prefix: str, names: dict[str, int]) -> list[int]:
        """The prefix's own token if there is one, and else its spelling."""
        ids = [names[prefix]] if prefix in names else self.vocabulary.encode([prefix])[0].tolist()
        if self.vocabulary.unknown in ids:
            raise InputError(f"The tokenizer cannot spell the prefix {prefix!r}. Add it as a special token.")
        return ids

    def corrupt(self, rows: Rows) -> tuple[Ragged, Ragged]:
        tables = self._table, *self._prefixes, self._room, self._sentinels, self.vocabulary.special
        source, source_offsets, target, target_offsets, cut = corrupt_rows(
            rows.tokens, rows.offsets, rows.keys, *tables
        )
        if cut:
            self.note_truncation("Truncated a window of very short documents, whose end tokens cannot be hidden.")
        return (source, source_offsets), (target, target_offsets)


class DataCollatorForSpanCorruption(_SentinelCollator):
    """T5's objective: each span becomes a sentinel, and the target lists the spans after their sentinels.

        collator = DataCollatorForSpanCorruption(tokenizer, max_length=64)
        windows = MemmapDataset("corpus/", max_length=collator.capacity)   # These fill max_length exactly.
        batch = collator([windows[0]])

    Args:
        tokenizer: A fast `transformers` tokenizer with the sentinels `<extra_id_0>`, `<extra_id_1>`, ...
        max_length: The longest corrupted input, and the longest target.
        noise_density: The share of the tokens that are hidden.
        mean_span_length: The mean length of a hidden span, in tokens.
        decoder_start_token_id: The decoder's first input. By default the pad token, as in T5.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: The seed of the noise.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        noise_density: float = 0.15,
        mean_span_length: float = 3.0,
        *,
        decoder_start_token_id: int | None = None,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(
            tokenizer,
            max_length,
            decoder_start_token_id=decoder_start_token_id,
            text_column=text_column,
            pad_to_multiple_of=pad_to_multiple_of,
            seed=seed,
            return_tensors=return_tensors,
        )
        self.noise_density, self.mean_span_length = noise_density, mean_span_length
        self._set_denoisers([Denoiser("span", noise_density, mean_span_length)])


class DataCollatorForUL2(_SentinelCollator):
    """UL2's objective: each row draws one of several denoisers, and starts with that denoiser's prefix.

        mine = [Denoiser("short", 0.15, 3, prefix="[R]", weight=3), Denoiser("continue", 0.5, None, prefix="[S]")]
        collator = DataCollatorForUL2(tokenizer, max_length=128, denoisers=mine)
        batch = collator(texts[:2])

    Args:
        tokenizer: A fast `transformers` tokenizer with the sentinels `<extra_id_0>`, `<extra_id_1>`, ...
        max_length: The longest corrupted input, and the longest target.
        denoisers: `Denoiser`s, or dicts of their fields. By default the paper's seven, with equal weights.
        decoder_start_token_id: The decoder's first input. By default the pad token, as in T5.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: The seed of the noise.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        denoisers: Sequence[Denoiser | dict[str, Any]] = UL2_DENOISERS,
        *,
        decoder_start_token_id: int | None = None,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(
            tokenizer,
            max_length,
            decoder_start_token_id=decoder_start_token_id,
            text_column=text_column,
            pad_to_multiple_of=pad_to_multiple_of,
            seed=seed,
            return_tensors=return_tensors,
        )
        try:
            self.denoisers = [Denoiser(**one) if isinstance(one, dict) else Denoiser(*one) for one in denoisers]
        except TypeError as error:
            raise InputError(f"A denoiser has the fields {', '.join(Denoiser._fields)}: {error}.") from error
        self._set_denoisers(self.denoisers)

    def variants(self) -> dict[str, Self]:
        """A collator for each name of denoiser, so that evaluation can report their losses separately."""
        variants = {one.name: copy.copy(self) for one in self.denoisers if one.weight}
        for name, variant in variants.items():
            variant._table = self._table.copy()
            variant._table[0] = np.cumsum([one.weight * (one.name == name) for one in self.denoisers])
        return variants


def _longest_text(room: int, density: float, mean_span: float, prefix: int) -> int:
    length = 0
    while True:
        hidden, spans = plan(length + 1, density, mean_span)
        if max(prefix + length + 1 - hidden, hidden) + spans > room:
            return length
        length += 1
