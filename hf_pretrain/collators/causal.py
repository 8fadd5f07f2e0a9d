"""Next-token prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows, Sample
from ..errors import InputError
from ..noise.padding import IGNORE_INDEX, pad_rows
from ..text.segmentation.boundaries import DOCUMENT, WORD
from .base import Collated, Collator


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
    ) -> None:
        super().__init__(tokenizer, max_length, text_column, pad_to_multiple_of, seed)
        self.isolate_documents = isolate_documents
        self.capacity = max_length

    def __call__(self, rows: Sequence[Any]) -> Collated:
        batch = super().__call__(rows)
        for at, row in enumerate(rows):
            if type(row) is not Sample and _has_token_labels(row):
                labels = batch["labels"][at].numpy()
                given = self._given_labels(row)[: len(labels)]
                given = np.pad(given, (0, len(labels) - len(given)), constant_values=IGNORE_INDEX)
                np.copyto(labels, given, where=labels != IGNORE_INDEX)
        return batch

    def trim(self, ids: np.ndarray) -> np.ndarray:
        return self._predictable(ids[self._unpadded(ids)])

    def _given_labels(self, row: Mapping[str, Any]) -> np.ndarray:
        """The row's labels, without those of the padding that its ids lose."""
        ids, labels = (np.asarray(row[name]).reshape(-1) for name in ("input_ids", "labels"))
        if len(labels) != len(ids) or (labels.size and labels.dtype.kind not in "iu"):
            raise InputError(
                f"A row has {len(ids)} input_ids and {len(labels)} labels of type {labels.dtype}. Give one integer "
                "for each id, unshifted, with -100 where there is to be no loss."
            )
        labels = labels.astype(np.int64)
        self._check_ids(labels[labels != IGNORE_INDEX])
        if row.get("attention_mask") is not None:
            attended = np.asarray(row["attention_mask"]).reshape(-1) != 0
            ids, labels = ids[attended], labels[attended]
        return labels[self._unpadded(ids)]

    def _unpadded(self, ids: np.ndarray) -> slice:
        text = np.flatnonzero(ids != self.pad_id)
        first, last = (text[0], text[-1] + 1) if len(text) else (0, 0)
        if self.pad_id == self.vocabulary.separator:  # Keep one at each end: it is a separator, not padding.
            first, last = max(first - 1, 0), last + 1
        return slice(first, last)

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


def _has_token_labels(row: object) -> bool:
    """A scalar label is a class from a dataset for another task, and is ignored."""
    return isinstance(row, Mapping) and "input_ids" in row and np.ndim(row.get("labels", 0)) > 0
