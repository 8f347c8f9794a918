"""What timing asks of a GPU: its best clock, a cold cache, and the speed of a plain copy."""

import contextlib
import statistics
from collections.abc import Iterator

from refcheck.gpu import driver
from refcheck.gpu.driver import api, checked
from refcheck.gpu.programs import GpuProgram, loaded
from refcheck.timing.clock import Clock
from refcheck.timing.cupti import TracingError, tracer
from refcheck.timing.event_clock import event_clock
from refcheck.timing.traced_clock import TracedClock

READ = GpuProgram("refcheck.timing.probe_kernels", "read_kernel")
# The cache does not evict in strict order of age, so its own size would leave some lines.
_CACHE_SIZES_READ = 3
_CACHE_SIZES_COPIED = 16
_THREADS = 256


@contextlib.contextmanager
def device_clock(ordinal: int) -> Iterator[Clock]:
    context = driver.context(ordinal)
    with contextlib.ExitStack() as stack:
        clock: Clock
        try:
            stack.enter_context(tracer().tracing())
            clock = TracedClock(context, tracer())
        except TracingError as error:
            stack.close()
            clock = stack.enter_context(event_clock(context, str(error)))
        yield clock


def flush_cache(ordinal: int) -> None:
    """Evict L2 by reading. Writing would leave dirty lines for the next kernel to write back."""
    with driver.context(ordinal) as context:
        size = _CACHE_SIZES_READ * context.cache_bytes
        if flush_cache not in context.resources:
            context.resources[flush_cache] = zeros = driver.DeviceMemory(ordinal, size)
            checked(api().cuMemsetD8(zeros.address, 0, size))
        # Work on another stream must not come after it.
        driver.wait()
        arguments = context.resources[flush_cache].address, size // 8
        loaded(READ, context).launch(8 * context.multiprocessors, _THREADS, arguments)


def _measure_copy(context: driver.PrimaryContext) -> float:
    with context:
        free = int(checked(api().cuMemGetInfo()))
    size = min(_CACHE_SIZES_COPIED * context.cache_bytes, free // 4)
    source, target = (driver.DeviceMemory(context.ordinal, size) for _ in range(2))

    def copy() -> None:
        with context:
            checked(api().cuMemcpyDtoDAsync(target.address, source.address, size, 0))

    with device_clock(context.ordinal) as clock:
        return 2 * size / statistics.median(clock.measure(copy)[1].seconds for _ in range(9))


def copy_bandwidth(ordinal: int) -> float:
    """Bytes read plus bytes written, a second, by a copy far larger than the cache."""
    context = driver.context(ordinal)
    if copy_bandwidth not in context.resources:
        context.resources[copy_bandwidth] = _measure_copy(context)
    return float(context.resources[copy_bandwidth])
