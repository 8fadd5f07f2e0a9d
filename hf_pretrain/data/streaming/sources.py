"""The files of a corpus, of text or of tokens: their stretches, their size, and a sample of them."""

import abc
import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import xxhash

from ...arithmetic import ceil_div
from ...remote.paths import AnyPath, RemotePath, stamp
from ...storage import cache_deleted, cache_folder, cached, digest, read_json, write_json
from ...text.lots import is_drawn
from ...text.reading.documents import Document
from ...text.reading.files import relative_names
from ..prepare.shards import Tokenized
from .stretches import Stretch, Stretches

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Item = TypeVar("Item")
Result = TypeVar("Result")
Counts: TypeAlias = collections.Counter[str]
Encode: TypeAlias = Callable[[Sequence[Document], Counts], Tokenized]

ID_BYTES = 4  # An id counts as this many bytes of text, which is about what it stands for.
_THREADS = 16  # They mostly wait for a server.
_POINTS = 64  # The places from which a size is estimated, and a sample is drawn.
_WHOLE_STRETCH, _PROBE, _LEAST_STRETCH = 1 << 20, 1 << 18, 1 << 12  # In bytes of files.
_MEASURED = 1 << 20  # For each point.
_DEPTH, _MOST_READ = 32, 1 << 27  # A sample reads this many times its size of large files, up to that much.
_LONG_DOCUMENT = 1 << 15  # In characters or ids. A sample of books has the start of many, rather than a few whole.
_PROBED_FILES, _PROBES, _PROBE_BYTES = 256, 16, 1 << 12


class Sample(NamedTuple):
    read: dict[Stretch, int]  # How many documents were read from the start of each stretch.
    documents: list[Document]
    longest: int | None  # Each is cut to this length. None if they are the whole corpus.


class StreamSource(abc.ABC):
    """Files that can be read in stretches. `sizes` has their bytes. Any other size is in bytes of UTF-8 text."""

    is_segmented = True  # Whether what `encoder` gives marks words and sentences.

    def __init__(self, name: str, sizes: dict[AnyPath, int], settings: object) -> None:
        self.name, self.sizes, self.settings = name, sizes, settings

    @abc.abstractmethod
    def unit(self, path: AnyPath) -> int:
        """The fewest bytes of such a file that can be read on their own."""

    @abc.abstractmethod
    def read(self, stretch: Stretch, skipped: Counts) -> Iterator[Document]: ...

    @abc.abstractmethod
    def weight(self, stretch: Stretch) -> int:
        """Its size, roughly and cheaply. The order of training depends on it, so it must be the same everywhere."""

    @abc.abstractmethod
    def stored(self, stretch: Stretch) -> float:
        """The bytes that its documents take in its files. 0 if none begins in it."""

    @abc.abstractmethod
    def measure(self, stretch: Stretch, depth: int) -> float:
        """Its size, as well as about the first `depth` of it can tell."""

    @abc.abstractmethod
    def encoder(self, tokenizer: "PreTrainedTokenizerBase") -> Encode: ...

    def is_divisible(self, path: AnyPath) -> bool:
        """If not, all of the file's documents are in its first stretch."""
        return True

    def version(self, path: AnyPath) -> str | None:
        """What stands for a file's content, if that is known without reading it."""
        return path.stat().version if isinstance(path, RemotePath) else None

    def stretches(self, size: int) -> Stretches:
        return Stretches(self.sizes, size, self.unit)

    @functools.cached_property
    def names(self) -> dict[AnyPath, str]:
        """Each file's path below the folder that holds them all."""
        return dict(zip(self.sizes, relative_names(list(self.sizes)), strict=True))

    @functools.cached_property
    def pins(self) -> dict[str, str]:
        """By name, a hash that changes with the file. A local file's time would change with each copy of it."""
        probed = set(list(self.sizes)[:: ceil_div(len(self.sizes), _PROBED_FILES)])
        versions = {path: self.version(path) for path in self.sizes}
        versions |= {path: _probe(path) for path in probed if versions[path] is None and isinstance(path, Path)}
        return {self.names[path]: digest(size, versions[path])[:8] for path, size in self.sizes.items()}

    @functools.cached_property
    def cache_key(self) -> str:
        return digest(self.settings, self.pins, self._stamps)

    def check_cached(self) -> None:
        """A corpus that was prepared or downloaded is itself in the cache, and only a new start makes it again."""
        path = next(iter(self.sizes))
        if isinstance(path, Path) and path.is_relative_to(cache_folder()) and not path.exists():
            raise cache_deleted()

    def changed_file(self, stretch: Stretch) -> AnyPath | None:
        """One that is no longer as it was when `cache_key` was made."""

        def has_changed(path: AnyPath) -> bool:
            if isinstance(path, RemotePath):
                return path.has_changed()
            return not path.exists() or stamp(path) != self._stamps[self.names[path]]

        return next(filter(has_changed, stretch.files), None)

    @property
    def size(self) -> int:
        """An estimate."""
        return round(math.fsum(self._point_sizes))

    def sample(self, size: int) -> Sample:
        """About `size` of documents, or all. Each part of the corpus gives by its share of the text, whatever the seed.

        A file that can only be read from its start is read further than its share, and its documents are drawn by lot.
        """
        if self.size <= size:
            stretches = list(self.stretches(_WHOLE_STRETCH))
            read = in_threads(lambda stretch: list(self.read(stretch, Counts())), stretches)
            return Sample(dict(zip(stretches, map(len, read), strict=True)), list(itertools.chain(*read)), None)

        longest = min(size, max(size // 32, _LONG_DOCUMENT))
        step = max(2 * sum(self.sizes.values()) * size // (self.size * _POINTS), _LEAST_STRETCH)
        shares = collections.defaultdict[Stretch, list[float]](list)
        for stretch, own in zip(self._stretches_at_points(step), self._point_sizes, strict=True):
            shares[stretch].append(size * own / self.size)

        def draw(stretch: Stretch) -> tuple[int, list[Document], list[Document]]:
            share = sum(shares[stretch])
            depth = min(_DEPTH, _MOST_READ / size) if len(shares[stretch]) > 1 else 1
            read = [document[:longest] for document in first_documents(self.read(stretch, Counts()), share * depth)]
            chance = share / max(sum(map(size_of, read)), 1)
            return len(read), [document for document in read if is_drawn(document, chance)], read[:1]

        counts, drawn, firsts = zip(*in_threads(draw, shares), strict=True)
        documents = list(itertools.chain(*drawn)) or list(itertools.chain(*firsts))[:1]
        return Sample(dict(zip(shares, counts, strict=True)), documents, longest)

    def share_of(self, sample: Sample) -> float:
        """Exactly 1 only for the whole corpus."""
        return 1.0 if sample.longest is None else min(sum(map(size_of, sample.documents)) / self.size, 0.999)

    @functools.cached_property
    def _point_sizes(self) -> list[float]:
        """The files' bytes are divided into equal parts. For each, the size that the text at its middle suggests."""

        def build(path: Path) -> None:
            total = sum(self.sizes.values())
            stretches = self._stretches_at_points(total if total <= _WHOLE_STRETCH else min(total // 256, _PROBE))
            hits = collections.Counter(stretches)

            def density(stretch: Stretch) -> float:
                return self.measure(stretch, _MEASURED * hits[stretch]) / max(self.stored(stretch), 1)

            densities = dict(zip(hits, in_threads(density, hits), strict=True))
            write_json(path, [densities[stretch] * total / _POINTS for stretch in stretches])

        return read_json(cached(f"sizes/{digest(self.cache_key, _POINTS)}", build))

    def _stretches_at_points(self, step: int) -> list[Stretch]:
        """Where no document begins within `step` bytes, as in a book on one line, the stretch is wider."""
        total = sum(self.sizes.values())
        stretches = functools.cache(self.stretches)
        stretches(step := max(step, 1))  # Before the threads all ask for it.

        def at(point: int) -> Stretch:
            width = step
            while True:
                stretch = stretches(width).at(total * (2 * point + 1) // (2 * _POINTS))
                if stretch.stop is None or not self.is_divisible(stretch.files[0]):
                    return Stretch(stretch.files)
                if self.stored(stretch):
                    return stretch
                width *= 2

        return in_threads(at, range(_POINTS))

    @functools.cached_property
    def _stamps(self) -> dict[str, object]:
        return {self.names[path]: stamp(path) for path in self.sizes if path.exists()}


def size_of(document: Document) -> int:
    if not isinstance(document, str):
        return ID_BYTES * len(document)
    return len(document if document.isascii() else document.encode())


def first_documents(documents: Iterator[Document], size: float) -> list[Document]:
    """Those that begin within the first `size`."""
    taken = []
    for document in documents:
        taken.append(document)
        if (size := size - size_of(document)) <= 0:
            break
    return taken


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(function, items))
    finally:  # After a failure or a signal, the others may go on waiting for a server for minutes.
        pool.shutdown(wait=False, cancel_futures=True)


def _probe(path: Path) -> str:
    last, state = max(path.stat().st_size - _PROBE_BYTES, 0), xxhash.xxh3_64()
    with path.open("rb") as file:
        for number in range(_PROBES):
            state.update(os.pread(file.fileno(), _PROBE_BYTES, last * number // (_PROBES - 1)))
    return state.hexdigest()
