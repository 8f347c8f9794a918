"""How large a failed output's errors are, and where: tallied once for all of its pictures."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.gpu import driver
from refcheck.report.records import OutputRecord
from refcheck.strategies.pair import Elements, Evidence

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


def distribution_of(output: OutputRecord) -> ErrorDistribution | None:
    with driver.explaining_errors():
        return None if output._evidence is None else ErrorDistribution(output, output._evidence)
