"""The time of a kernel."""

import json
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refcheck.report.data import Report
from refcheck.report.html import Entry, body_of
from refcheck.report.html.rendering import fragment, render
from refcheck.timing import text

FORMAT_VERSION = 1
_JSON_FIELDS = (
    *("kernel", "device", "device_name", "method", "cold", "median", "spread", "wall"),
    *("bytes", "flops", "bytes_per_second", "flops_per_second", "copy_bandwidth"),
    *("bandwidth_share", "speedup", "samples", "wall_samples", "warnings"),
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
        return text.to_text(self)

    def __repr__(self) -> str:
        return str(self)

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
        body = render("benchmark.html", result=self, validation=validation, words=text)
        remark = f"{text.duration(self.median)} on {text.place(self)}"
        return Entry(self.kernel, "passed", remark, body)
