"""What times one call: the host's clock, CUPTI's records, or failing those CUDA events."""

import contextlib
import ctypes
import statistics
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol

from refcheck.errors import UnsupportedError
from refcheck.gpu import driver
from refcheck.gpu.driver import api, checked
from refcheck.gpu.programs import GpuProgram, loaded

_COPY, _FILL, _KERNEL, _PEER_COPY = 1, 2, 10, 22
_KINDS = (_COPY, _FILL, _KERNEL, _PEER_COPY)
# Every version of these four records starts with the kind, a copy's direction, and the two times.
_RECORD = struct.Struct("<IB11xQQ")
_TO_OR_FROM_HOST = (1, 2, 3, 4, 9)
_FORCED = 1
_BUFFER_BYTES = 2**18

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_Request = ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (_Address, _Size, _Size)))
_Delivery = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)

WAIT = GpuProgram("refcheck.timing.probes", "wait_kernel")

_TICK_SPIN_SECONDS = 2e-3
_NANOSECOND = 1e-9

# A call that waits for the device stands at the gate for this long.
_GATE_SECONDS = 0.02
_OVERHEAD_SPIN_SECONDS = 2e-5
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050


class Reading(NamedTuple):
    # For how long the device was at work, on any stream.
    seconds: float
    # The part of that time that went to copies between the host and the device.
    host_copy_seconds: float = 0.0
    # False if the clock could not keep the host's own time out, as when the call waits for the GPU.
    excludes_host: bool = True
    # The part of that time that went to a backward pass.
    backward_seconds: float = 0.0

    def with_backward(self, backward: "Reading") -> "Reading":
        return Reading(
            self.seconds + backward.seconds,
            self.host_copy_seconds + backward.host_copy_seconds,
            self.excludes_host and backward.excludes_host,
            backward.seconds,
        )


class CallClock(Protocol):
    # Completes "timed by ...".
    method: str

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        """What `call` returns, and its time. The device is idle before it and afterwards."""


class WallClock:
    method = "the host's clock"

    def __init__(self, wait: Callable[[], None] | None = None) -> None:
        self._wait = wait

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        wait = self._wait
        if wait:
            wait()
        start = time.perf_counter()
        result = call()
        if wait:
            wait()
        return result, Reading(time.perf_counter() - start)


class TracingError(RuntimeError):
    """CUPTI is missing, busy or broken here."""


class Activity(NamedTuple):
    # In CUPTI's ticks, which are nanoseconds unless another profiler has changed its clock.
    start: int
    end: int
    is_host_copy: bool


class Cupti:
    """There is one in a process, and it stays, since CUPTI keeps its callbacks."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._lock = threading.RLock()
        self._lent: dict[int, Any] = {}
        self._activities: list[Activity] = []
        self._callbacks = _Request(self._lend), _Delivery(self._receive)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TracingError(f"{name} gave error {status}")

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _receive(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        record, advance = _Address(), self._library.cuptiActivityGetNextRecord
        while used and not advance(_Address(address), _Size(used), ctypes.byref(record)):
            kind, direction, start, end = _RECORD.unpack(ctypes.string_at(record, _RECORD.size))
            if kind in _KINDS:
                is_host_copy = kind == _COPY and direction in _TO_OR_FROM_HOST
                self._activities.append(Activity(start, end, is_host_copy))
        self._lent.pop(address, None)

    def take(self) -> list[Activity]:
        """All since the last time. The device must be idle."""
        self._call("cuptiActivityFlushAll", _FORCED)
        taken, self._activities = self._activities, []
        dropped = _Size()
        self._call("cuptiActivityGetNumDroppedRecords", None, 0, ctypes.byref(dropped))
        if dropped.value or not all(0 < activity.start <= activity.end for activity in taken):
            raise TracingError("CUPTI lost the times of some work")
        return taken

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        torch = sys.modules.get("torch")
        if torch is not None and torch.autograd._profiler_enabled():
            raise TracingError("PyTorch's profiler is using CUPTI")
        with self._lock, contextlib.ExitStack() as enabled:
            self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
            enabled.callback(self._library.cuptiActivityFlushAll, _FORCED)
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
                enabled.callback(self._library.cuptiActivityDisable, kind)
            yield


@cache
def tracer() -> Cupti:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Cupti(ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path))
    except (ImportError, OSError, RuntimeError, ValueError):
        raise TracingError("CUPTI is not installed") from None


class SpinKernel:
    """A kernel that waits: a gate for the work behind it, and a known time to check a clock by."""

    def __init__(self, context: driver.PrimaryContext) -> None:
        self._context = context
        with context:
            self._kernel = loaded(WAIT, context)
            if SpinKernel not in context.resources:
                context.resources[SpinKernel] = driver.pinned_bytes(16)
        self._flag = ctypes.c_int64.from_buffer(context.resources[SpinKernel], 0)
        self._elapsed = ctypes.c_int64.from_buffer(context.resources[SpinKernel], 8)

    def _launch(self, seconds: float, flag: int, elapsed: int) -> None:
        with self._context:
            self._kernel.launch(1, 1, (round(seconds * 1e9), flag, elapsed))

    def spin(self, seconds: float) -> None:
        self._launch(seconds, 0, ctypes.addressof(self._elapsed))

    @property
    def seconds_spun(self) -> float:
        """How long the last `spin` took by the GPU's own timer, once it has ended."""
        return self._elapsed.value / 1e9

    def close_gate(self, at_most_seconds: float) -> None:
        self._flag.value = 0
        self._launch(at_most_seconds, ctypes.addressof(self._flag), 0)

    def open_gate(self) -> None:
        self._flag.value = 1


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

    def __init__(self, context: driver.PrimaryContext, tracer: Cupti) -> None:
        self._context, self._tracer = context, tracer
        self._tick = self._measure_tick(SpinKernel(context))

    def _trace(self, call: Callable[[], Any]) -> tuple[Any, list[Activity]]:
        self._context.synchronize()
        self._tracer.take()
        result = call()
        self._context.synchronize()
        return result, self._tracer.take()

    def _measure_tick(self, spinner: SpinKernel) -> float:
        """PyTorch's profiler leaves CUPTI counting the processor's cycles."""
        ticks = []
        for _ in range(3):
            _, activities = self._trace(lambda: spinner.spin(_TICK_SPIN_SECONDS))
            if not (busy := busy_ticks(activities)):
                raise TracingError("CUPTI recorded nothing")
            ticks.append(spinner.seconds_spun / busy)
        # A record can only be longer than the spin inside it.
        return _NANOSECOND if abs(max(ticks) / _NANOSECOND - 1) < 0.02 else max(ticks)

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        try:
            result, activities = self._trace(call)
        except TracingError as error:
            raise UnsupportedError(f"the run could not be timed: {error}") from error
        copies = [activity for activity in activities if activity.is_host_copy]
        return result, Reading(busy_ticks(activities) * self._tick, busy_ticks(copies) * self._tick)


class EventClock:
    """Times a call between two events, where CUPTI cannot be used.

    The device is held at a gate until the call has queued all its work, which keeps the cost of the
    launches out. Both events are tied to every stream of the context.
    """

    def __init__(
        self, context: driver.PrimaryContext, events: tuple[Any, Any], reason: str
    ) -> None:
        self.method = f"CUDA events around all streams, since {reason}"
        self._context, self._events, self._spinner = context, events, SpinKernel(context)
        self._overhead = 0.0
        self._overhead = max(statistics.median(self._excess() for _ in range(9)), 0.0)

    def _excess(self) -> float:
        _, reading = self.measure(lambda: self._spinner.spin(_OVERHEAD_SPIN_SECONDS))
        return reading.seconds - self._spinner.seconds_spun

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        start, end = self._events
        self._context.synchronize()
        self._spinner.close_gate(_GATE_SECONDS)
        try:
            with self._context:
                handle = checked(api().cuCtxGetCurrent())
                checked(api().cuEventRecord(start, 0))
                checked(api().cuCtxWaitEvent(handle, start))
            result = call()
            checked(api().cuCtxRecordEvent(handle, end))
            was_held = api().cuEventQuery(start)[0] == api().CUresult.CUDA_ERROR_NOT_READY
        finally:
            self._spinner.open_gate()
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


@contextlib.contextmanager
def device_clock(ordinal: int) -> Iterator[CallClock]:
    context = driver.context(ordinal)
    with contextlib.ExitStack() as stack:
        clock: CallClock
        try:
            stack.enter_context(tracer().tracing())
            clock = TracedClock(context, tracer())
        except TracingError as error:
            stack.close()
            clock = stack.enter_context(event_clock(context, str(error)))
        yield clock
