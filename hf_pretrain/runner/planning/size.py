"""The size of a model from scratch, for a run on GPUs that names none."""

import logging
import re
from collections.abc import Collection

from ...distributed.collectives import gather
from ...modeling.config import override_entries
from ..corpus_size import estimate_tokens
from ..settings.resolve import Arguments, Settings
from ..settings.rules import CAUSAL_SIZES, DENOISER_SIZES, size_for
from ..sources import Source
from .by_rule import planned_tokens
from .estimate import count
from .machines import machine_for

logger = logging.getLogger(__name__)

_MEMORY_BYTES = 32  # For a parameter: 16 with its gradient and moments, and as much again for the activations.
_SHAPE_FIELDS = re.compile(r"(hidden_size|intermediate_size|d_model|layers|heads)\s*=")


def choose_size(settings: Settings[Arguments], sources: Collection[Source], causal: bool) -> None:
    """For a new run: the size that its tokens suit, of those that fit the GPUs. Every rank must call this."""
    args, machine = settings.args, machine_for(settings.args)
    is_shaped = any(map(_SHAPE_FIELDS.search, override_entries(args.config_overrides)))
    is_named = "model_size" in settings.pinned or "model_size" in args.unused_settings or is_shaped
    if is_named or not (machine.is_gpu and args.follows_rules and args.trains):
        return
    if not (args.train_file or args.dataset_name):  # The demo.
        return
    tokens = args.max_tokens or planned_tokens(settings, [estimate_tokens(one, None) for one in sources], None).tokens
    if not tokens:
        return
    memory = min(gather(machine.memory)) * machine.topology.weight_shards
    sizes = CAUSAL_SIZES if causal else DENOISER_SIZES
    fitting = {name: size for name, size in sizes.items() if _MEMORY_BYTES * size <= memory or name == "tiny"}
    settings.set_size(size_for(tokens, fitting))
    limit = "" if args.model_size == size_for(tokens, sizes) else ", of those that fit these GPUs"
    logger.info("Taking --model_size %s, which best suits about %s tokens%s.", args.model_size, count(tokens), limit)
