"""A float32 matrix product in registers, as a sum of outer products read from shared memory.

A warp's lanes form a grid of 4 rows by 8 columns. A thread owns runs of 4 rows and of 4 columns,
so that each is one 16-byte load, and the runs of neighbouring lanes lie side by side.
"""

from functools import cache
from typing import Any

from numba import cuda

from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load

RUN = 4
LANE_ROWS, LANE_COLUMNS = 4, 8
# From one of a thread's runs to its next.
ROW_STEP, COLUMN_STEP = RUN * LANE_ROWS, RUN * LANE_COLUMNS


@cuda.jit(device=True, forceinline=True)
def lane_corner() -> tuple[int, int]:
    """The thread's first row and column in its warp's tile.

    Bits 1 to 3 of the lane pick the column. So for either operand, four lanes in a row ask for
    only two runs, which shared memory serves in half the usual time.
    """
    lane = cuda.threadIdx.x
    return RUN * ((lane & 1) + (lane >> 3 & 2)), RUN * (lane >> 1 & 7)


@cuda.jit(device=True, forceinline=True)
def row_of(i: int) -> int:
    """How far a thread's `i`th row is from its first."""
    return i // RUN * ROW_STEP + i % RUN


@cache
def outer_product(rows: int, columns: int) -> tuple[Any, Any]:
    """For a thread's tile of this shape: a function to read the operands, and one to use them."""

    @cuda.jit(device=True, forceinline=True)
    def read(left: Any, a_tile: Any, in_a: int, right: Any, b_tile: Any, in_b: int) -> None:
        for i in unrolled(rows // RUN):
            load(left, RUN * i, a_tile, in_a + ROW_STEP * i, RUN)
        for j in unrolled(columns // RUN):
            load(right, RUN * j, b_tile, in_b + COLUMN_STEP * j, RUN)

    @cuda.jit(device=True, forceinline=True)
    def multiply_add(sums: Any, left: Any, right: Any) -> None:
        for i in unrolled(rows):
            for step in unrolled(columns):
                # To and fro, so that each instruction can reuse an operand of the one before.
                j = columns - 1 - step if i & 1 else step
                sums[i, j] += left[i] * right[j]

    return read, multiply_add
