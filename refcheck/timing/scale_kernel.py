"""The CUDA kernel that writes a strided array times a factor."""

from typing import Any

from numba import cuda, types

from refcheck.arrays.addressing import move, read_byte, read_float32, read_float64, read_word, write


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
