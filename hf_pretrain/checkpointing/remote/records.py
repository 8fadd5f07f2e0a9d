"""Keep a run's status, log and settings at the remote up to date."""

import contextlib
import dataclasses
import itertools
import threading
import time
from pathlib import Path

import xxhash

from ...errors import InputError
from ...interfaces import Json
from ...metrics.history import HISTORY
from ...remote.lease import Lease
from ...storage import explain_write_errors
from ..manifest import SETTINGS, START
from ..status import LOG, STATUS, StatusFile

_NAMES = (SETTINGS, START, HISTORY, LOG, STATUS)
_SECONDS = 60
_BYTES_A_SECOND = 1e5  # A store cannot append to a file, so a long log is sent less often.


class Records:
    """On rank 0. A thread sends the files that have changed: regularly, and after each `report`."""

    def __init__(self, lease: Lease, folder: Path, status: StatusFile) -> None:
        _continue_log(folder / LOG, lease.run.read(LOG) or b"")
        self._lease = dataclasses.replace(lease, run=dataclasses.replace(lease.run, patient=False))
        self._folder, self._status = folder, status
        self._lag: Json = {}
        self._sent: dict[str, int] = {}
        self._is_due, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def report(self, lag: Json) -> None:
        self._lag = lag
        self._note()
        self._is_due.set()

    def close(self, seconds: float) -> None:
        """Send them once more, if the server answers in time."""
        self._is_closing = True
        self._is_due.set()
        self._thread.join(seconds)

    def _note(self) -> None:
        """A machine that vanishes leaves `running` at the remote. The time shows that it is gone."""
        with contextlib.suppress(OSError):
            self._status.note({"remote": self._lag | {"as_of": time.strftime("%FT%TZ", time.gmtime())}})

    def _work(self) -> None:
        size, is_last = 0, False
        while not is_last:
            self._is_due.wait(max(_SECONDS, size / _BYTES_A_SECOND))
            self._is_due.clear()
            if not (is_last := self._is_closing):
                self._note()
            with contextlib.suppress(InputError, OSError):  # The uploads of checkpoints report an outage.
                size = sum(self._send(name) for name in _NAMES if (self._folder / name).exists())

    def _send(self, name: str) -> int:
        content = (self._folder / name).read_bytes()
        if (checksum := xxhash.xxh3_128_intdigest(content)) != self._sent.get(name):
            self._lease.confirm()
            self._lease.run.write(name, content)
            self._sent[name] = checksum
        return len(content)


def _continue_log(path: Path, remote: bytes) -> None:
    """Put the lines that only the remote has before this disk's new ones. In place, since the log is open."""
    local = path.read_bytes() if path.exists() else b""
    if not local.startswith(remote):
        known = set(remote.splitlines())  # Each line has its time.
        new = itertools.dropwhile(known.__contains__, local.splitlines())
        with explain_write_errors(path.parent), path.open("r+b" if local else "wb") as file:
            file.write(remote + b"".join(line + b"\n" for line in new))
            file.truncate()
