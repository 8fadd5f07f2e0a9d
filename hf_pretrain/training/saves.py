"""When a run's saves go on in the background, what they record, which are kept, and where they are sent."""

import logging
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.host_memory import has_room
from ..checkpointing.layout import CheckpointLayout
from ..checkpointing.manifest import checkpoints_in, run_of, saved_at
from ..checkpointing.rotation import Retention
from ..checkpointing.saving import CheckpointManager
from ..checkpointing.shards import row_counts
from ..distributed.collectives import on_main, rank
from ..errors import InputError
from ..hub.backup import Backup
from ..hub.repo import Repo
from ..interfaces import Json
from ..modeling.lora import has_adapter
from ..remote.uploads import UploadQueue
from .arguments import PretrainArguments
from .folder import RunFolder
from .optim.optimizers import is_hidden_matrix, looked_up

logger = logging.getLogger(__name__)


def copy_bytes(model: torch.nn.Module, args: PretrainArguments) -> int:
    """What a background save holds in host memory, over all ranks: the weights that are saved, and their moments."""
    tables, frozen = looked_up(model), int(not has_adapter(model))
    copies = (3 - is_hidden_matrix(one, tables, args) if one.requires_grad else frozen for one in model.parameters())
    return sum(4 * one.numel() * count for one, count in zip(model.parameters(), copies, strict=True))


class Saves:
    """Every rank makes the same calls."""

    def __init__(
        self,
        folder: RunFolder,
        args: PretrainArguments,
        model: torch.nn.Module,
        layout: CheckpointLayout,
        resumed: Checkpoint | None,
        shards: int,
    ) -> None:
        self._folder, self._args, self._model, self._layout = folder, args, model, layout
        self._writers = shards if layout.kind == "sharded" else 1  # Under HSDP, only the first replica's ranks.
        self._step = resumed.step if resumed else 0
        self.stored = resumed.manifest if resumed else {}
        self.in_background = args.background_save  # None until the first save, which looks at the free memory.
        self._saved_at = saved_at(self.stored)[0]
        if self.in_background and not layout.portable:
            logger.warning("--background_save works with one process, DDP and FSDP2. Under %s, a save blocks.", layout)
        if not layout.portable:
            self.in_background = False

    def start(self, facts: Json, new_run: str, keep_steps: Collection[int | None], repo: Repo | None) -> None:
        """`facts` go into each manifest. `new_run` tells a run that begins here from others."""
        args, folder, stored, uploads = self._args, self._folder, self.stored, list[UploadQueue]()
        self.run = run_of(stored) if stored else new_run
        self._facts = facts | {"run": self.run}
        if folder.disks.are_separate and args.load_best_model_at_end:
            raise InputError("--load_best_model_at_end needs an output_dir that all nodes share. Leave it out.")
        folder.wait_for_uploads()
        self.retention = Retention(args.save_total_limit, args.keep_every, stored.get("kept", ()), keep_steps)
        self.retention.best_step, self.retention.before_spikes = stored.get("best_step"), stored.get("before_spikes")
        if (link := folder.link) is not None:
            on_main(lambda: link.start(self.run, self._step, self.retention, folder.status))
            uploads += [link.mirror] * (rank() == 0)
        if repo is not None and args.hub_strategy != "end" and rank() == 0:
            if folder.disks.are_separate:
                logger.warning("No node holds a whole checkpoint, so the Hub gets only the final model.")
            else:
                uploads.append(Backup(repo, keep_all=args.hub_strategy == "all_checkpoints"))
        self.manager = CheckpointManager(folder.path, folder.disks, self.retention, uploads, args.device)

    def save(
        self, step: int, write: Callable[[Path], None], facts: Json, on_saved: Callable[[], object] | None
    ) -> bool:
        """Returns whether it goes on in the background, and will call `on_saved`. With None for that, it blocks."""
        if on_saved and self.in_background is None:
            self.in_background = self._has_room()
        self.manager.wait()
        self.retention.note(step)
        self._saved_at = max(time.time(), self._saved_at + 1e-3)  # A new machine's clock may be late.
        kept = {name: getattr(self.retention, name) for name in ("kept", "best_step", "before_spikes")}
        rows = row_counts(self._model) if self._layout.kind == "sharded" else []
        own = self._facts | facts | kept | {"saved_at": self._saved_at, "shard_rows": rows}
        agreed = on_main(lambda: own)  # Every disk must have the same manifest.
        self.manager.save(step, write, agreed, on_saved if self.in_background else None)
        return bool(on_saved and self.in_background)

    def keep_before(self, step: int | None) -> int | None:
        """Keep the newest checkpoint before `step`, or else the one at it, in place of the last. Returns its step."""
        self.manager.wait()
        found = on_main(lambda: [one for one in checkpoints_in(self._folder.path) if one <= step]) if step else []
        fallback = step and (self.retention.before_spikes or max(found, default=None))
        self.retention.before_spikes = max((one for one in found if one != step), default=fallback)
        return self.retention.before_spikes

    def _has_room(self) -> bool:
        size = copy_bytes(self._model, self._args)
        fits = has_room(size // self._writers * (rank() < self._writers))
        if not fits:
            logger.info("Saves will block: the host has no room for a copy of %.1f GB.", size / 1e9)
        return fits
