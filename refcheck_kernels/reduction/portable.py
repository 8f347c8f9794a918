"""A sum or a product along one axis.

    x: (outer, length, inner), the axes before and after the reduced one merged
    y: (outer, inner)

Both are float32, float16 or bfloat16, and the accumulator is float64. The kernel reads each
element of x once and writes each of y once.
"""

import math
from functools import cache
from typing import Any

from numba import cuda, float64

import refcheck
from refcheck_kernels.reduction.operands import merged_shape, require_operands
from refcheck_kernels.reduction.operands import result_shape as result_shape
from refcheck_kernels.storage import STORAGE, flat

THREADS = 256
# A thread should have about this many terms before another shares its output.
TERMS_PER_THREAD = 16
MOST_BLOCKS = 2**16
# CUDA's limit on a block's z.
MOST_ROWS = 64


@cache
def reduction_kernel(dtype: str) -> Any:
    """A block is (columns, parts, rows): x runs along `inner`, y `length`, and z `outer`.

    That is the order of memory, so a warp's loads are coalesced whatever the axis.
    """
    _, load, store = STORAGE[dtype]

    @cuda.jit
    def reduction(
        x: Any, y: Any, outer: int, length: int, inner: int, multiply: bool, nan_to_zero: bool
    ) -> None:
        totals = cuda.shared.array(THREADS, float64)
        columns, parts, rows = cuda.blockDim.x, cuda.blockDim.y, cuda.blockDim.z
        part = cuda.threadIdx.y
        slot = (cuda.threadIdx.z * parts + part) * columns + cuda.threadIdx.x
        tiles_in_a_row = (inner + columns - 1) // columns
        tiles = tiles_in_a_row * ((outer + rows - 1) // rows)

        for tile in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            row = tile // tiles_in_a_row * rows + cuda.threadIdx.z
            column = tile % tiles_in_a_row * columns + cuda.threadIdx.x
            inside = row < outer and column < inner

            total = 1.0 if multiply else 0.0
            if inside:
                for k in range(part, length, parts):
                    term = load(x[(row * length + k) * inner + column])
                    if nan_to_zero and term != term:
                        term = 0.0
                    total = total * term if multiply else total + term

            half = parts // 2
            while half:
                totals[slot] = total
                cuda.syncthreads()
                if part < half:
                    other = totals[slot + half * columns]
                    total = total * other if multiply else total + other
                cuda.syncthreads()
                half //= 2

            if inside and part == 0:
                y[row * inner + column] = store(total)

    return reduction


def _power_of_two(least: int, most: int) -> int:
    return min(1 << max(least - 1, 0).bit_length(), most)


def block_shape(length: int, inner: int) -> tuple[int, int, int]:
    warp_columns = _power_of_two(inner, 32)
    # Where rows are narrower than a warp, only more parts keep its loads side by side.
    wanted = max(length // TERMS_PER_THREAD, min(length, 32 // warp_columns))
    parts = _power_of_two(wanted, THREADS // warp_columns)
    columns = _power_of_two(inner, THREADS // parts)
    return columns, parts, min(THREADS // (columns * parts), MOST_ROWS)


@refcheck.launcher
def reduce(x: Any, y: Any, axis: int, op: str = "sum", nan_to_zero: bool = False) -> None:
    """Reduce `axis` of the device array `x` into `y`, as `refcheck.references.reduce` defines."""
    require_operands(x, y, axis, op)
    if not y.size:
        return
    outer, length, inner = merged_shape(x.shape, axis)
    columns, _, rows = block = block_shape(length, inner)
    blocks = min(math.ceil(inner / columns) * math.ceil(outer / rows), MOST_BLOCKS)
    result = flat(y, "y")
    # An empty x is never read, and Numba cannot reshape one.
    terms = flat(x, "x") if length else result
    kernel = reduction_kernel(x.dtype.name)
    kernel[blocks, block](terms, result, outer, length, inner, op == "prod", bool(nan_to_zero))
