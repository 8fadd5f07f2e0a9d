"""From the data flags to corpora: prepared on first use, and found in the cache after that."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..checkpointing.metadata import Switches
from ..data.corpus.token_corpus import TokenCorpus, holds_tokens, open_corpus
from ..data.prepare.preparation import Preparation
from ..data.report.survey import report_from_ids, stored_report
from ..data.report.wording import warn_of
from ..errors import InputError
from ..interfaces import Json
from ..storage import cache_folder, cached, digest, read_json, write_json
from ..text.reading.documents import Documents, HubDataset
from ..text.reading.files import Selection, files_of, once_each
from ..text.reading.formats import format_of
from ..text.reading.records import ReadOptions
from ..text.tokenization.vocabulary import Vocabulary
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)

Source = Documents | TokenCorpus
Input = str | Path | HubDataset
_MOST_CORPORA = 16
_SURVEYED_TOKENS = 1 << 24


def python_documentation() -> Iterable[str]:
    """Paragraphs of prose from the help texts that come with Python."""
    from pydoc_data.topics import topics

    paragraphs = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in paragraphs if re.match(r"\s*[A-Z]", block) and "***" not in block)
    return dict.fromkeys(paragraph for paragraph in prose if len(paragraph) > 40)


def named_sources(
    args: RecipeArguments, built_in: Callable[[], Iterable[str]], record: Json, switches: Switches
) -> tuple[dict[str, Source], dict[str, Source]]:
    """The training and the validation data, by the names in their metrics.

    Each input is a corpus. Many inputs, as from a shell's glob, are joined: the text as one, the tokens as one.
    `record` holds a resumed run's earlier choices, and is updated with today's.
    """
    inputs: list[Input] = [*(args.train_file or []), *HubDataset.from_flags(args)]
    validation: list[Input] = [*(args.validation_file or [])]
    if not inputs and not args.trains and not validation:
        raise InputError("There is nothing to evaluate on. Give --validation_file.")
    if not inputs and args.trains:
        logger.info("No --train_file or --dataset_name was given, so the built-in text is used.")
        inputs = [_write_built_in(built_in)]
    for_training, for_validation = _selections(validation, literal=not switches.inspects_inputs)
    weighted = args.train_weights or args.temperature != 1 or args.stages or getattr(args, "languages", None)
    if not weighted and switches.inspects_inputs:
        inputs = _without_repeats(inputs, for_training)
    joins = args.max_documents or len(inputs) > _MOST_CORPORA or any(map(_is_tiny, inputs))
    separates = record.get("separate", switches.separates_corpora and not joins)
    record["separate"] = bool(weighted or len(inputs) < 2 or separates)

    separate = inputs if record["separate"] else []
    together = [] if separate else open_sources(inputs, args, for_training)
    joined = {"text" if isinstance(one, Documents) else "tokens": one for one in together}
    names = _choose_names([*separate, *validation], record, taken=set(joined))
    training = {name: open_sources([one], args, for_training)[0] for name, one in zip(names, separate, strict=False)}
    named = zip(names[len(separate) :], validation, strict=True)
    return joined | training, {name: open_sources([one], args, for_validation)[0] for name, one in named}


def _selections(validation: Sequence[Input], literal: bool) -> tuple[Selection, Selection]:
    """Of a folder or a glob, training takes the train split without the validation files."""
    held_out = Selection("validation", literal=literal)
    files = (path for name in validation if not isinstance(name, HubDataset) for path in files_of(name, held_out))
    return Selection(without={path.resolve() for path in files}, literal=literal), held_out


def _without_repeats(inputs: Sequence[Input], selection: Selection) -> list[Input]:
    """A shell's glob may name a file twice, or name the validation file."""
    files = {one: Path(one).expanduser() for one in inputs if not isinstance(one, HubDataset)}
    kept = dict.fromkeys(once_each(files.values(), selection), True)
    once = [one for one in inputs if isinstance(one, HubDataset) or kept.pop(files[one], False)]
    rest = [one for one in once if isinstance(one, HubDataset) or files[one].resolve() not in selection.without]
    if rest and len(rest) < len(once):
        logger.info("Leaving %d validation file(s) out of --train_file.", len(once) - len(rest))
    return rest or once


def _choose_names(inputs: Sequence[Input], record: Json, taken: set[str]) -> list[str]:
    """The file's or folder's name without suffixes, and with a number if that is taken. A resume keeps each name."""
    names = (one.name if isinstance(one, HubDataset) else one for one in inputs)
    paths = [Path(os.path.abspath(os.path.expanduser(name))) for name in names]
    keys = [digest(str(path), paths[:number].count(path)) for number, path in enumerate(paths)]
    known = {key: name for key, name in record.get("names", {}).items() if key in keys}
    for key, path in zip(keys, paths, strict=True):
        stem = next(part for part in reversed(path.parts) if not re.search(r"[*?]", part))
        stem = re.sub(r"[^\w-]+", "_", stem.lstrip(".").partition(".")[0]).strip("_") or "corpus"
        numbered = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
        known.setdefault(key, next(name for name in numbered if name not in taken and name not in known.values()))
    record["names"] = known
    return [known[key] for key in keys]


def _is_tiny(name: Input) -> bool:
    """Too small to give both training and held-out rows."""
    return not isinstance(name, HubDataset) and Path(name).is_file() and Path(name).stat().st_size < 1000


def open_sources(names: Sequence[Input], args: RecipeArguments, selection: Selection) -> list[Source]:
    def is_tokens(name: str | Path) -> bool:
        return holds_tokens(name, selection) or bool(args.dtype and Path(name).is_file() and not format_of(Path(name)))

    tokens = [name for name in names if not isinstance(name, HubDataset) and is_tokens(name)]
    if tokens and args.max_documents:
        raise InputError(f"--max_documents caps text, and {tokens[0]} holds tokens. Use --max_tokens instead.")
    as_tokens, options = set(tokens), ReadOptions.from_flags(args, selection.literal)
    text = [name for name in names if name not in as_tokens]
    sources: list[Source] = [Documents(text, options, selection)] if text else []
    return sources + ([open_corpus(tokens, args.dtype, selection)] if tokens else [])


def as_corpus(
    source: Source, tokenizer: PreTrainedTokenizerBase, switches: Switches, deduplicate: bool = False
) -> TokenCorpus:
    if isinstance(source, TokenCorpus):
        report = stored_report(source) or _report_on_the_start(source, tokenizer)
        if deduplicate and not report.get("deduplicated"):
            raise InputError(
                f"--deduplicate works on text, and {source_names(source)[0]} is tokenized already. Leave the flag out, "
                "or prepare the text again with it."
            )
        paths = " ".join(map(str, source.path[:3])) if isinstance(source.path, list) else source.path
        warn_of(paths, report, paths)
        return source
    preparation = Preparation(source, tokenizer, deduplicate=deduplicate)
    # The signature covers the tokens and a sample of ids. Two tokenizers can agree on those, and differ in a rule.
    rules = f"-{digest(preparation.vocabulary.spec)}" if switches.follows_tokenizer_file else ""
    folder = cache_folder() / "corpora" / f"{preparation.signature}{rules}"
    preparation.write(folder)
    corpus = TokenCorpus(folder)
    corpus.path = str(source)  # What messages should call it.
    return corpus


def _report_on_the_start(corpus: TokenCorpus, tokenizer: PreTrainedTokenizerBase) -> Json:
    vocabulary = Vocabulary.of(tokenizer)
    corpus.check_tokenizer(vocabulary)

    def build(path: Path) -> None:
        write_json(path, report_from_ids(corpus, tokenizer, _SURVEYED_TOKENS))

    return read_json(cached(f"reports/{digest(corpus.fingerprint, vocabulary.fingerprint())}", build))


def source_names(source: Source) -> list[str]:
    if isinstance(source, Documents):
        return source.names
    prepared = [name for manifest in source.manifests.values() for name in manifest["sources"]]
    return prepared + [Path(file.tokens.path).name for file in source.files if file.format != "hf_pretrain"]


def require_text(sources: Sequence[Source], purpose: str) -> list[Documents]:
    texts = [source for source in sources if isinstance(source, Documents)]
    if len(texts) < len(sources):
        raise InputError(f"Token files have no text to {purpose}. Name their tokenizer with --tokenizer_name.")
    return texts


def _write_built_in(texts: Callable[[], Iterable[str]]) -> Path:
    content = "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in texts()).encode()
    name = f"built-in/{hashlib.sha256(content).hexdigest()[:16]}/{texts.__name__}.jsonl"
    return cached(name, lambda path: path.write_bytes(content))
