"""The CUDA kernels that timing needs for itself. Importing this loads Numba's CUDA target."""

from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

from refcheck.arrays.addressing import move, read_byte, read_float32, read_float64, read_word, write


def _assemble(builder: Any, text: str, constraints: str, arguments: Any) -> Any:
    kind = ir.FunctionType(ir.IntType(64), [argument.type for argument in arguments])
    return builder.asm(kind, text, constraints, arguments, side_effect=True)


@intrinsic
def _nanoseconds(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _assemble(builder, "mov.u64 $0, %globaltimer;", "=l", arguments)

    return types.int64(), emit


@intrinsic
def _read_afresh(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _assemble(builder, "ld.volatile.u64 $0, [$1];", "=l,l", arguments)

    return types.int64(types.int64), emit


def wait_kernel() -> tuple[Any, tuple[Any, ...]]:
    def wait(nanoseconds: int, flag: int, elapsed: int) -> None:
        """Spins for that long, or until the word at `flag` is set. Either address may be null."""
        start = now = _nanoseconds()
        while now - start < nanoseconds and not (flag and _read_afresh(flag)):
            now = _nanoseconds()
        if elapsed:
            write(elapsed, now - start)

    return wait, (types.int64,) * 3


def read_kernel() -> tuple[Any, tuple[Any, ...]]:
    def read(zeros: int, words: int) -> None:
        found = 0
        for word in range(cuda.grid(1), words, cuda.gridsize(1)):
            found |= read_word(zeros + 8 * word)
        # It never happens, but the compiler must now keep the loads.
        if found:
            write(zeros, 0)

    return read, (types.int64,) * 2


def scale_kernel() -> tuple[Any, tuple[Any, ...]]:
    def scale(
        target: int,
        source: int,
        count: int,
        table: int,
        axes: int,
        word: int,
        products: int,
        factor: float,
    ) -> None:
        """A value of one or two bytes is looked up in `products`, whatever its format."""
        for position in range(cuda.grid(1), count, cuda.gridsize(1)):
            rest, to, at = position, target, source
            for axis in range(axes):
                row = table + 24 * axis
                index = rest
                if axis < axes - 1:
                    rest, index = divmod(rest, read_word(row))
                to += index * read_word(row + 8)
                at += index * read_word(row + 16)
            if word == 8:
                write(to, read_float64(at) * factor)
            elif word == 4:
                write(to, read_float32(at) * types.float32(factor))
            else:
                bits = types.int64(read_byte(at))
                if word == 2:
                    bits += 256 * types.int64(read_byte(at + 1))
                move(to, products + word * bits, word)

    return scale, (*(types.int64,) * 7, types.float64)
