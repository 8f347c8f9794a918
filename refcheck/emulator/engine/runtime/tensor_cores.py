"""A warp's matrix product, with the rounding of an H100's tensor cores.

All elements come as float64. In a fragment the four lanes of a group hold parts of one row of A,
or one column of B, and a lane's results are in the row of its group.
"""

from refcheck.emulator.engine.state import LANES, Op, Trailing, Warp
from refcheck.emulator.engine.vectors import vector
from refcheck.emulator.native.dialect import copy

# Terms are cut to a grid and summed exactly, or joined by fused multiply-adds.
ALIGNED, FUSED = range(2)
_FRACTION_BITS = 25


class ProductOp(Op):
    mode: int
    # The least power of two that the operands' type has for an exponent, and the accumulator's.
    least_power: int
    least_accumulator_power: int
    accumulator: int
    result: int
    count: int
    # For each term: the register of A, its lane in a group, and the same for B.
    terms: Trailing


def _doubles(name: str, argument: int, lanes: list[int] | None = None) -> str:
    order = ", ".join(f"i32 {lane}" for lane in lanes or range(LANES))
    return (
        f"${name}.p = inttoptr i64 #{argument} to ptr\n${name}.all = load VD, ptr ${name}.p, "
        "align 8\n"
        f"${name} = shufflevector VD ${name}.all, VD poison, V32 <{order}>"
    )


def _power(name: str, least: int) -> str:
    """The power of two of a number's exponent field; zero for zero."""
    return "\n".join([
        f"${name}.b = bitcast VD ${name} to V64",
        f"${name}.e = and V64 ${name}.b, splat (i64 {0x7FF << 52})",
        f"${name}.i = insertelement V64 poison, i64 #{least}, i32 0",
        f"${name}.l = shufflevector V64 ${name}.i, V64 poison, V32 zeroinitializer",
        f"${name}.m = call V64 @llvm.umax(V64 ${name}.e, V64 ${name}.l)",
        f"${name}.f = call V64 @llvm.umin(V64 ${name}.m, V64 splat (i64 {1023 + 128 << 52}))",
        f"${name}.z = icmp eq V64 ${name}.e, zeroinitializer",
        f"${name}.s = select V1 ${name}.z, V64 zeroinitializer, V64 ${name}.f",
        f"${name}.power = bitcast V64 ${name}.s to VD",
    ])  # fmt: skip


_FACTORS = (
    _doubles("a", 1, [lane & ~3 for lane in range(LANES)]),
    _doubles("b", 2, [8 * (lane % 4) for lane in range(LANES)]),
    _doubles("c", 0),
)
_STORE = "store VD $d, ptr $c.p, align 8"
_start = vector(
    _doubles("c", 0),
    _doubles("a", 1),
    _power("a", 2),
    "$d = call VD @llvm.maxnum(VD $a.power, VD splat (double 0x2000000000000000))",
    _STORE,
)
"""(top, accumulator, least power)"""
_raise_top = vector(
    *_FACTORS,
    _power("a", 3),
    _power("b", 3),
    "$both = fmul VD $a.power, $b.power",
    "$is = fcmp ogt VD $both, $c",
    "$d = select V1 $is, VD $both, VD $c",
    _STORE,
)
"""(top, a, b, least power)"""
_scale = vector(
    _doubles("c", 0),
    _doubles("top", 1),
    f"$scale = fdiv VD splat (double {2.0**_FRACTION_BITS}), $top",
    "store VD $scale, ptr $top.p, align 8",
    "$scaled = fmul VD $c, $scale",
    "$d = call VD @llvm.trunc(VD $scaled)",
    _STORE,
)
"""(sum, top): the top becomes the scale that makes the grid's step 1."""
_add_cut = vector(
    *_FACTORS,
    _doubles("scale", 3),
    "$product = fmul VD $a, $b",
    "$scaled = fmul VD $product, $scale",
    "$cut = call VD @llvm.trunc(VD $scaled)",
    "$d = fadd VD $c, $cut",
    _STORE,
)
"""(sum, a, b, scale)"""
_unscale = vector(_doubles("c", 0), _doubles("scale", 1), "$d = fdiv VD $c, $scale", _STORE)
_add_fused = vector(*_FACTORS, "$d = call VD @llvm.fma(VD $a, VD $b, VD $c)", _STORE)


def dot_products(warp: Warp, op: ProductOp) -> Op:
    """One result for each lane. The whole warp is here."""
    total, top, terms = warp.address + op.result, warp.launch.addresses.address, op.terms
    copy(total, warp.address + op.accumulator, 8 * LANES)
    if op.mode == ALIGNED:
        _start(top, total, op.least_accumulator_power)
        for n in range(op.count):
            a, b = terms[4 * n] + 8 * terms[4 * n + 1], terms[4 * n + 2] + 8 * terms[4 * n + 3]
            _raise_top(top, warp.address + a, warp.address + b, op.least_power)
        _scale(total, top)
    for n in range(op.count):
        a, b = terms[4 * n] + 8 * terms[4 * n + 1], terms[4 * n + 2] + 8 * terms[4 * n + 3]
        if op.mode == ALIGNED:
            _add_cut(total, warp.address + a, warp.address + b, top)
        else:
            _add_fused(total, warp.address + a, warp.address + b)
    if op.mode == ALIGNED:
        _unscale(total, top)
    return op.next
