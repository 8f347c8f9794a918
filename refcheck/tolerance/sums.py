"""How a sum rounds, in any order of its terms: along an axis, scattered, or in a product."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcheck.precision import BFLOAT16, FLOAT32, TF32, Format
from refcheck.tolerance.fusion import Deferred, evaluated, nonzero, pays_for, sizes_of
from refcheck.tolerance.noise import (
    LONGEST_FORMULA,
    OPERATION,
    PARTIAL_SUMS,
    SERIAL,
    Noise,
    are_short,
)
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array, each, fits, floating, size, wide
from refcheck.tracing.operations import PRODUCTS, Kind, Operation, Provenance

WINOGRAD = 16.0
# Errors that all lean one way, in roundoffs for each term.
TRUNCATED = 1 / 4
SWALLOWED = 1 / 8
# Split-K gives each part at least this many terms.
SHORTEST_SPLIT = 128
# In later runs, and in the first.
_DROWNED = 1 / 32, 1 / 4


def noisy_sum(noise: Noise, op: Operation) -> Any:
    f, given, history = op.function, op.given, op.history
    is_product, accumulator = op.kind in PRODUCTS and len(given) > 1, noise.precision.accumulator
    governed = _switches_for(noise, op.kind) if is_product else {}
    # What follows a product under autocast runs in its type too.
    noise.storage = governed.get("autocast", noise.storage)
    history.origin = Provenance.NARROW_DATA if is_product else history.origin
    values = noise.loaded(op, noise.next_gain())
    for at, operand in enumerate(op.operands):
        if operand.inherited is not None:
            # A kernel may swap the two sums. The first one's errors are then not the same.
            sizes = sizes_of(values[at], values[at])
            amplitude = nonzero(sizes) * operand.inherited * noise.next_gain()
            values[at] = noise.moved(values[at], amplitude, sizes, 52)
    result = f(*values)
    if not floating(result):
        return result
    cut = governed.get("operands") or noise.kept_in(op)
    divides = op.kind is Kind.MEAN and (size(given[0]) // size(result)).bit_count() > 1
    if not (divides or history.depth) and noise.is_exact(op, result):
        totals = floating(f(*map(abs, given)))
        if are_short(totals, noise.arithmetic) and all(fits(v, cut.bits) for v in floating(given)):
            return result

    history.depth = 1
    squares, counts = _squares_and_counts(op.kind, f, values, result)
    partial = f(_part_of(noise, values[0]), *values[1:]) if noise.number else result
    truncated = is_product * (accumulator == FLOAT32) * TRUNCATED
    # Wide operands reach the tensor cores in three parts, if at all.
    truncated /= 1 if min(noise.narrowest_input.bits, cut.bits) < FLOAT32.bits else 4
    has_filters = (
        is_product and accumulator.bits >= FLOAT32.bits and any(map(_is_filter, noise.shapes))
    )
    serial, leaning = SERIAL * (WINOGRAD if has_filters else 1), noise.random.choice([-1, 1])
    gain = noise.next_gain()

    def noisy(y: Array, square: Array, count: Array, part: Array) -> Array:
        xp, longest = arrays.namespace(y), _longest(op, y, count)
        is_single = arrays.type_name(square) == "float32" and not arrays.is_complex(y)
        # Later runs look at these values.
        if pays_for(y) and not noise.number and op.kind is not Kind.CONVOLUTION:
            sizes: Any = Deferred("abs", y)
            reach: Any = Deferred("fmax", sizes, Deferred("sqrt", square))
        else:
            sizes = abs(arrays.cast(y, "float32") if is_single else wide(y))
            reach = xp.maximum(xp.sqrt(evaluated(square)), sizes)
        if part is not y:
            reach = xp.maximum(reach, abs(wide(part)))
        roundoff = max(accumulator.roundoff, min(arrays.format_in(y).roundoff, FLOAT32.roundoff))
        # Beside the rounding of a narrow type, a short sum's is not worth a look at its terms.
        drowned = _DROWNED[not noise.number] * cut.roundoff * (cut.bits < FLOAT32.bits)
        is_drowned = longest * roundoff < drowned
        stagnation = 0.0 if is_drowned else _stagnation(given, longest * roundoff, accumulator)
        bias = count * roundoff * (truncated + stagnation)
        relative = bias + serial * count**0.5 * roundoff + noise.operation_error(y)
        if cut.bits < noise.arithmetic.bits:
            # A few terms may be added in the storage type, as the operations of a formula are.
            # Not those of a scalar, such as a loss: their number is the test's, and will grow.
            few = (count > PARTIAL_SUMS**2) * (count <= LONGEST_FORMULA)
            few = few * (not is_product and size(y) > 1)
            # TF32 operands may be chopped, and Winograd's transformed ones are rounded.
            stored = PARTIAL_SUMS * (1 + (has_filters or cut == TF32))
            relative += (stored + few * (count**0.5 - stored)) * cut.roundoff
            bias += PARTIAL_SUMS * cut.roundoff * (cut == TF32)
        if "reduction" in governed:
            splits = min(longest // SHORTEST_SPLIT, LONGEST_FORMULA)
            relative += math.sqrt(splits) * governed["reduction"].roundoff
        if not is_product:
            relative, bias = relative * (count > 1), bias * (count > 1)
        amplitude = reach * (gain * relative)
        if op.kind is Kind.CONVOLUTION:
            # By an FFT, or in tiles, an element shares its neighbours' errors.
            shared = arrays.typical_size(reach) * math.sqrt(longest) * noise.arithmetic.roundoff
            amplitude = amplitude.clip(min=OPERATION * shared / 2)
        if is_product and noise.is_later:
            amplitude = evaluated(amplitude)
            history.inherited = arrays.typical_size(amplitude, 0.25)
        if noise.number and noise.number % 2:
            # A bias is shared by all elements, so later sums do not average it out.
            amplitude = (amplitude - sizes * bias).clip(min=0)
            y = arrays.cast(y * (1 + leaning * bias), arrays.type_name(y))
        source = abs(wide(y)) + amplitude if noise.number else y.real
        # Sums that would be stored alike must err apart too, or no run would reorder them.
        return noise.moved(y, amplitude, source, (noise.storage.bits + noise.arithmetic.bits) // 2)

    return each(noisy, result, squares, counts, partial)


def _longest(op: Operation, result: Array, count: Array) -> float:
    if op.name == "sum" and arrays.is_queued(result):
        return size(op.given[0]) / size(result)
    return count if isinstance(count, float) else float(count.max())


def _is_filter(shape: tuple[int, ...]) -> bool:
    """Whether Winograd's algorithm takes weights of this shape."""
    return len(shape) >= 4 and bool({shape[:2], shape[1:3], shape[-2:]} & {(3, 3), (5, 5)})


def _switches_for(noise: Noise, kind: Kind) -> dict[str, Format]:
    operation = "convolution" if kind is Kind.CONVOLUTION else "matmul"
    switches = [switch for switch in noise.precision.switches if switch.operation == operation]
    noise.switches.update(switches)
    governed = {switch.governs: switch.format for switch in switches}
    if "autocast" in governed:
        governed.pop("operands", None)
    return governed


def _part_of(noise: Noise, value: Array) -> Array:
    """The terms so far, or those of one thread: their sum can be far above the total."""
    if not value.shape:
        return value
    axis, share = noise.random.randrange(value.ndim), noise.random.uniform(0, 1.5)
    index = np.arange(value.shape[axis]).reshape(-1, *[1] * (value.ndim - axis - 1))
    return value * arrays.beside(value, index < len(index) * share if share < 1 else index % 2 == 0)


def _squares_and_counts(
    kind: Kind, f: Callable[..., Any], values: Sequence[Array], result: Any
) -> tuple[Any, Any]:
    """For each sum, the sum of its terms' squares and the number of its terms."""

    def sums(transform: Callable[[Array], Array]) -> Any:
        return each(lambda y: wide(arrays.finite_or_zero(abs(y))), f(*map(transform, values)))

    def squared(value: Array, name: str = "float64") -> Array:
        value = arrays.cast(abs(value) if arrays.is_complex(value) else value, name)
        return value * value

    def counted(value: Array) -> Array:
        return evaluated(nonzero(value))

    if kind is Kind.MATMUL:
        length = float(values[0].shape[-1] if values[0].shape else 1)
        if pays_for(result):
            return Deferred("finite", f(*map(squared, values))), length
        if not arrays.is_queued(result):
            # Half the cost, unless the squares leave float32's range.
            squares = f(*(squared(value, "float32") for value in values))
            if 2.0**-100 < float(squares.min()) <= float(squares.max()) < math.inf:
                return squares, length
        return sums(squared), length
    if kind is Kind.MEAN:
        count = size(values[0]) / size(result)
        return sums(squared) / count, count
    return sums(squared), sums(counted)


def _stagnation(operands: Sequence[Array], reach: float, accumulator: Format) -> float:
    """The bias of each term in a serial sum: equal terms round alike, and tiny ones are lost.

    `reach` is half the sum's last place, as a share of the mean term.
    """
    repeats, terms = 1.0, np.ones(1024)
    for number, operand in enumerate(floating(operands)[:2]):
        flat = np.random.default_rng(number).integers(size(operand), size=len(terms))
        steps = np.cumprod([1, *operand.shape[:0:-1]])[[n > 1 for n in operand.shape[::-1]] or [0]]
        near = arrays.take(operand, (flat + np.r_[0, steps][:, None]) % size(operand))
        terms *= abs(near[0])
        near = near[:, near[0] != 0]
        repeats *= (near[1:] == near[0]).mean(1).max(initial=0) if near.size else 0
    terms = terms[(terms > 0) & np.isfinite(terms)]
    swallowed = SWALLOWED * float(np.mean(terms < reach * terms.mean())) if len(terms) else 0.0
    if swallowed and accumulator.bits >= FLOAT32.bits:
        # One accumulator for millions of varied terms can lose percents, and is then simply wrong.
        swallowed = min(swallowed, BFLOAT16.roundoff / reach)
    return max(math.sqrt(repeats) / 2, swallowed)
