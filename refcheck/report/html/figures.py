"""The geometry and the numbers of a report's pictures, which templates/figures.html draws."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.findings import Finding
from refcheck.gpu import driver
from refcheck.report.html.rendering import box
from refcheck.report.records import OutputRecord
from refcheck.report.text import number, told_apart
from refcheck.strategies.pair import Element, Elements, Evidence

MOST_ROWS, MOST_COLUMNS = 64, 128
SLAB = 2**16
MOST_WORST = 6
# Step s holds the scores over 10^((s - 1) / 2), up to 10^(s / 2). The end steps take the rest.
LAST_STEP = 40
# Each element gets one byte: a step plus STEP_ZERO, or one of the others.
UNCOMPARED, EXACT, STEP_ZERO = 0, 1, 2 + LAST_STEP
NONFINITE, UNWRITTEN = STEP_ZERO + LAST_STEP + 1, STEP_ZERO + LAST_STEP + 2
# Finding a sampled element's place is slow, so of a larger sample only each run's worst is placed.
_MOST_PLACED = 2**15


class State(IntEnum):
    """A cell shows the highest state among its elements."""

    UNCOMPARED = 0
    WELL = 1
    NEAR = 2
    OVER = 3
    FAR = 4
    GROSS = 5
    NONFINITE = 6
    UNWRITTEN = 7


def power_of_two_from(number: float) -> int:
    return 1 << max(math.ceil(number) - 1, 0).bit_length()


class Slab(NamedTuple):
    """Whole rows, or a piece of one: either way, a range of flat indices."""

    flat: range
    height: int


class Grid:
    """The last axis longer than 1 runs across, and all those before it run down, in C order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape or (1,)
        self.across = max((axis for axis, n in enumerate(self.shape) if n > 1), default=0)
        self.rows, self.columns = math.prod(self.shape[: self.across]), self.shape[self.across]
        # Powers of two, so that the edges of a kernel's tiles are edges of cells too.
        self.cell_rows = power_of_two_from(self.rows / MOST_ROWS)
        self.cell_columns = power_of_two_from(self.columns / MOST_COLUMNS)
        size = -(-self.rows // self.cell_rows), -(-self.columns // self.cell_columns)
        self.cells = np.zeros(size, np.uint8)

    def slabs(self) -> Iterator[Slab]:
        step = max(SLAB // self.columns, 1)
        for row in range(0, self.rows, step):
            height = min(step, self.rows - row)
            for column in range(0, self.columns, SLAB):
                start = row * self.columns + column
                yield Slab(range(start, start + height * min(SLAB, self.columns - column)), height)

    def pool(self, slab: Slab, states: Array) -> None:
        row, column = divmod(slab.flat.start, self.columns)
        states = states.reshape(slab.height, -1)
        tops = np.arange(-(row % self.cell_rows), slab.height, self.cell_rows).clip(0)
        pooled = np.maximum.reduceat(states, np.arange(0, states.shape[1], self.cell_columns), 1)
        pooled = np.maximum.reduceat(pooled, tops, 0)
        corner = self.cells[row // self.cell_rows :, column // self.cell_columns :]
        target = corner[: pooled.shape[0], : pooled.shape[1]]
        np.maximum(target, pooled, out=target)

    def cell_of(self, index: tuple[int, ...]) -> tuple[int, int]:
        flat = 0
        for position, extent in zip(index, self.shape, strict=False):
            flat = flat * extent + position
        row, column = divmod(flat, self.columns)
        return row // self.cell_rows, column // self.cell_columns

    def row_index(self, row: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(row, self.shape[: self.across])))


def state_of_step(step: int) -> State:
    return State(State.WELL + sum(step > last for last in (-2, 0, 2, 6)))


def _has_bound(evidence: Evidence) -> bool:
    rule = evidence.tolerance
    if rule is None or math.isinf(rule.atol):
        return False
    return bool(rule.atol or rule.rtol or rule.actual_rtol or evidence.bound is not None)


class ErrorDistribution:
    """One pass over a failed output, a slab at a time, for all of its pictures.

    An element's score is its error over its bound; with no bound, its error if it is wrong.
    """

    def __init__(self, output: OutputRecord, evidence: Evidence) -> None:
        self._evidence = evidence
        pair = evidence.pair
        self.has_bound = _has_bound(evidence)
        self.is_sample = pair.shape != output.shape
        self.is_sorted = pair.is_sorted
        # A strategy that gave only a verdict has not said which differences it minds.
        self.is_judged = evidence.tolerance is not None or evidence.rejected is not None
        self.grid = Grid(output.shape)
        self.tally = np.zeros(UNWRITTEN + 1, np.int64)
        self._worst_flat, self._worst_scores = np.empty(0, np.int64), np.empty(0)

        steps = range(-LAST_STEP, LAST_STEP + 1)
        graded = [state_of_step(step) if self.has_bound else State.FAR for step in steps]
        self._states = np.array(
            [State.UNCOMPARED, State.WELL, *graded, State.NONFINITE, State.UNWRITTEN], np.uint8
        )
        # The mask lines up with neither a sample nor sorted values.
        unwritten = output._unwritten if pair.is_whole else None
        if self.is_sample:
            self._scan_sample()
        else:
            for slab in self.grid.slabs():
                self.grid.pool(slab, self._scan(slab.flat, unwritten))
        self.worst = [evidence.element(int(flat)) for flat in self._worst_flat]

    def count(self, state: State) -> int:
        if state == State.UNCOMPARED:
            return math.prod(self.grid.shape) - int(self.tally[EXACT:].sum())
        return int(self.tally[self._states == state].sum())

    def _scan_sample(self) -> None:
        size = self._evidence.pair.actual_view.size
        run = -(-size // _MOST_PLACED)
        for start in range(0, size, SLAB):
            states = self._scan(range(start, min(start + SLAB, size)), None)
            runs = np.pad(states, (0, -states.size % run)).reshape(-1, run)
            for place in (runs.argmax(1) + np.arange(0, states.size, run)).tolist():
                cell = self.grid.cell_of(self._evidence.pair.original_index((start + place,)))
                self.grid.cells[cell] = max(self.grid.cells[cell], states[place])

    def _scan(self, flat: range, unwritten: Array | None) -> Array:
        """Count these elements, keep the worst, and return the state of each."""
        elements = self._evidence.at(flat)
        scores, codes = self._scored(elements)
        wrong = elements.wrong
        if unwritten is not None:
            whole = unwritten.reshape(-1) if unwritten.flags.c_contiguous else unwritten.flat
            missing = whole[flat.start : flat.stop]
            codes[missing] = UNWRITTEN
            wrong = wrong & ~missing
        self.tally += np.bincount(codes, minlength=self.tally.size)
        if wrong.any():
            self._keep_worst(flat.start, wrong, scores)
        return self._states.take(codes)

    def _scored(self, elements: Elements) -> tuple[Array, Array]:
        wrong, error = elements.wrong, elements.error
        with np.errstate(all="ignore"):
            scores = error / elements.allowed if self.has_bound else error.copy()
            steps = np.ceil(2 * np.log10(scores.astype(np.float32)))
        # Unlike clip, these drop NaN. The strategy's word decides the side of the bound.
        top = 0 if self.has_bound else LAST_STEP
        codes = (np.fmin(np.fmax(steps, -LAST_STEP), top) + STEP_ZERO).astype(np.uint8)
        codes[~(error > 0) if self.has_bound else ~wrong] = EXACT
        if wrong.any():
            bottom = 1 if self.has_bound else -LAST_STEP
            codes[wrong] = np.fmin(np.fmax(steps[wrong], bottom), LAST_STEP) + STEP_ZERO
            nonfinite = wrong & ~(np.isfinite(elements.actual) & np.isfinite(elements.expected))
            codes[nonfinite], scores[nonfinite] = NONFINITE, np.inf
        codes[~elements.counted] = UNCOMPARED
        return scores, codes

    def _keep_worst(self, start: int, wrong: Array, scores: Array) -> None:
        if self._worst_scores.size == MOST_WORST:
            wrong = wrong & (scores > self._worst_scores[-1])
        places = np.flatnonzero(wrong)
        flat = np.append(self._worst_flat, start + places)
        scores = np.append(self._worst_scores, scores[places])
        order = np.argsort(-scores, kind="stable")[:MOST_WORST]
        self._worst_flat, self._worst_scores = flat[order], scores[order]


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


def distribution_of(output: OutputRecord) -> ErrorDistribution | None:
    with driver.explaining_errors():
        return None if output._evidence is None else ErrorDistribution(output, output._evidence)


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
