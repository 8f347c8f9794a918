"""Times a call between two events, where CUPTI cannot be used.

The device is held at a gate until the call has queued all its work, which keeps the cost of the
launches out. Both events are tied to every stream of the context.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from refcheck.errors import UnsupportedError
from refcheck.gpu import driver
from refcheck.gpu.driver import api, checked
from refcheck.timing.clock import Reading
from refcheck.timing.waiting import Waiter

# A call that waits for the device stands at the gate for this long.
_GATE_SECONDS = 0.02
_KNOWN_SECONDS = 2e-5
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050


class EventClock:
    def __init__(
        self, context: driver.PrimaryContext, events: tuple[Any, Any], reason: str
    ) -> None:
        self.method = f"CUDA events around all streams, since {reason}"
        self._context, self._events, self._waiter = context, events, Waiter(context)
        self._overhead = 0.0
        self._overhead = max(statistics.median(self._excess() for _ in range(9)), 0.0)

    def _excess(self) -> float:
        _, reading = self.measure(lambda: self._waiter.spin(_KNOWN_SECONDS))
        return reading.seconds - self._waiter.seconds_spun

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        start, end = self._events
        self._context.synchronize()
        self._waiter.close_gate(_GATE_SECONDS)
        try:
            with self._context:
                handle = checked(api().cuCtxGetCurrent())
                checked(api().cuEventRecord(start, 0))
                checked(api().cuCtxWaitEvent(handle, start))
            result = call()
            checked(api().cuCtxRecordEvent(handle, end))
            was_held = api().cuEventQuery(start)[0] == api().CUresult.CUDA_ERROR_NOT_READY
        finally:
            self._waiter.open_gate()
        self._context.synchronize()
        seconds = checked(api().cuEventElapsedTime(start, end)) / 1000
        return result, Reading(max(seconds - self._overhead, 0.0), excludes_host=was_held)


@contextlib.contextmanager
def event_clock(context: driver.PrimaryContext, reason: str) -> Iterator[EventClock]:
    if checked(api().cuDriverGetVersion()) < _FIRST_DRIVER_WITH_CONTEXT_EVENTS:
        raise UnsupportedError(
            f"work on every stream cannot be timed: {reason}, and the driver is older than "
            "CUDA 12.5"
        )
    with context:
        events = checked(api().cuEventCreate(0)), checked(api().cuEventCreate(0))
    try:
        yield EventClock(context, events, reason)
    finally:
        for event in events:
            context.release(api().cuEventDestroy, event)
