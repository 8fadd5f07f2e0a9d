"""Text to ids and boundaries, in bounded memory and through the fastest back end that gives the tokenizer's ids."""

import bisect
import itertools
import re
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from .segmentation.boundaries import BoundaryFinder
from .tokenization.tokie import LONGEST_TEXT, Tokie
from .tokenization.vocabulary import Vocabulary, concatenate, offsets_of

LONG_TEXT = 1 << 17  # The tokenizer takes about 400 bytes for each character, so a longer text is cut.
_PIECE = 1 << 15
_CONTEXT = 512
_TRIED_CUTS = 8
# Where to cut, from best to worst: after a sentence that ends a line, any sentence, a word.
_CUTS = [re.compile(cut) for cut in (r"(?<=[。！？.!?]\n)\S", r"(?<=[。！？])\w|(?<=[.!?]) \w", r"(?<=\w)\W")]
_shared: "weakref.WeakKeyDictionary[Vocabulary, Encoder]" = weakref.WeakKeyDictionary()


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.find_boundaries = BoundaryFinder(vocabulary)
        self._tokie: Tokie | None = None
        self._has_tried_tokie = False

    @classmethod
    def shared(cls, vocabulary: Vocabulary) -> "Encoder":
        """The cached encoder of this vocabulary. It is freed with the vocabulary."""
        if vocabulary not in _shared:
            _shared[vocabulary] = cls(weakref.proxy(vocabulary))
        return _shared[vocabulary]

    def __call__(self, texts: Sequence[str], segments: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The texts' ids in one array, the offsets of the texts, and each token's boundary level.

        Unless it `segments`, the levels are all 0. Finding words takes most of the time.
        """
        tokens, offsets = self._ids(texts)
        levels = self.find_boundaries(tokens, offsets, texts) if segments else np.zeros(len(tokens), np.uint8)
        return tokens, offsets, levels

    def compact(
        self, texts: Sequence[str], dtype: str, segments: bool = True
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same, with ids of `dtype`, and with long texts tokenized in pieces."""
        tokens, levels = [np.empty(0, dtype)], [np.empty(0, np.uint8)]
        lengths: list[int] = []
        for is_long, group in itertools.groupby(texts, lambda text: len(text) > LONG_TEXT):
            if not is_long:
                ids, offsets, found = self(list(group), segments)
                tokens.append(ids.astype(dtype))
                levels.append(found)
                lengths += np.diff(offsets).tolist()
                continue
            for text in group:
                lengths.append(0)
                for ids, found in self._pieces(text, segments):
                    tokens.append(ids.astype(dtype))
                    levels.append(found)
                    lengths[-1] += len(ids)
        return np.concatenate(tokens), offsets_of(lengths), np.concatenate(levels)

    def try_tokie(self, sample: Sequence[str]) -> bool:
        """Use `tokie`, if it is installed and gives the same ids on `sample` and on known edge cases."""
        if not self._has_tried_tokie:
            self._tokie, self._has_tried_tokie = Tokie.load(self.vocabulary), True
        if self._tokie is not None and not self._tokie.agrees_on(sample):
            self._tokie = None
        return self._tokie is not None

    def _ids(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """`tokie` leaves a long text to the slower tokenizer, so it gets one in parts."""
        if self._tokie is None or all(4 * len(text) <= LONGEST_TEXT for text in texts):
            return self._uncut_ids(texts)
        parts = [list(self._cut(text, _characters_for_tokie(text))) or [("", 0)] for text in texts]
        ids, offsets = self._uncut_ids([part for own in parts for part, _ in own])
        rows = iter(np.split(ids, offsets[1:-1]))
        return concatenate([np.concatenate([next(rows)[dropped:] for _, dropped in own]) for own in parts])

    def _uncut_ids(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        return (self._tokie or self.vocabulary).encode(texts)

    def _pieces(self, text: str, segments: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece, dropped in self._cut(text, _PIECE):
            ids, _, levels = self([piece], segments)
            yield ids[dropped:], levels[dropped:]

    def _cut(self, text: str, size: int) -> Iterator[tuple[str, int]]:
        """Each piece follows some context, whose number of ids is given: a text's start may get a space added."""
        first = dropped = done = 0
        while done < len(text):
            cut, next_first, next_dropped = self._find_cut(text, first, done + size)
            yield text[first:cut], dropped
            done, first, dropped = cut, next_first, next_dropped

    def _find_cut(self, text: str, first: int, earliest: int) -> tuple[int, int, int]:
        """A place where a token ends, whatever follows it; the start of its context; and the ids in that context."""
        start = earliest
        while start < len(text) - _CONTEXT:
            for pattern in _CUTS:
                for found in itertools.islice(pattern.finditer(text, start, start + _PIECE), _TRIED_CUTS):
                    cut = found.start()
                    # From the start of a line, if one is near: quotes pair up within a line.
                    context = max(text.rfind("\n", cut - 4 * _CONTEXT, cut - _CONTEXT) + 1, cut - 4 * _CONTEXT)
                    before, both = self._rows([text[context:cut], text[context : cut + _CONTEXT]])
                    if both[: len(before)] == before:
                        return cut, context, len(before)
            if found_inside := self._cut_inside_a_word(text, first, start):
                return found_inside
            start += start - first
        return len(text), 0, 0

    def _cut_inside_a_word(self, text: str, first: int, near: int) -> tuple[int, int, int] | None:
        """In an unbroken run, tokens depend on where it began. So the context too must start where a token does."""
        whole = self.vocabulary.backend.encode(text[first : near + _CONTEXT], add_special_tokens=False)
        ids, starts = whole.ids, [first + start for start, _ in whole.offsets]
        places = sorted({start for start in starts if near - 2 * _CONTEXT < start <= near})
        places = places if len(places) > 1 else [near - _CONTEXT, near]  # All of it is one unknown token.
        for cut, context in zip(places[::-1][:_TRIED_CUTS], places, strict=False):
            count = bisect.bisect_left(starts, cut)
            if context < cut:
                piece, before, both = self._rows([text[first:cut], text[context:cut], text[context : near + _CONTEXT]])
                if piece == ids[:count] and both == before + ids[count:]:
                    return cut, context, len(before)
        return None

    def _rows(self, texts: Sequence[str]) -> list[list[int]]:
        ids, offsets = self._uncut_ids(texts)
        return [ids[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]


def _characters_for_tokie(text: str) -> int:
    """With room for the context, and for a part that has more bytes in a character than the rest."""
    return int(0.85 * LONGEST_TEXT * len(text) / max(len(text.encode(errors="replace")), 1))
