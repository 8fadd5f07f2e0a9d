"""Draw samples of text by lot. A text's lot depends on nothing else, so a sample does not depend on their order."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

_PASSAGE_CHARS = 2000
_LOTS = 1 << 63


def lot_of(document: str | np.ndarray) -> int:
    content = document.encode(errors="replace") if isinstance(document, str) else document.tobytes()
    return xxhash.xxh3_64_intdigest(content) % _LOTS


def is_drawn(document: str | np.ndarray, chance: float) -> bool:
    return chance >= 1 or lot_of(document) < chance * _LOTS


def passages_of(texts: Iterable[str], characters: int = _PASSAGE_CHARS) -> Iterator[str]:
    """One document may be a whole book."""
    return (text[at : at + characters] for text in texts for at in range(0, len(text), characters))


def sample_passages(texts: Iterable[str], characters: int) -> list[str]:
    """About `characters` of text, in a fixed random order. `texts` is read once."""
    kept: list[tuple[int, str]] = []
    size = 0
    for passage in passages_of(texts):
        lot = lot_of(passage)
        heapq.heappush(kept, (lot, passage))
        size += len(passage)
        while len(kept) > 1 and size - len(kept[0][1]) >= characters:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in sorted(kept)]
