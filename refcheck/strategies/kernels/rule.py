"""The one definition of "close".

As written here it runs on NumPy arrays. intrinsics.py compiles the same functions for single
elements, on the CPU and the GPU, so they branch on no value. The `mode` of each call is a constant,
so that a kernel holds only the code that it needs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refcheck.strategies.kernels.operands import Rule

# Values may be NaN or infinite.
SPECIAL = 1
# Their difference may overflow.
HUGE = 2
# Any rule, a bound for each element, and 64-bit integers; without it, only rtol and atol.
GENERAL = 4
COMPLEX = 8
# A division costs more than a branch around it.
FEW_DIVISIONS = 16
# For any rule and any values.
CAREFUL = SPECIAL | HUGE | GENERAL

_INF = math.inf
_EXPONENT_BITS = 0x7FF << 52
_NAN_BITS = 0x7FF8 << 48

# Mismatches, the maxima in the order of their columns, and the sum of squares.
Tally = tuple[int, int, int, int, int, int, int, int, float]
EMPTY_TALLY = (0, 0, 0, 0, 0, 0, 0, -1, 0.0)

# What intrinsics.py replaces. A value is an array here, and a scalar there.
select: Callable[..., Any] = np.where
larger, product, sqrt, sum_in_any_order = np.maximum, np.multiply, np.sqrt, np.add


def bits_of(value: Any) -> Any:
    """Non-negative floats order as their bits do, NaN last. So a maximum of bits keeps NaN."""
    return np.asarray(value).view(np.int64)


def from_bits(bits: Any) -> Any:
    return np.asarray(bits).view(np.float64)


def _rounded(value: Any, rule: Rule) -> Any:
    # Adding and taking off a number with a large enough exponent drops the surplus bits.
    exponent = from_bits(bits_of(value) & _EXPONENT_BITS)
    exponent = select(exponent < rule.smallest_normal, rule.smallest_normal, exponent)
    shift = select(exponent < 2.0**512, exponent, 0.0) * rule.round_shift
    near = (value + shift) - shift
    past = select(value < 0, -rule.past_largest, rule.past_largest)
    return select((abs(near) > rule.largest) & (abs(value) < _INF), past, near)


def _modulus(x: Any, y: Any) -> Any:
    size = abs(x) + abs(y)
    scale = select(size > 2.0**400, 2.0**-600, select(size < 2.0**-400, 2.0**600, 1.0))
    x, y = x * scale, y * scale
    return sqrt(product(x, x) + product(y, y)) / scale


def _within(error: float, allowed: float, rule: Rule) -> Any:
    return (error < allowed) | ((error == allowed) & (rule.strict == 0))


def assess(mode: int, rule: Rule, actual: Any, expected: Any, bound: Any) -> Any:
    """Judge one element, loaded as two floats.

    Returns whether it passes and whether a zero would, the error, the size of `expected`, what
    was allowed, the larger size of the two, and the unit in which those four are given.
    """
    a, a2 = actual
    e, e2 = expected
    if mode & GENERAL:
        e = _rounded(e, rule)
        if mode & COMPLEX:
            e2 = _rounded(e2, rule)

    same = (a == e) & (a2 == e2)
    if mode & SPECIAL:
        same |= (rule.equal_nan != 0) & ((a != a) | (a2 != a2)) & ((e != e) | (e2 != e2))

    atol: Any = rule.atol
    unit: Any = 1.0
    if mode & HUGE:
        huge = abs(a) + abs(e) + abs(a2) + abs(e2) > 2.0**1020
        unit, shrink = select(huge, 4.0, 1.0), select(huge, 0.25, 1.0)
        a, a2, e, e2 = a * shrink, a2 * shrink, e * shrink, e2 * shrink
        atol, bound = atol * shrink, bound * shrink

    if mode & COMPLEX:
        error, size, actual_size = _modulus(a - e, a2 - e2), _modulus(e, e2), _modulus(a, a2)
    elif mode & GENERAL:
        error, size, actual_size = abs((a - e) + (a2 - e2)), abs(e), abs(a)
    else:
        error, size, actual_size = abs(a - e), abs(e), abs(a)

    allowed = atol + product(rule.rtol, size)
    if mode & GENERAL:
        allowed += bound
        zero_passes = _within(size, allowed, rule)
        allowed += product(rule.actual_rtol, actual_size)
        passes = _within(error, allowed, rule)
    else:
        zero_passes = size <= allowed
        passes = error <= allowed
    if mode & COMPLEX and rule.by_part != 0:
        real = atol + product(rule.rtol, abs(e)) + product(rule.actual_rtol, abs(a))
        imaginary = atol + product(rule.rtol, abs(e2)) + product(rule.actual_rtol, abs(a2))
        passes = _within(abs(a - e), real, rule) & _within(abs(a2 - e2), imaginary, rule)

    # Only a finite error can be within a bound, however wide that is.
    passes &= error < _INF
    if mode & SPECIAL:
        passes |= same
        zero_passes &= size < _INF
        error = select(same, 0.0, error)
    peak = select(actual_size > size, actual_size, size)
    return passes, zero_passes, error, size, allowed, peak, unit


def _rank(mode: int, size: float) -> Any:
    """Bits that order as the sizes do. A NaN's own will not serve: a GPU's `abs` keeps its sign."""
    return select(size != size, _NAN_BITS, bits_of(size)) if mode & SPECIAL else bits_of(size)


def _relative_record(tally: Tally, size: float) -> Any:
    """An error up to this sets no new largest relative error. The margin covers the rounding."""
    return from_bits(tally[2]) * (1 - 2.0**-40) * size


def absorb(mode: int, rule: Rule, tally: Tally, assessed: Any, bounded: bool, counts: Any) -> Any:
    """The tally with one more element, and that element's severity: -1 if it passes."""
    mismatches, max_error, max_relative, max_ratio, peak, finite, zero_fails, worst, squares = tally
    passes, zero_passes, error, size, allowed, larger_size, unit = assessed
    is_finite = size < _INF if mode & SPECIAL else True

    severity = _rank(mode, error * unit)
    max_error = larger(max_error, severity)
    no_record = (error <= _relative_record(tally, size)) | (max_relative == _NAN_BITS)
    if not (mode & FEW_DIVISIONS and no_record):
        # As in NumPy, an expected zero has no relative error. An error of NaN still shows.
        relative = error / select(size > 0, size, _INF)
        max_relative = larger(max_relative, _rank(mode, relative))

    scaled = error * unit
    if mode & GENERAL:
        scaled = error * rule.scale * unit
        peak = larger(peak, bits_of(select(is_finite, larger_size * unit, 0.0)))
        ratio = _rank(mode, abs(error / select(is_finite & (error != 0), allowed, 1.0)))
        max_ratio = larger(max_ratio, ratio)
        severity = select(bounded, ratio, severity)
    squares = sum_in_any_order(squares, scaled * scaled)

    severity = select(passes, -1, severity)
    tally = (
        mismatches + (passes ^ True),
        max_error,
        max_relative,
        max_ratio,
        peak,
        finite | (is_finite & counts),
        zero_fails | (zero_passes ^ True),
        larger(worst, severity),
        squares,
    )
    return tally, severity


def is_calm(tally: Tally) -> Any:
    """No mismatch, a finite maximum and both flags set: a routine element adds only its square."""
    return (tally[0] == 0) & (from_bits(tally[1]) < _INF) & (tally[5] & tally[6] != 0)


def screen(rule: Rule, tally: Tally, actual: Any, expected: Any) -> Any:
    """Whether an element passes a plain rule and sets no record in a calm tally; and its error.

    Most do, and this takes a third of the work of `assess` and `absorb`.
    """
    _, _, error, size, limit, _, _ = assess(0, rule, actual, expected, 0.0)
    max_error, no_record = from_bits(tally[1]), _relative_record(tally, size)
    return (error <= limit) & (error <= max_error) & (error <= no_record), error


def with_squares(tally: Tally, squares: float) -> Tally:
    t = tally
    return t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], squares


def joined(a: Tally, b: Tally) -> Tally:
    return (
        a[0] + b[0],
        larger(a[1], b[1]),
        larger(a[2], b[2]),
        larger(a[3], b[3]),
        larger(a[4], b[4]),
        a[5] | b[5],
        a[6] | b[6],
        larger(a[7], b[7]),
        a[8] + b[8],
    )
