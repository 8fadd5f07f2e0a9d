"""Learn more tokens for a trained tokenizer, as pieces of its own model. Its ids and its rules for words stay."""

import collections
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from ...errors import InputError
from ...interfaces import Json
from .merges import NewPiece, learn_pieces
from .vocabulary import Vocabulary, byte_of_character

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_CHARS = 16  # As in SentencePiece. Longer tokens come from boilerplate.
_UNKNOWN_PENALTY = 10.0  # Unigram scores an unknown character this far below its lowest piece.
_MERGE_BONUS = 1e-4
_DISTINCT_CHARS = 8


def extend_vocabulary(tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str], count: int) -> int:
    """Append up to `count` tokens that shorten `texts` the most. Returns the number added."""
    vocabulary, backend = Vocabulary(tokenizer), tokenizer.backend_tokenizer
    spec = json.loads(backend.to_str())
    model = spec["model"]
    rules = _rules_for(model, vocabulary)
    words = ((rules.split(word), times) for word, times in _count_words(backend, texts).items())
    learnt = learn_pieces(words, vocabulary.tokens, rules.join)
    pieces = list(itertools.islice(filter(rules.keeps, learnt), count))

    # Added tokens are numbered from the model's size whenever they are loaded, unless the model has them too.
    added = {token["content"]: token["id"] for token in sorted(spec["added_tokens"], key=lambda token: token["id"])}
    if model["type"] == "Unigram":
        _append_scored(model, [token for token, index in added.items() if index >= len(model["vocab"])], pieces)
    else:
        model["vocab"] |= added | {piece.text: index for index, piece in enumerate(pieces, len(vocabulary))}
    if model["type"] == "BPE":  # The new merges come last, so they only join what the old ones leave.
        model["merges"] += [list(piece.parts) for piece in pieces if piece.parts]
    backend.model = Tokenizer.from_str(json.dumps(spec)).model
    return len(pieces)


def _append_scored(model: Json, added: Sequence[str], pieces: Sequence[NewPiece]) -> None:
    """A new piece scores just above its two parts together, so it wins only where they would have been chosen."""
    scores = dict(model["vocab"])
    lowest = min(scores.values()) - _UNKNOWN_PENALTY
    for text, parts in [*(NewPiece(token, ()) for token in added), *pieces]:
        scores[text] = sum(scores[part] for part in parts) + _MERGE_BONUS if parts else lowest
        model["vocab"].append([text, scores[text]])


def _count_words(backend: Tokenizer, texts: Iterable[str]) -> collections.Counter[str]:
    """Count the words as the tokenizer's model sees them: normalised, and without the added tokens."""
    added = sorted((token.content for token in backend.get_added_tokens_decoder().values()), key=len, reverse=True)
    cut = re.compile("|".join(map(re.escape, added)) or "(?!)")
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    words = collections.Counter[str]()
    for text in itertools.chain.from_iterable(map(cut.split, texts)):
        text = normalizer.normalize_str(text) if normalizer else text
        words.update([word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text])
    return words


def _rules_for(model: Json, vocabulary: Vocabulary) -> "_SentencePieceRules":
    if model["type"] == "WordPiece":
        return _WordPieceRules(vocabulary)
    if model["type"] == "WordLevel" or vocabulary.continuation or model.get("end_of_word_suffix"):
        raise InputError(
            "--extend_vocab needs a byte BPE, SentencePiece or WordPiece tokenizer, and this one is of another kind. "
            "Append tokens with tokenizer.add_tokens(), save it, and give it as --tokenizer_name."
        )
    return _ByteRules(vocabulary) if vocabulary.family == "bytes" else _SentencePieceRules(vocabulary)


class _SentencePieceRules:
    """How the tokenizer splits a word, which neighbours may be merged, and which of the results become tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.known = vocabulary, set(vocabulary.tokens)
        self.model = vocabulary.backend.model

    def split(self, word: str) -> list[str]:
        """A character that the tokenizer lacks stands for itself, not as bytes or as the unknown token."""
        pieces: list[str] = []
        for is_known, run in itertools.groupby(word, self.known.__contains__):
            pieces += [token.value for token in self.model.tokenize("".join(run))] if is_known else run
        return pieces

    def join(self, left: str, right: str) -> str | None:
        """Many of these tokenizers see a whole text as one word, so keep words, punctuation and digits apart here."""
        last, first = (unicodedata.category(character)[0].replace("M", "L") for character in (left[-1], right[0]))
        fits = right[0] != "▁" and first not in "NC" and (left == "▁" or last == first)
        return left + right if fits and len(left + right) <= _MAX_CHARS else None

    def keeps(self, piece: NewPiece) -> bool:
        return True


class _ByteRules(_SentencePieceRules):
    def join(self, left: str, right: str) -> str | None:
        """Characters are completed first: a token that ends in the first bytes of the next one means nothing."""
        first, second = (bytes(map(byte_of_character().__getitem__, piece)) for piece in (left, right))
        text = (first + second).decode(errors="replace")
        inside_character = second[0] & 0xC0 == 0x80
        is_whole = text.encode() == first + second
        return left + right if (inside_character or is_whole) and len(text) <= _MAX_CHARS else None


class _WordPieceRules(_SentencePieceRules):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.mark = vocabulary.continuation
        self.longest = max(map(len, self.known))
        self.beginnings = {token[:end] for token in self.known for end in range(1, len(token))}
        self.old_parts: dict[str, list[str]] = {}

    def split(self, word: str) -> list[str]:
        return [] if len(word) > self.model.max_input_chars_per_word else list(self._longest_matches(word))

    def _longest_matches(self, word: str) -> Iterator[str]:
        mark = ""
        while word:
            sizes = range(min(len(word), self.longest), 1, -1)
            size = next((size for size in sizes if mark + word[:size] in self.known), 1)
            yield mark + word[:size]
            word, mark = word[size:], self.mark

    def join(self, left: str, right: str) -> str | None:
        piece = left + right.removeprefix(self.mark)
        return piece if len(piece) <= 2 * _MAX_CHARS else None

    def keeps(self, piece: NewPiece) -> bool:
        """WordPiece takes the longest match, so "unha" would turn "un ##happy" into "unha ##pp ##y".

        Such a piece is only a step towards longer ones, which hardly ever begin an unrelated word.
        """
        parts = self.old_parts[piece.text] = [old for part in piece.parts for old in self.old_parts.get(part) or [part]]
        bare = [part.removeprefix(self.mark) for part in parts]
        cuts_old_piece = any(self.mark + "".join(bare[at:]) in self.beginnings for at in range(1, len(bare)))
        return not cuts_old_piece or len("".join(bare)) >= _DISTINCT_CHARS
