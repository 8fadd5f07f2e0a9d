"""Split a run's corpora so that no held-out document has a copy, or a near copy, in the training data."""

import dataclasses
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from ...arithmetic import ceil_div
from ...interfaces import Json
from ...storage import pack_numbers, unpack_numbers
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from ..workers import available_cores, ordered_map
from .copy_index import LONGEST_COPY, CopyIndex
from .selection import Spans, outside

_MAX_DOCUMENTS = 10_000  # For each corpus. These two bound the memory, and the size of a checkpoint's record.
_MAX_COPIES = 50_000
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
            return pack_numbers(np.diff(np.array(spans, "<i8").ravel(), prepend=0))

        return {"held_out": pack(self.held_out), "copies": pack(self.copies)}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        def unpack(text: str) -> Spans:
            edges = unpack_numbers(text).cumsum().tolist()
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
    corpora: Sequence[TokenCorpus],
    proposed: Sequence[Spans | Split],
    share: float,
    separator: int | None,
    changed: Container[int] = (),
) -> list[Split]:
    """Hold out the `proposed` documents, and take their copies out of every corpus's training data.

    A document whose copies would cost too much is trained on instead, unless that leaves its corpus with none. A corpus
    that already has a `Split` keeps it. If it is among the `changed`, only its copies are found again.
    """
    settled = [isinstance(one, Split) for one in proposed]
    spans = [one.held_out if isinstance(one, Split) else one for one in proposed]
    blocks = [Blocks(corpus, separator) for corpus in corpora]
    search = _Search(blocks, spans, separator)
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
            every = (
                copy for found in copies.values() for copy in found if copy.corpus == number and copy not in copies
            )
            splits.append(
                Split(_merged(one.held_out), _merged([copy[1:] for copy in every])) if number in changed else one
            )
            continue
        others = [(copy.start, copy.stop) for copy in taken - set(documents) if copy.corpus == number]
        own = _merged([(document.start, document.stop) for document in documents])
        splits.append(Split(own or one, _merged(others)))
    return splits


class _Search:
    """An index of the proposed documents' n-grams. Every document of every corpus is checked against it once."""

    def __init__(self, blocks: Sequence[Blocks], spans: Sequence[Spans], separator: int | None) -> None:
        self._blocks, self._spans = blocks, spans
        self._documents: list[_TokenRange] = []
        read = [np.empty(0, np.int64)]
        for corpus, (reader, own) in enumerate(zip(blocks, spans, strict=True)):
            for start, stop in own:
                tokens, offsets = reader.read(start, stop)
                offsets = offsets[: ceil_div(_MAX_DOCUMENTS, len(own)) + 1]
                read.append(tokens[: offsets[-1]])
                self._documents += [
                    _TokenRange(corpus, *pair) for pair in itertools.pairwise((start + offsets).tolist())
                ]
        self._index = CopyIndex(np.concatenate(read), offsets_of([one.size for one in self._documents]), separator)

    def copies(self) -> dict[_TokenRange, list[_TokenRange]]:
        """The copies of each proposed document, except of those that are all boilerplate, quoted, or everywhere."""
        found: dict[int, list[_TokenRange]] = {number: [] for number in np.flatnonzero(self._index.weights).tolist()}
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
                        if len(found[number]) > most or copy.size > LONGEST_COPY * original.size:
                            del found[number]
        return {self._documents[number]: copies for number, copies in found.items()}

    def _tasks(self) -> Iterator[_TokenRange]:
        for corpus, (reader, own) in enumerate(zip(self._blocks, self._spans, strict=True)):
            yield from (_TokenRange(corpus, *span) for span in reader.spans(itertools.chain(*own)))

    def _match(self, block: _TokenRange) -> tuple[int, np.ndarray]:
        """The block's size, and rows of (proposed document, corpus, start, stop) for the copies in it."""
        tokens, offsets = self._blocks[block.corpus].read(block.start, block.stop)
        (rows, owners, _), edges = self._index.copies(tokens, offsets), block.start + offsets
        return block.size, np.stack([owners, np.full(len(rows), block.corpus), edges[rows], edges[rows + 1]], 1)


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
