"""Loads, stores and copies at plain addresses, for code that Numba compiles for either device."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# On the CPU such a function must not add two variables to make an address that it reads or writes.
# LLVM may take the offset for the pointer; inlined where that is 0, the access counts as null's.
inlined = njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def _reader(kind: Any) -> Any:
    def read(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = context.get_value_type(kind).as_pointer()
            return builder.load(builder.inttoptr(arguments[0], pointer))

        return kind(types.int64), emit

    return intrinsic(read)


read_byte = _reader(types.uint8)
read_word = _reader(types.int64)
read_float32 = _reader(types.float32)
read_float64 = _reader(types.float64)


@intrinsic
def write(typing_context: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, stored = arguments
        builder.store(stored, builder.inttoptr(target, stored.type.as_pointer()))
        return context.get_dummy_value()

    return types.none(types.int64, types.unliteral(value)), emit


@intrinsic
def move(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy 1, 2, 4 or 8 aligned bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for width in (1, 2, 4, 8):
            pointer = ir.IntType(8 * width).as_pointer()
            with builder.if_then(builder.icmp_signed("==", arguments[2], arguments[2].type(width))):
                value = builder.load(builder.inttoptr(arguments[1], pointer))
                builder.store(value, builder.inttoptr(arguments[0], pointer))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), emit


def copy_kernel() -> tuple[Any, tuple[Any, ...]]:
    """The CUDA kernel that fills, copies and gathers strided arrays."""
    from numba import cuda

    def copy(
        target: int, source: int, count: int, table: int, axes: int, word: int, offsets: int
    ) -> None:
        """`offsets`, if not null, holds a source offset for each index of the slowest axis."""
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            rest, to, at = position, target, source
            for axis in range(axes):
                row = table + 24 * axis
                index = rest
                if axis < axes - 1:
                    rest, index = divmod(rest, read_word(row))
                elif offsets:
                    at += read_word(offsets + 8 * index)
                to += index * read_word(row + 8)
                at += index * read_word(row + 16)
            move(to, at, word)

    return copy, (types.int64,) * 7


def spans_kernel() -> tuple[Any, tuple[Any, ...]]:
    """The CUDA kernel that says at `answer` whether runs of bytes differ, or else writes them."""
    from numba import cuda

    def spans(table: int, count: int, answer: int) -> None:
        """A source that has a period is a pattern, at that offset in the table."""
        differs = False
        for row in range(table, table + 40 * count, 40):
            target, source, period = read_word(row), read_word(row + 16), read_word(row + 24)
            word = read_word(row + 32)
            for offset in range(cuda.grid(1) * word, read_word(row + 8), cuda.gridsize(1) * word):
                to = target + offset
                at = table + source + offset % period if period else source + offset
                if not answer:
                    move(to, at, word)
                elif word == 8:
                    differs |= read_word(to) != read_word(at)
                else:
                    differs |= read_byte(to) != read_byte(at)
        if differs:
            write(answer, 1)

    return spans, (types.int64,) * 3
