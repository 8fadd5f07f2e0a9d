"""Each corpus's place in a run, across resumes and branches that change the mixture or the length of the rows."""

import logging
import re
from fractions import Fraction
from typing import NamedTuple

from ..arithmetic import ceil_div
from ..data.sampling.mixture import Mixture
from ..data.sampling.stages import Segment
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank
from ..errors import InputError
from ..interfaces import Json, StreamedDataset

logger = logging.getLogger(__name__)


class MixtureState:
    """The corpora that a run has had, and the mixtures that it has used.

    A corpus is known by its fingerprint, not by its place in the list. It keeps the number that seeds its order.
    """

    def __init__(self, stream: SampleStream) -> None:
        self.stream = stream
        self.history: list[Json] = []  # For each mixture so far, its first step, and its shares by corpus name.
        self.fingerprints = stream.dataset_fingerprints()
        self._absent: list[Json] = []  # Corpora that the run has had, and may get back.
        self._segment_start: int | None = None

    def check_same_texts(self, stored: Json) -> None:
        """For a branch. In a corpus that has been edited, the text that the parent has seen cannot be found."""
        texts = {corpus.get("name"): _text(corpus["fingerprint"]) for corpus in stored["corpora"]}
        for name, own in zip(self.stream.names, self.fingerprints, strict=True):
            if name in texts and _text(own) not in texts.values():
                raise InputError(
                    f"The corpus {name} is not the one that the parent read, so the branch might repeat its text. Put "
                    "it back, or go on with --accept_data_change. New text can be another --train_file, unless the "
                    "parent joined its files into one corpus."
                )

    def restore(self, stored: Json, samples: int, branches: bool = False) -> None:
        """Replace `stream` by a view that continues from the `stored` state, at position `samples`."""
        corpora, self.history = stored["corpora"], list(stored["history"])
        active = [corpus for corpus in corpora if "share" in corpus]
        mixture = Mixture([Fraction(corpus["share"]) for corpus in active])
        segment = Segment(stored["start"], mixture, tuple(corpus["before"] for corpus in active))
        given = {corpus["order"]: corpus["before"] for corpus in corpora}
        given |= {corpus["order"]: count for corpus, count in zip(active, segment.counts(samples), strict=True)}

        orders = self._match(corpora, active, branches)
        self._absent = [
            {key: corpus[key] for key in ("fingerprint", "order", "era") if key in corpus}
            | {"before": given[corpus["order"]]}
            for corpus in corpora
            if corpus["order"] not in orders
        ]
        new = [name for name, order in zip(self.stream.names, orders, strict=True) if order not in given]
        if new and rank() == 0 and any(corpus["order"] not in orders for corpus in active):
            logger.warning(
                "A corpus has gone, and these start from their beginning: %s. If they hold its text, that is trained "
                "on again, and their held-out part may have been trained on.",
                ", ".join(new),
            )
        self._segment_start = segment.start
        by_order = {corpus["order"]: corpus for corpus in corpora}
        draws = [
            self._next_draw(number, by_order[order], given[order], branches) if order in by_order else 0
            for number, order in enumerate(orders)
        ]
        if orders != [corpus["order"] for corpus in active] or draws != segment.counts(samples):
            segment = Segment(samples, self.stream.mixture_at(samples), tuple(draws))
        self.stream = self.stream.resumed(samples, segment, orders)

    def note_step(self, step: int, sample: int) -> bool:
        """Add the mixture of this step to `history` if it is a new one. Returns whether the mixture has changed."""
        segment = self.stream.schedule.segment_at(sample)
        is_new_segment = self._segment_start not in (None, segment.start)
        changed = False
        if is_new_segment or not self.history:
            shares = dict(zip(self.stream.names, map(float, segment.mixture.shares), strict=True))
            if not self.history:
                self.history.append({"step": 1, "shares": shares})
            elif changed := shares != self.history[-1]["shares"]:  # Otherwise it has only skipped rows.
                self.history.append({"step": step, "shares": shares})
        self._segment_start = segment.start
        return changed

    def state(self, samples: int) -> Json:
        segment = self.stream.schedule.segment_at(max(samples - 1, 0))
        shares = zip(self.stream.order_numbers, segment.mixture.shares, segment.before, strict=True)
        active = [
            {"name": name, "fingerprint": fingerprint, "order": order, "share": str(share), "before": before}
            for name, fingerprint, (order, share, before) in zip(
                self.stream.names, self.fingerprints, shares, strict=True
            )
        ]
        for number, dataset, rows in self.stream.streamed(samples):
            active[number]["era"] = dataset.memo(rows)
        return {"start": segment.start, "corpora": active + self._absent, "history": self.history}

    def changed_by_a_fix(self, stored: Json) -> dict[int, str]:
        """The names, by place, of the corpora whose text and row length are as `stored`, and whose rows are not."""
        active = (corpus for corpus in stored["corpora"] if "share" in corpus)
        changed = {}
        for number, (corpus, now) in enumerate(zip(active, self.fingerprints, strict=False)):
            before, windows = _Windows.of(corpus["fingerprint"]), _Windows.of(now)
            is_cut_alike = (before.capacity, before.split) == (windows.capacity, windows.split)
            had_gaps = "cuts" in corpus or "cuts" in corpus.get("era", {})  # Its rows left out what its parent saw.
            if _text(corpus["fingerprint"]) == _text(now) and is_cut_alike and (before != windows or had_gaps):
                changed[number] = self.stream.names[number]
        return changed

    def _next_draw(self, number: int, stored: Json, drawn: int, branches: bool) -> int:
        """A branch that cuts the text into other windows goes on with the next epoch or era, so its rows are whole."""
        dataset, now = self.stream.datasets[number], self.fingerprints[number]
        before, windows = _Windows.of(stored["fingerprint"]), _Windows.of(now)
        recuts = branches and drawn and _text(stored["fingerprint"]) == _text(now)
        recuts = recuts and before.capacity != windows.capacity
        if isinstance(dataset, StreamedDataset) and "era" in stored:
            following = dataset.remember(stored["era"], drawn)
            if not recuts:
                return following
            drawn = ceil_div(drawn * before.capacity, windows.capacity)
            dataset.skip_era(drawn)
        elif recuts and before.rows:
            drawn = ceil_div(drawn, before.rows) * windows.rows
        return drawn

    def _match(self, corpora: list[Json], active: list[Json], branches: bool) -> list[int]:
        """The order number of each dataset of the stream. One that the run has never had gets a new number."""
        free = list(corpora)
        found: list[Json | None] = []
        for fingerprint in self.fingerprints:
            found.append(next((corpus for corpus in free if corpus["fingerprint"] == fingerprint), None))
            free = [corpus for corpus in free if corpus is not found[-1]]
        for number, own in enumerate(self.fingerprints if branches else ()):  # It may have rows of another length.
            alike = (corpus for corpus in free if "text" in own and corpus["fingerprint"].get("text") == own["text"])
            found[number] = found[number] or next(alike, None)
            free = [corpus for corpus in free if corpus is not found[number]]
        if len(found) == len(active):  # A corpus that was edited, or cut into other windows, keeps its place.
            for number, (old, name) in enumerate(zip(active, self.stream.names, strict=True)):
                if found[number] is None and old in free and old.get("name", name) == name:
                    found[number] = old
        fresh = iter(range(len(corpora), len(corpora) + len(found)))
        return [next(fresh) if corpus is None else corpus["order"] for corpus in found]


def _text(fingerprint: Json) -> object:
    """Only our own datasets tell their text apart from how it is cut."""
    return fingerprint.get("text", fingerprint)


class _Windows(NamedTuple):
    """Those of a `MemmapDataset`. The eras of an `EraDataset` have 0 `rows`, and any other dataset has only zeros."""

    rows: int = 0
    capacity: int = 0
    split: str = ""

    @classmethod
    def of(cls, fingerprint: Json) -> "_Windows":
        windows = fingerprint.get("windows", "")
        if isinstance(windows, list):
            length, split, start_token, _ = windows
            return cls(0, length - (start_token is not None), split)
        found = re.fullmatch(r"(\d+) of up to (\d+) tokens, split by (\w+)", str(windows))
        return cls(int(found[1]), int(found[2]), found[3]) if found else cls()
