"""`--dry_run`: the run's checks and its plan, on a sample of the data and a model that has no weights."""

import logging

import torch

from ...checkpointing.checkpoint import Checkpoint
from ...checkpointing.position import DataPosition, epoch_length
from ...data.sampling.stream import SampleStream
from ...errors import InputError
from ...interfaces import CollateFn
from ...text.reading.documents import Documents
from ...training.checks.branch import check_branch
from ...training.checks.setup import check_savable
from ...training.plan import DataSize, RunPlan
from ..corpus_size import sampled_share
from ..settings.resolve import Arguments, Settings
from ..streams import RecipeData, training_stream
from .estimate import CorpusUse, RunEstimate, size_of
from .length import limit_repeats
from .machines import machine_for

logger = logging.getLogger(__name__)


def log_dry_run(
    model: torch.nn.Module,
    collator: CollateFn,
    sample: SampleStream,
    data: RecipeData,
    settings: Settings[Arguments],
    checkpoint: Checkpoint | None,
) -> None:
    """Make the plan that training would make, for a stream with as many rows as the whole corpora will have."""
    args, machine = data.args, machine_for(data.args)
    check_savable(model, collator)
    whole, sizes = sample, list(map(size_of, sample.datasets))
    shares: list[float | None] = [1] * len(sizes)
    if data.is_used and len(data.sources) == len(sizes):
        shares = list(map(sampled_share, data.sources.values()))
        if args.plan_tokens:
            shares = _planned(shares, sample, args.plan_tokens)
        rows = [range(round(size / (share or 1))) for size, share in zip(sample.sizes, shares, strict=True)]
        whole = training_stream(args, rows, sample.names)
        for number, (source, share) in enumerate(zip(data.sources.values(), shares, strict=True)):
            if share is None:
                sizes[number] = "its size is unknown until it is prepared"
            elif isinstance(source, Documents) or args.plan_tokens:
                basis = "--plan_tokens" if args.plan_tokens else "a sample"
                sizes[number] = f"about {size_of(sample.datasets[number], 1 / share)}, by {basis}"
    elif args.plan_tokens:
        raise InputError("--plan_tokens needs a sample of the corpus. Name it with --train_file.")
    if None in shares and args.max_steps < 0 and not args.max_tokens:
        raise InputError(
            "A dataset's size is unknown, and so is the run's length. Give --plan_tokens, --max_tokens or --max_steps."
        )

    if checkpoint is None:
        limit_repeats(settings, whole)
    size = DataSize.of(sample, collator, args, checkpoint)
    size = size._replace(rows=epoch_length(whole, checkpoint))
    plan = RunPlan.of(args, machine.topology, size, checkpoint)
    if checkpoint and checkpoint.is_parent:
        check_branch(args, checkpoint, plan)
    position = DataPosition(whole, collator, plan.global_batch, plan.max_steps, plan.samples)
    position.start(0, None, 0, accept_data_change=False)
    passes = [share and own for share, own in zip(shares, position.stream.passes(), strict=True)]
    estimate = RunEstimate(
        model, args, machine, plan, sample.for_statistics(), collator, checkpoint.step if checkpoint else 0
    )
    estimate.may_save_in_background = args.background_save is not False
    estimate.parent_step = checkpoint.metadata.parent.get("step", 0) if checkpoint else 0
    estimate.log(list(map(CorpusUse, sample.names, sizes, passes)))
    logger.info("This was a dry run. Leave out --dry_run to train.")


def _planned(shares: list[float | None], sample: SampleStream, tokens: int) -> list[float | None]:
    """The share that each dataset holds of its corpus, if the corpora keep their proportions and have `tokens`."""
    if not all(hasattr(dataset, "num_tokens") for dataset in sample.datasets):
        raise InputError("--plan_tokens is for a recipe that trains on windows of tokens. Use --max_tokens here.")
    here = sum(dataset.num_tokens / (share or 1) for dataset, share in zip(sample.datasets, shares, strict=True))
    return [(share or 1) * here / tokens for share in shares]
