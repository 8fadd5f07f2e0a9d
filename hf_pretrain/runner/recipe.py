"""The object that a recipe script is written around. Its methods are the steps of a start, in order."""

import contextlib
import copy
import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Generic, Literal, Self, TypedDict

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback

from ..arithmetic import ceil_div
from ..callbacks.preview import PreviewCallback
from ..callbacks.trackers import may_upload_text, without_console_capture
from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.manifest import SETTINGS, TRAINER_STATE, record_start
from ..checkpointing.metadata import CheckpointMetadata
from ..checkpointing.reservation import PLAN_RUN, Reservation, reserving
from ..checkpointing.weights import load_weights, save_weights
from ..collators.base import Collator
from ..compat.deepspeed import without_zero3_init
from ..data.corpus.token_corpus import TokenCorpus
from ..data.sampling.stream import SampleStream, as_datasets
from ..distributed.cache_locks import check_cache_locks
from ..distributed.collectives import rank, wait_for_all
from ..errors import InputError
from ..evaluation.tasks import Tasks
from ..interfaces import CollateFn, HasTokenizer, MapDataset, ModelLoader, tokenizer_of
from ..metrics.curves import task_keys
from ..metrics.history import History
from ..metrics.results import as_columns, results_table, tasks_table
from ..modeling.init import initialize_output_bias
from ..modeling.lora import train_in_fp32
from ..modeling.token_ids import adopt_decoder_start
from ..storage import FolderWatch, explain_write_errors, write_json
from ..text.display import Lines
from ..text.reading.documents import Documents
from ..text.tokenization.tokenizers import T5_TOKENS, Kind
from ..text.tokenization.vocabulary import Vocabulary
from ..training.checks.setup import check_model, check_splitting
from ..training.folder import RunFolder
from ..training.loader import first_batches
from ..training.loop import ResumableLoop
from ..training.plan import in_own_rows
from ..training.run import TrainingRun
from ..training.step_callbacks import StartCallback
from ..training.stopping import STOP_REQUESTS, Stopped
from ..training.trainer import PretrainTrainer
from .corpora import opened
from .finish import final_evaluation, finish, is_saved, leave_if_stopped, save_final_model
from .languages import adopt_languages, require_languages
from .launch import Launch, as_process
from .log import RunLogCallback, announce, log_stored_settings, logging_to, note_in_file, record, start_history
from .long_context import log_longer_context
from .model import ModelBuilder
from .origin import checked_origin, stands_in
from .planning.by_rule import fitted_batch, settings_by_rule
from .planning.dry_run import log_dry_run
from .planning.length import limit_repeats
from .planning.machines import machine_for
from .planning.size import choose_size
from .settings.flags import parse_flags
from .settings.hardware import set_threads
from .settings.resolve import Arguments, Settings
from .settings.stored import command_of, with_own_settings, with_settings
from .settings.trust import remember_code
from .sources import python_documentation
from .starting_model import StartingModel
from .streams import RecipeData, Streams
from .tokenizer import choose_tokenizer
from .user_files import set_files_aside, write_beside_users_files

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
        self._model: PreTrainedModel | None = None
        self._held_out: SampleStream | None = None
        self._start: StartingModel | None = None
        self._tasks: Tasks | None = None
        self._until_planned = contextlib.ExitStack()

    # 1. Settings

    def __enter__(self) -> Self:
        gc.freeze()  # Otherwise each full collection walks all that was imported, and every rank waits half a second.
        transformers.utils.logging.disable_progress_bar()
        with contextlib.ExitStack() as stack:
            stack.enter_context(as_process())
            flags = parse_flags(self._kind, self._argv)
            launch = Launch(self._kind, flags)
            launch.join_ranks()
            folder = self._folder = RunFolder(launch.output_dir, launch.remote_dir)
            if not launch.dry_run:
                stack.enter_context(folder.held(shared=launch.saves))
            stack.enter_context(logging_to(None if launch.dry_run else folder.path))
            check_cache_locks()

            checkpoint = self._checkpoint = launch.find_checkpoint(folder, stack)  # None for a new run.
            checkpoint_watch = FolderWatch(checkpoint.path if checkpoint else None)
            self._metadata = checkpoint.metadata if checkpoint else CheckpointMetadata()
            self._settings = Settings(self._kind, flags, checkpoint, launch.output_dir)
            args = self.args = self._settings.args
            log_stored_settings(self._settings)
            stack.push(_log_end)
            self._reading_checkpoint = stack.enter_context(contextlib.ExitStack())  # Until the run takes it over.
            self._reading_checkpoint.enter_context(checkpoint_watch)
            self._reading_model = self._reading_checkpoint.enter_context(contextlib.ExitStack())
            model_watch = FolderWatch(args.model_name_or_path, args.tokenizer_name, args.config_name)
            self._reading_model.enter_context(model_watch)

            if not args.num_previews:
                stack.enter_context(without_console_capture())
            set_threads(args)
            (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
            stack.enter_context(reserving(Reservation(folder.path, args.dry_run)))
            guard = (
                _refusing_to_train() if args.dry_run else register_optimizer_step_pre_hook(self._refuse_unplanned_step)
            )
            stack.enter_context(self._until_planned).enter_context(guard)
            self._exit = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit.__exit__(kind, error, traceback)

    @property
    def collator_options(self) -> CollatorOptions:
        """The arguments that every collator takes."""
        args = self.args
        return {"max_length": args.max_length, "pad_to_multiple_of": args.pad_to_multiple_of, "seed": args.seed}

    # 2. Tokenizer

    def load_tokenizer(
        self, kind: Kind = "auto", sentinels: bool = False, causal: bool = False
    ) -> PreTrainedTokenizerBase:
        """The named tokenizer, or the model's. If there is none, it trains one on the text, as the arguments say.

        On GPUs it first chooses the `model_size`, if none is given. So read `args.max_length` after this.
        """
        if self._checkpoint is None:
            choose_size(self._settings, self._data.whole_sources.values(), causal)
        sources, special_tokens = list(self._data.sources.values()), T5_TOKENS if sentinels else ()
        tokenizer = choose_tokenizer(self.args, sources, self._checkpoint, kind, special_tokens, causal)
        for source in [*self._data.whole_sources.values(), *self._data.validation.values()]:
            if isinstance(source, Documents):
                source.end_documents_at(tokenizer.eos_token or tokenizer.sep_token)
        return tokenizer

    # 3. Model

    def load_model(
        self, auto_class: ModelLoader, collator: HasTokenizer, own_config: Callable[[], PreTrainedConfig]
    ) -> PreTrainedModel:
        """`own_config` gives the architecture when none is named. Its ids, init and dropout are filled in here.

        A new run from fresh weights first gets its init, batch and learning rate, by rules of the model's shape and the
        corpus's estimated size. A checkpoint's weights are loaded later, when training starts.
        """
        args, checkpoint = self.args, self._checkpoint
        builder = ModelBuilder(args, auto_class, collator.tokenizer, own_config, checkpoint, self._settings.overrides)
        if args.follows_rules and args.trains and self._has_fresh_weights:
            sources, vocabulary = self._data.whole_sources.values(), Vocabulary.of(collator.tokenizer)
            self._settings.update(settings_by_rule(builder.empty(), self._settings, sources, vocabulary))
        model, report = builder.build()
        if short_length := builder.short_length():
            log_longer_context(model.config, short_length, args.max_length)
            self._metadata = dataclasses.replace(
                self._metadata, short_length=self._metadata.short_length or short_length
            )
        origin = checked_origin(args, builder.origin(report), checkpoint)
        if stands_in(args, checkpoint) and origin.name:
            message = (
                "A checkpoint stands in for %s, so the final model will lack any of its tensors that do not train."
            )
            logger.warning(message, origin.name)
        elif origin.name and args.model_name_or_path and args.trains and not args.dry_run:
            self._start = StartingModel(builder, model, report, origin)
            origin = self._start.origin
        self._metadata = dataclasses.replace(self._metadata, origin=origin)
        if args.use_peft:
            defaults = builder.lora_defaults(model).items()
            self._settings.update({name: value for name, value in defaults if name not in self._settings.pinned})
            model = builder.with_lora(model, report)
        if not _has_trained_with(checkpoint, collator):
            adopt_decoder_start(model, collator, has_weights=bool(args.model_name_or_path))
        self._reading_model.close()
        check_model(model, collator, rows_fill=True)  # Before the text is prepared, which can take hours.
        check_splitting(model, collator, machine_for(args).topology)
        self._tasks = Tasks(args.eval_tasks, model, collator) if args.eval_tasks else None
        self._model = model
        return model

    # 4. Data

    @property
    def sources(self) -> list[Documents | TokenCorpus]:
        """The training data: text, or corpora of tokens."""
        self._data.is_used = True
        return list(map(opened, self._data.sources.values()))

    @property
    def validation_sources(self) -> list[Documents | TokenCorpus]:
        """What `--validation_file` names."""
        return list(map(opened, self._data.validation.values()))

    def load_windows(
        self, collator: Collator, split: Literal["tokens", "sentences"], languages: Sequence[str] | None = None
    ) -> Streams:
        """The streams to train and to evaluate on, in windows that fill the collator."""
        if languages:
            adopt_languages(collator, languages)
        elif hasattr(self.args, "languages"):
            require_languages(collator, self._checkpoint)
        train, self._held_out = self._data.windows(collator, split, languages)
        return train, self._held_out

    def load_texts(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Sequence[Iterable[str]], Sequence[Iterable[str]]]:
        """For datasets of your own: each source's training documents, and its held-out ones. None is in both."""
        return self._data.texts(Vocabulary.of(tokenizer))

    def streams(self, train: Sequence[MapDataset] | MapDataset, held_out: Sequence[MapDataset] | MapDataset) -> Streams:
        """Mix any map-style datasets as the flags say. The evaluation rows are the same for every seed."""
        stream, self._held_out = self._data.mix(as_datasets(train), self._data.name_held_out(as_datasets(held_out)))
        return stream, self._held_out

    # 5. Plan

    def plan_run(self, model: torch.nn.Module, collator: CollateFn, train: SampleStream) -> TrainingRun:
        """The run to give a `ResumableLoop` or a `PretrainTrainer` as `run=`. `train` calls this itself.

        It fits the micro-batch to the GPU. It initialises a fresh model's output bias from token frequencies, or
        measures the published model if step 0 will not. With `--dry_run` it prints the plan, and exits. The run makes
        its `RunPlan` once it has the Trainer's accelerator.
        """
        self._until_planned.close()
        if self._checkpoint and self._data.earlier:
            self._checkpoint = self._data.earlier.in_todays_rows(self._checkpoint, train)
        wait_for_all()  # A node with a cache of its own may still be downloading, or preparing the text.
        if self._checkpoint and self._checkpoint.is_parent:
            self._checkpoint = in_own_rows(self._checkpoint, self.args.max_length, train, collator)
        batch = fitted_batch(self._model, self._settings, self._checkpoint) if self._model else {}
        if batch:
            self._settings.update(batch)
        self._metadata = dataclasses.replace(self._metadata, fitted_micro_batch=bool(batch))
        if self.args.dry_run:
            log_dry_run(model, collator, train, self._data, self._settings, self._checkpoint)
            raise SystemExit(0)
        if self._checkpoint is None:
            limit_repeats(self._settings, train)
        self._initialize_bias(collator, train)
        if self._start is not None and self._held_out is not None:
            baseline = self._start.baseline(self._metadata, collator, self._held_out, self._tasks)
            self._metadata = dataclasses.replace(self._metadata, baseline=baseline)
        if self.args.use_peft:
            train_in_fp32(model)  # The script may have unfrozen some weights.
        return self._new_run()

    # 6. Run, with the Trainer

    def train(
        self,
        model: PreTrainedModel,
        collator: CollateFn,
        train: SampleStream,
        held_out: SampleStream,
        final_metrics: Callable[[], dict[str, float]] = dict,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        """Plan, train, evaluate, save and publish.

        `final_metrics` runs once the model is saved, and adds to the results. `callbacks` are given to the Trainer.
        """
        if not self.args.trains:
            self.evaluate(model, collator, held_out, callbacks)
            return
        self._held_out = held_out
        run = self.plan_run(model, collator, train)
        callbacks, tokenizer = [RunLogCallback(), *self._previews(), *callbacks], tokenizer_of(collator)
        trainer = PretrainTrainer(model, self.args, collator, train, held_out, tokenizer, callbacks=callbacks, run=run)
        trainer.remove_callback(PrinterCallback)
        begin = StartCallback(lambda: self._begin(run, trainer.state.log_history, trainer.evaluate))
        trainer.callback_handler.callbacks.append(begin)  # `add_callback` would warn that the Trainer has one too.
        trainer.train()  # `TrainingRun.training` checks and seeks, the Trainer loads the state, and `_begin` runs.
        leave_if_stopped(run)

        evaluated = [line for line in trainer.state.log_history if "eval_loss" in line and line["step"] == run.step]
        is_current = evaluated and not self.args.load_best_model_at_end
        if is_current and self.args.eval_tasks:  # They are run in full only at the planned end.
            is_current = run.step >= run.plan.max_steps and bool(task_keys(evaluated[-1]))
        results = evaluated[-1] if is_current else final_evaluation(run, trainer.evaluate)
        model.config.use_cache = True  # The Trainer switched it off.
        save_final_model(run, trainer.save_without_pushing, self._start)
        with explain_write_errors(run.folder.path):
            trainer.save_state()
        finish(run, self.args, self._data.file_names(), results | self._final_metrics(run, final_metrics))

    def evaluate(
        self,
        model: PreTrainedModel,
        collator: CollateFn,
        held_out: SampleStream,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> dict[str, float]:
        """Only evaluate, as `--max_steps 0` asks. A run that is in `output_dir` stays as it is."""
        if self._checkpoint is not None:
            load_weights(model, self._checkpoint.path, torch.device("cpu"))
        args, run, folder = copy.copy(self.args), self._new_run(), self._folder.path
        args.push_to_hub = False
        callbacks = [*self._previews(), *callbacks]
        trainer = PretrainTrainer(model, args, collator, None, held_out, callbacks=callbacks, run=run)
        trainer.remove_callback(PrinterCallback)
        with run.interruptible_evaluation():
            results = {name: value for name, value in trainer.evaluate().items() if name.startswith("eval_")}
        if rank() == 0:
            path = folder / ("evaluation.json" if (folder / SETTINGS).exists() else "eval_results.json")
            write_beside_users_files(path, results)
            tables = filter(None, (table({}, results) for table in (results_table, tasks_table)))
            logger.info(Lines([f"Results, also in {path}:", *(line for table in tables for line in as_columns(table))]))
        return results

    # 6. Run, with a plain loop

    def start_loop(self, loop: ResumableLoop) -> None:
        """For a plain loop: announce the run, and save its settings."""
        if not self.args.trains:
            raise InputError("This script cannot only evaluate. Call recipe.evaluate() instead of starting the loop.")

        def evaluate() -> None:
            if self._held_out is not None:
                self.log(loop, loop.evaluate(self._held_out))

        self._begin(loop.run, loop.log_history, evaluate)

    def log(self, loop: ResumableLoop, values: dict[str, float]) -> None:
        """For a plain loop: put a line into the history, the log and the trackers."""
        record(self._folder.path, loop.log(values), loop.max_steps)

    def finish_loop(self, loop: ResumableLoop, held_out: SampleStream) -> None:
        """For a plain loop: evaluate, save and publish."""
        run, folder = loop.run, self._folder.path
        leave_if_stopped(run)
        results = final_evaluation(run, lambda: loop.evaluate(held_out))
        save_final_model(run, lambda: save_weights(run.model, folder, run.layout), self._start)
        if rank() == 0:
            with explain_write_errors(folder):
                write_json(folder / TRAINER_STATE, loop.state())
        finish(run, self.args, self._data.file_names(), results)

    # Parts of those steps

    @functools.cached_property
    def _data(self) -> RecipeData:
        """Made on first use, since the script may still change the data's flags."""
        data = RecipeData(self.args, self._built_in, self._checkpoint)
        self._metadata = dataclasses.replace(self._metadata, corpora=data.record)
        self._exit.callback(data.close)
        return data

    @property
    def _has_fresh_weights(self) -> bool:
        return not (self._checkpoint or self.args.model_name_or_path)

    def _initialize_bias(self, collator: CollateFn, train: SampleStream) -> None:
        if self._model is not None and self.args.init == "shaped" and self._has_fresh_weights:
            rows = ceil_div(_COUNTED_TOKENS, self.args.max_length)
            initialize_output_bias(self._model, first_batches(train, collator, rows))

    def _new_run(self) -> TrainingRun:
        self._reading_checkpoint.close()
        metadata = with_settings(self._metadata, self._kind, self._settings.values, self._settings.given)
        return TrainingRun(
            self._folder, self._checkpoint and with_own_settings(self._checkpoint), metadata, self._tasks
        )

    def _previews(self) -> list[TrainerCallback]:
        count = self.args.num_previews
        if count is None:
            return [] if may_upload_text(self.args) else [PreviewCallback()]
        return [PreviewCallback(count)] if count else []

    def _begin(self, run: TrainingRun, history: History, evaluate: Callable[[], object]) -> None:
        """Called once a resume has passed its checks, so that a refused run overwrites nothing."""
        if rank() == 0:
            folder = self._folder.path
            set_files_aside(folder, self._checkpoint)
            if not (folder / SETTINGS).exists() or self._changes_settings_file(run):
                with explain_write_errors(folder):
                    write_json(folder / SETTINGS, self._settings.values)
            remember_code(self._settings.values, folder)
            if self._start is not None:
                record_start(folder, str(self.args.model_name_or_path))
            start_history(folder, history)
            announce(run, self.args, self._data.file_names())
        if self.args.model_name_or_path and run.step == 0:  # To show what training changes.
            with run.interruptible_evaluation():
                evaluate()
            run.metrics.restart_clock()

    def _changes_settings_file(self, run: TrainingRun) -> bool:
        """It tells how the run trained. For a checkpoint with no settings, it also tells which command saved it."""
        checkpoint = self._checkpoint
        if (
            checkpoint
            and not checkpoint.metadata.settings
            and checkpoint.was_saved_by(command_of(self._settings.given))
        ):
            return False
        return run.step < run.plan.max_steps

    def _refuse_unplanned_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """The stock Trainer, or a script's own loop, asks for no run. It would train a model that is not ready."""
        own = set(self._model.parameters()) if self._model else set()
        if any(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
            raise InputError(
                "The recipe's model is being trained without the recipe's run. Call recipe.train, or give a "
                f"PretrainTrainer or a ResumableLoop {PLAN_RUN}. Before a loop of your own, call that too."
            )

    def _final_metrics(self, run: TrainingRun, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """`measure` may make a Trainer of its own. That gets a run of its own too."""
        may_stop = is_saved(run) and measure is not dict and rank() == 0
        interruptible = STOP_REQUESTS.interruptible() if may_stop else contextlib.nullcontext()
        with reserving(None), interruptible, without_zero3_init():
            results = measure()
        if results:
            logger.info(Lines(["Final results:", *(f"  {name} {value:.3f}" for name, value in results.items())]))
        return results


def _log_end(kind: object, error: BaseException | None, traceback: object) -> None:
    if isinstance(error, InputError):
        note_in_file(str(error))
    elif isinstance(error, Stopped) and not STOP_REQUESTS.is_announced:
        logger.warning("Stopping for %s. The same command resumes from here.", STOP_REQUESTS.reason)


@contextlib.contextmanager
def _refusing_to_train() -> Iterator[None]:
    """A dry run ends in `plan_run`. A script that goes its own way must not train."""
    refusal = f"--dry_run needs a script that calls recipe.train, or gives its Trainer or its loop {PLAN_RUN}."

    def refuse(*_: object) -> None:
        raise InputError(refusal)

    with register_optimizer_step_pre_hook(refuse):
        try:
            yield
        except RuntimeError as error:
            if "meta tensor" in str(error):  # The script has used the model, which has only its shapes.
                raise InputError(refusal) from error
            raise


def _has_trained_with(checkpoint: Checkpoint | None, collator: object) -> bool:
    """Whether the run's batches have had the decoder start token that the collator has now."""
    fingerprint = checkpoint.position.fingerprint if checkpoint and checkpoint.position else {}
    name = "decoder_start_token_id"
    return f"collator {name}" in fingerprint and fingerprint[f"collator {name}"] == getattr(collator, name, None)
