"""Typing samples, from any Chinese text."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..data.corpus.token_corpus import TokenCorpus
from ..errors import InputError, check_ratios
from ..interfaces import Json
from ..rng import make_key, subkeys
from ..text.characters import kinds
from ..text.reading.documents import TextInputs
from .alphabet import Alphabet
from .readings import Phrases, checked_phrases
from .samples import TypingSample, TypingSettings, draw_samples
from .store import Part, ReadingStore
from .syllables import SLOTS, styles

LENGTH_WEIGHTS = {1: 10, 2: 50, 3: 50, 4: 40, 5: 15, 6: 10, 7: 5, 8: 2}
STYLE_WEIGHTS = (90, 2, 1)
ABBREVIATED_SHARE = 0.1


class PinyinInputDataset:
    """A map-style dataset with one typing sample for each Chinese character. The text is memory-mapped.

        dataset = PinyinInputDataset("corpus.jsonl", tokenizer)
        dataset[0]   # TypingSample('我们' [今|天] '去公园', ['jin', 'tian'])

    A row has the fields that `DataCollatorForPinyin` takes. It is a pure function of its index and the seed, and in
    a `SampleStream` of its position, so each epoch has new samples.

    Args:
        data: Text files, a `datasets` dataset, or a prepared corpus.
        tokenizer: A BERT tokenizer with one token for each Chinese character.
        py_style_weight: The weights of typing a syllable in full (zhong), by its initial (zh), by its first letter (z).
            By default (90, 2, 1).
        length_weights: The weights of the run lengths, in characters, up to 8.
        text_column: The field or column that holds the text.
        seed: The seed of the samples.
        abbreviated_share: The share of the runs that have no syllable in full, if the weights allow abbreviations.
            By default 0.1, or 0 if you give `py_style_weight`, so that the keys follow your weights.
        max_context: The most characters on each side of the cursor.
        phrases: Your own readings, as `pinyin_readings` takes them.
        part: "all" uses every document, "train" leaves out the held-out ones, and "held_out" keeps only those.
        hold_out_every: One document in this many is held out.
    """

    def __init__(
        self,
        data: TextInputs | TokenCorpus,
        tokenizer: PreTrainedTokenizerBase,
        py_style_weight: Sequence[float] | None = None,
        length_weights: Mapping[int, float] = LENGTH_WEIGHTS,
        text_column: str = "text",
        seed: int = 0,
        *,
        abbreviated_share: float | None = None,
        max_context: int = 32,
        phrases: Phrases | None = None,
        part: Part = "all",
        hold_out_every: int = 50,
    ) -> None:
        if abbreviated_share is None:
            abbreviated_share = ABBREVIATED_SHARE if py_style_weight is None else 0.0
        if py_style_weight is None:
            py_style_weight = STYLE_WEIGHTS
        check_ratios(abbreviated_share=abbreviated_share)
        if len(py_style_weight) != 3 or min(py_style_weight) < 0 or not sum(py_style_weight) > 0:
            raise InputError(f"py_style_weight is {py_style_weight}: give three weights, such as (90, 2, 1).")
        weights = [length_weights.get(length, 0) for length in range(1, SLOTS + 1)]
        if not set(length_weights) <= set(range(1, SLOTS + 1)) or min(weights) < 0 or not sum(weights) > 0:
            raise InputError(f"length_weights is {length_weights}: give weights for lengths from 1 to {SLOTS}.")
        if max_context < 0 or hold_out_every < 2 or part not in ("all", "train", "held_out"):
            raise InputError(
                "max_context must be 0 or more, hold_out_every 2 or more, and part all, train or held_out."
            )
        abbreviated = [0, *py_style_weight[1:]] if sum(py_style_weight[1:]) else py_style_weight
        sums = (np.cumsum(values, dtype=np.float64) for values in ([0, *weights], py_style_weight, abbreviated))
        self.settings = TypingSettings(next(sums), next(sums), next(sums), float(abbreviated_share), max_context)
        self.alphabet, self.seed, self.phrases = Alphabet(tokenizer), seed, checked_phrases(phrases)
        self.store = ReadingStore(data, tokenizer, self.alphabet, text_column, self.phrases, part, hold_out_every)
        self.num_tokens = self.store.points.length
        self.unknown_characters = self.store.unusable  # Chinese characters that are never labels.

    def __len__(self) -> int:
        return self.store.labels

    def __getitem__(self, index: int) -> TypingSample:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[TypingSample]:
        numbers = np.array([range(len(self))[index] for index in indices], np.int64)
        return self.draw(numbers, numbers, numbers)

    def draw(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> list[TypingSample]:
        """This is how a `SampleStream` reads rows."""
        store, alphabet = self.store, self.alphabet
        text = store.points.values, store.marks.values, store.counts.values, store.labels
        keys = subkeys(make_key(self.seed, "typing"), keys)
        special_ids = alphabet.start, alphabet.end, alphabet.pad
        rows = draw_samples(indices, keys, text, self.settings, alphabet.table, kinds(), styles(), special_ids)
        return [TypingSample(rows, index, store.points, key) for index, key in enumerate(keys.tolist())]

    def fingerprint(self) -> Json:
        settings = {name: np.asarray(value).tolist() for name, value in self.settings._asdict().items()}
        return {"text": self.store.digest, "tokenizer": self.alphabet.fingerprint, "seed": self.seed} | settings
