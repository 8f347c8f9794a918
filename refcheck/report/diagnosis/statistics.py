"""The errors of a failed output, as every diagnosis reads them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from refcheck.arrays.transfer import fetch, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import float_info, is_inexact, kind_of
from refcheck.report.records import OutputRecord
from refcheck.strategies.pair import Evidence
from refcheck.strategies.rules import SampledSource

MOST_READ = 2**20
_SCATTERED, _LINE, _FITTED = 2**17, 2**14, 2048


@dataclass(frozen=True)
class Values:
    """Some elements, by their flat indices in the whole output."""

    flat: Array
    actual: Array
    expected: Array
    error: Array
    allowed: Array

    def __len__(self) -> int:
        return len(self.flat)

    def __getitem__(self, which: Array) -> "Values":
        return Values(*(array[which] for array in vars(self).values()))

    def __add__(self, other: "Values") -> "Values":
        parts = zip(vars(self).values(), vars(other).values(), strict=True)
        return Values(*map(np.concatenate, parts))


@dataclass(frozen=True, eq=False)
class ErrorStatistics:
    """A bounded look at a failed output: all of a small one, a sample of a large one."""

    output: OutputRecord
    evidence: Evidence
    # The elements that were read and count, in ascending order, and where `evidence` has them.
    seen: Values
    positions: Array
    is_wrong: Array
    # False for those read only because they lie near a known mismatch or an end.
    is_fair: Array
    # Whether every element that the strategy compared was read.
    is_complete: bool
    # Whether mismatches that are only noise, beside far larger ones, now count as right.
    ignores_noise: bool = False

    @property
    def is_sorted(self) -> bool:
        """Then an element's place says nothing about the kernel."""
        return self.evidence.pair.is_sorted

    @property
    def is_integer(self) -> bool:
        return not is_inexact(self.evidence.pair.dtype)

    @property
    def is_derived(self) -> bool:
        """Whether the bound is `Auto`'s, which allows for the rounding that the types promise."""
        return self.output.strategy.startswith("Auto(") and self.evidence.pair.source is not None

    @cached_property
    def roundoff(self) -> float:
        """The relative error of rounding to the output's type."""
        return 0.0 if self.is_integer else float(float_info(self.evidence.pair.dtype).eps) / 2

    @cached_property
    def wrong(self) -> Values:
        """Enough mismatches to fit a model to, with the first, the last and the worst."""
        (places,) = np.nonzero(self.is_wrong)
        if len(places) > _FITTED:
            ends = places[[0, -1, int(np.argmax(self.seen.error[places]))]]
            places = np.union1d(_some(places), ends)
        return self.seen[places]

    @cached_property
    def right(self) -> Values:
        return self.seen[_some(np.flatnonzero(~self.is_wrong & self.is_fair))]

    @cached_property
    def typical(self) -> Values:
        """Elements drawn without regard to their verdict."""
        return self.seen[_some(np.flatnonzero(self.is_fair))]

    def sample(self, count: int) -> Values:
        """About `count` typical elements, and the mismatch that is furthest out."""
        (wrong,) = np.nonzero(self.is_wrong)
        errors, allowed = self.seen.error[wrong], self.seen.allowed[wrong]
        worst = wrong[[np.argmax(errors), np.argmax(errors / allowed)]]
        return self.seen[np.union1d(_some(np.flatnonzero(self.is_fair), count), worst)]

    @cached_property
    def right_per_wrong(self) -> float:
        wrong = self.output.mismatches or int(self.is_wrong.sum())
        return (self.output.checked - wrong) / wrong

    @cached_property
    def has_unwritten(self) -> bool:
        mask = self.output._unwritten
        if mask is None or self.is_sorted:
            return mask is not None
        return bool(np.atleast_1d(mask).flat[self.wrong.flat].any())

    @property
    def can_look_around(self) -> bool:
        """Whether there are expected values at places other than those compared."""
        pair = self.evidence.pair
        return not self.is_sorted and (pair.is_whole or not isinstance(pair.source, SampledSource))

    def expected_at(self, flat: Array) -> Array:
        """Expected values at any flat indices of the whole output."""
        if len(self.seen) == self.output.size:
            return self.seen.expected[flat]
        assert self.output._views is not None
        view = self.output._views[1]
        values = fetch(view, flat.ravel())
        wide = np.complex128 if kind_of(view.dtype) == "complex" else np.float64
        return values.astype(wide).reshape(flat.shape)

    def mismatches(self, *, counted: bool = False) -> str:
        """The subject of a sentence on those seen; or on every one, if they were `counted`."""
        count = self.output.mismatches if counted else int(self.is_wrong.sum())
        kind = "large " * self.ignores_noise + "sampled " * (not (counted or self.is_complete))
        if count == 1:
            return f"the one {kind}mismatch is"
        if counted or self.is_complete:
            return f"all {count:,} {kind}mismatches are"
        return f"the {count:,} {kind}mismatches are"

    def without_noise(self) -> "ErrorStatistics | None":
        """Under a tight rule, rounding fails all over and hides where the real fault is."""
        typical = self.typical
        typical = typical[np.isfinite(typical.expected) & (typical.expected != 0)]
        sizes = abs(typical.expected)
        relative = typical.error / sizes
        small = relative[(relative > 0) & (relative < 0.02)]
        if self.is_integer or len(small) < max(4, 0.2 * len(typical)):
            return None
        reach = abs(self.seen.expected) + math.sqrt(np.mean(sizes**2))
        is_large = self.is_wrong & ~(self.seen.error <= 15 * np.median(small) * reach)
        if not 0 < is_large.sum() < self.is_wrong.sum():
            return None
        return replace(self, is_wrong=is_large, ignores_noise=True)


def _some(places: Array, count: int = _FITTED) -> Array:
    if len(places) <= count:
        return places
    # At random, since any step could fall in with a period of the data.
    return places[np.sort(np.random.default_rng(0).choice(len(places), count, replace=False))]


def _around(middle: int, extent: int) -> Array:
    """Indices of an axis: near `middle`, and near both ends."""
    starts = np.array([0, middle - _LINE // 8, extent - _LINE])
    indices = (starts[:, None] + np.arange(_LINE)).ravel()
    return indices[(indices >= 0) & (indices < extent)]


def _leads(output: OutputRecord) -> Array:
    """Lines through the known mismatches, which find what is too thin for a random sample."""
    known = {output.first_mismatch, output.worst.index if output.worst else None}
    lines = [_around(0, output.size)]
    for index in filter(None, known):
        flat = int(np.ravel_multi_index(index, output.shape))
        lines.append(_around(flat, output.size))
        for axis, extent in enumerate(output.shape):
            step = math.prod(output.shape[axis + 1 :])
            lines.append(flat + (_around(index[axis], extent) - index[axis]) * step)
    return np.concatenate(lines)


def _distinct(numbers: Array) -> Array:
    numbers = np.sort(numbers)
    return numbers[np.append(True, numbers[1:] != numbers[:-1])]


def _original_flat(output: OutputRecord, evidence: Evidence, positions: Array) -> Array:
    pair = evidence.pair
    if pair.is_whole or pair.is_sorted:
        return positions
    flat = np.zeros(len(positions), np.int64)
    for axis, extent in enumerate(output.shape):
        steps = tuple(8 * (other == axis) for other in range(len(output.shape)))
        # The index along this axis, at every element of the output.
        indices = replace(View.of(np.arange(extent)), shape=output.shape, strides=steps)
        flat = flat * extent + to_numpy(pair.draw(indices)).ravel()[positions]
    return flat


def _is_stale(output: OutputRecord, stats: ErrorStatistics) -> bool:
    """`compare` keeps no copy, so the caller may have changed the arrays since."""
    evidence, count = stats.evidence, int(stats.is_wrong.sum())
    by_part = evidence.tolerance is not None and evidence.tolerance.by_part
    is_counted = stats.is_complete and output.mismatches and not by_part
    if is_counted and abs(count - output.mismatches) > 0.01 * count:
        return True
    if output.worst is None or not evidence.pair.is_whole or not output.shape:
        return False
    now = evidence.at(np.array([np.ravel_multi_index(output.worst.index, output.shape)]))
    then = [complex(output.worst.actual), complex(output.worst.expected)]
    return not np.allclose([now.actual[0], now.expected[0]], then, atol=0, equal_nan=True)


def statistics_of(output: OutputRecord, evidence: Evidence) -> ErrorStatistics | None:
    """None if no mismatch is to be seen."""
    size = evidence.pair.actual_view.size
    if size <= MOST_READ:
        positions, is_fair, found = np.arange(size), np.ones(size, bool), evidence.at(range(size))
    else:
        positions = scattered = _distinct(np.random.default_rng(0).integers(0, size, _SCATTERED))
        if evidence.pair.is_whole:
            positions = _distinct(np.concatenate([scattered, _leads(output)]))
        is_fair, found = np.zeros(len(positions), bool), evidence.at(positions)
        is_fair[np.searchsorted(positions, scattered)] = True
    if not found.wrong.any():
        return None
    allowed = np.zeros(len(positions)) if found.allowed is None else found.allowed
    flat = _original_flat(output, evidence, positions)
    seen, is_wrong = Values(flat, found.actual, found.expected, found.error, allowed), found.wrong
    if not (counted := found.counted).all():
        seen, positions = seen[counted], positions[counted]
        is_wrong, is_fair = is_wrong[counted], is_fair[counted]
    stats = ErrorStatistics(output, evidence, seen, positions, is_wrong, is_fair, size <= MOST_READ)
    return None if _is_stale(output, stats) else stats
