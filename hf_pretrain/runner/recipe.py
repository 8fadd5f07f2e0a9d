"""The object that a recipe script is written around."""

import contextlib
import copy
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Generic, Literal, Self, TypedDict, cast

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback

from ..arithmetic import ceil_div
from ..callbacks.preview import PreviewCallback
from ..checkpointing.disk import explain_save_errors
from ..checkpointing.manifest import checkpoints_in, read_manifest
from ..checkpointing.position import TRAINER_STATE
from ..checkpointing.weights import load_weights, save_weights
from ..collators.base import Collator
from ..compat.deepspeed import without_zero3_init
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import check_one_job, on_main, rank
from ..errors import InputError
from ..interfaces import CollateFn, HasTokenizer, MapDataset, ModelLoader, tokenizer_of
from ..metrics.curves import History
from ..metrics.results import as_columns, results_table
from ..modeling.init import start_from_frequencies
from ..modeling.lora import add_lora
from ..modeling.sharding import build_model
from ..modeling.token_ids import adopt_decoder_start
from ..modeling.vocabulary import grow_embeddings
from ..storage import write_json
from ..text.tokenization.tokenizers import T5_TOKENS, Kind
from ..text.tokenization.vocabulary import Vocabulary
from ..training.checks.preflight import check_savable
from ..training.checks.setup import check_model
from ..training.loop import ResumableLoop
from ..training.run import TrainingRun
from ..training.stopping import Stopped
from ..training.trainer import PretrainTrainer
from .cache_check import check_cache_locks
from .corpora import Source, named_sources, python_documentation, source_names
from .finish import finish, leave_if_stopped, save_final_model
from .log import RunLogCallback, announce, logging_to, note_in_file, record, start_history
from .model import load_model
from .origin import checked_origin
from .planning.budget import Budget, settings_by_rule
from .planning.dry_run import log_plan, sampled
from .planning.estimate import first_batches
from .planning.machines import machine_for
from .planning.micro_batch import BATCH_FLAGS, fitted_batch
from .process import as_process
from .resume import find_checkpoint
from .settings.flags import Arguments, parse_flags, resolve_settings
from .settings.hardware import set_threads
from .settings.stored import SETTINGS, record_settings, resume_defaults, write_settings
from .streams import RecipeData, Streams
from .tokenizer import choose_tokenizer

logger = logging.getLogger(__name__)

_COUNTED_TOKENS = 1 << 17


class CollatorOptions(TypedDict):
    max_length: int
    pad_to_multiple_of: int | None
    seed: int


class Recipe(Generic[Arguments]):
    """Parses the flags, opens the run in `output_dir`, finds its checkpoint, and loads what the flags name.

        with Recipe(RecipeArguments, argv=["--train_file", "corpus.jsonl", "--max_steps", "2"]) as recipe:
            collator = DataCollatorForWholeWordMLM(recipe.load_tokenizer(), **recipe.collator_options)
            config = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
            model = recipe.load_model(AutoModelForMaskedLM, collator, lambda: config)
            train, held_out = recipe.load_windows(collator, "sentences")
            recipe.train(model, collator, train, held_out)

    A user's mistake ends the process with one line and status 2, and a run that was asked to stop with status 75.

    Args:
        arguments: A dataclass derived from `RecipeArguments`.
        argv: By default the command line.
        built_in: The texts to train on when no data is named.
    """

    args: Arguments

    def __init__(
        self,
        arguments: type[Arguments],
        argv: Sequence[str] | None = None,
        built_in: Callable[[], Iterable[str]] = python_documentation,
    ) -> None:
        self._kind, self._argv, self._built_in = arguments, argv, built_in
        self._held_out: SampleStream | None = None
        self._loaded: tuple[PreTrainedModel, HasTokenizer] | None = None

    def __enter__(self) -> Self:
        gc.freeze()  # Else each full collection walks all that was imported, and every rank waits half a second.
        with contextlib.ExitStack() as stack:
            stack.enter_context(as_process())
            self._given = parse_flags(self._kind, self._argv)
            self.args, self._settings = resolve_settings(self._kind, self._given)  # This also joins the ranks.
            check_one_job()
            run = self._run = TrainingRun(self.args)
            self._folder = run.folder.path
            if not self.args.dry_run:
                stack.enter_context(run.opened())
            stack.enter_context(logging_to(None if self.args.dry_run else self._folder))
            transformers.utils.logging.disable_progress_bar()
            check_cache_locks()
            run.checkpoint = find_checkpoint(run, self.args, self._given)
            if run.checkpoint is not None:
                self._take_stored_settings(run.checkpoint)
            else:
                self.args, self._settings = resolve_settings(self._kind, self._given, self._kind.new_runs)
            # A run that began before start tokens and separate corpora keeps the rows that it had.
            self._is_legacy = run.checkpoint is not None and "conventions" not in read_manifest(run.checkpoint)
            run.notes = record_settings(self._kind, self._settings, self._given)
            run.notes |= {} if self._is_legacy else {"conventions": 2}
            args = self.args
            args.resume_from_checkpoint = str(run.checkpoint) if run.checkpoint else None
            set_threads(args)
            self._machine = machine_for(args)
            (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
            self._exit = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, InputError):
            note_in_file(str(error))
        elif isinstance(error, Stopped) and self._run.stopped_by is None:
            logger.warning("Stopping for %s. The same command resumes from here.", self._run.stop.reason)
        self._exit.__exit__(kind, error, traceback)

    # Loading

    @property
    def sources(self) -> list[Source]:
        """The training data: text, or corpora of tokens."""
        return list(self._data.sources.values())

    @property
    def validation_sources(self) -> list[Source]:
        """What `--validation_file` names."""
        return list(self._data.validation.values())

    @property
    def collator_options(self) -> CollatorOptions:
        """The arguments that every collator takes."""
        args = self.args
        return {"max_length": args.max_length, "pad_to_multiple_of": args.pad_to_multiple_of, "seed": args.seed}

    def load_tokenizer(
        self, kind: Kind = "auto", sentinels: bool = False, causal: bool = False
    ) -> PreTrainedTokenizerBase:
        """The named tokenizer, or the model's, or one trained on the text. The arguments shape one that is trained."""
        special_tokens = T5_TOKENS if sentinels else ()
        return choose_tokenizer(self.args, self.sources, self._run.checkpoint, kind, special_tokens, causal)

    def load_model(
        self, auto_class: ModelLoader, collator: HasTokenizer, own_config: Callable[[], PreTrainedConfig]
    ) -> PreTrainedModel:
        """`own_config` gives the architecture when none is named. Its ids, init and dropout are filled in here."""
        args, checkpoint, tokenizer = self.args, self._run.checkpoint, collator.tokenizer

        def build_empty() -> PreTrainedModel:
            return load_model(args, auto_class, tokenizer, own_config, checkpoint, empty=True)[0]

        if checkpoint is None and args.trains and args.follows_rules and not args.model_name_or_path:
            self._apply_rules(build_empty(), tokenizer)

        def build() -> tuple[PreTrainedModel, tuple[str | None, Sequence[int]]]:
            model, weights = load_model(args, auto_class, tokenizer, own_config, checkpoint)
            return model, (weights, grow_embeddings(model, tokenizer, args) if args.model_name_or_path else [])

        model, (weights, new_token_ids) = (build_empty(), (None, ())) if args.dry_run else build_model(build, args)
        self._run.notes["origin"] = checked_origin(args, weights, checkpoint)
        if not self._is_legacy:
            adopt_decoder_start(model, collator, has_weights=bool(args.model_name_or_path))
        if args.use_peft:
            model = add_lora(model, args, new_token_ids)
        check_model(model, collator, rows_fill=True)  # Before the text is prepared, which can take hours.
        if args.trains:
            self._fit_micro_batch(model)
        self._loaded = model, collator
        return model

    def load_windows(
        self, collator: Collator, split: Literal["tokens", "sentences"], languages: Sequence[str] | None = None
    ) -> Streams:
        """The streams to train and to evaluate on, in windows that fill the collator."""
        train, self._held_out = self._data.windows(collator, split, languages)
        self._with_data(train)
        return train, self._held_out

    def load_texts(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Sequence[Iterable[str]], Sequence[Iterable[str]]]:
        """For datasets of your own: each source's documents to train on, and the held-out ones, which have no copy."""
        return self._data.texts(Vocabulary.of(tokenizer))

    def streams(self, train: Sequence[MapDataset], held_out: Sequence[MapDataset]) -> Streams:
        """Mix one dataset for each source as the flags say. The evaluation rows are the same for every seed."""
        stream, self._held_out = self._data.mix(train, self._data.name_held_out(held_out))
        self._with_data(stream)
        return stream, self._held_out

    # Training with the Trainer

    def train(
        self,
        model: PreTrainedModel,
        collator: CollateFn,
        train: SampleStream,
        held_out: SampleStream,
        final_metrics: Callable[[], dict[str, float]] = dict,
    ) -> None:
        """Train, evaluate, save and publish. `final_metrics` runs once the model is saved, and adds to the results."""
        self._undo_fit_if_overridden()
        if self.args.dry_run:  # The script has made its own streams.
            self._loaded = model, cast(HasTokenizer, collator)
            self._with_data(train)
        if not self.args.trains:
            self.evaluate(model, collator, held_out)
            return

        def start(history: History) -> None:
            self._start(history, trainer.evaluate)

        callbacks = [RunLogCallback(start), *self._previews()]
        trainer = PretrainTrainer(
            model, self.args, collator, train, held_out, tokenizer_of(collator), callbacks=callbacks
        )
        # The Trainer has joined the open run: see `TrainingRun.for_arguments`.
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        leave_if_stopped(self._run)

        state = trainer.state
        evaluated = [line for line in state.log_history if "eval_loss" in line and line["step"] == state.global_step]
        with self._interruptible_evaluation():
            results = evaluated[-1] if evaluated and not self.args.load_best_model_at_end else trainer.evaluate()
        if self._run.storage.backend == "fsdp1":
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        model.config.use_cache = True  # The Trainer switched it off.
        with explain_save_errors(self._folder):
            save_final_model(self._run, trainer.save_without_pushing)
            trainer.save_state()
        # `opened` keeps a Trainer that `final_metrics` may make from joining this run.
        with self._run.opened(), self._interruptible_metrics(final_metrics), without_zero3_init():
            further = final_metrics()
        if further:
            logger.info("\n  ".join(["Final results:", *(f"{name} {value:.3f}" for name, value in further.items())]))
        finish(self._run, self.args, self.sources, results | further)

    def evaluate(self, model: PreTrainedModel, collator: CollateFn, held_out: SampleStream) -> dict[str, float]:
        """Only evaluate, as `--max_steps 0` asks. A run that is in `output_dir` stays as it is."""
        if self._run.checkpoint is not None:
            load_weights(model, self._run.checkpoint, torch.device("cpu"))
        args = copy.copy(self.args)
        args.push_to_hub = False
        trainer = PretrainTrainer(model, args, collator, None, held_out, callbacks=self._previews())
        trainer.remove_callback(PrinterCallback)
        with self._run.interruptible_evaluation():
            results = {name: value for name, value in trainer.evaluate().items() if name.startswith("eval_")}
        if rank() == 0:
            path = self._folder / ("evaluation.json" if (self._folder / SETTINGS).exists() else "eval_results.json")
            write_json(path, results)
            logger.info("Results, also in %s:\n%s", path, as_columns(results_table([], results)))
        return results

    # Training with a plain loop

    def start_loop(self, loop: ResumableLoop) -> None:
        """For a plain loop: announce the run, and save its settings."""
        if not self.args.trains:
            raise InputError("This script cannot only evaluate. Call recipe.evaluate() instead of starting the loop.")

        def evaluate() -> None:
            if self._held_out is not None:
                self.log(loop, loop.evaluate(self._held_out))

        self._start(loop.log_history, evaluate)

    def log(self, loop: ResumableLoop, values: dict[str, float]) -> None:
        """For a plain loop: put a line into the history, the log and the trackers."""
        record(self._folder, loop.log(values), loop.max_steps)

    def finish_loop(self, loop: ResumableLoop, held_out: SampleStream) -> None:
        """For a plain loop: evaluate, save and publish."""
        leave_if_stopped(self._run)
        with self._interruptible_evaluation():
            results = loop.evaluate(held_out)
        fsdp1_weights = loop.accelerator.get_state_dict(loop.model) if loop.run.storage.backend == "fsdp1" else None
        save_final_model(self._run, lambda: save_weights(loop.run.model, self._folder, loop.run.storage, fsdp1_weights))
        if rank() == 0:
            with explain_save_errors(self._folder):
                write_json(self._folder / TRAINER_STATE, loop.state())
        finish(self._run, self.args, self.sources, results)

    # The steps that both share

    @functools.cached_property
    def _data(self) -> RecipeData:
        stored = read_manifest(self._run.checkpoint) if self._run.checkpoint else {}
        record = self._run.notes["corpora"] = stored.get("corpora", {})
        self._whole_sources, validation = named_sources(self.args, self._built_in, record, self._is_legacy)
        if self.args.dry_run:
            return RecipeData(self.args, sampled(self._whole_sources), sampled(validation), record, self._is_legacy)
        return RecipeData(self.args, self._whole_sources, validation, record, self._is_legacy)

    def _budget(self, tokenizer: PreTrainedTokenizerBase) -> Budget:
        sources = {name: self._whole_sources[name] for name in self._data.sources}
        return Budget.of(self.args, sources, Vocabulary.of(tokenizer))

    def _apply_rules(self, empty: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """The script holds `self.args` already, so that object is changed."""
        rules = settings_by_rule(empty, self.args, self._given, self._budget(tokenizer), self._machine.devices)
        args, self._settings = resolve_settings(self._kind, self._given, self._kind.new_runs | rules)
        for name in {*rules, *BATCH_FLAGS, "per_device_eval_batch_size"}:
            setattr(self.args, name, getattr(args, name))
        self._run.notes |= record_settings(self._kind, self._settings, self._given)

    def _fit_micro_batch(self, model: PreTrainedModel) -> None:
        """A resumed run keeps its micro-batch, unless that was fitted to a card with more memory."""
        args, checkpoint = self.args, self._run.checkpoint
        is_free = checkpoint is None or read_manifest(checkpoint).get("fitted_micro_batch")
        is_free = is_free and args.per_device_train_batch_size == self._settings["per_device_train_batch_size"]
        if is_free and (values := fitted_batch(model, args, self._machine, self._given, grow=checkpoint is None)):
            self._accumulation_before_fit = args.gradient_accumulation_steps
            vars(args).update(values)
            self._settings |= values
            self._run.notes |= record_settings(self._kind, self._settings, self._given) | {"fitted_micro_batch": True}

    def _undo_fit_if_overridden(self) -> None:
        """A script that sets the micro-batch after `load_model` gets the same global batch on any card."""
        size, steps = (getattr(self.args, name) == self._settings[name] for name in BATCH_FLAGS)
        if steps and not size and self._run.notes.pop("fitted_micro_batch", False):
            self.args.gradient_accumulation_steps = self._accumulation_before_fit

    def _with_data(self, stream: SampleStream) -> None:
        """What needs both the model and the data: the last of the init, and the end of a dry run."""
        args, checkpoint = self.args, self._run.checkpoint
        if self._loaded is None or not callable(collator := self._loaded[1]):
            if args.dry_run:
                raise InputError("--dry_run needs a script that calls recipe.load_model before it loads the data.")
            return
        model = self._loaded[0]
        if args.dry_run:
            check_savable(model, collator)
            done = read_manifest(checkpoint).get("step", 0) if checkpoint else 0
            log_plan(model, args, self._machine, self._budget(self._loaded[1].tokenizer), stream, collator, done)
            logger.info("This was a dry run. Leave out --dry_run to train.")
            raise SystemExit(0)
        if args.init == "shaped" and checkpoint is None and not args.model_name_or_path:
            start_from_frequencies(model, first_batches(stream, collator, ceil_div(_COUNTED_TOKENS, args.max_length)))

    def _previews(self) -> list[TrainerCallback]:
        return [PreviewCallback(self.args.num_previews)] if self.args.num_previews else []

    def _take_stored_settings(self, checkpoint: Path) -> None:
        stored, without = resume_defaults(self._kind, checkpoint, self._given), self._settings
        self.args, self._settings = resolve_settings(self._kind, self._given, stored)
        if taken := [f"--{name} {value}" for name, value in stored.items() if value != without.get(name)]:
            logger.info("Settings from the checkpoint: %s", "  ".join(taken))

    def _start(self, history: History, evaluate: Callable[[], object]) -> None:
        """Called once a resume has passed its checks, so that a refused run overwrites nothing."""
        if rank() == 0:
            write_settings(self._folder, self._settings, self._run.checkpoint)
            start_history(self._folder, history)
            announce(
                self._run, self.args, [", ".join(source_names(source)[:3]) for source in self.sources], self._machine
            )
        if self.args.model_name_or_path and self._run.step == 0:  # To show what training changes.
            with self._run.interruptible_evaluation():
                evaluate()
            self._run.metrics.restart_clock()

    def _interruptible_evaluation(self) -> contextlib.AbstractContextManager[None]:
        """After training, a signal may cut work short only if the last step has a checkpoint."""
        saved = on_main(lambda: self._run.step in checkpoints_in(self._folder))
        return self._run.interruptible_evaluation() if saved else contextlib.nullcontext()

    def _interruptible_metrics(self, final_metrics: object) -> contextlib.AbstractContextManager[None]:
        has_metrics = final_metrics is not dict  # The default, which gives none.
        saved = self._run.step in checkpoints_in(self._folder)
        return self._run.stop.interruptible() if has_metrics and saved and rank() == 0 else contextlib.nullcontext()
