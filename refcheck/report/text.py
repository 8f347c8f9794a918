"""A report for a terminal."""

import itertools
import linecache
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refcheck.findings import Finding
from refcheck.report.records import OutputRecord, ReportRecord
from refcheck.strategies.pair import Element
from refcheck.wording import count_of, subscript

MOST_LINES = 30
_MOST_EXPLAINED = 8
_MOST_SOURCE_WIDTH = 160


class _Room(NamedTuple):
    """How many of each thing to show."""

    findings: int
    message_lines: int
    outputs: int
    next_worst: int
    hints: int
    warnings: int


# The first that fits is used. The last fits whatever the report holds.
_ROOMS = (
    _Room(8, 24, 3, 2, 4, 4),
    _Room(8, 12, 3, 1, 4, 4),
    _Room(8, 6, 3, 0, 3, 4),
    _Room(8, 3, 2, 0, 3, 3),
    _Room(6, 2, 1, 0, 2, 2),
    _Room(4, 1, 1, 0, 2, 2),
)


def number(value: complex, digits: int = 3) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def told_apart(element: Element) -> tuple[str, str]:
    """The actual and the expected value, with enough digits to differ."""
    actual, expected = element.actual, element.expected
    digits = next((n for n in (7, 10) if number(actual, n) != number(expected, n)), 17)
    return number(actual, digits), number(expected, digits)


def _element(name: str, element: Element) -> str:
    actual, expected = told_apart(element)
    text = f"{subscript(name, element.index)} is {actual}, expected {expected}"
    if element.allowed is None:
        return text
    return f"{text}, allowed error {element.allowed:.3g}"


def _source_lines(finding: Finding) -> Iterator[str]:
    """The faulty line; for a race, both. `linecache` also holds a notebook's cells."""
    places = [(finding.file, finding.line)]
    places += [(access.file or finding.file, access.line) for access in finding.accesses]
    for file, line in list(dict.fromkeys(places))[:2]:
        lines = linecache.getlines(file) if file else (finding._source or "").split("\n")
        if line and line <= len(lines) and (source := lines[line - 1].strip()):
            yield f"  {line} | {source[:_MOST_SOURCE_WIDTH]}"


def _finding(finding: Finding, room: _Room) -> Iterator[str]:
    place = ""
    if finding.line is not None:
        place = f" at {os.path.basename(finding.file)}:" if finding.file else " at line "
        place += str(finding.line)
    first, *rest = [line for line in finding.message.splitlines() if line.strip()] or [""]
    lines = [f"{finding.kind}{place}: {first}", *(f"  {line}" for line in rest)]
    if len(lines) > room.message_lines:
        left_out = count_of(len(lines) - room.message_lines, "more line")
        lines = lines[: room.message_lines]
        lines[-1] += f" [and {left_out}]"
    yield from lines
    yield from _source_lines(finding)


def _output(output: OutputRecord, room: _Room) -> Iterator[str]:
    form = f"{output.dtype}[{', '.join(map(str, output.shape))}]"
    if not output.checked:
        yield f"{output.name}: {form}, not compared"
        return
    compared = count_of(output.checked, "element")
    yield f"{output.name}: {form}, {compared} compared by {output.strategy}"
    figures = [
        f"max abs error {output.max_abs_error:.3g}",
        f"max rel error {output.max_rel_error:.3g}",
        f"rmse {output.rmse:.3g}",
    ]
    if output.worst_ratio is not None and math.isfinite(output.worst_ratio):
        figures.append(f"worst error {output.worst_ratio:.3g}x its bound")
    yield "  " + ", ".join(figures)
    if output.notes:
        yield "  " + "; ".join(output.notes)
    explanation = output._explanation
    if output.worst is not None:
        yield f"  worst: {_element(output.name, output.worst)}"
    for element in explanation.next_worst[: room.next_worst]:
        yield f"  also: {_element(output.name, element)}"
    if explanation.would_pass is not None:
        role = " as the inner strategy" * explanation.is_inner
        yield f"  would pass with {explanation.would_pass}{role}"
    elif output.mismatches and not math.isfinite(output.max_abs_error):
        yield "  no tolerance would pass, since an error is not finite"


def _rest(count: int, shown: int, noun: str) -> list[str]:
    return [f"and {count_of(count - shown, 'more ' + noun)}"] if count > shown else []


def _varied(findings: Sequence[Finding], count: int) -> list[Finding]:
    """`count` of them in their order, with one of each kind before a second of any."""
    firsts = {finding.kind: at for at, finding in reversed(list(enumerate(findings)))}
    ranked = sorted(range(len(findings)), key=lambda at: firsts[findings[at].kind] != at)
    return [findings[at] for at in sorted(ranked[:count])]


def _lines(report: ReportRecord, room: _Room) -> Iterator[str]:
    subject = "compared" if report.kernel is None else f"{report.kernel} ran"
    yield f"{'PASSED' if report.passed else 'FAILED'}: {subject} {report.ran_on}"
    for finding in _varied(report.findings, room.findings):
        yield from _finding(finding, room)
    yield from _rest(len(report.findings), room.findings, "finding")
    outputs = sorted(report.outputs, key=lambda output: output.passed)
    for output in outputs[: room.outputs]:
        yield from _output(output, room)
    yield from _rest(len(outputs), room.outputs, "output")
    # Only as many outputs are explained as it takes to fill the room.
    for hint in itertools.islice(report._hints_of(outputs[:_MOST_EXPLAINED]), room.hints):
        is_of_output = any(output.name == hint.argument for output in outputs)
        where = f"in {hint.argument}, " * (is_of_output and len(outputs) > 1)
        yield f"hint ({hint.kind}): {where}{hint.message}"
    yield from (f"warning: {warning}" for warning in report.warnings[: room.warnings])
    yield from _rest(len(report.warnings), room.warnings, "warning")
    if report.not_checked:
        yield f"not checked: {'; '.join(report.not_checked)}"


def to_text(report: ReportRecord) -> str:
    for room in _ROOMS:
        # Names, notes and warnings can be the user's, and hold line breaks.
        lines = [" ".join(line.splitlines()) for line in _lines(report, room)]
        if len(lines) <= MOST_LINES:
            break
    return "\n  ".join(lines)
