"""Held-out text, or the documents of an era or a sample, as a small corpus in a folder of the cache."""

import array
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...text.tokenization.vocabulary import offsets_of
from ..corpus.token_corpus import TokenCorpus
from ..formats.arrays import DiskArray, pack_levels
from ..formats.megatron import index_bytes, lengths_in
from ..prepare.shards import Tokenized

TOKENS, _INDEX, _BOUNDARIES = "tokens.bin", "tokens.idx", "tokens.boundaries"


def joined(batches: Sequence[Tokenized]) -> Tokenized:
    empty = Tokenized(np.empty(0, "<u2"), np.empty(0, np.uint8), np.empty(0, np.int64), np.empty(0, np.int64))
    return Tokenized(*map(np.concatenate, zip(*batches or [empty], strict=True)))


def only(documents: Tokenized, keep: np.ndarray) -> Tokenized:
    kept = np.repeat(keep, documents.lengths)
    return Tokenized(documents.tokens[kept], documents.levels[kept], documents.lengths[keep], documents.sizes[keep])


def store(folder: Path, documents: Tokenized, is_segmented: bool) -> None:
    folder.mkdir(exist_ok=True)
    (folder / TOKENS).write_bytes(documents.tokens.tobytes())
    lengths = documents.lengths[documents.lengths > 0]
    (folder / _INDEX).write_bytes(index_bytes(lengths, documents.tokens.dtype.str))
    if is_segmented:
        (folder / _BOUNDARIES).write_bytes(pack_levels(documents.levels))


def stored_size(documents: Tokenized, row_tokens: int) -> int:
    """At most, in bytes, with an index of sentence windows. Any two of those in a document fill a row."""
    tokens, count = len(documents.tokens), len(documents.lengths)
    return documents.tokens.nbytes + tokens // 4 + 36 * count + 32 * tokens // row_tokens + 100


def open_stored(folder: Path, name: str) -> TokenCorpus | None:
    """None if it has no tokens."""
    if not (folder / TOKENS).stat().st_size:
        return None
    corpus = TokenCorpus(folder / TOKENS)
    corpus.path, corpus.index_folder = name, folder
    boundaries = DiskArray.at(folder / _BOUNDARIES, "<u1") if (folder / _BOUNDARIES).exists() else None
    offsets = offsets_of(lengths_in((folder / _INDEX).read_bytes()))
    starts = array.array("q", offsets[:-1].tobytes())  # Each row is searched for in them, far faster than on disk.
    corpus.files = [dataclasses.replace(corpus.files[0], starts=starts, boundaries=boundaries)]
    return corpus


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
