"""Lowers a warp's matrix instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from refcheck.emulator.engine.form import Op, Register, Value
from refcheck.emulator.engine.lanes import Lanes, Lanewise, where
from refcheck.emulator.engine.runtime import loads, stores, tensor_cores
from refcheck.emulator.engine.state import LANES
from refcheck.emulator.ptx.context import Context
from refcheck.emulator.ptx.instructions.form import (
    Malformed,
    Modifiers,
    NotEmulated,
    packed,
    saturated,
    unpacked,
)
from refcheck.emulator.ptx.instructions.formats import FORMATS, narrowed, widened
from refcheck.emulator.ptx.memory import Operands, counted, space_of
from refcheck.emulator.ptx.synchronization import converge
from refcheck.emulator.ptx.syntax import Operand, Special

_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "s32": 32}
_BITS |= {"s8": 8, "u8": 8, "s4": 4, "u4": 4}
# The products that are aligned and summed at once.
_BLOCKS = {"f16": 16, "bf16": 16, "tf32": 8}

# Makes a handler's results from its sources.
Recipe = Callable[..., list[Lanes]]


@cache
def _handler(recipe: Recipe, widths: tuple[int, ...], *details: Any) -> tuple[Lanewise, list[int]]:
    handler = Lanewise()
    results = recipe([handler.load(n, width) for n, width in enumerate(widths)], *details)
    for number, result in enumerate(results, len(widths)):
        handler.store(number, result.view(f"u{result.bits}"))
    return handler, [result.bits for result in results]


def _apply(c: Context, recipe: Recipe, sources: Sequence[Value], *details: Any) -> list[Register]:
    handler, widths = _handler(recipe, tuple(source.width for source in sources), *details)
    results = [Register(width) for width in widths]
    reads = tuple(source for source in sources if isinstance(source, Register))
    c.add(Op(handler, [*sources, *results], reads, tuple(results)))
    return results


def _values(c: Context, operand: Operand, kind: str, count: int) -> list[Value]:
    """Literals keep the element's own type."""
    wide = kind if kind in ("f32", "f64") else "b32"
    values = [c.exactly(part, wide) for part in c.scalars(operand)]
    if len(values) != count:
        raise Malformed("a fragment does not fit its shape")
    return values


def _assign(c: Context, operand: Operand, values: list[Register]) -> None:
    results = c.scalars(operand)
    if len(results) != len(values):
        raise Malformed("a fragment does not fit its shape")
    for result, value in zip(results, values, strict=True):
        c.assign(f"mov.b{value.width}", result, value)


def _picked(registers: list[Lanes], places: list[tuple[int, int]]) -> Lanes:
    """Each lane gets the value of the register and the lane at its place."""
    result = registers[0]
    for number in sorted({number for number, _ in places}):
        moved = registers[number].permuted([lane for _, lane in places])
        result = where(result.handler.pattern([n == number for n, _ in places]), moved, result)
    return result


def _transposed(fragments: list[Lanes]) -> list[Lanes]:
    def half(fragment: Lanes, row: int) -> Lanes:
        halves = unpacked(fragment, "u16")
        return _picked(halves, [(n // 4 % 2, (n % 4 * 2 + row) * 4 + n // 8) for n in range(LANES)])

    return [packed([half(fragment, 0), half(fragment, 1)]) for fragment in fragments]


def _from_rows(rows: list[Lanes], count: int, transposes: bool) -> list[Lanes]:
    """A lane has four words of its row; in a fragment, four lanes share a row."""
    lanes = range(LANES)
    fragments = [_picked(rows, [(n % 4, 8 * m + n // 4) for n in lanes]) for m in range(count)]
    return _transposed(fragments) if transposes else fragments


def _to_rows(fragments: list[Lanes], transposes: bool) -> list[Lanes]:
    fragments, count = _transposed(fragments) if transposes else fragments, len(fragments)
    lanes = range(LANES)
    return [_picked(fragments, [(n // 8 % count, n % 8 * 4 + w) for n in lanes]) for w in range(4)]


def _move_matrices(c: Context, m: Modifiers, operands: Operands, is_load: bool) -> None:
    m.ignore("sync", "aligned", "m8n8")
    count, transposes = int(m.one_of("x1", "x2", "x4")[1]), m.has("trans")
    if m.type != "b16":
        raise NotEmulated
    place = c.place(counted(operands, 2)[is_load], space_of(m))
    converge(c, "ldmatrix" if is_load else "stmatrix")
    rows = [Register(32) for _ in range(4)]
    if not is_load:
        rows = _apply(c, _to_rows, _values(c, operands[1], "b32", count), transposes)
    handler, site = (loads.load, c.site("read")) if is_load else (stores.store, c.site("write"))
    with c.only_if(c.compute("setp.lt.u32", Special("%laneid"), 8 * count)):
        c.access(handler, place, "b32", rows, site)
    if is_load:
        _assign(c, operands[0], _apply(c, _from_rows, rows, count, transposes))


def _transpose(c: Context, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned", "m8n8", "trans")
    converge(c, "movmatrix")
    _assign(c, operands[0], _apply(c, _transposed, _values(c, counted(operands, 2)[1], "b32", 1)))


def _elements(registers: list[Lanes], kind: str) -> list[Lanes]:
    def value(bits: Lanes) -> Lanes:
        if kind in ("f16", "bf16"):
            return widened(bits, kind)
        return (bits & -(2**13)).view("f32") if kind == "tf32" else bits.view(kind)

    return [
        value(part).to("f64") for whole in registers for part in unpacked(whole, f"u{_BITS[kind]}")
    ]


def _rounded(sums: list[Lanes], kind: str, is_clamped: bool) -> list[Lanes]:
    values = [each.view("f64") for each in sums]
    if kind == "s32":
        return [
            (saturated(v.to("s64"), kind) if is_clamped else v.to("s64")).to(kind) for v in values
        ]
    if kind == "f64":
        return values
    # A sum past the largest number is infinite, although it is cut; and every zero is +0.
    values = [where(abs(v) >= 2.0**128, v * math.inf, v) for v in values]
    halves = [narrowed(value, kind, "rz" if kind == "f32" else "rn") for value in values]
    halves = [where(bits.eq(FORMATS[kind].sign), 0, bits) for bits in halves]
    if kind == "f32":
        return halves
    return [packed(halves[n : n + 2], 16) for n in range(0, len(halves), 2)]


def _least_power(kind: str) -> int:
    return 1024 - FORMATS[kind].bias << 52 if kind in FORMATS else 0


def _multiply(c: Context, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned")
    shape = re.fullmatch(r"m(8|16)n8k(4|8|16|32|64)", m.unread.pop(0) if m.unread else "")
    if (
        not shape
        or len(m.types) != 4
        or not set(m.types) <= set(_BITS)
        or m.unread[:2] != ["row", "col"]
    ):
        raise NotEmulated
    (result, left, right, start), halves, depth = m.types, int(shape[1]) // 8, int(shape[2])
    m.ignore("row", "col", "rn")
    # The elements of a row that one lane has side by side; then the other lanes of its group
    # follow.
    run = max(32 // _BITS[left], 1)
    if depth < 4 * run or _BITS[left] != _BITS[right] or (left in _BLOCKS and halves == 1):
        raise NotEmulated
    steps, is_clamped = depth // (4 * run), m.has("satfinite")
    converge(c, "mma")
    a = _apply(c, _elements, _values(c, counted(operands, 4)[1], left, halves * steps), left)
    b = _apply(c, _elements, _values(c, operands[2], right, steps), right)
    sums: list[Value] = [*_values(c, operands[3], start, halves * (1 if start == "f16" else 2))]
    block = _BLOCKS.get(left, depth)
    mode = tensor_cores.ALIGNED if left in _BLOCKS else tensor_cores.FUSED
    for first in range(0, depth, block):
        accumulators, totals = _apply(c, _elements, sums, start), []
        for number, accumulator in enumerate(accumulators):
            (half, column), terms = divmod(number, 2), list[Any]()
            for k in range(first, min(first + block, depth)):
                step, lane, own = k // (4 * run), k // run % 4, k % run
                terms += [
                    a[(step * halves + half) * run + own],
                    lane,
                    b[step * run + own],
                    lane + 4 * column,
                ]
            totals.append(Register(64))
            head: list[Any] = [
                mode,
                _least_power(left),
                _least_power(start),
                accumulator,
                totals[-1],
                len(terms) // 4,
            ]
            c.emit(tensor_cores.dot_products, [*head, *terms], totals[-1:])
        sums, start = [*(results := _apply(c, _rounded, totals, result, is_clamped))], result
    _assign(c, operands[0], results)


LOWERINGS = {
    "ldmatrix": lambda c, m, operands: _move_matrices(c, m, operands, True),
    "stmatrix": lambda c, m, operands: _move_matrices(c, m, operands, False),
    "movmatrix": _transpose,
    "mma": _multiply,
}
