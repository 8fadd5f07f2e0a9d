"""From the data flags to named sources of text or tokens. None of their content is read here."""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..data.corpus.token_files import TokenFiles, holds_tokens
from ..distributed.collectives import on_main
from ..errors import InputError
from ..interfaces import Json
from ..remote.paths import AnyPath, Listing, RemotePath, as_path, is_url
from ..storage import cached, digest
from ..text.reading.documents import Documents
from ..text.reading.files import Selection, files_of, once_each, resolved
from ..text.reading.formats import format_of
from ..text.reading.hub_datasets import HubDataset
from ..text.reading.records import ReadOptions
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)

Source = Documents | TokenFiles
Input = str | AnyPath | HubDataset
_MOST_CORPORA = 16


def python_documentation() -> Iterable[str]:
    """Paragraphs of prose from the help texts that come with Python."""
    from pydoc_data.topics import topics

    paragraphs = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in paragraphs if re.match(r"\s*[A-Z]", block) and "***" not in block)
    return dict.fromkeys(paragraph for paragraph in prose if len(paragraph) > 40)


def named_sources(
    args: RecipeArguments, built_in: Callable[[], Iterable[str]], record: Json
) -> tuple[dict[str, Source], dict[str, Source]]:
    """The training and the validation data, by the names in their metrics.

    Each input is a corpus. Many inputs, as from a shell's glob, are joined: the text as one, the tokens as one.
    `record` holds a resumed run's earlier choices, and is updated with today's.
    """
    files, validation = ([_opened(name, args) for name in own or []] for own in (args.train_file, args.validation_file))
    inputs: list[Input] = [*files, *(_pinned(one, record) for one in HubDataset.from_flags(args))]
    if not inputs and not args.trains and not validation:
        raise InputError("There is nothing to evaluate on. Give --validation_file.")
    if not inputs and args.trains:
        logger.info("No --train_file or --dataset_name was given, so the built-in text is used.")
        inputs = [_write_built_in(built_in)]
    for_training, for_validation = _selections(validation)
    has_languages = len(getattr(args, "languages", None) or []) > 1
    weighted = args.train_weights or args.temperature != 1 or args.stages or has_languages
    if not weighted:
        inputs = _without_repeats(inputs, for_training)
    joins = record.get("pooled") or args.max_documents or len(inputs) > _MOST_CORPORA or any(map(_is_tiny, inputs))
    separates = record.get("separate", not joins)
    record["separate"] = bool(weighted or len(inputs) < 2 or separates)

    separate = inputs if record["separate"] else []
    together = [] if separate else open_sources(inputs, args, for_training)
    joined = {"text" if isinstance(one, Documents) else "tokens": one for one in together}
    names = _choose_names([*separate, *validation], record, taken=set(joined))
    training = {name: open_sources([one], args, for_training)[0] for name, one in zip(names, separate, strict=False)}
    named = zip(names[len(separate) :], validation, strict=True)
    return joined | training, {name: open_sources([one], args, for_validation)[0] for name, one in named}


def _opened(name: str, args: RecipeArguments) -> str | AnyPath:
    """A URL is listed once, for all that follows. The Hub counts the requests of all ranks, so only one asks it."""
    if not name.startswith("hf://"):
        return as_path(name, args.hub_token) if is_url(name) else name

    def listed() -> tuple[RemotePath, Listing]:
        path = as_path(name, args.hub_token)
        assert isinstance(path, RemotePath)
        for match in path.matches():
            list(match.iterdir())
        return path, path.store.listing

    path, listing = on_main(listed)
    path.store.listing = listing
    return path


def _pinned(dataset: HubDataset, record: Json) -> HubDataset:
    """A resume reads the commit that the run began with, unless the flags now name another revision."""
    asked, (before, commit) = [dataset.name, dataset.revision], record.get("dataset", [None, None])
    revision = commit if before == asked and commit else dataset.revision
    dataset = dataclasses.replace(dataset, revision=revision)
    if not os.path.exists(dataset.name):
        dataset = on_main(dataset.listed)
    if dataset.commit:
        record["dataset"] = [asked, dataset.commit]
        logger.info("Reading %s at commit %s.", dataset, dataset.commit)
    return dataset


def _selections(validation: Sequence[str | AnyPath]) -> tuple[Selection, Selection]:
    """Of a folder or a glob, training takes the train split without the validation files."""
    held_out = Selection("validation")
    without = {resolved(path) for name in validation for path in files_of(name, held_out)}
    return Selection("train", without), held_out


def _without_repeats(inputs: Sequence[Input], selection: Selection) -> list[Input]:
    """A shell's glob may name a file twice, or name the validation file."""
    files = {one: as_path(one) for one in inputs if not isinstance(one, HubDataset)}
    kept = dict.fromkeys(once_each(files.values()), True)
    once = [one for one in inputs if isinstance(one, HubDataset) or kept.pop(files[one], False)]
    rest = [one for one in once if isinstance(one, HubDataset) or resolved(files[one]) not in selection.without]
    if rest and len(rest) < len(once):
        logger.info("Leaving %d validation file(s) out of --train_file.", len(once) - len(rest))
    return rest or once


def _choose_names(inputs: Sequence[Input], record: Json, taken: set[str]) -> list[str]:
    """The file's or folder's name without suffixes, and with a number if that is taken. A resume keeps each name."""
    names = (
        one.name if isinstance(one, HubDataset) else one.store.url if isinstance(one, RemotePath) else one
        for one in inputs
    )
    paths = [Path(name if is_url(name) else os.path.abspath(os.path.expanduser(name))) for name in names]
    repeats = collections.defaultdict[Path, Iterator[int]](itertools.count)
    keys = [digest(str(path), next(repeats[path])) for path in paths]
    stored = record.get("names", {})
    known = {key: stored[key] for key in keys if key in stored}
    taken, numbers = (
        taken | set(known.values()),
        collections.defaultdict[str, Iterator[int]](lambda: itertools.count(1)),
    )
    for key, path in zip(keys, paths, strict=True):
        if key not in known:
            stem = next(part for part in reversed(path.parts) if not re.search(r"[*?]", part))
            stem = re.sub(r"[^\w-]+", "_", stem.lstrip(".").partition(".")[0]).strip("_") or "corpus"
            numbered = (stem if number == 1 else f"{stem}_{number}" for number in numbers[stem])
            taken.add(known.setdefault(key, next(name for name in numbered if name not in taken)))
    record["names"] = known
    return [known[key] for key in keys]


def _is_tiny(name: Input) -> bool:
    """Too small to give both training and held-out rows."""
    return not isinstance(name, HubDataset) and as_path(name).is_file() and as_path(name).stat().st_size < 1000


def open_sources(names: Sequence[Input], args: RecipeArguments, selection: Selection) -> list[Source]:
    def is_tokens(path: AnyPath) -> bool:
        return holds_tokens(path) or bool(args.dtype and path.is_file() and not format_of(path))

    tokens = [name for name in names if not isinstance(name, HubDataset) and is_tokens(as_path(name))]
    if tokens and args.max_documents:
        raise InputError(f"--max_documents caps text, and {tokens[0]} holds tokens. Use --max_tokens instead.")
    as_tokens = set(tokens)
    text = [name for name in names if name not in as_tokens]
    sources: list[Source] = [Documents(text, ReadOptions.from_flags(args), selection)] if text else []
    return sources + ([TokenFiles(tokens, args.dtype, selection)] if tokens else [])


def source_names(source: Source) -> list[str]:
    return source.names if isinstance(source, Documents) else source.source_names


def require_text(sources: Sequence[Source], purpose: str) -> list[Documents]:
    texts = [source for source in sources if isinstance(source, Documents)]
    if len(texts) < len(sources):
        raise InputError(f"Token files have no text to {purpose}. Name their tokenizer with --tokenizer_name.")
    return texts


def _write_built_in(texts: Callable[[], Iterable[str]]) -> Path:
    content = "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in texts()).encode()
    name = f"built-in/{hashlib.sha256(content).hexdigest()[:16]}/{texts.__name__}.jsonl"
    return cached(name, lambda path: path.write_bytes(content))
