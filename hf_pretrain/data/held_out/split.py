"""Split a run's corpora so that no held-out document has a copy, or a near copy, in the training data."""

import base64
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from ...arithmetic import ceil_div
from ...interfaces import Json
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from ..workers import available_cores, ordered_map
from .ngrams import NONE, NgramSet, ngram_hashes
from .selection import Spans, outside

_NGRAM = 10
_COPY_SHARE = 1 / 3  # Of a held-out document's n-grams. One edit in twelve tokens leaves that many intact.
_EXCERPT_SHARE = 1 / 2  # Of the other document's n-grams.
_MAX_OWNERS = 8  # An n-gram in more held-out documents than this is boilerplate, and is ignored.
_MAX_DOCUMENTS = 10_000  # For each corpus. These two bound the memory, and the size of a checkpoint's record.
_MAX_COPIES = 50_000
_LONGEST_COPY = 4  # A document this many times longer only quotes the held-out one, and stays in training.
_COST = 5  # A corpus loses at most this many times the held-out share.


@dataclasses.dataclass
class Split:
    """Token ranges of one corpus. `copies` are neither trained nor evaluated on."""

    held_out: Spans
    copies: Spans = dataclasses.field(default_factory=list)

    def train(self, total: int) -> Spans:
        return outside(_merged(self.held_out + self.copies), total)

    def to_json(self) -> Json:
        def pack(spans: Spans) -> str:
            steps = np.diff(np.array(spans, "<i8").ravel(), prepend=0)
            return base64.b64encode(zlib.compress(steps.tobytes())).decode()

        return {"held_out": pack(self.held_out), "copies": pack(self.copies)}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        def unpack(text: str) -> Spans:
            edges = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum().tolist()
            return list(zip(edges[::2], edges[1::2], strict=True))

        return cls(unpack(stored["held_out"]), unpack(stored["copies"]))


class _TokenRange(NamedTuple):
    corpus: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def split_corpora(
    corpora: Sequence[TokenCorpus], proposed: Sequence[Spans | Split], share: float, separator: int | None
) -> list[Split]:
    """Hold out the `proposed` documents, and take their copies out of every corpus's training data.

    A document whose copies would cost too much is trained on instead, unless that leaves its corpus with none. A corpus
    that already has a `Split` keeps it.
    """
    settled = [isinstance(one, Split) for one in proposed]
    spans = [one.held_out if isinstance(one, Split) else one for one in proposed]
    blocks = [Blocks(corpus, separator) for corpus in corpora]
    search = _Search(blocks, spans, -1 if separator is None else separator)
    copies = search.copies()

    allowed = [
        0 if done else _size(own) + (_COST - 1) * min(share, 0.1) * corpus.num_tokens
        for corpus, own, done in zip(corpora, spans, settled, strict=True)
    ]
    taken: set[_TokenRange] = set()
    held: list[list[_TokenRange]] = [[] for _ in corpora]

    def cost_in_own_corpus(document: _TokenRange) -> float:
        return sum(copy.size for copy in copies[document] if copy.corpus == document.corpus) / document.size

    for document in sorted(copies, key=lambda one: (not settled[one.corpus], cost_in_own_corpus(one))):
        needed = {one for one in (document, *copies[document]) if one not in taken}
        if settled[document.corpus]:
            needed = {one for one in needed if not settled[one.corpus]}
        costs = {corpus: sum(one.size for one in needed if one.corpus == corpus) for corpus, _, _ in needed}
        # A small corpus may exceed its limit, so that it holds out at least one document.
        is_first = not held[document.corpus] and not any(settled[corpus] for corpus in costs)
        limits = {corpus: max(allowed[corpus], is_first * corpora[corpus].num_tokens / 4) for corpus in costs}
        if all(cost <= limits[corpus] for corpus, cost in costs.items()) and len(taken) + len(needed) <= _MAX_COPIES:
            taken |= needed
            held[document.corpus].append(document)
            for corpus, cost in costs.items():
                allowed[corpus] -= cost

    splits = []
    for number, (one, documents) in enumerate(zip(proposed, held, strict=True)):
        if isinstance(one, Split):
            splits.append(one)
            continue
        others = [(copy.start, copy.stop) for copy in taken - set(documents) if copy.corpus == number]
        own = _merged([(document.start, document.stop) for document in documents])
        splits.append(Split(own or one, _merged(others)))
    return splits


class _Search:
    """An index of the proposed documents' n-grams. Every document of every corpus is checked against it once."""

    def __init__(self, blocks: Sequence[Blocks], spans: Sequence[Spans], separator: int) -> None:
        self._blocks, self._spans, self._separator = blocks, spans, separator
        self._documents: list[_TokenRange] = []
        hashes = [np.empty(0, np.uint64)]
        for corpus, (reader, own) in enumerate(zip(blocks, spans, strict=True)):
            for start, stop in own:
                tokens, offsets = reader.read(start, stop)
                offsets = offsets[: ceil_div(_MAX_DOCUMENTS, len(own)) + 1]
                hashes.append(ngram_hashes(tokens[: offsets[-1]], offsets, _NGRAM, separator))
                self._documents += [
                    _TokenRange(corpus, *pair) for pair in itertools.pairwise((start + offsets).tolist())
                ]
        count, every = len(self._documents), np.concatenate(hashes)
        self._sizes = np.array([one.size for one in self._documents], np.int64)
        self._ngrams = NgramSet(every)
        positions, slots = self._ngrams.find(every)
        slots, owners = np.divmod(np.unique(slots * count + np.repeat(np.arange(count), self._sizes)[positions]), count)
        distinctive = np.bincount(slots)[slots] <= _MAX_OWNERS
        self._owners = owners[distinctive]
        self._first_owners = offsets_of(np.bincount(slots[distinctive], minlength=len(self._ngrams.keys)))
        self._weights = np.bincount(self._owners, minlength=count)

    def copies(self) -> dict[_TokenRange, list[_TokenRange]]:
        """The copies of each proposed document, except of those that are all boilerplate, quoted, or everywhere."""
        found: dict[int, list[_TokenRange]] = {number: [] for number in np.flatnonzero(self._weights).tolist()}
        total = sum(reader.tokens.length for reader in self._blocks)
        most = max(64, 4 * _MAX_COPIES // max(len(found), 1))
        with tqdm(desc="Finding copies", total=total, unit=" tokens", unit_scale=True, delay=2) as progress:
            workers = available_cores() if total > 1 << 24 else 1
            for size, pairs in ordered_map(self._match, self._tasks() if found else (), workers):
                progress.update(size)
                for number, *place in pairs.tolist():
                    copy, original = _TokenRange(*place), self._documents[number]
                    inside = copy.corpus == original.corpus and original.start <= copy.start < original.stop
                    if number in found and not inside:
                        found[number].append(copy)
                        if len(found[number]) > most or copy.size > _LONGEST_COPY * original.size:
                            del found[number]
        return {self._documents[number]: copies for number, copies in found.items()}

    def _tasks(self) -> Iterator[_TokenRange]:
        for corpus, (reader, own) in enumerate(zip(self._blocks, self._spans, strict=True)):
            yield from (_TokenRange(corpus, *span) for span in reader.spans(itertools.chain(*own)))

    def _match(self, block: _TokenRange) -> tuple[int, np.ndarray]:
        """The block's size, and rows of (proposed document, corpus, start, stop) for the copies in it."""
        tokens, offsets = self._blocks[block.corpus].read(block.start, block.stop)
        hashes = ngram_hashes(tokens, offsets, _NGRAM, self._separator)
        positions, slots = self._ngrams.find(hashes)
        rows = np.searchsorted(offsets, positions, "right") - 1
        rows, slots = np.divmod(np.unique(rows * len(self._ngrams.keys) + slots), len(self._ngrams.keys))
        firsts, counts = self._first_owners[slots], self._first_owners[slots + 1] - self._first_owners[slots]
        owners = self._owners[np.repeat(firsts - offsets_of(counts)[:-1], counts) + np.arange(counts.sum())]
        pairs, shared = np.unique(np.repeat(rows, counts) * len(self._documents) + owners, return_counts=True)
        rows, owners = np.divmod(pairs, len(self._documents))
        ngram_counts = np.add.reduceat(hashes != NONE, offsets[:-1], dtype=np.int64)
        is_copy = (shared >= _COPY_SHARE * self._weights[owners]) | (shared >= _EXCERPT_SHARE * ngram_counts[rows])
        edges = block.start + offsets
        matches = np.stack([owners, np.full(len(rows), block.corpus), edges[rows], edges[rows + 1]], 1)
        return block.size, matches[is_copy]


def _size(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged
