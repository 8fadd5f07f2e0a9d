"""The settings that depend on the model: those that go by rule, and the micro-batch. `Settings.update` sets them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from transformers import PreTrainedModel

from ...checkpointing.checkpoint import Checkpoint
from ...checkpointing.position import steps_for
from ...data.sampling.stream import SampleStream
from ...distributed.collectives import gather
from ...errors import InputError
from ...interfaces import Json
from ...modeling.init import copiers
from ...modeling.roles import Role, weights_of
from ...text.tokenization.vocabulary import Vocabulary
from ...training.plan import DataSize
from ..corpus_size import estimate_tokens
from ..settings.arguments import RecipeArguments
from ..settings.resolve import Arguments, Settings
from ..settings.rules import BATCH_FLAGS, TOKENS_PER_PARAMETER, Scale, batch_rows, budget_of, init_for, rule_values
from ..sources import Source
from ..streams import training_stream
from .length import steps_within_epochs
from .machines import machine_for
from .step import StepModel


class Budget(NamedTuple):
    tokens: float  # Of the whole run. 0 if they are not known.
    rows: int  # Of a step.
    sizes: list[int | None]  # The tokens of each corpus.


def settings_by_rule(
    empty: PreTrainedModel, settings: Settings[Arguments], sources: Iterable[Source], vocabulary: Vocabulary
) -> Json:
    """The values for a new run of this model. It leaves out those that are set by hand."""
    args, pinned = settings.args, settings.pinned
    if args.deepspeed_plugin is not None or "optim" in settings.given:
        pinned.setdefault("optimizer", "adamw")
    if pinned.keys() & BATCH_FLAGS:
        pinned.setdefault("global_batch_size", None)

    suited = TOKENS_PER_PARAMETER * sum(parameter.numel() for parameter in empty.parameters())
    tokens, rows, sizes = planned_tokens(settings, [estimate_tokens(one, vocabulary) for one in sources], suited)
    mixture = _token_mixture(args, sizes)
    shares = zip(map(float, mixture.shares), sizes, strict=True)
    passes = sum(share * (tokens * share / size if size else 1) for share, size in shares)
    width = cast(torch.nn.Embedding, empty.get_input_embeddings()).embedding_dim
    is_t5 = hasattr(empty.config, "initializer_factor")  # That family scales its logits down instead.
    steps = steps_for(tokens / args.max_length, rows, None)
    init = pinned.get("init") or init_for(bool(copiers(empty)), steps, rows)
    unit = is_t5 or (any(weight.role == Role.HEAD for weight in weights_of(empty)) and init == "shaped")
    values = rule_values(Scale(width, rows, steps, passes, unit, init), pinned)
    return {name: value for name, value in values.items() if name not in pinned}


def planned_tokens(settings: Settings[Arguments], sizes: list[int | None], suited: int | None) -> Budget:
    """`sizes` are the corpora's tokens, where they are known. `suited` is the budget that suits the model."""
    args, pinned = settings.args, settings.pinned
    if args.plan_tokens:
        sizes = [round(args.plan_tokens * (size or 1) / sum(one or 1 for one in sizes)) for size in sizes]
    by_hand = args.train_batch_size * args.gradient_accumulation_steps * settings.data_size
    given_rows = pinned.get("global_batch_size") or (by_hand if pinned.keys() & BATCH_FLAGS else None)
    tokens = float(suited or 0)
    if args.max_tokens or None not in sizes:
        mixture = _token_mixture(args, sizes)
        tokens = DataSize(mixture.epoch_length, row_tokens=1).samples(args)
        step_tokens = (given_rows or batch_rows(tokens, args.max_length)) * args.max_length
        if steps := steps_within_epochs(settings, mixture, step_tokens):
            tokens = steps * step_tokens
    if args.max_steps > 0:  # The budget depends on the batch, and the batch on the budget.
        tokens = min(filter(None, (tokens, suited, budget_of(args.max_steps))))
    rows = given_rows or batch_rows(tokens, args.max_length)
    return Budget(args.max_steps * rows * args.max_length if args.max_steps > 0 else tokens, rows, sizes)


def _token_mixture(args: RecipeArguments, sizes: Sequence[int | None]) -> SampleStream:
    """The run's mixture, with a row for each token."""
    tokens = [range(size or 1) for size in sizes]
    try:
        return training_stream(args, tokens)
    except InputError:  # The weights may be for datasets of the script's own. If not, mixing them reports this.
        return SampleStream(tokens)


def fitted_batch(model: torch.nn.Module, settings: Settings[Arguments], checkpoint: Checkpoint | None) -> Json:
    """Values for the flags, or none if the user or the script has set the batch. Every rank must call this.

    A micro-batch that the recipe's class sets can go down but not up. The same holds at a resume, if the run fitted its
    micro-batch at its first start. Under DeepSpeed it never changes, since DeepSpeed's config may name it too.
    """
    args = settings.args
    is_cuda = args.plan_gpus or (args.device.type == "cuda" and args.n_gpu == 1)
    is_fixed = settings.overrides.keys() & BATCH_FLAGS or (checkpoint and not checkpoint.metadata.fitted_micro_batch)
    if not is_cuda or is_fixed or args.deepspeed_plugin is not None:
        return {}
    usual = args.per_device_train_batch_size
    share = usual * args.gradient_accumulation_steps
    rows = min(gather(StepModel(model, args, machine_for(args), compiled=True).micro_batch(share, usual)))
    if checkpoint or settings.pinned.keys() & BATCH_FLAGS:
        rows = min(rows, usual)
    return dict(zip(BATCH_FLAGS, (rows, share // rows), strict=True))
