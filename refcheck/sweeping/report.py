"""The result of a sweep."""

import json
import math
import pickle
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from refcheck.errors import ValidationError
from refcheck.report.data import Report
from refcheck.report.html import Entry, body_of
from refcheck.report.html.rendering import fragment, render
from refcheck.sweeping import text
from refcheck.sweeping.picture import Scatter, Strip
from refcheck.sweeping.spelling import describe, shown
from refcheck.sweeping.varying import AS_BUILT

FORMAT_VERSION = 1
_PLAIN_FIELDS = (
    *("passed", "kernel", "device", "ran_on", "seed", "cases", "skipped", "interrupted"),
    *("shrink_runs", "notes", "warnings", "not_checked"),
)


def _picklable(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except Exception:
        return shown(value)
    return value


def _for_json(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [_for_json(item) for item in value]
    is_plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain or value is None else shown(value)


@dataclass(frozen=True)
class FailedCase:
    sizes: dict[str, Any]
    layout: str = AS_BUILT
    values: str = AS_BUILT
    # Only the smallest case has these: its own report, and the Python that runs it alone.
    report: Report | None = field(default=None, repr=False)
    reproduce: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        variants = (None if name == AS_BUILT else name for name in (self.layout, self.values))
        return describe(self.sizes, *variants)

    def __getstate__(self) -> dict[str, Any]:
        # A choice such as a lambda becomes its name.
        return vars(self) | {"sizes": {name: _picklable(v) for name, v in self.sizes.items()}}

    def _document(self) -> dict[str, Any]:
        sizes = {name: _for_json(size) for name, size in self.sizes.items()}
        document = {"sizes": sizes, "layout": self.layout, "values": self.values}
        if self.report is None:
            return document
        return document | {"reproduce": self.reproduce, "report": json.loads(self.report.to_json())}


@dataclass(frozen=True, repr=False, kw_only=True)
class SweepReport(Report):
    """The findings, outputs and hints are those of the smallest failure, or of the last pass."""

    seed: int
    # The drawn cases that ran, a failed one included, and those that `build` skipped.
    cases: int
    skipped: int
    # Whether Ctrl-C ended the sweep.
    interrupted: bool = False
    smallest: FailedCase | None = None
    first: FailedCase | None = None
    # The cases that ran after the first failure, to shrink it and to draw the picture.
    shrink_runs: int = 0
    # Sentences on how far shrinking got, and on what a layout or values have to do with it.
    notes: tuple[str, ...] = ()
    strips: tuple[Strip, ...] = ()
    # Whether cases ran, and none of them compared an element.
    _is_hollow: bool = False
    _scatter: Scatter | None = field(default=None, compare=False)
    _smallest_html: str | None = field(default=None, compare=False)

    @property
    def passed(self) -> bool:
        return self.cases > 0 and not (self.findings or self.interrupted or self._is_hollow)

    def __str__(self) -> str:
        return text.to_text(self)

    def __repr__(self) -> str:
        return text.to_text(self)

    def to_json(self) -> str:
        """Strict JSON, in the format that docs/reports.md describes."""
        plain = Report(self.findings, self.warnings, self.outputs, self.device)
        shared = json.loads(plain.to_json())
        document = {
            "format": "refcheck-sweep",
            "version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            **{name: shared[name] for name in ("findings", "outputs", "hints")},
            "first": self.first and self.first._document(),
            "smallest": self.smallest and self.smallest._document(),
            "strips": [asdict(strip) for strip in self.strips],
        }
        return json.dumps(document, indent=2, allow_nan=False)

    def _entry(self) -> Entry:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in self.findings))
        remark = f"{kinds} at {self.smallest}" if self.smallest else self.ran_on
        status = "passed" if self.passed else "failed"
        case, smallest_body = self.smallest, ""
        if case is not None and case.report is not None:
            smallest_body = self._smallest_html or body_of(case.report)
        body = render("sweep.html", report=self, smallest_body=smallest_body, words=text)
        return Entry(self.kernel or "sweep", status, remark, body)

    def _repr_html_(self) -> str:
        return fragment(self._entry().body)


class InterruptedFailure(ValidationError, KeyboardInterrupt):
    """Ctrl-C came after a failure. It stops a test run as any Ctrl-C does, and has the report."""
