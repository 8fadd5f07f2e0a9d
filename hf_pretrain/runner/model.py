"""Build a model from a size, a config or pretrained weights, and record where its weights came from."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
import xxhash
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..arithmetic import ceil_div
from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.metadata import Origin
from ..checkpointing.pretrained import load_config, load_pretrained
from ..compat.deepspeed import honour_zero3_init_flag, without_zero3_init
from ..errors import InputError, first_line
from ..interfaces import Json, ModelLoader
from ..modeling.config import apply_overrides, fit_to_tokenizer, set_dropout
from ..modeling.init import initialize
from ..modeling.lora import add_lora
from ..modeling.sharding import build_model
from ..modeling.token_ids import sub_configs
from ..modeling.vocabulary import add_rows, embedding_rows
from ..storage import digest, read_json
from ..text.tokenization.tokenizers import load_tokenizer
from ..text.tokenization.vocabulary import Vocabulary
from .settings.arguments import RecipeArguments
from .settings.stored import recorded_settings

logger = logging.getLogger(__name__)

_MODEL_FLAGS = ("attn_implementation", "config_overrides")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_SAMPLED_VALUES = 1024


@dataclasses.dataclass(frozen=True)
class ModelBuilder:
    """`own_config` gives the architecture if the flags name none."""

    args: RecipeArguments
    auto_class: ModelLoader
    tokenizer: PreTrainedTokenizerBase
    own_config: Callable[[], PreTrainedConfig]
    checkpoint: Checkpoint | None

    def build(self) -> tuple[PreTrainedModel, str | None]:
        """The model to train, and a digest of its weights if they were loaded. A dry run gets only its shapes."""
        args = self.args
        model, (weights, new_ids) = (self.empty(), (None, range(0))) if args.dry_run else build_model(self._full, args)
        if args.use_peft:
            lora = args.lora_r, args.lora_alpha, args.lora_dropout, args.lora_target_modules
            with honour_zero3_init_flag(args):
                model = add_lora(model, str(args.model_name_or_path), *lora, new_ids)
        return model, weights

    def empty(self) -> PreTrainedModel:
        """On the meta device."""
        with self._explain_errors():
            config, options = self._config(), self._options()
            if self.args.plan_gpus:  # Its kernels need not be installed here.
                options.pop("attn_implementation", None)
            for part in (config, *sub_configs(config)) if self.args.model_name_or_path else ():
                part.vocab_size = max(getattr(part, "vocab_size", 0), len(self.tokenizer))
            with without_zero3_init(), torch.device("meta"), torch.random.fork_rng([]):
                return self.auto_class.from_config(config, dtype=torch.float32, **options)

    def _full(self) -> tuple[PreTrainedModel, tuple[str | None, range]]:
        args = self.args
        with self._explain_errors():
            if not args.model_name_or_path:
                model = self.auto_class.from_config(self._config(), dtype=torch.float32, **self._options())
                if args.init == "shaped" and self.checkpoint is None:
                    initialize(model)
                return model, (None, range(0))
            model, missing = load_pretrained(self.auto_class, args.model_name_or_path, self._config(), self._options())
        return model, (weights_digest(model, skipped=missing), grow_embeddings(model, self.tokenizer, args))

    def _config(self) -> PreTrainedConfig:
        args, name = self.args, self.args.model_name_or_path or self.args.config_name
        config = load_config(name, args.trust_remote_code) if name else self.own_config()
        if args.dropout is not None:
            set_dropout(config, args.dropout)
        apply_overrides(config, args.config_overrides)
        if not args.model_name_or_path:
            fit_to_tokenizer(config, self.tokenizer, self._vocabulary_rows())
            apply_overrides(config, args.config_overrides)  # The init follows the new width, and may be overridden too.
        return config

    def _options(self) -> Json:
        options: Json = {"attn_implementation": name} if (name := self.args.attn_implementation) else {}
        if self.auto_class.__name__.startswith("Auto"):  # False, and not None, which would ask at the terminal.
            options["trust_remote_code"] = self.args.trust_remote_code
        return options

    def _vocabulary_rows(self) -> int:
        """Tensor cores want a multiple of 64. A checkpoint keeps its size on any device."""
        size, rounded = len(self.tokenizer), ceil_div(len(self.tokenizer), 64) * 64
        if self.checkpoint and (path := self.checkpoint.path / "config.json").exists():
            return rounded if read_json(path).get("vocab_size") == rounded else size
        return rounded if self.args.device.type == "cuda" or self.args.plan_gpus else size

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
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
    own = _vocabulary_of(args.model_name_or_path, args) if args.tokenizer_name or extended else vocabulary
    if own is None:
        own = (extended and _vocabulary_of(args.tokenizer_name, args)) or vocabulary
        if len(own) > rows:
            message = "%s has no tokenizer to compare with. The first %s tokens are taken to be the ones that it knows."
            logger.warning(message, args.model_name_or_path, f"{rows:,}")
    if not args.resume_from_checkpoint:  # A stored run keeps the tokenizer that it began with.
        _check_same_ids(own, vocabulary, rows, args)
    new = range(min(len(own), rows), len(vocabulary))
    if new:
        add_rows(model, vocabulary, new.start)
        logger.info("The model has %s new tokens. Each starts from the pieces that it replaces.", f"{len(new):,}")
    return new


def _vocabulary_of(name: str | None, args: RecipeArguments) -> Vocabulary | None:
    """None if `name` has no tokenizer that we can read."""
    if not name or (Path(name).is_dir() and not any(any(Path(name).glob(files)) for files in _TOKENIZER_FILES)):
        return None
    try:
        return Vocabulary(load_tokenizer(name, args.trust_remote_code))
    except InputError:
        return None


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


def weights_digest(model: torch.nn.Module, skipped: Collection[str]) -> str | None:
    """A hash of some values of each loaded parameter, whatever its name. None if ZeRO-3 has partitioned them."""
    hashes = []
    for name, parameter in model.named_parameters():
        if not parameter.numel():
            return None
        if name not in skipped:
            values = parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED_VALUES, 1)]
            hashes.append(xxhash.xxh3_64_hexdigest(values.float().cpu().numpy().tobytes()))
    return digest(sorted(hashes))


def checked_origin(args: RecipeArguments, weights: str | None, checkpoint: Checkpoint | None) -> Origin:
    """A checkpoint that began from other weights is refused, since it would replace these."""
    name = args.model_name_or_path
    origin = Origin(name and (Path(name).resolve().name if os.path.exists(name) else name), weights)
    if checkpoint is None:
        return origin
    stored, folder = checkpoint.metadata.origin, checkpoint.path.resolve().parent
    is_own = name and Path(name).resolve().parent == folder and Path(name).name.startswith("checkpoint-")
    if is_own and not args.use_peft:
        return stored or origin  # The run's own checkpoint stands in for weights that are gone.
    if stored is None:  # Only the settings name the model, and its folder may have been moved since.
        before = recorded_settings(checkpoint).get("model_name_or_path", name)
        moved = before and name and os.path.exists(name) and not os.path.exists(before)
        same = before == name or moved or (before and name and Path(before).resolve() == Path(name).resolve())
        stored = origin if same else Origin(before, None)
    else:
        same = stored.weights == weights if stored.weights and weights else stored.name == origin.name
    if not same:
        before, now = (f"the weights of {one.name}" if one.name else "fresh weights" for one in (stored, origin))
        raise InputError(
            f"{checkpoint.path} began from {before}, and this command starts from {'others: ' * (before == now)}{now}. "
            "To start a new run, choose another --output_dir. To resume, name the model that it began from."
        )
    return stored
