"""Find a streamed corpus's held-out documents again, also after its files have changed."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...interfaces import Json
from ...storage import pack_numbers, unpack_numbers
from ...text.lots import lot_of
from ...text.reading.documents import Document
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import document_offsets
from ..held_out.record import HeldOut
from ..held_out.stored import joined
from ..held_out.whole import found_in
from ..prepare.batches import batches_of
from ..prepare.shards import Tokenized
from .sources import Counts, Encode, StreamSource, in_threads
from .stretches import Stretch, Stretches

logger = logging.getLogger(__name__)

_NEARBY = 1000  # In a file that has changed, this many more documents are read at each place.
_STRETCH = 1 << 20


class Place(NamedTuple):
    """The first `documents` of a stretch, which goes from the `first` file to the `last`."""

    first: str
    last: str
    start: int
    stop: int | None
    documents: int


def place_of(source: StreamSource, stretch: Stretch, documents: int) -> Place:
    return Place(source.names[stretch.files[0]], source.names[stretch.files[-1]], *stretch[1:], documents)


class HeldOutSearch:
    """A record's `where` has the `places` to read, and the `longest` that a document may be before it is cut.

    Its `lots` tell the documents before they are tokenized, which is many times slower than reading. A record of an
    earlier release gains them here.
    """

    def __init__(self, source: StreamSource, encode: Encode, held_out: HeldOut, separator: int | None) -> None:
        self._source = source
        self._encode = encode
        self._held_out = held_out
        self._separator = separator
        self._longest = held_out.where.get("longest")
        self._lots = set(unpack_numbers(held_out.where["lots"]).tolist()) if "lots" in held_out.where else None
        self._wanted = list(dict.fromkeys(held_out.documents.tolist()))
        self._found: dict[int, Tokenized] = {}
        self._found_lots: list[int] = []
        self._counts: dict[Stretch, int] = {}

    @property
    def documents(self) -> Tokenized:
        return joined([self._found[one] for one in self._wanted if one in self._found])

    @property
    def where(self) -> Json:
        places = [place_of(self._source, stretch, count) for stretch, count in self._counts.items()]
        return {"places": places, "longest": self._longest, "lots": pack_numbers(np.array(self._found_lots))}

    def revisit(self, has_changed: bool) -> None:
        """Read the recorded places."""
        paths = list(self._source.sizes)
        numbers = {name: number for number, name in enumerate(self._source.names.values())}

        def read(place: Place) -> tuple[Stretch, list[tuple[int, Document]]] | None:
            number = numbers.get(place.first, 0 if len(paths) == 1 else None)  # A single file may have a new name.
            if number is None or place.start > self._source.sizes[paths[number]]:
                return None
            files = paths[number : max(numbers.get(place.last, 0), number) + 1]
            stretch = Stretch(tuple(files), place.start, place.stop)
            return stretch, list(self._likely(stretch, place.documents + _NEARBY * has_changed))

        for stretch, likely in filter(None, in_threads(read, itertools.starmap(Place, self._held_out.where["places"]))):
            self._take(stretch, likely)

    def go_through(self, names: Collection[str]) -> None:
        """Read these files until all are found."""
        source = self._source
        sizes = {path: size for path, size in source.sizes.items() if source.names[path] in names}
        if sizes and not self._is_done:
            logger.info("Looking for the held-out documents of %s in %d changed file(s).", source.name, len(sizes))
        for path, size in sizes.items():
            for stretch in Stretches({path: size}, _STRETCH, source.unit):
                if self._is_done:
                    return
                self._take(stretch, self._likely(stretch, None))

    @property
    def _is_done(self) -> bool:
        return len(self._found) == len(self._wanted)

    def _likely(self, stretch: Stretch, count: int | None) -> Iterator[tuple[int, Document]]:
        """With their numbers in the stretch."""
        for number, whole in enumerate(itertools.islice(self._source.read(stretch, Counts()), count)):
            document = whole[: self._longest]
            if self._lots is None or lot_of(document) in self._lots:
                yield number, document

    def _take(self, stretch: Stretch, likely: Iterable[tuple[int, Document]]) -> None:
        numbered, documents = itertools.tee(likely)
        for batch in batches_of(document for _, document in documents):
            numbers = [number for number, _ in itertools.islice(numbered, len(batch))]
            tokens, levels, lengths, _ = self._encode(batch, Counts())
            offsets = offsets_of(lengths)
            found = found_in(tokens, np.unique(offsets), self._held_out)
            if len(tokens):  # A row of ids may have several documents.
                inner = np.union1d(offsets, document_offsets(tokens, levels, self._separator))
                found |= found_in(tokens, inner, self._held_out)
            for own, (start, stop) in found.items():
                if own not in self._found:
                    size = np.array([stop - start])
                    self._found[own] = Tokenized(tokens[start:stop], levels[start:stop], size, size)
                    within = int(np.searchsorted(offsets, start, "right")) - 1
                    self._found_lots.append(lot_of(batch[within]))
                    self._counts[stretch] = max(self._counts.get(stretch, 0), numbers[within] + 1)
            if self._is_done:
                return
