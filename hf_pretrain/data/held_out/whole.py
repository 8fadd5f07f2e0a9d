"""The held-out text of a corpus that is on this machine."""

import dataclasses
from pathlib import Path

import numpy as np

from ...storage import cached, digest
from ...text.segmentation.boundaries import DOCUMENT
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks, ConcatenatedTokens, document_offsets
from ..corpus.token_corpus import TokenCorpus
from ..formats.megatron import dtype_for
from ..prepare.shards import Tokenized
from .copy_index import document_hashes, span_hashes
from .record import HeldOut
from .selection import candidates, candidates_in
from .spans import Spans, as_spans, pack_spans, unpack_spans
from .stored import open_stored, store


@dataclasses.dataclass
class WholeCorpus:
    """A `HeldOutSource`. Its `where` has the `spans` of the documents."""

    at_hand: TokenCorpus
    key: str
    separator: int | None
    share_at_hand = 1.0

    def note(self, held_out: HeldOut, spans: Spans) -> HeldOut:
        return dataclasses.replace(held_out, key=self.key, where={"spans": pack_spans(spans)})

    def find(self, held_out: HeldOut, thorough: bool) -> tuple[HeldOut, TokenCorpus | None]:
        spans = unpack_spans(held_out.where["spans"])
        if held_out.key != self.key and not self._is_in_place(held_out, spans):
            spans = _search(self.at_hand, held_out, self.separator)
        if not len(held_out.documents):
            held_out = dataclasses.replace(held_out, documents=hashes_in(self.at_hand, spans, self.separator))

        def build(folder: Path) -> None:
            is_segmented = all(file.boundaries is not None for file in self.at_hand.files)
            store(folder, excerpt(self.at_hand, spans, self.separator), is_segmented)

        folder = cached(f"samples/{digest(self.at_hand.fingerprint, spans, self.separator)}", build)
        return self.note(held_out, spans), open_stored(folder, str(self.at_hand.path))

    def _is_in_place(self, held_out: HeldOut, spans: Spans) -> bool:
        """As they are if text was appended. With no hashes, if each span still begins and ends with a document."""
        corpus = self.at_hand
        if any(stop > corpus.num_tokens for _, stop in spans):
            return False
        if len(held_out.documents):
            return np.array_equal(hashes_in(corpus, spans, self.separator), held_out.documents)
        blocks = Blocks(corpus, self.separator)
        edges = (edge for span in spans for edge in span if 0 < edge < corpus.num_tokens)
        return all(len(blocks.read(edge - 1, edge + 1)[1]) > 2 for edge in edges)


def excerpt(corpus: TokenCorpus, spans: Spans, separator: int | None) -> Tokenized:
    """The documents in the `spans`, in their order. Each span begins one."""
    every = ConcatenatedTokens(corpus.files)
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T.copy()
    pieces, offsets = every.locate(starts, stops - starts)
    tokens = every.tokens(pieces, int(offsets[-1]))
    levels = every.boundaries(pieces, len(tokens))
    levels[offsets[:-1]] = DOCUMENT
    lengths = np.diff(document_offsets(tokens, levels, separator))
    return Tokenized(tokens.astype(dtype_for(int(tokens.max(initial=0)) + 1)), levels, lengths, lengths)


def hashes_in(corpus: TokenCorpus, spans: Spans, separator: int | None) -> np.ndarray:
    documents = excerpt(corpus, spans, separator)
    return document_hashes(documents.tokens, offsets_of(documents.lengths))


def _search(corpus: TokenCorpus, held_out: HeldOut, separator: int | None) -> Spans:
    """Where the corpus first has each of the documents, in their order."""
    found: dict[int, tuple[int, int]] = {}
    for spans, hashes in candidates_in(corpus, held_out.piece, separator) if len(held_out.documents) else ():
        found = _wanted(spans, hashes, held_out) | found
    return [found[own] for own in dict.fromkeys(held_out.documents.tolist()) if own in found]


def found_in(tokens: np.ndarray, offsets: np.ndarray, held_out: HeldOut) -> dict[int, tuple[int, int]]:
    """By hash, the spans of the held-out text among these documents."""
    spans = candidates(tokens, offsets, held_out.piece)
    return _wanted(spans, span_hashes(tokens, spans), held_out)


def _wanted(spans: np.ndarray, hashes: np.ndarray, held_out: HeldOut) -> dict[int, tuple[int, int]]:
    """Of copies, the first."""
    wanted = np.flatnonzero(np.isin(hashes, held_out.documents))[::-1]
    return dict(zip(hashes[wanted].tolist(), as_spans(spans[wanted]), strict=True))
