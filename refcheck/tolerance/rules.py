"""How each class of operation rounds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refcheck.precision import FLOAT32, Format
from refcheck.tolerance.fallback import opaque
from refcheck.tolerance.fusion import (
    applied,
    evaluated,
    finite_part,
    quotient,
    sizes_of,
    smaller_of,
)
from refcheck.tolerance.noise import (
    LONGEST_FORMULA,
    OPERATION,
    PARTIAL_SUMS,
    SERIAL,
    STORED,
    Noise,
    Ranking,
    are_short,
)
from refcheck.tolerance.sums import noisy_sum
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array, fits, is_floating, namespace, size, wide
from refcheck.tracing.operations import (
    PRODUCTS,
    STEPS,
    SUMS,
    Kind,
    Operation,
    Provenance,
    Shift,
    are_blocks_of_a_product,
)

# An absolute error is honest only if arguments are not all, or often, below the inverse of this.
ANCHOR_REACH = 256.0
# A maximum whose error is above this is a mask's sentinel: no weight would keep a digit.
_COARSEST_SHIFT = 1 / 4
# Noise in an exponent tells no more beyond this, and would soon overflow.
_LARGEST_EXPONENT = 16.0
_LONGEST_CHUNK = 256
# Of the weights in a mean that may be worked out from its far end, as Lion's are.
_LIGHTEST = 1 / 128
_ROUNDING = {*Kind} - {Kind.MOVE, Kind.EXTREME, Kind.CAST, Kind.RANKING, Kind.POOLING, *STEPS}


class Rounding(Noise):
    """The observer of a noisy run."""

    def apply(self, op: Operation) -> Any:
        self.kinds.add(op.kind)
        self.fitting.clear()
        if self.number is None or self.limits:
            op.operands = [each._replace(value=self.limited(each.value)) for each in op.operands]
        op.history.depth = max((history.depth for _, history in op.operands), default=0)
        op.history.origin = max(map(self.origin_of, op.operands), default=Provenance.INDICES)
        self.depth = max(self.depth, op.history.depth)
        if self.number is not None and self.precision.is_integral and op.kind in _ROUNDING:
            # Integer arithmetic rounds nothing, however the reference spells it.
            both = op.function(*op.given), _RULES[op.kind](self, op)
            return arrays.each(lambda y, z: namespace(y).where(y.real % 1 == 0, y, z)[()], *both)
        if self.number is not None or op.kind in (Kind.RANKING, Kind.SIGN):
            result = _RULES[op.kind](self, op)
            op.history.is_product = _is_product(op, result)
            return result
        result = op.function(*op.given)
        if op.kind in _ROUNDING:
            op.history.depth += 1
            self.working.update(map(arrays.format_in, arrays.floating(result)))
        return result


def _is_product(op: Operation, result: Any) -> bool:
    """Whether the result is a product, only moved, joined, added to or scaled as a whole."""
    operands = op.operands[1:] if op.name == "copy" else op.operands
    parts = [each for each in operands if getattr(each.value, "shape", ())]
    are, sizes = [part.history.is_product for part in parts], [size(part.value) for part in parts]
    if op.kind is Kind.MOVE and len(parts) > 1 and is_floating(result):
        is_joined = sum(sizes) == size(result)
        return is_joined and are_blocks_of_a_product([part.history for part in parts], min(sizes))
    if op.kind in (Kind.MOVE, Kind.CAST, Kind.MULTIPLY, Kind.DIVIDE):
        return are == [True]
    return op.kind in PRODUCTS or (op.kind in (Kind.ADD, Kind.SUM) and any(are))


def _move(noise: Noise, op: Operation) -> Any:
    earlier = [history for value, history in op.operands if is_floating(value)]
    op.history.is_extreme = op.kind is Kind.EXTREME or any(h.is_extreme for h in earlier)
    op.history.inherited = next((h.inherited for h in earlier if type(h.inherited) is float), None)
    if (op.name, len(op.operands)) in (("clone", 1), ("copy", 2)):
        op.history.bits = op.operands[-1].history.bits
    kept = noise.kept_in(op)
    return op.function(*(noise.constant(v, kept) if isinstance(v, float) else v for v in op.given))


def _cast(noise: Noise, op: Operation) -> Any:
    result = _move(noise, op)
    if not is_floating(result) or arrays.format_in(result).bits < noise.storage.bits:
        result = _step(noise, op)
    if is_floating(result) and arrays.format_in(result).bits < FLOAT32.bits:
        op.history.origin = Provenance.NARROW_DATA
    return result


def _step(noise: Noise, op: Operation) -> Any:
    result = op.function(*noise.loaded(op, noise.next_gain(), any_input=False))
    op.history.depth *= not noise.is_exact(op, result)
    return result


def _sign(noise: Noise, op: Operation) -> Any:
    result = op.function(*op.given) if noise.number is None else _step(noise, op)
    # The first run is most often the only one, and a gradient may lie anywhere between two sides.
    if noise.number == 0 or noise.is_gradient:
        return result
    at, xp = len(noise.signs), namespace(result)
    noise.signs.append(result.real > 0)
    if at < len(noise.edges) and noise.edges[at].shape == result.shape:
        return xp.where(noise.edges[at], xp.zeros_like(result), result)
    return result


def _rank(noise: Noise, op: Operation) -> Any:
    number, axis = noise.number, op.axis
    keys, *rest = (
        op.given if number is None else noise.loaded(op, noise.next_gain(), any_input=False)
    )
    result = op.function(keys, *rest)
    if not keys.shape or not size(keys):
        return result
    xp, several = namespace(keys), isinstance(result, tuple | list)
    indices = result[-1] if several else result
    if number and number % 2 and not op.is_stable:
        own, other = indices, op.function(_untied(noise, keys), *rest)
        indices = other[-1] if several else other
        noise.is_retied |= bool((indices != own).any())
    if op.kind is Kind.RANKING and (op.history.depth or not op.is_stable):
        flat = axis is None or indices.ndim < keys.ndim
        keys = keys.reshape(-1) if axis is None else xp.moveaxis(keys, axis, -1)
        picks = indices[..., None] if flat else xp.moveaxis(indices, axis, -1)
        noise.rankings.append(Ranking(keys, picks))
    return (result[0], indices) if several else indices


def _untied(noise: Noise, keys: Array) -> Array:
    """Keys in the same order, with ties broken by position, by its reverse, or at random."""
    places, values = arrays.positions(keys), wide(keys)
    scattered = (places + noise.next_gain()) ** 2 * noise.grid % 1
    share = {1: places / size(keys), 3: -places / size(keys)}.get(noise.number or 0, scattered)
    if not is_floating(keys):
        return values + share / 2
    gap = max(noise.arithmetic.roundoff / 64, 2.0**-46)
    return values + share * (arrays.finite_or_zero(abs(values)) * gap + FLOAT32.smallest_normal**2)


def _arithmetic(noise: Noise, op: Operation) -> Any:
    values, history = op.given, op.history
    if op.kind is Kind.MULTIPLY:
        history.factor = next((value for value in values if isinstance(value, float)), 1.0)
    exact = None if history.depth else op.function(*values)
    # A kernel may multiply by the reciprocal instead.
    inverts = op.kind is Kind.DIVIDE and bool(
        op.operands[-1].history.depth or not fits(_array(values[-1]), 1)
    )
    if exact is not None and (inverts or not noise.is_exact(op, exact)):
        exact = None
    if exact is not None and are_short(values, noise.arithmetic):
        return exact
    # A sum that happens to be exact still has terms that may cancel. A product has another form.
    exact = exact if op.kind is Kind.ADD else None

    gain, kept = noise.next_gain(), noise.kept_in(op, history.depth)
    if exact is None:
        values = [_cancelled(noise, value) for value in noise.loaded(op, gain, defers=True)]
    result = applied(op, values) if exact is None else exact
    if not is_floating(result):
        return result
    kept = noise.arithmetic if noise.is_scalar(result) else kept
    sizes, error = sizes_of(result, result), noise.operation_error(result)
    amplitude = sizes * (gain * max(error, inverts * kept.roundoff) * (exact is None))
    if op.kind is Kind.ADD and len(values) == 2:
        # In another order of work, the terms are rounded before they cancel.
        extreme = next((value for value, earlier in op.operands if earlier.is_extreme), None)
        if extreme is None and exact is None:
            error = max(error, STORED * kept.roundoff)
        elif extreme is not None and noise.number:
            history.shift = Shift(result.shape, abs(wide(extreme)) * error)
        smaller = smaller_of(*(sizes_of(value, result) for value in values))
        amplitude += smaller * (gain * error)
        sizes = sizes + smaller
        if (far := _from_the_far_end(noise, op, values, result, kept)) is not None:
            amplitude += far * gain
        if noise.number and noise.is_gradient and extreme is None:
            # A reference that normalises twice takes this error out again. A kernel does it once.
            history.inherited = error * min(arrays.typical_size(_array(v)) for v in op.given)
    elif heirs := [o for o in op.operands if o.inherited is not None]:
        shares = sum(quotient(o.inherited, sizes_of(o.value, result)) for o in heirs)
        history.inherited = finite_part(sizes * shares)
    history.depth += 1
    return evaluated(noise.moved(result, amplitude, sizes, noise.arithmetic.bits))


def _from_the_far_end(
    noise: Noise, op: Operation, terms: list[Any], result: Array, kept: Format
) -> Array | None:
    """The error of `b * m + (1 - b) * g` as `(m - g) * b + g`, which rounds at the size of `g`."""
    factors = [history.factor for _, history in op.operands]
    least = min(factors)
    if abs(sum(factors) - 1) > OPERATION * FLOAT32.roundoff or least < _LIGHTEST:
        return None
    light, heavy = (sizes_of(term, result) for term in terms[:: 1 if factors[0] == least else -1])

    def rounding(held: Format) -> Array:
        # A form that leaves the lighter term fewer than four bits is at fault.
        is_fair = least >= 16 * held.roundoff
        return light * (is_fair * PARTIAL_SUMS * held.roundoff * (1 - least) / least)

    # An addition loses no more than a whole term.
    return rounding(noise.arithmetic) * 2 + smaller_of(rounding(kept), heavy)


def _cancelled(noise: Noise, value: Any) -> Any:
    """A constant such as `1 - 0.999`, which Python worked out with far more digits."""
    is_difference = isinstance(value, float) and 0 < value < 0.5 and 1 - (1 - value) == value
    # Any constant that a run has rounded looks like one.
    if is_difference and noise.number and not fits(np.float64(value), noise.arithmetic.bits):
        return value + noise.random.uniform(-1, 1) * noise.arithmetic.roundoff
    return value


def _modulo(noise: Noise, op: Operation) -> Any:
    """A kernel may round the quotient first: harmless if that is exact, or all is whole."""
    gain, kept = noise.next_gain(), noise.kept_in(op)
    *_, dividend, divisor = values = noise.loaded(op, gain, any_input=False)
    if is_floating(dividend):
        divisor = wide(_array(divisor, dividend))
        surplus = arrays.bit_patterns(dividend / divisor) << 11 + kept.bits
        stays = (surplus == 0) | ((wide(dividend) % 1 == 0) & (divisor % 1 == 0))
        moved = noise.scaled(dividend, gain * 2 * STORED * kept.roundoff)
        values[-2] = namespace(dividend).where(stays, dividend, moved)
    result = op.function(*values)
    op.history.depth = op.history.depth + 1 if not noise.is_exact(op, result) else 0
    return result


def _function(noise: Noise, op: Operation) -> Any:
    gain, error = noise.next_gain(), OPERATION * noise.arithmetic.roundoff
    shift = op.operands[0].history.shift if op.kind is Kind.EXPONENTIAL else None
    first = next(iter(arrays.floating(op.given)), None)
    values = noise.loaded(op, gain, defers=shift is None and len(op.operands) == 1)
    if shift is not None and shift.shape == getattr(values[0], "shape", None):
        values[0], shift = _without_sentinels(values[0], shift)
    is_power = len(values) == 2 and not fits(_array(values[1]), noise.storage.bits // 4)
    for at, value in enumerate(values):
        if is_floating(value):
            # exp scales its argument first, and sin reduces it. A whole exponent stays whole.
            values[at] = noise.scaled(value, gain * error / 2)
            if at and not arrays.is_complex(value):
                values[at] = namespace(value).where(wide(value) % 1 == 0, value, values[at])
    anchor = 0.0
    if op.kind in (Kind.ANCHORED, Kind.CANCELLING) and is_floating(first):
        reached = arrays.typical_size(first, 1.0 if op.kind is Kind.ANCHORED else 0.05)
        anchor = 2 * min(1.0, ANCHOR_REACH * reached)
    # A 16-bit intrinsic is not correctly rounded.
    gain, intrinsic = noise.next_gain(), noise.storage.roundoff / 2 * bool(op.history.origin)

    def noisy(result: Array) -> Array:
        sizes = sizes_of(result, result)
        relative = max(noise.operation_error(result), intrinsic * (not noise.is_scalar(result)))
        if is_power:
            # As exp2(y * log2(x)), whose argument is rounded.
            relative = relative + abs(namespace(result).log(abs(wide(result)))) * (error / 2)
        amplitude = sizes * (gain * relative) + gain * anchor * error
        return evaluated(noise.moved(result, amplitude, sizes + amplitude, noise.arithmetic.bits))

    if op.kind is Kind.EXPONENTIAL and noise.number and noise.depth > LONGEST_FORMULA:
        # A recurrence may run in chunks, with each decay from a difference of summed exponents.
        mean = float(np.fmin(abs(arrays.sample(_array(op.given[0]))), _LARGEST_EXPONENT).mean())
        noise.exponent = max(noise.exponent, mean)
        summed = noise.exponent * min(noise.depth, _LONGEST_CHUNK) * noise.arithmetic.roundoff
        intrinsic = max(intrinsic, summed)
    op.history.depth += 1
    result = applied(op, values) if shift is None else op.function(*values)
    if is_power and is_floating(values[1]) and is_floating(result) and (result != result).any():
        # A negative base has only whole powers, which earlier noise may have left.
        whole = op.function(values[0], values[1].real.round())
        result = namespace(result).where(result != result, whole, result)
    if shift is not None and is_floating(result) and shift.shape == result.shape:
        # A kernel may shift by the log-sum-exp instead, whose rounding no division takes back.
        op.history.inherited = arrays.finite_or_zero(abs(wide(result)) * shift.error)
    return arrays.each(noisy, result)


def _without_sentinels(shifted: Array, shift: Shift) -> tuple[Array, Shift]:
    """In a row that is all masked by -1e9 or the like, the mask swallows the scores."""
    is_masked = shift.error > _COARSEST_SHIFT
    if not is_masked.any() or arrays.is_complex(shifted):
        return shifted, shift
    xp, is_noise = namespace(shifted), abs(shifted) < OPERATION * shift.error
    shifted = xp.where(is_noise, shifted.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT), shifted)
    return shifted, shift._replace(error=xp.where(is_masked, 0, shift.error))


def _ramp(noise: Noise, op: Operation) -> Any:
    result = op.function(*op.given)
    if not is_floating(result) or fits(result, arrays.format_in(result).bits // 2):
        return result
    sizes = abs(wide(result))
    amplitude = (sizes + sizes.reshape(-1)[0]) * (noise.next_gain() * STORED)
    op.history.depth += 1
    return noise.moved(result, amplitude * noise.arithmetic.roundoff, sizes, noise.arithmetic.bits)


def _product(noise: Noise, op: Operation) -> Any:
    gain, factors = noise.next_gain(), op.given[0]
    result = op.function(*noise.loaded(op, gain))
    if not is_floating(result):
        return result
    op.history.depth, length = 1, size(factors) / size(result)
    length = length if length > 1 else max(factors.shape, default=1)
    error = SERIAL * math.sqrt(length) * noise.kept_in(op, round(length)).roundoff
    return noise.scaled(result, gain * (error + noise.operation_error(result)))


def _opaque(noise: Noise, op: Operation) -> Any:
    result = op.function(*op.given)
    if not arrays.floating(op.given):
        return result
    return opaque(noise, op, result) if arrays.floating(result) else _step(noise, op)


def _array(value: Any, like: Array | None = None) -> Array:
    if arrays.is_array(value):
        return value
    return np.asarray(value) if like is None else arrays.beside(like, value)


_RULES: dict[Kind, Callable[[Noise, Operation], Any]] = {
    **dict.fromkeys((Kind.MOVE, Kind.EXTREME), _move),
    **dict.fromkeys((Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE), _arithmetic),
    **dict.fromkeys((Kind.EXPONENTIAL, Kind.FUNCTION, Kind.ANCHORED, Kind.CANCELLING), _function),
    **dict.fromkeys(SUMS, noisy_sum),
    Kind.CAST: _cast,
    Kind.STEP: _step,
    Kind.SIGN: _sign,
    **dict.fromkeys((Kind.RANKING, Kind.POOLING), _rank),
    Kind.MODULO: _modulo,
    Kind.RAMP: _ramp,
    Kind.PRODUCT: _product,
    **dict.fromkeys((Kind.OPAQUE, Kind.RESAMPLING), _opaque),
}
