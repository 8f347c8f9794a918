"""The geometry of a report's pictures, which templates/figures.html draws."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.findings import Finding
from refcheck.report.html.distribution import (
    EXACT,
    LAST_STEP,
    NONFINITE,
    STEP_ZERO,
    UNWRITTEN,
    ErrorDistribution,
    Grid,
    State,
    power_of_two_from,
    state_of_step,
)
from refcheck.report.html.rendering import box
from refcheck.report.text import number, told_apart
from refcheck.strategies.pair import Element

_MAP_WIDTH, _MAP_HEIGHT, _LARGEST_CELL = 640, 320, 40
_HISTOGRAM_WIDTH, _HISTOGRAM_HEIGHT = 400, 104
_GUARD_CELLS = 48
_DIGIT_WIDTH = 7
# So few bad cells are easily overlooked, and each gets a ring.
_MOST_RINGED = 8
_WORDS = {
    State.UNWRITTEN: "never written",
    State.NONFINITE: "NaN or infinity",
    State.GROSS: "over 1,000\u00d7 bound",
    State.FAR: "10 to 1,000\u00d7",
    State.OVER: "1 to 10\u00d7",
    State.NEAR: "0.1 to 1\u00d7, right",
    State.WELL: "up to 0.1\u00d7, right",
    State.UNCOMPARED: "not compared",
}
# Further from the bound than these steps, errors are all alike.
_LOWEST_RATIO, _HIGHEST_RATIO = -7, 16
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class TextLabel(NamedTuple):
    x: float
    y: float
    words: str
    anchor: str = "middle"
    name: str = ""


class Axes(NamedTuple):
    ticks: str
    labels: list[TextLabel]
    # The room that the labels need on the left.
    left: int


class ColourMap(NamedTuple):
    width: int
    height: int
    axes: Axes
    # By the name of a state.
    outlines: dict[str, str]
    # The centre and the radii of each.
    rings: list[tuple[float, float, float, float]]
    # A state's name, its meaning and its number of elements.
    legend: list[tuple[str, str, int]]
    caption: str


class Histogram(NamedTuple):
    width: int
    height: int
    axes: Axes
    # The name of a fill, an outline and a number of elements.
    bars: list[tuple[str, str, int]]
    bound: float | None
    caption: str


class GuardStrip(NamedTuple):
    cells: int
    # The offset of the first cell, and the elements in each.
    first: int
    step: int
    damaged: list[int]


def _ticks(count: int, pixels_each: float, spacing: int, inner: tuple[int, ...] = ()) -> list[int]:
    """Round indices at least `spacing` pixels apart, and the last. `inner` are folded axes."""
    least, unit = spacing / pixels_each, 1
    for extent in reversed(inner):
        if extent > power_of_two_from(least / unit) and unit * extent * 8 >= count:
            break
        unit *= extent
    step = unit * power_of_two_from(least / unit)
    return [*(n for n in range(0, count - 1, step) if n == 0 or count - 1 - n >= least), count - 1]


def _axes(grid: Grid, width: int, height: int) -> Axes:
    across, down = width / grid.cell_columns, height / grid.cell_rows
    labels, marks, left = [], [], 12
    for column in _ticks(grid.columns, across, _DIGIT_WIDTH * len(str(grid.columns)) + 12):
        x = (column + 0.5) * across
        marks.append(f"M{x:.1f} 0v-4")
        labels.append(TextLabel(x, -7, str(column), name="column"))
    if grid.shape[1:]:
        labels.append(TextLabel(0, -22, f"axis {grid.across} →", "start"))
    if grid.across:
        for row in _ticks(grid.rows, down, 18, grid.shape[1 : grid.across]):
            y, words = (row + 0.5) * down, ", ".join(map(str, grid.row_index(row)))
            marks.append(f"M0 {y:.1f}h-4")
            labels.append(TextLabel(-7, y + 4, words, "end", "row"))
            left = max(left, _DIGIT_WIDTH * len(words) + 10)
        title = "axis 0 ↓" if grid.across == 1 else f"axes 0-{grid.across - 1} ↓"
        labels.append(TextLabel(-10, -22, title, "end"))
        left = max(left, 6 * len(title) + 10)
    return Axes("".join(marks), labels, left)


def _map(grid: Grid, entries: list[tuple[State, str, int]], caption: str) -> ColourMap:
    rows, columns = grid.cells.shape
    width = min(_MAP_WIDTH // columns, _LARGEST_CELL)
    height = min(_MAP_HEIGHT // rows, _LARGEST_CELL)
    if rows > 1:
        # Near to square, unless that would leave a sliver.
        width, height = min(width, max(2 * height, 320 // columns)), min(height, 2 * width)
    boxes = defaultdict(list)
    for row, states in enumerate(grid.cells.tolist()):
        column = 0
        for state, run in itertools.groupby(states):
            length = len(list(run))
            boxes[state].append(box(column * width, row * height, length * width, height))
            column += length
    bad = np.argwhere(grid.cells >= State.OVER).tolist()
    rings = [
        ((column + 0.5) * width, (row + 0.5) * height, width * 0.7 + 5, height * 0.7 + 5)
        for row, column in (bad if len(bad) <= _MOST_RINGED and max(width, height) <= 20 else ())
    ]
    if (pooled := min(grid.cell_rows, grid.rows) * grid.cell_columns) > 1:
        area = f"{grid.cell_rows:,} \u00d7 {grid.cell_columns:,}" if rows > 1 else f"{pooled:,}"
        caption += f" Each cell shows the worst of {area} elements."
    outlines = {State(state).name.lower(): "".join(each) for state, each in boxes.items()}
    legend = [(state.name.lower(), words, count) for state, words, count in entries]
    axes = _axes(grid, width, height)
    return ColourMap(columns * width, rows * height, axes, outlines, rings, legend, caption)


def error_map(errors: ErrorDistribution) -> ColourMap:
    if errors.has_bound:
        words, caption = _WORDS, "Each element's error over its bound."
    elif errors.is_judged:
        words = _WORDS | {State.FAR: "wrong", State.WELL: "right"}
        caption = "The wrong elements; this strategy has no bound to measure them by."
    else:
        words = _WORDS | {State.FAR: "different", State.WELL: "equal"}
        caption = "The elements that differ; this strategy does not say which of them are wrong."
    if errors.is_sample:
        caption += " Only a sample was compared."
    if errors.is_sorted:
        caption += " Indices are of the sorted arrays."
    entries = [(state, words[state], count) for state in words if (count := errors.count(state))]
    return _map(errors.grid, entries, caption)


def unwritten_map(unwritten: Array) -> ColourMap:
    """For an output whose values cannot be shown in their places."""
    grid = Grid(unwritten.shape)
    for slab in grid.slabs():
        missing = unwritten.flat[slab.flat.start : slab.flat.stop]
        grid.pool(slab, np.where(missing, np.uint8(State.UNWRITTEN), np.uint8(State.WELL)))
    count = int(np.count_nonzero(unwritten))
    entries = [
        (State.UNWRITTEN, _WORDS[State.UNWRITTEN], count),
        (State.WELL, "other elements", math.prod(unwritten.shape) - count),
    ]
    return _map(grid, entries, "The elements that were never written.")


def _power(exponent: int) -> str:
    plain = {-1: "0.1", 0: "1", 1: "10", 2: "100"}
    return plain.get(exponent) or "10" + str(exponent).translate(_SUPERSCRIPTS)


def _steps(errors: ErrorDistribution) -> tuple[int, list[int], bool]:
    """The first step shown, the counts from there on, and whether the ends hold more."""
    counts = errors.tally[STEP_ZERO - LAST_STEP : STEP_ZERO + LAST_STEP + 1]
    steps = np.flatnonzero(counts) - LAST_STEP
    least, most = (int(steps[0]), int(steps[-1])) if steps.size else (0, 0)
    low, high = least - 2, most + 2
    if errors.has_bound:
        low, high = max(min(least, -3), _LOWEST_RATIO), min(max(most, 4), _HIGHEST_RATIO)
    shown = np.zeros(high - low + 1, np.int64)
    np.add.at(shown, steps.clip(low, high) - low, counts[steps + LAST_STEP])
    return low, shown.tolist(), least < low or most > high or LAST_STEP in (-least, most)


def histogram(errors: ErrorDistribution) -> Histogram:
    low, counts, is_clipped = _steps(errors)
    tally, base = errors.tally.tolist(), _HISTOGRAM_HEIGHT
    # The left edge, the width, the number of elements and their state.
    bins: list[tuple[float, float, int, State]] = [(10, 16, tally[EXACT], State.WELL)]
    labels = [TextLabel(18, base + 15, "0" if errors.has_bound else "right")]
    start, end, ticks = 48, _HISTOGRAM_WIDTH, ""
    for code, state, words in (
        (UNWRITTEN, State.UNWRITTEN, "unwritten"),
        (NONFINITE, State.NONFINITE, "NaN, inf"),
    ):
        if tally[code]:
            bins.append((end - 34, 16, tally[code], state))
            labels.append(TextLabel(end - 26, base + 15, words))
            end -= 56
    width = (end - 14 - start) / len(counts)
    for step, count in enumerate(counts, low):
        right = start + (step - low + 1) * width
        state = state_of_step(step) if errors.has_bound else State.FAR
        bins.append((right - width, width, count, state))
        if step % (2 * math.ceil(16 / width)) == 0:
            ticks += f"M{right:.1f} {base}v4"
            labels.append(TextLabel(right, base + 15, _power(step // 2)))
    bound = start + (1 - low) * width if errors.has_bound else None

    decades = len(str(max(count for _, _, count, _ in bins)))
    decade_height = base / (decades + 1)
    for exponent in range(0, decades + 1, math.ceil(14 / decade_height)):
        y = base - (exponent + 1) * decade_height
        ticks += f"M0 {y:.1f}h-4"
        labels.append(TextLabel(-7, y + 4, _power(exponent), "end"))
    bars = []
    for x, width, count, state in bins:
        if count:
            # One element still has a decade's height, so it shows beside 10^8.
            height = (math.log10(count) + 1) * decade_height
            # The map's background tones are too faint for a thin bar.
            fill = "bar" if state < State.OVER else state.name.lower()
            bars.append((fill, box(x + 0.5, base - height, max(width - 1, 1), height), count))
    caption = f"Elements by {'error over bound' if errors.has_bound else 'absolute error'}."
    caption += " The end bars take all beyond them." * is_clipped
    return Histogram(_HISTOGRAM_WIDTH, base, Axes(ticks, labels, 34), bars, bound, caption)


def cells_of_worst(element: Element) -> list[str]:
    """Its actual and expected values, the error allowed, and its error over that."""
    actual, expected, allowed = element.actual, element.expected, element.allowed
    error = complex(actual - expected)
    # Unlike abs, hypot overflows to infinity.
    ratio = math.hypot(error.real, error.imag) / allowed if allowed else math.nan
    return [
        *told_apart(element),
        number(allowed) if allowed is not None and math.isfinite(allowed) else "",
        f"{ratio:.3g}\u00d7" if math.isfinite(ratio) else "",
    ]


def guard_strip(finding: Finding) -> GuardStrip:
    """For a finding with a `region` and `offsets`."""
    low, high = min(finding.offsets), max(finding.offsets)
    step = -(-(high - low + 1) // _GUARD_CELLS)
    # The damage lies on the side that faces the array.
    first = high + 1 - step * _GUARD_CELLS if finding.region == "before" else low
    damaged = sorted({(offset - first) // step for offset in finding.offsets})
    return GuardStrip(_GUARD_CELLS, first, step, damaged)
