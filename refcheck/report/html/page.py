"""A report for a notebook, and a whole page of one report or many."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

from refcheck.errors import UsageError
from refcheck.report.data import Report
from refcheck.report.html.body import body_of
from refcheck.report.html.markup import badge, more, row, section, table, text
from refcheck.report.html.style import PAGE_STYLE, STYLE

# Characters for the reports under a summary table. The table itself leaves nothing out.
_ROOM_FOR_MANY = 20_000_000
# A browser enforces what the page promises.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Entry(NamedTuple):
    """A line of the summary. It holds no arrays, so a long run need not keep them."""

    name: str
    # "passed" or "failed"; with no report, "skipped" or "error".
    status: str
    remark: str
    body: str = ""

    @classmethod
    def of(cls, name: str, report: "Report | Drawn") -> "Entry":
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


def framed(markup: str) -> str:
    # MathJax would typeset whatever lies between two dollar signs in a message.
    return f'{STYLE}<div class="refcheck tex2jax_ignore mathjax_ignore">{markup}</div>'


def document(title: str, passed: bool, markup: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{"PASSED" if passed else "FAILED"}: {text(title)}'
        f"</title>{PAGE_STYLE}</head><body>{framed(markup)}</body></html>\n"
    )


def to_html(report: Report) -> str:
    """A fragment for a notebook."""
    return framed(body_of(report))


def summary_page(entries: Sequence[Entry], title: str, passed: bool) -> str:
    def details(number: int) -> str:
        entry = entries[number]
        is_open = entry.status != "passed" or len(entries) == 1
        return (
            f'<details id="report-{number}"{" open" * is_open}>'
            f"<summary>{text(entry.name)}</summary>{entry.body}</details>"
        )

    reported = [number for number, entry in enumerate(entries) if entry.body]
    reported.sort(key=lambda number: entries[number].status == "passed")
    sizes = accumulate(len(entries[number].body) for number in reported)
    shown = {
        n: details(n) for n, size in zip(reported, sizes, strict=True) if size <= _ROOM_FOR_MANY
    }
    reports = "".join(shown.values()) + more(len(reported) - len(shown), "report")

    rows = []
    for number, entry in enumerate(entries):
        name = text(entry.name)
        link = f'<a href="#report-{number}">{name}</a>' if number in shown else name
        rows.append(row([badge(entry.status), link, text(entry.remark, 300)]))
    counts = Counter(entry.status for entry in entries)
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "nothing ran"
    head = (
        f"<h2>{badge('passed' if passed else 'failed')} {text(title)} <small>{tally}</small></h2>"
    )
    summary = table("checks", ("Verdict", "Check", "Remarks"), "".join(rows)) if rows else ""
    return document(title, passed, head + section("Summary", "summary", summary) + reports)


def html_page(
    reports: Report | Drawn | Mapping[str, Report | Drawn] | Iterable[tuple[str, Report | Drawn]],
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
    if isinstance(reports, Report):
        return document(title or reports.kernel or "refcheck", reports.passed, body_of(reports))
    entries = []
    pairs = reports.items() if isinstance(reports, Mapping) else reports
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        name, shown = pair if isinstance(pair, tuple | list) and len(pair) == 2 else ("", None)
        if not isinstance(shown, Report | Drawn):
            raise UsageError("reports must be a Report, or a dict of them, or (name, report) pairs")
        entries.append(Entry.of(name, shown))
    if passed is None:
        passed = bool(entries) and all(entry.status == "passed" for entry in entries)
    return summary_page(entries, title or "refcheck", passed)
