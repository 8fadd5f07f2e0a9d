"""What a run needs of the model that it continues, beside the weights that it trains."""

from pathlib import Path

import torch
from accelerate.utils import patch_environment
from transformers import PreTrainedModel

from ..checkpointing.carried import Carried, add_tensors
from ..checkpointing.pretrained import load_config, load_pretrained
from ..compat.deepspeed import without_zero3_init
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import on_main
from ..hub.card import inherited_header
from ..interfaces import CollateFn, Json
from ..modeling.quantization import uses_bitsandbytes
from ..modeling.vocabulary import vocab_size
from ..text.tokenization.vocabulary import Vocabulary
from .baseline import find_baseline
from .model import LoadReport, ModelBuilder


class StartingModel:
    """Every rank must make one. It finds all that the final folder needs now, so that nothing is missing at the end."""

    def __init__(self, builder: ModelBuilder, model: PreTrainedModel, report: LoadReport) -> None:
        self._builder, self._config, self._new_ids = builder, model.config, report.new_ids
        args, name = builder.args, str(builder.args.model_name_or_path)

        def find() -> Json:
            published, same_tokenizer = load_config(name, args.trust_remote_code), not report.new_ids
            self._carried = Carried.of(name, published, model, same_tokenizer)
            self._carried.log()
            return inherited_header(name, self._carried.card)

        self.header = on_main(find)  # For the card.

    @property
    def has_rounded_weights(self) -> bool:
        """Whether the model in memory has fewer bits than the published one may have."""
        return self._builder.args.use_peft and (self._builder.dtype != torch.float32 or uses_bitsandbytes(self._config))

    def baseline(self, stored: Json, collator: CollateFn, held_out: SampleStream) -> Json:
        return find_baseline(self._builder, stored, bool(self._new_ids), collator, held_out)

    @without_zero3_init()
    def merged(self, adapter: Path) -> PreTrainedModel:
        """The published weights, read again in their own dtype, with the run's saved adapter in them."""
        options = self._builder.options() | {"dtype": "auto", "attn_implementation": None}
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            return load_pretrained(self._builder.loader(self._config), str(adapter), self._config, options).model

    def carry_into(self, folder: Path) -> None:
        """On rank 0, once the model and the tokenizer are saved."""
        vocabulary = Vocabulary.of(self._builder.tokenizer) if self._new_ids else None
        if tensors := dict(self._carried.grown_tensors(vocab_size(self._config), vocabulary, self._new_ids.start)):
            add_tensors(folder, tensors)
        self._carried.copy_files(folder)
