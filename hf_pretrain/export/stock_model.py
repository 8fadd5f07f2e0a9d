"""A stock model from one source or the mean of several, as a config and a stream of tensors."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpointing.adapters import base_of
from ..checkpointing.carried import Carried
from ..checkpointing.pretrained import has_tokenizer, load_config, load_merged, loader_for, tokenizer_source
from ..checkpointing.stored_tensors import Reader, tensor_readers
from ..compat.weight_names import as_published, loaded_as, needs_fp32
from ..errors import InputError, first_line
from ..interfaces import ModelLoader
from ..modeling.facts import class_name, skeleton
from ..modeling.quantization import quantization_of
from ..modeling.tensors import tied_groups
from ..modeling.vocabulary import vocab_size
from ..pinyin.model import PinyinInputModel
from ..text.tokenization.tokenizers import load_tokenizer
from ..text.tokenization.vocabulary import Vocabulary
from .sources import Source

logger = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, torch.Tensor]]


@dataclasses.dataclass
class StockModel:
    empty: PreTrainedModel  # It has the config and the shapes, and no values.
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype | None  # None leaves each tensor as it is.
    carried: Carried | None
    known_tokens: int  # How many the starting model had.
    _readers: dict[str, Reader]

    @classmethod
    def of(cls, sources: Sequence[Source], dtype: torch.dtype | None, start: str | None, trust: bool) -> Self:
        """`start` is the model that the run began from, if it has moved. `trust` allows that model's own code."""
        first = sources[0]
        config = load_config(str(first.folder), trust, start)
        start = start or first.start or (base_of(first.folder) if first.is_adapter else None)
        loader: ModelLoader = PinyinInputModel if hasattr(config, "max_context") else loader_for(config)
        options = {"trust_remote_code": trust} if loader is not PinyinInputModel else {}
        if first.is_adapter:
            model = _merged(sources, loader, config, str(start), dtype, trust)
            empty, readers = skeleton(type(model), model.config), _emptying(model)
            if hasattr(model, "generation_config"):
                empty.generation_config = model.generation_config
        elif quantization_of(config):
            raise InputError(f"{first.folder} is quantized. Export the model that it was made from.")
        else:
            with torch.device("meta"):
                empty = loader.from_config(config, **options) if options else loader(config)
            readers = _mean([tensor_readers(source.folder) for source in sources], sources)
            _check_complete(empty, readers, first.folder)
        empty.config.architectures = [class_name(empty)]
        if hasattr(empty.config, "use_cache"):
            empty.config.use_cache = True  # The Trainer switched it off.
        tokenizer = load_tokenizer(tokenizer_source(str(first.folder), start), trust)
        carried, known = _carried(first, start, empty, len(tokenizer), trust)
        return cls(empty, tokenizer, dtype, carried, known, readers)

    def tensors(self, with_carried: bool = True) -> NamedTensors:
        """Under the names that `save_pretrained` gives them. Each is read when it is asked for, and only once."""
        in_memory = self._readers.keys() <= self.empty.state_dict().keys()
        layers = collections.defaultdict(list)  # One layer's tensors may be joined or split into the published ones.
        for name in self._readers:
            layers[re.sub(r"(\.\d+\.).*", r"\1", name) if in_memory else name].append(name)
        given = set()
        for names in layers.values():
            tensors = {name: self._cast(name, self._readers[name]()) for name in names}
            for name, tensor in (as_published(self.empty, tensors) if in_memory else tensors).items():
                given.add(name)
                yield name, tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor.contiguous()
        if self.carried and with_carried:
            grown = Vocabulary.of(self.tokenizer) if self.known_tokens < len(self.tokenizer) else None
            for name, tensor in self.carried.grown_tensors(vocab_size(self.empty.config), grown, self.known_tokens):
                if name not in given:
                    yield name, self._cast(name, tensor)

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtype is None or not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        cast = tensor.to(torch.float32 if needs_fp32(self.empty, name) else self.dtype)
        if cast.dtype == torch.float16 and not torch.equal(cast.isinf(), tensor.isinf()):
            raise InputError(f"{name} has values that are too large for float16. Use --dtype bfloat16.")
        return cast


def _mean(stored: Sequence[dict[str, Reader]], sources: Sequence[Source]) -> dict[str, Reader]:
    """Whole numbers, such as counters, come from the last source."""
    for readers, source in zip(stored, sources, strict=True):
        if readers.keys() != stored[0].keys():
            raise InputError(
                f"{sources[0].folder} and {source.folder} do not have the same tensors: only one has "
                f"{min(readers.keys() ^ stored[0].keys())}. If they are of one run, export each alone, and then those."
            )

    def mean(name: str) -> torch.Tensor:
        last = stored[-1][name]()
        if len(stored) == 1 or not last.is_floating_point():
            return last
        total = last.to(torch.float32, copy=True)
        for readers in stored[:-1]:
            total += readers[name]()
        return total.div_(len(stored)).to(last.dtype)

    return {name: functools.partial(mean, name) for name in stored[0]}


def _merged(
    sources: Sequence[Source],
    loader: ModelLoader,
    config: PreTrainedConfig,
    start: str,
    dtype: torch.dtype | None,
    trust: bool,
) -> PreTrainedModel:
    """The mean of the merged models. The mean of the adapters' two factors would give another product."""
    first, stored = sources[0], [tensor_readers(source.folder) for source in sources]
    trained_in = getattr(torch, first.origin.dtype) if first.origin else torch.float32
    loaded_in = torch.float32 if (dtype or trained_in) == torch.float32 or len(sources) > 1 else "auto"
    is_plain = all(re.search(r"lora_(embedding_)?[AB]", name) for name in stored[0] if "lora_" in name)
    if len(sources) > 1 and not is_plain:
        raise InputError("Only plain LoRA adapters can be averaged. Export each alone, and then those models.")
    shared = {name: read() for name, read in _mean(stored, sources).items() if "lora_" not in name}
    share = {name: 1 / len(sources) if re.search(r"lora_(embedding_)?B", name) else 1 for name in stored[0]}
    adapters = (shared | {name: own[name]() * share[name] for name in own.keys() - shared.keys()} for own in stored)
    options = {"dtype": loaded_in, "trust_remote_code": trust}
    try:
        model, fresh = load_merged(loader, first.folder, start, config, options, first.origin, adapters)
    except OSError as error:
        raise InputError(
            f"{first.folder} holds an adapter, and its base model {start} cannot be loaded: {first_line(error)} "
            "Say where it is with --model_name_or_path."
        ) from error
    if names := sorted(fresh & dict(model.named_parameters()).keys()):
        raise InputError(f"Neither {start} nor {first.folder} has {names[0]}. Export the run's final model instead.")
    return model


def _emptying(model: PreTrainedModel) -> dict[str, Reader]:
    """Each reader takes its tensor out of the model, so that a converted copy does not double the memory."""

    def take(tensor: torch.Tensor) -> torch.Tensor:
        values, tensor.data = tensor.data, tensor.new_empty(0)
        return values

    targets = model.all_tied_weights_keys.keys()
    groups = ((sorted(names, key=targets.__contains__), tensor) for names, tensor in tied_groups(model))
    return {names[0]: functools.partial(take, tensor) for names, tensor in groups}


def _check_complete(empty: PreTrainedModel, readers: dict[str, Reader], folder: Path) -> None:
    found = set().union(*loaded_as(empty, readers).values())
    groups = (names for names, one in tied_groups(empty) if isinstance(one, torch.nn.Parameter))
    if missing := next((names[0] for names in groups if found.isdisjoint(names)), None):
        raise InputError(f"{folder} has no weights for {missing}, which a {class_name(empty)} needs.")


def _carried(
    source: Source, start: str | None, empty: PreTrainedModel, tokens: int, trust: bool
) -> tuple[Carried | None, int]:
    """What a checkpoint lacks of its starting model, and how many of the `tokens` that model had."""
    if not source.is_checkpoint and not source.is_adapter:
        return Carried.files_of(source.folder, source.origin.files if source.origin else None), tokens
    if start is None:
        return None, tokens
    try:
        published = load_config(start, trust)
    except (OSError, ValueError) as error:
        logger.warning(
            "The starting model %s is gone, so its other files and its untrained tensors are left out: %s "
            "To keep them, say where it is with --model_name_or_path.",
            *(start, first_line(error)),
        )
        return None, tokens
    own = tokenizer_source(start)
    known = len(load_tokenizer(own, trust)) if has_tokenizer(own) else min(vocab_size(published), tokens)
    carried = Carried.of(start, published, empty, known == tokens)
    if source.is_adapter and not source.is_checkpoint:
        carried.add_adapter(source.folder, empty)
    return carried, known
