"""Whether the hosts have room for the copy that a background save makes."""

import contextlib
import socket
from pathlib import Path

import psutil

from ..distributed.collectives import gather

_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
_SHARE = 0.7  # Of the free memory. The rest is for loaders, uploads and, on a CPU, activations.


def has_room(needed: int) -> bool:
    """`needed` is this rank's bytes. Every rank must call this, and all get the same answer."""
    host, resident = socket.gethostname(), psutil.Process().memory_info().rss
    here = [sizes for other, *sizes in gather((host, needed, resident)) if other == host]
    return all(gather(fits(*map(sum, zip(*here, strict=True)))))


def fits(needed: float, in_use: float) -> bool:
    """`in_use` is what this job's ranks hold on this host."""
    return needed <= _SHARE * min([psutil.virtual_memory().available, *(limit - in_use for limit in _limits())])


def _limits() -> list[int]:
    """Those of this process's control groups, as a container or SLURM sets them. Going over one gets it killed."""
    limits = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path("/sys/fs/cgroup", controller, name.lstrip("/"))
            for file in (one / name for one in (group, *group.parents) for name in _LIMIT_FILES):
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    limits.append(int(file.read_text()))
    return limits
