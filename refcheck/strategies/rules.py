"""The strategies that come with refcheck, but for Auto."""

import itertools
import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any

import numpy as np

from refcheck.arrays.reading import values_of
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import DType, is_from_ml_dtypes, is_inexact, kind_of, part_type, widened
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.strategies.pair import (
    ANY_FINITE,
    Pair,
    Source,
    Strategy,
    Verdict,
    require_strategy,
    verdict_of,
)
from refcheck.strategies.tolerance import Tolerance, require_tolerance


@dataclass(frozen=True, kw_only=True)
class Pointwise:
    """Passes when `abs(actual - expected) <= atol + rtol * abs(expected)` everywhere.

    With `round_expected`, a floating `expected` is first rounded to the type of `actual`.
    """

    rtol: float = 0
    atol: float = 0
    equal_nan: bool = False
    round_expected: bool = False

    def __post_init__(self) -> None:
        require_tolerance(self.rtol, "rtol")
        require_tolerance(self.atol, "atol", may_be_infinite=True)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        switches = [
            f", {name}=True" for name in ("equal_nan", "round_expected") if vars(self)[name]
        ]
        return f"Pointwise(rtol={float(self.rtol):g}, atol={float(self.atol):g}{''.join(switches)})"

    @cached_property
    def _tolerance(self) -> Tolerance:
        return Tolerance(
            rtol=float(self.rtol),
            atol=float(self.atol),
            equal_nan=bool(self.equal_nan),
            round_expected=self.round_expected,
        )

    def judge(self, pair: Pair) -> Verdict:
        return pair.measure(self._tolerance)


@dataclass(frozen=True)
class Exact:
    """Passes on equal values, once a floating `expected` is rounded to the type of `actual`."""

    def judge(self, pair: Pair) -> Verdict:
        return pair.measure(Tolerance(round_expected=True))


_TORCH_RTOL_ATOL = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}


@cache
def default_for(dtype: DType) -> Pointwise:
    """PyTorch's tolerance for a type. It has none for integers and float8, which are exact."""
    if not is_inexact(dtype):
        return Pointwise()
    if part_type(dtype).name not in _TORCH_RTOL_ATOL:
        return Pointwise(round_expected=True)
    rtol, atol = _TORCH_RTOL_ATOL[part_type(dtype).name]
    return Pointwise(rtol=rtol, atol=atol)


@dataclass(frozen=True)
class RMS:
    """Passes when the root mean square error, over the largest magnitude, is at most `threshold`.

    With `round_expected`, a floating `expected` is first rounded to the type of `actual`.
    """

    threshold: float
    _: KW_ONLY
    round_expected: bool = False

    def __post_init__(self) -> None:
        require_tolerance(self.threshold, "threshold")

    def __repr__(self) -> str:
        return f"RMS({float(self.threshold):g}{', round_expected=True' * self.round_expected})"

    def judge(self, pair: Pair) -> Verdict:
        threshold = float(self.threshold)
        tolerance = replace(ANY_FINITE, round_expected=self.round_expected)
        summary = pair.scan(tolerance, plain=False)
        verdict = replace(pair.verdict(summary, tolerance), zeros_pass=None)
        if not verdict.passed:
            return replace(verdict, reason="the relative RMS error is not finite")

        error = summary.rmse / summary.peak if summary.peak else 0.0
        # The quotient can underflow, so a threshold of 0 asks for the largest error instead.
        if error <= threshold and (threshold > 0 or summary.max_abs_error == 0):
            return replace(verdict, notes=(f"relative RMS error {error:.3g}",))
        # The mismatches are the elements that raise the figure past the threshold.
        verdict = pair.measure(replace(tolerance, atol=threshold * summary.peak))
        reason = f"the relative RMS error is {error:.3g}, over the threshold {threshold:g}"
        return replace(verdict, passed=False, reason=reason)


@dataclass(frozen=True, eq=False)
class TopK:
    """Passes when the flat indices pick the same scores as the expected ones: ties may swap.

    They must be distinct, and each must lie in its own of the `groups` equal parts of `scores`.
    """

    scores: Any
    groups: int = 1

    def __post_init__(self) -> None:
        view = values_of(self.scores, "TopK's scores")
        if view.device is not None:
            driver.context(view.device).synchronize()
        scores = to_numpy(view).copy()
        scores.flags.writeable = False
        object.__setattr__(self, "scores", scores)
        if not isinstance(self.groups, Integral) or self.groups < 1 or scores.size % self.groups:
            raise UsageError(f"groups={self.groups!r} must divide the {scores.size} scores evenly")

    def __repr__(self) -> str:
        return f"TopK({self.scores.size:,} scores, groups={self.groups})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TopK) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.scores.shape, self.groups))

    def _identity(self) -> tuple[Any, ...]:
        return self.groups, self.scores.shape, self.scores.dtype, self.scores.tobytes()

    def judge(self, pair: Pair) -> Verdict:
        if not pair.is_whole:
            raise UsageError("TopK needs the whole output in its order, so it cannot be wrapped")
        scores, size = self.scores.ravel(), pair.actual.size
        if kind_of(pair.dtype) != "integer":
            raise UsageError(f"TopK takes integer indices, but the output is {pair.dtype}")
        if size % self.groups:
            raise UsageError(f"TopK cannot part {size} indices into {self.groups} equal groups")
        counted = np.ones(size, bool) if pair.where is None else to_numpy(pair.where).ravel()
        part = scores.size // self.groups
        start = np.arange(self.groups).repeat(size // self.groups) * part
        actual, expected = (x.ravel().astype(np.int64) for x in (pair.actual, pair.expected))
        if np.any(counted & ((expected < start) | (expected >= start + part))):
            raise UsageError(
                "TopK's expected indices must be flat, each in its group of the scores"
            )

        inside = counted & (actual >= start) & (actual < start + part)
        repeated = inside.copy()
        repeated[np.flatnonzero(inside)[np.unique(actual[inside], return_index=True)[1]]] = False
        other_score = inside & (actual != expected)
        other_score[other_score] = scores[actual[other_score]] != scores[expected[other_score]]
        faults = {
            "outside their group": counted & ~inside,
            "repeated": repeated,
            "with another score": other_score,
        }
        reason = ", ".join(
            f"{mask.sum():,} {words}" for words, mask in faults.items() if mask.any()
        )
        wrong = np.logical_or.reduce(list(faults.values()))
        verdict = pair.accept(~wrong.reshape(pair.shape), reason and f"indices: {reason}")
        # A difference between indices means nothing.
        return (
            replace(verdict, max_abs_error=0.0, max_rel_error=0.0, rmse=0.0)
            if verdict.passed
            else verdict
        )


def _order(values: Array, axis: int, where: View | None) -> Array:
    """Ascending, with NaN last, and after that whatever lies outside the mask."""
    if is_from_ml_dtypes(values.dtype):
        # NumPy's sort misplaces NaN in these types.
        with np.errstate(invalid="ignore"):
            values = values.astype(widened(values.dtype) if values.itemsize > 1 else np.float32)
    if where is None:
        return np.argsort(values, axis)
    return np.lexsort((values, ~to_numpy(where)), axis)


@dataclass(frozen=True)
class Unordered:
    """Passes when `strategy` does once both arrays are sorted along `axis`."""

    strategy: Strategy
    axis: int = -1

    def __post_init__(self) -> None:
        require_strategy(self.strategy, "Unordered's strategy")
        if not isinstance(self.axis, Integral):
            raise UsageError(f"axis={self.axis!r} must be a whole number")

    def judge(self, pair: Pair) -> Verdict:
        rank = len(pair.shape)
        if not -max(rank, 1) <= self.axis < max(rank, 1):
            raise UsageError(f"Unordered's axis={self.axis} is not an axis of shape {pair.shape}")
        if not rank:
            return verdict_of(self.strategy, pair)

        def arranged(view: View, order: Array) -> View:
            return View.of(np.take_along_axis(to_numpy(view), order, self.axis))

        actual_order = _order(pair.actual, self.axis, pair.where)
        expected_order = _order(pair.expected, self.axis, pair.where)
        in_order = replace(
            pair,
            actual_view=arranged(View.of(pair.actual), actual_order),
            expected_view=arranged(View.of(pair.expected), expected_order),
            where=pair.where and arranged(pair.where, expected_order),
            draw=lambda whole: arranged(pair.draw(whole), expected_order),
            is_sorted=True,
        )
        verdict = verdict_of(self.strategy, in_order)
        return replace(verdict, notes=(*verdict.notes, "indices are of the sorted arrays"))


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def sample_stride(allocated: int, samples: int, fastest_extent: int) -> int:
    """A stride that divides the fastest extent would meet the same few columns in every row."""
    return next(
        stride
        for stride in itertools.count(allocated // samples)
        if _is_prime(stride) and fastest_extent % stride
    )


def sample_indices(view: View, samples: int) -> Array:
    """Flat indices in C order, ascending: a walk through memory, and always its last element."""
    axes = [axis for axis, extent in enumerate(view.shape) if extent > 1]
    axes.sort(key=lambda axis: -abs(view.strides[axis]))
    extents = [view.shape[axis] for axis in axes]
    # A narrow slice of a wide allocation would otherwise get next to no samples.
    allocated = min(max(view.span().size // view.dtype.itemsize, view.size), 4 * view.size)
    stride = sample_stride(allocated, samples, extents[-1])
    steps = np.append(np.arange(0, view.size - 1, stride), view.size - 1)
    flat = np.zeros_like(steps)
    for axis, index in zip(axes, np.unravel_index(steps, extents), strict=True):
        flat += index * math.prod(view.shape[axis + 1 :])
    flat.sort()
    return flat


class SampledSource(Source):
    """A reference that computes only the samples. They are its result."""


def _sample_of(pair: Pair, flat: Array) -> Pair:
    sample = pair.take(flat)
    if not (pair.is_whole and isinstance(pair.source, SampledSource)):
        return sample

    def draw(view: View) -> View:
        return sample.draw(view) if view.shape == pair.shape else view

    return replace(sample, draw=draw)


@dataclass(frozen=True)
class Strided:
    """Passes when `strategy` does on about `samples` elements, taken at a prime stride.

    -1, or the size or more, means every element. 0 means none, and the report warns of that.
    A reference with a parameter `sample_at` is asked for just those elements.
    """

    strategy: Strategy
    samples: int

    def __post_init__(self) -> None:
        require_strategy(self.strategy, "Strided's strategy")
        if isinstance(self.strategy, Unordered):
            raise UsageError("samples of two orders differ; give Unordered(Strided(...)) instead")
        if not isinstance(self.samples, Integral) or self.samples < -1:
            raise UsageError(f"samples={self.samples!r} must be a whole number, or -1 for all")

    def indices_in(self, output: View) -> Array | None:
        """The flat indices of the elements to compare; None for all of them."""
        if self.samples == -1 or self.samples >= output.size:
            return None
        return sample_indices(output, int(self.samples)) if self.samples else np.empty(0, np.int64)

    def judge(self, pair: Pair) -> Verdict:
        flat = self.indices_in(pair.actual_view)
        if flat is None:
            return verdict_of(self.strategy, pair)
        if not flat.size:
            return Verdict(passed=True, checked=0, saw_finite=False, zeros_pass=True)
        verdict = verdict_of(self.strategy, _sample_of(pair, flat))
        if verdict.passed and verdict.zeros_pass is None:
            # Asked later, of an array of zeros with other strides, this would be another sample.
            zeros = verdict_of(self.strategy, _sample_of(pair, flat).with_zeros())
            verdict = replace(verdict, zeros_pass=zeros.passed)
        note = f"a sample of the {pair.actual_view.size:,} elements"
        return replace(verdict, notes=(*verdict.notes, note))
