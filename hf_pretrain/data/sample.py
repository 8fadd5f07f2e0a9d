"""Rows of tokens as they travel from a dataset to a collator."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np


class Rows:
    """Rows of any lengths in flat arrays, as kernels take them: row i is `tokens[edges[i]:edges[i + 1]]`.

    `boundaries` has a level per token (see `text.boundaries`), and may be given as a function, to be read only if
    asked for. Unless `segmented`, it marks documents only.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        edges: np.ndarray,
        boundaries: np.ndarray | Callable[[], np.ndarray],
        segmented: bool,
        keys: np.ndarray | None = None,
        languages: Sequence[str | None] | None = None,
    ) -> None:
        self.tokens, self.edges, self._boundaries, self.segmented = tokens, edges, boundaries, segmented
        self.keys: Any = keys  # One for each row. A collator makes them up where there are none.
        self.languages = languages

    def __len__(self) -> int:
        return len(self.edges) - 1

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

    It is no `dict`, so the Trainer's column removal leaves it alone. It is a view of the rows that it was read
    with, which lets a collator take a whole batch without a copy.
    """

    __slots__ = ("index", "rows")

    def __init__(self, rows: Rows, index: int) -> None:
        self.rows = rows
        self.index = index

    def __getitem__(self, name: str) -> np.ndarray:
        if name != "input_ids":
            raise KeyError(name)
        return self._mine(self.rows.tokens)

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
        """What fixes this sample's noise. Only a `SampleStream` gives one."""
        return None if self.rows.keys is None else int(self.rows.keys[self.index])

    @property
    def boundaries(self) -> np.ndarray:
        """Per token: 1 where a word begins, 2 a sentence, 3 a document, and 0 inside a word."""
        return self._mine(self.rows.boundaries)

    @property
    def language(self) -> str | None:
        return None if self.rows.languages is None else self.rows.languages[self.index]

    def _mine(self, values: np.ndarray) -> np.ndarray:
        return values[self.rows.edges[self.index] : self.rows.edges[self.index + 1]]


class KeyedRow(Mapping[str, Any]):
    """A row of a user's own dataset, with the noise key that the stream gave it."""

    def __init__(self, row: Mapping[str, Any], key: int) -> None:
        self._row = row
        self.key = key

    def __getitem__(self, name: str) -> Any:
        return self._row[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __repr__(self) -> str:
        return f"KeyedRow({self._row!r}, key={self.key})"


class KeyedText(str):
    key: int


def with_key(row: Any, key: int) -> Any:
    """`row` with a noise key. Rows that none of our collators take, such as tuples, stay as they are."""
    if isinstance(row, Sample):
        tokens = row["input_ids"]
        edges, keys = np.array([0, len(tokens)]), np.array([key])
        return Sample(Rows(tokens, edges, row.boundaries, row.rows.segmented, keys, [row.language]), 0)
    if isinstance(row, str):
        text = KeyedText(row)
        text.key = key
        return text
    return KeyedRow(row, key) if isinstance(row, Mapping) else row
