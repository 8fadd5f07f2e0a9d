"""Draw samples of text by lot. A text's lot depends on nothing else, so a sample does not depend on their order."""

import collections
import heapq
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

_PASSAGE_CHARS = 2000
_LOTS = 1 << 63
_SHARE_OF_COPIES = 0.03


def lot_of(document: str | np.ndarray) -> int:
    content = document.encode(errors="replace") if isinstance(document, str) else document.tobytes()
    return xxhash.xxh3_64_intdigest(content) % _LOTS


def is_drawn(document: str | np.ndarray, chance: float) -> bool:
    return chance >= 1 or lot_of(document) < chance * _LOTS


def sample_passages(texts: Iterable[str], characters: int) -> list[str]:
    """All of `texts`, or about `characters` of them, in a fixed random order. They are read once.

    Copies share their lot. So that they cannot fill a sample, those of one passage get only a small share of it.
    """

    def sampled(lot: int, passage: str) -> int:
        return min(copies[lot], 1 + int(_SHARE_OF_COPIES * characters / len(passage)))

    kept: list[tuple[int, str]] = []
    copies = collections.Counter[int]()
    total = size = lowest = 0
    for passage in _passages_of(texts):
        total += len(passage)
        lot = lot_of(passage)
        if lot < lowest:
            continue
        copies[lot] += 1
        if copies[lot] == 1:
            heapq.heappush(kept, (lot, passage))
        if copies[lot] == sampled(lot, passage):
            size += len(passage)
        while size - (spare := sampled(*kept[0]) * len(kept[0][1])) >= max(characters, 1):
            lot, _ = heapq.heappop(kept)
            size -= spare
            lowest = lot + 1
            del copies[lot]
    if total <= characters:
        return [passage for lot, passage in sorted(kept) for _ in range(copies[lot])]
    return [passage for lot, passage in sorted(kept) for _ in range(sampled(lot, passage))]


def _passages_of(texts: Iterable[str]) -> Iterator[str]:
    """One document may be a whole book."""
    return (text[at : at + _PASSAGE_CHARS] for text in texts for at in range(0, len(text), _PASSAGE_CHARS))
