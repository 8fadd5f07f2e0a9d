"""The protocols that a collator or a dataset may implement. Each is optional, and checked with `isinstance`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    import torch
    from transformers import PreTrainedTokenizerBase

    from .text.tokenization.vocabulary import Vocabulary

Json: TypeAlias = dict[str, Any]
Batch: TypeAlias = Mapping[str, "torch.Tensor"]
# An Auto class, or a model's own class. Their `from_pretrained` and `from_config` share no declared type.
ModelLoader: TypeAlias = type[Any]
CollateFn: TypeAlias = Callable[[list[Any]], Any]  # A user's collator may take and give anything.


class MapDataset(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


@runtime_checkable
class EpochDataset(Protocol):
    """A dataset whose rows depend on the epoch and on a noise key. A `SampleStream` reads it with `draw`."""

    def draw(self, indices: "np.ndarray", epochs: "np.ndarray", keys: "np.ndarray") -> list[Any]: ...
    def fingerprint(self) -> Json: ...


@runtime_checkable
class HasLengths(EpochDataset, Protocol):
    """A dataset that knows its rows' lengths without reading them."""

    def lengths(self, indices: "np.ndarray", epochs: "np.ndarray", keys: "np.ndarray") -> "np.ndarray": ...


@runtime_checkable
class StreamedDataset(Protocol):
    """A dataset that is prepared as the run goes. See `EraDataset`."""

    stand_in: MapDataset
    skipped: int

    def wait_for(self, rows: int, gives_up: Callable[[], bool]) -> None: ...
    def memo(self, rows: int) -> Json: ...
    def remember(self, memo: Json, rows: int) -> int: ...
    def skip_era(self, row: int) -> None: ...


@runtime_checkable
class HasTokenizer(Protocol):
    """Our collators, and most of transformers'."""

    tokenizer: "PreTrainedTokenizerBase"


@runtime_checkable
class HasNoiseSettings(Protocol):
    """A collator that draws its noise from each row's key. A resume is refused if its settings have changed."""

    def settings(self) -> Json: ...


@runtime_checkable
class HasFixedNoise(Protocol):
    """A collator that can give a row with no key the same noise at every evaluation."""

    def with_fixed_noise(self) -> CollateFn: ...


@runtime_checkable
class TextCollator(HasTokenizer, Protocol):
    """A collator of text, which can be checked against the model."""

    vocabulary: "Vocabulary"
    max_length: int


@runtime_checkable
class CausalCollator(Protocol):
    """A collator whose labels are not shifted yet."""

    isolate_documents: bool


@runtime_checkable
class HasVariants(Protocol):
    """A mixture of objectives, each of which gets an evaluation loss of its own."""

    def variants(self) -> Mapping[str, CollateFn]: ...


@runtime_checkable
class HidesTokens(Protocol):
    """A collator whose labels are mostly copies of its inputs. An evaluation also scores the others alone."""

    def masked_only(self) -> CollateFn | None: ...


@runtime_checkable
class DescribesRows(Protocol):
    """A collator that adds its own lines to a preview."""

    def describe(self, batch: Batch, row: int) -> dict[str, str]: ...


@runtime_checkable
class HasExampleBatch(Protocol):
    """A collator that can make a small batch without data, for a trial forward pass."""

    def example_batch(self) -> Batch: ...


def tokenizer_of(collator: object) -> "PreTrainedTokenizerBase | None":
    return collator.tokenizer if isinstance(collator, HasTokenizer) else None
