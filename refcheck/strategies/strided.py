"""A strategy applied to a sample."""

import itertools
import math
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from refcheck.arrays.view import Array, View
from refcheck.errors import UsageError
from refcheck.strategies.pair import Pair
from refcheck.strategies.protocol import Strategy, Verdict, require_strategy, verdict_of
from refcheck.strategies.source import Source
from refcheck.strategies.unordered import Unordered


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
