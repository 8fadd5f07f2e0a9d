"""How a recipe's process ends."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from ..distributed.collectives import announce_failure, launched_rank, leave_job, main_fails_too, rank
from ..errors import InputError
from ..training.stopping import STOP_REQUESTS, STOPPED_EXIT_STATUS, Stopped


@contextlib.contextmanager
def as_process() -> Iterator[None]:
    """Exit with status 2 and one line for a mistake, with 75 for a stop request, and with 130 for a second Ctrl-C."""
    with STOP_REQUESTS:
        try:
            STOP_REQUESTS.at_once = True  # Until training begins, the next start loses nothing.
            yield
        except InputError as error:
            _report(str(error))
            _leave_alone()
            raise SystemExit(2) from None
        except SystemExit as error:
            (_leave_alone if error.code else leave_job)()
            raise
        except Stopped:
            _leave_alone()
            raise SystemExit(STOPPED_EXIT_STATUS) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        leave_job()


def _report(message: str) -> None:
    """The first rank of each machine prints an error. The others print only one that rank 0 does not have."""
    if rank() == 0:
        announce_failure(message)
    if int(os.environ.get("LOCAL_RANK", launched_rank())) == 0 or not main_fails_too(message):
        print(f"error: {message}", file=sys.stderr, flush=True)


def _leave_alone() -> None:
    """The other ranks may be going on. Ending an NCCL group would wait for them."""
    if not (dist.is_initialized() and "nccl" in dist.get_backend()):
        leave_job()
