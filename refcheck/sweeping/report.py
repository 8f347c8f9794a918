"""The result of a sweep: its data, and that as text, JSON and HTML."""

import json
import math
import pickle
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from refcheck.errors import ValidationError
from refcheck.report.data import Report
from refcheck.report.html import Entry, body_of, source
from refcheck.report.html.rendering import fragment, render
from refcheck.sweeping.reproducer import describe, shown
from refcheck.sweeping.search import Mark
from refcheck.sweeping.variations import AS_BUILT
from refcheck.wording import count_of

FORMAT_VERSION = 1
_PLAIN_FIELDS = (
    *("passed", "kernel", "device", "ran_on", "seed", "cases", "skipped", "interrupted"),
    *("shrink_runs", "notes", "warnings", "not_checked", "coverage"),
)

_SIGNS = {"passed": ".", "failed": "X", "other": "o", "skipped": "-", "error": "!", None: " "}
MEANINGS = {
    "passed": "passed",
    "failed": "failed",
    "other": "failed in another way",
    "skipped": "skipped",
    "error": "could not run",
}
_MOST_WARNINGS = 6


def _picklable(value: object) -> object:
    try:
        pickle.dumps(value)
    except Exception:
        return shown(value)
    return value


def _for_json(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [_for_json(item) for item in value]
    is_plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain or value is None else shown(value)


@dataclass(frozen=True)
class SizeStrip:
    """One size changes, and the others are those of the smallest case."""

    name: str
    is_range: bool
    labels: tuple[str, ...]
    # None for a case that was not run.
    marks: tuple[Mark | None, ...]
    # The position of the smallest case.
    smallest: int


@dataclass(frozen=True)
class Scatter:
    """The cases that ran, by one or two of their sizes."""

    names: tuple[str, ...]
    bounds: tuple[tuple[int, int], ...]
    dots: tuple[tuple[tuple[int, ...], Mark], ...]

    def share(self, axis: int, value: int) -> float:
        """How far along its logarithmic axis a value lies."""
        low, high = self.bounds[axis]
        unit = max(low, 1)
        return math.log1p((value - low) / unit) / math.log1p((high - low) / unit)

    def ticks(self, axis: int, gap: float) -> list[int]:
        """The ends, and the powers of two that leave a share of `gap` to each side."""
        low, high = self.bounds[axis]
        ticks = [low]
        for power in (2**n for n in range(62) if low < 2**n < high):
            if self.share(axis, ticks[-1]) + gap <= self.share(axis, power) <= 1 - gap:
                ticks.append(power)
        return [*ticks, high]

    def title(self, place: tuple[int, ...]) -> str:
        return ", ".join(map("{}={}".format, self.names, place))


@dataclass(frozen=True)
class FailedCase:
    sizes: dict[str, Any]
    layout: str = AS_BUILT
    values: str = AS_BUILT
    # Only the smallest case has these: its own report, and the Python that runs it alone.
    report: Report | None = field(default=None, repr=False)
    reproduce: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return describe(self.sizes, self.layout, self.values)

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
    strips: tuple[SizeStrip, ...] = ()
    # Whether cases ran, and none of them compared an element.
    _is_hollow: bool = False
    _scatter: Scatter | None = field(default=None, compare=False)
    _smallest_html: str | None = field(default=None, compare=False)

    @property
    def passed(self) -> bool:
        return self.cases > 0 and not (self.findings or self.interrupted or self._is_hollow)

    def __str__(self) -> str:
        return "\n  ".join(" ".join(line.splitlines()) for line in _lines(self))

    __repr__ = __str__

    def to_json(self) -> str:
        """Strict JSON, in the format that docs/reports.md describes."""
        plain = Report(
            self.findings, self.warnings, self.outputs, self.device, _causes=self._causes
        )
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
        words = SimpleNamespace(
            headline=headline,
            history=history,
            own_warnings=own_warnings,
            labelled=labelled,
            MEANINGS=MEANINGS,
        )
        body = render(
            "sweep.html", report=self, smallest_body=smallest_body, words=words, source=source
        )
        return Entry(self.kernel or "sweep", status, remark, body)

    def _repr_html_(self) -> str:
        return fragment(self._entry().body)


class InterruptedFailure(ValidationError, KeyboardInterrupt):
    """Ctrl-C came after a failure. It stops a test run as any Ctrl-C does, and has the report."""


def headline(report: SweepReport) -> str:
    """Completes "PASSED: " or "FAILED: "."""
    if report.smallest is not None:
        return f"the sweep of {report.kernel} fails at {report.smallest}"
    skipped = f", and {report.skipped:,} more skipped" * bool(report.skipped)
    if report.interrupted:
        return f"the sweep was interrupted, with {count_of(report.cases, 'case')} passed{skipped}"
    if not report.cases:
        return f"the sweep ran no case, since it skipped all {report.skipped:,} that it drew"
    if not report.passed:
        return (
            f"the sweep compared no element in {count_of(report.cases, 'case')}; see that build "
            "gives its outputs a size, and that no where= mask hides them"
        )
    return f"{report.kernel} ran {report.ran_on}{skipped}"


def history(report: SweepReport) -> str:
    found = f"Case {report.cases:,} of seed {report.seed} was the first to fail"
    if str(report.first) != str(report.smallest):
        found += f", at {report.first}"
    return f"{found}; {count_of(report.shrink_runs, 'more case')} ran after it."


def own_warnings(report: SweepReport) -> list[str]:
    """Those that the smallest case's report does not show."""
    case = report.smallest.report if report.smallest else None
    return [text for text in report.warnings if case is None or text not in case.warnings]


def labelled(strip: SizeStrip, gap: int) -> list[int]:
    """The positions that get a number: the smallest case, later turns, and the ends."""
    marks, chosen = strip.marks, [strip.smallest]
    turns = [n for n in range(1, len(marks)) if marks[n] == "failed" != marks[n - 1]]
    for position in (0, *turns, len(marks) - 1):
        if all(abs(position - other) >= gap for other in chosen):
            chosen.append(position)
    return sorted(chosen)


def _strip(strip: SizeStrip, width: int) -> Iterator[str]:
    name = f"  {strip.name:{width}}  "
    if not strip.is_range:
        pairs = zip(strip.marks, strip.labels, strict=True)
        yield name + "   ".join(f"{_SIGNS[mark]} {label}" for mark, label in pairs if mark)
        return
    yield name + "".join(_SIGNS[mark] for mark in strip.marks).rstrip()
    ruler = ""
    for position in labelled(strip, 1 + max(map(len, strip.labels))):
        ruler = ruler.ljust(position) + strip.labels[position]
    yield " " * len(name) + ruler


def _picture(strips: tuple[SizeStrip, ...]) -> Iterator[str]:
    used = {mark for strip in strips for mark in strip.marks}
    key = ", ".join(f"{_SIGNS[mark]} {words}" for mark, words in MEANINGS.items() if mark in used)
    yield f"With one size changed at a time ({key}):"
    for strip in strips:
        yield from _strip(strip, max(len(strip.name) for strip in strips))


def _lines(report: SweepReport) -> Iterator[str]:
    yield f"{'PASSED' if report.passed else 'FAILED'}: {headline(report)}"
    if report.smallest is not None:
        yield from str(report.smallest.report).removeprefix("FAILED: ").splitlines()
        if report.strips:
            yield from _picture(report.strips)
        yield history(report)
    yield from report.notes
    warnings = own_warnings(report)
    yield from (f"warning: {warning}" for warning in warnings[:_MOST_WARNINGS])
    if warnings[_MOST_WARNINGS:]:
        yield f"and {count_of(len(warnings) - _MOST_WARNINGS, 'more warning')}"
    if report.smallest is not None:
        yield "To run this case alone:"
        yield f"  {report.smallest.reproduce}"
    elif report.not_checked:
        yield f"not checked: {'; '.join(report.not_checked)}"
