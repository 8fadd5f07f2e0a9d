"""`tokie`, a faster tokenizer, for the texts on which it gives the same ids as `tokenizers`."""

import importlib.util
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...jit import kernel
from ..characters import DIGIT, EDGE, HAN, SPACE, SYMBOL, UPPER, code_points, kinds
from .vocabulary import Vocabulary, concatenate, offsets_of

logger = logging.getLogger(__name__)

# What a reimplementation tends to get wrong: accents, marks, controls, wide forms, runs of space, very long words.
_EDGE_CASES = [
    "Café naïve ÅNGSTRÖM e\u0301 İß ﬁn ½ x² don't I'LL 1234567 3.14",
    "  two  spaces\tand\n\nlines \n end ",
    "中文，ＡＢＣ１２３（“引号”）……——\u3000𠮷〇 カタカナ 한국어",
    "😀👍🏽 zero\u200bwidth soft\xadhyphen\xa0nbsp \x07 \ufffd <mask> [MASK] </s>",
    "a" * 120,
]
_LONGEST_RUN = 2400  # In characters, of up to 4 bytes. tokie's BPE cuts a word of 10,000 bytes at arbitrary places.
LONGEST_TEXT = (1 << 16) - 1  # In bytes. tokie cuts a longer text for its threads, even inside a character.
_UNTRIED, _SAME, _OTHER = range(3)


class Tokie:
    """Its Unicode tables differ from the tokenizer's, so each new character is tested in both."""

    def __init__(self, vocabulary: Vocabulary, path: Path) -> None:
        import tokie

        self._vocabulary = vocabulary
        self._backend: Any = tokie.Tokenizer.from_json(str(path))
        self._verdicts = np.zeros(len(kinds()), np.uint8)
        # Byte BPE splits words where the class of character changes. SentencePiece's BPE may not split at all.
        self._classes = np.zeros(len(kinds()), np.uint8)
        if vocabulary.family == "bytes":
            edges = [EDGE, SPACE, UPPER, DIGIT]
            self._classes = np.searchsorted(edges, np.minimum(kinds(), SYMBOL)).astype(np.uint8)
            self._classes[kinds() == HAN] = edges.index(UPPER)
        self._longest = _LONGEST_RUN if type(vocabulary.backend.model).__name__ == "BPE" else np.iinfo(np.int64).max

    @classmethod
    def load(cls, vocabulary: Vocabulary) -> "Tokie | None":
        if importlib.util.find_spec("tokie") is None:
            return None
        import tokie

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_text(vocabulary.spec, encoding="utf-8")
            try:
                loaded = cls(vocabulary, path)
            except tokie.TokieError:
                logger.info("tokie cannot load this tokenizer, so it is not used.")
                return None
        return loaded if loaded._matches(loaded._encode(_EDGE_CASES), _EDGE_CASES) else None

    def agrees_on(self, texts: Sequence[str]) -> bool:
        return self._matches(self.encode(texts), texts)

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        points, offsets = code_points("".join(texts)), offsets_of([len(text) for text in texts])
        worst = _worst_verdicts(points, offsets, self._verdicts, self._classes, self._longest)
        if _UNTRIED in worst:
            self._try(np.unique(points[self._verdicts[points] == _UNTRIED]))
            worst = _worst_verdicts(points, offsets, self._verdicts, self._classes, self._longest)
        if _OTHER not in worst:
            return self._encode(texts)
        rows: dict[int, np.ndarray] = {}
        for verdict, encode in ((_SAME, self._encode), (_OTHER, self._vocabulary.encode)):
            if numbers := np.flatnonzero(worst == verdict).tolist():
                rows |= zip(numbers, _split(*encode([texts[number] for number in numbers])), strict=True)
        return concatenate([rows[number] for number in range(len(texts))])

    def _encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens, lengths = self._backend.encode_batch_flat(list(texts), add_special_tokens=False)
        return tokens.astype(np.int64), offsets_of(lengths)

    def _matches(self, encoded: tuple[np.ndarray, np.ndarray], texts: Sequence[str]) -> bool:
        same = all(map(np.array_equal, encoded, self._vocabulary.encode(texts)))
        if not same:
            logger.info("tokie does not reproduce this tokenizer's ids, so it is not used.")
        return same

    def _try(self, points: np.ndarray) -> None:
        texts = [f"a{one}s {one}{one} 1{one}.{one}" for one in map(chr, points.tolist())]
        pairs = zip(_split(*self._encode(texts)), _split(*self._vocabulary.encode(texts)), strict=True)
        self._verdicts[points] = [_SAME if one.tobytes() == other.tobytes() else _OTHER for one, other in pairs]


def _split(tokens: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, offsets[1:-1])


@kernel
def _worst_verdicts(
    points: np.ndarray, offsets: np.ndarray, verdicts: np.ndarray, classes: np.ndarray, longest: int
) -> np.ndarray:
    """For each text. One that is too long, or has a run of one class above `longest`, counts as `_OTHER`."""
    worst = np.full(len(offsets) - 1, _SAME, np.uint8)
    for row in range(len(worst)):
        seen = run = most = size = 0
        before = 0
        for point in points[offsets[row] : offsets[row + 1]]:
            seen |= 1 << verdicts[point]
            run = run * (classes[point] == before) + 1
            size += 1 + (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            most, before = max(most, run), classes[point]
        if seen & 1 << _UNTRIED:
            worst[row] = _UNTRIED
        elif seen & 1 << _OTHER or most > longest or size > LONGEST_TEXT:
            worst[row] = _OTHER
    return worst
