"""Carry a stored run's data over to today's code: find what it held out, and tell a fix from a user's change."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.position import rows_changed
from ..data.corpus.token_corpus import TokenCorpus
from ..data.held_out.earlier import every_nth, spaced_blocks
from ..data.held_out.record import HeldOut
from ..data.held_out.spans import Spans, joined, outside, pack_spans, unpack_spans
from ..data.held_out.texts import SEPARATOR
from ..data.held_out.whole import WholeCorpus, hashes_in
from ..data.sampling.stream import SampleStream
from ..data.sampling.windows import text_digest
from ..interfaces import Json
from ..text.reading.documents import Documents
from ..text.reading.files import matches, walk
from ..text.reading.formats import format_of, is_wikiextractor, unpacked
from ..text.reading.records import ReadOptions
from .settings.arguments import RecipeArguments
from .settings.stored import recorded_settings
from .sources import Source

logger = logging.getLogger(__name__)

_TEXT_FLAGS = [
    *"train_file validation_file validation_share dataset_name dataset_config dataset_split dtype deduplicate".split(),
    *"tokenizer_name languages".split(),
    *(field.name for field in dataclasses.fields(ReadOptions)),
]


class EarlierData:
    """`record` is the run's copy of what the `checkpoint` has stored about its `sources`, and is updated."""

    def __init__(
        self, checkpoint: Checkpoint, args: RecipeArguments, sources: Mapping[str, Source], record: Json
    ) -> None:
        self._checkpoint = checkpoint
        self._args = args
        self._sources = sources
        self._record = record
        self._is_outdated = record.pop("outdated", False)  # The next checkpoint describes today's rows.
        self.lacks_splits = "splits" not in record and not args.dry_run  # A dry run has only a sample to search.
        corpora = checkpoint.position.mixture["corpora"] if checkpoint.position else []
        self._texts = [corpus["fingerprint"].get("text") for corpus in corpora if "share" in corpus]
        self._places: dict[str, int] = {}  # Of the corpora that are taken for one of those in `_texts`.
        self._recovered: dict[str, Spans] = {}  # What the run held out and did not record.
        self._with_copies: list[str] = []
        self.had_validation = bool(args.validation_file) and self._has_same(["validation_file"])
        if self._is_outdated and record.get("pooled") and self._leaves_files_out():
            record["read_every_file"] = True  # So a validation file among them has been trained on.

    def recover_windows(
        self,
        corpora: Mapping[str, TokenCorpus],
        shares: Mapping[str, float],
        separator: int | None,
        languages: Sequence[str] | None,
    ) -> None:
        """Choose the held-out documents again. The digest of the rest shows whether they are the same."""
        found: dict[str, Spans] = {}
        for number, (name, corpus) in enumerate(corpora.items()):
            spans = spaced_blocks(corpus, shares[name], separator)
            text = text_digest(corpus, outside(spans, corpus.num_tokens), languages[number] if languages else None)
            if text in self._texts:
                found[name] = spans
                self._places[name] = self._texts.index(text)
        if not self._texts or len(found) < len(self._texts):  # Otherwise the other corpora are new.
            found = {name: found.get(name, []) for name in corpora}
        for name, spans in found.items():
            self._recover(name, corpora[name], spans, separator)

    def recover_texts(self, corpora: Mapping[str, TokenCorpus], shares: Mapping[str, float]) -> None:
        """A pooled run held out every n-th document. Nothing tells which ones another run did."""
        is_known = self._record.get("pooled") and not any(map(self._may_read_otherwise, corpora))
        for name, corpus in corpora.items():
            self._recover(name, corpus, every_nth(corpus, shares[name]) if is_known else [], SEPARATOR)

    def recover_reread(self, corpora: Mapping[str, TokenCorpus], shares: Mapping[str, float], end: int | None) -> None:
        """Documents that a fix reads otherwise have other hashes. They are likely where its release would put them."""
        for name in filter(self._may_read_otherwise, corpora) if self._is_outdated else ():
            if "held_out" in self._record.get("splits", {}).get(name, {}):
                stored = HeldOut.from_json(self._record["splits"][name]["held_out"])
                record, text = WholeCorpus(corpora[name], "", end).find(stored, thorough=True)
                if text and len(text) < len(set(stored.documents.tolist())):
                    spans = unpack_spans(record.where["spans"]) + spaced_blocks(corpora[name], shares[name], end)
                    self._recover(name, corpora[name], joined(spans), end)
                    self._record["splits"][name]["held_out"]["may_be_trained_on"] = True

    def note_copies(self) -> None:
        """Once the corpora are split: until now, the run has trained on the copies of what was recovered."""
        entries = self._record["splits"]
        self._with_copies = [
            name for name, spans in self._recovered.items() if unpack_spans(entries[name]["removed"]) != joined(spans)
        ]
        for name in self._recovered if self._with_copies else ():
            if "held_out" in entries[name]:
                entries[name]["held_out"]["may_be_trained_on"] = True

    def note_other_texts(self, names: Sequence[str]) -> None:
        """A recipe's own datasets cannot avoid rows, so they change when more of these corpora is held out."""
        stored = self._checkpoint.metadata.corpora.get("splits", {})
        is_known = self._record.get("pooled") and self._has_same(_TEXT_FLAGS)
        for number, name in enumerate(names[: len(self._texts)]):
            own = self._record["splits"][name]
            avoids_more = stored.get(name, {}).get("key") == own["key"] and stored[name]["avoided"] != own["avoided"]
            if avoids_more or (is_known and self._recovered.get(name) and name in self._with_copies):
                self._places[name] = number

    def in_todays_rows(self, checkpoint: Checkpoint, train: SampleStream) -> Checkpoint:
        """The checkpoint, with today's fingerprint for each corpus that a fix has changed. A user's change stays."""
        position = checkpoint.position
        if not (self._is_outdated or self._places) or position is None or self._args.dry_run:
            return checkpoint
        keys = ["text", "rows", "start token"]
        if self._has_same(["max_length"]):
            keys.append("windows")
        fingerprint = dict(position.fingerprint)
        mixture = copy.deepcopy(position.mixture)
        stored = [corpus["fingerprint"] for corpus in mixture["corpora"] if "share" in corpus]
        changed = []
        for number, (name, now) in enumerate(zip(train.names, train.dataset_fingerprints(), strict=True)):
            place = self._place_of(name, number, now)
            fixed = {key: now[key] for key in keys if key in now}
            if place is not None and not fixed.items() <= stored[place].items():
                stored[place] |= fixed
                fingerprint |= {f"dataset {place + 1} {key}": value for key, value in fixed.items()}
                changed.append(name)
        if not changed:
            return checkpoint
        if self._has_same(["train_weights", "temperature"]):  # By default the shares follow the sizes.
            fingerprint["weights"] = train.fingerprint()["weights"]
        logger.warning(rows_changed(changed))
        return dataclasses.replace(checkpoint, position=position._replace(fingerprint=fingerprint, mixture=mixture))

    def _recover(self, name: str, corpus: TokenCorpus, spans: Spans, separator: int | None) -> None:
        """A corpus with no `spans` holds out new documents, and the log and the card say so."""
        held_out = HeldOut(None, hashes_in(corpus, spans, separator), {"spans": pack_spans(spans)})
        self._record.setdefault("splits", {})[name] = {"held_out": held_out.to_json()} if spans else {}
        self._recovered[name] = spans

    def _place_of(self, name: str, number: int, fingerprint: Json) -> int | None:
        """Which of the stored corpora this one is, unless the user has changed it."""
        if name in self._places or not self._is_outdated:
            return self._places.get(name)
        if "text" in fingerprint and fingerprint["text"] in self._texts:
            is_in_place = self._texts[number : number + 1] == [fingerprint["text"]]
            return number if is_in_place else self._texts.index(fingerprint["text"])
        is_fix = number < len(self._texts) and self._has_same(_TEXT_FLAGS) and self._may_read_otherwise(name)
        return number if is_fix else None

    def _has_same(self, flags: Sequence[str]) -> bool:
        stored = recorded_settings(self._checkpoint)
        return all(
            _as_list(stored[name]) == _as_list(getattr(self._args, name, None)) for name in flags if name in stored
        )

    def _may_read_otherwise(self, name: str) -> bool:
        """Whether a fix of the readers bears on this source. If so, an edit of its files cannot be told from that."""
        source = self._sources.get(name)
        is_pooled = self._record.get("pooled")
        if is_pooled and self._leaves_files_out():
            return True
        if not isinstance(source, Documents):
            return False
        if self._args.dataset_name or source.options.document_unit == "file":
            return True
        files = list(map(source.file, source.files))
        if any(is_wikiextractor(file.path, file.format) for file in files):
            return True
        return bool(is_pooled) and any(file.format == "json" or file.format != format_of(file.path) for file in files)

    def _leaves_files_out(self) -> bool:
        """Such as those of other splits, and repeated ones."""
        read = [
            path for one in self._sources.values() for path in (one.files if isinstance(one, Documents) else one.sizes)
        ]
        suffixes = {unpacked(path).suffix for path in read}
        named = (file for name in self._args.train_file or [] for path in matches(name) for file in walk(path))
        return sum(unpacked(file).suffix in suffixes for file in named) > len(read)


def _as_list(value: object) -> object:
    """A flag that takes several values may once have taken one."""
    return value if isinstance(value, list) else [value]
