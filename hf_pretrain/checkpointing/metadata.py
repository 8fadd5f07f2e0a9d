"""What a checkpoint records about its run, beside the tensors."""

import dataclasses
from typing import NamedTuple, Self

from ..interfaces import Json


@dataclasses.dataclass(frozen=True)
class Switches:
    """Behaviour that a run keeps for its whole life. A new run has these defaults; `migrations.py` sets the others."""

    adds_start_tokens: bool = True  # Each causal document and row begins with the tokenizer's start token.
    adopts_decoder_start: bool = True  # The decoder starts with the model's own start token.
    separates_corpora: bool = True  # Each input is a corpus, with its own held-out rows and results.
    removes_held_out_copies: bool = True  # Duplicates of held-out documents are left out of training.
    inspects_inputs: bool = True  # Formats are detected from the content. Repeated files and other splits are skipped.
    loop_follows_optim: bool = True  # A plain loop uses the optimizer that `--optim` names. Otherwise it uses AdamW.
    adds_router_loss: bool = True  # A mixture of experts gets its balance loss, whatever its config says.
    compiles_by_default: bool = True  # Blocks are compiled on a GPU unless `--torch_compile` says otherwise.
    follows_tokenizer_file: bool = True  # `tokenizer.json` says how text is cut, and not the tokenizer's class.
    loads_every_part: bool = True  # A multimodal model is loaded whole, and not just its language model.
    fits_lora_to_model: bool = True  # LoRA leaves out the layers that it cannot serve, and trains fresh weights.
    reads_by_eras: bool = True  # Large token files are not scanned, and small ones are checked whole.
    reads_dataset_files: bool = True  # Our readers read the files of `--dataset_name`. Otherwise `datasets` does.
    selects_strictly: bool = True  # As `Selection.strict`.
    unescapes_wiki_text: bool = True  # WikiExtractor's `&amp;` becomes `&`.
    starts_unindexed_documents: bool = True  # In a file with no index, a start token also follows each end token.
    saves_in_background: bool = (
        True  # A recipe does, where the host has the memory, unless `--background_save` is given.
    )


@dataclasses.dataclass(frozen=True)
class Origin:
    """The model that a run started from, and a hash of its weights. Both are None for fresh weights."""

    name: str | None
    weights: str | None
    dtype: str = "float32"  # That of the frozen weights.
    added_ids: list[int] = dataclasses.field(default_factory=list)  # The first new token's id, and the last's plus 1.
    header: Json = dataclasses.field(default_factory=dict)  # For the card: `base_model`, and that model's licence.
    files: list[str] = dataclasses.field(default_factory=list)  # Those of its files that the final folder keeps.


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """Only a recipe fills in more than the switches."""

    settings: Json = dataclasses.field(default_factory=dict)  # The values that define the run, except local paths.
    local_settings: Json = dataclasses.field(default_factory=dict)  # Of local paths, only the name: it may be uploaded.
    command: str | None = None  # A digest of the flags that the user gave.
    fitted_micro_batch: bool = False  # Whether the run chose its micro-batch to fit the GPU.
    origin: Origin | None = None
    corpora: Json = dataclasses.field(default_factory=dict)  # Their names, held-out splits and measured overlap.
    baseline: Json = dataclasses.field(default_factory=dict)  # The starting model's results: see `runner/baseline.py`.
    parent: Json = dataclasses.field(default_factory=dict)  # For a branch: the `run` and the `step` that it began at.
    short_length: int | None = None  # The model's context before it was first made longer.
    switches: Switches = Switches()

    @classmethod
    def from_manifest(cls, manifest: Json) -> Self:
        values = {field.name: manifest[field.name] for field in dataclasses.fields(cls) if field.name in manifest}
        values["origin"] = Origin(**values["origin"]) if values.get("origin") else None
        values["switches"] = Switches(**values["switches"])
        return cls(**values)


class StoredPosition(NamedTuple):
    """How far a run has read its data."""

    samples: int  # The stream position of the next step. It counts the `trained` and the `skipped` samples.
    tokens: int
    trained: int
    skipped: int
    max_steps: int
    global_batch: int
    fingerprint: Json  # Everything that determines the samples.
    mixture: Json  # The state of a `MixtureState`.
    first_batch: int | None  # The global batch that the run began with. If None, stages are placed by steps.
    counts_unused_corpora: bool  # Whether an epoch also counts the corpora whose weight is always 0.
