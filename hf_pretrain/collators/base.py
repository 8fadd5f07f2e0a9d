"""The base of the text collators: from any kind of row to flat arrays, and from flat arrays to padded tensors."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..arithmetic import round_up
from ..compat.cudnn import guard_masked_attention
from ..compat.epochs import continue_streams_by_epoch
from ..data.sampling.sample import Rows, Sample
from ..errors import InputError
from ..interfaces import Json
from ..noise.padding import ABSENT, attention_mask, ignore_token, in_range, longest, pad_rows, row_lengths
from ..rng import make_key, subkeys
from ..text.encoder import Encoder
from ..text.segmentation.boundaries import DOCUMENT, SENTENCE, WORD
from ..text.tokenization.vocabulary import Vocabulary, concatenate, first_id
from .keys import FreshKeys, keys_of_text
from .template import SpecialTokenTemplate

logger = logging.getLogger(__name__)

Collated = dict[str, Any]  # A batch while a collator builds it. Training reads it as `interfaces.Batch`.
Ragged = tuple[np.ndarray, np.ndarray]  # Tokens, and the offsets of the rows.
DROPPED_COLUMNS = (
    "The collator got empty rows: the Trainer drops columns that the model does not take. "
    "Set remove_unused_columns=False in the TrainingArguments."
)


class Collator:
    """Turns text, ids or `Sample`s into `Rows` for `collate`.

    `capacity` is the most text tokens that a row may have. A subclass keeps each argument of its constructor as an
    attribute of the same name, so that a resumed run can detect changed noise settings.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        text_column: str,
        pad_to_multiple_of: int | None,
        seed: int,
        return_tensors: str = "pt",
    ) -> None:
        self.tokenizer, self.max_length, self.text_column = tokenizer, max_length, text_column
        self.pad_to_multiple_of, self.seed = pad_to_multiple_of, seed
        self.return_tensors = checked_tensor_type(return_tensors)
        self.vocabulary = Vocabulary.of(tokenizer)
        self.token_template = SpecialTokenTemplate(tokenizer)
        self.capacity = max_length - len(self.token_template)
        if self.capacity < 1:
            raise InputError(
                f"max_length {max_length} leaves no room for text beside {len(self.token_template)} special tokens."
            )
        if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
            raise InputError(f"pad_to_multiple_of is {pad_to_multiple_of}: give 1 or more, or None.")
        self.pad_id = first_id(tokenizer.pad_token_id, self.vocabulary.separator) or 0
        self._has_pad_token = tokenizer.pad_token_id is not None
        unknown = self.vocabulary.unknown  # Some tokenizers give that name to their start, end or pad token.
        self._unknown = ABSENT if unknown is None or unknown in self.token_template.ids else unknown
        self._encoder = Encoder(self.vocabulary)
        self._fresh_keys: FreshKeys | None = FreshKeys(seed)
        self._seed_key = make_key(seed, "collator")
        self._has_truncated = False
        guard_masked_attention()  # Padding can lead any Trainer or loop to a faulty kernel.
        continue_streams_by_epoch()

    def __call__(self, rows: Sequence[Any], return_tensors: str | None = None) -> BatchEncoding:
        if not len(rows):
            raise InputError("The collator got no rows.")
        if (whole := whole_batch(rows, Sample, len)) is not None:
            batch = self.collate(self._keyed(whole))
        else:
            rows = [{"input_ids": row} if _is_array(row) else row for row in rows]
            batch = self.collate(self._gather(rows))
            self.keep_fields(rows, batch)
        if self._unknown != ABSENT:  # To predict it is to predict nothing of the text.
            ignore_token(batch["labels"].numpy().reshape(-1), self._unknown)
        return as_encoding(batch, return_tensors or self.return_tensors)

    def collate(self, rows: Rows) -> Collated:
        raise NotImplementedError

    def keep_fields(self, rows: Sequence[Any], batch: Collated) -> None:
        """A hook for carrying what a user's rows have beside their ids into the batch."""

    def with_fixed_noise(self) -> Self:
        """This collator, for an evaluation: a row that has no key gets the same noise every time."""
        view = copy.copy(self)
        view._fresh_keys = None
        return view

    def settings(self) -> Json:
        """The constructor's arguments that affect the noise."""
        names: set[str] = set()
        for kind in type(self).__mro__:  # A constructor that forwards **options takes its parent's arguments too.
            parameters = inspect.signature(kind).parameters.values()
            names.update(one.name for one in parameters)
            if not any(one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL) for one in parameters):
                break
        names -= {"tokenizer", "pad_to_multiple_of", "text_column", "return_tensors"}
        return {name: getattr(self, name) for name in sorted(names) if hasattr(self, name)}

    def boundaries(self, rows: Rows) -> np.ndarray:
        """The rows' word and sentence boundaries, found now if their corpus has none."""
        if rows.segmented:
            return rows.boundaries
        offsets = np.union1d(rows.offsets, np.flatnonzero(rows.boundaries == DOCUMENT))
        return self._encoder.find_boundaries(rows.tokens, offsets)

    def special_tokens(self, rows: Rows, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What goes before and after each row of `offsets`. A user's ids gain only what `max_length` has room for."""
        before, after = self.token_template.for_rows(len(rows), self.languages(rows))
        if rows.lacking is not None:
            excess = np.diff(offsets) + len(self.token_template) - self.max_length
            absent = rows.lacking & (rows.lacking.cumsum(axis=1) <= excess[:, None])
            before[absent[:, : before.shape[1]]] = after[absent[:, before.shape[1] :]] = ABSENT
        return before, after

    def languages(self, rows: Rows) -> Sequence[str | None] | None:
        return rows.languages

    def width(self, lengths: np.ndarray) -> int:
        """The longest row's length, rounded up to the multiple, but never past `max_length`."""
        width, multiple = max(lengths.tolist()), self.pad_to_multiple_of or 1
        return max(min(round_up(width, multiple), self.max_length), width)

    def encoder_inputs(self, source: Ragged, before: np.ndarray, after: np.ndarray) -> Collated:
        lengths = row_lengths(source[1], before, after)
        width = self.width(lengths)
        if width > self.max_length:
            raise InputError(f"The noise made a row of {width} tokens, over max_length {self.max_length}.")
        return {
            "input_ids": torch.from_numpy(pad_rows(*source, before, after, width, self.pad_id)),
            "attention_mask": torch.from_numpy(attention_mask(lengths, width)),
        }

    def require_mask(self) -> int:
        """The id of the tokenizer's mask token. Raises `InputError` if there is none, or if another token shares it."""
        mask = self.tokenizer.mask_token_id
        if mask is None:
            raise InputError(
                "The tokenizer has no mask token. Use another tokenizer, or call "
                "tokenizer.add_special_tokens({'mask_token': '<mask>'}) and resize the model's embeddings."
            )
        same_id = [token for token, index in self.tokenizer.get_vocab().items() if index == mask]
        if len(same_id) != 1 or mask in self.token_template.ids or mask == self.vocabulary.unknown:
            raise InputError(f"The mask token shares its id {mask} with another token. Give it an id of its own.")
        return mask

    def require_words(self) -> None:
        if self.vocabulary.family == "unknown":
            raise InputError(
                "Whole words need a WordPiece, byte BPE or SentencePiece tokenizer, and this one marks words in none "
                "of those ways. Use another, or for BART set whole_word=False."
            )

    def note_truncation(self, message: str) -> None:
        if not self._has_truncated:
            self._has_truncated = True
            logger.warning("%s This warning is shown only once.", message)

    def unpadded(self, row: Mapping[str, Any], name: str = "input_ids") -> np.ndarray:
        """A field of a user's row that has a value for each id, without the values of the padding."""
        ids, values = np.asarray(row["input_ids"]).reshape(-1), np.asarray(row[name])
        if values.size and (values.dtype.kind not in "iu" or values.size != values.shape[-1]):
            raise InputError(f"{name} must be one row of integers, but is {values.dtype} of shape {values.shape}.")
        if values.size != len(ids):
            raise InputError(f"A row has {len(ids)} input_ids and {values.size} {name}. Give one for each id.")
        values = values.reshape(-1).astype(np.int64)
        if has_mask := row.get("attention_mask") is not None:
            attended = np.asarray(row["attention_mask"]).reshape(-1) != 0
            ids, values = ids[attended], values[attended]
        is_separator = self.pad_id in (self.vocabulary.separator, *self.token_template.before)
        if not self._has_pad_token or (has_mask and is_separator):
            return values
        text = np.flatnonzero(ids != self.pad_id)
        first, last = (text[0], text[-1] + 1) if len(text) else (0, 0)
        if is_separator:  # Keep one at each end: it is a separator, not padding.
            first, last = max(first - 1, 0), last + 1
        return values[first:last]

    def trim(self, ids: np.ndarray) -> np.ndarray:
        """A user's ids without the special tokens around them, which `collate` adds."""
        leading, trailing = self.token_template.found_in(ids)
        return ids[leading : len(ids) - trailing]

    def enclose(self, ids: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A hook for adding special tokens to a tokenized text before `collate`."""
        return ids, levels

    def _keyed(self, whole: Rows) -> Rows:
        """The fast path: `Sample`s that were read together."""
        self._check_samples(whole.tokens, longest(whole.offsets))
        if whole.keys is None:
            keys = self._new_keys(whole.tokens, whole.offsets)
        else:
            keys = subkeys(self._seed_key, whole.keys)
        return Rows(whole.tokens, whole.offsets, lambda: whole.boundaries, whole.segmented, keys, whole.languages)

    def _gather(self, rows: Sequence[Any]) -> Rows:
        """The general path: each row may be of another kind."""
        parts: list[Any] = [None] * len(rows)
        languages = [self._language(row) for row in rows]
        texts: dict[int, str] = {}
        ids: dict[int, np.ndarray] = {}
        for at, row in enumerate(rows):
            if isinstance(row, Sample):
                self._check_samples(row["input_ids"], len(row["input_ids"]))
                parts[at] = row["input_ids"], row.boundaries
            elif isinstance(row, Mapping) and "input_ids" in row:
                ids[at] = self.unpadded(row)
                self._check_ids(ids[at])
            else:
                texts[at] = self._text(row)
        if texts:
            tokens, offsets, levels = self._encoder(list(texts.values()))
            for at, first, last in zip(texts, offsets, offsets[1:], strict=False):
                parts[at] = self._fit(*self.enclose(tokens[first:last], levels[first:last]))
        lacking = np.zeros((len(rows), len(self.token_template)), np.bool_)
        for at, given in ids.items():
            tokens = self.trim(given)
            parts[at] = tokens, np.zeros(len(tokens), np.uint8)
            if len(tokens) > self.capacity and len(given) > self.max_length:
                parts[at] = self._fit(tokens, self._encoder.find_boundaries(tokens, np.array([0, len(tokens)])))
            else:
                lacking[at] = self.token_template.lacking_in(given)

        tokens, offsets = concatenate([part[0] for part in parts])
        levels = np.concatenate([part[1] for part in parts])
        segmented = [at in texts or (at not in ids and row.rows.segmented) for at, row in enumerate(rows)]
        if any(segmented) and not all(segmented):  # A row's boundaries must not depend on its neighbours.
            found = self.boundaries(Rows(tokens, offsets, levels, False))
            levels = np.where(np.repeat(segmented, np.diff(offsets)), levels, found)
        keys = self._keys(rows, tokens, offsets)
        return Rows(tokens, offsets, levels, any(segmented), keys, languages, lacking if ids else None)

    def _keys(self, rows: Sequence[Any], tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        given = np.array([-1 if getattr(row, "key", None) is None else row.key for row in rows], np.int64)
        keys = subkeys(self._seed_key, given)
        return np.where(given < 0, self._new_keys(tokens, offsets), keys) if given.min() < 0 else keys

    def _new_keys(self, tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        if self._fresh_keys is None:
            return keys_of_text(self.seed, tokens, offsets)
        return self._fresh_keys(len(offsets) - 1)

    def _text(self, row: object) -> str:
        if isinstance(row, Mapping):
            if not row:
                raise InputError(DROPPED_COLUMNS)
            if self.text_column not in row:
                raise InputError(
                    f"A row has neither 'input_ids' nor {self.text_column!r}, only {list(row)}. Name its text with "
                    "text_column=; in a Trainer also set remove_unused_columns=False."
                )
            row = "" if row[self.text_column] is None else row[self.text_column]
        if not isinstance(row, str):
            raise InputError(
                f"Got a {type(row).__name__} where a text should be. Rows are str, {{'text': ...}}, "
                "a list of ids, {'input_ids': ...} or Sample."
            )
        return row.encode(errors="replace").decode()  # A lone surrogate would crash the tokenizer.

    def _language(self, row: object) -> str | None:
        if isinstance(row, Sample):
            return row.language
        if not self.token_template.languages or not isinstance(row, Mapping):
            return None
        ids = set(np.asarray(row.get("input_ids", [])).reshape(-1).tolist())
        found = (name for name, code in self.token_template.languages.items() if code in ids)
        return row.get("language") or next(found, None)

    def _fit(self, ids: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cut a row that is too long at its last sentence end that fits, else at a word."""
        if len(ids) <= self.capacity:
            return ids, levels
        ends = (np.flatnonzero(levels[1 : self.capacity + 1] >= level) for level in (SENTENCE, WORD))
        end = next((int(found[-1]) + 1 for found in ends if len(found)), self.capacity)
        self.note_truncation(
            f"Truncated a row of {len(ids)} tokens to {end}, to fit the collator's max_length of {self.max_length}. "
            "Raise that, or use prepare() and MemmapDataset, which keep all of a text."
        )
        return ids[:end], levels[:end]

    def _check_samples(self, tokens: np.ndarray, length: int) -> None:
        self._check_ids(tokens)
        if length > self.capacity:
            raise InputError(
                f"A Sample of {length} tokens does not fit max_length {self.max_length}, which has room for "
                f"{self.capacity}. Give the dataset the same max_length, and reserve={len(self.token_template)}."
            )

    def _check_ids(self, tokens: np.ndarray) -> None:
        if not in_range(tokens, len(self.vocabulary)):
            raise InputError(
                f"Got ids from {tokens.min()} to {tokens.max()}, beyond the tokenizer's vocabulary of "
                f"{len(self.vocabulary)}. Use the tokenizer that made them."
            )


def checked_tensor_type(return_tensors: str) -> str:
    if return_tensors not in ("pt", "np"):
        raise InputError(f"return_tensors is {return_tensors!r}: give 'pt' or 'np'.")
    return return_tensors


def as_encoding(batch: Collated, return_tensors: str) -> BatchEncoding:
    """What the collators of transformers return."""
    if checked_tensor_type(return_tensors) == "np":
        batch = {name: value.numpy() if torch.is_tensor(value) else value for name, value in batch.items()}
    return BatchEncoding(batch)


def has_field(row: object, name: str) -> bool:
    """Whether a row of ids has a value of this name for each. A scalar, such as a class label, is no such field."""
    return isinstance(row, Mapping) and "input_ids" in row and _is_array(row.get(name))


def _is_array(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def whole_batch(rows: Sequence[Any], view: Any, size: Callable[[Any], int]) -> Any:
    """The arrays behind `rows`, if these are exactly the views that were read together. Else None."""
    first: Any = rows[0]
    if type(first) is not view or size(whole := first.rows) != len(rows):
        return None
    for index, row in enumerate(rows):
        if type(row) is not view or row.rows is not whole or row.index != index:
            return None
    return whole
