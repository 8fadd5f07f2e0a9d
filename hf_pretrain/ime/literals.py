"""Keys that are kept as they were typed: English words, digits and punctuation."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..pinyin.syllables import SYLLABLES, has_vowel
from .words import BREAK, LATIN, NUMBER

_WIDE = dict(zip(",.?!:;()[]<>\\", "，。？！：；（）【】《》、", strict=True))
_PINYIN = re.compile(f"(?:{'|'.join(filter(has_vowel, sorted(SYLLABLES)))})+")
_LONGEST = 24

# In nats. A Chinese word costs about 8, and an abbreviated syllable 3.5 more.
_KNOWN_WORD = 13.0
_UNKNOWN_WORD, _CAPITALISED_WORD, _LETTER = 15.0, 3.0, 3.5
_MARK = 6.0


class Literal(NamedTuple):
    start: int
    text: str
    cost: float
    symbol: str


class Literals:
    def __init__(self, latin_words: Iterable[str]) -> None:
        self._known = frozenset(latin_words)

    def ending(self, keys: str, prefix: str) -> Iterator[Literal]:
        """Those that end with the last key. `prefix` is the text before the keys."""
        end = len(keys)
        if not is_letter(keys[-1]):
            text = written(keys[-1], prefix + keys[:-1])
            yield Literal(end - 1, text, _MARK, NUMBER if keys[-1].isdigit() else BREAK)
            if re.fullmatch(r"\d,\d{3}", keys[-5:]):
                yield Literal(end - 4, keys[-4:], _MARK, NUMBER)
        for start in range(end - 1, max(end - _LONGEST, 0) - 1, -1):
            if not is_letter(keys[start]):
                return
            word = keys[start:]
            cost = (_UNKNOWN_WORD if word[0].islower() else _CAPITALISED_WORD) + _LETTER * len(word)
            if not _PINYIN.fullmatch(word):  # So women is pinyin. To keep it, type a capital or insert it.
                yield Literal(start, word, min(cost, _KNOWN_WORD) if word.lower() in self._known else cost, LATIN)


def is_letter(key: str) -> bool:
    return key.isascii() and key.isalpha()


def written(key: str, before: str) -> str:
    """A key that is not pinyin, as Chinese text has it: full-width punctuation, except inside 3.5 or 10:30."""
    if key == '"':
        return "”" if sum(map(before.count, '"“”')) % 2 else "“"
    return key if key in ".:" and before[-1:].isdigit() else _WIDE.get(key, key)
