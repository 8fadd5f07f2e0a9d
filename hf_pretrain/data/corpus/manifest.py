"""The layout of a prepared corpus: a manifest beside its shards, or a folder of such parts."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

from ...arithmetic import ceil_div
from ...errors import InputError
from ...interfaces import Json
from ...remote.paths import AnyPath
from ...storage import check_format_version, read_json
from ..formats.arrays import DiskArray, TokenFile
from ..formats.megatron import open_megatron

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".preparing"
# A shard's files by suffix, with the manifest's key for the digest of each.
DIGEST_KEYS = {".bin": "digest", ".idx": "idx_digest", ".boundaries": "boundaries_digest"}
_READERS = 32
_PART = re.compile(r"part-(\d{5})-of-(\d{5})")


def part_name(index: int, count: int) -> str:
    return f"part-{index:05d}-of-{count:05d}"


def is_prepared(folder: AnyPath) -> bool:
    """Whether `prepare` has written to `folder`, finished or not."""
    if _parts(folder) or (folder / WORK_FOLDER).exists() or any(folder.glob("shard-*.boundaries")):
        return True
    return (folder / MANIFEST).exists() and (folder / "shard-00000.idx").exists()


def read_manifests(folder: AnyPath) -> dict[AnyPath, Json]:
    """The manifest of each part of the corpus in `folder`, by the part's folder."""
    parts = _parts(folder)
    if not parts:
        return {folder: read_manifest(folder)}
    count = int(parts[0].name[-5:])
    expected = [folder / part_name(index, count) for index in range(count)]
    if missing := [index for index, part in enumerate(expected) if not (part / MANIFEST).exists()]:
        raise InputError(f"{folder} is not finished: run prepare with --shard i/{count} for i in {missing}.")
    with ThreadPoolExecutor(_READERS) as pool:
        manifests = dict(zip(expected, pool.map(read_manifest, expected), strict=True))
    if parts != expected or len({manifest["job"] for manifest in manifests.values()}) > 1:
        raise InputError(f"The parts in {folder} come from different inputs or settings. Prepare into a new folder.")
    return manifests


def read_manifest(folder: AnyPath) -> Json:
    path = folder / MANIFEST
    if not path.exists():
        raise InputError(f"The corpus in {folder} is not finished. Run the same prepare command again to complete it.")
    try:
        manifest = read_json(path)
        version = manifest["format_version"]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the corpus again, or prepare it again.") from error
    check_format_version(path, version, FORMAT_VERSION)
    return manifest


def open_shard(folder: AnyPath, shard: Json) -> TokenFile:
    data, index, sidecar = (folder / f"{shard['name']}{suffix}" for suffix in DIGEST_KEYS)
    for path in (data, index, sidecar):
        if not path.exists():
            raise InputError(f"{path} is missing from its corpus. Copy the whole folder, or prepare it again.")
    file = open_megatron(data, index)
    if file.tokens.length != shard["tokens"] or sidecar.stat().st_size != ceil_div(shard["tokens"], 4):
        raise InputError(f"{data} or {sidecar.name} is truncated, or not the one in {MANIFEST}. Copy the corpus again.")
    return dataclasses.replace(file, format="hf_pretrain", boundaries=DiskArray.at(sidecar, "<u1"))


def _parts(folder: AnyPath) -> list[AnyPath]:
    return sorted((path for path in folder.glob("part-*") if _PART.fullmatch(path.name) and path.is_dir()), key=str)
