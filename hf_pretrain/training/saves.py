"""When a run's saves go on in the background, what they record, which are kept, and where they are sent."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

from ..checkpointing.checkpoint import Checkpoint
from ..checkpointing.host_memory import has_room
from ..checkpointing.layout import CheckpointLayout
from ..checkpointing.manifest import checkpoints_in, saved_at
from ..checkpointing.rotation import Retention
from ..checkpointing.saving import CheckpointManager
from ..checkpointing.shards import row_counts
from ..distributed.collectives import on_main, rank
from ..errors import InputError
from ..interfaces import Json
from ..modeling.lora import has_adapter
from ..modeling.roles import weights_of
from ..ownership import Stamp
from ..remote.uploads import UploadQueue
from .arguments import PretrainArguments
from .folder import RunFolder
from .optim.optimizers import moments_of

logger = logging.getLogger(__name__)


def copy_bytes(model: torch.nn.Module, args: PretrainArguments) -> int:
    """What a background save holds in host memory, over all ranks: the weights that are saved, and their moments."""
    saved = [weight for weight in weights_of(model) if weight.parameter.requires_grad or not has_adapter(model)]
    return sum(4 * weight.parameter.numel() * (1 + moments_of(weight, args)) for weight in saved)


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
        self._resumed = resumed
        self._step = resumed.step if resumed else 0
        self._last_save = time.monotonic()
        self.stored = resumed.manifest if resumed else {}
        self.in_background = args.background_save  # None until the first save, which looks at the free memory.
        self._saved_at = saved_at(self.stored)[0]
        if self.in_background and not layout.portable:
            logger.warning("--background_save works with one process, DDP and FSDP2. Under %s, a save blocks.", layout)
        if not layout.portable:
            self.in_background = False

    def start(self, facts: Json, keep_steps: Collection[int | None]) -> None:
        """`facts` go into each manifest. It refuses a remote or a repo that holds another run."""
        args, folder, resumed = self._args, self._folder, self._resumed
        self._facts = facts
        if folder.disks.are_separate and args.load_best_model_at_end:
            raise InputError("--load_best_model_at_end needs an output_dir that all nodes share. Leave it out.")
        folder.wait_for_uploads()
        stamp = on_main(lambda: (resumed.stamp if resumed and resumed.stamp else Stamp.new()).started().at(self._step))
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        self.retention = Retention(stamp, limit, args.keep_every, keep_steps)
        self.retention.restore(self.stored)
        link, hub = folder.link, folder.hub
        if hub is not None:
            hub.check(stamp)
        if hub is not None and folder.disks.are_separate and rank() == 0:
            logger.warning("No node holds a whole checkpoint, so the Hub gets only the final model.")
        if link is not None:
            on_main(lambda: link.start(self.retention, folder.status))
        uploads: list[UploadQueue] = []
        if link is not None and rank() == 0:
            uploads.append(link.mirror)
        if hub is not None and hub.backs_up and rank() == 0:
            uploads.append(hub.start(resumed, folder.path, keep_all=args.hub_strategy == "all_checkpoints"))
        self.manager = CheckpointManager(folder.path, folder.disks, self.retention, uploads, args.device)

    def stamp_at(self, step: int) -> Stamp:
        """For the model of that step. One that this start has not trained is the checkpoint's."""
        resumed = self._resumed
        if resumed and resumed.stamp and resumed.manifest and step == resumed.step:
            return resumed.stamp
        return self.retention.stamp.at(step)

    def is_time(self) -> bool:
        """True once for each `save_minutes` without a save. Only rank 0's clock counts."""
        minutes = self._args.save_minutes if self._args.save_strategy != "no" and rank() == 0 else 0
        if not minutes or time.monotonic() < self._last_save + 60 * minutes:
            return False
        self._last_save = time.monotonic()
        return True

    def save(
        self,
        step: int,
        write: Callable[[Path], None],
        facts: Json,
        on_saved: Callable[[], object] | None,
        is_timed: bool,
    ) -> bool:
        """Returns whether it goes on in the background, and will call `on_saved`. With None for that, it blocks."""
        if on_saved and self.in_background is None:
            self.in_background = self._has_room()
        self.manager.wait()
        self.retention.note(step, is_timed)
        self._saved_at = max(time.time(), self._saved_at + 1e-3)  # A new machine's clock may be late.
        rows = row_counts(self._model) if self._layout.kind == "sharded" else []
        own = self._facts | facts | self.retention.state() | self.retention.stamp.at(step).as_json()
        own |= {"saved_at": self._saved_at, "shard_rows": rows}
        agreed = on_main(lambda: own)  # Every disk must have the same manifest.
        self.manager.save(step, write, agreed, on_saved if self.in_background else None)
        self._last_save = time.monotonic()
        return bool(on_saved and self.in_background)

    def keep_before(self, suspects: Sequence[int]) -> list[int]:
        """Keep the newest checkpoint before each of these steps, or else the one at it. Returns their steps."""
        self.manager.wait()
        steps = {*on_main(lambda: list(checkpoints_in(self._folder.path))), *self.retention.before_spikes}
        nearest = (max((step for step in steps if step < suspect), default=suspect) for suspect in suspects)
        self.retention.before_spikes = sorted(steps.intersection(nearest))
        return self.retention.before_spikes

    def _has_room(self) -> bool:
        size = copy_bytes(self._model, self._args)
        fits = has_room(size // self._writers * (rank() < self._writers))
        if not fits:
            logger.info("Saves will block: the host has no room for a copy of %.1f GB.", size / 1e9)
        return fits
