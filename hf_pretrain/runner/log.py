"""A run's record of itself: the console, `train.log` and `metrics.jsonl`."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpointing.status import LOG
from ..distributed.collectives import rank
from ..errors import first_few
from ..metrics.curves import PER_CORPUS, by_position, corpus_names, task_keys
from ..metrics.history import HISTORY, History
from ..metrics.meters import duration
from ..metrics.results import pooled_results, score_of
from ..storage import atomic, explain_write_errors
from ..text.display import EscapingFormatter, Lines, tolerate_any_console
from ..training.run import TrainingRun
from .planning.estimate import CorpusUse, RunEstimate, size_of
from .planning.machines import machine_for
from .settings.arguments import RecipeArguments
from .settings.resolve import Arguments, Settings, field_defaults

logger = logging.getLogger(__name__)

_FORMATS: dict[str, Callable[[float], str]] = {
    "loss": "loss {:.4f}".format,
    "loss_median": "median {:.3f}".format,
    "loss_mean": "mean {:.3f}".format,
    "loss_run_mean": "run {:.3f}".format,
    "router_loss": "router {:.3f}".format,
    "accuracy": "accuracy {:.1%}".format,
    "grad_norm": "grad {:.2f}".format,
    "skipped_steps": "skipped {}".format,
    "stage": "stage {}".format,
    "learning_rate": "lr {:.2e}".format,
    "tokens_per_second": "{:,.0f} tokens/s".format,
    "mfu": "mfu {:.1%}".format,
    "padding_share": "padding {:.0%}".format,
    "data_wait_share": "data wait {:.1%}".format,
    "peak_memory_gb": "{:.1f} GB".format,
    "seconds_left": lambda seconds: f"{duration(seconds)} left",
}


@contextlib.contextmanager
def logging_to(output_dir: Path | None) -> Iterator[None]:
    """Time-stamped lines, from the main process only."""
    tolerate_any_console()
    package = logging.getLogger("hf_pretrain")
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if rank() == 0:
        handlers = [logging.StreamHandler(sys.stdout)]
        handlers += [_LogFile(output_dir / LOG, encoding="utf-8")] if output_dir else []
    before = package.level, package.propagate
    package.setLevel(logging.INFO)
    package.propagate = False
    for handler in handlers:
        handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        package.addHandler(handler)
    try:
        yield
    finally:
        package.setLevel(before[0])
        package.propagate = before[1]
        for handler in handlers:
            package.removeHandler(handler)
            handler.close()


def note_in_file(message: str) -> None:
    """Write to `train.log` only. The console gets this message in another way."""
    for handler in logging.getLogger("hf_pretrain").handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handle(logging.LogRecord("hf_pretrain", logging.ERROR, "", 0, message, None, None))


class _LogFile(logging.FileHandler):
    """On a full disk it keeps quiet, so that the run's own error is the one that the user sees."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class _Formatter(EscapingFormatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"{record.levelname.lower()}: {record.message}"
        return super().formatMessage(record)


def start_history(output_dir: Path, history: History) -> None:
    """Begin with the checkpoint's lines, which drops those of steps that a kill undid."""
    with explain_write_errors(output_dir), atomic(output_dir / HISTORY) as draft:
        draft.write_text("".join(json.dumps(line) + "\n" for line in history))


def record(output_dir: Path, line: dict[str, float], max_steps: int) -> None:
    parts = [format_(line[name]) for name, format_ in _FORMATS.items() if name in line]
    parts += [f"{name} {value:.4f}" for name, value in pooled_results(line).items()]
    details = []
    corpora = corpus_names(line)
    for name in corpora if len(corpora) > 1 else []:
        own = (f"{key} {line[f'eval_{name}_{key}']:.4f}" for key in PER_CORPUS if f"eval_{name}_{key}" in line)
        details.append(f"  {name}: " + "  ".join(own))
    if losses := by_position(line):
        details.append("  loss by position: " + "  ".join(f"<{end} {loss:.3f}" for (_, end), loss in losses.items()))
    details += [f"  {key} {score_of(line, key)}" for key in task_keys(line)]
    if (parts or details) and rank() == 0:
        summary = "  ".join([f"step {line['step']:.0f}/{max_steps}", *parts])
        logger.info(Lines([summary, *details]))
        with explain_write_errors(output_dir), (output_dir / HISTORY).open("a") as file:
            file.write(json.dumps(line) + "\n")


def log_stored_settings(settings: Settings[Arguments]) -> None:
    """Those that differ from the defaults, and that have an effect."""
    kind, unused = type(settings.args), settings.args.unused_settings
    usual = field_defaults(kind) | kind.defaults(settings.given)
    usual["per_device_eval_batch_size"] = settings.args.train_batch_size
    stored = (f"--{k} {value}" for k, value in settings.stored.items() if value != usual.get(k) and k not in unused)
    if shown := "  ".join(stored):
        logger.info("Settings from the checkpoint: %s", shown)


def announce(run: TrainingRun, args: RecipeArguments, files: Sequence[Sequence[str]]) -> None:
    """The first lines of a run: its plan, and where it stands. `files` are those of each corpus."""
    plan, position, processes = run.plan, run.position, run.topology.data_size
    assert position is not None and run.stream is not None
    if parent := run.metadata.parent:
        logger.info("This run is a branch of %s, from step %d.", parent["run"], parent["step"])
    stream = position.stream
    names = list(map(first_few, files)) if len(files) == len(stream.names) else stream.names
    corpora = map(CorpusUse, names, map(size_of, stream.datasets), stream.passes(stream.offset + len(stream)))
    machine = machine_for(args)._replace(topology=run.topology)
    state = run.step, run.compiles_blocks, run.saves.in_background is not False, parent.get("step", 0)
    RunEstimate(run.model, args, machine, plan, run.stream.for_statistics(), run.collator, *state).log([*corpora])
    if args.global_batch_size not in (None, plan.global_batch):
        message = "%d rows do not divide among %d data-parallel processes, so a step has %d."
        logger.warning(message, args.global_batch_size, processes, plan.global_batch)

    stages = [(past["step"], past["shares"]) for past in position.mixture.history]
    is_known = bool(stages) and stream.schedule.segments[0].start < stream.offset  # Then it is in the history.
    for segment in stream.schedule.segments[is_known:]:
        step = max(run.step + (segment.start - stream.offset) // plan.global_batch, 0) + 1
        shares = dict(zip(stream.names, map(float, segment.mixture.shares), strict=True))
        if not stages or shares != stages[-1][1]:
            stages.append((step, shares))
    for step, shares in stages if len(stages) > 1 else []:
        logger.info("Mixture from step %d: %s.", step, ", ".join(f"{name} {shares[name]:.0%}" for name in shares))

    if run.step >= plan.max_steps:
        logger.info("The run finished at step %d: no step is left to train.", run.step)
    else:
        numbers = run.step + 1, plan.max_steps, plan.global_batch, run.topology.size, "es" * (run.topology.size > 1)
        logger.info("Training steps %d to %d: %d rows a step, %d process%s.", *numbers)


class RunLogCallback(TrainerCallback):
    """Records a Trainer's log lines, and asks for one at the first step and for an evaluation at the last."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step in (1, state.max_steps):
            control.should_log = True
        if state.global_step == state.max_steps:  # Whatever the strategy, a finished run has results.
            control.should_evaluate = args.eval_strategy != "epoch"

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        record(Path(str(args.output_dir)), state.log_history[-1], state.max_steps)
