"""The order of training: sample number p as a pure function of p."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np

from ...errors import InputError
from ...interfaces import EpochDataset, HasLengths, Json, MapDataset, StreamedDataset
from ...jit import kernel
from ...rng import make_key, permute, subkey, subkeys
from ...storage import digest
from .mixture import Mixture
from .sample import with_key
from .stages import MixtureSchedule, Segment, Stage, place_stages

_FINGERPRINTED_ROWS = 16


class SampleStream:
    """Shuffled passes over one or more map-style datasets, one after another. Each row gets a key that fixes its noise.

        windows = MemmapDataset("corpus/", max_length=32)
        stream = SampleStream([windows, texts], weights=[3, 1], seed=0)
        stream.seek(1_000_000)   # stream[0] is now sample number 1,000,000

    It is itself a map-style dataset. Read it in order: it is already shuffled. Training does not change it.

    Args:
        datasets: One dataset, or a list of them.
        weights: Their shares of the samples. By default their sizes.
        seed: Fixes the order and the noise.
        shuffle: False keeps each dataset's own order.
        num_samples: The length. By default the datasets' total size.
        temperature: Raises the weights to 1 / temperature, so that values above 1 favour the small datasets.
        stages: Other weights for parts of the run, such as `[{"start": 0.8, "weights": [1, 3]}]`. `start`, and `end`
            if given, are a share of the run, or above 1 a sample number. Each dataset continues where it stopped.
        names: What logs call the datasets. By default corpus_1, corpus_2 and so on.
    """

    def __init__(
        self,
        datasets: Any,
        weights: Sequence[float] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        num_samples: int | None = None,
        *,
        temperature: float = 1.0,
        stages: Sequence[Mapping[str, object] | Stage] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.datasets = as_datasets(datasets)
        for dataset in self.datasets:
            if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, Mapping):
                raise InputError(
                    f"A SampleStream needs map-style datasets, with a length and rows by number; got a "
                    f"{type(dataset).__name__}. Pick one split, or turn an iterable into a corpus with prepare()."
                )
        self.sizes = [len(dataset) for dataset in self.datasets]
        self._streamed = [one if isinstance(one, StreamedDataset) else None for one in self.datasets]
        if not all(self.sizes):
            raise InputError(f"Dataset number {self.sizes.index(0)} of the stream is empty. Leave it out.")
        weights = self.sizes if weights is None else list(weights)
        if len(weights) != len(self.datasets):
            raise InputError(f"Got {len(weights)} weights for {len(self.datasets)} datasets. Give one weight for each.")
        if not temperature > 0:
            raise InputError(f"temperature is {temperature}: give a value above 0; 1 changes nothing.")
        self._mixture = Mixture(weights)
        if temperature != 1:  # Rounded, so that the last bit of pow() cannot change the order.
            self._mixture = Mixture([float(f"{share ** (1 / temperature):.6g}") for share in map(float, self.shares)])
        self.seed, self.shuffle = seed, shuffle
        self.num_samples = sum(self.sizes) if num_samples is None else operator.index(num_samples)
        self.offset = 0
        self._noise_key = make_key(seed, "noise")
        self.names = list(names or (f"corpus_{number + 1}" for number in range(len(self.datasets))))
        self.stages = [Stage.parse(stage, number, len(self.datasets)) for number, stage in enumerate(stages or [], 1)]
        # An epoch leaves out the datasets that no mixture draws from. Views keep these two lengths.
        used = map(any, zip(weights, *(stage.weights for stage in self.stages), strict=True))
        self.full_length = self.num_samples
        self.epoch_length = sum(itertools.compress(self.sizes, used)) if num_samples is None else self.num_samples
        self._set_order(range(len(self.datasets)))
        self._place_stages(lambda point, unit: round(point * self.num_samples) if point <= 1 else int(point), None)

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._visit(indices, _draw)

    @property
    def shares(self) -> list[Fraction]:
        return self._mixture.shares

    def seek(self, position: int) -> None:
        """Make sample number `position`, counted from 0, the first. It is instant, and keeps the length."""
        if position < 0:
            raise InputError(f"Cannot seek to sample {position}: positions count from 0.")
        self.offset = position

    def passes(self, num_samples: int | None = None) -> list[float]:
        """How often the first `num_samples` samples (by default the length) go through each dataset."""
        counts = self.schedule.counts(self.num_samples if num_samples is None else num_samples)
        skipped = [one.skipped if one else 0 for one in self._streamed]
        return [max(count - left, 0) / size for count, left, size in zip(counts, skipped, self.sizes, strict=True)]

    def lengths(self, indices: Sequence[int]) -> list[int]:
        """Roughly how long the rows are, for grouping rows of similar length."""
        return self._visit(indices, _lengths)

    def fingerprint(self, datasets: Sequence[Json] | None = None) -> Json:
        """All that determines the samples, under names that a user knows. File paths are not part of it.

        `datasets` are the `dataset_fingerprints`, for a caller that has them: finding them reads rows.
        """
        settings: Json = {"seed": self.seed, "shuffle": self.shuffle, "weights": list(map(str, self.shares))}
        settings["stages"] = [dataclasses.astuple(stage) for stage in self.stages]
        for number, own in enumerate(datasets or self.dataset_fingerprints(), 1):
            settings |= {f"dataset {number} {name}": value for name, value in own.items()}
        return settings

    def dataset_fingerprints(self) -> list[Json]:
        return [
            dataset.fingerprint() if isinstance(dataset, EpochDataset) else {"rows": _sampled_digest(dataset)}
            for dataset in self.datasets
        ]

    def mixture_at(self, position: int) -> Mixture:
        """The one that the weights and the stages ask for."""
        return [mixture for start, mixture in self._changes if start <= position][-1]

    def streamed(self, position: int) -> list[tuple[int, StreamedDataset, int]]:
        """The datasets that are read as the run goes: each with its place, and the rows it gives before `position`."""
        counts = self.schedule.counts(position) if any(self._streamed) else []
        return [(number, one, counts[number]) for number, one in enumerate(self._streamed) if one]

    # Views. Each shares the datasets, and leaves this stream as it is.

    def sliced(self, offset: int, length: int) -> Self:
        """`length` samples, from sample number `offset` on."""
        view = copy.copy(self)
        view.offset, view.num_samples = offset, length
        return view

    def for_statistics(self) -> Self:
        """With rows that are cheap to read, and the same at every start, in place of each streamed dataset's own."""
        view = copy.copy(self)
        view.datasets = [one.stand_in if one else own for one, own in zip(self._streamed, self.datasets, strict=True)]
        view.sizes, view._streamed = list(map(len, view.datasets)), [None] * len(view.datasets)
        return view

    def staged(self, to_position: Callable[[float, str], int], end_of_run: int) -> Self:
        """With the stages placed in a run. `to_position` turns a stage's start or end, and its unit, into a sample."""
        view = copy.copy(self)
        view._place_stages(to_position, end_of_run)
        return view

    def resumed(self, position: int, segment: Segment, order_numbers: Sequence[int]) -> Self:
        """With the stored `segment` up to `position`, and this stream's own mixtures from there on."""
        view = copy.copy(self)
        later = [(position, self.mixture_at(position)), *(change for change in self._changes if change[0] > position)]
        view.schedule = MixtureSchedule.of(later, earlier=[segment])
        view._set_order(order_numbers)
        return view

    def _place_stages(self, to_position: Callable[[float, str], int], end_of_run: int | None) -> None:
        changes = place_stages(self.stages, to_position, end_of_run)
        self._changes = [(start, self._mixture if weights is None else Mixture(weights)) for start, weights in changes]
        self.schedule = MixtureSchedule.of(self._changes)

    def _set_order(self, numbers: Sequence[int]) -> None:
        """Each dataset's number seeds its shuffle, and stays with it when other datasets come or go."""
        self.order_numbers = list(numbers)
        self._order_keys = [make_key(self.seed, "order", number) for number in numbers]

    def _visit(self, indices: Sequence[int], read: Callable[..., Any]) -> list[Any]:
        """`read(dataset, rows, epochs, keys)` of each source, put back in the order of `indices`."""
        positions = np.array(indices, np.int64) + self.offset
        keys = subkeys(self._noise_key, positions)
        if len(self.datasets) == 1:
            start, _, (before,) = self.schedule.segments[-1]
            return list(read(self.datasets[0], *self._order(0, positions - start + before), keys))
        sources, draw_numbers = np.array([self.schedule.locate(position) for position in positions.tolist()]).T
        results: list[Any] = [None] * len(positions)
        for source in set(sources.tolist()):
            slots = np.flatnonzero(sources == source)
            rows = read(self.datasets[source], *self._order(source, draw_numbers[slots]), keys[slots])
            for slot, row in zip(slots.tolist(), rows, strict=True):
                results[slot] = row
        return results

    def _order(self, source: int, draw_numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._streamed[source]:  # It has an order of its own.
            return draw_numbers, np.zeros_like(draw_numbers)
        return shuffled(self._order_keys[source], draw_numbers, self.sizes[source], self.shuffle)


@kernel
def shuffled(key: int, draw_numbers: np.ndarray, size: int, shuffle: bool) -> tuple[np.ndarray, np.ndarray]:
    """The row and the epoch of a dataset's n-th draw."""
    rows, epochs = draw_numbers % size, draw_numbers // size
    if shuffle:
        for i in range(len(draw_numbers)):
            rows[i] = permute(int(subkey(key, epochs[i])), rows[i], size)
    return rows, epochs


def _draw(dataset: MapDataset, rows: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> list[Any]:
    if isinstance(dataset, EpochDataset):
        return dataset.draw(rows, epochs, keys)
    numbers = rows.tolist()
    found = dataset.__getitems__(numbers) if hasattr(dataset, "__getitems__") else [dataset[row] for row in numbers]
    return list(map(with_key, found, keys.tolist()))


def _lengths(dataset: MapDataset, rows: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> list[int]:
    if isinstance(dataset, HasLengths):
        return dataset.lengths(rows, epochs, keys).tolist()
    return [_size(row) for row in _draw(dataset, rows, epochs, keys)]


def _size(value: Any) -> int:
    if isinstance(value, Mapping):
        if "attention_mask" in value:
            return int(np.count_nonzero(value["attention_mask"]))
        return _size(value["input_ids"]) if "input_ids" in value else max(map(_size, value.values()), default=0)
    dimensions = getattr(value, "ndim", 0)
    return len(value) if dimensions or isinstance(value, str | list) else 0


def as_datasets(value: Any) -> list[Any]:
    """A list of datasets, from one dataset or from several. A list of rows is one dataset."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    is_row = isinstance(first, str | Mapping | tuple) or getattr(first, "ndim", None) is not None
    return list(value) if hasattr(first, "__getitem__") and not is_row else [value]


def _sampled_digest(dataset: MapDataset) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(name): plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if hasattr(value, "tolist"):
            return value.tolist()
        return value if isinstance(value, str | int | float | None) else type(value).__name__

    rows = sorted({(len(dataset) - 1) * n // (_FINGERPRINTED_ROWS - 1) for n in range(_FINGERPRINTED_ROWS)})
    return f"{len(dataset)} ({digest([plain(dataset[row]) for row in rows])})"
