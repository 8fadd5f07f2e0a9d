"""How much a run will train on, as far as that is known before the data is prepared, and what follows from it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from transformers import PreTrainedModel

from ...interfaces import Json
from ...modeling.facts import table_roles
from ...text.tokenization.vocabulary import Vocabulary
from ..corpora import Source
from ..settings.arguments import RecipeArguments
from ..settings.rules import TOKENS_PER_PARAMETER, Scale, batch_rows, budget_of, derive
from .corpus_size import estimate_tokens


@dataclasses.dataclass(frozen=True)
class Budget:
    """`sizes` are the sources' tokens, and `shares` their parts of the mixture. A size may be unknown."""

    sources: Mapping[str, Source]
    sizes: Sequence[int | None]
    shares: Sequence[float]

    @classmethod
    def of(cls, args: RecipeArguments, sources: Mapping[str, Source], vocabulary: Vocabulary) -> "Budget":
        sizes = [estimate_tokens(source, vocabulary) for source in sources.values()]
        given = args.train_weights if len(args.train_weights or []) == len(sizes) else None
        weights = [max(weight, 0) ** (1 / (args.temperature or 1)) for weight in given or [size or 1 for size in sizes]]
        return cls(sources, sizes, [weight / (sum(weights) or 1) for weight in weights])

    @property
    def corpus_tokens(self) -> int | None:
        return None if None in self.sizes else sum(filter(None, self.sizes))

    def passes(self, tokens: float) -> list[float | None]:
        return [tokens * share / size if size else None for size, share in zip(self.sizes, self.shares, strict=True)]

    def mean_passes(self, tokens: float) -> float:
        """How often the run sees the text of an average sample."""
        return sum(share * (passes or 1) for share, passes in zip(self.shares, self.passes(tokens), strict=True))


def set_by_hand(args: RecipeArguments, given: Json) -> Json:
    """The user's settings, and the defaults that the recipe has set itself."""
    own, usual = type(args).defaults(given), RecipeArguments.defaults(given)
    return {name: value for name, value in own.items() if usual.get(name) != value} | given


def settings_by_rule(empty: PreTrainedModel, args: RecipeArguments, given: Json, budget: Budget, devices: int) -> Json:
    """The rules' settings for a new run of this model."""
    fixed = set_by_hand(args, given)
    if args.deepspeed_plugin is not None or "optim" in given:
        fixed.setdefault("optimizer", "adamw")
    if fixed.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        fixed.setdefault("global_batch_size", None)  # The batch is set by hand.

    width = cast(torch.nn.Embedding, empty.get_input_embeddings()).embedding_dim
    parameters, corpus = sum(parameter.numel() for parameter in empty.parameters()), budget.corpus_tokens
    suited = TOKENS_PER_PARAMETER * parameters
    tokens = args.max_tokens or (suited if corpus is None else args.num_train_epochs * corpus)
    if args.max_steps > 0:  # The budget depends on the batch, and the batch on the budget.
        tokens = min(tokens, suited, budget_of(args.max_steps))
    by_hand = args.train_batch_size * args.gradient_accumulation_steps * devices
    rows = fixed.get("global_batch_size", batch_rows(tokens, args.max_length)) or by_hand
    if args.max_steps > 0:
        tokens = args.max_steps * rows * args.max_length
    is_t5 = hasattr(empty.config, "initializer_factor")  # That family scales its logits down instead.
    unit = is_t5 or ("head" in table_roles(empty).values() and fixed.get("init") != "normal")
    scale = Scale(width, rows, math.ceil(tokens / rows / args.max_length), budget.mean_passes(tokens), unit)
    return {name: value for name, value in derive(scale, fixed).items() if name not in fixed}
