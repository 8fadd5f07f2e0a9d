"""A run's held-out text: that which it has recorded, and what it must choose at this start."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from ...interfaces import Json
from ...storage import cached, digest, read_json, write_json
from ...text.tokenization.vocabulary import offsets_of
from ..corpus.concatenated import Blocks
from ..corpus.token_corpus import TokenCorpus
from .affordable import Proposal, Searched, settle
from .filter import HeldOutFilter, Passages
from .record import DROPS_WHAT_QUOTES, KEPT_OUT, HeldOut, HeldOutSource
from .selection import piece_size, propose
from .spans import Spans
from .whole import excerpt, hashes_in

logger = logging.getLogger(__name__)

INDEXED_TOKENS = 1 << 24  # Of all corpora together. Each takes about 60 bytes while the training data is searched.
_COPIES = 4  # A corpus may lose this many times its held-out share to near copies, within these bounds:
_LEAST_LOSS, _MOST_LOSS = 0.08, 0.4


@dataclasses.dataclass
class _Part:
    record: HeldOut
    text: TokenCorpus
    passages: Passages  # All of its text, or of a huge validation file the start.


class HeldOutTexts:
    """After it is made, `entries` and `validation_entries` have each name's record under "held_out".

    Args:
        entries: By name, what the run has recorded of each corpus, also of those that have gone.
        trained: The names of those that the run has trained on.
        shares: How much each corpus holds out, unless it has held-out text already. `most` bounds it, in tokens.
    """

    def __init__(
        self,
        corpora: Mapping[str, HeldOutSource],
        validation: Mapping[str, HeldOutSource],
        entries: Json,
        validation_entries: Json,
        *,
        trained: Collection[str],
        shares: Mapping[str, float],
        most: int,
        separator: int | None,
    ) -> None:
        self._corpora = corpora
        self._validation = validation
        self._entries = entries
        self._validation_entries = validation_entries
        self._trained = set(trained)
        self._shares = shares
        self._most = most
        self._separator = separator
        self._earlier = self._recorded_hashes()
        self._parts: dict[str, _Part] = {}
        self.new: list[str] = []  # The names whose text was not kept out of training before this start.

        for name in corpora:
            self._recall(name)
        for name in validation:
            self._read_validation(name)
        if self.new:
            self._choose()
        for name, part in self._parts.items():
            own = (entries if name in corpora else validation_entries).setdefault(name, {})
            own["held_out"] = part.record.to_json()

    @property
    def texts(self) -> dict[str, TokenCorpus]:
        """To evaluate on."""
        return {name: self._parts[name].text for name in (*self._corpora, *self._validation) if name in self._parts}

    def filter(self, only_new: bool = False) -> HeldOutFilter:
        """It also knows, by their hashes, the documents that an edit has lost and those of files that have gone."""
        names = self.new if only_new else sorted(self._parts)
        hashes = [self._parts[name].record.documents for name in names]
        return HeldOutFilter(self._indexed(names), hashes if only_new else [*hashes, self._earlier], self._separator)

    def _indexed(self, names: Collection[str]) -> Passages:
        parts = [self._parts[name] for name in names]
        return Passages.together([one.passages.only(~np.isin(one.passages.hashes, one.record.common)) for one in parts])

    def _recorded_hashes(self) -> np.ndarray:
        entries = [*self._entries.values(), *self._validation_entries.values()]
        stored = [one for own in entries for one in (own.get("held_out"), *own.get("earlier", ())) if one]
        return np.concatenate([np.empty(0, np.int64), *(HeldOut.from_json(one).documents for one in stored)])

    def _recall(self, name: str) -> None:
        """A corpus that has no record may be one that has gone, edited and under a new name."""
        source = self._corpora[name]
        own = self._entries.get(name, {})
        stored = HeldOut.from_json(own["held_out"]) if "held_out" in own else self._of_a_gone_corpus(name)
        record, text = source.find(stored, thorough=True) if stored else (None, None)
        if stored and record and text:
            self._parts[name] = _Part(record, text, self._passages_of(text))
            if lost := len(np.setdiff1d(record.documents, self._parts[name].passages.hashes)):
                level = logging.INFO if stored.key == record.key else logging.WARNING
                logger.log(level, "%s has changed, and has lost %d of its held-out documents.", name, lost)
            if stored.key is None:
                self.new.append(name)
            return
        if "held_out" in own:
            own.setdefault("earlier", []).append(own.pop("held_out"))
        if self._shares[name]:
            self.new.append(name)

    def _of_a_gone_corpus(self, name: str) -> HeldOut | None:
        for gone in sorted(self._entries.keys() - self._corpora.keys()) if self._shares[name] else ():
            if "held_out" in self._entries[gone]:
                stored = HeldOut.from_json(self._entries[gone]["held_out"])
                text = self._corpora[name].find(stored, thorough=False)[1]
                if text and 2 * len(text) >= len(stored.documents):
                    self._trained.add(name)
                    return stored
        return None

    def _read_validation(self, name: str) -> None:
        source = self._validation[name]
        blocks = Blocks(source.at_hand, self._separator)
        room = INDEXED_TOKENS // len(self._validation)
        own = self._validation_entries.get(name, {})
        stored = HeldOut.from_json(own["held_out"]) if own else HeldOut(None, np.empty(0, np.int64))
        hashes, indexed = [], []
        for start, stop in blocks.spans():
            passages = Passages.of(*blocks.read(start, stop), self._separator)
            hashes.append(passages.hashes)
            if not stored.where.get(DROPS_WHAT_QUOTES):
                passages.is_cut_out[:] = True
            if start < room:
                indexed.append(passages)

        record = dataclasses.replace(stored, key=source.at_hand.fingerprint, documents=np.concatenate(hashes))
        self._parts[name] = _Part(record, source.at_hand, Passages.together(indexed))
        if stored.key != record.key and not (stored.key == KEPT_OUT and source.share_at_hand == 1):
            self.new.append(name)
            if len(stored.documents):
                own.setdefault("earlier", []).append(own["held_out"])

    def _passages_of(self, text: TokenCorpus) -> Passages:
        return Passages.of(*Blocks(text, None).read(0, text.num_tokens), self._separator)

    def _choose(self) -> None:
        """The result is cached, so that one rank searches for all."""

        def build(path: Path) -> None:
            write_json(path, self._searched())

        corpora = [[name, one.at_hand.fingerprint, one.share_at_hand] for name, one in self._corpora.items()]
        parts = [[name, part.text.fingerprint, part.record.common.tolist()] for name, part in self._parts.items()]
        earlier = self._earlier.tolist()
        key = digest(
            corpora, parts, earlier, self.new, sorted(self._trained), self._shares, self._most, self._separator
        )
        for name, found in read_json(cached(f"samples/{key}", build)).items():
            is_doubtful = found["was_trained_on"] or self._cannot_tell(name)
            if name not in self._parts:
                self._hold_out(name, [(start, stop) for start, stop in found["spans"]], found["piece"])
                if self._trained and not is_doubtful:
                    logger.info("%s holds out new documents, which the run has not trained on.", name)
            record = self._parts[name].record
            if is_doubtful and not record.may_be_trained_on:
                what = "has text that was not kept out" if name in self._validation else "holds out new documents"
                logger.warning("%s %s. The run may have trained on that text, and the card will say so.", name, what)
            self._parts[name].record = dataclasses.replace(
                record,
                common=np.array(found["common"], np.int64),
                may_be_trained_on=record.may_be_trained_on or is_doubtful,
            )

    def _cannot_tell(self, name: str) -> bool:
        """Whether the run has trained on text that cannot be searched now, and that may have had this."""
        if name in self._parts and np.isin(self._parts[name].record.documents, self._earlier).all():
            return False
        searched = {one for one, source in self._corpora.items() if source.share_at_hand == 1}
        return bool(self._trained - searched)

    def _hold_out(self, name: str, spans: Spans, piece: int) -> None:
        source = self._corpora[name]
        hashes = hashes_in(source.at_hand, spans, self._separator)
        record, text = source.find(source.note(HeldOut(None, hashes, piece=piece), spans), thorough=True)
        assert text is not None
        self._parts[name] = _Part(record, text, self._passages_of(text))

    def _searched(self) -> Json:
        proposed = {name: self._proposed(name) for name in self.new if name not in self._parts}
        proposals = {name: Proposal(self._parts[name].passages, True) for name in self.new if name in self._parts}
        for name, (spans, _) in proposed.items():
            documents = excerpt(self._corpora[name].at_hand, spans, self._separator)
            passages = Passages.of(documents.tokens.astype(np.int64), offsets_of(documents.lengths), self._separator)
            proposals[name] = Proposal(passages, is_fixed=name in self._trained)
        corpora = [
            Searched(one.at_hand, np.clip(_COPIES * self._shares[name], _LEAST_LOSS, _MOST_LOSS), name in self._trained)
            for name, one in self._corpora.items()
        ]
        settled = self._indexed([name for name in self._parts if name not in self.new])
        settle(list(proposals.values()), settled, self._earlier, corpora, self._separator)

        found = {}
        for name, proposal in proposals.items():
            spans, piece = proposed.get(name, ([], 0))
            is_held_out = proposal.indexed | proposal.is_fixed
            found[name] = {
                "spans": [span for span, is_kept in zip(spans, is_held_out, strict=False) if is_kept],
                "piece": piece,
                "common": proposal.passages.hashes[is_held_out & ~proposal.indexed].tolist(),
                "was_trained_on": proposal.was_trained_on,
            }
        return found

    def _proposed(self, name: str) -> tuple[Spans, int]:
        source = self._corpora[name]
        total = round(source.at_hand.num_tokens / source.share_at_hand)
        most = min(self._most, INDEXED_TOKENS // len(self._corpora), source.at_hand.num_tokens)
        wanted = max(min(round(self._shares[name] * total), most), 1)
        piece = piece_size(wanted, total)
        return propose(source.at_hand, wanted, piece, self._separator), piece
