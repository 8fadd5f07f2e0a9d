"""How a recipe's run ends: with a final model, or stopped."""

import functools
import logging
from collections.abc import Callable, Sequence

from ..checkpointing.disk import explain_save_errors
from ..checkpointing.weights import save_merged
from ..distributed.collectives import on_main, rank
from ..hub.card import write_card
from ..interfaces import tokenizer_of
from ..metrics.curves import corpus_names, draw, read_history
from ..metrics.results import as_columns, results_table
from ..modeling.adapters import has_adapter
from ..storage import write_json
from ..training.run import TrainingRun
from ..training.stopping import Stopped
from .corpora import Source, source_names
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)


def leave_if_stopped(run: TrainingRun) -> None:
    if run.stopped_by is None:
        return
    if rank() == 0:
        draw({"run": read_history(run.folder.path)}, run.folder.path / "loss.png")
        run.folder.record_stop()
    on_main(run.wait_for_backup)  # Together: a launcher kills all ranks as soon as one leaves.
    raise Stopped


def save_final_model(run: TrainingRun, save_plain: Callable[[], None]) -> None:
    """A stock model with its tokenizer. `save_plain` writes the weights of a model that has no adapter."""
    folders = [run.folder.path]
    if has_adapter(run.model):
        save_merged(run.model, run.folder.path, run.storage)
        folders.append(run.folder.path / "adapter")
    else:
        save_plain()
    if (tokenizer := tokenizer_of(run.collator)) is not None:
        for folder in folders:
            on_main(explain_save_errors(folder)(functools.partial(tokenizer.save_pretrained, folder)))


def finish(run: TrainingRun, args: RecipeArguments, sources: Sequence[Source], results: dict[str, float]) -> None:
    """Write the results and the card, and publish."""
    folder = run.folder.path
    run.folder.ended_early = None  # Even after early stopping, there is now a final model.
    if rank() != 0:
        return
    with explain_save_errors(folder):
        write_json(folder / "eval_results.json", {k: v for k, v in results.items() if k.startswith("eval_")})
        names = [name for source in sources for name in source_names(source)]
        write_card(folder, args, run.collator, names, run.notes)
    if args.model_name_or_path or len(corpus_names(results)) > 1:
        logger.info("On held-out text:\n%s", as_columns(results_table(read_history(folder), results)))
    logger.info("Finished. The model is in %s.", folder)
    if run.publish("End of training") is None and args.push_to_hub and run.stop.overdue():
        raise Stopped  # The next start publishes it.
