"""Keep `accelerate launch` and `torchrun` from killing a rank that was asked to stop, before it has saved.

After Ctrl-C or SIGTERM, the launcher of one process waits 5 seconds, which no setting changes. After Ctrl-C, that of
several waits 30. A real step and its save take longer. So a small helper pauses the launcher just before that time is
up, and lets it go on when the rank has ended, however it ends. The helper is a process, since the rank may be in native
code for all that time. It runs this file, and needs only the standard library.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LAUNCHER = re.compile(r"accelerate(\S* |-|\.commands\.)launch|torchrun|torch\.distributed\.run")
_MARGIN_SECONDS = 2
_LONGEST_PAUSE = 900  # Seconds. A rank that hangs is killed after all.
_NOTICE = b"\nPausing the launcher, which would kill the run now. It goes on once the run has saved, or with `fg`.\n"


@functools.cache
def outlast_launcher() -> "subprocess.Popen[bytes] | None":
    """Start the helper, once for this process, if a launcher is its parent."""
    import psutil

    words: list[str] = []
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
    if not _LAUNCHER.search(" ".join(words[:4])):
        return None
    # The signal that starts the launcher's countdown. torchrun's SIGTERM may mean that another rank has crashed.
    trigger, seconds = signal.SIGTERM, 5.0
    if "TORCHELASTIC_RUN_ID" in os.environ:
        trigger, seconds = signal.SIGINT, float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    numbers = os.getppid(), int(trigger), max(seconds - _MARGIN_SECONDS, 0.01)
    with signals_blocked(_SIGNALS):
        return subprocess.Popen([sys.executable, "-I", "-S", __file__, *map(str, numbers)], stdin=subprocess.PIPE)


@contextlib.contextmanager
def signals_blocked(numbers: Sequence[int]) -> Iterator[None]:
    """A child inherits them blocked, which protects it until it has started and can handle them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _watch(launcher: int, trigger: int, seconds: float) -> None:
    def count_down(*_: object) -> None:
        signal.signal(trigger, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def pause(*_: object) -> None:
        os.kill(launcher, signal.SIGSTOP)
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(_LONGEST_PAUSE)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            os.write(1, _NOTICE)

    for number in _SIGNALS:
        signal.signal(number, count_down if number == trigger else signal.SIG_IGN)
    signal.signal(signal.SIGALRM, pause)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        sys.stdin.read()  # It returns when the rank has ended.
    finally:
        signal.alarm(0)
        os.kill(launcher, signal.SIGCONT)


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # The launcher, or the terminal, is gone.
        _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
