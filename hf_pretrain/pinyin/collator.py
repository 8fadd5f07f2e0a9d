"""Pad typing samples into tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..arithmetic import round_up
from ..collators.base import DROPPED_COLUMNS, Collated, as_encoding, checked_tensor_type, whole_batch
from ..compat.cudnn import guard_masked_attention
from ..compat.epochs import continue_streams_by_epoch
from ..errors import InputError
from ..interfaces import Batch, Json
from .samples import TypingSample, TypingSamples
from .syllables import KEYS, SLOTS

_TEXT_FIELDS = ("prefix", "suffix", "pinyin")


class DataCollatorForPinyin:
    """Pads rows of a `PinyinInputDataset`, or your own dicts with the same fields.

        dataset = PinyinInputDataset("corpus.jsonl", tokenizer)
        batch = DataCollatorForPinyin(tokenizer)([dataset[0], dataset[1]])

    A batch has these fields:

    - `input_ids`: `[CLS] prefix [SEP] suffix [SEP]`, with `attention_mask`.
    - `token_type_ids`: 0 before the cursor, 1 after it.
    - `pinyin_ids`: one key for each character of the run, padded with 0.
    - `history_slot_ids`: 8 slots for the characters already chosen, padded with the pad id.
    - `labels`: the next character. A row calls it `label`.

    Args:
        tokenizer: A Chinese BERT tokenizer.
        keep_text: Also return the lists `prefix`, `suffix` and `pinyin`.
        text_column: Accepted like in the other collators. It has no effect, because the dataset reads the text.
        pad_to_multiple_of: Round the batch's width up to a multiple of this.
        seed: Accepted like in the other collators. It has no effect, because the dataset draws the samples.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keep_text: bool = False,
        *,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        if tokenizer.pad_token_id is None:
            raise InputError(
                "The tokenizer has no pad token. Use a BERT tokenizer, such as google-bert/bert-base-chinese."
            )
        self.tokenizer, self.keep_text, self.pad_to_multiple_of = tokenizer, keep_text, pad_to_multiple_of
        self.pad_id: int = tokenizer.pad_token_id
        self.return_tensors = checked_tensor_type(return_tensors)
        guard_masked_attention()
        continue_streams_by_epoch()

    def __call__(self, rows: Sequence[Mapping[str, Any]], return_tensors: str | None = None) -> BatchEncoding:
        if not len(rows):
            raise InputError("The collator got no rows.")
        whole = whole_batch(rows, TypingSample, lambda samples: len(samples.labels))
        arrays = self._pad(rows) if whole is None else self._cut(whole)
        batch: Collated = {name: torch.from_numpy(values) for name, values in arrays.items()}
        batch |= {name: [_field(row, name) for row in rows] for name in _TEXT_FIELDS if self.keep_text}
        return as_encoding(batch, return_tensors or self.return_tensors)

    def settings(self) -> Json:
        return {}

    def example_batch(self) -> Collated:
        start, end = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        row = {"input_ids": [start, end, end], "token_type_ids": [0, 0, 1], "pinyin_ids": [1], "history_slot_ids": []}
        return {name: torch.from_numpy(values) for name, values in self._pad([row | {"label": 0}]).items()}

    def describe(self, batch: Batch, row: int) -> dict[str, str]:
        """What a preview shows besides the context and the label."""
        chosen = [token for token in batch["history_slot_ids"][row].tolist() if token != self.pad_id]
        keys = "'".join(KEYS[key] if key < len(KEYS) else "?" for key in batch["pinyin_ids"][row].tolist() if key)
        return {"keys": keys, "chosen": "".join(self.tokenizer.convert_ids_to_tokens(chosen))}

    def _width(self, longest: int) -> int:
        return round_up(longest, self.pad_to_multiple_of or 1)

    def _cut(self, whole: TypingSamples) -> dict[str, np.ndarray]:
        before, sizes = whole.sizes[:, :1], whole.sizes[:, 1:]
        columns = np.arange(self._width(sizes.max()))
        ids = np.full((len(sizes), len(columns)), self.pad_id, np.int64)
        ids[:, : sizes.max()] = whole.input_ids[:, : sizes.max()]
        return {
            "input_ids": ids,
            "token_type_ids": ((columns >= before) & (columns < sizes)).astype(np.int64),
            "attention_mask": (columns < sizes).astype(np.int64),
            "pinyin_ids": whole.pinyin_ids.copy(),
            "history_slot_ids": whole.history_slot_ids.copy(),
            "labels": whole.labels.copy(),
        }

    def _pad(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        def column(name: str) -> list[np.ndarray]:
            return [np.asarray(_field(row, name), np.int64).reshape(-1) for row in rows]

        ids, types, keys, history = map(column, ("input_ids", "token_type_ids", "pinyin_ids", "history_slot_ids"))
        masks = [np.ravel(row.get("attention_mask", np.ones_like(row["input_ids"]))) != 0 for row in rows]
        if any(not len(a) == len(b) == len(c) for a, b, c in zip(ids, types, masks, strict=True)):
            raise InputError("A row's input_ids, token_type_ids and attention_mask differ in length. Make them equal.")
        if max(map(len, history)) > SLOTS:
            raise InputError(f"A row has {max(map(len, history))} history_slot_ids. There are {SLOTS} slots.")
        ids, types = ([one[mask] for one, mask in zip(values, masks, strict=True)] for values in (ids, types))
        labels = [int(row["labels"] if "labels" in row else _field(row, "label")) for row in rows]
        width = self._width(max(map(len, ids)))
        return {
            "input_ids": _stack(ids, width, self.pad_id),
            "token_type_ids": _stack(types, width, 0),
            "attention_mask": _stack([np.ones_like(one) for one in ids], width, 0),
            "pinyin_ids": _stack(keys, max(SLOTS, *map(len, keys)), 0),
            "history_slot_ids": _stack(history, SLOTS, self.pad_id),
            "labels": np.array(labels, np.int64),
        }


def _field(row: object, name: str) -> Any:
    if not isinstance(row, Mapping):
        raise InputError(f"Got a {type(row).__name__} as a row. PinyinInputDataset makes the rows from text.")
    if not row:
        raise InputError(DROPPED_COLUMNS)
    if name not in row:
        raise InputError(
            f"A row has no {name!r}, only {list(row)}. PinyinInputDataset makes rows from text; for rows of your own "
            "in a Trainer, set remove_unused_columns=False."
        )
    return row[name]


def _stack(rows: list[np.ndarray], width: int, filler: int) -> np.ndarray:
    out = np.full((len(rows), width), filler, np.int64)
    for line, row in zip(out, rows, strict=True):
        line[: len(row)] = row
    return out
