"""Carry over what a starting model has and a run does not hold: unused tensors, and the files beside the weights."""

import contextlib
import dataclasses
import filecmp
import fnmatch
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Self

import torch
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from ..compat.weight_names import loaded_as
from ..errors import first_few, first_line
from ..modeling.facts import skeleton
from ..modeling.quantization import quantization_of
from ..modeling.vocabulary import start_rows, vocab_size, with_rows
from ..storage import atomic, read_json, write_json
from ..text.tokenization.vocabulary import Vocabulary
from .adapters import PEFT_PREFIX, adapter_folder, base_of, unplaced
from .stored_tensors import INDEX, Reader, tensor_readers

logger = logging.getLogger(__name__)

_REWRITTEN = ("config.json", "tokenizer.json", "tokenizer_config.json")
_OLD_WEIGHTS = "they hold the starting weights"
_LEFT_OUT = {
    "the new card replaces it": "README.md",
    "tokenizer_config.json replaces them": "added_tokens.json special_tokens_map.json",
    _OLD_WEIGHTS: (
        "model*.safetensors* pytorch_model* tf_model* flax_model* rust_model* consolidated* adapter_* *.gguf *.onnx* "
        "*.tflite *.nemo onnx openvino coreml original metal adapter shards"
    ),
    "they describe quantized weights": "quant*config.json hf_quant_config.json",
    "they belong to an earlier run": (
        "checkpoint* set-aside global_step* latest zero_to_fp32.py optimizer* scheduler* scaler.pt rng_state* "
        "random_states* trainer_state.json training_args.bin *results.json evaluation.json settings.json status.json "
        "train.log metrics.jsonl *log_history* loss.png ngrams.safetensors runs wandb mlruns *.bak*"
    ),
    "they are hidden": ".* */.* __pycache__",
}
_OF_THE_TOKENIZER = {
    "they describe the tokenizer before it changed": ("*.model *.model.v* *.tiktoken tekken.json vocab.* merges.txt")
}
_LARGEST_FILE = 2e9  # A folder on a disk may also hold a corpus.
_NAMED = 8


@dataclasses.dataclass
class Carried:
    """`tensors` and `files` are by the name that they get in the final folder."""

    start: str
    vocab_size: int  # Of the starting model.
    tensors: dict[str, Reader] = dataclasses.field(default_factory=dict)
    files: dict[str, Path] = dataclasses.field(default_factory=dict)
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By the reason.
    card: Path | None = None  # The starting model's own.

    @classmethod
    def of(cls, start: str, published: PreTrainedConfig, model: PreTrainedModel, same_tokenizer: bool) -> Self:
        """What `model` lacks of `start`, whose config is `published`."""
        carried = cls(start, vocab_size(published))
        reasons = _LEFT_OUT | ({} if same_tokenizer else _OF_THE_TOKENIZER)
        is_part = published.model_type != model.config.model_type and hasattr(published, "text_config")
        published = published.get_text_config() if is_part else published
        for name, folder, is_adapter in _layers(start):
            if is_adapter:
                carried.add_adapter(folder, model)
            else:
                carried._add_tensors(tensor_readers(folder), skeleton(type(model), published), model.config)
            carried._add_files(name, folder, reasons)
        if is_part:
            carried.left_out["this run began with the language model alone"], carried.tensors = (
                list(carried.tensors),
                {},
            )
        return carried

    def add_adapter(self, folder: Path, model: PreTrainedModel) -> None:
        """Its tensors that are not merged into `model`, such as a classifier."""
        stored = tensor_readers(folder)
        for name in unplaced(model, stored):
            if "lora_" in name:
                self._leave("they adapt layers that this recipe's model does not have", name)
            else:
                self.tensors[name.removeprefix(PEFT_PREFIX)] = stored[name]

    @classmethod
    def files_of(cls, folder: Path, names: Collection[str] | None) -> Self:
        """For a copy of the whole model in `folder`: the files with these `names`, or by default all that belong."""
        carried = cls(str(folder), 0, files={name: folder / name for name in names or ()})
        if names is None:
            carried._add_files(str(folder), folder, _LEFT_OUT)
            carried.left_out = {why: own for why, own in carried.left_out.items() if own != ["README.md"]}
        return carried

    def log(self) -> None:
        if self.tensors:
            logger.info("The final model keeps these tensors, which do not train: %s.", _listed(self.tensors))
        if names := [name for name in self.files if name not in ("generation_config.json", "chat_template.jinja")]:
            logger.info("The final model keeps these files: %s.", _listed(names))
        for reason, names in self.left_out.items():
            logger.info("Not kept, since %s: %s.", reason, _listed(names))

    def grown_tensors(self, size: int, vocabulary: Vocabulary | None, known: int) -> Iterator[tuple[str, torch.Tensor]]:
        """For a model with `size` rows, of which the starting model knew the first `known`."""
        pieces = vocabulary.older_pieces(known) if self.tensors and vocabulary and known < len(vocabulary) else []
        for name, read in self.tensors.items():
            tensor = read()
            if tensor.shape.count(self.vocab_size) == 1 and (pieces or size != self.vocab_size):
                dim = tensor.shape.index(self.vocab_size)
                tensor = with_rows(tensor, dim, size)
                start_rows(tensor.movedim(dim, 0), pieces, known)
            yield name, tensor

    def copy_files(self, folder: Path) -> None:
        """Call this last. A file that is there already stays: the run has written it, or the user."""
        for name, source in self.files.items():
            target = folder / name
            if not source.exists():
                logger.warning("%s is gone, so %s lacks it.", source, folder)
            elif not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with atomic(target) as draft:
                    shutil.copyfile(source, draft)
            elif not re.fullmatch("generation_config.json|.*jinja", name) and not filecmp.cmp(source, target, False):
                logger.warning(
                    "Keeping %s, which differs from that of %s. Delete it to get that one.", target, self.start
                )

    def _add_tensors(self, stored: dict[str, Reader], published: PreTrainedModel, config: PreTrainedConfig) -> None:
        had, has = loaded_as(published, stored), loaded_as(skeleton(type(published), config), stored)
        prefix = f"{published.base_model_prefix}."
        is_bare = bool(has) and all(
            new[0].startswith(prefix) and not name.startswith(prefix) for name, new in has.items()
        )
        computed = tuple(".".join(name.split(".")[-2:]) for name, _ in published.named_buffers())
        for name in stored.keys() - has.keys():
            if name in had:
                self._leave("the changed config has no place for them", name)
            elif quantization_of(published.config):
                self._leave("they belong to the quantized weights", name)
            elif name.endswith(computed):
                self._leave("the model computes them", name)
            else:
                self.tensors[prefix * is_bare + name] = stored[name]

    def _add_files(self, name: str, folder: Path, reasons: dict[str, str]) -> None:
        shards = set(read_json(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else set()

        def reason_for(file: str) -> str | None:
            found = (why for why, names in reasons.items() for one in names.split() if fnmatch.fnmatch(file, one))
            return _OLD_WEIGHTS if file in shards else next(found, None)

        def fetch(file: str) -> Path | None:
            with contextlib.suppress(OSError):
                return Path(hf_hub_download(name, file, revision=folder.name)) if on_hub else folder / file
            return None

        files, on_hub = _files_of(name, folder, lambda inner: reason_for(inner) is None)
        self.card = fetch("README.md") if "README.md" in files else self.card
        for file in sorted(set(files) - {*_REWRITTEN}):
            top = file.partition("/")[0]
            if reason := reason_for(top) or reason_for(file):
                self._leave(reason, top if reason_for(top) else file)
            elif (path := fetch(file)) is None:
                self._leave("they could not be downloaded", file)
            elif path.is_dir():
                self._leave("they are links to folders, or other runs", file)
            elif path.stat().st_size > _LARGEST_FILE:
                self._leave("they are too large to belong to a model", file)
            else:
                self.files[file] = path

    def _leave(self, reason: str, name: str) -> None:
        if name not in self.left_out.setdefault(reason, []):
            self.left_out[reason].append(name)


def add_tensors(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Put them into the saved model's last file. A name that it has already keeps its tensor."""
    index = read_json(folder / INDEX) if not (folder / "model.safetensors").exists() else None
    path = folder / (max(index["weight_map"].values()) if index else "model.safetensors")
    own = load_file(path)
    tensors = {name: one for name, one in tensors.items() if name not in (index["weight_map"] if index else own)}
    with atomic(path) as draft:
        save_file(own | tensors, draft, {"format": "pt"})
    if index:
        index["weight_map"] |= dict.fromkeys(tensors, path.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, index)


def choose_stored_head(config: PreTrainedConfig, name: str) -> None:
    """DeBERTa has two kinds of head. The config of DeBERTa-v3 asks for the one that its files do not hold."""
    if config.model_type.startswith("deberta") and config.legacy:
        stored = [tensor.removeprefix(PEFT_PREFIX) for _, one, _ in _layers(name) for tensor in tensor_readers(one)]
        heads = {tensor.partition(".")[0] for tensor in stored} & {"cls", "lm_predictions"}
        config.legacy = heads != {"lm_predictions"}


def _layers(name: str) -> list[tuple[str, Path, bool]]:
    """The whole model first, then each adapter on it: its name, its folder, and whether it is an adapter."""
    if adapter := adapter_folder(name):
        return [*_layers(base_of(adapter)), (name, adapter, True)]
    folder = Path(str(cached_file(name, "config.json", local_files_only=True))).parent
    for files in () if Path(name).is_dir() else ("model*.safetensors*", "pytorch_model*.bin*"):
        if not any(folder.glob("model*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
            snapshot_download(name, revision=folder.name, allow_patterns=files)  # For an export on another machine.
    return [(name, folder, False)]


def _files_of(name: str, folder: Path, enters: Callable[[str], bool]) -> tuple[list[str], bool]:
    """Also whether they must be fetched. A folder that is not entered, such as another run's, stands for its files."""
    if not Path(name).is_dir():
        try:
            return list_repo_files(name, revision=folder.name), True
        except Exception as error:  # The client raises many kinds, by release and by transport.
            logger.warning(
                "Only the cached files of %s are kept, since it cannot be listed: %s", name, first_line(error)
            )
    files = []
    for parent, inner, names in os.walk(folder):
        relative = {one: Path(parent, one).relative_to(folder).as_posix() for one in [*inner, *names]}
        own = (
            one for one in inner if not Path(parent, one).is_symlink() and not Path(parent, one, "train.log").exists()
        )
        entered = [one for one in own if enters(relative[one])]
        files += [path for one, path in relative.items() if one not in entered and Path(parent, one).exists()]
        inner[:] = entered
    return files, False


def _listed(names: Collection[str]) -> str:
    """Names that differ only in their numbers come once."""
    kinds = sorted({re.sub(r"(?<=\.)\d+(?=\.)|\d{5}(?=-of-)", "*", name) for name in names})
    return first_few(kinds, _NAMED)
