"""Lowers `wmma` as an H100's assembler does: to loads of `mma`'s fragments, and to `mma`."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refcheck.emulator.engine.form import Register, Value
from refcheck.emulator.engine.runtime import loads, stores
from refcheck.emulator.ptx.context import LoweringContext, Place, Source
from refcheck.emulator.ptx.fragments import BITS, Types, assign, factors_of_a, fragment, multiply
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted, space_of
from refcheck.emulator.ptx.synchronization import synchronize_warp
from refcheck.emulator.ptx.syntax import Special

_SHAPES = ("m16n16k16", "m32n8k16", "m8n32k16", "m16n16k8", "m8n8k4", "m8n8k32")


class _Shape(NamedTuple):
    """A product with only eight rows, and more columns, is done as its transpose."""

    rows: int
    columns: int
    depth: int
    is_swapped: bool

    @property
    def halves(self) -> int:
        return min(self.rows // 8, 2)

    def tiles(self) -> Iterator[tuple[int, int]]:
        for row in range(0, self.rows, 16):
            for column in range(0, self.columns, 8):
                yield row, column

    def corners(self, role: str, run: int) -> list[tuple[int, int]]:
        """Where the first lane's part of each register starts: on the axis on which groups of
        lanes differ, and on that on which a group's four lanes follow each other."""
        halves, steps = range(0, 8 * self.halves, 8), range(0, self.depth, 4 * run)
        if role == "a":
            return [(r + h, k) for r in range(0, self.rows, 16) for k in steps for h in halves]
        if role == "b":
            return [(column, k) for column in range(0, self.columns, 8) for k in steps]
        return [(r + h, c + n) for r, c in self.tiles() for h in halves for n in range(0, 2, run)]


def _shape(m: Modifiers) -> _Shape:
    rows, columns, depth = map(int, re.findall(r"\d+", m.one_of(*_SHAPES)))
    return _Shape(max(rows, columns), min(rows, columns), depth, rows < columns)


def _offset(
    c: LoweringContext, place: Place, pitch: Register, line: Source, within: Source
) -> Place:
    """`within` is in bytes."""
    c.assign("mad.wide.u32", offset := Register(64), line, pitch, c.compute("cvt.u64.u32", within))
    base = place.base if place.base.width == 64 else c.compute("cvt.u64.u32", place.base)
    return place._replace(base=c.compute("add.u64", base, offset))


def _move(c: LoweringContext, m: Modifiers, operands: Operands, is_load: bool) -> None:
    role = m.one_of("a", "b", "c") if is_load else m.one_of("d")
    shape, is_by_rows, kind = _shape(m), m.one_of("row", "col") == "row", m.type
    if kind not in BITS:
        raise NotEmulated
    if len(operands) not in (2, 3):
        raise Malformed("it takes a fragment, an address and perhaps a stride")
    is_factor, bits = role in "ab", BITS[kind]
    # Whether a lane's elements lie side by side in memory.
    is_along = is_by_rows == (role == "a" if is_factor else not shape.is_swapped)
    role = {"a": "b", "b": "a"}.get(role, role) if shape.is_swapped else role
    lines = shape.columns if role == "b" else shape.rows
    default = (shape.depth if is_factor else shape.columns) if is_along else lines
    pitch = c.compute("shr.u32", c.compute("mul.lo.u32", (*operands, default)[2], bits), 3)
    place, run = c.place(operands[is_load], space_of(m)), max(32 // bits, 1)
    group = c.compute("shr.u32", Special("%laneid"), 2)
    first = c.compute(
        "mul.lo.u32", c.compute("and.b32", Special("%laneid"), 3), run if is_factor else 2
    )
    corners, width = shape.corners(role, run), max(bits, 32)
    if is_load:
        values: Sequence[Value] = [Register(width) for _ in corners]
    else:
        values = fragment(c, operands[1], kind, len(corners))
    handler, action = (loads.load, "read") if is_load else (stores.store, "write")
    site = c.site(action, is_of_tile=True)
    synchronize_warp(c, "wmma")
    if is_factor and bits == 16 and place.space == "shared":
        # These come by `ldmatrix`, so the second line too must start at a multiple of 16 bytes.
        for number in 0, 1:
            row = [Register(32) for _ in range(4)]
            c.access(loads.load, _offset(c, place, pitch, number, 0), "b32", row, site)
    for (across, along), value in zip(corners, values, strict=True):
        line, start = c.compute("add.u32", group, across), c.compute("add.u32", first, along)
        if is_along:
            within = c.compute("shr.u32", c.compute("mul.lo.u32", start, bits), 3)
            c.access(handler, _offset(c, place, pitch, line, within), f"b{width}", [value], site)
            continue
        if is_load:
            c.assign(f"mov.b{width}", value, 0)
        for n in range(run):
            within = c.compute("mul.lo.u32", line, bits // 8)
            own = _offset(c, place, pitch, c.compute("add.u32", start, n), within)
            part = Register(width) if is_load else c.compute(f"shr.b{width}", value, n * bits)
            c.access(handler, own, f"u{bits}", [part], site)
            if is_load:
                c.assign(f"bfi.b{width}", value, part, value, n * bits, bits)
    synchronize_warp(c, "wmma")
    if is_load:
        # Factors of float16 have eight registers, some of them twice or more.
        assign(c, operands[0], [*values] * (8 // len(values) if is_factor and kind == "f16" else 1))


def _multiply(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    shape, names = _shape(m), m.types
    m.ignore("row", "col", "rn")
    names = [names[0], "f16", "f16", names[1]] if len(names) == 2 else names
    if len(names) != 4 or not set(names) <= set(BITS):
        raise NotEmulated
    types = Types(names[0], names[1], names[2], names[3], names[0] == "s32" and m.has("satfinite"))
    result, left, right, start = counted(operands, 4)
    if shape.is_swapped:
        left, right, types = right, left, types._replace(a=types.b, b=types.a)
    run, factors = max(32 // BITS[types.a], 1), []
    for role, operand in ("a", left), ("b", right):
        count = len(shape.corners(role, run))
        factors.append(fragment(c, operand, types.a, 8 if types.a == "f16" else count))
    (a, b), steps, halves = factors, shape.depth // (4 * run), shape.halves
    count, tiles = halves * (1 if types.accumulator == "f16" else 2), list(shape.tiles())
    sums, results = fragment(c, start, types.accumulator, count * len(tiles)), list[Value]()
    synchronize_warp(c, "wmma")
    # TF32 goes four terms at a time.
    block = 1 if types.a == "tf32" else steps
    for number, (row, column) in enumerate(tiles):
        total: Sequence[Value] = sums[number * count :][:count]
        for step in range(0, steps, block):
            rows = factors_of_a(
                c, a[(row // 16 * steps + step) * halves :][: block * halves], types.a
            )
            total = multiply(c, types, rows, b[column // 8 * steps + step :][:block], total)
        results += total
    assign(c, result, results)


def _wmma(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned")
    if (name := m.one_of("load", "store", "mma")) == "mma":
        _multiply(c, m, operands)
    else:
        _move(c, m, operands, name == "load")


LOWERINGS = {"wmma": _wmma}
