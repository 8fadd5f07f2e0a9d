"""Build a model from a size, a config or pretrained weights."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..arithmetic import ceil_div
from ..checkpointing.adapters import adapter_folder
from ..checkpointing.carried import choose_stored_head
from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.metadata import Origin
from ..checkpointing.pretrained import has_tokenizer, load_config, load_pretrained, tokenizer_source, with_every_part
from ..checkpointing.stored_tensors import DAMAGED_WEIGHTS, damaged_weights, tensor_readers
from ..compat.deepspeed import honour_zero3_init_flag, without_zero3_init
from ..compat.weight_names import save_every_tensor
from ..distributed.topology import Topology
from ..errors import InputError, first_few, first_line
from ..interfaces import Json, ModelLoader
from ..modeling.config import apply_overrides, fit_to_tokenizer, set_dropout
from ..modeling.facts import class_name
from ..modeling.init import initialize
from ..modeling.lora import ADAPTER_CONFIG, LoraSettings, StoredAdapter, add_lora, has_fused_experts
from ..modeling.quantization import four_bits, quantization_of, uses_bitsandbytes
from ..modeling.roles import Role, weights_of
from ..modeling.sharding import build_model
from ..modeling.tensors import weights_digest
from ..modeling.token_ids import stop_at_end_of_turn
from ..modeling.vocabulary import add_rows, embedding_rows, set_vocab_size, vocab_size
from ..storage import read_json
from ..text.tokenization.tokenizers import load_tokenizer
from ..text.tokenization.vocabulary import Vocabulary
from .long_context import fit_context
from .origin import public_name
from .settings.arguments import RecipeArguments
from .settings.hardware import precision_of

logger = logging.getLogger(__name__)

_MODEL_FLAGS = ("attn_implementation", "config_overrides")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class LoadReport(NamedTuple):
    """What loading the starting weights has found."""

    weights: str | None = None  # Their digest.
    new_ids: range = range(0)
    fresh: frozenset[str] = frozenset()  # The weights that no file had.


@dataclasses.dataclass(frozen=True)
class ModelBuilder:
    """`own_config` gives the architecture if the flags name none."""

    args: RecipeArguments
    auto_class: ModelLoader
    tokenizer: PreTrainedTokenizerBase
    own_config: Callable[[], PreTrainedConfig]
    checkpoint: Checkpoint | None
    given: Json  # The settings that this command gives.

    def build(self) -> tuple[PreTrainedModel, LoadReport]:
        """The model, without adapters. A dry run gets only its shapes."""
        model, report = (self.empty(), self._planned()) if self.args.dry_run else build_model(self._full, self.args)
        if not self.args.model_name_or_path:
            stop_at_end_of_turn(model, self.tokenizer)
        model.config.architectures = [class_name(model)]  # For checkpoints that `save_pretrained` does not write.
        return model, report

    def origin(self, report: LoadReport) -> Origin:
        name, new = self.args.model_name_or_path, report.new_ids
        # Otherwise the published tokenizer merely has more tokens than its model has rows.
        is_changed = self.args.extend_vocab or self.args.add_unknown_characters or self.args.tokenizer_name
        dtype = str(self.dtype).removeprefix("torch.")
        return Origin(
            name and public_name(name), report.weights, dtype, [new.start, new.stop] if new and is_changed else []
        )

    def short_length(self) -> int:
        """The model's context, if this start makes it longer. Otherwise 0."""
        with self._explain_errors():
            return self._config_and_short_length()[1]

    def lora_defaults(self, model: PreTrainedModel) -> Json:
        """Values for the flags, where the usual ones do not suit the model."""
        return {"lora_dropout": 0.0} if self.checkpoint is None and has_fused_experts(model) else {}

    def with_lora(self, model: PreTrainedModel, report: LoadReport) -> PreTrainedModel:
        args = self.args
        flags = args.lora_r, args.lora_alpha, args.lora_dropout, args.lora_target_modules
        lora = LoraSettings(*flags, self.auto_class is AutoModelForCausalLM)
        with honour_zero3_init_flag(args):
            return add_lora(
                model, str(args.model_name_or_path), lora, report.new_ids, report.fresh, self._stored_adapter()
            )

    def empty(self) -> PreTrainedModel:
        """On the meta device."""
        with self._explain_errors():
            config, options = self._config(), self.options()
            self._check_quantization(config)
            if self.args.plan_gpus:  # Its kernels need not be installed here.
                options.pop("attn_implementation", None)
            if self.args.model_name_or_path:
                set_vocab_size(config, max(vocab_size(config), len(self.tokenizer)))
            with without_zero3_init(), torch.device("meta"), torch.random.fork_rng([]):
                return self.loader(config).from_config(config, dtype=self.dtype, **options)

    def loader(self, config: PreTrainedConfig) -> ModelLoader:
        """A checkpoint of a multimodal model may hold its language model alone."""
        stored_type = self._stored_config().get("model_type", config.model_type)
        loads_all = self.args.model_name_or_path and stored_type == config.model_type
        return with_every_part(self.auto_class, config) if loads_all else self.auto_class

    def options(self) -> Json:
        options: Json = {"attn_implementation": name} if (name := self.args.attn_implementation) else {}
        if self.auto_class.__name__.startswith("Auto"):  # False, and not None, which would ask at the terminal.
            options["trust_remote_code"] = self.args.trust_remote_code
        return options

    def own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The starting model's, or else the one that the run has extended."""
        args = self.args
        return _tokenizer_of(args.model_name_or_path, args) or _extended_tokenizer(args)

    @property
    def compute_dtype(self) -> torch.dtype:
        return _DTYPES[precision_of(self.args)]

    @property
    def dtype(self) -> torch.dtype:
        """That of the loaded weights. Under LoRA they are frozen, and need no more bits than they compute in."""
        if self.checkpoint is not None:
            origin = self.checkpoint.metadata.origin
            return getattr(torch, origin.dtype) if origin else torch.float32
        return self.compute_dtype if self.args.use_peft else torch.float32

    def _stored_config(self) -> Json:
        path = self.checkpoint and self.checkpoint.path / "config.json"
        return read_json(path) if path and path.exists() else {}

    def _stored_adapter(self) -> StoredAdapter | None:
        """None also for a dry run of a remote checkpoint, which fetches no tensors."""
        folder = self.checkpoint and self.checkpoint.path
        if not (folder and (folder / ADAPTER_CONFIG).exists() and any(folder.rglob("*.safetensors"))):
            return None
        return StoredAdapter(read_json(folder / ADAPTER_CONFIG), tensor_readers(folder).keys())

    def _planned(self) -> LoadReport:
        """A dry run loads no weights, and knows only the new tokens."""
        name = self.args.model_name_or_path
        rows = vocab_size(load_config(name, self.args.trust_remote_code)) if name else len(self.tokenizer)
        return LoadReport(new_ids=range(rows, len(self.tokenizer)))

    def _full(self) -> tuple[PreTrainedModel, LoadReport]:
        args = self.args
        with self._explain_errors():
            config, options = self._config(), self.options() | {"dtype": self.dtype}
            if not args.model_name_or_path:
                model = self.auto_class.from_config(config, **options)
                if args.init == "shaped" and self.checkpoint is None:
                    initialize(model)
                return model, LoadReport()
            self._check_quantization(config)
            if "legacy" in self._stored_config():
                config.legacy = self._stored_config()["legacy"]
            elif "legacy=" not in (args.config_overrides or ""):
                choose_stored_head(config, args.model_name_or_path)
            if args.load_in_4bit and not quantization_of(config):
                options["quantization_config"] = four_bits(self.dtype)
            if args.load_in_4bit or uses_bitsandbytes(config):
                options["device_map"] = {"": args.device}
            model, fresh = load_pretrained(self.loader(config), args.model_name_or_path, config, options)
        if getattr(model, "is_quantized", False) and not uses_bitsandbytes(model.config):
            raise InputError(
                f"{args.model_name_or_path} is quantized with {quantization_of(config)['quant_method']}, which cannot "
                "be trained or merged. Start from its unquantized weights. --use_peft --load_in_4bit saves memory."
            )
        if fresh and all(weight.name in fresh for weight in weights_of(model) if weight.role == Role.MATRIX):
            raise InputError(
                f"{args.model_name_or_path} holds none of the layers of {class_name(model)}. Use the recipe that "
                "suits it. For its architecture with fresh weights, name it with --config_name."
            )
        if names := sorted(fresh & dict(model.named_parameters()).keys()):
            logger.warning("%s lacks %s. They start fresh.", args.model_name_or_path, first_few(names, 4))
        save_every_tensor(model)
        weights = weights_digest(model, fresh, self.dtype)
        new_ids = grow_embeddings(model, self.tokenizer, args)
        return model, LoadReport(weights, new_ids, frozenset(fresh))

    def _check_quantization(self, config: PreTrainedConfig) -> None:
        args, name, topology = self.args, self.args.model_name_or_path, Topology.of(self.args)
        is_stored = name and uses_bitsandbytes(config) and adapter_folder(name) is None
        if is_stored and not args.use_peft:
            raise InputError(f"{name} has quantized weights, which cannot train. Add --use_peft, to train adapters.")
        if (is_stored or args.load_in_4bit) and (topology.is_fsdp or topology.is_deepspeed):
            raise InputError("Quantized weights need one process or DDP. Launch it so, or start from 16-bit weights.")

    def _config(self) -> PreTrainedConfig:
        return self._config_and_short_length()[0]

    def _config_and_short_length(self) -> tuple[PreTrainedConfig, int]:
        args, name = self.args, self.args.model_name_or_path or self.args.config_name
        config = load_config(name, args.trust_remote_code) if name else self.own_config()
        published = copy.deepcopy(config)
        if args.dropout is not None:
            set_dropout(config, args.dropout)
        apply_overrides(config, args.config_overrides)
        if not args.model_name_or_path:
            vars(config).pop("quantization_config", None)
            fit_to_tokenizer(config, self.tokenizer, self._vocabulary_rows())
            apply_overrides(config, args.config_overrides)  # The init follows the new width, and may be overridden too.
        return config, fit_context(config, published, args, self.checkpoint, self.given)

    def _vocabulary_rows(self) -> int:
        """Tensor cores want a multiple of 64. A checkpoint keeps its size on any device."""
        size, rounded = len(self.tokenizer), ceil_div(len(self.tokenizer), 64) * 64
        if stored := self._stored_config():
            return rounded if stored.get("vocab_size") == rounded else size
        return rounded if self.args.device.type == "cuda" or self.args.plan_gpus else size

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except DAMAGED_WEIGHTS as error:
            raise damaged_weights(self.args.model_name_or_path, error) from error
        except (OSError, ValueError, ImportError, RuntimeError, StrictDataclassError) as error:
            name = self.args.model_name_or_path or self.args.config_name or "the model"
            given = " and ".join(f"--{flag}" for flag in _MODEL_FLAGS if getattr(self.args, flag))
            advice = f"Check {given}." if given else "Give a Hub id or a folder of a model that suits this recipe."
            reason = first_line(error.__cause__ or error if isinstance(error, StrictDataclassError) else error)
            raise InputError(f"Cannot load {name!r} with {self.auto_class.__name__}: {reason} {advice}") from error


def grow_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: RecipeArguments) -> range:
    """Add rows for the tokens that the model does not know. Returns their ids, which may be former padding rows."""
    vocabulary, rows = Vocabulary.of(tokenizer), embedding_rows(model)
    extended = args.extend_vocab or args.add_unknown_characters
    published = _tokenizer_of(args.model_name_or_path, args) if args.tokenizer_name or extended else tokenizer
    own = Vocabulary.of(published or _extended_tokenizer(args) or tokenizer)
    if published is None and len(own) > rows:
        message = "%s has no tokenizer to compare with. The first %s tokens are taken to be the ones that it knows."
        logger.warning(message, args.model_name_or_path, f"{rows:,}")
    if not args.resume_from_checkpoint:  # A stored run keeps the tokenizer that it began with.
        _check_same_ids(own, vocabulary, rows, args)
    new = range(min(len(own), rows), len(vocabulary))
    if new:
        add_rows(model, vocabulary, new.start)
        logger.info("The model has %s new tokens. Each starts from the pieces that it replaces.", f"{len(new):,}")
    return new


def _tokenizer_of(name: str | None, args: RecipeArguments) -> PreTrainedTokenizerBase | None:
    """None if `name` has no tokenizer that we can read."""
    with contextlib.suppress(InputError):
        if name and has_tokenizer(source := tokenizer_source(name)):
            tokenizer = load_tokenizer(source, args.trust_remote_code)
            return tokenizer if hasattr(tokenizer, "backend_tokenizer") else None
    return None


def _extended_tokenizer(args: RecipeArguments) -> PreTrainedTokenizerBase | None:
    """`--tokenizer_name` as it was before the run added to it."""
    return _tokenizer_of(args.tokenizer_name, args) if args.extend_vocab or args.add_unknown_characters else None


def _check_same_ids(own: Vocabulary, given: Vocabulary, rows: int, args: RecipeArguments) -> None:
    pairs = enumerate(zip(own.tokens[:rows], given.tokens, strict=False))
    if changed := [index for index, (before, now) in pairs if before and before != now]:
        first = changed[0]
        beyond = f" It also has ids beyond the model's vocabulary of {rows:,}." if len(given) > rows else ""
        raise InputError(
            f"The tokenizer {args.tokenizer_name} changes {len(changed):,} of the ids that {args.model_name_or_path} "
            f"was trained with: id {first} was {own.tokens[first]!r} and is {given.tokens[first]!r}.{beyond} Leave out "
            "--tokenizer_name, and use --extend_vocab to add tokens. For fresh weights, use --config_name."
        )
