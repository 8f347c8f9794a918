"""Work that has its place on a stream, but has not run.

A host callback runs as late as it can, so that a missing wait shows. It reaches the device only
through pinned memory, so later work that uses none overtakes it. A launch that polls a flag in vain
is undone and tried again, since the host or other work may yet set it.
"""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass

from refcheck.emulator.streams import Clock, Work
from refcheck.errors import UnsupportedError

# What other host threads get to set a flag in.
PATIENCE_SECONDS = 5.0
# A host that makes no wait for this long may be waiting in a way of its own. One that does so
# often gets its turn sooner.
_FIRST_DELAY, _LEAST_DELAY = 0.25, 0.005
# A callback that has run for this long may be waiting for the host.
_LONGEST_CALLBACK = 0.5
# Returns whether the work has run. A launch must if this is the last try.
Attempt = Callable[[Work, bool], bool]


class Blocked(Exception):
    """Work cannot run yet, as a launch that polls in vain, and has left memory as it was."""


def in_thread(function: Callable[[], object]) -> Future[object]:
    """A pool's thread that never ended would keep the process alive."""
    future, context = Future[object](), contextvars.copy_context()

    def work() -> None:
        try:
            future.set_result(context.run(function))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


@dataclass(eq=False)
class _Entry:
    work: Work
    attempt: Attempt
    is_callback: bool
    first_tried: float = 0.0


class Backlog:
    def __init__(self, sleep: Callable[[float], None]) -> None:
        self._sleep = sleep
        self._entries: list[_Entry] = []
        self._older_threads = set(threading.enumerate())
        self._added, self._looked, self._deadline, self._delay = 0.0, 0.0, 0.0, _FIRST_DELAY
        # Whether one may have come since work last ran unasked.
        self.has_new_callback = False
        self._is_watched = False
        # Gives the host's other threads some time, and says whether there are any.
        self.pause: Callable[[], bool] = self._pause

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, work: Work, attempt: Attempt, is_callback: bool) -> None:
        self._entries.append(_Entry(work, attempt, is_callback))
        self._added = self._looked = time.monotonic()
        self._deadline = 0.0

    def postpone(self) -> None:
        """The host has asked for more work, which takes far longer here than on a GPU."""
        if time.monotonic() < self._added + PATIENCE_SECONDS:
            self._looked = time.monotonic()

    def clear(self) -> None:
        self._entries.clear()

    def _pause(self) -> bool:
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        others = (t for t in others if t.name != __name__)
        if all(each.daemon and each in self._older_threads for each in others):
            return False
        self._sleep(0.02)
        return True

    def is_patient(self) -> bool:
        """Whether a wait that makes no progress may go on."""
        self._deadline = self._deadline or time.monotonic() + PATIENCE_SECONDS
        return time.monotonic() < self._deadline

    def _before(self, clock: Clock) -> Iterator[_Entry]:
        return (e for e in self._entries if e.work.time <= clock.get(e.work.stream, 0))

    def _first_before(self, clock: Clock) -> _Entry | None:
        return next(self._before(clock), None)

    def has_only_callbacks(self, clock: Clock) -> bool:
        """Whether a clock has some work of the backlog's, and later work may overtake it all."""
        return {entry.is_callback for entry in self._before(clock)} == {True}

    def _try(self, entry: _Entry, is_last: bool = False) -> bool:
        if entry not in self._entries or self._first_before(entry.work.after):
            return False
        self._entries.remove(entry)
        entry.first_tried = entry.first_tried or time.monotonic()
        if has_run := entry.attempt(entry.work, is_last):
            self._deadline *= is_last
        else:
            self._entries = sorted([*self._entries, entry], key=lambda each: each.work.time)
        return has_run

    def advance(self, clock: Clock) -> bool:
        """Runs what a clock has, and if that polls, other work. Returns whether all has run."""
        while entry := self._first_before(clock):
            if not any(map(self._try, [entry, *(e for e in self._entries if e is not entry)])):
                return False
        return True

    def finish(self, clock: Clock, is_wait: bool, may_block: bool = False) -> None:
        """`is_wait` says whether the host would stand still on a GPU too.

        With `may_block`, a callback that does not return raises `Blocked`.
        """
        while not self.advance(clock):
            first = next(self._before(clock))
            if may_block and first.is_callback:
                if time.monotonic() > first.first_tried + _LONGEST_CALLBACK:
                    raise Blocked
                continue
            is_waiting = self.is_patient() and self.pause()
            entry = None if is_waiting else self._first_before(clock)
            if entry and not self._try(entry, is_last=True) and not is_wait:
                raise UnsupportedError(
                    "a stream's callback has not returned in five seconds, and the emulator cannot "
                    "put off the work after it; if it waits for the host, as for a lock, check "
                    "this code on a GPU"
                )

    @property
    def is_overdue(self) -> bool:
        return bool(self._entries) and time.monotonic() > self._looked + self._delay

    def run_unasked(self) -> None:
        if sum(map(self._try, list(self._entries))):
            self._delay = max(self._delay / 2, _LEAST_DELAY)
        self._looked, self.has_new_callback = time.monotonic(), False

    def watch(self, tick: Callable[[], None], lock: AbstractContextManager[object]) -> None:
        """For a host in Python, this stands for the driver's thread. The caller has the lock."""

        def work() -> None:
            while True:
                time.sleep(_LEAST_DELAY)
                with lock:
                    tick()
                    if not self._entries:
                        self._is_watched = False
                        return

        if not self._is_watched:
            self._is_watched = True
            threading.Thread(target=work, name=__name__, daemon=True).start()
