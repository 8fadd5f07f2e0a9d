"""Each corpus's place in a run, across resumes and branches that change the mixture or the length of the rows."""

import logging
import re
from fractions import Fraction

from ..data.sampling.mixture import Mixture
from ..data.sampling.remainder import RemainingWindows, after_cuts
from ..data.sampling.stages import Segment
from ..data.sampling.stream import SampleStream
from ..data.sampling.windows import MemmapDataset
from ..distributed.collectives import rank
from ..errors import InputError
from ..interfaces import Json, StreamedDataset

logger = logging.getLogger(__name__)

_SEEN_TO_WARN = 0.1


class MixtureState:
    """The corpora that a run has had, and the mixtures that it has used.

    A corpus is known by its fingerprint, not by its place in the list. It keeps the number that seeds its order.
    """

    def __init__(self, stream: SampleStream) -> None:
        self.stream = stream
        self.history: list[Json] = []  # For each mixture so far, its first step, and its shares by corpus name.
        self.fingerprints = stream.dataset_fingerprints()
        self._absent: list[Json] = []  # Corpora that the run has had, and may get back.
        self._cuts: dict[int, Json] = {}  # By order number: the `cuts` that hold `until` a corpus's epoch ends.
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
            {key: corpus[key] for key in ("fingerprint", "order", "era", "cuts", "until") if key in corpus}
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
        by_order, datasets, draws = {corpus["order"]: corpus for corpus in corpora}, [], []
        for number, order in enumerate(orders):
            dataset, drawn = self._continued(number, by_order.get(order), given.get(order, 0), branches)
            datasets.append(dataset)
            draws.append(drawn)
        if orders != [corpus["order"] for corpus in active] or draws != segment.counts(samples):
            segment = Segment(samples, self.stream.mixture_at(samples), tuple(draws))
        self.stream = self.stream.resumed(samples, segment, orders, datasets)

    def note_step(self, step: int, sample: int) -> bool:
        """Add the mixture of this step to `history` if it is a new one. Returns whether the mixture has changed."""
        segment = self.stream.schedule.segment_at(sample)
        changed = self._segment_start not in (None, segment.start)
        if changed or not self.history:
            shares = dict(zip(self.stream.names, map(float, segment.mixture.shares), strict=True))
            self.history.append({"step": step if changed else 1, "shares": shares})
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
        for corpus, order, drawn in zip(active, self.stream.order_numbers, segment.counts(samples), strict=True):
            if (own := self._cuts.get(order)) and drawn < own["until"]:
                corpus |= own
        return {"start": segment.start, "corpora": active + self._absent, "history": self.history}

    def _continued(self, number: int, stored: Json | None, drawn: int, branches: bool) -> tuple[object, int]:
        """The stream's dataset, and its next draw. Both change if a branch cuts the text into other windows."""
        dataset, now = self.stream.datasets[number], self.fingerprints[number]
        if stored is None:
            return dataset, drawn
        before, order = stored["fingerprint"], stored["order"]
        recuts = branches and drawn and before.get("text") == now.get("text") and _capacity(before) != _capacity(now)
        if isinstance(dataset, StreamedDataset) and "era" in stored:
            dataset.remember(stored["era"], drawn)
            return dataset, dataset.recut(drawn, _capacity(before)) if recuts else drawn
        cuts = stored.get("cuts", []) + [[_capacity(before), drawn]] * bool(recuts)
        if not (cuts and isinstance(dataset, MemmapDataset) and (recuts or before == now)):
            return dataset, drawn
        remaining = after_cuts(dataset, cuts, self.stream.order_key(order))
        assert isinstance(remaining, RemainingWindows)
        self._cuts[order] = {"cuts": cuts, "until": remaining.end_draw}
        if recuts and remaining.split == "tokens" and remaining.seen > _SEEN_TO_WARN and _capacity(now) > cuts[-1][0]:
            logger.warning(
                "The parent has seen %.0f%% of this epoch of %s. The rows leave that text out, so they have gaps until "
                "the epoch ends. For unbroken long rows, give long documents as another --train_file.",
                *(100 * remaining.seen, self.stream.names[number]),
            )
        return remaining, remaining.first_draw if recuts else drawn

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


def _capacity(fingerprint: Json) -> int:
    """That of the windows of a `MemmapDataset`, or of those in the eras of an `EraDataset`. 0 for any other."""
    windows = fingerprint.get("windows", "")
    if isinstance(windows, list):
        length, _, start_token, _ = windows
        return length - (start_token is not None)
    return int(found[1]) if (found := re.search(r"up to (\d+) tokens", str(windows))) else 0
