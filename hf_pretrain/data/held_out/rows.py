"""Evaluation rows, corpus by corpus."""

from collections.abc import Mapping

import numpy as np

from ...interfaces import Json, MapDataset
from ...storage import digest
from ..sampling.sample import Sample
from ..sampling.stream import SampleStream
from ..sampling.windows import MemmapDataset


class HeldOutStream(SampleStream):
    """Up to `rows` fixed rows of each named dataset. A dataset's rows and noise do not depend on the others.

    Read as a plain stream it is a mixture of the `pooled` datasets.
    """

    def __init__(self, datasets: Mapping[str, MapDataset], rows: int, pooled: list[str]) -> None:
        self.parts = {name: SampleStream([one], num_samples=min(len(one), rows)) for name, one in datasets.items()}
        self.pooled = pooled  # The names that the overall results cover.
        super().__init__([datasets[name] for name in pooled], num_samples=sum(len(self.parts[name]) for name in pooled))


class ChosenRows:
    """Some of a dataset's windows, as they are in its first epoch."""

    def __init__(self, dataset: MemmapDataset, rows: np.ndarray) -> None:
        self._dataset, self._rows = dataset, rows
        self.corpus = dataset.corpus

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        return self._dataset[self._rows[index]]

    def draw(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> list[Sample]:
        return self._dataset.draw(self._rows[indices], np.zeros_like(epochs), keys)

    def lengths(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self._dataset.lengths(self._rows[indices], np.zeros_like(epochs), keys)

    def fingerprint(self) -> Json:
        return self._dataset.fingerprint() | {"rows": digest(self._rows.tolist())}
