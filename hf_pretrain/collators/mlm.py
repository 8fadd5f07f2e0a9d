"""Masked language modelling on whole words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..errors import InputError, check_ratios
from ..noise.mlm import mask_rows
from ..noise.padding import IGNORE_INDEX, pad_rows, unlabelled
from ..noise.spans import ngram_cdf
from ..text.tokenization.vocabulary import first_id
from .base import Collated, Collator, has_field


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
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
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
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(tokenizer, max_length, text_column, pad_to_multiple_of, seed, return_tensors)
        check_ratios(mlm_probability=mlm_probability)
        if max_ngram < 1:
            raise InputError(f"max_ngram is {max_ngram}: give 1 or more.")
        self.require_words()
        self.mlm_probability, self.max_ngram = float(mlm_probability), max_ngram
        self._mask, self._length_cdf = self.require_mask(), ngram_cdf(max_ngram)

    def collate(self, rows: Rows) -> Collated:
        tables = self._length_cdf, self._mask, self.vocabulary.special, self.vocabulary.ordinary, self._unknown
        inputs, targets = mask_rows(
            rows.tokens, rows.offsets, self.boundaries(rows), rows.keys, self.mlm_probability, *tables
        )
        before, after = self.special_tokens(rows, rows.offsets)
        batch = self.encoder_inputs((inputs, rows.offsets), before, after)
        width = batch["input_ids"].shape[1]
        labels = pad_rows(targets, rows.offsets, unlabelled(before), unlabelled(after), width, IGNORE_INDEX)
        if targets.max(initial=IGNORE_INDEX) == IGNORE_INDEX:
            # No row has text that the tokenizer can spell. One label keeps the loss from being 0 / 0.
            labels[0, 0] = first_id(*self.token_template.before, *self.token_template.after, self.pad_id)
        return batch | {"labels": torch.from_numpy(labels)}

    def keep_fields(self, rows: Sequence[Any], batch: Collated) -> None:
        """Keeps the `token_type_ids`. A special token that a row has gained gets its neighbour's type."""
        typed = {at: row for at, row in enumerate(rows) if has_field(row, "token_type_ids")}
        if not typed:
            return
        types = np.zeros(batch["input_ids"].shape, np.int64)
        for at, row in typed.items():
            if (given := self.unpadded(row, "token_type_ids")).any():
                length = int(batch["attention_mask"][at].sum())
                places = np.arange(length) - self._gained_in_front(self.unpadded(row), length)
                types[at, :length] = given.take(places, mode="clip")
        batch["token_type_ids"] = torch.from_numpy(types)

    def _gained_in_front(self, ids: np.ndarray, length: int) -> int:
        """How many special tokens came before `ids`, if their row in the batch has `length` tokens."""
        leading, trailing = self.token_template.found_in(ids)
        if length < len(ids):  # Truncated, with room for all of them.
            return len(self.token_template.before) - leading
        return max(length - len(ids) - (len(self.token_template.after) - trailing), 0)
