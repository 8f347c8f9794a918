"""How far noisy runs of the reference moved each element of one output."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array

# The elements on which an output is judged as a whole.
WHOLE_SAMPLE = 4 * arrays.SAMPLE
# Fewer elements than this, in all or along an axis, cannot show that they share one noise.
FEWEST_POOLED, _SHORTEST_POOLED = 2**16, 32
# In mean deviations. The furthest of 24 runs stays below this in one element of 500.
_POOLED_REACH = 1.5
# In float32 and wider, a long sum's own error leaves small sizes as rare as this.
_FEWEST_SMALL = 1 / 32
# The mean of so many deviations is below theirs by this factor in one group of 7,000.
_NEIGHBOURS, _UNEVEN = 8, 4.0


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

    # The factor between the largest deviation seen and the one allowed.
    margin: float
    allowed: Array
    jumps: Jumps | None
    # A row for each run: the deviations of the elements `sampled`.
    sampled: np.ndarray
    deviations: np.ndarray

    def joined(self, other: "Bound") -> "Bound":
        """Of two single runs, which have no jumps."""
        allowed = arrays.namespace(self.allowed).maximum(self.allowed, other.allowed)
        rows = np.vstack([self.deviations, other.deviations])
        return replace(self, allowed=allowed, deviations=rows)


def _smalls(sizes: Array, means: Array) -> float:
    """How often sizes are small, beside their means, as a share of how often one bell curve's are.

    Zero if too often, as when some elements have less noise than the others. The last sum's own
    error, which is of one size, makes small ones rarer.
    """
    edges = 1 / 16, 1 / 256
    count, small, tiny = arrays.counts([means > 0, *(sizes < edge * means for edge in edges)])
    due, due_tiny = (count * math.erf(edge / math.sqrt(math.pi)) for edge in edges)
    if not small or small > 1.02 * due + 4 * math.sqrt(due):
        return 0.0
    share = 1.0 if small >= 0.8 * due - 4 * math.sqrt(due) else small / due
    return share if tiny <= 1.02 * share * due_tiny + 4 * math.sqrt(share * due_tiny) else 0.0


def _nearby(ratios: Array) -> Array:
    """For each element, the mean of a few that are next to it in its column."""
    count = len(ratios) // _NEIGHBOURS
    means = ratios[: count * _NEIGHBOURS].reshape(count, _NEIGHBOURS, -1).mean(1)
    groups = arrays.cast(arrays.positions(ratios[:, 0]), "int64") // _NEIGHBOURS
    return means[groups.clip(max=count - 1)]


def _pooled(sizes: Array, fewest: float) -> Array | None:
    """What each element is allowed, if one run shows that its row and its column set its noise."""
    rows, columns = sizes.mean(1), sizes.mean(0) / sizes.mean()
    xp, means = arrays.namespace(sizes), rows[:, None] * columns
    # On the host, a sample saves the passes where it is not so.
    is_likely = arrays.is_queued(sizes) or _smalls(*map(arrays.sample, (sizes, means))) >= fewest
    if not is_likely or (share := _smalls(sizes, means)) < fewest:
        return None
    # A block of small values, as of one expert's, is too few elements for those counts to show.
    ratios = arrays.finite_or_zero(sizes / means)
    nearby = xp.minimum(_nearby(ratios), _nearby(ratios.T).T)
    means *= (nearby * _UNEVEN).clip(max=1) * (sizes > 0)
    # Sizes that vary less than a bell curve's do not reach as far beyond their mean.
    return means * _POOLED_REACH if share == 1 else means


class Envelope:
    """Running totals, so that memory does not grow with the runs."""

    def __init__(self, expected: Array, step: float, is_gradient: bool = False) -> None:
        """A deviation above `step` of an element's size and a typical one's may be a step."""
        self._result, self._step, self._is_gradient = expected, step, is_gradient
        self._expected = arrays.wide(expected).reshape(-1)
        self._is_discrete = not arrays.is_floating(expected)
        self._xp = arrays.namespace(self._expected)
        self._sampled = arrays.sample_indices(len(self._expected), WHOLE_SAMPLE)
        self._rows: list[np.ndarray] = []
        self._first: Array = None
        self._totals: list[Array] = []

    def emptied(self) -> "Envelope":
        return Envelope(self._result, self._step, self._is_gradient)

    @cached_property
    def _typical(self) -> float:
        return arrays.typical_size(self._expected)

    def _smallest_step(self) -> Array:
        sizes = arrays.finite_or_zero(abs(self._expected)) + self._typical
        return sizes * (0 if self._is_discrete else self._step)

    def add(self, result: Array, unless_stepping: bool) -> bool:
        """Whether it was added. Where a run leaves an element's domain, it tells nothing."""
        xp = self._xp
        deviation = arrays.finite_or_zero(arrays.wide(result).reshape(-1) - self._expected)
        if unless_stepping and (abs(deviation) > self._smallest_step()).any():
            return False
        self._rows.append(arrays.take(deviation, self._sampled))
        deviation = abs(deviation) if arrays.is_complex(deviation) else deviation
        if self._first is None and not self._totals:
            self._first = deviation
            return True
        low, high, total, squares = self._moments()
        xp.minimum(low, deviation, out=low)
        xp.maximum(high, deviation, out=high)
        total += deviation
        squares += deviation * deviation
        return True

    def _moments(self) -> list[Array]:
        if not self._totals:
            first, self._first = self._first, None
            self._totals = [first.clip(max=0), first.clip(min=0), first, first * first]
        return self._totals

    def _of_one_run(self, factor: float, is_product: bool, is_wide: bool) -> Array:
        """A product gathers many errors, which in one run nearly cancel for some elements."""
        xp, allowed = self._xp, abs(self._first)
        width = self._result.shape[-1] if self._result.shape else 1
        shortest = min(width, len(allowed) // width)
        if is_product and len(allowed) >= FEWEST_POOLED and shortest >= _SHORTEST_POOLED:
            pooled = _pooled(allowed.reshape(-1, width), _FEWEST_SMALL if is_wide else 1)
            allowed = allowed if pooled is None else xp.maximum(allowed, pooled.reshape(-1))
        allowed *= factor
        # One run cannot tell a step from noise, and only a gradient may lie between two sides.
        if self._is_gradient or float(allowed.max()) <= self._step * self._typical:
            return allowed
        return xp.minimum(allowed, self._smallest_step())

    def bound(self, scale: float, is_product: bool, is_wide: bool = False) -> Bound:
        """`scale` makes up for fewer runs. `is_wide` if those kept all in float32 or wider."""
        # Among more elements, one is more likely to have an unlucky estimate.
        margin = 1 + math.log10(len(self._expected) or 1) / 5
        xp, runs, jumps = self._xp, len(self._rows), None
        if not runs:
            allowed = xp.zeros_like(self._expected.real)
        elif not (self._is_discrete or self._totals):
            allowed = self._of_one_run(scale * margin, is_product, is_wide)
        else:
            low, high, total, squares = self._moments()
            allowed = xp.maximum(-low, high) * (1 if self._is_discrete else scale * margin)
            (flat,) = xp.where(high - low > self._smallest_step())
            low, high, total, squares = (values[flat] for values in self._totals)
            # The sum over the runs of (d - low) * (high - d), which is 0 if each is at an end.
            width = ((low + high) * total - squares) / (high - low) - runs * low * (
                high / (high - low)
            )
            width = abs(arrays.finite_or_zero(width)) * margin + (high - low) * math.ulp(runs)
            is_step = (2 * width < high - low) | self._is_discrete
            if is_step.any() and not arrays.is_complex(self._expected):
                jumps = Jumps(*(arrays.to_host(x[is_step]) for x in (flat, low, high, width)))
        rows = np.array(self._rows).reshape(runs, len(self._sampled))
        return Bound(margin, allowed, jumps, self._sampled, rows * scale)
