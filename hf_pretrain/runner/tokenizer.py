"""Which tokenizer a run uses."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.pretrained import tokenizer_source
from ..data.corpus.token_files import TokenFiles
from ..errors import InputError
from ..remote.transfers import local_folder
from ..storage import cached, digest, read_json, write_json
from ..text.lots import sample_passages
from ..text.reading.documents import Documents
from ..text.tokenization.extension import extend_vocabulary
from ..text.tokenization.pipeline import drop_token_types, for_prompts, with_published_rules
from ..text.tokenization.tokenizers import Kind, load_tokenizer, train_tokenizer
from ..text.tokenization.unknown import add_unknown_characters
from ..text.tokenization.vocabulary import Vocabulary
from .corpus_size import to_learn_from
from .long_context import stored_length
from .settings.arguments import RecipeArguments
from .sources import Source, require_text

logger = logging.getLogger(__name__)

_SAMPLE_CHARS = 4_000_000  # The learner is plain Python, and keeps all of it in memory.
_MEASURED_EVERY = 50
_REPORT = "extension.json"


def choose_tokenizer(
    args: RecipeArguments,
    sources: Sequence[Source],
    checkpoint: Checkpoint | None,
    kind: Kind,
    special: Sequence[str],
    causal: bool,
) -> PreTrainedTokenizerBase:
    """The named one, else the named model's, else a prepared corpus's own, else one trained on the text.

    One that the run made itself comes from the checkpoint on resume, so it stays the same even if the text changes.
    """
    name = args.tokenizer_name or _with_tokenizer(args.config_name)
    name = name or (args.model_name_or_path and tokenizer_source(args.model_name_or_path))
    prepared = [folder for source in sources if isinstance(source, TokenFiles) for folder in source.manifests]
    if args.tokenizer_kind != "auto":
        if name or prepared:
            raise InputError("--tokenizer_kind is for a tokenizer that the run trains, and it has one. Leave it out.")
        kind = args.tokenizer_kind
    is_own = not name or args.add_unknown_characters or args.extend_vocab
    if is_own and checkpoint and (checkpoint.path / "tokenizer.json").exists():
        tokenizer = load_tokenizer(str(checkpoint.path), args.trust_remote_code)
    else:
        place = name or (
            local_folder(prepared[0] / "tokenizer") if prepared else _trained(args, sources, kind, special, causal)
        )
        tokenizer = load_tokenizer(str(place), args.trust_remote_code)
        if checkpoint:
            tokenizer = _with_stored_rules(tokenizer, checkpoint.path / "tokenizer.json")
        if args.add_unknown_characters:
            add_unknown_characters(tokenizer, Documents(require_text(sources, "find unknown characters in")))
        if args.extend_vocab:
            tokenizer = _extended(tokenizer, args, sources)
    if causal:
        tokenizer = for_prompts(tokenizer, keep_start=True)
    if args.model_name_or_path:
        tokenizer.model_max_length = max(tokenizer.model_max_length, args.max_length)
    else:  # The model is ours, so the tokenizer's defaults must suit it. No id changes.
        drop_token_types(tokenizer)
        tokenizer.model_max_length = args.max_length
    if checkpoint and checkpoint.metadata.parent:  # A branch with shorter rows keeps its parent's context.
        tokenizer.model_max_length = max(tokenizer.model_max_length, stored_length(checkpoint.path))
    return tokenizer


def _with_stored_rules(tokenizer: PreTrainedTokenizerBase, path: Path) -> PreTrainedTokenizerBase:
    """A run goes on cutting text as it has learnt to. With other tokens it is another tokenizer, which is refused."""
    if not path.exists() or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    stored = Tokenizer.from_file(str(path))
    return with_published_rules(tokenizer, stored) if stored.get_vocab() == tokenizer.get_vocab() else tokenizer


def _extended(
    tokenizer: PreTrainedTokenizerBase, args: RecipeArguments, sources: Sequence[Source]
) -> PreTrainedTokenizerBase:
    texts = [source for source in sources if isinstance(source, Documents)]
    if not texts or len(texts) < len(sources):
        found = "token files have none" if sources else "none was given"
        raise InputError(
            f"--extend_vocab learns from the training text, and {found}. Give text as --train_file, or leave it out."
        )
    old, texts = Vocabulary.of(tokenizer), to_learn_from(texts, bool(args.streaming))

    def build(folder: Path) -> None:
        logger.info("Learning up to %s more tokens.", f"{args.extend_vocab:,}")
        passages = [passage for text in texts for passage in sample_passages(text, _SAMPLE_CHARS // len(texts))]
        if not passages:
            raise InputError(f"Found no text in {Documents(texts)}: it is empty. Check the files and --text_column.")
        aside = passages[_MEASURED_EVERY - 1 :: _MEASURED_EVERY]
        del passages[_MEASURED_EVERY - 1 :: _MEASURED_EVERY]
        count = extend_vocabulary(tokenizer, passages, args.extend_vocab)
        tokenizer.save_pretrained(folder)
        new, measured = Vocabulary(load_tokenizer(str(folder), args.trust_remote_code)), aside or passages
        if new.tokens[: len(old)] != old.tokens or len(new) != len(old) + count:
            raise InputError(
                f"--extend_vocab cannot extend a {type(tokenizer).__name__}: it changes its ids when it is loaded. "
                "Append tokens with tokenizer.add_tokens(), save it, and give it as --tokenizer_name."
            )
        before, after = (len(one.encode(measured)[0]) / sum(map(len, measured)) for one in (old, new))
        write_json(folder / _REPORT, {"count": count, "before": before, "after": after, "aside": bool(aside)})

    # The saved copy has the tokenizer's settings too, such as its chat template, so they are part of the key.
    settings = [tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.model_max_length]
    settings += [type(tokenizer).__name__, tokenizer.padding_side, tokenizer("a").data]
    inputs = [text.signature() for text in texts]
    key = digest(inputs, args.extend_vocab, _SAMPLE_CHARS, old.tokens, old.spec, settings)
    folder = cached(f"tokenizers/{key}", build)
    report = read_json(folder / _REPORT)
    logger.info(
        "Learnt %s tokens. Tokens per character: %.3f before and %.3f after, on %s.",
        f"{report['count']:,}",
        report["before"],
        report["after"],
        "training text that they were not learnt from" if report["aside"] else "the text that they were learnt from",
    )
    if report["count"] < args.extend_vocab:
        message = "--extend_vocab asks for %s tokens, and the text has only %s to learn. More varied text has more."
        logger.warning(message, f"{args.extend_vocab:,}", f"{report['count']:,}")
    return load_tokenizer(str(folder), args.trust_remote_code)


def _with_tokenizer(config_name: str | None) -> str | None:
    """A Hub repo has one. A config file, or a folder with only that, has none."""
    if config_name and Path(config_name).exists() and not Path(config_name, "tokenizer_config.json").exists():
        return None
    return config_name


def _trained(
    args: RecipeArguments, sources: Sequence[Source], kind: Kind, special: Sequence[str], causal: bool
) -> Path:
    texts = to_learn_from(require_text(sources, "train a tokenizer on"), bool(args.streaming))

    def build(folder: Path) -> None:
        logger.info("Training a tokenizer of up to %s tokens.", f"{args.vocab_size:,}")
        train_tokenizer(Documents(texts), args.vocab_size, kind, special, causal).save_pretrained(folder)

    inputs = [text.signature() for text in texts]
    return cached(
        f"tokenizers/{digest(inputs, args.vocab_size, kind, special, 'causal' if causal else 'random')}", build
    )
