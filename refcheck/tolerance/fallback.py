"""Work that cannot be traced, one operation or a whole reference, errs at both of its ends."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcheck.precision import FLOAT32, Format
from refcheck.tolerance.noise import LONGEST_FORMULA, OPERATION, SERIAL, STORED, Noise, are_short
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array, each, floating, is_floating, namespace, size, wide
from refcheck.tracing.operations import Kind, Operation


def opaque(noise: Noise, op: Operation, result: Any) -> Any:
    given, kept, length = op.given, noise.kept_in(op), 1.0
    if all(is_selection(y, floating(given)) for y in floating(result)):
        return result
    is_many = min(map(size, floating(result))) > LONGEST_FORMULA
    if is_many and not op.history.depth and noise.is_exact(op, result) and are_short(given, kept):
        return result
    # It may insist on its operands, as on a probability or a definite matrix.
    with contextlib.suppress(Exception):
        length = spread_of(op.function, given, result)
        # A rounded coordinate moves a weight by as many roundoffs as its axis is long.
        sides = max(max(v.shape[-2:], default=1) for v in floating([*given, *floating(result)]))
        spread, gain = (sides**2, OPERATION) if op.kind is Kind.RESAMPLING else (length, 1.0)
        result = op.function(*each(lambda v: perturbed(noise, v, spread, kept, gain), given))
    op.history.depth = 1
    return each(lambda y: perturbed(noise, y, length, kept), result)


def perturbed(noise: Noise, array: Array, length: float, kept: Format, gain: float = 1) -> Array:
    """By the error of a sum of `length` terms. Work that mixes elements is accurate in norm."""
    error = (
        noise.operation_error(array) + SERIAL * length**0.5 * noise.precision.accumulator.roundoff
    )
    error += STORED * kept.roundoff * (kept.bits < noise.arithmetic.bits)
    gain, sizes = gain * noise.next_gain(), abs(wide(array))
    if length > 2:
        sizes = sizes.clip(min=3 * arrays.typical_size(array, 0.1)) * (sizes > 0)
    scattered = (arrays.positions(array) + 1 + noise.grid) ** 2
    return noise.moved(array, sizes * (gain * error), scattered, 52)


def nudged(noise: Noise, array: Array) -> Array:
    """An input to a discrete result. Round numbers and ties are there by design."""
    noise.grid = random.Random(noise.number).random()
    moved = noise.scaled(array, OPERATION * noise.arithmetic.roundoff)
    is_round = arrays.bit_patterns(array.real) << 11 + FLOAT32.bits // 2 == 0
    return namespace(array).where(is_round, array, moved)


def spread_of(function: Callable[..., Any], values: Sequence[Array], base: Any) -> float:
    """How many operand elements one result depends on, from the share that a few of them reach."""
    results, given = floating(base), floating(values)
    if not results or not given:
        return 0.0
    longest = max(max(value.shape, default=1) for value in given)
    longest = max(longest, max(map(size, given)) / min(map(size, results)))
    density, rng = min(4 / longest, 0.5), np.random.default_rng(0)

    def changed(value: Array) -> Array:
        factors = np.where(rng.random(value.shape, np.float32) < density, 1 - 2.0**-7, 1)
        return arrays.cast(value * arrays.beside(value, factors), arrays.type_name(value))

    shares: list[float] = []
    other = function(*(changed(value) if is_floating(value) else value for value in values))
    each(lambda y, z: shares.append(int((y != z).sum()) / size(y)), base, other)
    # With few results to count, luck decides.
    if max(shares) == 1 or (not max(shares) and min(map(size, results)) * density < 1):
        return longest
    return min(-math.log1p(-max(shares)) / density, longest)


def is_selection(result: Array, operands: Sequence[Array]) -> bool:
    """Whether a sample of the result holds only zeros and operands' values, of either sign."""
    missing = abs(arrays.sample(result, 256))
    missing = missing[(missing > 0) & np.isfinite(missing)]
    if not len(missing) or arrays.format_in(result).bits < FLOAT32.bits:
        return False
    for operand in operands:
        sizes = abs(wide(operand)).reshape(-1)
        xp, wanted = namespace(sizes), arrays.beside(sizes, np.sort(missing))
        if len(missing):
            found = wanted[xp.searchsorted(wanted, sizes).clip(max=len(missing) - 1)] == sizes
            missing = missing[~np.isin(missing, arrays.to_host(sizes[found]))]
    return not len(missing)
