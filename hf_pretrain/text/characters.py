"""The kinds of character that word and sentence rules distinguish."""

import codecs
import functools
import unicodedata

import numpy as np
import regex

# A `FULL_STOP` always ends a sentence. Whether a `STOP` or a `DOT` does depends on the text around it.
EDGE, SPACE, HAN, LOWER, UPPER, DIGIT, SYMBOL, PUNCTUATION, CLOSER, STOP, DOT, FULL_STOP = range(12)

_HAN_RANGES = ((0x3007, 0x3007), (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF))


def is_han(character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in _HAN_RANGES)


def is_spaced(character: str) -> bool:
    """Whether a word that begins with `character` is usually preceded by a space."""
    return character.isalnum() and not is_han(character)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(codecs.utf_32_le_encode(text, "surrogatepass")[0], np.uint32)


def text_of(points: np.ndarray) -> str:
    return codecs.utf_32_le_decode(points.data, "replace", True)[0]


@functools.cache
def kinds() -> np.ndarray:
    """The kind of every code point. Letters with no case count as `LOWER`; NUL marks a document boundary."""
    by_category = {"Lu": UPPER, "Lt": UPPER, "Pe": CLOSER, "Pf": CLOSER}
    by_class = {"L": LOWER, "M": LOWER, "N": DIGIT, "P": PUNCTUATION, "Z": SPACE}
    table = np.full(0x110000, SYMBOL, np.uint8)
    categories = map(unicodedata.category, map(chr, range(0x10000)))
    table[:0x10000] = [by_category.get(name) or by_class.get(name[0], SYMBOL) for name in categories]
    for first, last in _HAN_RANGES:
        table[first : last + 1] = HAN
    every = text_of(np.arange(len(table), dtype=np.uint32))
    for characters, kind in [
        ("\0", EDGE),
        ("\t\n\v\f\r\x85", SPACE),
        ("$+<=>^`|~", PUNCTUATION),
        ("".join(regex.findall(r"\p{Sentence_Terminal}", every)) + "；", FULL_STOP),
        ("".join(regex.findall(r"\p{Sentence_Break=ATerm}", every)), DOT),
        ("!?;", STOP),
    ]:
        table[code_points(characters)] = kind
    return table
