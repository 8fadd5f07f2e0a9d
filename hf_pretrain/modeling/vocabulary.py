"""Give a trained model rows for the tokens that its tokenizer has gained."""

import logging
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compat.deepspeed import gathered
from ..errors import InputError
from ..runner.settings.arguments import RecipeArguments
from ..text.tokenization.tokenizers import load_tokenizer
from ..text.tokenization.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
# Each piece weighs this much of the one before it, since the model has learnt to predict the first.
_DECAY = 0.5


def grow_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: RecipeArguments) -> range:
    """Returns the ids that are new. They may lie in rows that the model had only as padding."""
    vocabulary, rows = Vocabulary.of(tokenizer), _embedding_rows(model)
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


def add_rows(model: PreTrainedModel, vocabulary: Vocabulary, size: int) -> None:
    """Start the rows of the ids from `size` on, each from the older tokens that spell it."""
    if len(vocabulary) > _embedding_rows(model):
        devices = [model.device] if model.device.type == "cuda" else []
        with torch.random.fork_rng(devices):  # It draws rows, all of which are replaced below.
            _resize(model, len(vocabulary))
    pieces, tables = vocabulary.older_pieces(size), _token_tables(model)
    with torch.no_grad(), gathered(tables):
        for table in tables:
            average = table[:size].mean(0)
            for index, ids in enumerate(pieces, size):
                weights = _DECAY ** torch.arange(len(ids), dtype=table.dtype, device=table.device)
                table[index] = weights @ table[ids] / weights.sum() if ids else average


def _embedding_rows(model: PreTrainedModel) -> int:
    return cast(torch.nn.Embedding, model.get_input_embeddings()).num_embeddings


def _resize(model: PreTrainedModel, rows: int) -> None:
    """An encoder or a decoder may have an embedding of its own, which transformers would replace or pass over."""
    shared = model.get_input_embeddings().weight
    untied = [half for half in _halves(model) if half.get_input_embeddings().weight is not shared]
    embeddings = [half.resize_token_embeddings(rows, mean_resizing=False) for half in untied]
    model.resize_token_embeddings(rows, mean_resizing=False)
    for half, embedding in zip(untied, embeddings, strict=True):
        half.set_input_embeddings(embedding)
    for config in (model.config, *(getattr(model.config, half, None) for half in ("encoder", "decoder"))):
        if config is not None and hasattr(config, "vocab_size"):  # Else the saved model would not load.
            config.vocab_size = rows


def _halves(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else []


def _token_tables(model: PreTrainedModel) -> list[torch.Tensor]:
    """The weights and biases that have a row for each token, tied ones once."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    modules += [half.get_input_embeddings() for half in _halves(model)]
    tables = [getattr(module, name, None) for module in modules for name in ("weight", "bias")]
    if hasattr(model, "final_logits_bias"):
        tables.append(model.get_buffer("final_logits_bias")[0])
    return list({id(table): table for table in tables if table is not None}.values())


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
