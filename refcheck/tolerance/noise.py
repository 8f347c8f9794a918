"""One run of the reference with exaggerated rounding errors: its state, and how values move."""

import math
import random
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from refcheck.precision import FLOAT32, FLOAT64, Format, Precision, Switch
from refcheck.tolerance.fusion import Deferred, pays_for, sizes_of, smaller_of
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array, fits, is_floating
from refcheck.tracing.operations import History, Kind, Operand, Operation, Provenance

# Amplitudes, in roundoffs. docs/auto.md gives the reason for each.
STORED = 1.1
STORED_SCALAR = 0.8
OPERATION = 4.0
SERIAL = 1.2  # times the root of a sum's length
PARTIAL_SUMS = 1.5
# A value that has been through more operations in a row than this is an accumulator.
LONGEST_FORMULA = 32


def _limits_of(held: Format) -> tuple[float, ...]:
    eps = 2 * held.roundoff
    return eps, 1 - eps, 1 + eps, held.smallest_normal, held.largest


_WIDE_LIMITS = _limits_of(FLOAT64)


class Ranking(NamedTuple):
    """A call of argmax, argsort or the like, with the ranked axis last."""

    keys: Array
    indices: Array


@dataclass(eq=False)
class Noise:
    precision: Precision
    # None for the control run, which has no noise and shows that tracing changes nothing.
    number: int | None
    # The shapes and the narrowest format of the problem's inputs.
    shapes: Sequence[tuple[int, ...]]
    narrowest_input: Format
    is_gradient: bool
    # The most operations in a row, in this run or an earlier one, and the largest mean exponent.
    depth: int
    # Above 0, it is the first run over again, with other random numbers.
    draw: int = 0
    exponent: float = 0.0
    # For each call of `sign`: where it is to give zero.
    edges: Sequence[Array] = ()
    # The format whose limits stand for those of float64, such as its `eps`.
    limits: Format | None = None
    # What the run met.
    has_limits: bool = False
    # For each call of `sign`: where it was positive.
    signs: list[Array] = field(default_factory=list)
    kinds: set[Kind] = field(default_factory=set)
    switches: set[Switch] = field(default_factory=set)
    rankings: list[Ranking] = field(default_factory=list)
    escaped: bool = False
    # Whether it picked other tied elements than the reference does.
    is_retied: bool = False
    # The types in which the reference itself does arithmetic.
    working: set[Format] = field(default_factory=set)
    returned: list[History] = field(default_factory=list)
    # For a gradient: the run as it was after the forward pass, and the results of that.
    forward: "tuple[Noise, list[Array]] | None" = None
    # For the operation in hand.
    fitting: dict[tuple[int, int], bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        seed = self.number or 1000 * self.draw
        self.random, self.grid = random.Random(seed), 0.0
        # The first run is the cheapest: it leaves out what only some kernels need.
        self.is_later = bool(seed)
        self.arithmetic, self.storage = self.precision.arithmetic, self.precision.storage
        # Some runs also round as a kernel does, which can swallow a term whole, as noise cannot.
        self.is_literal = (self.number or 0) % 3 == 2

    def next_gain(self) -> float:
        """Begin a new rounding. Its gain keeps equal errors from cancelling."""
        self.grid = self.random.random()
        return self.random.uniform(0.75, 1.25) if self.is_later else 1.0

    def moved(self, array: Array, amplitude: Array, source: Array, bits: int) -> Array:
        """The signs come from rounding `source` on a random grid, so equal values err alike."""
        shift = 11 + min(bits, 52)
        if pays_for(array):
            signs = Deferred("signs", source, 1 + self.grid, shift)
            error = Deferred("copysign", Deferred("finite", amplitude), signs)
            moved = Deferred("moved", array, error)
            return moved if isinstance(array, Deferred) else moved.evaluated()
        xp = arrays.namespace(array)
        total = math.inf if arrays.is_queued(array) else float(amplitude.sum())
        amplitude = amplitude if math.isfinite(total) else arrays.finite_or_zero(amplitude)

        def signed(factor: float) -> Array:
            pattern = arrays.bit_patterns(source * factor)
            pattern <<= shift
            signs = pattern.view(xp.float64)
            # A new array of this size costs more than the pass that fills it.
            is_reusable = signs.shape and signs.shape == amplitude.shape
            return xp.copysign(amplitude, signs, out=signs if is_reusable else None)

        noise = signed(1 + self.grid)
        if arrays.is_complex(array):
            noise = noise + 1j * signed(math.pi + self.grid)
        noise += array
        result = arrays.cast(noise, arrays.type_name(array))
        # A sentinel such as finfo.min must not overflow.
        return xp.where(xp.isinf(result), array, result) if not total < 2.0**64 else result

    def scaled(self, array: Array, relative: float) -> Array:
        """Each element off by the same share of itself, one way or the other."""
        sizes = sizes_of(array, array)
        return self.moved(array, sizes * relative, sizes, self.arithmetic.bits)

    def history_of(self, given: Array) -> History:
        bits = self.storage.bits
        is_narrow = bits < self.arithmetic.bits and is_floating(given) and fits(given, bits)
        return History(bits=bits) if is_narrow else History()

    def turn(self, results: list[Operand]) -> None:
        met = {name: copy(getattr(self, name)) for name in ("kinds", "switches", "working")}
        so_far = replace(self, returned=[each.history for each in results], **met)
        self.forward = so_far, [each.value for each in results]

    def _fits(self, operand: Operand, bits: int) -> bool:
        """An input that does fit takes a whole pass, so an operation asks only once."""
        if (key := (id(operand.value), bits)) not in self.fitting:
            self.fitting[key] = operand.history.bits <= bits or fits(operand.value, bits)
        return self.fitting[key]

    def origin_of(self, operand: Operand) -> Provenance:
        value, history = operand
        if not is_floating(value):
            return Provenance.INDICES
        if history.origin is Provenance.WIDE_DATA and self.storage.bits < self.arithmetic.bits:
            is_input = not history.depth and self._fits(operand, self.storage.bits)
            return (
                Provenance.NARROW_DATA
                if is_input or self.precision.rounds_inputs
                else history.origin
            )
        return history.origin

    def kept_in(self, op: Operation, depth: int = 0) -> Format:
        """The narrowest format in which a kernel may hold an operand of `op`."""
        if depth > LONGEST_FORMULA:
            return self.precision.accumulator
        return self.storage if op.history.origin is Provenance.NARROW_DATA else self.arithmetic

    def is_scalar(self, array: Array) -> bool:
        """Whether it is one value among large arrays, as a norm or a loss is.

        Of many elements, some meet the worst case at every step. One needs less exaggeration.
        """
        return arrays.size(array) == 1 and any(math.prod(s) > LONGEST_FORMULA for s in self.shapes)

    def loaded(
        self, op: Operation, gain: float, *, any_input: bool = True, defers: bool = False
    ) -> list[Any]:
        """The operands, as a kernel may have stored them. If it `defers`, some may be Deferred."""
        values = []
        for operand in op.operands:
            value, history = operand
            target = self.kept_in(op, history.depth)
            may_round = history.depth or any_input or self.precision.rounds_inputs
            is_narrowed = may_round and is_floating(value) and target.bits < self.arithmetic.bits
            if isinstance(value, float):
                value = self.constant(value, target)
            elif is_narrowed and self.is_literal:
                value = arrays.rounded(value, target)
            elif is_narrowed and (history.depth or not self._fits(operand, target.bits)):
                sizes = sizes_of(value, value)
                stored = STORED_SCALAR if self.is_scalar(value) else STORED
                amplitude = sizes * (gain * stored * target.roundoff)
                if target.smallest_normal > FLOAT32.smallest_normal:
                    amplitude += smaller_of(sizes, 2 * target.roundoff * target.smallest_normal)
                value = Deferred("clone", value) if defers and pays_for(value) else value
                value = self.moved(value, amplitude, sizes, target.bits)
            values.append(value)
        return values

    def named(self, value: Any) -> Any:
        """A float that the reference names, such as a rate: some runs hold all as a kernel does."""
        is_rounded = type(value) is float and self.is_literal
        return arrays.rounded(value, self.arithmetic) if is_rounded else value

    def limited(self, value: Any) -> Any:
        """An operand. The reference may have asked `finfo` about its widened inputs."""
        if not (isinstance(value, float) and abs(value) in _WIDE_LIMITS):
            return value
        self.has_limits, at = True, _WIDE_LIMITS.index(abs(value))
        return type(value)(math.copysign(_limits_of(self.limits or FLOAT64)[at], value))

    def constant(self, number: float, target: Format) -> float:
        """As the kernel may hold it: exact, or rounded to one of its types."""
        held = self.random.choice([None, self.arithmetic, target])
        return type(number)(arrays.rounded(number, held)) if held and self.number else number

    def operation_error(self, result: Array) -> float:
        """A reference that works in 16 bits has rounding errors of its own."""
        own = arrays.format_in(result)
        self.working.add(own)
        if own.bits < FLOAT32.bits:
            return PARTIAL_SUMS * own.roundoff
        return OPERATION * max(self.arithmetic.roundoff, own.roundoff)

    def is_exact(self, op: Operation, result: Any) -> bool:
        """Whether the kernel's types hold these results, which no rounding went into."""
        return all(
            (own := arrays.format_in(y).bits) >= FLOAT32.bits
            and fits(y, min(self.kept_in(op).bits, own // 2))
            for y in arrays.floating(result)
        )


def are_short(values: Sequence[Any], target: Format) -> bool:
    """Whether they have bits to spare in that format, as integers do and measured values do not."""
    numbers = [v for v in values if isinstance(v, float) or is_floating(v)]
    bits = target.bits * 7 // 8
    return all(fits(v if is_floating(v) else np.float64(v), bits) for v in numbers)
