"""Find out which ranks see the same `output_dir`."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from ..errors import InputError
from ..storage import explain_write_errors, is_visible, locked, write_json
from .collectives import on_all, on_main, rank, world_size

_SHARED_WAIT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Disks:
    """On each disk one rank, its owner, makes, commits and deletes the checkpoints. Rank 0 owns its own."""

    owner_of: Sequence[int]  # For each rank.

    @classmethod
    def shared(cls) -> Self:
        return cls([0] * world_size())

    @classmethod
    def find(cls, folder: Path, stack: contextlib.ExitStack) -> Self:
        """Rank 0 has locked its `folder`. Any other is owned by the rank that gets its lock, until `stack` ends."""
        job = on_main(lambda: uuid.uuid4().hex)

        def mark(owner: int) -> Path:
            return folder / f".owner-{job}-{owner}"

        def own() -> bool:
            with explain_write_errors(folder, "Nothing was written."):
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked(folder / ".lock", "It is locked."))
                except InputError:
                    return False
                for stale in folder.glob(".owner-*"):
                    stale.unlink()
                write_json(mark(rank()), {})
            stack.callback(mark(rank()).unlink, missing_ok=True)
            return True

        def find_owner() -> int:
            deadline = time.monotonic() + _SHARED_WAIT_SECONDS
            while (found := next((owner for owner in owners if is_visible(mark(owner))), None)) is None:
                if time.monotonic() > deadline:
                    raise InputError(f"Another run is using {folder} on the node of rank {rank()}. Wait until it ends.")
                time.sleep(0.2)
            return found

        on_main(own)
        is_owner = on_all(lambda: rank() == 0 or (not is_visible(mark(0)) and own()))
        owners = [number for number, owns in enumerate(is_owner) if owns]
        return cls(on_all(find_owner))

    @property
    def owners(self) -> list[int]:
        return sorted(set(self.owner_of))

    @property
    def is_owner(self) -> bool:
        return self.owner_of[rank()] == rank()

    @property
    def are_separate(self) -> bool:
        return any(self.owner_of)

    @property
    def ranks_here(self) -> list[int]:
        return [number for number, owner in enumerate(self.owner_of) if owner == self.owner_of[rank()]]


def check_shared(new: Path, output_dir: Path) -> None:
    """Refuse a folder in which some rank cannot see what its owner has just made. Every rank must call this."""

    def check() -> None:
        if not is_visible(new, _SHARED_WAIT_SECONDS):
            raise InputError(
                f"Rank {rank()} does not see {output_dir}. Put it on a file system that all nodes share, or add "
                "--remote_dir."
            )

    on_all(check)
