"""Reports as HTML, with no script and nothing to fetch: one report, or a page of many."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

from refcheck.coverage import Coverage
from refcheck.errors import UsageError
from refcheck.report.html import figures, source
from refcheck.report.html.distribution import distribution_of
from refcheck.report.html.rendering import document, render
from refcheck.report.records import ReportRecord

# Characters for the reports under a summary table. The table itself leaves nothing out.
_ROOM_FOR_MANY = 20_000_000


def body_of(report: ReportRecord) -> str:
    return render(
        "report.html",
        report=report,
        distribution_of=distribution_of,
        figures=figures,
        source=source,
    )


class Entry(NamedTuple):
    """A line of the summary. It holds no arrays, so a long run need not keep them."""

    name: str
    # "passed" or "failed"; with no report, "skipped" or "error".
    status: str
    remark: str
    body: str = ""

    @classmethod
    def of(cls, name: str, report: "ReportRecord | Drawn") -> "Entry":
        if isinstance(report, Drawn):
            return report._entry()._replace(name=name)
        remark = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
        if report.passed:
            remark = "; ".join([report.ran_on, *(f"warning: {w}" for w in report.warnings)])
        return cls(name, "passed" if report.passed else "failed", remark, body_of(report))


@runtime_checkable
class Drawn(Protocol):
    """A result that draws itself, as a sweep and a benchmark do."""

    def _entry(self) -> Entry: ...


Shown = ReportRecord | Drawn


def summary_page(
    entries: Sequence[Entry], title: str, passed: bool, coverage: Coverage | None = None
) -> str:
    reported = [number for number, entry in enumerate(entries) if entry.body]
    reported.sort(key=lambda number: entries[number].status == "passed")
    sizes = accumulate(len(entries[number].body) for number in reported)
    shown = {
        n: entries[n] for n, size in zip(reported, sizes, strict=True) if size <= _ROOM_FOR_MANY
    }
    counts = Counter(entry.status for entry in entries)
    body = render(
        "summary.html",
        title=title,
        passed=passed,
        tally=", ".join(f"{count:,} {status}" for status, count in counts.items()),
        entries=entries,
        shown=shown,
        coverage=coverage or {},
        source=source,
        left_out=len(reported) - len(shown),
    )
    return document(title, passed, body)


def html_page(
    reports: Shown | Mapping[str, Shown] | Iterable[tuple[str, Shown]],
    *,
    title: str | None = None,
    passed: bool | None = None,
) -> str:
    """A self-contained web page of one report, or of named reports under a summary table.

    Named reports pass together if there are any and each passed, unless `passed` says otherwise.
    A `Benchmark` may stand for a report. Save the page as UTF-8.
    """
    if isinstance(reports, Drawn):
        entry = reports._entry()
        return document(title or entry.name, entry.status == "passed", entry.body)
    if isinstance(reports, ReportRecord):
        return document(title or reports.kernel or "refcheck", reports.passed, body_of(reports))
    entries = []
    pairs = reports.items() if isinstance(reports, Mapping) else reports
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        name, shown = pair if isinstance(pair, tuple | list) and len(pair) == 2 else ("", None)
        if not isinstance(shown, Shown):
            raise UsageError("reports must be a Report, or a dict of them, or (name, report) pairs")
        entries.append(Entry.of(name, shown))
    if passed is None:
        passed = bool(entries) and all(entry.status == "passed" for entry in entries)
    return summary_page(entries, title or "refcheck", passed)
