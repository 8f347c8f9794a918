"""How many terms meet in each element.

A thin random share of an operand is changed, thinner each time. An element that sums n of its
numbers goes on noticing until the share falls to about 1 / n.
"""

import math
from dataclasses import dataclass

import numpy as np

from refcheck.strategies.auto.library import Array, share
from refcheck.strategies.auto.pooling import without_unit_axes
from refcheck.strategies.auto.probe import Operand, Probe, scale_a_few
from refcheck.strategies.auto.site import DOUBLE, Site

_THINNING = 3.0
# With few elements, or few separate sums, to average over, the count is repeated.
_FEW_ELEMENTS, _FEW_GROUPS, _REPEATS = 256, 16, 4
_TILE = 64  # the least output of a tensor core
_LEAST_PRODUCT = 8  # and the shortest sum


@dataclass(frozen=True)
class Terms:
    count: Array  # the length of each element's longest chain of additions
    in_product: float  # the length of the sum, if the output may be a matrix product; or 0
    longest_run: float  # the typical count, capped by the longest axis
    sizes: np.ndarray  # a sample of single terms, each relative to its element
    transformed: bool  # whether it may be a convolution by Winograd's method
    repetitive: bool  # whether equal terms make each addition err the same way

    def share_below(self, roundoff: float) -> float:
        """The share of the terms that a running sum of this precision swallows whole."""
        return max(int((self.sizes < roundoff).sum()) - 1, 0) / max(len(self.sizes), 1)


def count_terms(site: Site, running: Array, narrow_operands: bool) -> Terms:
    xp = site.probe.library.xp
    most = second = xp.ones_like(running)
    typical = [1.0, 1.0]
    sizes: list[np.ndarray] = [np.empty(0)]
    for operand in site.point:
        if operand.size > 1:
            count, usual = _count_for(site, operand, running, sizes)
            second = xp.maximum(second, xp.minimum(most, count))
            most = xp.maximum(most, count)
            typical.append(usual)
    *_, second_typical, most_typical = sorted(typical)
    is_tile = len(running) >= _TILE
    is_product = is_tile and second_typical >= _LEAST_PRODUCT
    if is_product:
        # Where two layers follow each other, every weight of the first reaches each element, but
        # not through one chain of additions. The other operands show the chain's length.
        most = xp.minimum(most, 4 * second)
        most_typical = min(most_typical, 4 * second_typical)
    longest = max(max(operand.shape, default=1) for operand in site.point)
    # With one operand, x @ x.T is the product in question; only a narrow x reaches a tensor core.
    in_product = second_typical if is_product else min(most_typical, longest) * narrow_operands
    return Terms(
        count=most,
        in_product=in_product * (is_tile and has_shapes_of_a_product(site.probe)),
        longest_run=min(most_typical, longest),
        sizes=np.concatenate(sizes),
        transformed=is_product and _may_be_winograd(site),
        repetitive=any(map(_is_repetitive, site.point)),
    )


def has_shapes_of_a_product(probe: Probe) -> bool:
    """False for a vector of sums, and for a norm, whose matrices all have one oblong shape."""
    if len(probe.shape) < 2:
        return False
    shapes = {operand.shape for operand in probe.operands if len(operand.shape) >= 2}
    *_, rows, columns = without_unit_axes(probe.shape)
    return shapes != {probe.shape} or rows == columns


def _count_for(
    site: Site, operand: Operand, running: Array, sizes: list[np.ndarray]
) -> tuple[Array, float]:
    """How many numbers of `operand` reach each element, and a typical one. Adds to `sizes`."""
    xp = site.probe.library.xp
    noticed = _levels_noticed(site, operand, running, 0, sizes)
    usual = _usual(noticed)
    if len(running) < _FEW_ELEMENTS or operand.size < _FEW_GROUPS * _THINNING**usual:
        for repeat in range(1, _REPEATS):
            noticed += _levels_noticed(site, operand, running, repeat, sizes)
        noticed /= _REPEATS
        usual = _usual(noticed)
    count = xp.clip(_THINNING ** xp.clip(noticed, usual, None), 1, operand.size)
    return count, min(_THINNING**usual, operand.size)


def _usual(noticed: Array) -> float:
    """The mean, without the elements that an activation or a mask has switched off."""
    reached = noticed > 0
    return float(noticed[reached].mean() if share(reached) > 0.4 else noticed.mean())


def _levels_noticed(
    site: Site, operand: Operand, running: Array, repeat: int, sizes: list[np.ndarray]
) -> Array:
    """How many ever thinner changes of `operand` each element notices."""
    library = site.probe.library
    nudge = 2.0**-6 if site.scale is DOUBLE else 0.25
    noise = 64 * DOUBLE.roundoff * running
    noticed = library.xp.zeros_like(running)
    counting = previous = running >= 0
    for level in range(1, math.ceil(math.log(operand.size, _THINNING)) + 2):
        seed = (operand.position * _REPEATS + repeat) * 64 + level
        thin = operand.library.copy(site.point[operand])
        scale_a_few(thin, _THINNING**-level, 1 - nudge, seed)
        change = abs(site.change({operand: thin}))
        hit = change > noise
        counting = counting & (hit | previous)  # after two misses in a row, a hit is luck
        previous = hit
        if not bool(counting.any()):
            break
        noticed += hit & counting
        if share(hit) < 0.8 or len(running) == 1:  # by now a hit is mostly a single term
            relative = library.sample(change, 1024) / library.sample(running, 1024) / nudge
            sizes.append(relative[library.sample(hit, 1024)])
    return noticed


def _may_be_winograd(site: Site) -> bool:
    """Whether images meet small square filters, with channels first or last."""
    shapes = [site.probe.shape, *(operand.shape for operand in site.point)]
    stacks = [shape for shape in shapes if len(shape) >= 4]
    windows = {window for shape in stacks for window in (shape[-2:], shape[-3:-1])}
    return len(stacks) >= 3 and not windows.isdisjoint({(3, 3), (5, 5)})


def _is_repetitive(operand: Operand) -> bool:
    """Whether `operand` repeats a few values that are too long to add up exactly."""
    if operand.size < 64 or not operand.is_floating:
        return False
    values = np.unique(abs(operand.library.sample(operand.wide(), 256)))
    significands, _ = np.frexp(values[np.isfinite(values)])
    return len(values) <= 8 and bool((significands * 2**8 % 1).any())
