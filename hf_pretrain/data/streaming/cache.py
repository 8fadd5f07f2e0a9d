"""The eras of a run on disk. Readers ask for them through files, and one process for each cache makes them.

For an era E, a reader touches `E.wanted`. The maker answers with the folder `E` and `E.json`, or with `E.failed`. Any
of these may be deleted at any time, since an era can be made again. We delete only these names, and only in a folder
that has a maker's lock beside it.
"""

import contextlib
import logging
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import InputError, first_line
from ...ownership import remove_own
from ...remote.retries import Unreachable
from ...storage import DIGEST, SCRATCH, atomic, explain_write_errors, is_visible, locked, read_json, write_json
from ..formats.arrays import unmap
from ..held_out.stored import TOKENS, bytes_in, store, stored_size
from ..prepare.shards import Tokenized
from ..workers import exit_with_parent
from .eras import Era, EraMaker, EraStart, Removal

logger = logging.getLogger(__name__)

_AHEAD, _BEHIND = 4, 16  # Eras that are kept around the one in use, if the limit leaves room.
_DESCRIBED = 64  # Eras whose `.json` is kept.
_POLL_SECONDS, _CHECK_SECONDS = 0.02, 1
_MOST_STARTS = 3
_ERA = r"\d+(-\d+){5}"
# A run's folder, its eras, their files and indexes, and drafts of these. Earlier releases wrote `.draft-`.
_OWN_NAMES = re.compile(
    rf"(({re.escape(SCRATCH)}|\.)draft-)?({DIGEST}|{_ERA}(\.json|\.wanted|\.failed)?)"
    rf"|tokens\.(bin|idx|boundaries)|\.{DIGEST}\.lock|\.evicted-\d+"
)


class EraCache:
    """A reader's side of the cache. It starts the maker if there is none.

    Args:
        limit: The most bytes that the eras may take.
        row_tokens: The length of a row.
        is_first: Whether this process starts the maker at once. The others wait a second, since only it has the log.
        prefetches: Whether to make eras that no reader wants yet.
    """

    def __init__(
        self, folder: Path, makers: Sequence[EraMaker], limit: int, row_tokens: int, is_first: bool, prefetches: bool
    ) -> None:
        self.folder, self.makers, self.limit, self.row_tokens = folder, makers, limit, row_tokens
        self.prefetches, self._is_first = prefetches, is_first
        self._child: tuple[int, int] | None = None  # The process that started a maker, and that maker.

    def wait(self, start: EraStart, gives_up: Callable[[], bool] = bool) -> Era | None:
        """Returns once the era is on disk, or with None once `gives_up`."""
        wanted, failed = self.folder / f"{start}.wanted", self.folder / f"{start}.failed"
        check_at, starts = time.monotonic() + _CHECK_SECONDS * (not self._is_first), 0
        failed.unlink(missing_ok=True)  # It is from an earlier try.
        while not gives_up():
            if is_visible(failed):
                with contextlib.suppress(FileNotFoundError):
                    failure = read_json(failed)
                    raise (Unreachable if failure["is_outage"] else InputError)(failure["message"])
            with explain_write_errors(self.folder), contextlib.suppress(FileNotFoundError):
                self.folder.mkdir(parents=True, exist_ok=True)
                wanted.touch()
            if time.monotonic() >= check_at:
                check_at, starts = time.monotonic() + _CHECK_SECONDS, starts + self._start_maker()
            if starts > _MOST_STARTS:
                raise InputError("The process that prepares the data keeps dying. Is the machine out of memory?")
            if is_visible(self.folder / str(start) / TOKENS) and (era := self.describe(start)):
                return era
            time.sleep(_POLL_SECONDS)
        return None

    def describe(self, start: EraStart) -> Era | None:
        """None unless it has been made lately."""
        try:
            rows, counts, following, removal, avoided = read_json(self.folder / f"{start}.json")
        except FileNotFoundError:
            return None
        return Era(start, rows, counts, following and EraStart(*following), Removal(*removal), avoided)

    def close(self) -> None:
        if self._has_maker() and self._child:
            os.kill(self._child[1], signal.SIGKILL)
            os.waitpid(self._child[1], 0)
            self._child = None

    def _has_maker(self) -> bool:
        if self._child and (self._child[0] != os.getpid() or os.waitpid(self._child[1], os.WNOHANG)[0]):
            self._child = None
        return self._child is not None

    def _start_maker(self) -> bool:
        """Unless the cache has one. A fork, since a new interpreter would take seconds to import the tokenizer."""
        if self._has_maker() or _is_in_use(self.folder):
            return False
        parent = os.getpid()
        if child := os.fork():
            self._child = parent, child
            return True
        try:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.nice(10)  # The steps come first.
            exit_with_parent(parent)
            with locked(_lock_of(self.folder), refusal="Another was quicker."):
                _Maker(self).serve()
        finally:
            os._exit(0)


class _Maker:
    def __init__(self, cache: EraCache) -> None:
        self._cache, self._folder = cache, cache.folder
        self._lock = _lock_of(self._folder).stat()
        for other in self._folder.parent.glob("*/"):  # What other runs have left.
            if other != self._folder and _lock_of(other).exists() and not _is_in_use(other):
                remove_own(other, _OWN_NAMES)
        for draft in self._folder.glob(".*"):
            remove_own(draft, _OWN_NAMES)
        self._sizes = {start: bytes_in(self._folder / str(start)) for start in self._listed("")}
        self._heads: dict[int, EraStart] = {}  # For each corpus, the era that was last asked for.
        self._given_up: set[EraStart] = set()  # Not made ahead again.

    def serve(self) -> None:
        """Until the cache is deleted. A reader then starts a new maker."""
        while self._has_lock():
            if wanted := self._listed(".wanted"):
                self._heads |= {start.corpus: start for start in wanted}
                for start in wanted:
                    if not self._has(start) and not (self._folder / f"{start}.failed").exists():
                        self._try(start, is_wanted=True)
                    (self._folder / f"{start}.wanted").unlink(missing_ok=True)
            elif self._cache.prefetches and (ahead := self._next_ahead()):
                self._try(ahead, is_wanted=False)
            else:
                time.sleep(2 * _POLL_SECONDS)

    def _has_lock(self) -> bool:
        try:
            return os.path.samestat(self._lock, _lock_of(self._folder).stat())
        except FileNotFoundError:
            return False

    def _listed(self, suffix: str) -> list[EraStart]:
        names = (path.name.removesuffix(suffix) for path in self._folder.glob(f"*{suffix}"))
        return sorted(EraStart(*map(int, name.split("-"))) for name in names if re.fullmatch(_ERA, name))

    def _has(self, start: EraStart) -> bool:
        return (self._folder / str(start) / TOKENS).exists() and (self._folder / f"{start}.json").exists()

    def _next_ahead(self) -> EraStart | None:
        """The nearest era that is missing, of any corpus, if one as large as the last would fit."""
        starts = list(self._heads.values())
        for _ in range(_AHEAD):
            eras = [era for era in map(self._cache.describe, starts) if era]
            starts = [era.next for era in eras if era.next and era.next not in self._given_up]
            for era in eras:
                if era.next in starts and era.next and not self._has(era.next):
                    return era.next if self._make_room(self._sizes.get(era.start, 0), is_wanted=False) else None
        return None

    def _try(self, start: EraStart, is_wanted: bool) -> None:
        try:
            self._make(start, is_wanted)
        except Exception as error:
            if not self._has_lock():
                return
            self._given_up.add(start)
            if not isinstance(error, InputError):
                logger.exception("Preparing the data failed.")
            message = str(error) if isinstance(error, InputError) else f"Cannot prepare the data: {first_line(error)}"
            if is_wanted:
                failure = {"message": message, "is_outage": isinstance(error, Unreachable)}
                write_json(self._folder / f"{start}.failed", failure)

    def _make(self, start: EraStart, is_wanted: bool) -> None:
        maker = self._cache.makers[start.corpus]
        documents, era = maker.make(start)
        if not self._has_lock():  # Another maker may be at work by now.
            return
        self._evict(start)
        if not self._make_room(size := stored_size(documents, self._cache.row_tokens), is_wanted):
            raise InputError(f"The next part of {maker.source.name} takes {size:,} bytes. Give a larger --cache_limit.")
        with explain_write_errors(self._folder), contextlib.suppress(FileNotFoundError):  # The reader asks again.
            self._store(era, documents)

    def _store(self, era: Era, documents: Tokenized) -> None:
        start = era.start
        maker = self._cache.makers[start.corpus]
        folder = self._folder / str(start)
        self._folder.mkdir(parents=True, exist_ok=True)
        with atomic(folder) as draft:
            store(draft, documents, maker.source.is_segmented)
        era = maker.counted(era, folder)
        unmap(self._folder)
        self._sizes[start] = bytes_in(folder)
        write_json(self._folder / f"{start}.json", era[1:])
        for old in self._listed(".json"):
            if old.corpus == start.corpus and old.number < start.number - _DESCRIBED:
                (self._folder / f"{old}.json").unlink()

    def _make_room(self, size: int, is_wanted: bool) -> bool:
        """An era that is wanted now may push out any other. One that is made ahead pushes out only used ones."""

        def lead(start: EraStart) -> float:
            return start.number - self._heads[start.corpus].number if start.corpus in self._heads else -_BEHIND

        for start in sorted(self._sizes, key=lambda start: (-1 <= lead(start) <= _AHEAD, -abs(lead(start)))):
            is_full = sum(self._sizes.values()) + size > self._cache.limit
            if not -_BEHIND <= lead(start) <= _BEHIND or (is_full and (is_wanted or not -1 <= lead(start) <= _AHEAD)):
                self._evict(start)
        return sum(self._sizes.values()) + size <= self._cache.limit

    def _evict(self, start: EraStart) -> None:
        self._sizes.pop(start, None)
        with contextlib.suppress(OSError):  # It is gone, or NFS keeps a file that is still mapped.
            evicted = (self._folder / str(start)).rename(self._folder / f".evicted-{time.monotonic_ns()}")
            remove_own(evicted, _OWN_NAMES)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def _is_in_use(folder: Path) -> bool:
    try:
        with locked(_lock_of(folder), refusal="It is in use."):
            return False
    except FileNotFoundError:  # The cache has just been deleted.
        return False
    except InputError:
        return True
