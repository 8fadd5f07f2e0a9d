"""Learn words and n-grams from a corpus."""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..arithmetic import ceil_div
from ..pinyin.dataset import PinyinInputDataset
from ..text.characters import text_of
from .dictionary import dictionary
from .ngrams import Ngrams
from .scripts import Script, script_of, to_simplified
from .words import BREAK, Entry, Words, cut_into_words, hashes

ORDER = 3
_MAX_CHARACTERS, _BLOCK = 20_000_000, 100_000
_CORPUS_SHARE = 0.35  # Of a word's probability. The rest is the dictionary's.
_SMALL_CORPUS = 10_000  # A corpus with this many words gets half of that share.
_LONGEST_WORD = 12
_LACKING_READING = 3.0  # In nats, at most: our own readings of the corpus miss some, such as dei for 得.
PHRASE_LOG_PROB = math.log(1e-5)


class Tables(NamedTuple):
    word_ngrams: Ngrams
    character_ngrams: Ngrams


class Learned(NamedTuple):
    words: Words
    tables: Tables
    latin: list[str]
    script: Script | None


def learn(datasets: Sequence[PinyinInputDataset]) -> Learned:
    documents = list(sample_documents(datasets, _MAX_CHARACTERS))
    script = script_of("".join(text[:100] for text in documents[:: ceil_div(len(documents), 1000)]))
    text = BREAK.join(["", *map(to_simplified, documents), ""])
    phrases = {to_simplified(phrase): ids for dataset in datasets for phrase, ids in dataset.phrases.items()}
    corpus = cut_into_words(text, phrases)
    symbols = corpus.symbols()
    words, distinct, probabilities = _merged(corpus, symbols, phrases)
    points = corpus.points.astype(np.int64)
    characters, counts = np.unique(points, return_counts=True)
    tables = Tables(
        Ngrams.learn(symbols, ORDER, distinct, probabilities),
        Ngrams.learn(points, ORDER, characters, counts / len(points)),
    )
    latin = collections.Counter(re.findall("[A-Za-z]{2,}", text))
    return Learned(words, tables, sorted({word.lower() for word, n in latin.most_common(50_000) if n > 1}), script)


def sample_documents(datasets: Sequence[PinyinInputDataset], characters: int) -> Iterator[str]:
    """The documents, or evenly spaced blocks of them if they have more than `characters`."""
    every = ceil_div(sum(dataset.num_tokens for dataset in datasets), characters)
    for points in (dataset.store.points.values for dataset in datasets):
        blocks = [points[start : start + _BLOCK] for start in range(0, len(points), _BLOCK * every)]
        yield from filter(None, ("\0" * (every > 1)).join(map(text_of, blocks)).split("\0"))


def _merged(
    corpus: Words, symbols: np.ndarray, phrases: Mapping[str, list[int]]
) -> tuple[Words, np.ndarray, np.ndarray]:
    """The dictionary with the corpus's words; and the corpus's distinct symbols, with their probabilities."""
    distinct, word_of, counts = np.unique(symbols, return_inverse=True, return_counts=True)
    _, first, reading_counts = np.unique(_identities(corpus), return_index=True, return_counts=True)
    found = corpus.take(first)._replace(
        log_probs=np.full(len(first), -np.inf, np.float32),
        reading_costs=(np.log(counts[word_of[first]] / reading_counts) / 2).astype(np.float32),
    )
    own = Words.of(Entry(phrase, ids, PHRASE_LOG_PROB) for phrase, ids in phrases.items())
    can_be_typed = np.minimum.reduceat(found.readings, found.offsets[:-1]) > 0
    found = found.take(np.flatnonzero(can_be_typed & (np.diff(found.offsets) <= _LONGEST_WORD)))
    words = dictionary().joined(found).joined(own)

    every, place = np.unique(np.concatenate([distinct, words.symbols()]), return_inverse=True)
    of_corpus, of_rows = place[: len(distinct)], place[len(distinct) :]
    share = _CORPUS_SHARE * corpus.size / (corpus.size + _SMALL_CORPUS)
    probabilities = np.zeros(len(every))
    np.maximum.at(probabilities, of_rows, (1 - share) * np.exp(words.log_probs))
    probabilities[of_corpus] += share * (counts - 0.5) / corpus.size

    # The more often the corpus has a word, the rarer is a reading that it lacks. The others have a row from the corpus.
    occurrences, known = np.zeros(len(every)), dictionary().size
    occurrences[of_corpus] = counts
    lacking = np.minimum(np.log1p(occurrences[of_rows[:known]]) / 2, _LACKING_READING)
    words.reading_costs[:known] = np.maximum(words.reading_costs[:known], lacking)

    words = words._replace(log_probs=np.log(probabilities[of_rows]).astype(np.float32))
    cheapest_first = np.argsort(words.reading_costs, stable=True)
    rows = cheapest_first[np.unique(_identities(words)[cheapest_first], return_index=True)[1]]
    return words.take(rows).by_reading(), distinct, probabilities[of_corpus]


def _identities(words: Words) -> np.ndarray:
    """A hash of each row's text and reading."""
    return hashes(words.offsets, words.points.astype(np.int64) << 16 | words.readings)
