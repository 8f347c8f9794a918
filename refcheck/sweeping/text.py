"""A sweep's report for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from refcheck.sweeping.picture import Strip
from refcheck.wording import count_of

if TYPE_CHECKING:
    from refcheck.sweeping.report import SweepReport

_SIGNS = {"passed": ".", "failed": "X", "other": "o", "skipped": "-", "error": "!", None: " "}
MEANINGS = {
    "passed": "passed",
    "failed": "failed",
    "other": "failed in another way",
    "skipped": "skipped",
    "error": "could not run",
}
_MOST_WARNINGS = 6


def headline(report: "SweepReport") -> str:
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


def history(report: "SweepReport") -> str:
    found = f"Case {report.cases:,} of seed {report.seed} was the first to fail"
    if str(report.first) != str(report.smallest):
        found += f", at {report.first}"
    return f"{found}; {count_of(report.shrink_runs, 'more case')} ran after it."


def own_warnings(report: "SweepReport") -> list[str]:
    """Those that the smallest case's report does not show."""
    case = report.smallest.report if report.smallest else None
    return [text for text in report.warnings if case is None or text not in case.warnings]


def labelled(strip: Strip, gap: int) -> list[int]:
    """The positions that get a number: the smallest case, later turns, and the ends."""
    marks, chosen = strip.marks, [strip.smallest]
    turns = [n for n in range(1, len(marks)) if marks[n] == "failed" != marks[n - 1]]
    for position in (0, *turns, len(marks) - 1):
        if all(abs(position - other) >= gap for other in chosen):
            chosen.append(position)
    return sorted(chosen)


def _strip(strip: Strip, width: int) -> Iterator[str]:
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


def _picture(strips: tuple[Strip, ...]) -> Iterator[str]:
    used = {mark for strip in strips for mark in strip.marks}
    key = ", ".join(f"{_SIGNS[mark]} {words}" for mark, words in MEANINGS.items() if mark in used)
    yield f"With one size changed at a time ({key}):"
    for strip in strips:
        yield from _strip(strip, max(len(strip.name) for strip in strips))


def _lines(report: "SweepReport") -> Iterator[str]:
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


def to_text(report: "SweepReport") -> str:
    return "\n  ".join(" ".join(line.splitlines()) for line in _lines(report))
