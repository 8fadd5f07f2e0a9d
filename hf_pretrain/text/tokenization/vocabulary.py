"""A tokenizer's tokens, special ids and spellings, as plain tables."""

import functools
import json
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from typing import TYPE_CHECKING, Literal

import numpy as np
from tokenizers import Tokenizer

from ...errors import InputError
from ...interfaces import Json
from ...storage import digest
from ..characters import is_spaced

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SENTINEL = re.compile(r"▁?<extra_id_\d+>")  # mT5's are pieces of its model, with the mark of a word's start.
# The fingerprint includes this text's ids, to cover the normaliser and the merges. Stored corpora depend on it.
_PROBE = "The Quick brown fox's 12,345.6 tokenizations  (中文的句子。)"

Family = Literal["bytes", "wordpiece", "sentencepiece", "unknown"]
_made: "weakref.WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, Vocabulary]]" = weakref.WeakKeyDictionary()


class Vocabulary:
    """A snapshot of a `transformers` tokenizer that turns text into ids in which no special token ever occurs."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{type(tokenizer).__name__} is not supported: use a tokenizer that has a tokenizer.json "
                "(WordPiece, byte BPE or SentencePiece), as AutoTokenizer.from_pretrained returns for most models."
            )
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        ids = tokenizer.get_vocab()
        self.tokens = [""] * (max(ids.values()) + 1)
        for token, index in sorted(ids.items()):
            self.tokens[index] = token
        self.family = _family(spec)
        self.continuation: str = spec["model"].get("continuing_subword_prefix") or ""
        self.unknown: int | None = tokenizer.unk_token_id
        self.separator: int | None = first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
        self._added = {token["id"] for token in spec["added_tokens"]}

        reserved = {token["id"] for token in spec["added_tokens"] if token["special"]}
        reserved |= {index for token, index in ids.items() if SENTINEL.fullmatch(token)}
        reserved |= set(tokenizer.all_special_ids) - {None}
        self.special = np.zeros(len(self.tokens), np.bool_)
        self.special[list(reserved)] = True
        self.ordinary = np.flatnonzero(~self.special & np.array([bool(token) for token in self.tokens]))
        if self.unknown == self.separator:  # GPT-2 names its end token as the unknown one, and never emits it.
            self.unknown = None
        if self.unknown is not None:  # It stands for text, and is noised like text.
            self.special[self.unknown] = False
        self.spec = _hide_tokens(spec, {self.tokens[index] for index in reserved})
        self._fingerprints: dict[int, str] = {}

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "Vocabulary":
        """Cached for each tokenizer, and rebuilt if the tokenizer has changed."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        stages = backend and [repr(part) for part in (backend.normalizer, backend.pre_tokenizer)]
        roles = tokenizer.unk_token_id, tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.all_special_tokens
        state = id(backend), len(tokenizer), stages, roles
        if tokenizer not in _made or _made[tokenizer][0] != state:
            _made[tokenizer] = state, cls(tokenizer)
        return _made[tokenizer][1]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getstate__(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "backend"}

    @functools.cached_property
    def backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.spec)
        backend.encode_special_tokens = True
        return backend

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' ids in one array, and the offsets of the texts."""
        return concatenate([row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=False)])

    def fingerprint(self, size: int | None = None) -> str:
        """A hash of the first `size` tokens, so that a corpus still matches after tokens are added."""
        size = min(size or len(self), len(self))
        if size not in self._fingerprints:
            backend = self.backend if size == len(self) else self._backend_before(size)
            self._fingerprints[size] = digest(self.tokens[:size], backend.encode(_PROBE, add_special_tokens=False).ids)
        return self._fingerprints[size]

    def older_pieces(self, size: int) -> list[list[int]]:
        """For each id from `size` on, the ids below `size` that it replaces. A special token replaces none."""
        older = self._backend_before(size)

        def pieces(index: int, token: str) -> list[int]:
            if self.special[index] or not token:
                return []
            if index in self._added:
                return older.encode(token, add_special_tokens=False).ids
            found = [piece.id for piece in older.model.tokenize(token)]
            if found and self.continues(token) and not self.continues(self.tokens[found[0]]):  # It spelled the mark.
                return [] if self.unknown is None else [self.unknown]
            return found

        return [pieces(index, token) for index, token in enumerate(self.tokens[size:], size)]

    def in_older_tokens(self, rows: Iterable[np.ndarray], older: "Vocabulary") -> Iterator[list[int]]:
        """Each row as `older`, which has our first tokens, would have encoded its text."""
        size, pieces = len(older), self.older_pieces(len(older))
        for row in rows:
            result: list[int] = []
            for is_special, group in groupby(row.tolist(), self.special.__getitem__):
                ids = list(group)
                if not is_special and any(index >= size and index in self._added for index in ids):
                    # Such a token has also cut the words beside it.
                    result += older.encode([self.backend.decode(ids).strip("\ufffd")])[0].tolist()
                else:
                    result += chain.from_iterable([index] if index < size else pieces[index - size] for index in ids)
            yield result

    def _backend_before(self, size: int) -> Tokenizer:
        """The tokenizer as it was when it had `size` tokens."""
        spec = json.loads(self.spec)
        model = spec["model"]
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < size]
        if isinstance(model["vocab"], list):
            model["vocab"] = model["vocab"][:size]
        else:
            later = {piece for piece, index in model["vocab"].items() if index >= size}
            model["vocab"] = {piece: index for piece, index in model["vocab"].items() if index < size}
            if "merges" in model:
                model["merges"] = [
                    [left, right]
                    for left, right in model["merges"]
                    if later.isdisjoint([left, right, left + right.removeprefix(self.continuation)])
                ]
        backend = Tokenizer.from_str(json.dumps(spec))
        backend.encode_special_tokens = True
        return backend

    @functools.cached_property
    def spellings(self) -> tuple[np.ndarray, np.ndarray]:
        """The UTF-8 bytes that each token stands for, in one array, and the offsets of the tokens."""
        spelled = [self._spell(index, token) for index, token in enumerate(self.tokens)]
        return np.frombuffer(b"".join(spelled), np.uint8).copy(), offsets_of([len(piece) for piece in spelled])

    def spell(self, tokens: np.ndarray, offsets: np.ndarray) -> Iterator[str]:
        """The text of each row, without special tokens. Far quicker than decoding, but spaces may differ."""
        data, edges = self.spellings
        sizes = np.diff(edges)[tokens] * (tokens != self.unknown)
        ends = offsets_of(sizes)
        text = data[np.repeat(edges[tokens] - ends[:-1], sizes) + np.arange(ends[-1])].tobytes()
        return (text[start:stop].decode(errors="ignore") for start, stop in pairwise(ends[offsets].tolist()))

    def _spell(self, index: int, token: str) -> bytes:
        if self.special[index] or not token:
            return b""
        if index == self.unknown:
            return (" \ufffd" if self.family == "wordpiece" else "\ufffd").encode()
        if self.family == "bytes":
            byte_of = byte_of_character()
            if index in self._added or not all(character in byte_of for character in token):
                return token.encode()
            return bytes(byte_of[character] for character in token)
        if self.family == "sentencepiece":
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                return bytes([int(token[3:5], 16)])
            return token.replace("▁", " ").encode()
        if self.continues(token):
            return token.removeprefix(self.continuation).encode()
        return (" " + token if is_spaced(token[0]) or token in "([{“‘«" else token).encode()

    def continues(self, token: str) -> bool:
        """Whether WordPiece marks `token` as the rest of a word."""
        return bool(self.continuation) and token.startswith(self.continuation) and token != self.continuation


def first_id(*candidates: int | None) -> int | None:
    return next((candidate for candidate in candidates if candidate is not None), None)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """[0, a, a + b, ...] for lengths [a, b, ...]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Lists or arrays of ids as one int64 array, and the offsets of the rows."""
    offsets = offsets_of([len(row) for row in rows])
    if len(rows) and isinstance(rows[0], np.ndarray):
        return np.concatenate(rows, dtype=np.int64, casting="unsafe"), offsets
    return np.fromiter(chain.from_iterable(rows), np.int64, offsets[-1]), offsets


def _family(spec: Json) -> Family:
    if spec["model"]["type"] in ("WordPiece", "WordLevel"):
        return "wordpiece"
    stages = json.dumps([spec["normalizer"], spec["pre_tokenizer"], spec["decoder"]], ensure_ascii=False)
    if '"ByteLevel"' in stages:
        return "bytes"
    return "sentencepiece" if "▁" in stages else "unknown"


def _hide_tokens(spec: Json, names: set[str]) -> str:
    """The tokenizer's JSON with `names` renamed, so that no text matches them and every id stays.

    `split_special_tokens` is not enough: a Unigram model has `</s>` and `<extra_id_0>` as pieces of its own.
    """
    hidden = {name: f"\U0010fffd{number}\U0010fffc" for number, name in enumerate(sorted(names))}
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): index for piece, index in model["vocab"].items()}
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if names.isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if model.get("dropout"):
        model["dropout"] = None
    for token in spec["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    return json.dumps({**spec, "post_processor": None, "padding": None, "truncation": None}, ensure_ascii=False)


@functools.cache
def byte_of_character() -> dict[str, int]:
    """Byte BPE writes each byte as one printable character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
