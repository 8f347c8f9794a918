"""Lowers a warp's matrix instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`."""

import re
from collections.abc import Sequence

from refcheck.emulator.engine.form import Constant, Register, Value
from refcheck.emulator.engine.lanes import Lanes, where
from refcheck.emulator.engine.runtime import loads, stores
from refcheck.emulator.engine.state import LANES
from refcheck.emulator.ptx.context import LoweringContext
from refcheck.emulator.ptx.fragments import (
    BITS,
    Types,
    apply,
    assign,
    factors_of_a,
    fragment,
    multiply,
)
from refcheck.emulator.ptx.instructions.form import (
    Modifiers,
    NotEmulated,
    packed,
    unpacked,
)
from refcheck.emulator.ptx.memory import Operands, counted, space_of
from refcheck.emulator.ptx.synchronization import converge
from refcheck.emulator.ptx.syntax import Special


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


def _move_matrices(c: LoweringContext, m: Modifiers, operands: Operands, is_load: bool) -> None:
    m.ignore("sync", "aligned", "m8n8")
    count, transposes = int(m.one_of("x1", "x2", "x4")[1]), m.has("trans")
    if m.type != "b16":
        raise NotEmulated
    place = c.place(counted(operands, 2)[is_load], space_of(m))
    converge(c, "ldmatrix" if is_load else "stmatrix")
    rows = [Register(32) for _ in range(4)]
    if not is_load:
        rows = apply(c, _to_rows, fragment(c, operands[1], "b32", count), transposes)
    handler, action = (loads.load, "read") if is_load else (stores.store, "write")
    site = c.site(action, is_of_tile=True)
    with c.only_if(c.compute("setp.lt.u32", Special("%laneid"), 8 * count)):
        c.access(handler, place, "b32", rows, site)
    if is_load:
        assign(c, operands[0], apply(c, _from_rows, rows, count, transposes))


def _transpose(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned", "m8n8", "trans")
    converge(c, "movmatrix")
    assign(c, operands[0], apply(c, _transposed, fragment(c, counted(operands, 2)[1], "b32", 1)))


def _by_way_of_halves(
    c: LoweringContext, types: Types, a: list[Value], b: list[Value], sums: list[Value]
) -> list[Register]:
    """An H100 has no `mma` of float8. Its assembler makes two of float16, and an addition."""
    kind = types.result
    total: Sequence[Value] = [Constant(0, 32)] * len(sums)
    for shift in 0, 16:
        rows, columns = (
            [c.compute(f"cvt.rn.f16x2.{name}x2", c.compute("shr.b32", r, shift)) for r in registers]
            for name, registers in ((types.a, a), (types.b, b))
        )
        total = multiply(
            c, Types(kind, "f16", "f16", kind), factors_of_a(c, rows, "f16"), columns, total
        )
    addition = "add.rn.f32" if kind == "f32" else "add.rn.f16x2"
    return [c.compute(addition, *pair) for pair in zip(sums, total, strict=True)]


def _multiply(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned")
    shape = re.fullmatch(r"m(8|16)n8k(4|8|16|32|64)", m.unread.pop(0) if m.unread else "")
    if (
        not shape
        or len(m.types) != 4
        or not set(m.types) <= set(BITS)
        or m.unread[:2] != ["row", "col"]
    ):
        raise NotEmulated
    types = Types._make((*m.types, m.has("satfinite")))
    halves, depth = int(shape[1]) // 8, int(shape[2])
    m.ignore("row", "col", "rn")
    # The elements of a row that one lane has side by side; then the other lanes of its group
    # follow.
    run = max(32 // BITS[types.a], 1)
    if depth < 4 * run or BITS[types.a] != BITS[types.b] or (types.a == "f16" and halves == 1):
        raise NotEmulated
    steps = depth // (4 * run)
    converge(c, "mma")
    a = fragment(c, counted(operands, 4)[1], types.a, halves * steps)
    b = fragment(c, operands[2], types.b, steps)
    kind = types.accumulator
    sums = fragment(c, operands[3], kind, halves * (1 if kind == "f16" else 2))
    if types.a in ("e4m3", "e5m2"):
        assign(c, operands[0], _by_way_of_halves(c, types, a, b, sums))
    else:
        assign(c, operands[0], multiply(c, types, factors_of_a(c, a, types.a), b, sums))


LOWERINGS = {
    "ldmatrix": lambda c, m, operands: _move_matrices(c, m, operands, True),
    "stmatrix": lambda c, m, operands: _move_matrices(c, m, operands, False),
    "movmatrix": _transpose,
    "mma": _multiply,
}
