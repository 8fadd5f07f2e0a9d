"""Find the characters that a tokenizer turns into its unknown token, and add them to its vocabulary."""

import collections
import functools
import itertools
import json
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from ..characters import code_points, is_spaced
from .tokenizers import by_frequency
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class UnknownCharacters:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._is_unknown = functools.cache(self._test)

    def count(self, texts: Sequence[str]) -> collections.Counter[str]:
        text, found = "".join(texts), collections.Counter[str]()
        for start in range(0, len(text), 1 << 18):
            counts = np.bincount(code_points(text[start : start + (1 << 18)]))
            unknown = filter(self._is_unknown, np.flatnonzero(counts).tolist())
            found.update({chr(point): int(counts[point]) for point in unknown})
        return found

    def _test(self, point: int) -> bool:
        return self.vocabulary.unknown in self.vocabulary.backend.encode(chr(point), add_special_tokens=False).ids


def add_unknown_characters(tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str]) -> None:
    """Append the characters of `texts` that the tokenizer lacks, most frequent first. Existing ids do not change."""
    unknown, remaining = UnknownCharacters(Vocabulary.of(tokenizer)), iter(texts)
    counts = collections.Counter[str]()
    while batch := list(itertools.islice(remaining, 256)):
        counts += unknown.count(batch)
    size = len(tokenizer)
    _add_characters(tokenizer, by_frequency(counts))
    logger.info("Added %d tokens for %d unknown characters.", len(tokenizer) - size, len(counts))


def _add_characters(tokenizer: "PreTrainedTokenizerBase", characters: Iterable[str]) -> None:
    backend = tokenizer.backend_tokenizer
    spec = json.loads(backend.to_str())
    model = spec["model"]
    if model["type"] != "WordPiece" or len(model["vocab"]) != len(tokenizer):
        tokenizer.add_tokens(list(characters))
        return
    # An added token would cut a word in two. As a piece, "Q" leaves "Quick" one word, and "##Q" completes "SQL".
    for character in characters:
        form = backend.normalizer.normalize_str(character).strip() if backend.normalizer else character
        for letter in form:
            for piece in [letter, model["continuing_subword_prefix"] + letter][: 1 + is_spaced(letter)]:
                model["vocab"].setdefault(piece, len(model["vocab"]))
    backend.model = Tokenizer.from_str(json.dumps(spec)).model
