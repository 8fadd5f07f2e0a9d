"""Next-token prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..noise.padding import IGNORE_INDEX, pad_rows
from ..text.segmentation.boundaries import DOCUMENT, WORD
from .base import Collated, Collator, has_field


class DataCollatorForCausalLM(Collator):
    """Next-token prediction. The labels are the inputs, unshifted: the model, or `token_mean_loss`, shifts them.

        collator = DataCollatorForCausalLM(tokenizer, max_length=128)
        batch = collator(texts[:2])

    A text gets the tokenizer's start token, if it uses one, and its end token. Ids are used as they are. A row
    of `input_ids` may have its own `labels`, one for each id and unshifted, with -100 where there is to be no loss.

    Args:
        tokenizer: A fast `transformers` tokenizer.
        max_length: The longest row, special tokens included.
        isolate_documents: Stop attention and loss at document boundaries. The batch then has `position_ids` that
            restart at each document, and no `attention_mask`. The model must run with `use_cache=False` and find the
            boundaries from the positions, which `PretrainTrainer` checks.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: Accepted like in the other collators. This objective has no noise.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 1024,
        isolate_documents: bool = False,
        *,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(tokenizer, max_length, text_column, pad_to_multiple_of, seed, return_tensors)
        self.isolate_documents = isolate_documents
        self.capacity = max_length

    def keep_fields(self, rows: Sequence[Any], batch: Collated) -> None:
        self._keep_labels(rows, batch)
        self._keep_token_types(rows, batch)

    def _keep_token_types(self, rows: Sequence[Any], batch: Collated) -> None:
        """Unless all are 0, as a BERT tokenizer gives for any text: GPT-2 would add an embedding even for those."""
        types = np.zeros(batch["input_ids"].shape, np.int64)
        for line, row in zip(types, rows, strict=True):
            if has_field(row, "token_type_ids"):
                given = self.unpadded(row, "token_type_ids")[: len(line)]
                line[: len(given)] = given
        if types.any():
            batch["token_type_ids"] = torch.from_numpy(types)

    def _keep_labels(self, rows: Sequence[Any], batch: Collated) -> None:
        for labels, row in zip(batch["labels"].numpy(), rows, strict=True):
            if has_field(row, "labels"):
                given = self.unpadded(row, "labels")[: len(labels)]
                self._check_ids(given[given != IGNORE_INDEX])
                labels[len(given) :] = IGNORE_INDEX
                np.copyto(labels[: len(given)], given, where=labels[: len(given)] != IGNORE_INDEX)

    def trim(self, ids: np.ndarray) -> np.ndarray:
        return self._predictable(ids)

    def enclose(self, ids: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after = self.token_template.before, self.token_template.after
        enclosed = self._predictable(np.concatenate([before, ids, after]).astype(np.int64))
        padded = np.pad(levels, (len(before), len(enclosed) - len(ids) - len(before)), constant_values=WORD)
        return enclosed, np.minimum(padded, DOCUMENT - 1)

    def collate(self, rows: Rows) -> Collated:
        nothing = np.empty((len(rows), 0), np.int64)
        batch = self.encoder_inputs((rows.tokens, rows.offsets), nothing, nothing)
        width = batch["input_ids"].shape[1]
        labels = pad_rows(rows.tokens, rows.offsets, nothing, nothing, width, IGNORE_INDEX)
        if self.isolate_documents:
            starts, is_end = rows.boundaries == DOCUMENT, rows.tokens == self.vocabulary.separator
            starts[1:] |= is_end[:-1] & ~is_end[1:]
            first = pad_rows(starts.astype(np.int64), rows.offsets, nothing, nothing, width, 0).astype(bool)
            first[:, 0], columns = True, np.arange(width)
            labels[first] = IGNORE_INDEX  # The last token of one document would predict it.
            batch["position_ids"] = torch.from_numpy(columns - np.maximum.accumulate(first * columns, axis=1))
            # Any mask switches isolation off. Padding comes last, so nothing attends to it.
            del batch["attention_mask"]
        return batch | {"labels": torch.from_numpy(labels)}

    def _predictable(self, ids: np.ndarray) -> np.ndarray:
        """A row of fewer than two tokens has nothing to predict, and a batch of such rows has a loss of 0 / 0."""
        end = self.pad_id if self.vocabulary.separator is None else self.vocabulary.separator
        return np.pad(ids, (0, max(2 - len(ids), 0)), constant_values=end)
