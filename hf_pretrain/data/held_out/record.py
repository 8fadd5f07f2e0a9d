"""What a checkpoint records of held-out text, and what a corpus must do to have some."""

import dataclasses
from typing import Protocol, Self

import numpy as np

from ...interfaces import Json
from ...storage import pack_numbers, unpack_numbers
from ..corpus.token_corpus import TokenCorpus
from .spans import Spans

KEPT_OUT = "kept out"  # The key of a validation file that a run kept out of training, without recording its hashes.
# In the `where` of such a file: a document that quotes it is left out whole. The order of the run's eras depends on it.
DROPS_WHAT_QUOTES = "drops_what_quotes"
_MOST_STORED = 50_000  # Only a validation file has more documents, and those are read from it at each start.


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """The held-out text of one corpus, or a validation file. It has hashes and places, and none of the text."""

    key: str | None  # That of its source when `where` was noted. None if the run did not record one.
    documents: np.ndarray  # Their hashes, in the order in which they are evaluated on.
    where: Json = dataclasses.field(default_factory=dict)  # By this its source finds them.
    piece: int = 0  # The tokens in a piece of a long document. With 0, all are whole.
    common: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # See `affordable.py`.
    may_be_trained_on: bool = False

    def to_json(self) -> Json:
        return self.where | {
            "key": self.key,
            "documents": pack_numbers(self.documents[:_MOST_STORED]),
            "piece": self.piece,
            "common": pack_numbers(self.common),
            "may_be_trained_on": self.may_be_trained_on,
        }

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        where = dict(stored)
        return cls(
            key=where.pop("key"),
            documents=unpack_numbers(where.pop("documents")),
            piece=where.pop("piece"),
            common=unpack_numbers(where.pop("common")),
            may_be_trained_on=where.pop("may_be_trained_on"),
            where=where,
        )


class HeldOutSource(Protocol):
    """A corpus that is on this machine, or one that is streamed."""

    @property
    def key(self) -> str:
        """It changes with the text."""

    @property
    def at_hand(self) -> TokenCorpus:
        """The whole text, or a sample of it."""

    @property
    def share_at_hand(self) -> float: ...

    def note(self, held_out: HeldOut, spans: Spans) -> HeldOut:
        """With `where` for the `spans` of the text at hand."""

    def find(self, held_out: HeldOut, thorough: bool) -> tuple[HeldOut, TokenCorpus | None]:
        """Today's record, and those of the documents that the text still has, in the record's order.

        Unless it is `thorough`, it makes no search that takes long.
        """
