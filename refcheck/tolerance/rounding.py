"""One run of the reference with exaggerated rounding errors: a rule for each class of operation."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refcheck.precision import FLOAT32, TF32, Format, Precision, Switch, narrowest
from refcheck.tolerance import arrays
from refcheck.tolerance.arrays import Array, fits, is_floating, namespace, size, wide
from refcheck.tolerance.operations import Kind

# Amplitudes, in roundoffs. docs/auto.md gives the reason for each.
STORED = 1.5
OPERATION = 5.0
SERIAL = 1.5  # times the root of a sum's length
PARTIAL_SUMS = 2.0
WINOGRAD = 8.0
# Errors that all lean one way, in roundoffs for each term of a sum.
TRUNCATED = 1 / 4
SWALLOWED = 1 / 8
# A value that has been through more operations in a row than this is an accumulator.
LONGEST_FORMULA = 32
# exp(x) - 1 may stand for expm1 unless every argument is below the inverse of this.
ANCHOR_REACH = 256.0


@dataclass(eq=False)
class History:
    """What is known of how an array was computed. Its views share it."""

    # Operations that rounded, since the inputs or the last sum.
    depth: int = 0
    is_extreme: bool = False
    # The error of the matrix product that it is a multiple of: a number, or one for each element.
    inherited: Array | None = None


class Operand(NamedTuple):
    value: Array | float
    history: History


@dataclass(frozen=True)
class Ranking:
    """A call of argmax, argsort or the like, with the ranked axis last."""

    keys: Array
    indices: Array


# The operation, with other values in place of its operands. It changes none of them.
Function = Callable[..., Any]


def each(function: Callable[..., Array], result: Any, *others: Any) -> Any:
    """Apply a function to the floating arrays of a result, which may be several."""
    if isinstance(result, tuple | list):
        mapped = [each(function, *group) for group in zip(result, *others, strict=True)]
        return getattr(result, "_make", type(result))(mapped)
    return function(result, *others) if is_floating(result) else result


def floating(result: Any) -> list[Array]:
    return list(filter(is_floating, result if isinstance(result, tuple | list) else [result]))


def spread_of(function: Function, values: Sequence[Array], base: Any) -> float:
    """How many operand elements one result depends on, from the share that a few of them reach."""
    results, given = floating(base), floating(values)
    if not results or not given:
        return 0.0
    longest = max(max(value.shape, default=1) for value in given)
    longest = max(longest, max(map(size, given)) / min(map(size, results)))
    density, rng = min(4 / longest, 0.5), np.random.default_rng(0)

    def nudged(value: Array) -> Array:
        factors = np.where(rng.random(value.shape, np.float32) < density, 1 - 2.0**-7, 1)
        return arrays.cast(value * arrays.beside(value, factors), arrays.type_name(value))

    shares: list[float] = []
    changed = function(*(nudged(value) if is_floating(value) else value for value in values))
    each(lambda y, z: shares.append(int((y != z).sum()) / size(y)), base, changed)
    # With few results to count, luck decides.
    if max(shares) == 1 or (not max(shares) and min(map(size, results)) * density < 1):
        return longest
    return min(-math.log1p(-max(shares)) / density, longest)


@dataclass(eq=False)
class Rounding:
    """`precision` is None for a run with no noise, which shows that tracing changes nothing."""

    precision: Precision | None
    number: int = 0
    # Whether some input has the shape of a filter that Winograd's algorithm takes.
    has_filters: bool = False
    has_narrow_inputs: bool = False
    # What the run met.
    kinds: set[Kind] = field(default_factory=set)
    switches: set[Switch] = field(default_factory=set)
    rankings: list[Ranking] = field(default_factory=list)
    escaped: bool = False
    # The types in which the reference itself does arithmetic.
    working: set[Format] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._random = random.Random(self.number)
        self._p = self.precision or Precision(FLOAT32, FLOAT32, FLOAT32)
        self._storage = self._p.storage

    def apply(
        self, kind: Kind, function: Function, operands: Sequence[Operand], **details: Any
    ) -> tuple[Any, History]:
        """The operation's result, and its history."""
        self.kinds.add(kind)
        if self.precision is None and kind is not Kind.RANKING:
            return function(*(operand.value for operand in operands)), History()
        depth = max((operand.history.depth for operand in operands), default=0)
        history = History(depth)
        with np.errstate(all="ignore"):
            return _RULES[kind](self, kind, function, operands, history, **details), history

    # Noise

    def _signed(self, amplitude: Array, source: Array, bits: int) -> Array:
        """Signs from rounding `source` on a random grid, so that equal values err alike."""
        pattern = arrays.bit_patterns(source * (1 + self._grid)) << 11 + min(bits, 52)
        xp = namespace(pattern)
        return xp.copysign(amplitude, pattern.view(xp.float64))

    def _next_grid(self) -> float:
        """Begin a new operation. Returns its gain, which keeps equal errors from cancelling."""
        self._grid = self._random.random()
        return self._random.uniform(0.75, 1.25) if self.number else 1.0

    def moved(self, array: Array, amplitude: Array, source: Array, bits: int) -> Array:
        amplitude = arrays.finite_or_zero(amplitude)
        noise = self._signed(amplitude, source, bits)
        if arrays.is_complex(array):
            noise = noise + 1j * self._signed(amplitude, source * math.pi, bits)
        noise += array
        return arrays.cast(noise, arrays.type_name(array))

    def scaled(self, array: Array, relative: float, *, by_value: bool = True) -> Array:
        """Each element off by the same share of itself, one way or the other."""
        sizes = abs(wide(array))
        if by_value:
            return self.moved(array, sizes * relative, sizes, self._p.arithmetic.bits)
        scattered = (arrays.positions(array) + 1 + self._next_grid() * self._grid) ** 2
        return self.moved(array, sizes * relative, scattered, 52)

    def _rounded_to(self, target: Format, array: Array, gain: float) -> Array:
        sizes = abs(wide(array))
        amplitude = sizes * (gain * STORED * target.roundoff)
        if target.smallest_normal > FLOAT32.smallest_normal:
            step = 2 * target.roundoff * target.smallest_normal
            amplitude += sizes.clip(max=step)
        return self.moved(array, amplitude, sizes, target.bits)

    def _kept_in(self, depth: int) -> Format:
        return self._p.accumulator if depth > LONGEST_FORMULA else self._storage

    def _loaded(self, operands: Sequence[Operand], gain: float, *, any_input: bool) -> list[Any]:
        """The operands, as a kernel may have stored them. `any_input` for arithmetic."""
        values = []
        for value, history in operands:
            target = self._kept_in(history.depth)
            if isinstance(value, float):
                value = self.constant(value, target)
            elif is_floating(value) and target.bits < self._p.arithmetic.bits:
                may_round = any_input or self._p.rounds_inputs
                if history.depth or (may_round and not fits(value, target.bits)):
                    value = self._rounded_to(target, value, gain)
            values.append(value)
        return values

    def constant(self, number: float, target: Format | None = None) -> float:
        """As the kernel may hold it: exact, or rounded to one of its types."""
        held = self._random.choice([None, self._p.arithmetic, target or self._storage])
        return type(number)(arrays.rounded(number, held)) if held and self.number else number

    def _operation_error(self, result: Array) -> float:
        """A reference that works in 16 bits has rounding errors of its own."""
        own, arithmetic = arrays.format_in(result), self._p.arithmetic
        self.working.add(own)
        if own.bits < FLOAT32.bits:
            return PARTIAL_SUMS * own.roundoff
        return OPERATION * max(arithmetic.roundoff, own.roundoff)

    def is_exact(self, result: Any) -> bool:
        """Whether the kernel's types hold these results, which no rounding went into."""
        return all(
            (own := arrays.format_in(y).bits) >= FLOAT32.bits
            and fits(y, min(self._storage.bits, own // 2))
            for y in floating(result)
        )

    def _are_short(self, values: Sequence[Any]) -> bool:
        """Whether they have bits to spare, as integers do and measured values do not."""
        bits = self._p.arithmetic.bits - 4
        return all(fits(v if is_floating(v) else np.float64(v), bits) for v in _numbers(values))

    # Rules

    def _move(self, kind: Kind, f: Function, operands: Sequence[Operand], history: History) -> Any:
        given = [operand.history for operand in operands if is_floating(operand.value)]
        history.is_extreme = kind is Kind.EXTREME or any(h.is_extreme for h in given)
        history.inherited = next((h.inherited for h in given if type(h.inherited) is float), None)
        return f(*(self.constant(v) if isinstance(v, float) else v for v, _ in operands))

    def _cast(self, kind: Kind, f: Function, operands: Sequence[Operand], history: History) -> Any:
        result = self._move(kind, f, operands, history)
        if is_floating(result) and arrays.format_in(result).bits >= self._storage.bits:
            return result
        return self._step(kind, f, operands, history)

    def _step(self, kind: Kind, f: Function, operands: Sequence[Operand], history: History) -> Any:
        result = f(*self._loaded(operands, self._next_grid(), any_input=False))
        history.depth *= not self.is_exact(result)
        return result

    def _rank(
        self,
        kind: Kind,
        f: Function,
        operands: Sequence[Operand],
        history: History,
        axis: int | None,
        stable: bool,
    ) -> Any:
        keys = operands[0].value
        if self.precision:
            (keys,) = self._loaded(operands, self._next_grid(), any_input=False)
        if not keys.shape or not size(keys):
            return f(keys)
        # Starting elsewhere along the axis makes another of the tied elements win.
        xp, length = namespace(keys), size(keys) if axis is None else keys.shape[axis]
        shift = 0 if stable or not self.precision else self._random.randrange(length)
        result = f(xp.roll(keys, shift, axis) if shift else keys)
        several = isinstance(result, tuple | list)
        indices = result[-1] if several else result
        indices = (indices + (length - shift)) % length
        if not stable or operands[0].history.depth:
            flat = axis is None or indices.ndim < keys.ndim
            self.rankings.append(
                Ranking(
                    keys.reshape(-1) if axis is None else xp.moveaxis(keys, axis, -1),
                    indices[..., None] if flat else xp.moveaxis(indices, axis, -1),
                )
            )
        return (result[0], indices) if several else indices

    def _arithmetic(
        self, kind: Kind, f: Function, operands: Sequence[Operand], history: History
    ) -> Any:
        values = [operand.value for operand in operands]
        exact = f(*values) if not history.depth else None
        is_whole = kind is not Kind.DIVIDE or all(fits(_array(v), 1) for v in _numbers(values[1:]))
        if exact is not None and not (is_whole and self.is_exact(exact)):
            exact = None
        if exact is not None and (kind is not Kind.ADD or self._are_short(values)):
            return exact

        gain, kept = self._next_grid(), self._kept_in(history.depth)
        values = self._loaded(operands, gain, any_input=True) if exact is None else values
        values = [self._cancelled(v) if isinstance(v, float) else v for v in values]
        result = f(*values) if exact is None else exact
        if not is_floating(result):
            return result
        xp, sizes, error = namespace(result), abs(wide(result)), self._operation_error(result)
        amplitude = sizes * (gain * error * (exact is None))
        if kind is Kind.ADD and len(values) == 2:
            # In another order of work, the terms are rounded before they cancel.
            if exact is None and not any(operand.history.is_extreme for operand in operands):
                error = max(error, STORED * kept.roundoff)
            a, b = (abs(wide(v if arrays.is_array(v) else _array(v, result))) for v in values)
            smaller = xp.minimum(a, b)
            amplitude += smaller * (gain * error)
            sizes = sizes + smaller
        elif kind is not Kind.ADD:
            self._pass_on_inherited(operands, result, history)
        history.depth += 1
        return self.moved(result, amplitude, sizes, kept.bits)

    def _cancelled(self, number: float) -> float:
        """A constant such as `1 - 0.999`, which Python worked out with far more digits."""
        held = self._p.arithmetic
        if 0 < number < 0.5 and 1 - (1 - number) == number and self._random.random() < 0.5:
            return type(number)(1 - arrays.rounded(1 - number, held))
        return number

    def _pass_on_inherited(
        self, operands: Sequence[Operand], result: Array, history: History
    ) -> None:
        for value, earlier in operands:
            if earlier.inherited is not None and self.number:
                factor = arrays.finite_or_zero(abs(wide(result) / value))
                history.inherited = factor * earlier.inherited

    def _function(
        self, kind: Kind, f: Function, operands: Sequence[Operand], history: History
    ) -> Any:
        given = [operand.value for operand in operands]
        if kind is Kind.MODULO and self._are_short(given) and self.is_exact(exact := f(*given)):
            return exact
        gain, error = self._next_grid(), OPERATION * self._p.arithmetic.roundoff
        values = self._loaded(operands, gain, any_input=True)
        for at, value in enumerate(values):
            if is_floating(value) and kind is not Kind.MOVE:
                # exp scales its argument first, and sin reduces it. A whole exponent stays whole.
                moved, xp = self.scaled(value, gain * error / 2), namespace(value)
                is_exponent = at and not arrays.is_complex(value)
                values[at] = xp.where(wide(value) % 1 == 0, value, moved) if is_exponent else moved
        anchor = 0.0
        if kind is Kind.ANCHORED and arrays.is_array(given[0]) and size(given[0]):
            anchor = min(1.0, ANCHOR_REACH * float(abs(arrays.finite_or_zero(given[0])).max()))
        gain = self._next_grid()

        def noisy(result: Array) -> Array:
            sizes = abs(wide(result))
            amplitude = sizes * (gain * self._operation_error(result)) + gain * anchor * error
            return self.moved(result, amplitude, sizes + amplitude, self._storage.bits)

        history.depth += 1
        return each(noisy, f(*values))

    def _ramp(self, kind: Kind, f: Function, operands: Sequence[Operand], history: History) -> Any:
        result = f(*(operand.value for operand in operands))
        if not is_floating(result) or fits(result, arrays.format_in(result).bits // 2):
            return result
        sizes = abs(wide(result))
        amplitude = (sizes + sizes.reshape(-1)[0]) * (self._next_grid() * STORED)
        history.depth += 1
        return self.moved(result, amplitude * FLOAT32.roundoff, sizes, FLOAT32.bits)

    def _product(
        self, kind: Kind, f: Function, operands: Sequence[Operand], history: History
    ) -> Any:
        gain, (factors, _) = self._next_grid(), operands[0]
        result = f(*self._loaded(operands, gain, any_input=True))
        if not is_floating(result):
            return result
        history.depth, length = 1, size(factors) / size(result)
        length = length if length > 1 else max(factors.shape, default=1)
        error = SERIAL * math.sqrt(length) * self._p.accumulator.roundoff
        return self.scaled(result, gain * (error + self._operation_error(result)))

    def _sum(self, kind: Kind, f: Function, operands: Sequence[Operand], history: History) -> Any:
        given = [operand.value for operand in operands]
        is_product = kind not in (Kind.SUM, Kind.MEAN)
        governed = self._switches_for(kind) if is_product else {}
        if "autocast" in governed:
            # What follows a product runs in its type too.
            self._storage = governed["autocast"]
        gain = self._next_grid()
        values = self._loaded(operands, gain, any_input=True)
        for at, (value, earlier) in enumerate(operands):
            if self.number and earlier.inherited is not None:
                # A kernel may swap the two sums. The first one's errors are then not the same.
                values[at] = self._reordered(values[at], earlier.inherited)
        result = f(*values)
        if not floating(result):
            return result
        cut = governed.get("operands") or self._storage
        if kind is not Kind.MEAN and not history.depth and self.is_exact(result):
            totals = floating(f(*map(abs, given)))
            if self._are_short(totals) and all(fits(v, cut.bits) for v in floating(given)):
                return result

        history.depth = 1
        squares, counts = _squares_and_counts(kind, f, values, result)
        partial = f(self._part_of(values[0]), *values[1:]) if self.number else result
        truncated = is_product * (self._p.accumulator == FLOAT32) * TRUNCATED
        # Wide operands reach the tensor cores in three parts, if at all.
        truncated /= 1 if self.has_narrow_inputs or cut.bits < FLOAT32.bits else 4
        accumulator, leaning = self._p.accumulator, self._random.choice([-1, 1])
        growth = WINOGRAD if is_product and self.has_filters and accumulator.bits > 11 else 1.0
        gain = self._next_grid()

        def noisy(y: Array, square: Array, count: Array, part: Array) -> Array:
            xp, longest = namespace(y), count if isinstance(count, float) else float(count.max())
            sizes = abs(arrays.cast(y, "float32") if _is_single(square, y) else wide(y))
            reach = xp.maximum(xp.sqrt(square), sizes)
            if part is not y:
                reach = xp.maximum(reach, abs(wide(part)))
            roundoff = max(accumulator.roundoff, min(arrays.format_in(y).roundoff, 2.0**-24))
            bias = count * roundoff * (truncated + _stagnation(given, longest * roundoff))
            relative = bias + growth * SERIAL * count**0.5 * roundoff + self._operation_error(y)
            if cut.bits < self._p.arithmetic.bits:
                relative += PARTIAL_SUMS * cut.roundoff
                bias += PARTIAL_SUMS * cut.roundoff * (cut == TF32)
            if "reduction" in governed:
                splits = min(longest / LONGEST_FORMULA**2 * 8, LONGEST_FORMULA)
                relative += SERIAL * math.sqrt(splits) * governed["reduction"].roundoff
            amplitude = reach * (gain * relative)
            if is_product and self.number:
                history.inherited = float(np.quantile(arrays.sample(amplitude, 256), 0.25))
            if self.number % 2:
                # A bias is shared by all elements, so later sums do not average it out.
                amplitude = (amplitude - sizes * bias).clip(min=0)
                y = arrays.cast(y * (1 + leaning * bias), arrays.type_name(y))
            source = abs(wide(y)) + amplitude if self.number else y.real
            return self.moved(y, amplitude, source, self._storage.bits)

        return each(noisy, result, squares, counts, partial)

    def _switches_for(self, kind: Kind) -> dict[str, Format]:
        operation = "convolution" if kind is Kind.CONVOLUTION else "matmul"
        switches = [switch for switch in self._p.switches if switch.operation == operation]
        self.switches.update(switches)
        governed = {switch.governs: switch.format for switch in switches}
        if "autocast" in governed:
            governed.pop("operands", None)
        return governed

    def _reordered(self, value: Array, inherited: Array) -> Array:
        if type(inherited) is not float and inherited.shape != value.shape:
            return value
        self._next_grid()
        sizes = abs(wide(value))
        return self.moved(value, wide(sizes > 0) * inherited, sizes, 52)

    def _part_of(self, value: Array) -> Array:
        """The terms so far, or those of one thread: their sum can be far above the total."""
        if not value.shape:
            return value
        axis = self._random.randrange(value.ndim)
        index = np.arange(value.shape[axis]).reshape(-1, *[1] * (value.ndim - axis - 1))
        kept = index < len(index) * self._random.random() if self.number % 3 else index % 2 == 0
        return value * arrays.beside(value, kept)

    def _opaque(
        self, kind: Kind, f: Function, operands: Sequence[Operand], history: History
    ) -> Any:
        given = [operand.value for operand in operands]
        result = f(*given)
        if not floating(given):
            return result
        if not floating(result):
            return self._step(kind, f, operands, history)
        if all(is_selection(y, floating(given)) for y in floating(result)):
            return result
        if not history.depth and self.is_exact(result) and self._are_short(given):
            if min(map(size, floating(result))) > LONGEST_FORMULA:
                return result
        try:
            length = spread_of(f, given, result)
            result = f(*(self.blurred(v, length) if is_floating(v) else v for v in given))
        except Exception:
            # It may insist on its operands, as on a probability or a definite matrix.
            length = 1.0
        history.depth = 1
        return each(lambda y: self.blurred(y, length, is_operand=False), result)

    def blurred(self, array: Array, length: float, *, is_operand: bool = True) -> Array:
        """The fallback: unseen work errs as a sum of `length` terms does, at both of its ends."""
        gain = self._next_grid()
        error = self._operation_error(array)
        error += SERIAL * math.sqrt(length) * self._p.accumulator.roundoff
        if is_operand and self._storage.bits < self._p.arithmetic.bits:
            error += STORED * self._storage.roundoff
        return self.scaled(array, gain * error, by_value=not is_operand)

    def nudged(self, array: Array) -> Array:
        """The fallback's input to a discrete result. Round numbers and ties are there by design."""
        self._grid = random.Random(self.number).random()
        moved = self.scaled(array, OPERATION * self._p.arithmetic.roundoff)
        surplus = arrays.bit_patterns(array.real) & 2 ** (53 - FLOAT32.bits // 2) - 1
        return namespace(array).where(surplus == 0, array, moved)


def _array(value: Any, like: Array | None = None) -> Array:
    if arrays.is_array(value):
        return value
    return np.asarray(value) if like is None else arrays.beside(like, value)


def _numbers(values: Sequence[Any]) -> list[Any]:
    return [v for v in values if isinstance(v, int | float) or (arrays.is_array(v) and size(v))]


def _is_single(square: Array, result: Array) -> bool:
    return arrays.type_name(square) == "float32" and not arrays.is_complex(result)


def is_selection(result: Array, operands: Sequence[Array]) -> bool:
    """Whether a sample of the result holds only zeros and operands' values, of either sign."""
    if arrays.format_in(result).bits < FLOAT32.bits:
        return False
    missing = abs(arrays.sample(result, 256))
    missing = missing[(missing > 0) & np.isfinite(missing)]
    if not len(missing):
        return False
    for operand in operands:
        sizes = abs(wide(operand)).reshape(-1)
        xp, wanted = namespace(sizes), arrays.beside(sizes, np.sort(missing))
        if len(missing):
            found = wanted[xp.searchsorted(wanted, sizes).clip(max=len(missing) - 1)] == sizes
            missing = missing[~np.isin(missing, arrays.to_host(sizes[found]))]
    return not len(missing)


def _squares_and_counts(
    kind: Kind, f: Function, values: Sequence[Array], result: Any
) -> tuple[Any, Any]:
    """For each sum, the sum of its terms' squares and the number of its terms."""

    def sums(transform: Callable[[Array], Array]) -> Any:
        return each(lambda y: arrays.finite_or_zero(abs(y)), f(*map(transform, values)))

    def squared(value: Array, name: str = "float64") -> Array:
        value = arrays.cast(abs(value) if arrays.is_complex(value) else value, name)
        return value * value

    if kind is Kind.MATMUL:
        # Half the cost, unless the squares leave float32's range.
        squares = f(*(squared(value, "float32") for value in values))
        if not 2.0**-100 < float(squares.min()) <= float(squares.max()) < math.inf:
            squares = sums(squared)
        return squares, float(values[0].shape[-1] if values[0].shape else 1)
    if kind is Kind.MEAN:
        count = size(values[0]) / size(result)
        return wide(sums(squared)) / count, count
    return each(wide, sums(squared)), each(wide, sums(lambda value: wide(value != 0)))


def _stagnation(operands: Sequence[Array], reach: float) -> float:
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
    swallowed = float(np.mean(terms < reach * terms.mean())) if len(terms) else 0.0
    return max(math.sqrt(repeats) / 2, SWALLOWED * swallowed)


_RULES: dict[Kind, Callable[..., Any]] = {
    **dict.fromkeys((Kind.MOVE, Kind.EXTREME), Rounding._move),
    **dict.fromkeys((Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE), Rounding._arithmetic),
    **dict.fromkeys((Kind.FUNCTION, Kind.ANCHORED, Kind.MODULO), Rounding._function),
    **dict.fromkeys((Kind.SUM, Kind.MEAN, Kind.MATMUL), Rounding._sum),
    **dict.fromkeys((Kind.CONVOLUTION, Kind.CONTRACTION), Rounding._sum),
    Kind.CAST: Rounding._cast,
    Kind.STEP: Rounding._step,
    Kind.RANKING: Rounding._rank,
    Kind.RAMP: Rounding._ramp,
    Kind.PRODUCT: Rounding._product,
    Kind.OPAQUE: Rounding._opaque,
}
