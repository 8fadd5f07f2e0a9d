"""One number per token: does it begin a word, a sentence or a document?"""

import functools
from collections.abc import Sequence

import numpy as np

from ...jit import kernel, leaf
from ..characters import DIGIT, EDGE, HAN, LOWER, SPACE, UPPER, kinds, text_of
from ..tokenization.vocabulary import Vocabulary
from .alignment import NormalForms, align_tokens
from .sentences import sentence_starts

# Each level includes those below it: a token that begins a sentence also begins a word.
INSIDE, WORD, SENTENCE, DOCUMENT = range(4)

_NEWLINE, _APOSTROPHE, _CURLY_APOSTROPHE = (ord(character) for character in "\n'’")


class BoundaryFinder:
    """Finds boundaries from ids alone, or more accurately with their text, because tokenizing loses some characters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def __call__(self, tokens: np.ndarray, offsets: np.ndarray, texts: Sequence[str] | None = None) -> np.ndarray:
        """The level of each token of the rows `tokens[offsets[i]:offsets[i + 1]]`."""
        vocabulary = self.vocabulary
        text = np.empty(0, np.uint8), offsets[:0]
        if texts is not None and vocabulary.family != "bytes":  # Byte BPE loses nothing.
            text = self._normalise(texts)
        points, starts = align_tokens(
            tokens,
            offsets,
            *text,
            *vocabulary.spellings,
            -1 if vocabulary.unknown is None else vocabulary.unknown,
            vocabulary.family == "wordpiece",
            kinds(),
        )
        words = _word_starts(points, kinds(), segment(points))
        separator = -1 if vocabulary.separator is None else vocabulary.separator
        return _levels(tokens, offsets, starts, words, sentence_starts(points, kinds()), self._continues, separator)

    def __reduce__(self) -> tuple[type["BoundaryFinder"], tuple[Vocabulary]]:
        return BoundaryFinder, (self.vocabulary,)

    @functools.cached_property
    def _continues(self) -> np.ndarray:
        return np.array([self.vocabulary.continues(token) for token in self.vocabulary.tokens], np.bool_)

    @functools.cached_property
    def _normalise(self) -> NormalForms:
        return NormalForms(self.vocabulary.backend.normalizer)


def segment(points: np.ndarray) -> np.ndarray:
    """The lengths of the pieces that the Chinese segmenter cuts the text into, or none if it has no Chinese."""
    if not _has_han(points, kinds()):
        return np.empty(0, np.int64)
    import rjieba

    pieces = rjieba.cut(text_of(points))
    return np.fromiter(map(len, pieces), np.int64, len(pieces))


@kernel
def _has_han(points: np.ndarray, kinds: np.ndarray) -> bool:
    for point in points:  # noqa: SIM110 (numba has no generator expressions)
        if kinds[point] == HAN:
            return True
    return False


@kernel
def _word_starts(points: np.ndarray, kinds: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """True where a word begins: a run of letters and digits, a Chinese word or one mark, with the space before it."""
    starts = np.zeros(len(points) + 1, np.bool_)
    at = 0
    for length in segments:
        at += length
        starts[at] = True
    for i in range(1, len(points) - 1):
        before, kind = kinds[points[i - 1]], kinds[points[i]]
        if before == HAN and kind == HAN:
            continue
        if before == SPACE:
            starts[i] = points[i - 1] == _NEWLINE or kind == EDGE
        else:
            in_word = LOWER <= before <= DIGIT and LOWER <= kind <= DIGIT
            starts[i] = not (in_word or _joins(points, kinds, i) or _joins(points, kinds, i - 1))
    return starts


@leaf
def _joins(points: np.ndarray, kinds: np.ndarray, at: int) -> bool:
    """Whether `at` is an apostrophe inside a word."""
    if points[at] != _APOSTROPHE and points[at] != _CURLY_APOSTROPHE:
        return False
    return LOWER <= kinds[points[at - 1]] <= UPPER and LOWER <= kinds[points[at + 1]] <= UPPER


@kernel
def _levels(
    tokens: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    words: np.ndarray,
    sentences: np.ndarray,
    continues: np.ndarray,
    separator: int,
) -> np.ndarray:
    levels = np.zeros(len(tokens), np.uint8)
    passed = 0  # The characters up to here are accounted for.
    for i in range(len(tokens)):
        if starts[i] <= passed or continues[tokens[i]]:
            continue
        if words[starts[i]]:
            levels[i] = WORD
        for at in range(passed + 1, starts[i] + 1):  # A sentence that begins inside a token begins after it.
            if sentences[at]:
                levels[i] = SENTENCE
        passed = starts[i]
    for i in range(1, len(tokens)):
        if tokens[i - 1] == separator:
            levels[i] = DOCUMENT
    for offset in offsets:
        if offset < len(tokens):
            levels[offset] = DOCUMENT
    return levels
