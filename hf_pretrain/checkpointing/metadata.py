"""What a checkpoint records about its run, beside the tensors."""

import dataclasses
from typing import NamedTuple, Self

from ..interfaces import Json


@dataclasses.dataclass(frozen=True)
class Switches:
    """Behaviour that a run keeps for its whole life. A new run has these defaults; `migrations.py` sets the others.

    Attributes:
        adds_start_tokens: Each causal document and row begins with the tokenizer's start token.
        adopts_decoder_start: The decoder starts with the model's own start token.
        separates_corpora: Each input is a corpus, with its own held-out rows and results.
        removes_held_out_copies: Duplicates of held-out documents are left out of training.
        inspects_inputs: Formats are detected from the content, and repeated files and other splits are skipped.
        loop_follows_optim: A plain loop uses the optimizer that `--optim` names. Otherwise it uses AdamW.
        adds_router_loss: A mixture of experts gets its balance loss, whatever its config says.
        compiles_by_default: Blocks are compiled on a GPU unless `--torch_compile` says otherwise.
    """

    adds_start_tokens: bool = True
    adopts_decoder_start: bool = True
    separates_corpora: bool = True
    removes_held_out_copies: bool = True
    inspects_inputs: bool = True
    loop_follows_optim: bool = True
    adds_router_loss: bool = True
    compiles_by_default: bool = True


@dataclasses.dataclass(frozen=True)
class Origin:
    """The model that a run started from, and a hash of its weights. Both are None for fresh weights."""

    name: str | None
    weights: str | None


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """Only a recipe fills in more than the switches.

    Attributes:
        settings: The values that define the run, except local paths.
        local_settings: The last part of each local path. A checkpoint may be uploaded, so it has no full paths.
        command: A digest of the flags that the user gave.
        fitted_micro_batch: Whether the run chose its micro-batch to fit the GPU.
        corpora: The corpora's names, their held-out splits, and how much of those is also in the training data.
    """

    settings: Json = dataclasses.field(default_factory=dict)
    local_settings: Json = dataclasses.field(default_factory=dict)
    command: str | None = None
    fitted_micro_batch: bool = False
    origin: Origin | None = None
    corpora: Json = dataclasses.field(default_factory=dict)
    switches: Switches = Switches()

    @classmethod
    def from_manifest(cls, manifest: Json) -> Self:
        values = {field.name: manifest[field.name] for field in dataclasses.fields(cls) if field.name in manifest}
        values["origin"] = Origin(**values["origin"]) if values.get("origin") else None
        values["switches"] = Switches(**values["switches"])
        return cls(**values)


class StoredPosition(NamedTuple):
    """How far a run has read its data.

    Attributes:
        samples: The stream position of the next step. It counts the `trained` and the `skipped` samples.
        fingerprint: Everything that determines the samples.
        mixture: The state of a `MixtureState`.
        first_batch: The global batch that the run began with. If it is None, stages are placed by steps.
        counts_unused_corpora: Whether an epoch also counts the corpora whose weight is always 0.
    """

    samples: int
    tokens: int
    trained: int
    skipped: int
    max_steps: int
    global_batch: int
    fingerprint: Json
    mixture: Json
    first_batch: int | None
    counts_unused_corpora: bool
