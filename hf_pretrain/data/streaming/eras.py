"""Make an era: the next documents of a group of stretches, tokenized, and without the held-out text."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...arithmetic import ceil_div
from ...errors import InputError
from ...rng import make_key
from ...storage import digest
from ...text.reading.documents import Document
from ...text.segmentation.boundaries import DOCUMENT
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.token_corpus import TokenCorpus
from ..held_out.filter import HeldOutFilter
from ..held_out.spans import Spans, among_the_rest, pack_spans, tokens_in, unpack_spans
from ..held_out.stored import joined, only, open_stored
from ..prepare.batches import batches_of
from ..prepare.shards import Tokenized
from ..sampling.windows import MemmapDataset
from ..workers import available_cores, ordered_map
from .sources import Counts, Encode, StreamSource, in_threads, size_of
from .stretches import GROUP, Stretch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_MOST_WORKERS = 16
_FEW_BATCHES = 8  # They are done before any worker has started.


class EraStart(NamedTuple):
    """All that is needed to make an era, and to number its rows."""

    corpus: int = 0
    number: int = 0
    first: int = 0  # How many rows the corpus has given before it.
    epoch: int = 0
    group: int = 0
    step: int = 0  # A group with much text takes several eras.

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Era(NamedTuple):
    start: EraStart
    rows: int
    counts: dict[str, int]  # Its `tokens`, the `size` of its text, the tokens that are `held_out`, and lost text.
    next: EraStart | None  # None if it is the whole corpus, and so serves every epoch.
    removal: "Removal"
    avoided: str  # Packed spans of its stored text, which were held out only after it had begun.


class Removal(NamedTuple):
    """What was left out of an era. A checkpoint keeps it, since the era's order depends on it."""

    filter: str  # The key of the filter that decided it.
    spans: str  # Packed.


class _Cursor:
    """An open stretch. Each era takes the documents that begin in its own range of the stretch's text."""

    def __init__(self, documents: Iterator[Document], skipped: Counts) -> None:
        self._documents, self.skipped, self.offset = documents, skipped, 0
        self.next = next(documents, None)

    def take(self, stop: float) -> list[Document]:
        return list(self._until(stop))

    def skip(self, stop: float) -> None:
        for _ in self._until(stop):
            self.skipped.clear()

    def _until(self, stop: float) -> Iterator[Document]:
        while self.next is not None and self.offset < stop:
            yield self.next
            self.offset += size_of(self.next)
            self.next = next(self._documents, None)


@dataclasses.dataclass
class EraMaker:
    """An era is a pure function of these and of its `EraStart`. Making them in order only saves reading.

    Args:
        size: About how much text an era has.
        cut: Makes the windows of a corpus.
        begun: The era in which a run has stopped, if it was made with another filter than `held_out`.
    """

    source: StreamSource
    tokenizer: "PreTrainedTokenizerBase"
    held_out: HeldOutFilter
    cut: Callable[[TokenCorpus], MemmapDataset]
    size: int
    seed: int
    begun: dict[EraStart, Removal] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._stretches = self.source.stretches(self.size // GROUP)
        self._encode: Encode | None = None
        self._cursors: list[_Cursor] = []
        self._weights: list[int] = []
        self._cursors_at: tuple[int, ...] | None = None

    @property
    def order(self) -> str:
        """An `EraStart` keeps its meaning while this stays the same."""
        source = self.source
        return digest(list(source.sizes.values()), source.settings, self.size, self.seed)

    def make(self, start: EraStart) -> tuple[Tokenized, Era]:
        """The era's `rows`, and so the `first` of the next, are left for `counted`."""
        group = self._stretches.group(make_key(self.seed, "groups", start.epoch), start.group)
        self.source.check_cached()
        documents, counts = self._read(group, start)
        if changed := next(filter(None, in_threads(self.source.changed_file, _once_each(group))), None):
            raise InputError(
                f"{changed} has changed since the run began. Put it back as it was, or resume with "
                "--accept_data_change."
            )
        tokenized, spans = self._tokenize(documents, counts)
        removal = self.begun.get(start) or Removal(self.held_out.key, pack_spans(spans))
        removed = unpack_spans(removal.spans)
        counts["held_out"] = tokens_in(removed)
        avoided = pack_spans(among_the_rest(spans, removed))
        if counts["broken"]:
            logger.warning("Skipped %d broken record(s) of %s.", counts["broken"], self.source.name)

        following = start._replace(number=start.number + 1, step=start.step + 1)
        if all(cursor.next is None for cursor in self._cursors):
            epochs, group_number = divmod(start.group + 1, self._stretches.groups)
            following = following._replace(epoch=start.epoch + epochs, group=group_number, step=0)
        is_whole = following.epoch > start.epoch and not start.group and not start.step
        return _without(tokenized, removed), Era(start, 0, counts, None if is_whole else following, removal, avoided)

    def counted(self, era: Era, folder: Path) -> Era:
        """`era` with the rows of its stored documents."""
        windows = self.windows(folder)
        rows, tokens = (0, 0) if windows is None else (len(windows), windows.num_tokens)
        following = era.next and era.next._replace(first=era.start.first + rows)
        return era._replace(rows=rows, counts={**era.counts, "tokens": tokens}, next=following)

    def windows(self, folder: Path) -> MemmapDataset | None:
        corpus = open_stored(folder, self.source.name)
        return None if corpus is None else self.cut(corpus)

    def _read(self, group: list[Stretch], start: EraStart) -> tuple[list[Document], Counts]:
        def open_at(number: int) -> _Cursor:
            skipped = Counts()
            cursor = _Cursor(self.source.read(group[number], skipped), skipped)
            cursor.skip(self._edge(number, start.step))
            return cursor

        def take(number: int) -> list[Document]:
            return self._cursors[number].take(self._edge(number, start.step + 1))

        are_open, self._cursors_at = self._cursors_at == (start.epoch, start.group, start.step), None
        if not are_open:
            self._weights = [max(weight, 1) for weight in in_threads(self.source.weight, group)]
            self._cursors = in_threads(open_at, range(len(group)))
        counts = Counts(size=-sum(cursor.offset for cursor in self._cursors))
        documents = [document for own in in_threads(take, range(len(group))) for document in own]
        self._cursors_at = start.epoch, start.group, start.step + 1
        for cursor in self._cursors:
            counts.update(cursor.skipped, size=cursor.offset)
            cursor.skipped.clear()
        return documents, counts

    def _edge(self, stretch: int, step: int) -> float:
        """Where in a stretch's text the era of `step` begins.

        Each era takes the same share of every stretch, so all end together. Since the weights are only estimates, the
        last era has room to spare: a remainder would be an era of a few sources.
        """
        total = sum(self._weights)
        steps, share = ceil_div(total, self.size), self._weights[stretch] / total
        return math.ceil(share * (min(step, steps - 1) * total / steps + max(step - steps + 1, 0) * 2 * self.size))

    def _tokenize(self, documents: list[Document], counts: Counts) -> tuple[Tokenized, Spans]:
        """And what the filter finds in them."""
        encode = self._encode = self._encode or self.source.encoder(self.tokenizer)
        batches = list(batches_of(documents))

        def run(number: int) -> tuple[Tokenized, Spans, Counts]:
            batch = encode(batches[number], own := Counts())
            batch = only(batch, batch.lengths > 0)
            return batch, self.held_out.spans(batch.tokens, offsets_of(batch.lengths)), own

        workers = min(available_cores(), _MOST_WORKERS) if len(batches) > _FEW_BATCHES else 1
        tokenized: list[Tokenized] = []
        spans: Spans = []
        before = 0
        for batch, found, own in ordered_map(run, range(len(batches)), workers):
            tokenized.append(batch)
            spans += [(before + start, before + stop) for start, stop in found]
            counts.update(own)
            before += len(batch.tokens)
        return joined(tokenized), spans


def _without(documents: Tokenized, spans: Spans) -> Tokenized:
    """What follows a span begins a document."""
    edges = np.array(spans, np.int64).ravel()
    offsets = np.union1d(offsets_of(documents.lengths), edges)
    documents.levels[offsets[:-1]] = DOCUMENT
    pieces = documents._replace(lengths=np.diff(offsets), sizes=np.diff(offsets))
    return only(pieces, np.searchsorted(edges, offsets[:-1], "right") % 2 == 0)


def _once_each(group: list[Stretch]) -> list[Stretch]:
    return list(dict.fromkeys(Stretch(stretch.files) for stretch in group))
