"""The runs of a benchmark. In each round every candidate runs once, on inputs new to it."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from refcheck.backends.redzones import Placement
from refcheck.errors import UsageError
from refcheck.kernels import adapt
from refcheck.timing.clocks import CallClock, Reading, WallClock
from refcheck.timing.recheck import Outputs, outputs_of
from refcheck.timing.rescaling import Change
from refcheck.timing.result import Benchmark, duration
from refcheck.timing.stage import Stage

# Copies that take longer are of data, and not of a launch's parameters.
_DATA_COPY_SECONDS = 1e-5
# No launch takes the host this long.
_HOST_WORK_SECONDS = 2e-3

# Where the caller gives no number: the seconds to fill, and the fewest and the most rounds.
_WARMUP_SECONDS, _WARMUPS = 0.1, (1, 10)
_TIMED_SECONDS, _RUNS = 0.5, (5, 100)


@dataclass(frozen=True)
class BenchmarkOptions:
    baseline: Any
    baseline_name: str | None
    bytes: float | None
    flops: float | None
    runs: int | None
    warmups: int | None
    cold: bool
    rescale: bool

    def __post_init__(self) -> None:
        for name, least in (("runs", 1), ("warmups", 0)):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= least):
                raise UsageError(f"{name}={count!r} must be a whole number, {least} or more")
        for name in ("bytes", "flops"):
            amount = getattr(self, name)
            if amount is None:
                continue
            if not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
                raise UsageError(f"{name}={amount!r} must be the number for one call, 0 or more")
            # NumPy's numbers are no JSON.
            plain = int(amount) if isinstance(amount, Integral) else float(amount)
            object.__setattr__(self, name, plain)
        if self.baseline is not None:
            if not callable(self.baseline):
                kind = type(self.baseline).__name__
                raise UsageError(f"baseline is {kind}; give a kernel or a function to time")
            adapt(self.baseline)


def refuse_options(unknown: Iterable[str]) -> None:
    for name in unknown:
        known = ", ".join(field.name for field in fields(BenchmarkOptions))
        raise UsageError(
            f"{name} is not an option of benchmark, which has {known}; "
            "those of validate go to prepare"
        )


@dataclass(eq=False)
class Candidate:
    name: str
    stage: Stage
    readings: list[Reading] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    method: str = WallClock.method

    def result(self, request: BenchmarkOptions) -> Benchmark:
        timer = self.stage.timer
        samples, method = [reading.seconds for reading in self.readings], self.method
        warnings = []
        if timer.device == "cuda" and (reason := self._why_device_time_misleads()):
            samples, method = self.wall, WallClock.method
            warnings.append(f"{self.name} {reason}, so its time here is the wall time")
        elif timer.device == "cuda":
            warnings += self._caveats()
        if self.stage.synchronizer.left_threads:
            warnings.append(f"{self.name} leaves work to Python threads, which were waited for")
        return Benchmark(
            kernel=self.name,
            device=timer.device,
            device_name=timer.name,
            method=method,
            cold=bool(request.cold) and timer.device == "cuda",
            samples=tuple(samples),
            wall_samples=tuple(self.wall or samples),
            backward=self._backward(statistics.median(samples)),
            bytes=request.bytes,
            flops=request.flops,
            copy_bandwidth=None if request.bytes is None else timer.copy_bandwidth(),
            warnings=tuple(warnings),
        )

    def _backward(self, total: float) -> float | None:
        """Its share of the readings, since `total` may be a wall time."""
        if not any(reading.backward_seconds for reading in self.readings):
            return None
        return total * statistics.median(
            r.backward_seconds / r.seconds for r in self.readings if r.seconds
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


class Rounds:
    """The first candidate is the kernel. `inputs` has a change, or None, for each round."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        inputs: Iterator[Change | None],
        request: BenchmarkOptions,
    ) -> None:
        self._candidates, self._inputs, self._request = candidates, inputs, request

    def warm_up(self) -> int:
        """Returns the number of runs to time."""
        asked = self._request.warmups
        fewest, most = _WARMUPS if asked is None else (asked, asked)
        took: list[float] = []
        while len(took) < fewest or (len(took) < most and sum(took) < _WARMUP_SECONDS):
            start = time.perf_counter()
            self._by_the_wall(self._candidates)
            took.append(time.perf_counter() - start)
        if self._request.runs is not None:
            return int(self._request.runs)
        fitting = int(_TIMED_SECONDS / min(took, default=_TIMED_SECONDS))
        return min(max(fitting, _RUNS[0]), _RUNS[1])

    def take_wall_times(self, runs: int) -> None:
        """On a GPU they need runs of their own, since tracing slows each launch."""
        on_gpu = [each for each in self._candidates if each.stage.timer.device == "cuda"]
        for _ in range(runs if on_gpu else 0):
            for candidate, seconds in zip(on_gpu, self._by_the_wall(on_gpu), strict=True):
                candidate.wall.append(seconds)

    def take_times(self, runs: int, judged: Placement) -> Outputs:
        """One run, which the kernel cannot foresee, has `judged`. Returns that run's outputs."""
        chosen, outputs = random.SystemRandom().randrange(runs), {}
        with contextlib.ExitStack() as stack:
            clocks: dict[int | None, CallClock] = {}
            for timer in (candidate.stage.timer for candidate in self._candidates):
                if timer.ordinal not in clocks:
                    clocks[timer.ordinal] = stack.enter_context(timer.clock())
            for run in range(runs):
                change = next(self._inputs)
                for candidate in self._candidates:
                    stage, clock = candidate.stage, clocks[candidate.stage.timer.ordinal]
                    is_judged = run == chosen and candidate is self._candidates[0]
                    stage.load(judged if is_judged else change)
                    result, reading = stage.run(clock, cold=self._request.cold)
                    candidate.readings.append(reading)
                    candidate.method = clock.method
                    if is_judged:
                        outputs = outputs_of(stage, result)
                    del result
        return outputs

    def _by_the_wall(self, candidates: Sequence[Candidate]) -> list[float]:
        change, seconds = next(self._inputs), []
        for stage in (candidate.stage for candidate in candidates):
            stage.load(change)
            seconds.append(stage.run(stage.timer.wall_clock(), cold=self._request.cold)[1].seconds)
        return seconds
