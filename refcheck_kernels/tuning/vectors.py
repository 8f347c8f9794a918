"""Loads and stores of up to 16 bytes at once, in plain LLVM IR, which the emulator runs too.

    load(registers, first, memory, offset, count)
    store(memory, offset, registers, first, count)

`registers` is a local array, and values are cast between its type and that of `memory`. `first`
and `offset` count elements from an array's start, whatever its shape. `count` is a constant, and
the address in `memory` must be a multiple of the bytes moved.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

_WORD = cgutils.int32_t
# The compiler splits a vector of more lanes, so eight 16-bit elements move as four words.
_MOST_LANES = 4


def element_pointer(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """For the types and values of an array and an offset."""
    data = context.make_array(kinds[0])(context, builder, values[0]).data
    return builder.gep(data, [context.cast(builder, values[1], kinds[1], types.int64)], True)


def _as_vector(builder: Any, pointer: Any, count: int) -> Any:
    lane, lanes = (pointer.type.pointee, count) if count <= _MOST_LANES else (_WORD, count // 2)
    return builder.bitcast(pointer, ir.VectorType(lane, lanes).as_pointer())


def _bytes_moved(memory: Any, count: Any) -> int:
    """0 if no instruction moves that many."""
    if not isinstance(count, types.IntegerLiteral) or count.literal_value not in (1, 2, 4, 8):
        return 0
    size = count.literal_value * memory.dtype.bitwidth // 8
    return size if 2 * count.literal_value <= size <= 16 else 0


def _halves(builder: Any, word: Any) -> list[Any]:
    return [builder.trunc(bits, ir.IntType(16)) for bits in (word, builder.lshr(word, _WORD(16)))]


def _word(builder: Any, low: Any, high: Any) -> Any:
    return builder.or_(builder.zext(low, _WORD), builder.shl(builder.zext(high, _WORD), _WORD(16)))


@intrinsic
def load(typing: Any, registers: Any, first: Any, memory: Any, offset: Any, count: Any) -> Any:
    if not (size := _bytes_moved(memory, count)):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = element_pointer(context, builder, signature.args[:2], arguments[:2])
        source = element_pointer(context, builder, signature.args[2:], arguments[2:])
        vector = builder.load(_as_vector(builder, source, count.literal_value), align=size)
        lanes = [builder.extract_element(vector, _WORD(i)) for i in range(vector.type.count)]
        if count.literal_value > _MOST_LANES:
            lanes = [half for word in lanes for half in _halves(builder, word)]
        for i, lane in enumerate(lanes):
            value = context.cast(builder, lane, memory.dtype, registers.dtype)
            builder.store(value, builder.gep(target, [_WORD(i)], True))

    return types.void(registers, first, memory, offset, count), emit


@intrinsic
def store(typing: Any, memory: Any, offset: Any, registers: Any, first: Any, count: Any) -> Any:
    if not (size := _bytes_moved(memory, count)):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = element_pointer(context, builder, signature.args[:2], arguments[:2])
        source = element_pointer(context, builder, signature.args[2:], arguments[2:])
        places = [builder.gep(source, [_WORD(i)], True) for i in range(count.literal_value)]
        lanes = [
            context.cast(builder, builder.load(place), registers.dtype, memory.dtype)
            for place in places
        ]
        if count.literal_value > _MOST_LANES:
            lanes = [_word(builder, *lanes[i : i + 2]) for i in range(0, len(lanes), 2)]
        target = _as_vector(builder, target, count.literal_value)
        vector = ir.Constant(target.type.pointee, ir.Undefined)
        for i, lane in enumerate(lanes):
            vector = builder.insert_element(vector, lane, _WORD(i))
        builder.store(vector, target, align=size)

    return types.void(memory, offset, registers, first, count), emit


@intrinsic
def address(typing: Any, array: Any) -> Any:
    """That of an array's first element."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), emit
