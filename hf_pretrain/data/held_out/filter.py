"""Tell which text must stay out of training: the held-out text, its copies, and what quotes it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
import xxhash
from tqdm.auto import tqdm

from ...storage import digest
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from ..workers import available_cores, ordered_map
from .copy_index import LONGEST_COPY, NGRAM, CopyIndex, document_hashes
from .ngrams import distinct
from .spans import Spans, as_spans, joined

Result = TypeVar("Result")

_STOCK_PHRASE = 20  # In n-grams. Any text may quote a document that has fewer.
_LONGEST_DROPPED = 1 << 15  # In tokens, for a quote in it.
_SCANNED_ALONE = 1 << 24  # Tokens. Workers would take longer to start.


class Passages(NamedTuple):
    """Held-out documents, or pieces of them. A document that quotes one that `is_cut_out` loses only the quote."""

    tokens: np.ndarray
    sizes: np.ndarray
    hashes: np.ndarray
    is_cut_out: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, offsets: np.ndarray, separator: int | None) -> Self:
        is_piece = tokens[offsets[1:] - 1] != separator
        return cls(tokens, np.diff(offsets), document_hashes(tokens, offsets), is_piece)

    @classmethod
    def together(cls, parts: Sequence[Self]) -> Self:
        none = cls.of(np.empty(0, np.int64), np.zeros(1, np.int64), None)
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def only(self, keep: np.ndarray) -> Self:
        tokens = self.tokens[np.repeat(keep, self.sizes)]
        return type(self)(tokens, self.sizes[keep], self.hashes[keep], self.is_cut_out[keep])


class HeldOutFilter:
    """Of the `passages` it finds near copies and quotes. Of the documents with `hashes`, only exact copies."""

    def __init__(self, passages: Passages, hashes: Sequence[np.ndarray], separator: int | None) -> None:
        self._passages = passages
        self._separator = separator
        self._index = CopyIndex(passages.tokens, offsets_of(passages.sizes), separator)
        self.hashes = distinct(np.concatenate([passages.hashes, *hashes]))
        inputs = (self.hashes, passages.hashes, passages.is_cut_out)
        self.key = digest([xxhash.xxh3_128_hexdigest(values.tobytes()) for values in inputs], separator)

    def spans(self, tokens: np.ndarray, offsets: np.ndarray) -> Spans:
        """What must stay out of training, of the documents `tokens[offsets[i]:offsets[i + 1]]`.

        A document goes if it is held out, copies one that is, or quotes more than a phrase of it. But a long document,
        or a piece of one, is cut around the quotes: in a file with no separators, it may be much of the corpus.
        """
        if len(offsets) < 2 or not len(self.hashes):
            return []
        tokens = tokens.astype(np.int64)
        sizes = np.diff(offsets)
        goes = is_among(document_hashes(tokens, offsets), self.hashes)
        rows, owners, matches = self._index.copies(tokens, offsets)
        is_cut = (sizes > _LONGEST_DROPPED) | (tokens[offsets[1:] - 1] != self._separator)
        is_cut[rows[self._passages.is_cut_out[owners]]] = True
        is_quote = sizes[rows] > LONGEST_COPY * self._index.sizes[owners]
        goes[rows[~is_quote | (~is_cut[rows] & (self._index.weights[owners] >= _STOCK_PHRASE))]] = True
        is_out = np.repeat(goes, sizes)
        if is_cut.any():
            is_out |= np.repeat(is_cut, sizes) & _quoted(matches, len(tokens))
        return as_spans(np.flatnonzero(np.diff(is_out, prepend=False, append=False)))

    def scan(self, corpus: TokenCorpus) -> Spans:
        blocks = each_block(corpus, self._separator, self.spans) if len(self.hashes) else ()
        return joined((first + start, first + stop) for first, spans in blocks for start, stop in spans)


def each_block(
    corpus: TokenCorpus, separator: int | None, examine: Callable[[np.ndarray, np.ndarray], Result]
) -> Iterator[tuple[int, Result]]:
    """Each block's first token, and what `examine` says of its tokens and its documents' offsets."""
    blocks = Blocks(corpus, separator)
    spans = list(blocks.spans())
    workers = available_cores() if corpus.num_tokens > _SCANNED_ALONE else 1
    results = ordered_map(lambda span: examine(*blocks.read(*span)), spans, workers)
    shown = tqdm(results, "Finding copies", len(spans), unit="M tokens", delay=2)
    return zip((start for start, _ in spans), shown, strict=True)


def is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted. `np.isin` would sort it again for each block."""
    return np.searchsorted(known, hashes, "left") < np.searchsorted(known, hashes, "right")


def _quoted(matches: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` tokens, whether it is in a run of matching n-grams that is longer than a phrase."""
    ahead = matches[_STOCK_PHRASE - 1 :]
    starts = matches[: len(ahead)][ahead - matches[: len(ahead)] < _STOCK_PHRASE]
    depth = np.zeros(count + NGRAM, np.int32)
    depth[starts] += 1
    depth[starts + _STOCK_PHRASE + NGRAM - 1] -= 1
    return depth.cumsum()[:count] > 0
