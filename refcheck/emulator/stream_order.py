"""The order that streams and events give to launches and copies, and the races that it leaves.

Work is done at once, in the order in which the host asks for it, but for the backlog. Vector clocks
say which of it a GPU would be free to overlap.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from refcheck.emulator.backlog import Attempt, Backlog, in_thread
from refcheck.emulator.memory import ArrayExtent, Footprint, Tracked, common_runs
from refcheck.emulator.page_watch import PageWatch, Pinned
from refcheck.emulator.places import Place, at_place
from refcheck.emulator.stream_history import UseHistory, with_found
from refcheck.emulator.stream_races import (
    conflicts,
    element_at,
    host_race,
    is_unchecked,
    polling_error,
    stream_race,
    unjoined_race,
)
from refcheck.emulator.streams import (
    DEFAULT_STREAM,
    Clock,
    Polled,
    Stream,
    StreamEvent,
    Use,
    Work,
    is_blocking,
    resolved,
)
from refcheck.findings import Finding

_MOST_POSTPONED = 256
# The seconds that a callback gets before the host may go on.
_CALLBACK_SECONDS = 0.05
# One count for the process, so that an event from another session orders nothing here.
_times = itertools.count(1)


class _Freed(NamedTuple):
    """A tensor's memory, which PyTorch gives to the next tensor that is made on its stream."""

    stream: Stream
    size: int
    # On other streams, which the allocator was not told of.
    uses: list[Use]


def _join(clock: Clock, other: Clock) -> None:
    clock.update({stream: n for stream, n in other.items() if n > clock.get(stream, 0)})


class Order:
    """What one session's streams have waited for. `report` and `warn` are the session's."""

    def __init__(
        self, report: Callable[[list[Finding]], None], warn: Callable[[object, str], None]
    ) -> None:
        self._report, self._warn = report, warn
        self._host: Clock = {}
        self._clocks: dict[Stream, Clock] = {}
        # For each stream, the kernels that a dependent launch would overlap.
        self._running: dict[Stream, list[Work]] = {}
        self._histories: weakref.WeakKeyDictionary[object, UseHistory] = weakref.WeakKeyDictionary()
        self._pinned: dict[Pinned, UseHistory] = {}
        self._found: list[Finding] = []
        self._depth = 0
        self._queried: set[Stream | StreamEvent] = set()
        self._postponed: deque[Callable[[], None]] = deque()
        self._spinning: list[Work] = []
        self._refusal: Exception | None = None
        self._freed: list[_Freed] = []
        self._lock = threading.Condition()
        self.watch = PageWatch(self._on_host_access)
        self.backlog = Backlog(self._sleep)

    def defer(
        self, stream: Stream, attempt: Attempt, is_of_python: bool, is_callback: bool = False
    ) -> None:
        """Keeps a place on the stream for work that is to run later."""
        with self._lock:
            self.submit(place := Work("", stream, lambda: (None, None)), ())
            self.backlog.add(place, attempt, is_callback)
            if is_of_python:
                self.backlog.watch(self.run_unasked, self._lock)

    def run_unasked(self, is_due: bool = False) -> None:
        """The driver's thread calls this, now and then."""
        with self._lock:
            try:
                if is_due or self.backlog.is_overdue:
                    with self.inside_cuda():
                        self.backlog.run_unasked()
            except Exception as error:
                # For the host's next call.
                self._refusal = error

    def call_back(self, stream: Stream, function: Callable[[], object], is_of_python: bool) -> None:
        """One of Python's gets a thread, since it may want a lock that the host holds."""
        running: list[Future[object]] = []

        def attempt(place: Work, is_last: bool) -> bool:
            # It may tell the host that the stream has come so far.
            (event := StreamEvent()).clock = place.after
            self.synchronize(event)
            with self.outside_cuda():
                if is_of_python:
                    seconds = _CALLBACK_SECONDS / (10 if running else 1)
                    running[:] = running or [in_thread(function)]
                    if not wait(running, seconds).done:
                        return False
                    running[0].result()
                else:
                    function()
            _join(self._host, {place.stream: place.time})
            return True

        self.defer(stream, attempt, is_of_python, is_callback=True)
        self.backlog.has_new_callback = True

    def make_ready(self, stream: Stream, may_block: bool = False) -> None:
        """Before work is done on a stream. With `may_block`, it may raise `Blocked`."""
        if self.backlog:
            with self.inside_cuda():
                self.backlog.finish(self._clock_of(stream), is_wait=False, may_block=may_block)

    def may_overtake(self, stream: Stream, footprints: Iterable[Footprint] = ()) -> bool:
        """Whether all that holds up a stream is callbacks, which cannot matter to this work."""
        with self._lock:
            if not (self.backlog and self.backlog.has_only_callbacks(self._clock_of(stream))):
                return False
            for footprint in footprints:
                # A callback may wait for another stream's work, and so give an order.
                others = self._uses_of(footprint.span, self._clock_of(stream))
                if self._pinned_in(footprint.span) or any(
                    conflicts(footprint.action, other.action)
                    and len(common_runs(footprint.runs, other.runs))
                    for other in others
                ):
                    return False
            return True

    def soon(self, work: Work, submit: Callable[[], None]) -> None:
        """For work that is costly to submit, and can race only once there is a second stream."""
        if work.stream == DEFAULT_STREAM and self._clocks.keys() <= {DEFAULT_STREAM}:
            work.time = next(_times)
            self._postponed.append(submit)
            # By now most of the oldest one's tensors are freed, which makes it cheap.
            if len(self._postponed) > _MOST_POSTPONED:
                self._postponed.popleft()()
        else:
            submit()

    @property
    def has_non_blocking_streams(self) -> bool:
        """Whether any was used since the host last waited for the device."""
        return not all(map(is_blocking, self._clocks))

    def catch_up(self) -> None:
        while self._postponed:
            self._postponed.popleft()()

    def is_pending(self, work: Work) -> bool:
        return work.time > self._host.get(work.stream, 0)

    def _clock_of(self, stream: Stream) -> Clock:
        """What precedes the next work on a stream."""
        if (stream := resolved(stream)) != DEFAULT_STREAM:
            self.catch_up()
        clock = self._clocks.setdefault(stream, {})
        _join(clock, self._host)
        for other in self._clocks if stream == DEFAULT_STREAM else [DEFAULT_STREAM]:
            if is_blocking(stream) and is_blocking(other) and other != stream:
                self._follow(stream, self._clocks.get(other, {}))
        return clock

    def _follow(self, stream: Stream, other: Clock) -> None:
        """A kernel of its own that the other clock has is over, even for a dependent launch."""
        _join(self._clocks.setdefault(stream, {}), other)
        if running := self._running.get(stream):
            running[:] = [work for work in running if work.time > other.get(stream, 0)]

    def record(self, event: StreamEvent, stream: Stream) -> StreamEvent:
        self.catch_up()
        event.clock, event.seconds = dict(self._clock_of(stream)), time.perf_counter()
        event.stream = resolved(stream)
        return event

    def wait(self, stream: Stream, event: StreamEvent) -> None:
        self.catch_up()
        if event.stream != resolved(stream):
            self._follow(resolved(stream), event.clock)

    def merge(self, stream: Stream, branches: Iterable[Stream]) -> None:
        """A stream waits for others, which get no more work."""
        for branch in branches:
            _join(self._clock_of(stream), self._clocks.pop(branch, {}))

    def synchronize(self, what: Stream | StreamEvent | None = None) -> None:
        """The host waits for a stream, an event, or the whole device."""
        if what in (None, DEFAULT_STREAM):
            self._postponed.clear()
        with self.inside_cuda():
            clock = dict(self._host)
            for each in list(self._clocks) if what is None else [what]:
                _join(clock, each.clock if isinstance(each, StreamEvent) else self._clock_of(each))
            self.backlog.finish(clock, is_wait=True)
            while self._spins(clock) and self.backlog.is_patient() and self.backlog.pause():
                continue
            _join(self._host, clock)
            if what is None:
                self._clocks = {s: c for s, c in self._clocks.items() if not self._is_complete(c)}
            waited = [work for work in self._spinning if not self.is_pending(work)]
            self._spinning = [work for work in self._spinning if work not in waited]
            self._found += filter(None, (work.hang for work in waited))

    def _spins(self, clock: Clock) -> bool:
        return any(work.hang and work.time <= clock.get(work.stream, 0) for work in self._spinning)

    def _is_complete(self, clock: Clock) -> bool:
        return all(time <= self._host.get(stream, 0) for stream, time in clock.items())

    def query(self, what: Stream | StreamEvent) -> bool:
        """Work is still running at the first look, so that only a loop of them is a wait."""
        self.catch_up()
        clock = what.clock if isinstance(what, StreamEvent) else self._clock_of(what)
        if what in self._queried and self.backlog:
            with self.inside_cuda():
                if not self.backlog.advance(clock) and self.backlog.is_patient():
                    return False
        if self._is_complete(clock) or what in self._queried:
            self._queried.discard(what)
            self.synchronize(what)
            return True
        self._queried.add(what)
        return False

    def require_complete(self, event: StreamEvent, name: str, place: Callable[[], Place]) -> None:
        """For a call that reads an event's time. It is no wait."""
        if not self._is_complete(event.clock):
            self._warn(
                ("not ready", place()),
                f"The {name}{at_place(place())} fails on a GPU that has not yet come to its last "
                "event. Synchronize that event first.",
            )

    def submit(
        self,
        work: Work,
        footprints: Iterable[Footprint],
        polled: Collection[Polled] = (),
        is_done: bool = True,
    ) -> list[Finding]:
        """Puts work on its stream, and returns its races with earlier work.

        A launch that has `polled` the flags of other streams' work has been checked against that.
        """
        work.stream = resolved(work.stream)
        clock, races, rivals = self._clock_of(work.stream), list[Finding](), list[Work]()
        work.time, work.after = work.time or next(_times), dict(clock)
        if work.time > clock.get(work.stream, 0):
            running = self._running.pop(work.stream, [])
            running = list(filter(self.is_pending, running)) * work.is_transparent
            self._running[work.stream] = running + [work] * work.is_kernel
        _join(clock, {work.stream: work.time})
        for footprint in footprints:
            span = footprint.span
            use = Use(work, footprint.action, footprint.runs, False, *footprint[-2:])
            use = with_found(use, footprint, is_done)
            histories = [self._histories.setdefault(key, UseHistory()) for key in span.identities]
            for history in histories:
                history.keep_after(self._host)
            unordered = (other for history in histories for other in history.after(clock))
            if polled:
                unordered = (o for o in unordered if is_unchecked(footprint, o, polled))
            for other in unordered:
                if race := stream_race(footprint, use, other, self._warn):
                    races.append(race)
                    rivals.append(other.work)
                    break
            for history in (histories[0], *self._pinned_in(span)):
                history.add(use)
        # It is no race if a callback that the other overtook is holding it back for this work.
        for rival in rivals:
            if self.backlog.has_only_callbacks(rival.after):
                with self.inside_cuda():
                    self.backlog.finish(rival.after, is_wait=False)
        self.backlog.postpone()
        for each in polled:
            if each.is_awaited:
                self._follow_flag(work, each)
        return races

    def _follow_flag(self, work: Work, polled: Polled) -> None:
        """Later work on its stream comes after all that the flag released."""
        clock, place = self._clock_of(work.stream), work.place()
        _join(clock, polled.work.released_clock(polled.channels))
        self._warn(
            ("polls", place),
            f"On one stream {work.name}{at_place(place)} waits for a flag from another. CUDA does "
            "not promise to run the two at once, so it may hang; an event cannot.",
        )

    def unfinished(self, stream: Stream, is_dependent: bool, span: ArrayExtent) -> list[Use]:
        """The uses that may overlap a launch: other streams', and its own if it is dependent."""
        if is_dependent:
            self.catch_up()
        clock, uses = self._clock_of(stream), list[Use]()
        for use in self._uses_of(span, clock):
            found = (each for each in use.found if each[0] > clock.get(use.work.stream, 0))
            uses.append(use._replace(found=tuple(found)))
        running = self._running.get(resolved(stream), []) * is_dependent
        for use in self._uses_of(span, self._host) if running else ():
            runs = use.after_trigger if use.action == "read" else use.runs
            if use.work in running and runs is not None:
                uses.append(use._replace(runs=runs))
        return [use for use in uses if not use.is_of_freed]

    def unjoined(
        self,
        waits: Iterable[Stream | StreamEvent],
        spans: Iterable[ArrayExtent],
        results: Collection[Tracked],
    ) -> Finding | None:
        """Of work on this memory that is not done for a caller who waits for all of these."""
        clock = dict(self._host)
        for each in waits:
            _join(clock, each.clock if isinstance(each, StreamEvent) else self._clock_of(each))
        uses = [(span, use) for span in spans for use in self._uses_of(span, clock)]
        if not uses:
            return None
        span, use = max(uses, key=lambda pair: (pair[1].action != "read", pair[1].work.time))
        return unjoined_race(span, use, results)

    def _uses_of(self, span: ArrayExtent, after: Clock) -> list[Use]:
        histories = filter(None, map(self._histories.get, span.identities))
        return [use for history in histories for use in history.after(after)]

    def free(self, span: ArrayExtent, stream: Stream, recorded: Collection[Stream]) -> None:
        """Of a tensor that was made on `stream`, and had `record_stream` called with others."""
        uses = self._uses_of(span, self._host)
        if uses := [use for use in uses if use.work.stream not in (stream, *recorded)]:
            self._freed.append(_Freed(stream, span.end - span.start, uses))

    def recycled_uses(self, stream: Stream, size: int) -> list[Use]:
        """Unfinished uses of the memory that a tensor may get if it is made now."""
        if not self._freed:
            return []
        clock, found, freed = self._clock_of(stream), list[Use](), self._freed
        self._freed = []
        for each in freed:
            known = clock if each.stream == stream else self._host
            uses = [use for use in each.uses if use.work.time > known.get(use.work.stream, 0)]
            self._freed += [each._replace(uses=uses)] * bool(uses)
            found += uses * (each.stream == stream and size <= each.size)
        return found

    def inherit(self, span: ArrayExtent, uses: Iterable[Use]) -> None:
        history = self._histories.setdefault(span.identities[0], UseHistory())
        for use in sorted(uses, key=lambda use: use.work.time):
            history.add(use._replace(runs=np.array([[span.start, span.end]]), is_of_freed=True))

    def spin(self, work: Work, hang: Finding) -> None:
        """The finding is reported once the host waits for that work."""
        with self.inside_cuda():
            work.hang = hang
            self._spinning.append(work)

    def pin(self, pinned: Pinned) -> None:
        """From now on the host must wait for work on this memory before it uses it."""
        self._pinned[pinned] = UseHistory()

    def unpin(self, pinned: Pinned) -> None:
        self.watch.release(pinned)
        self._pinned.pop(pinned, None)

    def _pinned_in(self, span: ArrayExtent) -> list[UseHistory]:
        every = list(self._pinned.items())
        return [
            history for each, history in every if each.start < span.end and span.start < each.end
        ]

    @property
    def has_pinned(self) -> bool:
        return bool(self._pinned)

    def is_pinned(self, address: int) -> bool:
        return any(pinned.start <= address < pinned.end for pinned in list(self._pinned))

    @contextlib.contextmanager
    def inside_cuda(self) -> Iterator[None]:
        """Around all that the emulator does to memory, which is no access of the host's."""
        with self._lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self.watch.release_all()
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._guard_pinned()
            if self._refusal and not self._depth:
                refusal, self._refusal = self._refusal, None
                raise refusal
            if self._found and not self._depth:
                found, self._found = self._found, []
                self._report(found)

    def _sleep(self, seconds: float) -> None:
        """Meanwhile other host threads may call CUDA."""
        with self.outside_cuda():
            self._lock.wait(seconds)

    @contextlib.contextmanager
    def outside_cuda(self) -> Iterator[None]:
        """Around host code that the emulator calls."""
        depth, self._depth = self._depth, 0
        try:
            self._guard_pinned()
            yield
        finally:
            self._depth = depth
            self.watch.release_all()

    def _guard_pinned(self) -> None:
        for pinned, history in list(self._pinned.items()):
            history.keep_after(self._host)
            uses = list(history.after(self._host))
            reads, writes = ([u.runs for u in uses if u.action == a] for a in ("read", "write"))
            reads += [use.runs for use in uses if use.action == "atomic" and use.work.hang]
            # The host may poll these.
            writes += [use.flags for use in uses if len(use.flags) and pinned.owns_pages]
            self.watch.guard(pinned, reads, writes)

    def _on_host_access(
        self, pinned: Pinned, address: int, is_write: bool, locate: Callable[[], Place]
    ) -> bool:
        """Whether it is a race. This runs in a signal's handler, so the finding must wait."""
        uses = list(self._pinned[pinned].after(self._host))
        runs = np.array([[address, address + 1]])
        for use in uses:
            if not is_write and len(common_runs(use.flags, runs)):
                _join(self._host, use.work.released_clock())
        for use in uses if is_write else ():
            if use.work.hang and use.action != "write" and len(common_runs(use.runs, runs)):
                use.work.hang, self._refusal = None, polling_error(use.work, "the host")
                return True
        finding = host_race(
            uses,
            "write" if is_write else "read",
            runs,
            locate,
            lambda work, at: element_at(pinned.span, work.arrays, at),
        )
        self._found += filter(None, [finding])
        return finding is not None
