"""`--dry_run`: the run's checks and its plan, on a sample of the data and a model that has no weights."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ...arithmetic import ceil_div
from ...data.sampling.stages import Stage, place_stages
from ...data.sampling.stream import SampleStream
from ...interfaces import CollateFn
from ...storage import digest
from ...text.reading.documents import Document, Documents, NamedInput
from ...text.reading.records import ReadOptions
from ...text.reading.sample import sample_of
from ...training.optim.schedule import Schedule
from ..corpora import Source
from ..settings.arguments import RecipeArguments
from .budget import Budget
from .estimate import CorpusUse, Outlook, average_row, count
from .machines import Machine

logger = logging.getLogger(__name__)

_SAMPLE_CHARS = 4_000_000


class _Sample(NamedInput):
    def __init__(self, source: Documents, characters: int) -> None:
        self._source, self._documents = source, sample_of(source, characters)[0]
        self._fingerprint = digest(source.signature(), characters)  # As a `datasets` object has.

    def __iter__(self) -> Iterator[Document]:
        return iter(self._documents)

    def __str__(self) -> str:
        return str(self._source)


def sampled(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Text is replaced by a sample of it. Tokens stay as they are."""
    characters = _SAMPLE_CHARS // max(len(sources), 1)
    return {
        name: Documents([_Sample(source, characters)], ReadOptions()) if isinstance(source, Documents) else source
        for name, source in sources.items()
    }


def log_plan(
    model: torch.nn.Module,
    args: RecipeArguments,
    machine: Machine,
    budget: Budget,
    stream: SampleStream,
    collator: CollateFn,
    steps_done: int,
) -> None:
    """`stream` is that of the sampled sources."""
    row = average_row(stream, collator)
    row_length = sum(dataset.num_tokens for dataset in stream.datasets) / sum(stream.sizes)  # Of a corpus's tokens.
    micro_batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    rows, steps = micro_batch * accumulation * machine.devices, args.max_steps
    if steps < 0 and args.max_tokens:
        steps = math.ceil(args.max_tokens / row.tokens / rows)
    elif steps < 0 and budget.corpus_tokens is None:
        logger.warning("A dataset's size is unknown, and so is the run's length. Give --max_tokens or --max_steps.")
        steps = 1
    elif steps < 0:
        trained = (budget.corpus_tokens or 0) - sum(
            min(args.validation_share * (one or 0), 2e6) for one in budget.sizes
        )
        steps = ceil_div(round(args.num_train_epochs * trained / row_length), rows)
    Schedule.of(args, steps)  # It checks the schedule's flags.
    passes = _passes(args, budget, steps, rows * row_length)
    corpora = [
        CorpusUse(name, _size(source, size), own)
        for (name, source), size, own in zip(budget.sources.items(), budget.sizes, passes, strict=True)
    ]
    Outlook(model, args, machine, corpora, stream, row, micro_batch, accumulation, steps, steps_done).log()


def _passes(args: RecipeArguments, budget: Budget, steps: int, step_tokens: float) -> Sequence[float | None]:
    stages = [Stage.parse(stage, number, len(budget.sizes)) for number, stage in enumerate(args.stage_list, 1)]
    changes = place_stages(stages, lambda point, _: round(point * steps if point <= 1 else point), steps)
    tokens = [0.0] * len(budget.sizes)
    for (start, weights), (end, _) in zip(changes, [*changes[1:], (steps, None)], strict=True):
        for number, weight in enumerate(weights := weights or budget.shares):
            tokens[number] += (min(end, steps) - min(start, steps)) * step_tokens * weight / sum(weights)
    return [own / size if size else None for own, size in zip(tokens, budget.sizes, strict=True)]


def _size(source: Source, tokens: int | None) -> str:
    if tokens is None:
        return "its size is unknown until it is prepared"
    return f"about {count(tokens)} tokens, by a sample" if isinstance(source, Documents) else f"{tokens:,} tokens"
