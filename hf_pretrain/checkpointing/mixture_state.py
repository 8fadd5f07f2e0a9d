"""Store how far each corpus has been read, so that it continues from there under any later mixture."""

import logging
from fractions import Fraction

from ..data.sampling.mixture import Mixture
from ..data.sampling.stages import Segment
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank
from ..interfaces import Json

logger = logging.getLogger(__name__)


class MixtureState:
    """The corpora that a run has had, and the mixtures that it has used.

    A corpus is known by its fingerprint, not by its place in the list. It keeps the number that seeds its order.

    Attributes:
        history: For each mixture so far, its first step, and its shares by corpus name.
    """

    def __init__(self, stream: SampleStream) -> None:
        self.stream = stream
        self.history: list[Json] = []
        self.fingerprints = stream.dataset_fingerprints()
        self._absent: list[Json] = []  # Corpora that the run has had, and may get back.
        self._segment_start: int | None = None

    def restore(self, stored: Json, samples: int) -> None:
        """Replace `stream` by a view that continues from the `stored` state, at position `samples`."""
        corpora, self.history = stored["corpora"], list(stored["history"])
        active = [corpus for corpus in corpora if "share" in corpus]
        mixture = Mixture([Fraction(corpus["share"]) for corpus in active])
        segment = Segment(stored["start"], mixture, tuple(corpus["before"] for corpus in active))
        given = {corpus["order"]: corpus["before"] for corpus in corpora}
        given |= {corpus["order"]: count for corpus, count in zip(active, segment.counts(samples), strict=True)}

        orders = self._match(corpora, active)
        self._absent = [
            {"fingerprint": corpus["fingerprint"], "order": corpus["order"], "before": given[corpus["order"]]}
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
        if orders != [corpus["order"] for corpus in active]:
            segment = Segment(samples, self.stream.mixture_at(samples), tuple(given.get(one, 0) for one in orders))
        self.stream = self.stream.resumed(samples, segment, orders)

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
        return {"start": segment.start, "corpora": active + self._absent, "history": self.history}

    def _match(self, corpora: list[Json], active: list[Json]) -> list[int]:
        """The order number of each dataset of the stream. One that the run has never had gets a new number."""
        free = list(corpora)
        found: list[Json | None] = []
        for fingerprint in self.fingerprints:
            found.append(next((corpus for corpus in free if corpus["fingerprint"] == fingerprint), None))
            free = [corpus for corpus in free if corpus is not found[-1]]
        if len(found) == len(active):  # A corpus that was edited, or cut into other windows, keeps its place.
            for number, (old, name) in enumerate(zip(active, self.stream.names, strict=True)):
                if found[number] is None and old in free and old.get("name", name) == name:
                    found[number] = old
        fresh = iter(range(len(corpora), len(corpora) + len(found)))
        return [next(fresh) if corpus is None else corpus["order"] for corpus in found]
