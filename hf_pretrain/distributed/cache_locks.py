"""Check that ranks which share a cache also share its locks."""

import contextlib
import uuid
from pathlib import Path

from ..errors import InputError
from ..storage import cache_folder, is_visible, locked
from .collectives import on_all, on_main, rank, world_size


def check_cache_locks() -> None:
    """Rank 0 locks a file in the cache. No rank that sees the file may be able to lock it too.

    Lustre with `localflock` and NFS with `nolock` keep locks within a node. Ranks would then build the same entry at
    once, and delete each other's drafts.
    """
    if world_size() == 1:
        return
    with contextlib.ExitStack() as stack:

        def hold() -> str:
            probe = cache_folder() / f".probe-{uuid.uuid4().hex}"
            with contextlib.suppress(OSError):  # Nobody builds anything in a read-only cache.
                probe.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(probe))
                stack.callback(probe.unlink)
            return probe.name

        probe = cache_folder() / on_main(hold)
        on_all(lambda: _expect_locked(probe))


def _expect_locked(probe: Path) -> None:
    if rank() == 0 or not is_visible(probe):
        return
    try:
        with locked(probe, refusal="It is locked."):
            pass
    except InputError:
        return
    raise InputError(
        f"The cache {probe.parent} is shared between nodes, but its locks are not. Set HF_PRETRAIN_CACHE to a local "
        "disk of each node, or mount the file system with shared locks (for Lustre, -o flock)."
    )
