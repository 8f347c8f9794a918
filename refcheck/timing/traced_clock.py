"""Times a call by the device's own record of its work."""

from collections.abc import Callable, Iterable
from typing import Any

from refcheck.errors import UnsupportedError
from refcheck.gpu import driver
from refcheck.timing.clock import Reading
from refcheck.timing.cupti import Activity, Tracer, TracingError
from refcheck.timing.waiting import Waiter

_KNOWN_SECONDS = 2e-3
_NANOSECOND = 1e-9


def busy_ticks(activities: Iterable[Activity]) -> int:
    """For how long at least one of them was under way."""
    total = reached = 0
    for start, end, _ in sorted(activities):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class TracedClock:
    """Make it while `tracer` is tracing. It raises TracingError if the records are no use."""

    method = "CUPTI's records of all streams"

    def __init__(self, context: driver.PrimaryContext, tracer: Tracer) -> None:
        self._context, self._tracer = context, tracer
        self._tick = self._measure_tick(Waiter(context))

    def _trace(self, call: Callable[[], Any]) -> tuple[Any, list[Activity]]:
        self._context.synchronize()
        self._tracer.take()
        result = call()
        self._context.synchronize()
        return result, self._tracer.take()

    def _measure_tick(self, waiter: Waiter) -> float:
        """PyTorch's profiler leaves CUPTI counting the processor's cycles."""
        ticks = []
        for _ in range(3):
            _, activities = self._trace(lambda: waiter.spin(_KNOWN_SECONDS))
            if not (busy := busy_ticks(activities)):
                raise TracingError("CUPTI recorded nothing")
            ticks.append(waiter.seconds_spun / busy)
        # A record can only be longer than the spin inside it.
        return _NANOSECOND if abs(max(ticks) / _NANOSECOND - 1) < 0.02 else max(ticks)

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        try:
            result, activities = self._trace(call)
        except TracingError as error:
            raise UnsupportedError(f"the run could not be timed: {error}") from error
        copies = [activity for activity in activities if activity.is_host_copy]
        return result, Reading(busy_ticks(activities) * self._tick, busy_ticks(copies) * self._tick)
