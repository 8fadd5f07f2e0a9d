"""Set up a run that reads its corpora by eras: pin their files, hold text out, and estimate their sizes."""

import base64
import dataclasses
import json
import logging
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..checkpointing.position import other_data
from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..data.corpus.token_corpus import TokenCorpus
from ..data.held_out.choice import INDEXED_TOKENS, HeldOutTexts
from ..data.held_out.filter import HeldOutFilter
from ..data.held_out.rows import ChosenRows
from ..data.held_out.stored import bytes_in
from ..data.report.survey import report_from_ids
from ..data.report.wording import warn_of
from ..data.sampling.windows import MemmapDataset
from ..data.streaming.cache import EraCache
from ..data.streaming.dataset import EraDataset, begun_era
from ..data.streaming.eras import EraMaker
from ..data.streaming.samples import SampledCorpus, identity_of
from ..data.streaming.sources import ID_BYTES, StreamSource
from ..data.streaming.text import TextSource
from ..data.streaming.tokens import TokenSource
from ..distributed.collectives import rank
from ..errors import InputError, first_few
from ..interfaces import Json
from ..storage import cache_folder, digest
from ..text.reading.documents import Documents
from ..text.tokenization.vocabulary import Vocabulary
from .corpora import as_corpus, check_deduplicated, downloaded
from .settings.arguments import RecipeArguments
from .sources import Source

logger = logging.getLogger(__name__)

Cut = Callable[[TokenCorpus], MemmapDataset]
# In bytes of text. The first eras of all corpora take seconds together.
_ERA_SIZE, _LEAST_ERA_SIZE, _STAND_IN_SIZE = 1 << 26, 1 << 23, 1 << 20
_VALIDATION_SIZE = 1 << 25  # Of all such files together.
_ERAS_IN_LIMIT = 16  # By their text. Tokens take up to 4 times as much, and 4 eras should fit.
_SURVEYED_TOKENS = 1 << 20


def as_stream_source(
    source: Source,
    in_place: bool,
    args: RecipeArguments,
    collator: Collator,
    split: str,
    start: int | None,
) -> StreamSource:
    """Unless it is read `in_place`, text is first prepared, and tokens are downloaded."""
    if isinstance(source, Documents) and in_place:
        if len(source.files) < len(source.sources):
            raise InputError(
                f"{source} cannot be streamed: only `datasets` can read its files. Name them with --train_file "
                "hf://datasets/OWNER/NAME/..., or run `hf-pretrain prepare` once and stream its corpus."
            )
        return TextSource(source, segments=split == "sentences" or not isinstance(collator, DataCollatorForCausalLM))
    if isinstance(source, Documents):
        source = as_corpus(source, collator.tokenizer, args.deduplicate).source
    elif not in_place:
        check_deduplicated(source, args.deduplicate)
        source = source if args.dry_run else downloaded(source)
    return TokenSource(source, collator.vocabulary, start, needs_sentences=split == "sentences")


@dataclasses.dataclass
class StreamedCorpora:
    """The choices that it makes go into `record`, where it finds those of a resumed run."""

    args: RecipeArguments
    tokenizer: PreTrainedTokenizerBase
    sources: Mapping[str, StreamSource]
    record: Json
    stopped: Sequence[Json]  # The corpora of a resumed run, each with the place where it has stopped.

    def __post_init__(self) -> None:
        self._eras = self.record.setdefault("eras", {})
        self._trained = list(self._eras.get("corpora", {}))
        self._samples: list[SampledCorpus] = []
        self._changed: dict[str, list[str]] = {}
        self._own = {name: self._pinned(name, source) for name, source in self.sources.items()}
        self.cache: EraCache | None = None
        self.key = ""  # It changes with anything that decides the eras.

    def sampled(self, most: int) -> dict[str, SampledCorpus]:
        """Each has enough at hand to hold out `most` tokens, if the cache has room for that."""
        size = min(ID_BYTES * most, ID_BYTES * INDEXED_TOKENS // len(self.sources), self._room)
        return {name: self._sample(source, size, self._changed[name]) for name, source in self.sources.items()}

    def held_out(
        self,
        corpora: Mapping[str, SampledCorpus],
        validation: Mapping[str, StreamSource],
        shares: Mapping[str, float],
        most: int,
    ) -> HeldOutTexts:
        """A validation file keeps the size that it first had at hand, which decides what it keeps out of training."""
        sizes = self._eras.setdefault("validation_sizes", {})
        size = min(_VALIDATION_SIZE // max(len(validation), 1), self._room)
        return HeldOutTexts(
            corpora,
            {name: self._sample(source, sizes.setdefault(name, size)) for name, source in validation.items()},
            self._eras["corpora"],
            self.record.setdefault("validation", {}),
            trained=self._trained,
            shares=shares,
            most=most,
            separator=Vocabulary.of(self.tokenizer).separator,
        )

    def datasets(self, held_out: HeldOutTexts, cuts: Mapping[str, Cut], windows: Json) -> list[EraDataset]:
        """`windows` says how the `cuts` cut."""
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        keeps_out = held_out.filter()
        self._check_earlier_filter(keeps_out)
        makers = [
            EraMaker(source, self.tokenizer, keeps_out, cuts[name], self._own[name]["era_size"], seed)
            for name, source in self.sources.items()
        ]
        for number, maker in enumerate(makers):
            maker.begun = begun_era(maker, number, self.stopped)
        stand_ins = [self._stand_in(maker) for maker in makers]
        inputs = [[one.order, identity_of(one.source, self.tokenizer), list(one.begun.items())] for one in makers]
        self.key = digest(inputs, windows, keeps_out.key)
        folder = cache_folder() / "eras" / digest(os.path.abspath(args.output_dir), args.dry_run, self.key)
        samples = {folder for sample in self._samples for folder in sample.folders}
        limit = int(0.9 * args.cache_bytes) - sum(map(bytes_in, samples))  # The rest is for small files.
        self.cache = EraCache(folder, makers, limit, args.max_length, rank() == 0, not args.dry_run)
        datasets = [EraDataset(self.cache, number, rows, windows) for number, rows in enumerate(stand_ins)]
        for name, dataset in zip(self.sources, datasets, strict=True):
            own, key = self._own[name], digest(dataset.fingerprint())
            if own.get("size", [None])[0] != key:
                text = held_out.texts.get(name)
                own["size"] = [key, *self._measured(name, dataset, text.num_tokens if text else 0)]
            dataset.set_size(*own["size"][1:])
        return datasets

    @property
    def _room(self) -> int:
        """For one sample, in bytes of text."""
        return self.args.cache_bytes // _ERAS_IN_LIMIT // len(self.sources)

    def _sample(self, source: StreamSource, size: int, changed: Collection[str] = ()) -> SampledCorpus:
        self._samples.append(SampledCorpus(source, self.tokenizer, size, changed))
        return self._samples[-1]

    def _check_earlier_filter(self, held_out: HeldOutFilter) -> None:
        """Earlier releases noted the filter, and not what it had left out of the era that the run was in."""
        if "filter" in self._eras and self._eras.pop("filter") != digest(held_out.hashes.tolist()):
            logger.warning(
                "More text is held out than when this run's era began, so a part of that era may be repeated or missed."
            )

    def _gone(self) -> dict[str, Json]:
        """The records of the corpora that the run no longer names."""
        return {name: own for name, own in sorted(self._eras["corpora"].items()) if name not in self.sources}

    def _pinned(self, name: str, source: StreamSource) -> Json:
        known, pins = self._eras.setdefault("corpora", {}), source.pins
        packed = base64.b64encode(zlib.compress(json.dumps(pins).encode())).decode()
        renamed = (key for key, gone in self._gone().items() if not _changes(_unpacked(gone["files"]), pins))
        if name not in known and (earlier := next(renamed, None)):
            known[name] = known.pop(earlier)
            self._trained[self._trained.index(earlier)] = name
        before = _unpacked(known[name]["files"]) if name in known else {}
        self._changed[name] = [file for file, pin in pins.items() if before.get(file) != pin]
        if name in known and (changes := _changes(before, pins)):
            self._refuse(f"{source.name} ({changes})")
        size = min(max(_ERA_SIZE // len(self.sources), _LEAST_ERA_SIZE), self._room)
        own = known.setdefault(name, {"era_size": size})
        own["files"] = packed
        return own

    def _refuse(self, change: str) -> None:
        if self.args.trains and not self.args.accept_data_change:
            raise other_data(change)
        logger.warning("This has changed since the checkpoint: %s.", change)

    def _stand_in(self, maker: EraMaker) -> ChosenRows:
        windows = maker.cut(self._sample(maker.source, min(_STAND_IN_SIZE, maker.size // 4)).at_hand)
        return ChosenRows(windows, np.arange(max(len(windows) - 1, 1)))  # The last one is short.

    def _measured(self, name: str, dataset: EraDataset, held_out: int) -> tuple[int, int, bool]:
        """Report on the first era. Returns the rows and the tokens of an epoch, and whether those are estimates."""
        source, (era, windows) = self.sources[name], dataset.first_era()
        tokens, left_out = era.counts["tokens"], era.counts.get("held_out", 0)
        if left_out:
            message = "Not training on %.1f%% of the first era of %s: held-out text, and its copies."
            logger.info(message, 100 * left_out / (tokens + left_out), name)
        warn_of(f"a sample of {source.name}", report_from_ids(windows.corpus, self.tokenizer, _SURVEYED_TOKENS), None)
        if era.next is None:
            return era.rows, tokens, False
        # Of a file that is read from its start, the first era has far more than its share of the held-out text.
        total = max((tokens + left_out) * source.size / era.counts["size"] - held_out, tokens)
        return round(era.rows * total / tokens), round(total), True


def _unpacked(packed: str) -> dict[str, str]:
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    if len(before) == len(now) == 1:  # Its name does not matter.
        before = dict(zip(now, before.values(), strict=True))
    kinds = {
        "changed": [name for name in now if before.get(name, now[name]) != now[name]],
        "new": [name for name in now if name not in before],
        "gone": [name for name in before if name not in now],
    }
    return "; ".join(f"{kind}: {first_few(names)}" for kind, names in kinds.items() if names)
