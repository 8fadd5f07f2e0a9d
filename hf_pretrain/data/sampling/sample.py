"""Rows of tokens, as a dataset passes them to a collator."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np


class Rows:
    """Rows of any lengths in flat arrays, as kernels take them: row i is `tokens[offsets[i]:offsets[i + 1]]`.

    `boundaries` has a level per token (see `Sample.boundaries`), and may be given as a function, to be read only if
    asked for. Unless `segmented`, it marks documents only. `lacking` is for a user's ids: for each row, which of the
    special tokens around a text it came without.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        offsets: np.ndarray,
        boundaries: np.ndarray | Callable[[], np.ndarray],
        segmented: bool,
        keys: np.ndarray | None = None,
        languages: Sequence[str | None] | None = None,
        lacking: np.ndarray | None = None,
    ) -> None:
        self.tokens, self.offsets, self._boundaries, self.segmented = tokens, offsets, boundaries, segmented
        self.keys: Any = keys  # One for each row. A collator generates them if there are none.
        self.languages = languages
        self.lacking = lacking

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, int | None]]:
        """Each row's tokens, boundaries and noise key."""
        for sample in self.samples():
            yield sample["input_ids"], sample.boundaries, sample.key

    @functools.cached_property
    def boundaries(self) -> np.ndarray:
        return self._boundaries() if callable(self._boundaries) else self._boundaries

    def samples(self) -> list["Sample"]:
        return [Sample(self, index) for index in range(len(self))]


class Sample(Mapping[str, np.ndarray]):
    """One window of a corpus: `{"input_ids": int64 array}`, with its noise `key` and `boundaries` as attributes.

        sample = MemmapDataset("corpus/", max_length=32)[0]
        print(sample["input_ids"], sample.boundaries, sample.key)

    Datasets create these. It is not a `dict`, so the Trainer does not remove its columns. It is a view of the rows
    that were read with it, which lets a collator take a whole batch without a copy.

    Args:
        rows: The rows that were read together.
        index: This sample's position in `rows`.
    """

    __slots__ = ("index", "rows")

    def __init__(self, rows: Rows, index: int) -> None:
        self.rows = rows
        self.index = index

    def __getitem__(self, name: str) -> np.ndarray:
        if name != "input_ids":
            raise KeyError(name)
        return self._row_of(self.rows.tokens)

    def __iter__(self) -> Iterator[str]:
        yield "input_ids"

    def __len__(self) -> int:
        return 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        return self.key == other.key and np.array_equal(self["input_ids"], other["input_ids"])

    def __repr__(self) -> str:
        return f"Sample(input_ids={np.array2string(self['input_ids'], threshold=12)}, key={self.key})"

    @property
    def key(self) -> int | None:
        """The random key that determines this sample's noise. None unless it comes from a `SampleStream`."""
        return None if self.rows.keys is None else int(self.rows.keys[self.index])

    @property
    def boundaries(self) -> np.ndarray:
        """Per token: 1 where a word begins, 2 a sentence, 3 a document, and 0 inside a word."""
        return self._row_of(self.rows.boundaries)

    @property
    def language(self) -> str | None:
        return None if self.rows.languages is None else self.rows.languages[self.index]

    def _row_of(self, values: np.ndarray) -> np.ndarray:
        return values[self.rows.offsets[self.index] : self.rows.offsets[self.index + 1]]


class KeyedRow(collections.UserDict[str, Any]):
    """A row of a user's own dataset, with its noise key. It is not a `dict`, so the Trainer keeps its columns."""

    def __init__(self, row: Mapping[str, Any], key: int) -> None:
        self.data, self.key = dict(row), key


class KeyedText(str):
    key: int


def with_key(row: object, key: int) -> object:
    """`row` with a noise key. Rows that none of our collators take, such as tuples, stay as they are."""
    if isinstance(row, Sample):
        tokens = row["input_ids"]
        offsets, keys = np.array([0, len(tokens)]), np.array([key])
        return Sample(Rows(tokens, offsets, row.boundaries, row.rows.segmented, keys, [row.language]), 0)
    if isinstance(row, str):
        text = KeyedText(row)
        text.key = key
        return text
    return KeyedRow(row, key) if isinstance(row, Mapping) else row
