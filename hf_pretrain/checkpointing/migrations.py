"""Bring what an earlier release, or the stock Trainer, has stored up to today's format.

No other module asks how old a run is. A migration restores state, never behaviour.
"""

import copy
from pathlib import Path

from ..data.held_out.record import DROPS_WHAT_QUOTES, KEPT_OUT, HeldOut
from ..data.held_out.spans import joined, pack_spans, unpack_spans
from ..interfaces import Json
from ..storage import digest, read_json, unpack_numbers
from .manifest import SETTINGS, read_settings

_NO_NUMBERS = pack_spans([])
_FORMAT_1_SETTINGS = (
    ".settings-of-format-1.json"  # Later releases kept the first one's `settings.json` under this name.
)


def upgrade_manifest(manifest: Json, folder: Path) -> Json:
    """`manifest` is empty for a checkpoint of the stock Trainer."""
    version = manifest.get("format_version", 0)
    if version < 3:
        storage = manifest.get("storage") or _storage_from_file_names(folder)
        layout = {"backend": storage["backend"], "ranks": storage["ranks"], "kind": storage["layout"]}
        manifest = {"optimizer": "adamw", "package_version": None} | manifest | {"layout": layout}
    return _with_held_out_records(_without_switches(manifest) if 0 < version < 4 else manifest)


def upgrade_position(position: Json, step: int) -> Json:
    has_one_batch = position["trained"] == step * position["global_batch"]
    first_batch = position["global_batch"] if has_one_batch else None
    upgraded = {"first_batch": first_batch, "counts_unused_corpora": True} | position
    upgraded["mixture"] = position.get("mixture") or _mixture_of_format_1(position["fingerprint"])
    return upgraded


def upgrade_loop_state(state: Json) -> Json:
    """In format 1, a plain loop stored two totals in place of its metrics."""
    return {"metrics": {"totals": {"tokens": state["position"]["tokens"], "seconds": state["seconds_trained"]}}} | state


def upgrade_settings(stored: Json, beside: Json, checkpoint: Path) -> Json:
    """The `stored` settings, with a value for each flag that is newer than the run. Format 1 has them `beside`."""
    missing: Json = {"load_in_4bit": False, "tokenizer_kind": "auto", "document_unit": "line"}
    config = checkpoint / "config.json"
    if config.exists() and read_json(config).get("model_type") == "llama":
        missing["architecture"] = "llama"
    return missing | (stored or _free_to_compile(beside))


def upgrade_settings_file(settings: Json) -> Json:
    """The first release's `settings.json` says `do_train: false` of a run that did train."""
    is_first_release = {"do_train", "do_predict", "hub_timeout"} <= settings.keys() and "stop_timeout" not in settings
    return {name: value for name, value in settings.items() if name != "do_train" or not is_first_release}


def matches_settings_file(folder: Path, command: str | None, flags: Json) -> bool:
    """In format 1, `command` is a digest of the run's whole `settings.json`. Whether that file has these `flags`."""
    files = (read_settings(folder / name) for name in (SETTINGS, _FORMAT_1_SETTINGS))
    return any(digest(one) == command and all(one.get(name) == flags[name] for name in flags) for one in files)


def _without_switches(manifest: Json) -> Json:
    """Formats 2 and 3 noted which release a run began with. What that says about its data goes into its record."""
    switches = manifest.get("switches", {})
    record = dict(manifest.get("corpora", {}))
    settings = manifest.get("settings", {})
    if not switches.get("separates_corpora") and "conventions" not in manifest:  # It began in format 1.
        record["pooled"] = True
    if not switches.get("reads_by_eras"):  # It began in format 1 or 2.
        record |= {"by_eras": False, "outdated": True}
        settings = _free_to_compile(settings)
    elif "holds_out" in record:
        record["by_eras"] = "eras" in record
    return manifest | {"corpora": record, "settings": settings}


def _with_held_out_records(manifest: Json) -> Json:
    """Prepared and streamed corpora each had their own record of held-out text, and validation files had none."""
    record = copy.deepcopy(manifest.get("corpora", {}))
    for name, split in record.get("splits", {}).items():
        if "copies" in split:
            record["splits"][name] = _upgrade_split(split)
    if "filter" in record.get("eras", {}):
        record["validation"] = _upgrade_eras(record["eras"])
    return manifest | {"corpora": record}


def _upgrade_split(split: Json) -> Json:
    spans = unpack_spans(split["held_out"])
    removed = joined(spans + unpack_spans(split["copies"]))
    documents = unpack_numbers(split.get("documents", _NO_NUMBERS))
    is_doubtful = split.get("may_be_trained_on", False)
    held_out = HeldOut(split["key"], documents, {"spans": split["held_out"]}, may_be_trained_on=is_doubtful)
    entry = {"key": split["key"], "removed": pack_spans(removed), "avoided": _NO_NUMBERS}
    return entry | {"held_out": held_out.to_json()} if spans else entry


def _upgrade_eras(eras: Json) -> Json:
    """Returns the entries of the validation files. A branch may have made a corpus ignore what it added."""
    ignored = {name for own in eras["corpora"].values() for name in own.pop("ignores", ())}
    if ignored:
        eras["filter"] = None
    lost = [HeldOut(None, unpack_numbers(documents)).to_json() for documents in eras.pop("lost", ())]
    for name, own in eras["corpora"].items():
        is_doubtful = own.pop("may_be_trained_on", False) or name in ignored
        if stored := own.get("held_out"):
            documents = unpack_numbers(stored["documents"])
            held_out = HeldOut(stored["pins"], documents, {"places": stored["places"]}, may_be_trained_on=is_doubtful)
            own["held_out"] = held_out.to_json()
    if lost:
        next(iter(eras["corpora"].values()))["earlier"] = lost
    kept_out = HeldOut(KEPT_OUT, unpack_numbers(_NO_NUMBERS), {DROPS_WHAT_QUOTES: True})
    return {name: {"held_out": kept_out.to_json()} for name in eras.get("validation_sizes", {}).keys() - ignored}


def _free_to_compile(settings: Json) -> Json:
    """False was once the default. A command that gives it still wins."""
    return {name: value for name, value in settings.items() if name != "torch_compile" or value}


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
