"""Turn a contender's readings into its time, which must never flatter it."""

import statistics
from dataclasses import dataclass, field

from refcheck.timing.clock import Reading
from refcheck.timing.meters import WallClock
from refcheck.timing.request import Request
from refcheck.timing.result import Benchmark
from refcheck.timing.stage import Stage
from refcheck.timing.text import duration

# Copies that take longer are of data, and not of a launch's parameters.
_DATA_COPY_SECONDS = 1e-5
# No launch takes the host this long.
_HOST_WORK_SECONDS = 2e-3


@dataclass(eq=False)
class Contender:
    name: str
    stage: Stage
    readings: list[Reading] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    method: str = WallClock.method

    def result(self, request: Request) -> Benchmark:
        meter = self.stage.meter
        samples, method = [reading.seconds for reading in self.readings], self.method
        warnings = []
        if meter.device == "cuda" and (reason := self._why_device_time_misleads()):
            samples, method = self.wall, WallClock.method
            warnings.append(f"{self.name} {reason}, so its time here is the wall time")
        elif meter.device == "cuda":
            warnings += self._caveats()
        if self.stage.finisher.left_threads:
            warnings.append(f"{self.name} leaves work to Python threads, which were waited for")
        return Benchmark(
            kernel=self.name,
            device=meter.device,
            device_name=meter.name,
            method=method,
            cold=bool(request.cold) and meter.device == "cuda",
            samples=tuple(samples),
            wall_samples=tuple(self.wall or samples),
            bytes=request.bytes,
            flops=request.flops,
            copy_bandwidth=None if request.bytes is None else meter.copy_bandwidth(),
            warnings=tuple(warnings),
        )

    def _medians(self) -> tuple[float, float]:
        """Of the device's time, and of the copies to and from the host within it."""
        return (
            statistics.median(reading.seconds for reading in self.readings),
            statistics.median(reading.host_copy_seconds for reading in self.readings),
        )

    def _why_device_time_misleads(self) -> str | None:
        seconds, copying = self._medians()
        if not all(reading.seconds > 0 for reading in self.readings):
            return "gave the GPU no work in a timed run"
        mostly_copies = copying > max(seconds / 2, _DATA_COPY_SECONDS)
        if copying >= 0.99 * seconds or (mostly_copies and self.stage.has_device_arrays):
            return "gives the GPU little but copies to and from the host, where its work may be"
        return None

    def _caveats(self) -> list[str]:
        seconds, copying = self._medians()
        wall, caveats = statistics.median(self.wall), []
        if not self.stage.has_device_arrays:
            caveats.append(
                f"{self.name} gets arrays on the host, so its time includes its own copies to "
                "and from the GPU; mark it with refcheck.launcher to hand it device arrays"
            )
        elif copying > _DATA_COPY_SECONDS:
            caveats.append(
                f"{duration(copying)} of the time of {self.name} is copies to and from the host"
            )
        if not all(reading.excludes_host for reading in self.readings):
            caveats.append(f"the time of {self.name} includes the host's own, such as its launches")
        elif wall > max(4 * seconds, _HOST_WORK_SECONDS):
            caveats.append(
                f"a call of {self.name} takes {duration(wall)}, most of it on the host, which the "
                "device's time leaves out"
            )
        return caveats
