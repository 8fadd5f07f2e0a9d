"""Check that the files of a prepared corpus are still what was written."""

from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from ...interfaces import Json
from ...remote.paths import AnyPath
from ...storage import checksum
from ...text.segmentation.boundaries import DOCUMENT
from ...text.tokenization.vocabulary import offsets_of
from ..formats.megatron import index_bytes, lengths_in
from .manifest import DIGEST_KEYS, open_shard, read_manifest

ALWAYS_VERIFIED_TOKENS = 1 << 26
_PROBES, _PROBE_BYTES = 256, 4096


def is_intact(folder: AnyPath, check_content: bool) -> bool:
    """Whether all shards open and, with `check_content`, match their digests."""
    try:
        for shard in (manifest := read_manifest(folder))["shards"]:
            open_shard(folder, shard)
    except InputError:
        return False
    return not (check_content and any(_damaged_files({folder: manifest}, every_byte=False)))


def verify(manifests: dict[AnyPath, Json], every_byte: bool) -> None:
    for path in _damaged_files(manifests, every_byte):
        raise InputError(
            f"{path} is damaged: its content is not what was written. Copy it again; or delete it, and run the "
            "command that prepared it, which makes it again."
        )


def _damaged_files(manifests: dict[AnyPath, Json], every_byte: bool) -> Iterator[AnyPath]:
    """Files that differ from their digests. Of a large corpus, only files with a stretch of zeros are read whole."""
    shards = [(folder, shard) for folder, manifest in manifests.items() for shard in manifest["shards"]]
    every_byte = every_byte or sum(shard["tokens"] for _, shard in shards) <= ALWAYS_VERIFIED_TOKENS
    for folder, shard in shards:
        for suffix, key in DIGEST_KEYS.items():
            path = folder / f"{shard['name']}{suffix}"
            if not every_byte and not _has_zeros(path, max(_PROBES // len(shards), 4)):
                continue
            # If the manifest has only the tokens' digest, the index is compared with the boundaries.
            matches = checksum(path) == shard[key] if key in shard else suffix != ".idx" or _agree(folder, shard)
            if not matches:
                yield path


def _has_zeros(path: AnyPath, probes: int) -> bool:
    last = max(path.stat().st_size - _PROBE_BYTES, 0)
    with path.open("rb") as file:
        for number in range(probes):
            file.seek(last * number // (probes - 1))
            if not any(file.read(_PROBE_BYTES)):
                return True
    return False


def _agree(folder: AnyPath, shard: Json) -> bool:
    """Whether a shard's index is one that we would write, with the documents that its boundaries mark."""
    name, tokens = shard["name"], open_shard(folder, shard).tokens
    index = (folder / f"{name}.idx").read_bytes()
    lengths = lengths_in(index)
    if lengths.sum() != tokens.length or lengths.min(initial=1) < 1 or index != index_bytes(lengths, tokens.dtype):
        return False
    starts, packed = offsets_of(lengths)[:-1], np.frombuffer((folder / f"{name}.boundaries").read_bytes(), np.uint8)
    return bool((packed[starts // 4] >> starts % 4 * 2 & 3 == DOCUMENT).all())
