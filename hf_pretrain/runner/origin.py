"""Where a run's first weights came from."""

import os
from collections.abc import Collection
from pathlib import Path

import torch
import xxhash

from ..checkpointing.manifest import read_manifest
from ..errors import InputError
from ..interfaces import Json
from ..storage import digest
from .settings.arguments import RecipeArguments
from .settings.stored import stored_settings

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


def checked_origin(args: RecipeArguments, weights: str | None, checkpoint: Path | None) -> Json:
    """The manifest's `origin`. A checkpoint that began from other weights is refused: it would replace these."""
    name = args.model_name_or_path
    origin = {"name": name and (Path(name).resolve().name if os.path.exists(name) else name), "weights": weights}
    if checkpoint is None:
        return origin
    stored = read_manifest(checkpoint).get("origin")
    if (
        name
        and Path(name).resolve().parent == checkpoint.resolve().parent
        and Path(name).name.startswith("checkpoint-")
        and not args.use_peft
    ):
        return stored or origin  # The run's own checkpoint stands in for weights that are gone.
    if stored is None:  # Format 1 has only the name, and a folder may have been moved since.
        before = stored_settings(type(args), checkpoint).get("model_name_or_path", name)
        moved = before and name and os.path.exists(name) and not os.path.exists(before)
        same = before == name or moved or (before and name and Path(before).resolve() == Path(name).resolve())
        stored = origin if same else {"name": before, "weights": None}
    elif stored["weights"] and weights:
        same = stored["weights"] == weights
    else:
        same = stored["name"] == origin["name"]
    if not same:
        before, now = (f"the weights of {one['name']}" if one["name"] else "fresh weights" for one in (stored, origin))
        raise InputError(
            f"{checkpoint} began from {before}, and this command starts from {'others: ' * (before == now)}{now}. "
            "To start a new run, choose another --output_dir. To resume, name the model that it began from."
        )
    return stored
