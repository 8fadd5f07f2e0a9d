"""Tell the splits of a dataset from files whose titles merely have a word such as "train" or "test" in them."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .formats import format_of, unpacked

_WORDS = {
    "train": "train training trainset 训练集 訓練集",
    "validation": "val valid validation validationset valset dev devset eval heldout holdout 验证集 驗證集",
    "test": "test testing testset testa testb 测试集 測試集",
}
_SPLITS = {word: split for split, words in _WORDS.items() for word in words.split()}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_SEPARATOR = re.compile(r"[\W_]+")
_CAMEL = re.compile("(?<=[a-z])(?=[A-Z][a-z])")
_FILLERS = {"", "of", "data", "dataset", "set", "split", "part", "shard", "chunk"}


class _Name(NamedTuple):
    """A file's or a folder's name that may be a split's, with the words around the split's own."""

    split: str
    before: tuple[str, ...]
    after: tuple[str, ...]  # Without shard numbers, versions and hashes.
    is_page: bool  # Articles and manuals are stored like this too.
    is_terse: bool  # As wiki_valid, which no title is like.


def splits_of(paths: Sequence[str]) -> list[str | None]:
    """Each file's split, if it has one. The `paths` are relative to the folder that holds them all.

    A name counts only beside one of another split that is built alike, as wiki.train.raw and wiki.test.raw.
    """
    names = [list(_names_in(Path(_CAMEL.sub("_", path).lower()))) for path in paths]
    # how-to-train.txt and how-to-test.txt are among many other pages. And a manual has more folders than these.
    is_manual = any(not own and "/" in path and path.endswith(".md") for path, own in zip(paths, names, strict=True))
    if 2 * sum(map(bool, names)) <= len(paths) or is_manual:
        names = [[name for name in own if not name.is_page] for own in names]
    distinct = {name for own in names for name in own}
    by_start = collections.defaultdict[tuple[str, ...], list[_Name]](list)
    for name in distinct:
        by_start[name.before].append(name)
    paired = {one for one in distinct if any(_are_siblings(one, other) for other in by_start[one.before])}
    # Names need not be alike if they are terse, as train_zh.txt and wiki_valid.txt are.
    terse = {name for name in distinct if name.is_terse}
    if paired or len({name.split == "train" for name in terse}) > 1:
        paired |= terse
    return [next((name.split for name in own if name in paired), None) for own in names]


def _are_siblings(one: _Name, other: _Name) -> bool:
    """Tables may also differ as train.tsv and dev_matched.tsv do. Pages may not: dev-setup.txt is no split."""
    is_variant = not (one.after and other.after) and not (one.is_page or other.is_page)
    return one.split != other.split and (one.after == other.after or is_variant)


def _names_in(path: Path) -> Iterator[_Name]:
    file = unpacked(path)
    is_markdown = file.suffix == ".md"
    stem = file.name if file.suffix[1:] in _SPLITS else file.name.removesuffix(file.suffix)  # As in childes.train.
    for part in path.parts[:-1] if is_markdown else [*path.parts[:-1], stem]:
        for found in _SPLIT.finditer(part):
            before = tuple(word for word in _SEPARATOR.split(part[: found.start()]) if word)
            rest = _SEPARATOR.split(part[found.end() :])
            after = tuple(word for word in rest if word not in _FILLERS and not re.search(r"\d", word))
            has_words = bool(before or after)
            is_title = has_words and " " in part
            is_topic = is_markdown and found[1].endswith("ing")  # A manual's training/ and testing/.
            if not (is_title or is_topic):
                is_page = is_markdown or (has_words and format_of(path) == "text")
                is_terse = len(before + after) <= 1 and not (has_words and ("-" in part or is_markdown))
                yield _Name(_SPLITS[found[1]], before, after, is_page, is_terse)
