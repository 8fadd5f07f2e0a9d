"""Where a run's first weights came from."""

import os
from collections.abc import Collection
from pathlib import Path

import torch
import xxhash

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.metadata import Origin
from ..errors import InputError
from ..storage import digest
from .settings.arguments import RecipeArguments
from .settings.stored import recorded_settings

_SAMPLED_VALUES = 1024


def weights_digest(model: torch.nn.Module, skipped: Collection[str]) -> str | None:
    """A hash of some values of each loaded parameter, whatever its name. None if ZeRO-3 has partitioned them."""
    hashes = []
    for name, parameter in model.named_parameters():
        if not parameter.numel():
            return None
        if name not in skipped:
            values = parameter.detach().flatten()[:: max(parameter.numel() // _SAMPLED_VALUES, 1)]
            hashes.append(xxhash.xxh3_64_hexdigest(values.float().cpu().numpy().tobytes()))
    return digest(sorted(hashes))


def checked_origin(args: RecipeArguments, weights: str | None, checkpoint: Checkpoint | None) -> Origin:
    """A checkpoint that began from other weights is refused, since it would replace these."""
    name = args.model_name_or_path
    origin = Origin(name and (Path(name).resolve().name if os.path.exists(name) else name), weights)
    if checkpoint is None:
        return origin
    stored, folder = checkpoint.metadata.origin, checkpoint.path.resolve().parent
    if (
        name
        and Path(name).resolve().parent == folder
        and Path(name).name.startswith("checkpoint-")
        and not args.use_peft
    ):
        return stored or origin  # The run's own checkpoint stands in for weights that are gone.
    if stored is None:  # Only the settings name the model, and its folder may have been moved since.
        before = recorded_settings(checkpoint).get("model_name_or_path", name)
        moved = before and name and os.path.exists(name) and not os.path.exists(before)
        same = before == name or moved or (before and name and Path(before).resolve() == Path(name).resolve())
        stored = origin if same else Origin(before, None)
    else:
        same = stored.weights == weights if stored.weights and weights else stored.name == origin.name
    if not same:
        before, now = (f"the weights of {one.name}" if one.name else "fresh weights" for one in (stored, origin))
        raise InputError(
            f"{checkpoint.path} began from {before}, and this command starts from {'others: ' * (before == now)}{now}. "
            "To start a new run, choose another --output_dir. To resume, name the model that it began from."
        )
    return stored
