"""Cached indexes of a corpus: sentence windows, and boundaries and documents for other tools' files."""

import dataclasses
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from ...errors import InputError
from ...jit import kernel
from ...storage import cached, digest
from ...text.segmentation.boundaries import DOCUMENT, BoundaryFinder
from ...text.segmentation.sentences import SENTENCE_ENDS
from ...text.tokenization.vocabulary import Vocabulary
from ..formats.arrays import DiskArray, StartsFromEnds, TokenFile, pack_levels
from .concatenated import ConcatenatedTokens

_CHUNK = 1 << 20
_MARGIN = 256  # Tokens of context on each side of a chunk, so that chunking does not change the result.


def with_boundaries(file: TokenFile, vocabulary: Vocabulary) -> TokenFile:
    """`file` with a sidecar of boundaries, found from its ids if it has none."""
    if file.boundaries is not None:
        return file

    def build(path: Path) -> None:
        concatenated, find = ConcatenatedTokens([file]), BoundaryFinder(vocabulary)
        with path.open("wb") as out:
            for start in tqdm(range(0, concatenated.length, _CHUNK), "Finding boundaries", unit="M tokens", delay=2):
                first, last = max(start - _MARGIN, 0), min(start + _CHUNK + _MARGIN, concatenated.length)
                tokens, levels = concatenated.read(first, last - first)
                if tokens.min() < 0 or tokens.max() >= len(vocabulary):
                    raise InputError(f"{file.tokens.path} holds ids beyond the vocabulary. Name its own tokenizer.")
                offsets = np.unique([0, *np.flatnonzero(levels), len(tokens)])
                out.write(pack_levels(find(tokens, offsets)[start - first :][:_CHUNK]))

    path = cached(f"boundaries/{digest(file.tokens, vocabulary.fingerprint(), SENTENCE_ENDS)}", build)
    return dataclasses.replace(file, boundaries=DiskArray.at(path, "<u1"))


def with_starts(file: TokenFile, separator: int) -> TokenFile:
    """`file` with an index of its documents, found from its end tokens if it has none."""
    if file.starts is not None:
        return file

    def build(path: Path) -> None:
        values = file.tokens.values
        with path.open("wb") as out:
            for start in range(0, len(values) - 1, _CHUNK):
                ends = np.flatnonzero(values[start : min(start + _CHUNK, len(values) - 1)] == separator)
                out.write((start + ends + 1).astype("<u8").tobytes())
            out.write(len(values).to_bytes(8, "little"))

    ends = DiskArray.at(cached(f"spans/{digest(file.tokens, separator)}", build), "<u8")
    return dataclasses.replace(file, starts=StartsFromEnds(ends))


def sentence_windows(
    concatenated: ConcatenatedTokens, capacity: int, separator: int | None, identity: object, folder: Path
) -> DiskArray:
    """(start, length) of each window, flat. `identity` must change whenever the tokens do."""
    total, end_token = concatenated.length, -1 if separator is None else separator

    def build(path: Path) -> None:
        start = 0
        with path.open("wb") as out, tqdm(desc="Indexing", total=total, unit_scale=True, delay=2) as progress:
            while start < total:
                length = min(_CHUNK + 2 * capacity, total - start)
                windows, done = _fill(*concatenated.read(start, length), capacity, end_token, start + length == total)
                windows[:, 0] += start
                out.write(windows.astype("<i8").tobytes())
                start += done
                progress.update(done)

    return DiskArray.at(cached(f"{folder}/{digest(identity, capacity, separator)}", build), "<i8")


@kernel
def _fill(tokens: np.ndarray, levels: np.ndarray, capacity: int, separator: int, last: bool) -> tuple[np.ndarray, int]:
    """Cut windows greedily: at the document's end, else the last sentence's, else the last word's, else anywhere.

    Separators are left out. Returns the windows and how many tokens they cover.
    """
    windows = np.empty((len(tokens), 2), np.int64)
    count = start = 0
    while start < len(tokens) and (last or start + capacity < len(tokens)):
        if tokens[start] == separator:
            start += 1
            continue
        end, best = start + 1, 0
        for at in range(start + 1, start + capacity + 1):
            level = DOCUMENT if at == len(tokens) or tokens[at] == separator else levels[at]
            if level >= best:
                end, best = at, level
            if level == DOCUMENT:
                break
        windows[count] = start, end - start
        count, start = count + 1, end
    return windows[:count].copy(), start
