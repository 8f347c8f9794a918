"""Many times as one table, for a terminal and as a web page."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from refcheck.report.html.rendering import document, render
from refcheck.timing import text as words
from refcheck.timing.result import Benchmark

WIDTH = 110
# Each heading, and its column's width.
_COLUMNS = {
    "time": 7,
    "spread": 6,
    "rate": 12,
    "of copy": 7,
    "baseline": 8,
    "ratio": 6,
    "target": 11,
    "wall": 7,
}
_MOST_WORK_WIDTH = WIDTH - sum(width + 1 for width in _COLUMNS.values())


class Line(NamedTuple):
    """One workload. It holds no arrays."""

    kernel: str
    work: str
    status: Literal["timed", "skipped", "failed", "error"]
    result: Benchmark | None = None
    target: float | None = None
    # Why there is no result; and for a wrong kernel, its report's HTML.
    reason: str = ""
    body: str = ""

    @property
    def met(self) -> bool | None:
        if self.result is None or self.result.speedup is None or self.target is None:
            return None
        return self.result.speedup >= self.target

    @property
    def heading(self) -> str:
        baseline = self.result and self.result.baseline
        return f"{self.kernel}, against {baseline.kernel}" if baseline else self.kernel


def _cells(line: Line, result: Benchmark) -> list[str]:
    share, speedup = result.bandwidth_share, result.speedup
    verdict = {True: " met", False: " MISSED", None: ""}[line.met]
    return [
        words.duration(result.median),
        words.spread(result),
        next(iter(words.rates(result)), "-"),
        "-" if share is None else f"{share:.0%}",
        words.duration(result.baseline.median) if result.baseline else "-",
        "-" if speedup is None else words.ratio(speedup),
        "-" if line.target is None else f"{line.target:g}x{verdict}",
        words.duration(result.wall),
    ]


def _methods(lines: Sequence[Line]) -> Iterator[str]:
    results = [line.result for line in lines if line.result]
    yield from dict.fromkeys(f"On {words.place(r)}, {words.method(r)}." for r in results)
    copies = {r.device.replace("cuda", "gpu").upper(): r.copy_bandwidth for r in results if r.bytes}
    if results:
        yield (
            "Times are medians, and the spread is the interquartile range. The ratio is the "
            "baseline's time over the kernel's. Wall time includes the launch."
            + "".join(
                f" A copy on the {d} moves {words.bandwidth(b)}." for d, b in copies.items() if b
            )
        )


def tally(lines: Sequence[Line]) -> str:
    counts = Counter(line.status for line in lines)
    counted = f"{counts['timed']} timed, {counts['failed'] + counts['error']} failed"
    targets = [line.met for line in lines if line.result and line.target is not None]
    met = f"; {targets.count(True)} of {len(targets)} targets met" * bool(targets)
    return f"{counted}, {counts['skipped']} not timed{met}"


def _wrapped(message: str, indent: int) -> Iterator[str]:
    yield from textwrap.wrap(
        message,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2 * bool(indent)),
    )


class TextTable:
    """Gives each line as soon as it is known, since the whole may take minutes."""

    def __init__(self, works: Sequence[str]) -> None:
        self._width = min(max(map(len, ["work", *works])) + 2, _MOST_WORK_WIDTH)
        self._heading: str | None = None

    def _row(self, work: str, cells: Sequence[str]) -> str:
        padded = (f"{cell:>{width}}" for cell, width in zip(cells, _COLUMNS.values(), strict=True))
        return " ".join([f"{work:{self._width}}", *padded])

    def head(self) -> str:
        return self._row("work", list(_COLUMNS))

    def rows(self, line: Line) -> Iterator[str]:
        if line.heading != self._heading:
            self._heading = line.heading
            yield line.heading
        work = f"  {line.work}"
        if len(work) > self._width:
            yield work
            work = ""
        if line.result is not None:
            yield self._row(work, _cells(line, line.result))
            for warning in line.result.warnings:
                yield from _wrapped(f"warning: {warning}", 4)
        elif line.status == "skipped":
            yield f"{work:{self._width}} not timed: {line.reason}"
        else:
            yield f"{work:{self._width}} {line.status.upper()}, so not timed"
            yield textwrap.indent(line.reason, "    ")

    def foot(self, lines: Sequence[Line]) -> Iterator[str]:
        yield ""
        for method in _methods(lines):
            yield from _wrapped(method, 0)
        yield tally(lines)


def to_page(lines: Sequence[Line], title: str, passed: bool) -> str:
    body = render(
        "bench.html",
        title=title,
        passed=passed,
        tally=tally(lines),
        lines=lines,
        columns=list(_COLUMNS),
        cells=_cells,
        methods=_methods(lines),
        words=words,
    )
    return document(title, passed, body)
