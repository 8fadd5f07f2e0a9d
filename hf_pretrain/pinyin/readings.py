"""The reading of each character of a text."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import InputError
from ..jit import kernel
from ..text.boundaries import segment
from ..text.characters import code_points, is_han
from .lexicon import Lexicon, lexicon
from .syllables import KEY_IDS, KEYS, SYLLABLES, normalise, standard

Phrases = Mapping[str, str | Sequence[str]]
_NAMES = np.array([key or None for key in KEYS], object)


def pinyin_readings(text: str, phrases: Phrases | None = None) -> list[str | None]:
    """One toneless syllable for each Chinese character of `text`, simplified or traditional, and None for the rest.

        pinyin_readings("银行行长a")   # ["yin", "hang", "hang", "zhang", None]
        pinyin_readings("单田芳", phrases={"单田芳": "shan tian fang"})

    ü is written v. `phrases` win over the dictionaries, and may be spelled with tones, ü, u: or v.
    """
    return _NAMES[read(text, checked_phrases(phrases))[0]].tolist()


def checked_phrases(phrases: Phrases | None) -> dict[str, list[int]]:
    checked = {}
    for phrase, spelling in (phrases or {}).items():
        words = re.split(r"[\s']+", spelling.strip()) if isinstance(spelling, str) else spelling
        syllables = [standard(normalise(word).rstrip("012345")) for word in words]
        if len(syllables) != len(phrase) or not SYLLABLES.issuperset(syllables) or not all(map(is_han, phrase)):
            raise InputError(
                f"The phrase {phrase!r} with the reading {spelling!r} needs Chinese characters only, and one pinyin "
                "syllable for each, set apart by spaces."
            )
        checked[phrase] = [KEY_IDS[syllable] for syllable in syllables]
    return checked


def read(text: str, phrases: Mapping[str, list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Each character's reading as an id of `KEYS`, and whether a word begins there (with one more for the end)."""
    tables, points = lexicon(), code_points(text)
    folded = _fold(points, tables.simplified)
    word_starts = np.zeros(len(points) + 1, np.bool_)
    word_starts[0] = word_starts[np.cumsum(segment(folded))] = True
    readings = _read(points, folded, word_starts, tables)
    if phrases:
        for found in re.finditer("|".join(sorted(phrases, key=len, reverse=True)), text):
            readings[found.start() : found.end()] = phrases[found.group()]
    return readings, word_starts


@kernel
def _fold(points: np.ndarray, simplified: np.ndarray) -> np.ndarray:
    folded = points.copy()
    for i in range(len(points)):
        if 0xD800 <= points[i] < 0xE000:
            folded[i] = 0xFFFD
        elif points[i] < len(simplified):
            folded[i] = simplified[points[i]]
    return folded


@kernel
def _read(points: np.ndarray, folded: np.ndarray, word_starts: np.ndarray, tables: Lexicon) -> np.ndarray:
    """Take the longest phrase that lies within a word, or that is made of whole words.

    A phrase that straddles a word's edge is there by chance: 重 and 点 in 严重点.
    """
    readings = np.zeros(len(points), np.uint16)
    for at in range(len(points)):
        if points[at] < len(tables.alone):
            readings[at] = (tables.alone if word_starts[at] and word_starts[at + 1] else tables.in_word)[points[at]]
    at = 0
    while at < len(points):
        node, length, spelled_at, within = 0, 1, -1, True
        for end in range(at + 1, len(points) + 1):
            first, last = tables.first_child[node], tables.first_child[node + 1]
            node = first + np.searchsorted(tables.point[first:last], folded[end - 1])
            if node == last or tables.point[node] != folded[end - 1]:
                break
            if tables.spelled_at[node] >= 0 and (within or (word_starts[at] and word_starts[end])):
                length, spelled_at = end - at, tables.spelled_at[node]
            within = within and not word_starts[end]
        for i in range(length if spelled_at >= 0 else 0):
            # Folding joins characters that read differently, as 乾 and 幹 in 干.
            pair = np.int64(points[at + i]) << 16 | tables.spelled[spelled_at + i]
            if tables.attested[min(np.searchsorted(tables.attested, pair), len(tables.attested) - 1)] == pair:
                readings[at + i] = tables.spelled[spelled_at + i]
        at += length
    return readings
