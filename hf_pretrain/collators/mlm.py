"""Masked language modelling on whole words."""

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..errors import InputError, check_ratios
from ..noise.mlm import mask_rows
from ..noise.padding import IGNORE_INDEX, pad_rows
from ..noise.spans import ngram_cdf
from .base import Collated, Collator


class DataCollatorForWholeWordMLM(Collator):
    """Chooses whole words, in Chinese as in Latin text. Each of their tokens is masked, random or kept (80/10/10).

        collator = DataCollatorForWholeWordMLM(tokenizer, max_length=128)
        batch = collator(texts[:2])

    Args:
        tokenizer: A fast `transformers` tokenizer with a mask token.
        max_length: The longest row, special tokens included.
        mlm_probability: The share of the tokens to predict. A row with any text gets at least one word.
        max_ngram: Choose spans of 1 to `max_ngram` words. A span of n words has weight 1/n.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: The seed of the noise.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        mlm_probability: float = 0.15,
        *,
        max_ngram: int = 1,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(tokenizer, max_length, text_column, pad_to_multiple_of, seed)
        check_ratios(mlm_probability=mlm_probability)
        if max_ngram < 1:
            raise InputError(f"max_ngram is {max_ngram}: give 1 or more.")
        self.require_words()
        self.mlm_probability, self.max_ngram = float(mlm_probability), max_ngram
        self._mask, self._length_cdf = self.require_mask(), ngram_cdf(max_ngram)

    def collate(self, rows: Rows) -> Collated:
        tables = self._length_cdf, self._mask, self.vocabulary.special, self.vocabulary.ordinary
        inputs, targets = mask_rows(
            rows.tokens, rows.offsets, self.boundaries(rows), rows.keys, self.mlm_probability, *tables
        )
        before, after = self.token_template.for_rows(len(rows), rows.languages)
        batch = self.encoder_inputs((inputs, rows.offsets), before, after)
        ignored = np.full_like(before, IGNORE_INDEX), np.full_like(after, IGNORE_INDEX)
        labels = pad_rows(targets, rows.offsets, *ignored, batch["input_ids"].shape[1], IGNORE_INDEX)
        if targets.max(initial=IGNORE_INDEX) == IGNORE_INDEX:
            # No row has text. One label keeps the loss from being 0 / 0.
            labels[0, 0] = batch["input_ids"][0, 0]
        return batch | {"labels": torch.from_numpy(labels)}
