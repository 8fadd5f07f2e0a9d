"""Hold a run's folder: its lock, the signals, and what `status.json` says when the run ends."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..checkpointing.saving import check_shared
from ..checkpointing.status import StatusFile, report_failure
from ..distributed.collectives import announce_failure, main_fails_too, on_main, rank
from ..errors import InputError
from ..storage import explain_write_errors, locked
from .stopping import Stopped, StopRequests


class RunFolder:
    """Every rank makes the same calls, and rank 0 acts.

    Attributes:
        has_started: Whether training has begun. Until then an `InputError` is a refusal, which leaves the old status.
        ended_early: Why training ended before its last step, if no stop request was the cause.
    """

    def __init__(self, path: Path, stop: StopRequests) -> None:
        self.path, self.has_started, self._stop = path, False, stop
        self.ended_early: str | None = None

    @contextlib.contextmanager
    def held(self, shared: bool) -> Iterator[None]:
        """Refuse to share the folder with another run, and record how the block ends.

        If it must be `shared`, as checkpoints need, refuse a folder that some node cannot see.
        """
        with self._stop, contextlib.ExitStack() as stack:
            self.has_started, self.ended_early = False, None
            marker = on_main(lambda: self._lock(stack))
            with self._recording() if rank() == 0 else self._reporting():
                if shared:
                    check_shared(self.path / marker, self.path)
                yield

    def record_stop(self) -> None:
        """On rank 0. The block's end does it too, but a launcher may kill this rank once another has left."""
        if self._status.was_finished and not self.has_started:
            self._status.restore()
        else:
            self._status.write("stopped", self._stop.reason or "SIGINT")

    def _lock(self, stack: contextlib.ExitStack) -> str:
        refusal = f"Another run is using {self.path}. Wait until it ends, or choose another --output_dir."
        with explain_write_errors(self.path, "Nothing was written."):
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self.path / ".lock", refusal))
            self._status = stack.enter_context(contextlib.closing(StatusFile(self.path)))
        return self._status.marker

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except (Stopped, KeyboardInterrupt):
            self.record_stop()
            raise
        except BaseException as error:
            if isinstance(error, InputError):
                announce_failure(str(error))
            if isinstance(error, InputError | SystemExit) and not self.has_started:
                self._status.restore()
            elif isinstance(error, SystemExit) and not error.code:
                self._record_return()
            else:
                self._status.fail(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
            raise
        self._record_return()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not main_fails_too(str(error)):
                report_failure(self.path, f"On rank {rank()}: {error}")
            raise
        except Exception as error:
            report_failure(self.path, f"On rank {rank()}: {type(error).__name__}: {error}")
            raise

    def _record_return(self) -> None:
        if not self.has_started:
            self._status.restore()
        elif reason := self._stop.reason or self.ended_early:
            self._status.write("stopped", reason)
        else:
            self._status.write("finished")
