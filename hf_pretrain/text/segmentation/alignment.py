"""Align tokens to characters: to their original text if we have it, and otherwise to their decoded text.

Asking the tokenizer for offsets would make tokenizing 50% slower, and ids without text have none.
"""

from collections.abc import Sequence

import numpy as np
from tokenizers.normalizers import Normalizer

from ...jit import kernel, leaf
from ..characters import DIGIT, HAN, LOWER, PUNCTUATION, SPACE, SYMBOL, UPPER, code_points, kinds
from ..tokenization.vocabulary import offsets_of

_BLANK, _DOT, _QUOTE, _APOSTROPHE = (ord(character) for character in " .\"'")


class NormalForms:
    """Applies a tokenizer's normaliser to each character once, so that tokens can be aligned. Spaces are kept."""

    def __init__(self, normalizer: Normalizer | None) -> None:
        self.normalizer = normalizer
        self._forms = bytearray()
        self._spans = np.zeros((len(kinds()), 2), np.int32)  # Where each code point's form starts and ends in `_forms`.
        self._known = np.zeros(len(kinds()), np.bool_)

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The normalised texts' UTF-8 in one array, and the offsets of the texts."""
        points = code_points("".join(texts))
        for point in np.unique(points[~self._known[points]]).tolist():
            start = len(self._forms)
            self._forms += self._form(point).encode()
            self._spans[point], self._known[point] = (start, len(self._forms)), True
        return _replace(points, offsets_of([len(text) for text in texts]), np.array(self._forms, np.uint8), self._spans)

    def _form(self, point: int) -> str:
        if self.normalizer is None or kinds()[point] == SPACE:
            return chr(point)
        return self.normalizer.normalize_str(chr(point)).replace("▁", " ").strip()


@kernel
def _replace(
    points: np.ndarray, offsets: np.ndarray, forms: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    size = 0
    for point in points:
        size += spans[point, 1] - spans[point, 0]
    out, out_offsets = np.empty(size, np.uint8), np.zeros_like(offsets)
    end = 0
    for row in range(len(offsets) - 1):
        for point in points[offsets[row] : offsets[row + 1]]:
            for at in range(spans[point, 0], spans[point, 1]):
                out[end] = forms[at]
                end += 1
        out_offsets[row + 1] = end
    return out, out_offsets


@kernel
def align_tokens(
    tokens: np.ndarray,
    offsets: np.ndarray,
    texts: np.ndarray,
    text_offsets: np.ndarray,
    spellings: np.ndarray,
    spelling_offsets: np.ndarray,
    unknown: int,
    wordpiece: bool,
    kinds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows' code points, with NUL around each row, and the index at which each token starts.

    `texts` is UTF-8, and `text_offsets` is empty for bare ids. Space belongs to the token after it. A token that
    starts inside a character gets -1.
    """
    size = len(texts) + len(offsets) + len(tokens) + 4
    for token in tokens:
        size += spelling_offsets[token + 1] - spelling_offsets[token]
    out = np.zeros(size, np.uint8)
    starts = np.empty(len(tokens), np.int64)
    end = 1
    for row in range(len(offsets) - 1):
        ids, row_starts = tokens[offsets[row] : offsets[row + 1]], starts[offsets[row] : offsets[row + 1]]
        text = texts[text_offsets[row] : text_offsets[row + 1]] if len(text_offsets) else texts
        if len(text) and _align(ids, text, spellings, spelling_offsets, unknown, wordpiece, kinds, row_starts):
            out[end : end + len(text)] = text
            row_starts += end
            end += len(text) + 1
        else:
            end = _spell(ids, spellings, spelling_offsets, wordpiece, kinds, out, end, row_starts) + 1
    return _decode(out[:end], starts), starts


@leaf
def _read(text: np.ndarray, at: int) -> tuple[int, int]:
    """The code point at byte `at`, and the byte after it. A broken sequence reads as U+FFFD."""
    lead = int(text[at])
    if lead < 0x80:
        return lead, at + 1
    width = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    point, end = lead & (0x7F >> width), at + 1
    while end < min(at + width, len(text)) and text[end] & 0xC0 == 0x80:
        point = point << 6 | int(text[end] & 0x3F)
        end += 1
    return (point if lead >= 0xC2 and end == at + width and point < 0x110000 else 0xFFFD), end


@kernel
def _decode(text: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """UTF-8 to code points. `starts` goes from bytes to code points in place."""
    points = np.empty(len(text), np.uint32)
    count = at = token = 0
    while at < len(text):
        points[count], end = _read(text, at)
        while token < len(starts) and starts[token] < end:
            starts[token] = count if starts[token] == at else -1
            token += 1
        count, at = count + 1, end
    return points[:count]


@leaf
def _skip_space(text: np.ndarray, at: int, kinds: np.ndarray) -> int:
    while at < len(text):
        point, end = _read(text, at)
        if kinds[point] != SPACE:
            break
        at = end
    return at


@leaf
def _match(text: np.ndarray, at: int, spellings: np.ndarray, first: int, last: int, kinds: np.ndarray) -> int:
    """The byte after the piece `spellings[first:last]` if it comes next in `text`, spaces aside. Else -1."""
    while first < last and spellings[first] <= _BLANK:
        first += 1
    if first < last:
        at = _skip_space(text, at, kinds)
    for i in range(first, last):
        if at >= len(text) or text[at] != spellings[i]:
            return -1
        at += 1
    return at


@leaf
def _align(
    ids: np.ndarray,
    text: np.ndarray,
    spellings: np.ndarray,
    spelling_offsets: np.ndarray,
    unknown: int,
    wordpiece: bool,
    kinds: np.ndarray,
    starts: np.ndarray,
) -> bool:
    """Match the tokens against their text. False if they differ, as when a normaliser joined two characters."""
    at = 0
    for i in range(len(ids)):
        starts[i] = at
        if ids[i] != unknown:
            at = _match(text, at, spellings, spelling_offsets[ids[i]], spelling_offsets[ids[i] + 1], kinds)
            if at < 0:
                return False
            continue
        at = _skip_space(text, at, kinds)
        if at >= len(text):
            return False
        point, at = _read(text, at)
        if wordpiece and (kinds[point] == HAN or kinds[point] >= PUNCTUATION):
            continue
        while at < len(text):  # WordPiece gives up on a whole word, SentencePiece on a run of characters.
            point, end = _read(text, at)
            if kinds[point] == SPACE or (wordpiece and not LOWER <= kinds[point] <= SYMBOL):
                break
            if not wordpiece and i + 1 < len(ids):
                first, last = spelling_offsets[ids[i + 1]], spelling_offsets[ids[i + 1] + 1]
                if first < last and spellings[first] != _BLANK and _match(text, at, spellings, first, last, kinds) > 0:
                    break
            at = end
    return True


@leaf
def _spell(
    ids: np.ndarray,
    spellings: np.ndarray,
    spelling_offsets: np.ndarray,
    wordpiece: bool,
    kinds: np.ndarray,
    out: np.ndarray,
    end: int,
    starts: np.ndarray,
) -> int:
    """Write the tokens' text at `out[end:]`, a special token as NUL, and return the new end."""
    quoting = False
    for i in range(len(ids)):
        starts[i] = end
        first, last = spelling_offsets[ids[i]], spelling_offsets[ids[i] + 1]
        if first == last:
            end += 1
            continue
        if wordpiece and spellings[first] == _BLANK and end > 1:  # WordPiece lost the spaces: guess where none was.
            mark, before, after = out[end - 1], kinds[out[end - 2] & 0x7F], kinds[spellings[first + 1] & 0x7F]
            plain = out[end - 2] < 0x80 and spellings[first + 1] < 0x80
            decimal = mark == _DOT and plain and before == DIGIT and after == DIGIT
            contraction = mark == _APOSTROPHE and plain and LOWER <= before <= UPPER
            if decimal or contraction or (mark == _QUOTE and quoting):
                first += 1
        if wordpiece and spellings[first] == _QUOTE and not quoting:
            out[end] = _BLANK
            end += 1
        quoting ^= spellings[last - 1] == _QUOTE
        for j in range(first, last):
            out[end] = spellings[j]
            end += 1
    return end
