"""Map a function over a stream on several cores, in order and in bounded memory."""

import collections
import contextlib
import itertools
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_RESULTS_IN_MEMORY = 32
_function: Callable[[Any], Any]
_messages: "queue.SimpleQueue[logging.LogRecord]" = queue.SimpleQueue()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, on_end: Callable[[], object] = tuple
) -> Generator[Result, None, None]:
    """The first item runs here, so that the forked workers inherit compiled kernels and loaded dictionaries.

    `on_end` is called before the wait for the workers, so that after an error it can stop them early.
    """
    remaining = iter(items)
    for item in remaining:
        yield function(item)
        if workers > 1 and not multiprocessing.current_process().daemon:
            break
    else:
        return
    pending: collections.deque[Future[tuple[Result, list[logging.LogRecord]]]] = collections.deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function, os.getpid()))
    try:
        for item in remaining:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield _logged(*pending.popleft().result())
        while pending:
            yield _logged(*pending.popleft().result())
    finally:
        on_end()
        pool.shutdown(cancel_futures=True)


def ordered_chain(
    function: Callable[[Item], Iterator[Result]], items: Iterable[Item], workers: int, scratch: Path
) -> Iterator[Result]:
    """Like `ordered_map`, for a function with any number of results. Waiting results are kept in `scratch`."""
    if workers == 1:
        yield from itertools.chain.from_iterable(map(function, items))
        return
    abandoned = multiprocessing.get_context("fork").RawValue("b", 0)

    def collect(numbered: tuple[int, Item]) -> tuple[list[Result], Path | None]:
        results = itertools.takewhile(lambda _: not abandoned.value, function(numbered[1]))
        first = list(itertools.islice(results, _RESULTS_IN_MEMORY))
        if len(first) < _RESULTS_IN_MEMORY:
            return first, None
        with (path := scratch / f"waiting-{os.getpid()}-{numbered[0]}").open("wb") as file:
            for result in results:
                pickle.dump(result, file)
        return first, path

    def abandon() -> None:
        abandoned.value = 1

    for stale in scratch.glob("waiting-*"):
        stale.unlink()
    with contextlib.closing(ordered_map(collect, enumerate(items), workers, abandon)) as collected:
        for first, path in collected:
            yield from first
            if path is not None:
                with path.open("rb") as file:
                    while file.peek(1):
                        yield pickle.load(file)
                path.unlink()


def exit_with_parent(parent: int) -> None:
    """A killed parent cannot tell its children to stop, so they watch for it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)
    package = logging.getLogger("hf_pretrain")  # The parent logs for its workers, in the order of the items.
    package.handlers, package.propagate = [logging.handlers.QueueHandler(_messages)], False


def _call(item: object) -> tuple[Any, list[logging.LogRecord]]:
    return _function(item), [_messages.get() for _ in range(_messages.qsize())]


def _logged(result: Result, records: list[logging.LogRecord]) -> Result:
    for record in records:
        logging.getLogger(record.name).handle(record)
    return result
