"""Byte pair encoding, continued from words that a tokenizer has already cut into pieces."""

import collections
import functools
import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

Pair = tuple[str, str]
_MIN_COUNT = 2  # A pair or character that occurs only once gets no token.
_NO_PIECE = ""


class NewPiece(NamedTuple):
    """`parts` are the two pieces that it joins. A character that the tokenizer lacked has none."""

    text: str
    parts: tuple[str, ...]


def learn_pieces(
    words: Iterable[tuple[Sequence[str], int]], known: Iterable[str], join: Callable[[str, str], str | None]
) -> Iterator[NewPiece]:
    """New pieces, each time the one that saves the most tokens. Ties go by spelling, so the order is reproducible.

    Args:
        words: Each word's pieces, and its count. A piece that is not `known` is a character that the tokenizer lacks.
        known: The tokenizer's tokens.
        join: The piece that two neighbours make, or None if they must stay apart.
    """
    text, taken = _Text(words), set(known)
    queue: list[tuple[int, tuple[str, ...]]] = [(-count, pair) for pair, count in text.counts.items()]
    # A missing character costs a token for each byte, or is lost as the unknown token.
    queue += [(-count * len(piece.encode()), (piece,)) for piece, count in text.lacking(taken).items()]
    heapq.heapify(queue)
    waiting: dict[str, list[tuple[int, tuple[str, ...]]]] = collections.defaultdict(list)
    while queue:
        entry = priority, parts = heapq.heappop(queue)
        if len(parts) == 1:
            taken.add(parts[0])
            for held in waiting.pop(parts[0], []):
                heapq.heappush(queue, held)
            yield NewPiece(parts[0], ())
            continue
        left, right = parts
        if (count := text.counts[left, right]) < _MIN_COUNT:
            continue
        if count != -priority:
            heapq.heappush(queue, (-count, parts))
        elif left not in taken or right not in taken:
            waiting[right if left in taken else left].append(entry)
        elif (piece := join(left, right)) and piece not in taken:
            taken.add(piece)
            for pair in text.merge(left, right, piece):
                if text.counts[pair] >= _MIN_COUNT:
                    heapq.heappush(queue, (-text.counts[pair], pair))
            yield NewPiece(piece, parts)


class _Text:
    """The words as one linked list, with the positions of each pair: a merge visits only the places that it changes."""

    def __init__(self, words: Iterable[tuple[Sequence[str], int]]) -> None:
        self.pieces, self.weights = [_NO_PIECE], array("i", [0])
        shared: dict[str, str] = {}  # One string for all the occurrences of a piece.
        for pieces, count in words:
            self.pieces += [*map(shared.setdefault, pieces, pieces), _NO_PIECE]
            self.weights.extend([count] * (len(pieces) + 1))
        size = len(self.pieces)
        self.before, self.after = array("i", range(-1, size - 1)), array("i", range(1, size + 1))
        self.counts: dict[Pair, int] = collections.defaultdict(int)
        self.positions: dict[Pair, array[int]] = collections.defaultdict(functools.partial(array, "i"))
        for at in range(size - 1):
            if self.pieces[at] and self.pieces[at + 1]:
                self._count((self.pieces[at], self.pieces[at + 1]), at)

    def lacking(self, known: set[str]) -> dict[str, int]:
        """The counts of the pieces that are not `known`, without the rare ones."""
        counts = collections.Counter[str]()
        for piece, weight in zip(self.pieces, self.weights, strict=True):
            if piece and piece not in known:
                counts[piece] += weight
        return {piece: count for piece, count in counts.items() if count >= _MIN_COUNT}

    def merge(self, left: str, right: str, piece: str) -> set[Pair]:
        """Replace the pair with `piece` everywhere. Returns the pairs that this makes."""
        pieces, made = self.pieces, set()
        for at in sorted(self.positions.pop((left, right))):
            second = self.after[at]
            if pieces[at] != left or pieces[second] != right:  # An earlier merge took one of them.
                continue
            previous, following = self.before[at], self.after[second]
            pieces[at], pieces[second] = piece, _NO_PIECE
            self.after[at], self.before[following] = following, at
            if neighbour := pieces[previous]:
                self.counts[neighbour, left] -= self.weights[at]
                made.add(self._count((neighbour, piece), previous))
            if neighbour := pieces[following]:
                self.counts[right, neighbour] -= self.weights[at]
                made.add(self._count((piece, neighbour), at))
        del self.counts[left, right]
        return made

    def _count(self, pair: Pair, at: int) -> Pair:
        self.counts[pair] += self.weights[at]
        self.positions[pair].append(at)
        return pair
