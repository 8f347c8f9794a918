"""A warp's matrix product, with the rounding of an H100's tensor cores.

All elements come as float64. The four lanes of a group hold one row of the results, two columns
each. A vector of factors has four terms: of A, eight rows for each; of B, for each the four even
columns and then the odd ones. Beside it is a vector of their exponents' powers of two.
"""

from typing import Annotated

from refcheck.emulator.engine.state import LANES, NativeOp, Warp
from refcheck.emulator.engine.vectors import vector
from refcheck.emulator.native.dialect import Array, Struct, copy

_TERMS = range(4)


class Factors(Struct):
    # Values and powers: of A's first eight rows, of its next eight, and of B.
    a: Annotated[Array[int], 4]
    b: Annotated[Array[int], 2]


class ProductOp(NativeOp):
    """`Factors` follow it."""

    # Terms are cut to a grid this far below the largest, and summed exactly. If it is 0, they are
    # joined by fused multiply-adds.
    steps: int
    results: int
    # For each result: the accumulator, its power, and the sum.
    registers: Annotated[Array[int], 12]
    count: int


def _doubles(name: str, argument: int) -> str:
    return f"${name}.p = inttoptr i64 #{argument} to ptr\n${name} = load VD, ptr ${name}.p, align 8"


def _spread(name: str, argument: int, term: int, sources: list[int]) -> str:
    part, order = f"<{max(sources) + 1} x double>", ", ".join(f"i32 {n}" for n in sources)
    return "\n".join([
        f"${name}.n = add i64 #{argument}, {64 * term}",
        f"${name}.p = inttoptr i64 ${name}.n to ptr",
        f"${name}.v = load {part}, ptr ${name}.p, align 8",
        f"${name} = shufflevector {part} ${name}.v, {part} poison, V32 <{order}>",
    ])  # fmt: skip


def _fold(*lines: str) -> list[str]:
    """Over four terms: `lines` make `$new` of `$old`, `$a` and `$b`. `$t@` is a term's own."""
    text = [_doubles("c0", 0)]
    for n in _TERMS:
        text += [
            _spread(f"a{n}", 1, n, [lane // 4 for lane in range(LANES)]),
            _spread(f"b{n}", 2, n, [lane % 4 for lane in range(LANES)]),
        ]
        for line in lines:
            line = line.replace("$old", f"$c{n}").replace("$new", f"$c{n + 1}")
            text.append(line.replace("@,", f"{n},").replace("@ ", f"{n} ").replace("@)", f"{n})"))
    return [*text, f"store VD $c{len(_TERMS)}, ptr $c0.p, align 8"]


_raise_top = vector(
    *_fold(
        "$t@ = fmul VD $a@, $b@ ",
        "$u@ = fcmp ogt VD $t@, $old",
        "$new = select V1 $u@, VD $t@, VD $old",
    )
)
"""(top, powers of a, powers of b)"""
_scale = vector(
    _doubles("c", 0),
    _doubles("top", 1),
    "$n = sitofp i64 #2 to double",
    "$one = insertelement VD poison, double $n, i32 0",
    "$steps = shufflevector VD $one, VD poison, V32 zeroinitializer",
    "$scale = fdiv VD $steps, $top",
    "store VD $scale, ptr $top.p, align 8",
    "$scaled = fmul VD $c, $scale",
    "$d = call VD @llvm.trunc(VD $scaled)",
    "store VD $d, ptr $c.p, align 8",
)
"""(sum, top, steps): the top becomes the scale that makes the grid's step 1."""
_add_cut = vector(
    _doubles("scale", 3),
    *_fold(
        "$t@ = fmul VD $a@, $b@ ",
        "$u@ = fmul VD $t@, $scale",
        "$w@ = call VD @llvm.trunc(VD $u@)",
        "$new = fadd VD $old, $w@ ",
    ),
)
"""(sum, a, b, scale)"""
_unscale = vector(
    _doubles("c", 0),
    _doubles("scale", 1),
    "$d = fdiv VD $c, $scale",
    "store VD $d, ptr $c.p, align 8",
)
_add_fused = vector(*_fold("$new = call VD @llvm.fma(VD $a@, VD $b@, VD $old)"))


def dot_products(warp: Warp, op: ProductOp) -> NativeOp:
    """The whole warp is here."""
    top, base = warp.launch.addresses.address, warp.address
    factors = Array[Factors].at(op.address + ProductOp.BYTES)
    for result in range(op.results):
        half, column = result & 2, base + 32 * (result & 1)
        total = base + op.registers[3 * result + 2]
        copy(total, base + op.registers[3 * result], 8 * LANES)
        if not op.steps:
            for n in range(op.count):
                _add_fused(total, base + factors[n].a[half], column + factors[n].b[0])
            continue
        copy(top, base + op.registers[3 * result + 1], 8 * LANES)
        for n in range(op.count):
            _raise_top(top, base + factors[n].a[half + 1], column + factors[n].b[1])
        _scale(total, top, op.steps)
        for n in range(op.count):
            _add_cut(total, base + factors[n].a[half], column + factors[n].b[0], top)
        _unscale(total, top)
    return op.next
