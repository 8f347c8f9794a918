"""What a timed run needs of the host or a GPU: a clock, a cold cache, and synchronization."""

import contextlib
import platform
import re
import statistics
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from refcheck.arrays.reading import JAX, leaves, library_of, looks_like_array, map_leaves, values_of
from refcheck.gpu import driver
from refcheck.gpu.driver import api, checked
from refcheck.gpu.programs import GpuProgram, loaded
from refcheck.timing.clocks import CallClock, WallClock, device_clock

READ = GpuProgram("refcheck.timing.probes", "read_kernel")
# The cache does not evict in strict order of age, so its own size would leave some lines.
_CACHE_SIZES_READ = 3
_CACHE_SIZES_COPIED = 16
_THREADS = 256
_COPY_BYTES, _COPIES = 2**26, 4

# A thread that outlasts this serves some other purpose, as a pool's does. After a few such,
# none is waited for.
_PATIENCE_SECONDS, _MOST_OUTLASTING = 1.0, 2


@cache
def _host_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()


@cache
def _host_bandwidth() -> float:
    source, target = np.ones(_COPY_BYTES, np.uint8), np.ones(_COPY_BYTES, np.uint8)
    readings = [WallClock().measure(lambda: np.copyto(target, source))[1] for _ in range(_COPIES)]
    return 2 * _COPY_BYTES / min(reading.seconds for reading in readings)


class Timer:
    """All that timing needs of the place where a kernel works. This one is the host's."""

    device: Literal["cuda", "cpu"] = "cpu"
    ordinal: int | None = None

    @property
    def name(self) -> str:
        return _host_name()

    def wall_clock(self) -> CallClock:
        """From the call to the end of its work, as the caller sees it."""
        return WallClock()

    def clock(self) -> AbstractContextManager[CallClock]:
        """Of the work alone."""
        return contextlib.nullcontext(WallClock())

    def flush_cache(self) -> None:
        """The CPU's caches are left as they are."""

    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written, a second, by a copy far larger than the cache."""
        return _host_bandwidth()


class GpuTimer(Timer):
    device = "cuda"
    ordinal: int

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @property
    def name(self) -> str:
        return driver.name_of_device(self.ordinal)

    def wall_clock(self) -> CallClock:
        return WallClock(driver.context(self.ordinal).synchronize)

    def clock(self) -> AbstractContextManager[CallClock]:
        return device_clock(self.ordinal)

    def flush_cache(self) -> None:
        """Evict L2 by reading. Writes would leave dirty lines for the next kernel to write back."""
        with driver.context(self.ordinal) as context:
            size = _CACHE_SIZES_READ * context.cache_bytes
            if GpuTimer not in context.resources:
                context.resources[GpuTimer] = zeros = driver.DeviceMemory(self.ordinal, size)
                checked(api().cuMemsetD8(zeros.address, 0, size))
            # Work on another stream must not come after it.
            driver.wait()
            arguments = context.resources[GpuTimer].address, size // 8
            loaded(READ, context).launch(8 * context.multiprocessors, _THREADS, arguments)

    def copy_bandwidth(self) -> float:
        context = driver.context(self.ordinal)
        if _measure_copy not in context.resources:
            context.resources[_measure_copy] = _measure_copy(context)
        return float(context.resources[_measure_copy])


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


def timer_for(ordinal: int | None) -> Timer:
    return Timer() if ordinal is None else GpuTimer(ordinal)


def _is_lazy(leaf: Any) -> bool:
    """JAX computes in the background, and an array of an unknown kind may do so when read."""
    library = library_of(leaf)
    return library is JAX or (library is None and looks_like_array(leaf))


def _computed(path: Any, leaf: Any) -> Any:
    if JAX.owns(leaf):
        return leaf.block_until_ready()
    if not _is_lazy(leaf):
        return leaf
    view = values_of(leaf, "the result")
    return view.numpy() if view.device is None else leaf


class Synchronizer:
    """Makes a call last until its result exists and the threads that it started have ended."""

    def __init__(self) -> None:
        self.left_threads = False
        self._has_lazy_results = False
        self._outlasting = 0

    def synchronized(self, call: Callable[[], Any]) -> Callable[[], Any]:
        def finished() -> Any:
            known = threading.enumerate()
            result = call()
            if threading.enumerate() != known:
                self._join(known)
            return map_leaves(_computed, result) if self._has_lazy_results else result

        return finished

    def note(self, result: Any) -> None:
        """Looked at afterwards, so that a plain result costs the timed part nothing."""
        self._has_lazy_results |= any(map(_is_lazy, leaves(result).values()))

    def _join(self, known: list[threading.Thread]) -> None:
        while self._outlasting < _MOST_OUTLASTING and (started := _started_since(known)):
            started[0].join(_PATIENCE_SECONDS)
            if started[0].is_alive():
                self._outlasting += 1
                return
            self.left_threads = True


def _started_since(known: list[threading.Thread]) -> list[threading.Thread]:
    # A dummy stands for a thread that C code started, and cannot be joined.
    return [
        thread
        for thread in threading.enumerate()
        if thread not in known and type(thread).__name__ != "_DummyThread" and thread.is_alive()
    ]
