"""All that timing needs of the host, or of a GPU."""

import contextlib
import platform
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from refcheck.gpu import driver
from refcheck.timing.clock import Clock, Reading

_COPY_BYTES, _COPIES = 2**26, 4


class Meter(Protocol):
    device: Literal["cuda", "cpu"]
    name: str
    # The GPU's; None for the host.
    ordinal: int | None

    def wall_clock(self) -> Clock:
        """From the call to the end of its work, as the caller sees it."""

    def clock(self) -> AbstractContextManager[Clock]:
        """Of the work alone."""

    def flush_cache(self) -> None: ...

    def copy_bandwidth(self) -> float:
        """Bytes a second, read and written."""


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


class HostMeter:
    device: Literal["cuda", "cpu"] = "cpu"
    ordinal: int | None = None

    def __init__(self) -> None:
        self.name = _host_name()

    def wall_clock(self) -> Clock:
        return WallClock()

    def clock(self) -> AbstractContextManager[Clock]:
        return contextlib.nullcontext(WallClock())

    def flush_cache(self) -> None:
        """The CPU's caches are left as they are."""

    def copy_bandwidth(self) -> float:
        return _host_bandwidth()


class GpuMeter:
    device: Literal["cuda", "cpu"] = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._gpu = ordinal
        self.ordinal: int | None = ordinal
        self.name = driver.name_of_device(ordinal)

    def wall_clock(self) -> Clock:
        return WallClock(driver.context(self._gpu).synchronize)

    def clock(self) -> AbstractContextManager[Clock]:
        from refcheck.timing.device import device_clock

        return device_clock(self._gpu)

    def flush_cache(self) -> None:
        from refcheck.timing.device import flush_cache

        flush_cache(self._gpu)

    def copy_bandwidth(self) -> float:
        from refcheck.timing.device import copy_bandwidth

        return copy_bandwidth(self._gpu)


def meter_for(ordinal: int | None) -> Meter:
    return HostMeter() if ordinal is None else GpuMeter(ordinal)
