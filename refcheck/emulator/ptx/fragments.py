"""A warp's fragments of matrices, and the product of one of A with eight columns of B."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from refcheck.emulator.engine.form import Op, Register, Value
from refcheck.emulator.engine.lanes import Lanes, Lanewise, where
from refcheck.emulator.engine.runtime import tensor_cores
from refcheck.emulator.engine.state import LANES
from refcheck.emulator.ptx.context import LoweringContext
from refcheck.emulator.ptx.instructions.form import Malformed, packed, saturated, unpacked
from refcheck.emulator.ptx.instructions.formats import FORMATS, narrowed, widened
from refcheck.emulator.ptx.syntax import Operand

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "s32": 32}
BITS |= {"e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8, "s4": 4, "u4": 4}
# What is kept of each term below the largest one's leading bit. Other types are not aligned.
_FRACTION_BITS = {"f16": 25, "bf16": 25, "tf32": 25, "e4m3": 13, "e5m2": 13}
# Terms are aligned to this at least, by the result's type.
_LEAST_TOP = {"f32": 2.0**-133, "f16": 2.0**-21}
# The lanes that hold a vector of factors, in the order that the product wants.
_A_ORDER = tuple(n % 8 * 4 + n // 8 for n in range(LANES))
_B_ORDER = tuple((n % 4 * 2 + n // 4 % 2) * 4 + n // 8 for n in range(LANES))

# Makes a handler's results from its sources.
Recipe = Callable[..., list[Lanes]]


class Types(NamedTuple):
    result: str
    a: str
    b: str
    accumulator: str
    is_clamped: bool = False


@cache
def _handler(recipe: Recipe, widths: tuple[int, ...], *details: Any) -> tuple[Lanewise, list[int]]:
    handler = Lanewise()
    results = recipe([handler.load(n, width) for n, width in enumerate(widths)], *details)
    for number, result in enumerate(results, len(widths)):
        handler.store(number, result.view(f"u{result.bits}"))
    return handler, [result.bits for result in results]


def apply(
    c: LoweringContext, recipe: Recipe, sources: Sequence[Value], *details: Any
) -> list[Register]:
    handler, widths = _handler(recipe, tuple(source.width for source in sources), *details)
    results = [Register(width) for width in widths]
    reads = tuple(source for source in sources if isinstance(source, Register))
    c.add(Op(handler, [*sources, *results], reads, tuple(results)))
    return results


def fragment(c: LoweringContext, operand: Operand, kind: str, count: int) -> list[Value]:
    """Literals keep the element's own type."""
    wide = kind if kind in ("f32", "f64") else "b32"
    values = [c.exactly(part, wide) for part in c.scalars(operand)]
    if len(values) != count:
        raise Malformed("a fragment does not fit its shape")
    return values


def assign(c: LoweringContext, operand: Operand, values: Sequence[Value]) -> None:
    results = c.scalars(operand)
    if len(results) != len(values):
        raise Malformed("a fragment does not fit its shape")
    for result, value in zip(results, values, strict=True):
        c.assign(f"mov.b{value.width}", result, value)


def _elements(registers: list[Lanes], kind: str) -> list[Lanes]:
    def value(bits: Lanes) -> Lanes:
        if kind == "tf32":
            return (bits & -(2**13)).view("f32")
        return widened(bits, kind) if kind in _FRACTION_BITS else bits.view(kind)

    return [
        value(part).to("f64") for whole in registers for part in unpacked(whole, f"u{BITS[kind]}")
    ]


def _power(value: Lanes, kind: str) -> Lanes:
    """Of two, for a number's exponent field; zero for zero."""
    field = value.view("u64") & 0x7FF << 52
    bounded = field.max(1024 - FORMATS[kind].bias << 52).min(1023 + 128 << 52)
    return where(field.eq(0), 0, bounded).view("f64")


def _factors(registers: list[Lanes], kind: str, order: Sequence[int], sign: int) -> list[Lanes]:
    """Each element, and then its power if it has a use."""
    values = _elements([register.permuted(order) for register in registers], kind)
    powers = [_power(value, kind) for value in values if kind in _FRACTION_BITS]
    return [-value if sign < 0 else value for value in values] + powers


def _accumulators(registers: list[Lanes], kind: str, least: float | None) -> list[Lanes]:
    values = _elements(registers, kind)
    powers = [_power(value, kind) for value in values if least]
    return values + [where(power > least, power, least) for power in powers if least]


def _rounded(sums: list[Lanes], kind: str, is_clamped: bool, fraction_bits: int) -> list[Lanes]:
    values = [each.view("f64") for each in sums]
    if kind == "s32":
        return [
            (saturated(v.to("s64"), kind) if is_clamped else v.to("s64")).to(kind) for v in values
        ]
    if kind == "f64":
        return values
    if kind == "f16":
        halves = [narrowed(value, kind) for value in values]
        halves = [where(bits.eq(FORMATS[kind].sign), 0, bits) for bits in halves]
        return [packed(halves[n : n + 2], 16) for n in range(0, len(halves), 2)]
    results = []
    for value in values:
        # Cut here, so that the conversion is exact; but a sum past the largest number is infinite.
        cut = (value.view("u64") & -(2 ** (52 - min(fraction_bits, 23)))).view("f64")
        subnormal = (value * 2.0**149).call("trunc") * 2.0**-149
        single = where(abs(value) < 2.0**-126, subnormal, cut).to("f32")
        results.append(where(value.is_nan, FORMATS[kind].nan, (single + 0.0).view("u32")))
    return results


def factors_of_a(
    c: LoweringContext, registers: Sequence[Value], kind: str, sign: int = 1
) -> list[Register]:
    return apply(c, _factors, registers, kind, _A_ORDER, sign)


def multiply(
    c: LoweringContext, types: Types, a: list[Register], b: Sequence[Value], sums: Sequence[Value]
) -> list[Register]:
    """`a` is from `factors_of_a`. All the products are summed at once, as one block."""
    bits, run = _FRACTION_BITS.get(types.a, 0), max(32 // BITS[types.a], 1)
    factors = apply(c, _factors, b, types.b, _B_ORDER, 1)
    starts = apply(c, _accumulators, sums, types.accumulator, bits and _LEAST_TOP[types.result])

    def paired(registers: list[Register]) -> list[tuple[Register, Register]]:
        half = len(registers) // 2
        return list(
            zip(*((registers[:half], registers[half:]) if bits else (registers,) * 2), strict=True)
        )

    rows, columns, accumulators = paired(a), paired(factors), paired(starts)
    totals, halves = [Register(64) for _ in accumulators], len(accumulators) // 2
    words: list[Any] = [bits and 2**bits, len(totals)]
    for pair, total in zip(accumulators, totals, strict=True):
        words += [*pair, total]
    words += [*[0] * 3 * (4 - len(totals)), len(columns)]
    for number, column in enumerate(columns):
        step, own = divmod(number, run)
        for half in 0, halves - 1:
            words += rows[(step * halves + half) * run + own]
        words += column
    c.emit(tensor_cores.dot_products, words, totals)
    return apply(c, _rounded, totals, types.result, types.is_clamped, bits)
