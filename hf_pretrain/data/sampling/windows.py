"""A corpus cut into windows that fit a model."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic import ceil_div
from ...errors import InputError
from ...interfaces import Json
from ...jit import kernel
from ...storage import PathLike, digest
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.earlier_sentences import lacks_sentence_ends, vocabulary_to_check
from ..corpus.end_tokens import moved_spans, with_end_tokens
from ..corpus.indexes import sentence_windows, with_boundaries
from ..corpus.token_corpus import TokenCorpus, open_corpus
from ..formats.arrays import TokenFile
from ..formats.foreign import check_ids
from .sample import Rows, Sample
from .start_tokens import StartTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class MemmapDataset:
    """A map-style dataset of `Sample`s over a memory-mapped corpus. An epoch holds every token once.

        windows = MemmapDataset("corpus/", max_length=128, split="sentences")
        print(len(windows), windows[0])

    Args:
        path: A `TokenCorpus`, or any path that `TokenCorpus` accepts. What is at a URL is downloaded to the cache.
        max_length: The row's length, special tokens included: give the collator the same number.
        dtype: The type of the ids, such as "uint16". Needed only for a file that has no header or index.
        split: "tokens" cuts equal windows across documents, on a grid that a `SampleStream` shifts each epoch; the
            last one holds the remainder. "sentences" packs whole sentences of one document, without its end token.
        reserve: How many positions to leave for special tokens. By default 2 for "sentences" and 0 for "tokens".
        tokenizer: If given, it is checked against the corpus. In other tools' files it finds the sentences, and gives
            the end token for documents that have none.
        language: The mBART language code of these rows.
        spans: The (start, stop) token ranges to use. By default the whole corpus.
        start_token_id: For split="tokens": put this token before each document and each row. A causal model whose
            tokenizer begins a text with one, as those of Llama and Gemma do, needs it.
    """

    def __init__(
        self,
        path: TokenCorpus | PathLike | Sequence[PathLike],
        max_length: int,
        dtype: DTypeLike | None = None,
        split: Literal["tokens", "sentences"] = "tokens",
        reserve: int | None = None,
        *,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        language: str | None = None,
        spans: Sequence[tuple[int, int]] | None = None,
        start_token_id: int | None = None,
    ) -> None:
        if split not in ("tokens", "sentences"):
            raise InputError(f"split is {split!r}: choose 'tokens' or 'sentences'.")
        reserve = (2 if split == "sentences" else 0) if reserve is None else reserve
        if not 0 <= reserve < max_length:
            raise InputError(f"max_length {max_length} leaves no room for text beside {reserve} special tokens.")
        self.corpus = path if isinstance(path, TokenCorpus) else TokenCorpus(path, dtype)
        if self.corpus.source.is_remote:
            self.corpus = open_corpus(self.corpus.source)
        self.max_length, self.split, self.language = max_length, split, language
        self.capacity = max_length - reserve
        self._spans = [(0, self.corpus.num_tokens)] if spans is None else sorted((int(a), int(b)) for a, b in spans)

        files = self.corpus.files
        separator = next((manifest["separator"] for manifest in self.corpus.manifests.values()), None)
        vocabulary = None if tokenizer is None else Vocabulary.of(tokenizer)
        self._vocab_size = None  # Set if the rows must be checked against it: `check_tokenizer` reads only a sample.
        if vocabulary is not None:
            self.corpus.check_tokenizer(vocabulary)
            separator = vocabulary.separator
            self._vocab_size = len(vocabulary) if any(file.format != "hf_pretrain" for file in files) else None
        if split == "sentences":
            files = _with_sentences(self.corpus, vocabulary)
        elif vocabulary is not None:
            files = with_end_tokens(files, vocabulary)
        read_spans = moved_spans(self._spans, self.corpus.files, files)

        self._start_tokens = None
        if start_token_id is not None:
            if split != "tokens" or self.capacity < 2:
                raise InputError("start_token_id needs split='tokens' and rows of 2 tokens or more.")
            self._start_tokens = StartTokens(files, read_spans, start_token_id, separator)
            files, self.capacity = self._start_tokens.files, self.capacity - 1
        self._concatenated = ConcatenatedTokens(files, read_spans)
        self.num_tokens = (self._start_tokens or self._concatenated).length
        if split == "tokens" and self.num_tokens < self.capacity and spans is None:
            raise InputError(
                f"{self.corpus.path} has {self.num_tokens} tokens, fewer than one window of {self.capacity}. "
                "Give more text, or a smaller max_length."
            )

        self._index = None
        if split == "sentences":
            identity = [[file.tokens, file.boundaries] for file in files], self._spans
            self._index = sentence_windows(
                self._concatenated, self.capacity, separator, identity, self.corpus.index_folder
            )
        # A step that is coprime to the window visits every offset, and near the golden ratio it spreads them evenly.
        steps = range(round(0.618 * self.capacity), self.capacity + 2)
        self._grid_step = next(step for step in steps if math.gcd(step, self.capacity) == 1)

    def __len__(self) -> int:
        return ceil_div(self.num_tokens, self.capacity) if self._index is None else self._index.length // 2

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        numbers = np.array([range(len(self))[index] for index in indices], np.int64)
        return self.draw(numbers, np.zeros_like(numbers), None)

    def draw(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray | None) -> list[Sample]:
        """The windows as they are in the given epochs. This is how a `SampleStream` reads them."""
        rows = self._read(*self.extents(indices, epochs), keys)
        if self._vocab_size is not None:
            check_ids(self.corpus.path, rows.tokens, self._vocab_size)
        return rows.samples()

    def lengths(self, indices: np.ndarray, epochs: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The lengths of what `draw` would give, without reading it."""
        return self.extents(indices, epochs)[1]

    def extents(self, indices: np.ndarray, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's first position and length."""
        if self._index is None:
            return _grid(indices, epochs, self.capacity, self._grid_step, self.num_tokens)
        return self._index.values[2 * indices], self._index.values[2 * indices + 1]

    def positions_of(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """Each start and stop of these sorted spans of the corpus, counted as `extents` counts."""
        files = self._concatenated.files
        edges = np.array(moved_spans(spans, self.corpus.files, files), np.int64).ravel()
        starts, stops = np.array(moved_spans(self._spans, self.corpus.files, files), np.int64).T
        within = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
        edges = np.clip(edges, starts[within], stops[within])
        if self._start_tokens is not None:
            return np.array(list(map(self._start_tokens.position_of, within.tolist(), edges.tolist())))
        return offsets_of(stops - starts)[within] + edges - starts[within]

    def fingerprint(self) -> Json:
        return {
            "text": text_digest(self.corpus, self._spans, self.language),
            "windows": f"{len(self)} of up to {self.capacity} tokens, split by {self.split}",
        } | ({"start token": self._start_tokens.token} if self._start_tokens else {})

    def _read(self, starts: np.ndarray, lengths: np.ndarray, keys: np.ndarray | None) -> Rows:
        concatenated = self._concatenated
        languages = None if self.language is None else [self.language] * len(starts)
        if self._start_tokens is not None:
            read = self._start_tokens.read(concatenated, starts, lengths)
            return Rows(*read, concatenated.segmented, keys, languages)
        pieces, offsets = concatenated.locate(starts, lengths)
        size = int(offsets[-1])
        boundaries = functools.partial(concatenated.boundaries, pieces, size)
        return Rows(concatenated.tokens(pieces, size), offsets, boundaries, concatenated.segmented, keys, languages)


def _with_sentences(corpus: TokenCorpus, vocabulary: Vocabulary | None) -> list[TokenFile]:
    files = corpus.files
    if vocabulary is None and any(file.boundaries is None for file in files):
        raise InputError(f"{corpus.path} marks no sentences. Pass tokenizer= to find them, or use split='tokens'.")
    vocabulary = vocabulary or vocabulary_to_check(corpus.source)
    if vocabulary is None:
        return files
    if lacks_sentence_ends(corpus.source, vocabulary):
        files = [dataclasses.replace(file, boundaries=None) for file in files]
    return [with_boundaries(file, vocabulary) for file in files]


def text_digest(corpus: TokenCorpus, spans: Sequence[tuple[int, int]], language: str | None) -> str:
    """The part of a fingerprint that does not depend on how the text is cut."""
    return digest(corpus.fingerprint, spans, language)


@kernel
def _grid(indices: np.ndarray, epochs: np.ndarray, width: int, step: int, total: int) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of each window. The last windows wrap around, to cover the tokens that the shift skips."""
    return indices * width + epochs % width * step % width, np.minimum(width, total - indices * width)
