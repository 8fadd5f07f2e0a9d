"""Bring what an earlier release, or the stock Trainer, has stored up to today's format.

No other module asks how old a run is. They read its `Switches`. `docs/upgrading.md` describes the effects.
"""

import dataclasses
import shutil
from pathlib import Path

from ..interfaces import Json
from ..storage import digest
from .manifest import FORMAT_VERSION, SETTINGS, read_settings
from .metadata import Switches

_FORMAT_1_SETTINGS = ".settings-of-format-1.json"
# Format 2 has one key, "conventions", for all of these.
_CONVENTIONS = "adds_start_tokens adopts_decoder_start separates_corpora removes_held_out_copies inspects_inputs"


def upgrade_manifest(manifest: Json, folder: Path) -> Json:
    """`manifest` is empty for a checkpoint of the stock Trainer."""
    version = manifest.get("format_version")
    switches = dict.fromkeys(dataclasses.asdict(Switches()), False)  # A run that is older than a switch lacks it.
    if version == FORMAT_VERSION:
        return manifest | {"switches": switches | manifest["switches"]}
    switches |= dict.fromkeys(_CONVENTIONS.split(), "conventions" in manifest) | {
        "loop_follows_optim": version != 1 and not manifest.get("ignores_optim"),
        "adds_router_loss": version != 1 and not manifest.get("no_router_loss"),
    }
    storage = manifest.get("storage") or _storage_from_file_names(folder)
    layout = {"backend": storage["backend"], "ranks": storage["ranks"], "kind": storage["layout"]}
    return {"optimizer": "adamw", "package_version": None} | manifest | {"layout": layout, "switches": switches}


def upgrade_position(position: Json, step: int) -> Json:
    has_one_batch = position["trained"] == step * position["global_batch"]
    missing = {"first_batch": position["global_batch"] if has_one_batch else None, "counts_unused_corpora": True}
    return missing | position | {"mixture": position.get("mixture") or _mixture_of_format_1(position["fingerprint"])}


def upgrade_loop_state(state: Json) -> Json:
    """In format 1, a plain loop stored two totals in place of its metrics."""
    return {"metrics": {"totals": {"tokens": state["position"]["tokens"], "seconds": state["seconds_trained"]}}} | state


def upgrade_settings_file(settings: Json) -> Json:
    """The first release's `settings.json` says `do_train: false` of a run that did train."""
    is_first_release = {"do_train", "do_predict", "hub_timeout"} <= settings.keys() and "stop_timeout" not in settings
    return {name: value for name, value in settings.items() if name != "do_train" or not is_first_release}


def matches_settings_file(folder: Path, command: str | None, flags: Json) -> bool:
    """In format 1, `command` is a digest of the run's whole `settings.json`. Whether that file has these `flags`."""
    files = (read_settings(folder / name) for name in (SETTINGS, _FORMAT_1_SETTINGS))
    return any(digest(one) == command and all(one.get(name) == flags[name] for name in flags) for one in files)


def keep_settings_file(folder: Path, command: str | None) -> None:
    """Call this before `settings.json` is replaced, so that `matches_settings_file` still works."""
    if command == digest(read_settings(folder / SETTINGS)):
        shutil.copy(folder / SETTINGS, folder / _FORMAT_1_SETTINGS)


def has_unsigned_card(folder: Path) -> bool:
    """The first release did not sign its model card, so nothing tells whether the user has edited it."""
    card = (folder / "README.md").read_bytes() if (folder / "README.md").exists() else b""
    is_ours = (folder / _FORMAT_1_SETTINGS).exists() and b"Pre-trained with hf_pretrain" in card
    return is_ours and b"<!-- Written by hf_pretrain" not in card


def _storage_from_file_names(folder: Path) -> Json:
    ranks = max(len([*folder.glob("rng_state*.pth"), *folder.glob("random_states_*.pkl")]), 1)
    backend, layout = "ddp" if ranks > 1 else "single", "full"
    if any(folder.glob("global_step*")):
        backend, layout = "zero3" if any(folder.glob("*/zero_pp_*_model_states.pt")) else "zero2", "deepspeed"
    elif any(folder.glob("pytorch_model_fsdp*")):
        backend, layout = "fsdp2", "accelerate_fsdp"
    return {"backend": backend, "ranks": ranks, "layout": layout}


def _mixture_of_format_1(fingerprint: Json) -> Json:
    """It had one mixture from the first sample on, which its fingerprint describes."""
    corpora = []
    for order, share in enumerate(fingerprint["weights"]):
        prefix = f"dataset {order + 1} "
        own = {name.removeprefix(prefix): value for name, value in fingerprint.items() if name.startswith(prefix)}
        corpora.append({"fingerprint": own, "order": order, "share": share, "before": 0})
    return {"start": 0, "corpora": corpora, "history": []}
