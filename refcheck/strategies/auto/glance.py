"""A lower estimate of the rounding in long sums, from one run of the reference.

It settles the common case: a right matrix product, convolution or reduction. That run carries two
changes of very different size. A strong one, to a thin share of the inputs, shows how many terms
an element has and how large they are. A faint one, to all, shows in the elements that it missed.
"""

import math
from dataclasses import dataclass

from refcheck.strategies.auto.library import Array, share
from refcheck.strategies.auto.pooling import pooled_deviation, without_unit_axes
from refcheck.strategies.auto.probe import UNIT_NOISE, Operand, Probe, Refused, scale_a_few
from refcheck.strategies.auto.terms import has_shapes_of_a_product

_STRONG, _FAINT = 2.0**-4, 2.0**-46
_BETWEEN = 2.0**-22  # of an element's size: more than this is the strong change
_MOST_FAINT = 16 * _FAINT  # of its neighbours' slope
_HITS = 2.0  # for each element, on average, if its sums run along the longest axis
_LEAST_ELEMENTS = 256  # fewer are too few to count terms by
_LEAST_SUM = 12
_SAMPLE = 16384
# An element borrows its neighbours' slope only up to this many times what it showed itself, so
# one that is truly tiny among large ones is still judged on its own scale.
_MOST_BORROWED = 512


@dataclass(frozen=True)
class Glance:
    total: Array  # each element's size, or its slope where that is known and larger
    terms: float
    in_product: float  # `terms` if the operands are two matrices, or 0
    # Whether some element got less than its neighbours' slope, which may have been bad luck.
    has_doubts: bool = False


def take_glance(probe: Probe, size: Array, seed: int = 0) -> Glance | None:
    """`size` is the magnitude of the expected values."""
    library, xp = probe.library, probe.library.xp
    arrays = [op for op in probe.operands if op.is_floating and not op.scalar_type]
    types = {operand.type_name for operand in arrays} | {probe.result_type}
    if not arrays or not types <= {"float64", "complex128"} or len(size) < _LEAST_ELEMENTS:
        return None
    longest = max(max(operand.shape, default=1) for operand in arrays)
    density = min(0.25, _HITS / (longest * len(arrays)))
    try:
        changed = probe.at({op: _changed(op, density, seed) for op in arrays}, spare=True)
    except Refused:
        return None

    def movement(places: Array) -> Array:
        return abs(library.finite_or_zero(changed[places] - probe.expected[places]))

    some = library.indices(len(size), _SAMPLE, seed=0)
    moved = movement(some)
    missed = share(moved <= _BETWEEN * size[some])
    # An element with n terms from each operand is missed with probability exp(-n * rate).
    rate = density * len(arrays)
    terms = min(max(1.0, -math.log(max(missed, 1e-9)) / rate), longest)
    has_two_matrices = sum(len(operand.shape) >= 2 for operand in arrays) == 2
    in_product = terms * (
        has_two_matrices and terms >= _LEAST_SUM and has_shapes_of_a_product(probe)
    )

    # Sums of terms of either sign are themselves a sample of how the scale varies.
    pooled = pooled_deviation(size, probe.shape) if terms >= _LEAST_SUM else None
    if pooled is None:
        return Glance(size, terms, in_product)
    # A mean is at most a root mean square, so this errs low.
    per_slope = _STRONG * math.sqrt(density)
    pooled *= min(1.0, float(library.finite_or_zero(moved / pooled[some]).mean()) / per_slope)

    (small,) = xp.where(size < pooled / _MOST_BORROWED)
    moved = movement(small)
    # In a sum that cancels almost to nothing, even the faint change is large beside the result.
    is_faint = (moved <= _BETWEEN * size[small]) | (moved <= _MOST_FAINT * pooled[small])
    shown = xp.where(is_faint, moved / _FAINT, moved / per_slope)
    most = _MOST_BORROWED * (size[small] + shown)
    has_doubts = bool((most < pooled[small]).any())
    pooled[small] = xp.minimum(pooled[small], most)
    return Glance(xp.maximum(pooled, size, out=pooled), terms, in_product, has_doubts)


def _changed(operand: Operand, density: float, seed: int) -> Array:
    values, seed = operand.wide(), 4096 * seed + operand.position
    along_a_row = operand.shape[len(without_unit_axes(operand.shape)) - 1 :]
    faint = operand.library.noise(along_a_row, seed, UNIT_NOISE * _FAINT)
    changed = operand.library.wide(values * (1 + faint))
    scale_a_few(changed, density, 1 - _STRONG, seed)
    return changed
