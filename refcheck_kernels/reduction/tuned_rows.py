"""A sum or a product along the last axis, one warp to a row.

    x: (rows, length)
    y: (rows,)

Both are float32, float16 or bfloat16, and the accumulator is float64. The kernel reads each
element of x once and writes each of y once.
"""

import math
from functools import cache
from typing import Any

from numba import cuda, float64

from refcheck_kernels.reduction.operands import merged_shape
from refcheck_kernels.storage import STORAGE, flat
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.threads import ALL_LANES, WARP
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load

THREADS = 128
ROWS_IN_A_BLOCK = THREADS // WARP
# Elements in a load, and loads in flight for each thread.
MOST_WIDTH, DEPTH = 4, 4
# Shorter rows would leave most of a warp's loads idle.
LEAST_LENGTH = 256
# A row is too long for one warp unless there are rows enough to fill the GPU.
LONG_ROW, MANY_ROWS = 4096, 2048
MOST_ROWS = 2**31


@cache
def row_kernel(dtype: str, width: int, multiply: bool, nan_to_zero: bool) -> Any:
    stored, widen, narrow = STORAGE[dtype]
    in_flight, neutral, stride = DEPTH * width, float(multiply), WARP * width

    @cuda.jit(device=True)
    def combine(left: float, right: float) -> float:
        return left * right if multiply else left + right

    @cuda.jit(launch_bounds=(THREADS, 8), lto=False)
    def reduce_rows(x: Any, y: Any, length: int) -> None:
        terms = cuda.local.array(in_flight, stored)
        row = cuda.blockIdx.x * ROWS_IN_A_BLOCK + cuda.threadIdx.x // WARP
        lane = cuda.threadIdx.x % WARP
        total, place = neutral, lane * width

        while row < y.size and place < length:
            # Past the end the last terms are loaded again: a branch would hold back the loads.
            for step in unrolled(DEPTH):
                nearest = min(place + step * stride, length - width)
                load(terms, step * width, x, row * length + nearest, width)
            for step in unrolled(DEPTH):
                part = neutral
                for slot in unrolled(width):
                    term = widen(terms[step * width + slot])
                    term = float64(0) if nan_to_zero and term != term else term
                    part = combine(part, term) if slot else term
                total = combine(total, part if place + step * stride < length else neutral)
            place += DEPTH * stride

        for level in unrolled(5):
            total = combine(total, cuda.shfl_xor_sync(ALL_LANES, total, 1 << level))
        if row < y.size and lane == 0:
            y[row] = narrow(total)

    return reduce_rows


def fits(x: Any, y: Any, axis: int) -> bool:
    rows, length, inner = merged_shape(x.shape, axis)
    return (
        inner == 1
        and length >= LEAST_LENGTH
        and (length <= LONG_ROW or rows >= MANY_ROWS)
        and 0 < rows <= MOST_ROWS
        and hardware.address_of(x) % (math.gcd(length, MOST_WIDTH) * x.dtype.itemsize) == 0
    )


def launch(x: Any, y: Any, axis: int, op: str = "sum", nan_to_zero: bool = False) -> None:
    terms, result, length = flat(x, "x"), flat(y, "y"), x.shape[axis]
    kernel = row_kernel(x.dtype.name, math.gcd(length, MOST_WIDTH), op == "prod", bool(nan_to_zero))
    kernel[math.ceil(y.size / ROWS_IN_A_BLOCK), THREADS](terms, result, length)
