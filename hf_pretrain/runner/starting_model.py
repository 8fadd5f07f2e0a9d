"""What a run needs of the model that it continues, beside the weights that it trains."""

import dataclasses
import logging
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from transformers import PreTrainedConfig, PreTrainedModel

from ..checkpointing.carried import Carried, add_tensors
from ..checkpointing.identity import config_differences
from ..checkpointing.metadata import CheckpointMetadata, Origin
from ..checkpointing.pretrained import load_config, load_merged
from ..compat.deepspeed import without_zero3_init
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import on_main
from ..evaluation.tasks import Tasks
from ..hub.header import inherited_header
from ..interfaces import CollateFn, Json
from ..modeling.config import is_about_rope, override_entries
from ..modeling.quantization import uses_bitsandbytes
from ..modeling.vocabulary import vocab_size
from ..storage import FolderWatch
from ..text.tokenization.vocabulary import Vocabulary
from .baseline import find_baseline
from .model import LoadReport, ModelBuilder

logger = logging.getLogger(__name__)


class StartingModel:
    """Every rank must make one. It finds all that the final folder needs now, so that nothing is missing at the end."""

    def __init__(self, builder: ModelBuilder, model: PreTrainedModel, report: LoadReport, origin: Origin) -> None:
        self._builder, self._config, self._new_ids = builder, model.config, report.new_ids
        self._name, trust = str(builder.args.model_name_or_path), builder.args.trust_remote_code
        self._watch = FolderWatch(self._name)
        # A pinyin model's own new weights start at zero, which leaves it the BERT that it was.
        is_pinyin = hasattr(model, "reads_labels")
        self._lacks_weights = not is_pinyin and any(name in report.fresh for name, _ in model.named_parameters())

        def find() -> Origin:
            published = load_config(self._name, trust)
            self._carried = Carried.of(self._name, published, model, not origin.added_ids)
            self._carried.log()
            self._changes = _changed_fields(published, model.config, builder.args.config_overrides)
            if builder.args.use_peft and self._changes:
                message = "The final folder will have no adapter/, which peft would load without the run's %s."
                logger.info(message, ", ".join(self._changes))
            header = inherited_header(self._name, self._carried.card)
            return dataclasses.replace(origin, header=header, files=sorted(self._carried.files))

        self.origin = on_main(find)

    def has_published_config(self) -> bool:
        """On rank 0: whether an adapter means the same on the published model, whose config peft loads it with."""
        return not self._changes

    def merges_from_disk(self) -> bool:
        """Whether to read the published weights again for the merge, since those in memory may have fewer bits."""
        if not self._builder.args.use_peft:
            return False
        if uses_bitsandbytes(self._config):
            return True
        if self._builder.dtype == torch.float32:
            return False
        if self._watch.deleted():
            logger.warning("%s has been deleted, so the adapter is merged into its 16-bit copy in memory.", self._name)
            return False
        return True

    def baseline(
        self, metadata: CheckpointMetadata, collator: CollateFn, held_out: SampleStream, tasks: Tasks | None
    ) -> Json:
        if self._lacks_weights:  # Its score would be that of random weights.
            return {"results": {}}
        try:
            return find_baseline(self._builder, metadata, collator, held_out, tasks)
        except Exception:  # It does not always read the model, so only a failure counts.
            self._watch.check()
            raise

    @without_zero3_init()
    def merged(self, adapter: Path) -> PreTrainedModel:
        """The published weights, read again in their own dtype, with the run's saved adapter in them."""
        options = self._builder.options() | {"dtype": "auto", "attn_implementation": None}
        loader = self._builder.loader(self._config)
        with self._watch, patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            return load_merged(loader, adapter, self._name, self._config, options, self.origin).model

    def carry_into(self, folder: Path) -> None:
        """On rank 0, once the model and the tokenizer are saved."""
        vocabulary = Vocabulary.of(self._builder.tokenizer) if self._new_ids else None
        if tensors := dict(self._carried.grown_tensors(vocab_size(self._config), vocabulary, self._new_ids.start)):
            add_tensors(folder, tensors)
        self._carried.copy_files(folder)


def _changed_fields(published: PreTrainedConfig, config: PreTrainedConfig, overrides: str | None) -> list[str]:
    """Those that a run can change, and that change what the weights mean."""
    before, now = (one.get_text_config().to_dict() for one in (published, config))
    changed = [name for name in ("rope_parameters", "legacy") if before.get(name) != now.get(name)]
    overridden = {entry.partition("=")[0].strip() for entry in override_entries(overrides) if not is_about_rope(entry)}
    differing = (change.split()[0] for change in config_differences(published.to_dict(), config.to_dict()))
    return sorted({*changed, *overridden.intersection(differing)})
