"""What the compiled kernels of both devices are made of. It gives the same bits on either."""

import math
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from refcheck.arrays.addressing import inlined, read_word, write
from refcheck.strategies.kernels import operands, rule
from refcheck.strategies.kernels.rule import Tally

_I32, _I64, _F32, _F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()


def _operation(result: Any, operands: tuple[Any, ...], emit: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    signature = result(*operands)
    typers = {
        1: lambda context, x: (signature, code),
        2: lambda context, x, y: (signature, code),
    }
    return intrinsic(typers[len(operands)])


def _product(builder: Any, x: Any, y: Any) -> Any:
    if not builder.module.triple.startswith("nvptx"):
        return builder.fmul(x, y)
    # The GPU's compiler would fuse a plain product with the sum after it, and round differently.
    kind = ir.FunctionType(_F64, [_F64, _F64])
    multiply = cgutils.get_or_insert_function(builder.module, kind, "__nv_dmul_rn")
    return builder.call(multiply, [x, y])


def _sum_in_any_order(builder: Any, total: Any, term: Any) -> Any:
    on_gpu = builder.module.triple.startswith("nvptx")
    return builder.fadd(total, term, flags=() if on_gpu else ("reassoc", "nsz"))


_FLOAT, _WORD = types.float64, types.int64

bits_of = _operation(_WORD, (_FLOAT,), lambda builder, x: builder.bitcast(x, _I64))
from_bits = _operation(_FLOAT, (_WORD,), lambda builder, x: builder.bitcast(x, _F64))
product = _operation(_FLOAT, (_FLOAT, _FLOAT), _product)
sum_in_any_order = _operation(_FLOAT, (_FLOAT, _FLOAT), _sum_in_any_order)
larger = _operation(
    _WORD,
    (_WORD, _WORD),
    lambda builder, x, y: builder.select(builder.icmp_signed(">", x, y), x, y),
)


@intrinsic
def select(typing_context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, with no branch."""
    kind = types.unliteral(chosen)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return kind(types.boolean, kind, kind), emit


def _compiled_rule() -> dict[str, Any]:
    """The functions of rule.py once more, in a scope where intrinsics stand for NumPy's calls."""
    scope = vars(rule) | {
        "bits_of": bits_of,
        "from_bits": from_bits,
        "larger": larger,
        "product": product,
        "select": select,
        "sqrt": math.sqrt,
        "sum_in_any_order": sum_in_any_order,
    }
    for name, value in scope.items():
        if isinstance(value, FunctionType) and value.__module__ == rule.__name__:
            scope[name] = inlined(FunctionType(value.__code__, scope))
    return scope


_RULE = _compiled_rule()
assess, absorb, screen = _RULE["assess"], _RULE["absorb"], _RULE["screen"]
is_calm, joined, with_squares = _RULE["is_calm"], _RULE["joined"], _RULE["with_squares"]


@inlined
def store_tally(row: int, tally: Tally, skipped: int, first: int, worst_index: int) -> None:
    write(row + 8 * operands.MISMATCHES, tally[0])
    write(row + 8 * operands.SKIPPED, skipped)
    write(row + 8 * operands.MAX_ERROR, tally[1])
    write(row + 8 * operands.MAX_RELATIVE, tally[2])
    write(row + 8 * operands.MAX_RATIO, tally[3])
    write(row + 8 * operands.PEAK, tally[4])
    write(row + 8 * operands.SAW_FINITE, tally[5])
    write(row + 8 * operands.ZERO_FAILS, tally[6])
    write(row + 8 * operands.WORST, tally[7])
    write(row + 8 * operands.SQUARES, tally[8])
    write(row + 8 * operands.FIRST_INDEX, first)
    write(row + 8 * operands.WORST_INDEX, worst_index)


@inlined
def load_tally(row: int) -> tuple[Tally, int, int, int]:
    tally = (
        read_word(row + 8 * operands.MISMATCHES),
        read_word(row + 8 * operands.MAX_ERROR),
        read_word(row + 8 * operands.MAX_RELATIVE),
        read_word(row + 8 * operands.MAX_RATIO),
        read_word(row + 8 * operands.PEAK),
        read_word(row + 8 * operands.SAW_FINITE),
        read_word(row + 8 * operands.ZERO_FAILS),
        read_word(row + 8 * operands.WORST),
        from_bits(read_word(row + 8 * operands.SQUARES)),
    )
    first = read_word(row + 8 * operands.FIRST_INDEX)
    worst_index = read_word(row + 8 * operands.WORST_INDEX)
    return tally, read_word(row + 8 * operands.SKIPPED), first, worst_index


# An element of any type loads as two float64 numbers, exactly. The second is the imaginary part,
# or what rounding a 64-bit integer left over, or zero. The code is branch-free, so that loops over
# it vectorise, and needs no hardware support for 16-bit floats.
_GLOBAL_MEMORY = 1
_PAIR = types.UniTuple(types.float64, 2)


def _raw(builder: Any, code: int, address: Any, on_gpu: bool) -> Any:
    size = operands.part_bytes(code)
    pointer = ir.IntType(8 * size).as_pointer(_GLOBAL_MEMORY if on_gpu else 0)
    raw = builder.load(builder.inttoptr(address, pointer), align=size if on_gpu else 1)
    return builder.bswap(raw) if code & operands.SWAPPED else raw


def _from_float16(builder: Any, raw: Any) -> Any:
    bits = builder.zext(raw, _I32)
    magnitude = builder.and_(bits, _I32(0x7FFF))
    special = builder.icmp_signed(">=", magnitude, _I32(0x7C00))
    exponent_shift = builder.select(special, _I32((255 - 31) << 23), _I32((127 - 15) << 23))
    normal = builder.add(builder.shl(magnitude, _I32(13)), exponent_shift)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, _F32), _F32(2.0**-24)), _I32)
    value = builder.select(builder.icmp_signed("<", magnitude, _I32(0x400)), subnormal, normal)
    sign = builder.shl(builder.xor(bits, magnitude), _I32(16))
    return builder.bitcast(builder.or_(value, sign), _F32)


def _from_64_bits(builder: Any, raw: Any, signed: bool) -> tuple[Any, Any]:
    to_float = builder.sitofp if signed else builder.uitofp
    high = to_float(builder.trunc(builder.lshr(raw, _I64(32)), _I32), _F64)
    high = builder.fmul(high, _F64(2.0**32))
    low = builder.uitofp(builder.trunc(raw, _I32), _F64)
    nearest = builder.fadd(high, low)
    return nearest, builder.fsub(low, builder.fsub(nearest, high))


def _part(builder: Any, code: int, address: Any, table: Any, on_gpu: bool) -> tuple[Any, Any]:
    base, zero = code & operands.BASE_MASK, _F64(0)
    if base == operands.POSITION:
        return builder.bitcast(address, _F64), zero
    raw = _raw(builder, code, address, on_gpu)
    if base == operands.TABLE:
        entry = builder.add(table, builder.shl(builder.zext(raw, _I64), _I64(3)))
        return builder.load(builder.inttoptr(entry, _F64.as_pointer())), zero
    if base in (operands.INT16, operands.INT32):
        return builder.sitofp(raw, _F64), zero
    if base in (operands.UINT16, operands.UINT32):
        return builder.uitofp(raw, _F64), zero
    if base in (operands.INT64, operands.UINT64):
        nearest, remainder = _from_64_bits(builder, raw, base == operands.INT64)
        return nearest, remainder if code & operands.WITH_REMAINDER else zero
    if base == operands.FLOAT64:
        return builder.bitcast(raw, _F64), zero
    if base == operands.FLOAT16:
        return builder.fpext(_from_float16(builder, raw), _F64), zero
    if base == operands.BFLOAT16:
        raw = builder.shl(builder.zext(raw, _I32), _I32(16))
    return builder.fpext(builder.bitcast(raw, _F32), _F64), zero


def _element(builder: Any, code: int, address: Any, table: Any, on_gpu: bool) -> Any:
    first, second = _part(builder, code, address, table, on_gpu)
    if code & operands.COMPLEX_FORMAT:
        imaginary = builder.add(address, _I64(operands.part_bytes(code)))
        second = _part(builder, code, imaginary, table, on_gpu)[0]
    return cgutils.pack_array(builder, [first, second])


@intrinsic(prefer_literal=True)
def load_known(typing_context: Any, code: Any, address: Any, table: Any) -> Any:
    """Load from host memory, in a format that is a constant."""
    if not isinstance(code, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _element(builder, code.literal_value, arguments[1], arguments[2], on_gpu=False)

    return _PAIR(code, types.int64, types.int64), emit


@intrinsic
def load_any(typing_context: Any, code: Any, address: Any, table: Any) -> Any:
    """Load from GPU memory. With a constant format, the compiler keeps only its case."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = cgutils.alloca_once(builder, ir.ArrayType(_F64, 2), zfill=True)
        done = builder.append_basic_block()
        switch = builder.switch(arguments[0], done)
        for known in operands.DEVICE_FORMATS:
            case = builder.append_basic_block()
            switch.add_case(_I64(known), case)
            builder.position_at_end(case)
            builder.store(_element(builder, known, arguments[1], arguments[2], True), result)
            builder.branch(done)
        builder.position_at_end(done)
        return builder.load(result)

    return _PAIR(types.int64, types.int64, types.int64), emit
