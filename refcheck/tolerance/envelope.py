"""How far noisy runs of the reference moved each element of one output."""

import math
from dataclasses import dataclass

import numpy as np

from refcheck.tolerance import arrays
from refcheck.tolerance.arrays import Array

# The elements on which an output is judged as a whole.
WHOLE_SAMPLE = 4 * arrays.SAMPLE


@dataclass(frozen=True)
class Jumps:
    """Elements that the runs put on the two sides of a step, and never between. On the host."""

    flat: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # How near to a side a deviation must be.
    width: np.ndarray


@dataclass(frozen=True)
class Bound:
    """What the runs so far allow. Arrays are flat."""

    runs: int
    # The factor between the largest deviation seen and the one allowed.
    margin: float
    allowed: Array
    jumps: Jumps | None
    # A row for each run: the deviations of the elements `sampled`.
    sampled: np.ndarray
    deviations: np.ndarray


class Envelope:
    """Running totals, so that memory does not grow with the runs."""

    def __init__(self, expected: Array) -> None:
        self._expected = arrays.wide(expected).reshape(-1)
        self._is_discrete = not arrays.is_floating(expected)
        self._xp = arrays.namespace(self._expected)
        self._sampled = arrays.sample_indices(len(self._expected), WHOLE_SAMPLE)
        self._rows: list[np.ndarray] = []
        self._first: Array = None
        self._totals: list[Array] = []

    def add(self, result: Array) -> None:
        """A run that left an element's domain, as in the root of a negative, tells nothing of it."""
        xp = self._xp
        deviation = arrays.finite_or_zero(arrays.wide(result).reshape(-1) - self._expected)
        self._rows.append(arrays.take(deviation, self._sampled))
        deviation = abs(deviation) if arrays.is_complex(deviation) else deviation
        if self._first is None and not self._totals:
            self._first = deviation
            return
        low, high, total, squares = self._moments()
        xp.minimum(low, deviation, out=low)
        xp.maximum(high, deviation, out=high)
        total += deviation
        squares += deviation * deviation

    def _moments(self) -> list[Array]:
        if not self._totals:
            first, self._first = self._first, None
            self._totals = [first.clip(max=0), first.clip(min=0), first, first * first]
        return self._totals

    def bound(self, margin: float, cap: float | None) -> Bound:
        """One run cannot tell a step from noise, so it allows at most `cap` of a typical value."""
        xp, runs, jumps = self._xp, len(self._rows), None
        if not runs:
            allowed = xp.zeros_like(self._expected.real)
        elif cap is not None and not self._totals:
            sizes = abs(arrays.sample(self._expected))
            sizes = sizes[np.isfinite(sizes)]
            allowed = abs(self._first)
            allowed *= margin
            limit = cap * float(np.median(sizes)) if len(sizes) else 0.0
            if float(allowed.max()) > limit:
                allowed = xp.minimum(
                    allowed, arrays.finite_or_zero(abs(self._expected)) * cap + limit
                )
        else:
            low, high, total, squares = self._moments()
            allowed = xp.maximum(-low, high) * (1 if self._is_discrete else margin)
            # The sum over the runs of (d - low) * (high - d), which is 0 if each is at an end.
            span = high - low
            width = arrays.finite_or_zero(
                ((low + high) * total - squares) / span - runs * low * (high / span)
            )
            width = abs(width) * margin + span * math.ulp(runs)
            (flat,) = xp.where(width < span / 2 if not self._is_discrete else span > 0)
            if len(flat) and not arrays.is_complex(self._expected):
                jumps = Jumps(
                    *(arrays.to_host(x) for x in (flat, low[flat], high[flat], width[flat]))
                )
        rows = np.array(self._rows).reshape(runs, len(self._sampled))
        return Bound(runs, margin, allowed, jumps, self._sampled, rows)
