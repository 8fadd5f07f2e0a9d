"""A tokenized sample of a streamed corpus, from which its held-out text is chosen."""

import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import InputError
from ...interfaces import Json
from ...storage import cached, digest, pack_numbers, read_json, unpack_numbers, write_json
from ...text.lots import lot_of
from ...text.segmentation.sentences import SENTENCE_ENDS
from ...text.tokenization.vocabulary import Vocabulary
from ..corpus.token_corpus import TokenCorpus
from ..held_out.record import HeldOut
from ..held_out.spans import Spans
from ..held_out.stored import joined, open_stored, store
from ..held_out.whole import excerpt
from ..prepare.batches import batches_of
from .search import HeldOutSearch, place_of
from .sources import Counts, StreamSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WHERE = "where.json"


def identity_of(source: StreamSource, tokenizer: "PreTrainedTokenizerBase") -> str:
    """A cache key for the source's tokens."""
    vocabulary = Vocabulary.of(tokenizer)
    return digest(source.cache_key, vocabulary.fingerprint(), vocabulary.spec, SENTENCE_ENDS)


@dataclasses.dataclass
class SampledCorpus:
    """A `HeldOutSource` with about `size` bytes of text at hand. `HeldOutSearch` describes its `where`.

    Args:
        changed: The names of the files that are new, or other than they were at the run's last start.
    """

    source: StreamSource
    tokenizer: "PreTrainedTokenizerBase"
    size: int
    changed: Collection[str] = ()

    def __post_init__(self) -> None:
        self.key = digest(self.source.pins)
        self.folders: set[Path] = set()  # Those of the cache that it has used.
        self._identity = identity_of(self.source, self.tokenizer)
        self._separator = Vocabulary.of(self.tokenizer).separator

    @functools.cached_property
    def at_hand(self) -> TokenCorpus:
        if (corpus := open_stored(self._folder, self.source.name)) is None:
            raise InputError(f"Found no text in {self.source.name}: it is empty. Check the files and --text_column.")
        return corpus

    @property
    def share_at_hand(self) -> float:
        return self._about["share"]

    def note(self, held_out: HeldOut, spans: Spans) -> HeldOut:
        about = self._about
        ends = unpack_numbers(about["lengths"]).cumsum()
        lots = unpack_numbers(about["lots"])[np.searchsorted(ends, [start for start, _ in spans], "right")]
        where = {"places": about["places"], "longest": about["longest"], "lots": pack_numbers(lots)}
        noted = dataclasses.replace(held_out, key=self.key, where=where)

        def build(folder: Path) -> None:
            store(folder, excerpt(self.at_hand, spans, self._separator), self.source.is_segmented)
            write_json(folder / _WHERE, where)

        cached(self._cache_name(noted, thorough=True), build)  # So that `find` need not read them again.
        return noted

    def find(self, held_out: HeldOut, thorough: bool) -> tuple[HeldOut, TokenCorpus | None]:
        def build(folder: Path) -> None:
            search = HeldOutSearch(self.source, self.source.encoder(self.tokenizer), held_out, self._separator)
            search.revisit(has_changed=held_out.key != self.key)
            if thorough and held_out.key != self.key:
                search.go_through(self.changed)
            store(folder, search.documents, self.source.is_segmented)
            write_json(folder / _WHERE, search.where)

        folder = cached(self._cache_name(held_out, thorough), build)
        self.folders.add(folder)
        found = dataclasses.replace(held_out, key=self.key, where=read_json(folder / _WHERE))
        return found, open_stored(folder, self.source.name)

    def _cache_name(self, held_out: HeldOut, thorough: bool) -> str:
        """In text that has not changed, every search finds the same."""
        search = None if held_out.key == self.key else [held_out.where, thorough and sorted(self.changed)]
        return f"samples/{digest(self._identity, held_out.documents.tolist(), search)}"

    @functools.cached_property
    def _about(self) -> Json:
        return read_json(self._folder / _WHERE)

    @functools.cached_property
    def _folder(self) -> Path:
        source = self.source

        def build(folder: Path) -> None:
            sample = source.sample(self.size)
            encode = source.encoder(self.tokenizer)
            documents = joined([encode(batch, Counts()) for batch in batches_of(sample.documents)])
            store(folder, documents, source.is_segmented)
            about = {
                "share": source.share_of(sample),
                "places": [place_of(source, stretch, count) for stretch, count in sample.read.items()],
                "longest": sample.longest,
                "lots": pack_numbers(np.array(list(map(lot_of, sample.documents)))),
                "lengths": pack_numbers(documents.lengths),
            }
            write_json(folder / _WHERE, about)

        folder = cached(f"samples/{digest(self._identity, self.size, 'by its share of the text')}", build)
        self.folders.add(folder)
        return folder
