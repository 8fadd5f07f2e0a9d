"""Make sure, between steps, that streamed data is ready. A failure then finds the run in a state that it can save."""

import logging
import time

from ..arithmetic import ceil_div
from ..checkpointing.position import DataPosition
from ..distributed.collectives import gather, on_all
from ..errors import InputError
from ..metrics.meters import duration
from ..remote.retries import Unreachable
from .arguments import PretrainArguments
from .stopping import DATA_FAILURE, STOP_REQUESTS

logger = logging.getLogger(__name__)

_WAIT_TO_WARN, _SHARE_TO_WARN = 10, 0.05  # In seconds, and of the time since the first step began.


class DataSupply:
    """Every rank makes the same calls."""

    def __init__(self, position: DataPosition, args: PretrainArguments) -> None:
        """Waits for the data of the first steps."""
        self._position, self._failure = position, list[InputError]()
        prefetched = args.dataloader_num_workers * (args.dataloader_prefetch_factor or 2)
        self._steps = 1 + STOP_REQUESTS.reads_late() + ceil_div(prefetched, args.gradient_accumulation_steps)
        if position.stream.streamed(0):
            with STOP_REQUESTS.interruptible():
                on_all(self._wait)
        self._began, self._waited, self._warn_at = time.monotonic(), 0.0, float(_WAIT_TO_WARN)

    def wait(self) -> float:
        """For the data of the next steps. Returns the seconds that it took. If the data fails, it asks to stop."""
        start = time.monotonic()
        try:
            if not self._failure:
                self._wait()
        except InputError as error:
            self._failure.append(error)
            STOP_REQUESTS.request(DATA_FAILURE)
        now = time.monotonic()
        self._waited += now - start
        if self._waited > max(self._warn_at, _SHARE_TO_WARN * (now - self._began)):
            logger.warning(
                "The steps have waited %s for data, %.0f%% of the time. More CPU cores, the fast extra, a nearer copy "
                "of the data or a larger --cache_limit would help.",
                *(duration(self._waited), 100 * self._waited / (now - self._began)),
            )
            self._warn_at = 2 * self._waited
        return now - start

    def explain_stop(self) -> None:
        """Once the run has saved. An outage leaves it stopped, since the same command may work later."""
        failure = next(error for own in gather(self._failure) for error in own)
        if not isinstance(failure, Unreachable):
            raise InputError(f"{failure} The run has saved its last step.")
        logger.warning("%s", failure)

    def _wait(self) -> None:
        stream = self._position.stream
        end = stream.offset + min(self._steps * self._position.global_batch, len(stream))
        for (_, dataset, rows), (_, _, given) in zip(stream.streamed(end), stream.streamed(stream.offset), strict=True):
            if rows > given:
                dataset.wait_for(rows, STOP_REQUESTS.is_signalled)
