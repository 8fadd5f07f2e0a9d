"""How a recipe's run ends: with a final model, or stopped."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ..checkpointing.manifest import checkpoints_in
from ..checkpointing.weights import save_weights
from ..compat.version_4 import add_version_4_keys
from ..distributed.collectives import on_main, rank
from ..interfaces import tokenizer_of
from ..metrics.curves import corpus_names, draw
from ..metrics.history import read_history
from ..metrics.results import as_columns, regressions, results_before, results_table, tasks_table
from ..modeling.lora import ADAPTER_WEIGHTS, has_adapter, merged_copy
from ..modeling.tensors import full_state_dict
from ..storage import explain_write_errors, remove
from ..text.display import Lines
from ..training.run import TrainingRun
from ..training.stopping import STOP_REQUESTS, Stopped
from .settings.arguments import RecipeArguments
from .starting_model import StartingModel
from .user_files import keeping_model_files

logger = logging.getLogger(__name__)


def leave_if_stopped(run: TrainingRun) -> None:
    if run.stopped_by is None:
        return
    if rank() == 0:
        draw({"run": read_history(run.folder.path)}, run.folder.path / "loss.png")
        run.folder.record_stop()
    on_main(run.folder.wait_for_uploads)  # Together: a launcher kills all ranks as soon as one leaves.
    raise Stopped


def is_saved(run: TrainingRun) -> bool:
    """After training, a signal may cut work short only if the last step has a checkpoint."""
    return on_main(lambda: run.step in checkpoints_in(run.folder.path))


def final_evaluation(run: TrainingRun, evaluate: Callable[[], dict[str, float]]) -> dict[str, float]:
    with run.interruptible_evaluation() if is_saved(run) else contextlib.nullcontext():
        return evaluate()


def save_final_model(run: TrainingRun, save_plain: Callable[[], None], start: StartingModel | None) -> None:
    """A stock model with its tokenizer. `save_plain` writes the weights of a model that has no adapter."""
    folder, has_trained = run.folder.path, not run.checkpoint or run.step > run.checkpoint.step
    guarded, tokenizer = explain_write_errors(folder), tokenizer_of(run.collator)

    def save_tokenizer(target: Path) -> None:
        if tokenizer is not None:
            on_main(guarded(lambda: tokenizer.save_pretrained(target)))

    is_repeat = rank() == 0 and run.folder.status.was_finished and not has_trained
    with run.saving_model(together=True), keeping_model_files(folder, in_place=is_repeat), explain_write_errors(folder):
        if not has_adapter(run.model):
            save_plain()
        else:
            keeps_adapter = not start or on_main(start.has_published_config)
            adapter = folder / ("adapter" if keeps_adapter else ".adapter-to-merge")
            save_weights(run.model, adapter, run.layout)
            save_tokenizer(adapter)
            on_main(guarded(lambda: add_version_4_keys(adapter)))
            if start and on_main(start.merges_from_disk):
                on_main(guarded(lambda: start.merged(adapter).save_pretrained(folder)))
            else:
                weights = full_state_dict(run.model, deepspeed=run.topology.is_deepspeed)
                on_main(guarded(lambda: merged_copy(run.model, weights).save_pretrained(folder)))
            if not keeps_adapter:
                earlier = folder / "adapter" / ADAPTER_WEIGHTS
                on_main(guarded(lambda: remove(adapter)))
                on_main(guarded(lambda: earlier.unlink(missing_ok=True)))
        save_tokenizer(folder)
        if start:
            on_main(guarded(lambda: start.carry_into(folder)))
        on_main(guarded(lambda: add_version_4_keys(folder)))


def finish(run: TrainingRun, args: RecipeArguments, files: Sequence[Sequence[str]], results: dict[str, float]) -> None:
    """Write the results and the card, and publish. `files` are those of each corpus."""
    folder = run.folder.path
    run.folder.ended_early = None  # Even after early stopping, there is now a final model.
    may_stop = bool(args.remote_dir) and is_saved(run)
    if rank() != 0:
        return
    with explain_write_errors(folder):
        run.write_card([name for own in files for name in own], results)
    before = results_before(run.metadata.baseline, read_history(folder), results)
    if rows := tasks_table(before, results):
        logger.info(Lines(["On the benchmarks:", *as_columns(rows)]))
    if args.model_name_or_path or len(corpus_names(results)) > 1:
        logger.info(Lines(["On held-out text:", *as_columns(results_table(before, results))]))
        for sentence in regressions(before, results):
            logger.warning(sentence)
    if args.remote_dir:
        run.folder.wait_for_uploads()
        with STOP_REQUESTS.interruptible() if may_stop else contextlib.nullcontext():
            run.upload_model()
    logger.info("Finished. The model is in %s.", folder)
    if run.publish("End of training") is None and args.push_to_hub and STOP_REQUESTS.overdue():
        raise Stopped  # The next start publishes it.
