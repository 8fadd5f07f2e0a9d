"""pypinyin's dictionaries, compiled into flat tables and cached."""

import collections
import functools
import importlib.metadata
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..storage import cached, digest
from ..text.characters import HAN, kinds
from .syllables import KEY_IDS, SYLLABLES, normalise

USUAL = 255  # The weight of a character's usual reading.
_REVISION = 4  # Raise it when the tables would come out differently.
_POINTS = 0x323B0  # Past the last Han character.
# Dictionaries list first the reading that is commonest inside words, or the oldest. These differ on their own.
_ALONE = {"长": "chang", "長": "chang", "嗯": "en", "谁": "shei", "誰": "shei", "著": "zhe"}


class Lexicon(NamedTuple):
    """Readings are ids of `KEYS`, with 0 for none. The phrases form a trie, whose root is node 0."""

    simplified: np.ndarray  # By code point.
    weights: np.ndarray  # For each of `attested`: how common that reading of the character is, from 1 to USUAL.
    alone: np.ndarray  # By code point: the reading of a word of one character.
    in_word: np.ndarray  # By code point: the reading inside a word that no dictionary has.
    attested: np.ndarray  # Sorted (code point << 16 | reading) that are in use.
    first_node: np.ndarray  # By code point: the root's child, or 0.
    first_child: np.ndarray  # By node, and one more: a node's children are numbered in a row, by code point.
    point: np.ndarray  # By node: the character that leads to it.
    spelled_at: np.ndarray  # By node: where the phrase that ends here has its readings in `spelled`, or -1.
    spelled: np.ndarray


@functools.cache
def identity() -> str:
    return digest(_REVISION, [importlib.metadata.version(name) for name in ("pypinyin", "pypinyin-dict", "opencc")])


@functools.cache
def lexicon() -> Lexicon:
    def build(folder: Path) -> None:
        folder.mkdir()
        for name, table in _compile()._asdict().items():
            np.save(folder / f"{name}.npy", table)

    folder = cached(f"pinyin/lexicon-{identity()}", build)
    return Lexicon(*(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in Lexicon._fields))


@functools.cache
def reading_id(toned: str) -> int:
    syllable = normalise(toned)
    return KEY_IDS[syllable] if syllable in SYLLABLES else 0


def _compile() -> Lexicon:
    import opencc
    from pypinyin.phrases_dict import phrases_dict
    from pypinyin.pinyin_dict import pinyin_dict
    from pypinyin_dict.phrase_pinyin_data import cc_cedict, large_pinyin

    possible = {
        point: [reading for reading in map(reading_id, toned.split(",")) if reading]
        for point, toned in pinyin_dict.items()
        if kinds()[point] == HAN
    }
    possible = {point: readings for point, readings in possible.items() if readings}
    simplified = np.arange(_POINTS, dtype=np.uint32)
    converted = opencc.OpenCC("t2s").convert("\n".join(map(chr, possible))).split("\n")
    simplified[list(possible)] = [ord(character[0]) for character in converted]

    phrases: dict[str, list[int]] = {}
    votes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for source in (large_pinyin.phrases_dict, phrases_dict, cc_cedict.phrases_dict):  # The later one wins.
        for phrase, toned in source.items():
            readings = [reading_id(options[0]) for options in toned]
            if len(phrase) > 1 and len(phrase) == len(readings) and all(ord(one) in possible for one in phrase):
                phrases[phrase] = [r * (r in possible[ord(one)]) for one, r in zip(phrase, readings, strict=True)]
    phrases = {phrase.replace("着", "著"): readings for phrase, readings in phrases.items()} | phrases  # As in Taiwan.
    fold = {point: int(simplified[point]) for point in possible}
    phrases = {phrase.translate(fold): readings for phrase, readings in phrases.items()} | phrases
    for phrase, readings in phrases.items():
        for character, reading in zip(phrase, readings, strict=True):
            votes[ord(character)][reading] += 1

    alone, in_word = np.zeros((2, _POINTS), np.uint16)
    weights = {}
    for point, readings in possible.items():
        counts = votes[fold[point]]
        alone[point] = KEY_IDS[_ALONE[chr(point)]] if chr(point) in _ALONE else readings[0]
        in_word[point] = max(readings, key=lambda reading: counts[reading] + 2 * (reading == readings[0]))
        for reading in filter(counts.get, readings):
            weights[point << 16 | reading] = math.ceil(USUAL * counts[reading] / max(counts.values()))
        # Phrases undercount what mostly stands alone, such as 的 read as de.
        weights[point << 16 | readings[0]] = weights[point << 16 | int(alone[point])] = USUAL
    attested, ordered = zip(*sorted(weights.items()), strict=True)
    return Lexicon(simplified, np.array(ordered, np.uint8), alone, in_word, np.array(attested), *_trie(phrases))


def _trie(readings: dict[str, list[int]]) -> tuple[np.ndarray, ...]:
    nodes = sorted({phrase[:end] for phrase in readings for end in range(len(phrase) + 1)}, key=lambda p: (len(p), p))
    number = {prefix: at for at, prefix in enumerate(nodes)}
    children = np.bincount([number[prefix[:-1]] for prefix in nodes[1:]], minlength=len(nodes))
    lengths = np.array([len(prefix) * (prefix in readings) for prefix in nodes])
    first_node = np.zeros(_POINTS, np.int32)
    first_node[[ord(character) for character in nodes[1 : 1 + children[0]]]] = range(1, 1 + children[0])
    return (
        first_node,
        np.concatenate([[1], 1 + np.cumsum(children)]).astype(np.int32),
        np.array([0, *(ord(prefix[-1]) for prefix in nodes[1:])], np.uint32),
        np.where(lengths, np.cumsum(lengths) - lengths, -1).astype(np.int32),
        np.array([reading for prefix in nodes for reading in readings.get(prefix, ())], np.uint16),
    )
