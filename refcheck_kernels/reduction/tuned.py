"""A sum or a product along an axis that is not the last, at the speed of memory.

    x: (outer, length, inner), the axes before and after the reduced one merged
    y: (outer, inner)

Both are float32, float16 or bfloat16, and the accumulator is float64. The kernel reads each
element of x once and writes each of y once.

A thread owns up to four neighbouring results and walks down the axis, with several vector loads in
flight. Threads share nothing, so there is no barrier. A float32 x that is too large for L2 is read
with a hint to evict it first, so that it does not push the results out between its own loads.
"""

import math
from functools import cache
from typing import Any

from numba import cuda, float64

from refcheck_kernels.reduction.operands import merged_shape
from refcheck_kernels.storage import STORAGE, flat
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.ptx import assembly
from refcheck_kernels.tuning.threads import divide
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import address, load, store

THREADS, RESIDENT_THREADS = 128, 1024
MOST_COLUMNS = 4
# Loads in flight for each thread: fewer where the whole axis is no longer than that.
SHALLOW, DEEP = 4, 8
ACCUMULATOR = float64
# Narrower rows would scatter a warp's loads.
LEAST_INNER = 32
# An axis is too long for one thread unless there are results enough to fill the GPU.
LONG_AXIS, MANY_RESULTS = 128, 2**16
# A thread finds its row by a 32-bit division.
MOST_RESULTS = 2**31
LEAST_STREAMED_BYTES = 2**26

# (terms, first, address)
load_streaming = assembly(
    "{ .reg .u64 at; cvta.to.global.u64 at, @1; ld.global.cs.v4.f32 @0, [at]; }", "=4f", "l"
)


@cuda.jit(device=True, forceinline=True)
def _read_streaming(terms: Any, first: int, x: Any, offset: int) -> None:
    load_streaming(terms, first, address(x) + 4 * offset)


@cache
def column_kernel(
    dtype: str,
    columns: int,
    depth: int,
    is_ragged: bool,
    multiply: bool,
    nan_to_zero: bool,
    streams: bool = False,
) -> Any:
    """`is_ragged` says that `depth` does not divide the length."""
    stored, widen, narrow = STORAGE[dtype]
    in_flight, neutral = depth * columns, float(multiply)

    @cuda.jit(device=True, forceinline=True)
    def read_plainly(terms: Any, first: int, x: Any, offset: int) -> None:
        load(terms, first, x, offset, columns)

    read = _read_streaming if streams else read_plainly

    @cuda.jit(launch_bounds=(THREADS, RESIDENT_THREADS // THREADS), lto=False)
    def reduce_columns(x: Any, y: Any, length: int, inner: int) -> None:
        terms = cuda.local.array(in_flight, stored)
        totals = cuda.local.array(columns, ACCUMULATOR)
        place = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) * columns
        if place >= y.size:
            return
        row, _ = divide(place, inner)
        offset = place + row * (length - 1) * inner
        for column in unrolled(columns):
            totals[column] = neutral

        left = length
        while left > 0:
            # Past the end the last term is loaded again, since a branch would hold back the loads.
            for step in unrolled(depth):
                read(terms, step * columns, x, offset)
                offset += 0 if is_ragged and step + 1 >= left else inner
            for step in unrolled(depth):
                for column in unrolled(columns):
                    term = ACCUMULATOR(widen(terms[step * columns + column]))
                    if nan_to_zero and term != term:
                        term = ACCUMULATOR(0)
                    term = ACCUMULATOR(neutral) if is_ragged and step >= left else term
                    totals[column] = totals[column] * term if multiply else totals[column] + term
            # A shallow kernel with no loop needs half the registers.
            left = left - depth if depth == DEEP else 0

        for column in unrolled(columns):
            terms[column] = narrow(totals[column])
        store(y, place, terms, 0, columns)

    return reduce_columns


def _columns(inner: int) -> int:
    return math.gcd(inner, MOST_COLUMNS)


def fits(x: Any, y: Any, axis: int) -> bool:
    _, length, inner = merged_shape(x.shape, axis)
    vector_bytes = _columns(inner) * x.dtype.itemsize
    return (
        inner >= LEAST_INNER
        and length > 0
        and (length <= LONG_AXIS or y.size >= MANY_RESULTS)
        and 0 < y.size <= MOST_RESULTS
        and all(hardware.address_of(array) % vector_bytes == 0 for array in (x, y))
    )


def launch(x: Any, y: Any, axis: int, op: str = "sum", nan_to_zero: bool = False) -> None:
    _, length, inner = merged_shape(x.shape, axis)
    terms, result, columns = flat(x, "x"), flat(y, "y"), _columns(inner)
    depth = SHALLOW if length <= SHALLOW else DEEP
    streams = (x.dtype.name, columns) == ("float32", 4) and 4 * x.size >= LEAST_STREAMED_BYTES
    flags = length % depth != 0, op == "prod", bool(nan_to_zero), streams
    kernel = column_kernel(x.dtype.name, columns, depth, *flags)
    kernel[math.ceil(y.size / (columns * THREADS)), THREADS](terms, result, length, inner)
