"""Where sentences end: at Unicode's sentence terminals, unless one is part of a number, a name or an abbreviation."""

import numpy as np

from ...jit import kernel
from ..characters import CLOSER, DIGIT, DOT, EDGE, FULL_STOP, HAN, LOWER, SPACE, STOP, UPPER

SENTENCE_ENDS = "unicode"  # Names these rules in manifests and cache keys, so that what others found is not reused.
_SEMICOLON, _QUOTE, _APOSTROPHE, _NEWLINE, _ELLIPSIS, _I = (ord(character) for character in ";\"'\n…I")


def _packed(words: str) -> np.ndarray:
    return np.array([int.from_bytes(word.encode(), "big") for word in words.split()], np.int64)


_TITLES = _packed("capt cf col dr jr lt messrs mlle mme mr mrs ms mt prof rev sr st viz vs")
# These abbreviations end a sentence if a capital letter follows.
_SHORT_FORMS = _packed("al approx corp eq etc fig figs inc ltd pp vol")
_BEFORE_NUMBERS = _packed("art ch no nos p sec")


@kernel
def sentence_starts(points: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """True at the first character of each sentence, which may be a space. `points` begins and ends with NUL."""
    starts = np.zeros(len(points) + 1, np.bool_)
    in_quotes = has_chinese = has_capital = has_letters = False
    at = 0
    while at < len(points):
        kind = kinds[points[at]]
        end = at + 1
        ended = kind == EDGE
        if kind >= STOP:
            end, in_quotes, is_full = _run_end(points, kinds, at, in_quotes)
            ended = is_full or _ends_sentence(points, kinds, at, end, has_chinese, has_capital, has_letters)
        elif points[at] == _QUOTE:
            in_quotes = not in_quotes
        elif kind == EDGE or points[at] == _NEWLINE:
            in_quotes = False
        has_chinese |= kind == HAN
        has_capital |= kind == UPPER
        has_letters |= HAN <= kind <= UPPER
        if ended:
            starts[end] = True
            has_chinese = has_capital = has_letters = False
        at = end
    return starts


@kernel
def _run_end(points: np.ndarray, kinds: np.ndarray, at: int, in_quotes: bool) -> tuple[int, bool, bool]:
    """Skip a run of stops, closing quotes and brackets. Also returns whether it had a `FULL_STOP`."""
    is_full = False
    while True:
        point = points[at]
        if point in (_QUOTE, _APOSTROPHE):  # A straight quote closes if one is open, or if no word follows.
            if not ((in_quotes and point == _QUOTE) or not HAN <= kinds[points[at + 1]] <= DIGIT):
                return at, in_quotes, is_full
            in_quotes &= point != _QUOTE
        elif kinds[point] < CLOSER and point != _ELLIPSIS:
            return at, in_quotes, is_full
        is_full |= kinds[point] == FULL_STOP
        at += 1


@kernel
def _ends_sentence(
    points: np.ndarray, kinds: np.ndarray, at: int, end: int, has_chinese: bool, has_capital: bool, has_letters: bool
) -> bool:
    """Whether the run of stops and dots at `points[at:end]` ends a sentence. The flags describe the sentence so far."""
    following = end
    while kinds[points[following]] == SPACE:
        following += 1
    after = kinds[points[following]]
    if points[at] == _SEMICOLON:
        return has_chinese or after == HAN
    if kinds[points[at - 1]] == HAN:
        return True
    if points[at] >= 0x80 and points[following] >= 0x80 and after == LOWER:
        return True  # Japanese puts no space after a wide dot.
    if following == end and after != HAN and after != EDGE and not (has_chinese and after > DIGIT):
        return False  # 3.14, example.com, ?page=2
    if has_capital and after == LOWER and kinds[points[end - 1]] < STOP:
        return False  # "Why?" he asked.
    if kinds[points[at]] != DOT or kinds[points[at + 1]] == DOT:
        return True
    if not has_letters and kinds[points[at - 1]] == DIGIT:
        return False  # The number of an item in a list.
    return not _is_abbreviation(points, kinds, at, following)


@kernel
def _is_abbreviation(points: np.ndarray, kinds: np.ndarray, dot: int, following: int) -> bool:
    first = dot
    while points[first - 1] < 0x80 and LOWER <= kinds[points[first - 1]] <= UPPER:
        first -= 1
    if not 1 <= dot - first <= 7 or LOWER <= kinds[points[first - 1]] <= DIGIT:
        return False
    after = kinds[points[following]]
    if dot - first == 1 and after != HAN:
        previous = first - 2 if kinds[points[first - 1]] == SPACE else first - 1
        chain_continues = LOWER <= after <= UPPER and kinds[points[following + 1]] == DOT
        in_chain = previous > 1 and kinds[points[previous]] == DOT and LOWER <= kinds[points[previous - 1]] <= UPPER
        in_chain = in_chain and not LOWER <= kinds[points[previous - 2]] <= UPPER
        if chain_continues or in_chain or (kinds[points[first]] == UPPER and points[first] != _I):
            return True  # e.g., U.S., J. Smith
    word = 0
    for i in range(first, dot):
        word = word << 8 | int(points[i]) | 0x20
    if word in _TITLES:
        return True
    return (word in _SHORT_FORMS and after != UPPER and after != HAN) or (word in _BEFORE_NUMBERS and after == DIGIT)
