"""Stream token files and prepared corpora."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...arithmetic import ceil_div
from ...remote.paths import AnyPath
from ...text.encoder import Encoder
from ...text.reading.documents import Document
from ...text.segmentation.boundaries import DOCUMENT
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..corpus.concatenated import ConcatenatedTokens, document_offsets
from ..corpus.earlier_sentences import lacks_sentence_ends
from ..corpus.integrity import ALWAYS_VERIFIED_TOKENS, verify
from ..corpus.token_files import TokenFiles
from ..formats.arrays import TokenFile
from ..formats.foreign import check_ids, check_written
from ..formats.megatron import dtype_for
from ..prepare.shards import Tokenized
from .sources import ID_BYTES, Counts, Encode, StreamSource
from .stretches import Stretch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEARCHED = 1 << 15  # A document that runs this far into the next stretch is cut where that begins.


class TokenSource(StreamSource):
    """A document is an array with a row for each token: its id, and its boundary level.

    Args:
        start: The token that the windows put before each document, if there is one. A stored one is left out.
        needs_sentences: Whether to find the words and sentences of other tools' files.
    """

    def __init__(self, files: TokenFiles, vocabulary: Vocabulary, start: int | None, needs_sentences: bool) -> None:
        files.check_tokenizer(vocabulary)
        if not files.is_remote and sum(shard["tokens"] for shard in files.shards.values()) <= ALWAYS_VERIFIED_TOKENS:
            verify(files.manifests, every_byte=True)
        self._files, self._separator, self._vocab_size = files, vocabulary.separator, len(vocabulary)
        self._start = None if start == self._separator else start
        self._finds_sentences = needs_sentences and len(files.shards) < len(files.sizes)
        self.is_segmented = needs_sentences or len(files.shards) == len(files.sizes)
        self._opened: dict[AnyPath, TokenFile] = {}
        super().__init__(files.name, files.sizes, [str(files.dtype), self._start, self._finds_sentences])
        if needs_sentences and lacks_sentence_ends(files, vocabulary):  # Not in the settings, which stored runs have.
            self._finds_sentences = True

    def version(self, path: AnyPath) -> str | None:
        return self._files.shards[path]["digest"] if path in self._files.shards else super().version(path)

    def unit(self, path: AnyPath) -> int:
        return 1

    def read(self, stretch: Stretch, skipped: Counts) -> Iterator[Document]:
        for path in stretch.files:
            start, stop = self._tokens_in(path, stretch)
            if start == stop:
                continue
            file, first = self._open(path), max(start - 1, 0)  # The token before says whether a document begins.
            last = min(stop + _SEARCHED, file.tokens.length)
            tokens, levels = ConcatenatedTokens([file]).read(first, last - first)
            check_ids(path, tokens, self._vocab_size)
            check_written(path, tokens)
            levels[tokens == self._start] = DOCUMENT
            edges = (first + document_offsets(tokens, levels, self._separator)).tolist()[:-1]
            edges += [last] * (last == file.tokens.length)
            start, stop = (_snapped(edge, edges) - first for edge in (start, stop))
            cuts = [start, *(edge - first for edge in edges if start < edge - first < stop), stop]
            rows = np.column_stack([tokens, levels]).astype(np.int32)
            documents = (rows[a + (tokens[a] == self._start) : b] for a, b in itertools.pairwise(cuts) if a < b)
            yield from filter(len, documents)

    def weight(self, stretch: Stretch) -> int:
        return ID_BYTES * sum(len(range(*self._tokens_in(path, stretch))) for path in stretch.files)

    def stored(self, stretch: Stretch) -> float:
        size = sum(self.sizes[path] for path in stretch.files)
        return min(size, stretch.stop or size) - stretch.start

    def measure(self, stretch: Stretch, depth: int) -> float:
        return self.weight(stretch)

    def encoder(self, tokenizer: "PreTrainedTokenizerBase") -> Encode:
        encoder, dtype = Encoder.shared(Vocabulary.of(tokenizer)), dtype_for(self._vocab_size)

        def encode(batch: Sequence[Document], counts: Counts) -> Tokenized:
            (tokens, levels), lengths = np.concatenate(batch).T, np.fromiter(map(len, batch), np.int64, len(batch))
            offsets = offsets_of(lengths)
            if self._finds_sentences:
                levels = encoder.find_boundaries(tokens.astype(np.int64), offsets)
            levels[offsets[:-1]] = DOCUMENT
            return Tokenized(tokens.astype(dtype), levels.astype(np.uint8), lengths, lengths)

        return encode

    def _open(self, path: AnyPath) -> TokenFile:
        if path not in self._opened:
            self._opened[path] = self._files.open(path)
        return self._opened[path]

    def _tokens_in(self, path: AnyPath, stretch: Stretch) -> tuple[int, int]:
        length, size = self._open(path).tokens.length, max(self.sizes[path], 1)
        return min(ceil_div(stretch.start * length, size), length), min(
            ceil_div((stretch.stop or size) * length, size), length
        )


def _snapped(token: int, edges: list[int]) -> int:
    """The next start of a document, if it is near. The stretches on both sides find the same one."""
    at = bisect.bisect_left(edges, token)
    return edges[at] if at < len(edges) and edges[at] < token + _SEARCHED else token
