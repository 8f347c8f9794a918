"""The time of a kernel: its data, and that as text, JSON and HTML."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from refcheck.report.data import Report
from refcheck.report.html import Entry, body_of
from refcheck.report.html.rendering import fragment, render
from refcheck.wording import count_of

FORMAT_VERSION = 1
_JSON_FIELDS = (
    *("kernel", "device", "device_name", "method", "cold", "median", "spread", "wall"),
    *("bytes", "flops", "bytes_per_second", "flops_per_second", "copy_bandwidth"),
    *("bandwidth_share", "speedup", "samples", "wall_samples", "warnings"),
    *("forward", "backward"),
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Benchmark:
    """What `Problem.benchmark` returns. Times are in seconds."""

    kernel: str
    device: Literal["cuda", "cpu"]
    device_name: str
    # Completes "timed by ...".
    method: str
    # Whether the GPU's L2 cache was flushed before each run.
    cold: bool
    # One for each timed run, in their order.
    samples: tuple[float, ...]
    # From the call to the end of its work, with the launch. On a GPU these are other runs.
    wall_samples: tuple[float, ...]
    # If gradients are checked, a run has both passes, and this much of the median is the backward.
    backward: float | None = None
    bytes: float | None = None
    flops: float | None = None
    # Bytes a second, read and written, of a plain copy; measured if `bytes` is declared.
    copy_bandwidth: float | None = None
    baseline: "Benchmark | None" = None
    warnings: tuple[str, ...] = ()
    # Of the validation before the timed runs. A baseline has none.
    report: Report | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def forward(self) -> float | None:
        """The rest of the median, if there is a backward pass."""
        return None if self.backward is None else self.median - self.backward

    @property
    def spread(self) -> float:
        """The interquartile range: the middle half of the runs lie within it."""
        low, high = np.quantile(self.samples, [0.25, 0.75])
        return float(high - low)

    @property
    def wall(self) -> float:
        """The median wall time."""
        return statistics.median(self.wall_samples)

    @property
    def bytes_per_second(self) -> float | None:
        return None if self.bytes is None else self.bytes / self.median

    @property
    def flops_per_second(self) -> float | None:
        return None if self.flops is None else self.flops / self.median

    @property
    def bandwidth_share(self) -> float | None:
        """1 is as fast as a copy."""
        rate = self.bytes_per_second
        return None if rate is None or not self.copy_bandwidth else rate / self.copy_bandwidth

    @property
    def speedup(self) -> float | None:
        """The baseline's median over the kernel's."""
        return None if self.baseline is None else self.baseline.median / self.median

    def __str__(self) -> str:
        lines = [f"{self.kernel}: {duration(self.median)} on {place(self)}", *facts(self)]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return "\n  ".join(" ".join(line.splitlines()) for line in lines)

    __repr__ = __str__

    def to_json(self) -> str:
        """Strict JSON, in the format that docs/reports.md describes."""
        head = {"format": "refcheck-benchmark", "version": FORMAT_VERSION}
        return json.dumps(head | self._plain(), indent=2, allow_nan=False)

    def _plain(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _JSON_FIELDS} | {
            "baseline": None if self.baseline is None else self.baseline._plain(),
            "report": None if self.report is None else json.loads(self.report.to_json()),
        }

    def _repr_html_(self) -> str:
        return fragment(self._entry().body)

    def _entry(self) -> Entry:
        validation = "" if self.report is None else body_of(self.report)
        body = render("benchmark.html", result=self, validation=validation, words=WORDS)
        remark = f"{duration(self.median)} on {place(self)}"
        return Entry(self.kernel, "passed", remark, body)


def _scaled(value: float, units: dict[str, float]) -> str:
    """Three figures, in the largest of `units`, which descend, that leaves 1 or more."""
    value = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    number = value / units[unit]
    return f"{number:.{2 - (number >= 10) - (number >= 100)}f} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6})


def _rate(amount: float, unit: str) -> str:
    prefixes = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1}
    return _scaled(amount, {f"{prefix}{unit}/s": size for prefix, size in prefixes.items()})


def bandwidth(amount: float) -> str:
    return _rate(amount, "B")


def ratio(times: float) -> str:
    return f"{times:.0f}x" if times >= 100 else f"{times:#.3g}".rstrip(".") + "x"


def spread(result: Benchmark) -> str:
    share = result.spread / result.median
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def rates(result: Benchmark) -> list[str]:
    """Arithmetic first."""
    amounts = ((result.flops_per_second, "FLOP"), (result.bytes_per_second, "B"))
    return [_rate(amount, unit) for amount, unit in amounts if amount is not None]


def place(result: Benchmark) -> str:
    return f"the {'GPU' if result.device == 'cuda' else 'CPU'} ({result.device_name})"


def method(result: Benchmark) -> str:
    cache = f", with a {'cold' if result.cold else 'warm'} L2 cache" * (result.device == "cuda")
    return f"timed by {result.method}{cache}"


def _passes(result: Benchmark) -> str:
    if result.forward is None or result.backward is None:
        return ""
    return f"forward {duration(result.forward)}, backward {duration(result.backward)}"


def facts(result: Benchmark) -> Iterator[str]:
    runs = count_of(len(result.samples), "run")
    yield f"median of {runs}, spread {spread(result)}; {method(result)}"
    if passes := _passes(result):
        yield passes
    if result.device == "cuda":
        yield f"wall time, with the launch: {duration(result.wall)}"
    rate = ", ".join(rates(result))
    if result.bandwidth_share is not None and result.copy_bandwidth:
        rate += f", {result.bandwidth_share:.0%} of a copy's {bandwidth(result.copy_bandwidth)}"
    if rate:
        yield rate
    if result.baseline is not None and result.speedup is not None:
        other = result.baseline
        wall = f", wall time {duration(other.wall)}" * (other.device == "cuda")
        wall += f"; {passes}" if (passes := _passes(other)) else ""
        yield (
            f"{ratio(result.speedup)} as fast as {other.kernel}: "
            f"{duration(other.median)}, spread {spread(other)}{wall}"
        )


# What the templates call.
WORDS = SimpleNamespace(duration=duration, place=place, facts=facts)
