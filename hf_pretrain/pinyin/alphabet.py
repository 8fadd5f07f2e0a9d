"""A tokenizer used one character at a time, so that nothing can shift the alignment of characters and readings."""

from collections.abc import Mapping

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..jit import leaf
from ..text.characters import DIGIT, HAN, LOWER, SPACE, code_points, is_spaced, kinds
from ..text.tokenization.vocabulary import Vocabulary
from .lexicon import USUAL, lexicon
from .syllables import KEY_IDS, KEYS, meanings

DROPPED = -1


class Alphabet:
    """`table[0, point]` is a character's token. `table[1, point]` is its token after a letter or a digit."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        vocabulary = Vocabulary.of(tokenizer)
        roles = [tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id, tokenizer.mask_token_id]
        if vocabulary.family != "wordpiece" or None in roles or vocabulary.unknown is None:
            raise InputError(
                "A pinyin model needs a BERT tokenizer with one token for each Chinese character, such as "
                "google-bert/bert-base-chinese. `hf-pretrain tokenizer --kind wordpiece` trains one."
            )
        self.tokens, self.unknown = vocabulary.tokens, vocabulary.unknown
        self.fingerprint = vocabulary.fingerprint()
        self.start, self.end, self.pad, self.mask = roles
        ids = {token: index for index, token in enumerate(self.tokens) if not vocabulary.special[index]}
        self.table = np.full((2, 0x110000), self.unknown, np.int32)
        self.table[:, kinds() <= SPACE] = DROPPED
        for character in [*map(chr, range(ord("A"), ord("Z") + 1)), *(token for token in ids if len(token) == 1)]:
            token = character if character in ids else character.lower()
            self.table[:, ord(character)] = ids.get(token, self.unknown)
            if is_spaced(character):
                self.table[1, ord(character)] = ids.get(vocabulary.continuation + token, self.table[0, ord(character)])

    def encode(self, text: str) -> list[int]:
        out = np.empty(len(text), np.int64)
        return out[: encode(code_points(text), self.table, kinds(), out, 0)].tolist()

    def can_label(self, points: np.ndarray) -> np.ndarray:
        return (kinds()[points] == HAN) & (self.table[0, points] != self.unknown)

    def fits(self, phrases: Mapping[str, list[int]]) -> np.ndarray:
        """`[key, token]`: the weight of the reading by which the key stands for that character, or 0 if none."""
        own = [ord(one) << 16 | key for text, keys in phrases.items() for one, key in zip(text, keys, strict=True)]
        pairs = np.concatenate([lexicon().attested, np.array(own, np.int64)])
        weights = np.concatenate([lexicon().weights, np.full(len(own), USUAL, np.uint8)])
        pairs, weights = (values[self.can_label(pairs >> 16)] for values in (pairs, weights))
        exact = np.zeros((len(KEYS), len(self.tokens)), np.uint8)
        np.maximum.at(exact, (pairs & 0xFFFF, self.table[0, pairs >> 16]), weights)
        return np.stack([exact[[KEY_IDS[syllable] for syllable in meanings(key)]].max(0) for key in KEYS])


@leaf
def encode(points: np.ndarray, table: np.ndarray, kinds: np.ndarray, out: np.ndarray, end: int) -> int:
    """Write the tokens of `points` at `out[end:]`, and return the new end."""
    in_word = False
    for point in points:
        token = table[int(in_word), point]
        if token != DROPPED:
            out[end] = token
            end += 1
        in_word = LOWER <= kinds[point] <= DIGIT
    return end
