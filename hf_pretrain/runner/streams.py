"""From a recipe's sources to the streams that it trains and evaluates on."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..checkpointing.checkpoint import Checkpoint
from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..data.corpus.token_corpus import TokenCorpus
from ..data.corpus.token_files import TokenFiles
from ..data.held_out.avoiding import AvoidingWindows
from ..data.held_out.choice import INDEXED_TOKENS
from ..data.held_out.rows import HeldOutStream
from ..data.held_out.spans import Spans, outside, unpack_spans
from ..data.held_out.texts import SEPARATOR, Texts, as_code_points
from ..data.sampling.stages import Stage
from ..data.sampling.stream import SampleStream
from ..data.sampling.windows import MemmapDataset
from ..distributed.topology import Topology
from ..errors import InputError
from ..interfaces import Json, MapDataset
from ..modeling.token_ids import ids_of
from ..ownership import DifferentRun
from ..text.characters import code_points
from ..text.tokenization.vocabulary import Vocabulary
from .corpora import SCANNED_BYTES, as_corpus, opened
from .corpus_size import sampled
from .earlier_data import EarlierData
from .overlap import report_overlap, seen_in_training, without_boilerplate
from .prepared import TrainingText, split_corpora
from .settings.arguments import RecipeArguments
from .sources import named_sources, source_names
from .streaming import Cut, StreamedCorpora, as_stream_source
from .unknown_tokens import check_unknown_share, unknown_share

logger = logging.getLogger(__name__)

Streams = tuple[SampleStream, SampleStream]
_LEAST_HELD_OUT, _MOST_HELD_OUT = 1 << 19, 1 << 21  # Bounds on the limit for a corpus, in tokens.


class RecipeData:
    """A recipe's corpora by name. In a dry run, `sources` has a sample of each text in `whole_sources`.

    Checkpoints store the choices that are made here, as `record`, so that a resume makes the same ones.
    """

    def __init__(
        self, args: RecipeArguments, built_in: Callable[[], Iterable[str]], checkpoint: Checkpoint | None
    ) -> None:
        """A branch begins with the choices of its parent, and its corpora may come and go."""
        stored = checkpoint.metadata.corpora if checkpoint else {}
        self._stored_corpora = checkpoint.position.mixture["corpora"] if checkpoint and checkpoint.position else []
        self.args = args
        self.record = copy.deepcopy(stored)
        self.whole_sources, validation = named_sources(args, built_in, self.record)
        self.earlier = EarlierData(checkpoint, args, self.whole_sources, self.record) if checkpoint else None
        if checkpoint and checkpoint.is_parent and stored.get("separate") is False and self.record["separate"]:
            _check_may_separate(args)
        self.by_eras = self.record["by_eras"] = self._reads_by_eras()
        self.sources = sampled(self.whole_sources) if args.dry_run and not args.streaming else self.whole_sources
        self.validation = sampled(validation) if args.dry_run and not self.by_eras else validation
        self._streamed: StreamedCorpora | None = None
        self.is_used = bool(args.train_file or args.dataset_name)  # Otherwise only once the script reads the text.

    def file_names(self) -> list[list[str]]:
        """For the log and the card: those of each training corpus, without their folders."""
        return [source_names(source) for source in self.sources.values() if self.is_used]

    def windows(
        self, collator: Collator, split: Literal["tokens", "sentences"], languages: Sequence[str] | None
    ) -> Streams:
        self.is_used = True
        counts = {len(sources) for sources in (self.sources, self.validation) if sources}
        if languages and len(languages) == 1:
            languages = list(languages) * max(counts)
        elif languages and counts != {len(languages)}:
            raise InputError(
                f"Got {len(languages)} --languages. Give one for all files, or one for each --train_file and "
                "--validation_file."
            )
        starts = isinstance(collator, DataCollatorForCausalLM) and split == "tokens"
        start = ids_of(collator).start if starts else None
        cuts = {
            name: functools.partial(
                _cut, collator.capacity, split, collator.tokenizer, languages[number] if languages else None, start
            )
            for sources in (self.sources, self.validation)
            for number, name in enumerate(sources)
        }
        if self.by_eras:
            return self._windows_by_eras(collator, cuts, {"windows": [collator.capacity, split, start, languages]})

        prepared = functools.partial(as_corpus, tokenizer=collator.tokenizer)
        corpora = {name: prepared(source, deduplicate=self.args.deduplicate) for name, source in self.sources.items()}
        for corpus in corpora.values():
            corpus.check_tokenizer(collator.vocabulary)
        given = {name: prepared(source) for name, source in self.validation.items()}
        self._check_unknown(corpora, given, collator.vocabulary)
        separator = collator.vocabulary.separator
        shares = self._shares(corpora, lambda name: len(corpora[name]))
        if self.earlier and self.earlier.lacks_splits:
            self.earlier.recover_windows(corpora, shares, separator, languages)
        training, held_out = self._split(corpora, given, shares, separator)
        train = [_avoiding(cuts[name](text.corpus, text.spans), text.avoided) for name, text in training.items()]
        windows = {name: cuts[name](corpus) for name, corpus in held_out.items()}
        trained = [(text.corpus, text.trained) for text in training.values()]
        return self.mix(train, self._unseen(windows, lambda: trained, _identity(trained), separator, start))

    def close(self) -> None:
        if self._streamed and self._streamed.cache:
            self._streamed.cache.close()

    def texts(self, vocabulary: Vocabulary) -> tuple[list[Texts], list[Texts]]:
        """For a recipe that makes its own datasets: the documents to train on, and those to evaluate on."""
        self._refuse_streaming()
        if self.args.deduplicate:
            raise InputError("This recipe reads the text as it is. Run `hf-pretrain prepare --deduplicate` first.")
        self.is_used = True
        corpora = {name: as_code_points(opened(source), vocabulary) for name, source in self.sources.items()}
        given = {name: as_code_points(opened(source), vocabulary) for name, source in self.validation.items()}
        shares = dict.fromkeys(corpora, 0 if given else self.args.validation_share)  # Stored keys have this 0.
        if corpora and self.earlier and self.earlier.lacks_splits:
            self.earlier.recover_texts(corpora, shares)
        texts, chosen = self._split(corpora, given, shares, SEPARATOR)
        if self.earlier:
            self.earlier.note_other_texts(list(texts))
        train = [Texts(text.corpus, text.trained) for text in texts.values()]
        held_out = {name: Texts(corpus, [(0, corpus.num_tokens)]) for name, corpus in given.items()}
        held_out = held_out or {name: Texts.of_documents(corpus) for name, corpus in chosen.items()}
        if train:
            most = INDEXED_TOKENS // max(len(held_out), 8)
            rows = {name: _first_characters(texts, most) for name, texts in held_out.items()}
            training = [(one.corpus, one.spans) for one in train]
            found = seen_in_training(rows, lambda: training, _identity(training), SEPARATOR, self.record)
            for name, seen in found.items():
                report_overlap(name, seen.sum() / max(sum(map(len, rows[name])), 1), name in given, self.record)
        return train, list(held_out.values())

    def name_held_out(self, datasets: Sequence[MapDataset]) -> dict[str, MapDataset]:
        """A recipe that makes its own datasets has one for each validation source, or else for each training source."""
        if self._streamed is None:
            self._refuse_streaming()
        names = list(self.validation or self.sources)
        names = names if len(names) == len(datasets) else [f"corpus_{number + 1}" for number in range(len(datasets))]
        return dict(zip(names, datasets, strict=True))

    def mix(self, train: Sequence[MapDataset], held_out: Mapping[str, MapDataset]) -> Streams:
        args, rows = self.args, sum(map(len, train))
        held_out = {name: dataset for name, dataset in held_out.items() if len(dataset)}
        batch = Topology.of(args).global_batch(args)
        needed = 1 if args.dry_run or args.global_batch_size else batch
        if (args.trains and rows < needed) or not held_out:
            raise InputError(
                f"The corpus is too small: it gives {rows} row(s) beside the held-out ones, and one batch takes "
                f"{batch}. Give more text, or lower --per_device_train_batch_size or --max_length."
            )
        pooled = [name for name in held_out if name in self.validation] or list(held_out)
        evaluation = HeldOutStream(held_out, args.max_eval_samples, pooled)
        if not args.trains:
            return evaluation, evaluation
        return training_stream(args, train, list(self.sources) if len(train) == len(self.sources) else None), evaluation

    def _refuse_streaming(self) -> None:
        if self.args.streaming:
            raise InputError(
                "This recipe makes its own datasets, so it needs all its text at once. Leave --streaming out."
            )

    def _reads_by_eras(self) -> bool:
        """A new run does if it streams, or has more tokens than a start should scan. A resume keeps its way."""
        asked = self.args.streaming
        stored = self.record.get("by_eras")
        if stored is not None:
            if asked not in (None, stored):
                raise DifferentRun(
                    f"This run began {'by streaming its data' if stored else 'without --streaming'}, and its order "
                    "cannot change. Leave the flag out, or start a new run in another --output_dir."
                )
            return stored
        tokens = (source for source in self.whole_sources.values() if isinstance(source, TokenFiles))
        is_large = sum(sum(source.sizes.values()) for source in tokens) > SCANNED_BYTES
        return bool(self.whole_sources) and (is_large if asked is None else asked)

    def _windows_by_eras(self, collator: Collator, cuts: Mapping[str, Cut], settings: Json) -> Streams:
        args, tokenizer, (_, split, start, _) = self.args, collator.tokenizer, settings["windows"]

        streamed = functools.partial(as_stream_source, args=args, collator=collator, split=split, start=start)
        sources = {name: streamed(source, bool(args.streaming)) for name, source in self.sources.items()}
        validation = {name: streamed(source, True) for name, source in self.validation.items()}
        corpora = self._streamed = StreamedCorpora(args, tokenizer, sources, self.record, self._stored_corpora)
        samples = corpora.sampled(self._most_held_out)
        shares = self._shares(samples, lambda name: len(samples[name].at_hand) / samples[name].share_at_hand)
        held_out = corpora.held_out(samples, validation, shares, self._most_held_out)
        train = corpora.datasets(held_out, cuts, settings)
        stand_ins = {name: dataset.stand_in.corpus for name, dataset in zip(sources, train, strict=True)}
        self._check_unknown(stand_ins, {name: held_out.texts[name] for name in validation}, collator.vocabulary)

        def first_eras() -> list[tuple[TokenCorpus, Spans]]:
            eras = (dataset.first_era() for dataset in train)
            return [(one.corpus, outside(unpack_spans(era.avoided), one.corpus.num_tokens)) for era, one in eras]

        windows = {name: cuts[name](corpus) for name, corpus in held_out.texts.items()}
        return self.mix(train, self._unseen(windows, first_eras, corpora.key, collator.vocabulary.separator, start))

    @property
    def _most_held_out(self) -> int:
        """Twice what is evaluated on, since some rows are boilerplate. More would only slow the start."""
        return min(max(2 * self.args.max_eval_samples * self.args.max_length, _LEAST_HELD_OUT), _MOST_HELD_OUT)

    def _split(
        self,
        corpora: Mapping[str, TokenCorpus],
        validation: dict[str, TokenCorpus],
        shares: Mapping[str, float],
        separator: int | None,
    ) -> tuple[dict[str, TrainingText], dict[str, TokenCorpus]]:
        """The text to train on, and that to evaluate on."""
        if not corpora:
            return {}, validation
        if self.args.dry_run:  # It has only samples, which the stored records do not describe.
            self.record |= {"splits": {}, "validation": {}}
        elif self.earlier:
            self.earlier.recover_reread(corpora, shares, separator)
        had_validation = self.earlier is not None and self.earlier.had_validation
        most = self._most_held_out
        training, held_out = split_corpora(corpora, validation, shares, most, separator, self.record, had_validation)
        if self.earlier:
            self.earlier.note_copies()
        return training, held_out.texts

    def _shares(self, names: Collection[str], documents: Callable[[str], float]) -> dict[str, float]:
        """How much each corpus holds out. Beside a validation file, it does so only if it has enough `documents`."""
        share, chosen = self.args.validation_share, self.record.setdefault("holds_out", {})
        for name in names:
            if not (share and self.validation):
                chosen[name] = bool(share)
            elif self.record.get("pooled"):  # Such a run has trained on all its text.
                chosen.setdefault(name, False)
            elif name not in chosen:
                chosen[name] = documents(name) * share >= 1
                if not chosen[name]:
                    logger.info("%s has too few documents to hold one out, so it gets no results of its own.", name)
        return {name: share * chosen[name] for name in names}

    def _check_unknown(
        self, corpora: Mapping[str, TokenCorpus], validation: Mapping[str, TokenCorpus], vocabulary: Vocabulary
    ) -> None:
        """A run that has begun goes on, whatever the share. The card gets it from `record`."""
        if vocabulary.unknown is None:
            return
        shares = {name: unknown_share(one, vocabulary.unknown) for name, one in {**corpora, **validation}.items()}
        self.record["unknown"] = shares
        if self.earlier is None:
            for name in corpora or validation:
                check_unknown_share(name, shares[name], self.args)

    def _unseen(
        self,
        windows: Mapping[str, MemmapDataset],
        training: Callable[[], Sequence[tuple[TokenCorpus, Spans]]],
        identity: object,
        separator: int | None,
        start: int | None,
    ) -> Mapping[str, MapDataset]:
        windows = {name: dataset for name, dataset in windows.items() if len(dataset)}
        if not self.sources or not windows:
            return windows
        seen = functools.partial(
            seen_in_training, training=training, identity=identity, separator=separator, record=self.record
        )
        ignored = None if start == separator else start
        return without_boilerplate(windows, seen, ignored, self.validation, self.record)


def training_stream(
    args: RecipeArguments, datasets: Sequence[MapDataset], names: Sequence[str] | None = None
) -> SampleStream:
    """Mix `datasets` as the flags say."""
    stages = [Stage.parse(stage, number, len(datasets)) for number, stage in enumerate(args.stage_list, 1)]
    return SampleStream(
        list(datasets),
        args.train_weights,
        seed=args.seed if args.data_seed is None else args.data_seed,
        temperature=args.temperature,
        stages=[dataclasses.replace(stage, unit="steps") for stage in stages],
        names=names,
    )


def _check_may_separate(args: RecipeArguments) -> None:
    if not args.accept_data_change:
        raise InputError(
            "The parent joined its files into one corpus, so the branch cannot give them weights and find the text "
            "that was seen. Give no weights, or start each from its beginning with --accept_data_change."
        )


def _cut(
    capacity: int,
    split: Literal["tokens", "sentences"],
    tokenizer: PreTrainedTokenizerBase,
    language: str | None,
    start: int | None,
    corpus: TokenCorpus,
    spans: Spans | None = None,
) -> MemmapDataset:
    options: Json = {"tokenizer": tokenizer, "language": language, "start_token_id": start}
    return MemmapDataset(corpus, capacity, split=split, reserve=0, spans=spans or [(0, corpus.num_tokens)], **options)


def _avoiding(windows: MemmapDataset, spans: Spans) -> MemmapDataset:
    return AvoidingWindows(windows, spans) if spans else windows


def _identity(training: Sequence[tuple[TokenCorpus, Spans]]) -> object:
    return [[corpus.fingerprint, spans] for corpus, spans in training]


def _first_characters(texts: Texts, most: int) -> list[np.ndarray]:
    rows = []
    for text in texts:
        rows.append(code_points(text[:most]))
        if (most := most - len(text)) <= 0:
            break
    return rows
