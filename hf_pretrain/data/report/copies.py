"""Count exact and near copies from a file of sketches, in memory that does not grow with it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...arithmetic import ceil_div
from ..formats.arrays import AppendedFiles
from .sketches import BINS, EXAMPLES, SKETCH

_BLOCK = 1 << 16
_BUCKET = 1 << 18
_MAX_BUCKETS = 1024
_SAMPLE = 1 << 15
_SIMILAR_BINS = 20  # Of 32: about 60% of the 16-byte n-grams are shared.
_NUMBERED = np.dtype([("hash", "<u8", 2), ("number", "<i8")])


@dataclasses.dataclass
class Copies:
    """The duplicates in a corpus. Documents are identified by their numbers."""

    is_copy: np.ndarray  # For each document, whether an earlier one is identical. Memory-mapped.
    exact: int = 0
    commonest: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # (times, document), the most repeated.
    near: int = 0  # How many of the others resemble an earlier one. Estimated from a sample.
    pairs: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Examples of those: (earlier, later).


def blocks_of(path: Path, dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    """A file's rows in blocks, each with the number of its first row."""
    for first in range(0, path.stat().st_size // dtype.itemsize, _BLOCK):
        yield first, np.fromfile(path, dtype, _BLOCK, offset=first * dtype.itemsize)


def find_copies(sketches: Path) -> Copies:
    """Writes its own files beside `sketches`."""
    total = sketches.stat().st_size // SKETCH.itemsize
    if not total:
        return Copies(np.zeros(0, np.bool_))
    copies = Copies(np.memmap(sketches.with_name("is-copy"), np.bool_, "w+", shape=total))
    for rows in _buckets(sketches, total):
        rows = rows[np.lexsort(rows["hash"].T)]
        repeats = np.append(False, (rows["hash"][1:] == rows["hash"][:-1]).all(1))
        copies.is_copy[rows["number"][repeats]] = True
        copies.exact += int(repeats.sum())
        firsts = np.flatnonzero(~repeats)
        times = np.diff(firsts, append=len(rows))
        top = np.argsort(-times, kind="stable")[: min(EXAMPLES, int((times > 1).sum()))]
        found = zip(times[top].tolist(), rows["number"][firsts[top]].tolist(), strict=True)
        copies.commonest = sorted([*copies.commonest, *found], reverse=True)[:EXAMPLES]
    _estimate_near(sketches, copies, total)
    return copies


def _buckets(sketches: Path, total: int) -> Iterator[np.ndarray]:
    """All documents with the same hash are in one bucket, in their order."""
    count, files = min(ceil_div(total, _BUCKET), _MAX_BUCKETS), AppendedFiles(sketches.parent)
    for first, block in blocks_of(sketches, SKETCH):
        rows = np.empty(len(block), _NUMBERED)
        rows["hash"], rows["number"] = block["hash"], np.arange(first, first + len(block))
        places = (rows["hash"][:, 0] % np.uint64(count)).astype(np.int64)
        parts = np.split(rows[np.argsort(places, kind="stable")], np.bincount(places, minlength=count).cumsum()[:-1])
        for place, part in enumerate(parts):
            if len(part):
                files.append(f"bucket-{place}", part)
    for name, size in files.sizes.items():
        yield np.fromfile(files.folder / name, _NUMBERED, size // _NUMBERED.itemsize)
        (files.folder / name).unlink()


def _estimate_near(sketches: Path, copies: Copies, total: int) -> None:
    """Compare a sample with the first document in the whole corpus that shares each of its bands of four bins."""
    distinct = total - copies.exact
    stride = np.uint64(ceil_div(distinct, _SAMPLE))
    numbers, minhashes = [], []
    for first, block in blocks_of(sketches, SKETCH):
        chosen = np.flatnonzero((block["hash"][:, 1] % stride == 0) & ~copies.is_copy[first : first + len(block)])
        numbers.append(first + chosen)
        minhashes.append(block["minhash"][chosen])
    number, sample = np.concatenate(numbers), np.concatenate(minhashes)
    if not len(sample):
        return
    keys, places = zip(*(np.unique(band, return_inverse=True) for band in sample.view("<u8").T), strict=True)
    leaders = [np.full(len(known), total) for known in keys]
    theirs = [np.zeros((len(known), BINS), np.uint16) for known in keys]
    for first, block in blocks_of(sketches, SKETCH):
        minhash = np.ascontiguousarray(block["minhash"])
        for band, values in enumerate(minhash.view("<u8").T):
            present, rows = np.unique(values, return_index=True)
            at = np.searchsorted(present, keys[band]).clip(max=len(present) - 1)
            new = (present[at] == keys[band]) & (leaders[band] == total)
            leaders[band][new], theirs[band][new] = first + rows[at[new]], minhash[rows[at[new]]]
    original = np.full(len(sample), -1)
    for band, place in enumerate(places):
        similar = (leaders[band][place] < number) & ((theirs[band][place] == sample).sum(1) >= _SIMILAR_BINS)
        original[similar] = leaders[band][place][similar]
    found = np.flatnonzero(original >= 0)
    copies.near = round(len(found) * distinct / len(sample))
    copies.pairs = list(zip(original[found[:EXAMPLES]].tolist(), number[found[:EXAMPLES]].tolist(), strict=True))
