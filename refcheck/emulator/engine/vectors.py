"""What the runtime does to all 32 lanes at once. The lanes are arrays in memory, or bit masks."""

from collections.abc import Callable, Iterable
from typing import Any

from refcheck.emulator.engine.state import LANES, Launch, NativeOp, Warp
from refcheck.emulator.native.dialect import (
    inline,
    instructions,
    leading_zeros,
    load32,
    trailing_zeros,
)


def vector(*lines: str, returns: type | None = None) -> Callable[..., Any]:
    """In a line, `$x` is a temporary, `V32` or `VD` a vector type and `#0` an argument."""
    text = "\n".join(lines).replace("$", "{r}.")
    for bits in (1, 32, 64):
        text = text.replace(f"V{bits}", f"<{LANES} x i{bits}>")
    for number in range(6):
        text = text.replace(f"#{number}", f"{{{number}}}")
    return instructions(text.replace("VD", f"<{LANES} x double>"), returns)


def _load(name: str, argument: int, bits: int) -> str:
    return (
        f"${name}.p = inttoptr i64 #{argument} to ptr\n"
        f"${name} = load V{bits}, ptr ${name}.p, align 4"
    )


def _store(name: str, argument: int, bits: int) -> str:
    return (
        f"${name}.q = inttoptr i64 #{argument} to ptr\n"
        f"store V{bits} ${name}, ptr ${name}.q, align 4"
    )


def _splat(name: str, argument: int, bits: int) -> str:
    return (
        f"${name}.s = {'trunc' if bits < 64 else 'bitcast'} i64 #{argument} to i{bits}\n"
        f"${name}.i = insertelement V{bits} poison, i{bits} ${name}.s, i32 0\n"
        f"${name} = shufflevector V{bits} ${name}.i, V{bits} poison, V32 zeroinitializer"
    )


def _mask(argument: int) -> str:
    return f"$m.w = trunc i64 #{argument} to i32\n$m = bitcast i32 $m.w to V1"


def _as_mask(name: str) -> str:
    return f"${name}.w = bitcast V1 ${name} to i32\n{{r}} = zext i32 ${name}.w to i64"


def _put(bits: int) -> Callable[..., None]:
    blend = f"$c = select V1 $m, V{bits} $b, V{bits} $a"
    return vector(_load("a", 0, bits), _mask(1), _splat("b", 2, bits), blend, _store("c", 0, bits))


def _equal(bits: int) -> Callable[..., int]:
    test = f"$c = icmp eq V{bits} $a, $b"
    return vector(_load("a", 0, bits), _splat("b", 1, bits), test, _as_mask("c"), returns=int)


def _into_register(bits: int, *lines: str) -> Callable[..., int]:
    """`lines` make `$v`. Returns the lanes that got all ones."""
    return vector(
        "$base = inttoptr i64 #2 to ptr",
        "$table = inttoptr i64 #3 to ptr",
        *lines,
        _load("a", 0, bits),
        _mask(1),
        f"$c = select V1 $m, V{bits} $v, V{bits} $a",
        _store("c", 0, bits),
        f"$ones = icmp eq V{bits} $v, splat (i{bits} -1)",
        _as_mask("ones"),
        returns=int,
    )


def _gather(bits: int, offset_bits: int = 64) -> Callable[..., int]:
    """One load for each lane: a processor's own gather takes several times as long."""
    lines, vector = [], "poison"
    for n in range(LANES):
        lines += [
            f"$t{n} = getelementptr i{offset_bits}, ptr $table, i64 {n}",
            f"$n{n} = load i{offset_bits}, ptr $t{n}",
            f"$o{n} = {'zext' if offset_bits < 64 else 'bitcast'} i{offset_bits} $n{n} to i64",
            f"$p{n} = getelementptr i8, ptr $base, i64 $o{n}",
            f"$e{n} = load i{bits}, ptr $p{n}, align 1",
            (
                f"$v{n if n < LANES - 1 else ''} = insertelement V{bits} {vector}, "
                f"i{bits} $e{n}, i32 {n}"
            ),
        ]
        vector = f"$v{n}"
    return _into_register(bits, *lines)


def _constants(values: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {value}' for value in values)}>"


def _gather_eights(width: int) -> Callable[..., int]:
    """One load of `width` words for each eight lanes, at the offset of the first."""
    lines, part, so_far = [], f"<{width} x i32>", "poison"
    repeated = _constants(lane % width for lane in range(LANES))
    for first in range(0, LANES, 8):
        merged = _constants(lane + LANES * (lane < first) for lane in range(LANES))
        result = f"$v{first}" if first < LANES - 8 else "$v"
        lines += [
            f"$t{first} = getelementptr i32, ptr $table, i64 {first}",
            f"$n{first} = load i32, ptr $t{first}",
            f"$o{first} = zext i32 $n{first} to i64",
            f"$p{first} = getelementptr i8, ptr $base, i64 $o{first}",
            f"$e{first} = load {part}, ptr $p{first}, align 1",
            f"$w{first} = shufflevector {part} $e{first}, {part} poison, V32 {repeated}",
            f"{result} = shufflevector V32 $w{first}, V32 {so_far}, V32 {merged}",
        ]
        so_far = result
    return _into_register(32, *lines)


def _run(bits: int) -> Callable[..., int]:
    return _into_register(bits, f"$v = load V{bits}, ptr $base, align 1")


def _in_window(bits: int) -> Callable[..., None]:
    return vector(
        _load("a", 1, bits),
        f"$low = {'trunc' if bits == 64 else 'bitcast'} V{bits} $a to V32",
        _splat("d", 2, 32),
        _splat("w", 3, 64),
        "$sum = add V32 $low, $d",
        "$wide = sext V32 $sum to V64",
        "$c = add V64 $wide, $w",
        _store("c", 0, 64),
    )


put32, put64 = _put(32), _put(64)
"""(array, lanes, value)"""
blend32 = vector(
    _load("a", 0, 32),
    _mask(1),
    _load("b", 2, 32),
    "$c = select V1 $m, V32 $b, V32 $a",
    _store("c", 0, 32),
)
"""(array, lanes, other array)"""
equal32, equal64 = _equal(32), _equal(64)
"""(array, value): the lanes that hold it."""
gather32, gather64, gather32_near = _gather(32), _gather(64), _gather(32, offset_bits=32)
"""(register, lanes, base, offsets): the lanes that got all ones."""
gather_repeats, gather_runs = _gather_eights(1), _gather_eights(8)
"""Likewise, where each eight lanes load one word, or eight that lie end to end."""
steps_in_eights = vector(
    _load("a", 0, 32),
    _splat("step", 1, 32),
    f"$first = shufflevector V32 $a, V32 poison, V32 {_constants(n & -8 for n in range(LANES))}",
    f"$steps = mul V32 $step, {_constants(n % 8 for n in range(LANES))}",
    "$b = add V32 $first, $steps",
    "$c = icmp eq V32 $a, $b",
    "$all = call i1 @llvm.vector.reduce.and(V1 $c)",
    "{r} = zext i1 $all to i64",
    returns=int,
)
"""(32-bit offsets, step): whether they go up by that within each eight lanes."""
run32, run64 = _run(32), _run(64)
"""As the gathers, for elements that lie end to end at `base`."""
is_run = vector(
    _load("a", 0, 64),
    _splat("first", 1, 64),
    _splat("step", 2, 64),
    f"$steps = mul V64 $step, <{', '.join(f'i64 {n}' for n in range(LANES))}>",
    "$b = add V64 $first, $steps",
    "$c = icmp eq V64 $a, $b",
    "$all = call i1 @llvm.vector.reduce.and(V1 $c)",
    "{r} = zext i1 $all to i64",
    returns=int,
)
"""(array, first, step)"""
any_bits = vector(
    "$p = inttoptr i64 #0 to ptr",
    f"$a = load <{LANES} x i8>, ptr $p, align 1",
    f"$all = call i8 @llvm.vector.reduce.or(<{LANES} x i8> $a)",
    "{r} = zext i8 $all to i64",
    returns=int,
)
"""(address): the bits that any of 32 bytes has."""
narrow = vector(_load("a", 1, 64), "$c = trunc V64 $a to V32", _store("c", 0, 32))
"""(32-bit copy, register)"""
window32, window64 = _in_window(32), _in_window(64)
"""(addresses, register, displacement, window): generic addresses from 32-bit ones."""
displace = vector(_load("a", 1, 64), _splat("d", 2, 64), "$c = add V64 $a, $d", _store("c", 0, 64))
"""(addresses, register, displacement)"""
least64 = vector(
    _load("a", 0, 64),
    _mask(1),
    "$c = select V1 $m, V64 $a, V64 splat (i64 9223372036854775807)",
    "{r} = call i64 @llvm.vector.reduce.smin(V64 $c)",
    returns=int,
)
"""(array, lanes)"""
within = vector(
    _load("a", 1, 64),
    _splat("start", 2, 64),
    _splat("last", 3, 64),
    _splat("low", 4, 64),
    _splat("bias", 5, 64),
    "$from = sub V64 $a, $start",
    "$fits = icmp ule V64 $from, $last",
    "$safe = select V1 $fits, V64 $from, V64 zeroinitializer",
    "$c = add V64 $safe, $bias",
    _store("c", 0, 64),
    "$rest = and V64 $a, $low",
    "$aligned = icmp eq V64 $rest, zeroinitializer",
    "$both = and V1 $fits, $aligned",
    _as_mask("both"),
    returns=int,
)
"""(offsets, addresses, start, last offset, alignment - 1, bias): the lanes inside and aligned.

A lane outside gets the first offset, so that a gather need not leave it out."""
_BOUNDS = (
    "$lows = select V1 $m, V32 $c, V32 splat (i32 -1)",
    "$highs = select V1 $m, V32 $c, V32 zeroinitializer",
    "$low = call i32 @llvm.vector.reduce.umin(V32 $lows)",
    "$high = call i32 @llvm.vector.reduce.umax(V32 $highs)",
    "$low.w = zext i32 $low to i64",
    "$high.w = zext i32 $high to i64",
    "$up = shl i64 $high.w, 32",
    "{r} = or i64 $up, $low.w",
)
narrow_and_bound = vector(
    _load("a", 1, 64),
    _mask(2),
    "$c = trunc V64 $a to V32",
    _store("c", 0, 32),
    *_BOUNDS,
    returns=int,
)
"""(32-bit copy, offsets, lanes): the least offset, with the greatest in the upper half."""
displace_and_bound = vector(
    _load("a", 1, 32),
    _mask(2),
    _splat("d", 3, 32),
    _splat("bits", 4, 32),
    "$sum = add V32 $a, $d",
    "$own = select V1 $m, V32 $sum, V32 zeroinitializer",
    _store("own", 0, 32),
    "$rest = and V32 $own, $bits",
    "$odd = icmp ne V32 $rest, zeroinitializer",
    "$c = select V1 $odd, V32 splat (i32 -1), V32 $own",
    *_BOUNDS,
    returns=int,
)
"""(offsets, register, lanes, displacement, alignment - 1): likewise; a misaligned one is huge."""
rotated = instructions(
    "{r}.a = trunc i64 {0} to i32\n{r}.n = trunc i64 {1} to i32\n"
    "{r}.c = call i32 @llvm.fshl(i32 {r}.a, i32 {r}.a, i32 {r}.n)\n{r} = zext i32 {r}.c to i64"
)


@inline
def executing(warp: Warp, op: NativeOp) -> int:
    return warp.active & (load32(warp.address + op.guard) ^ op.negation)


@inline
def next_lane(launch: Launch, lanes: int) -> int:
    return 63 - leading_zeros(lanes) if launch.is_reordered else trailing_zeros(lanes)


@inline
def thread_of(warp: Warp, lane: int) -> int:
    return warp.block.number << 10 | warp.index << 5 | lane
