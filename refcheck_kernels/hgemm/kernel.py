"""A tiled product of float16 matrices, accumulated in float32.

    a: (M, K), row-major
    b: (K, N), strides (1, K)
    c: (M, N), row-major

Other strides give the same result more slowly. A block makes one TILE x TILE part of c, so it reads
2 * TILE * K elements for TILE * TILE * K multiply-adds. It needs no tensor core.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, float32

import refcheck
from refcheck_kernels.tuning import hardware

TILE = 64
# The part of K that is in shared memory at once.
DEPTH = 16
# A block is SIDE x SIDE threads, and each holds SPAN x SPAN sums, SIDE apart.
SIDE = 16
SPAN = TILE // SIDE
# One more column puts the rows of a tile in different banks.
PADDED_DEPTH = DEPTH + 1


@cuda.jit
def tiled_product(a: Any, b: Any, c: Any) -> None:
    a_tile = cuda.shared.array((TILE, PADDED_DEPTH), float32)
    b_tile = cuda.shared.array((TILE, PADDED_DEPTH), float32)
    sums = cuda.local.array((SPAN, SPAN), float32)
    rows, columns, depth = c.shape[0], c.shape[1], a.shape[1]
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    # The grid has one axis, since its others end at 65,535.
    tiles_in_a_row = (columns + TILE - 1) // TILE
    top = cuda.blockIdx.x // tiles_in_a_row * TILE
    left = cuda.blockIdx.x % tiles_in_a_row * TILE

    for i in range(SPAN):
        for j in range(SPAN):
            sums[i, j] = 0

    for start in range(0, depth, DEPTH):
        # DEPTH equals SIDE, so x runs along K, where both operands are contiguous.
        k = start + x
        for i in range(SPAN):
            line = y + i * SIDE
            a_value = b_value = float32(0)
            if k < depth and top + line < rows:
                a_value = float32(a[top + line, k])
            if k < depth and left + line < columns:
                b_value = float32(b[k, left + line])
            a_tile[line, x] = a_value
            b_tile[line, x] = b_value
        cuda.syncthreads()

        for step in range(DEPTH):
            for i in range(SPAN):
                a_value = a_tile[y + i * SIDE, step]
                for j in range(SPAN):
                    sums[i, j] += a_value * b_tile[x + j * SIDE, step]
        cuda.syncthreads()

    for i in range(SPAN):
        for j in range(SPAN):
            row, column = top + y + i * SIDE, left + x + j * SIDE
            if row < rows and column < columns:
                c[row, column] = sums[i, j]


def _require_operands(a: Any, b: Any, c: Any) -> None:
    for name, matrix in (("a", a), ("b", b), ("c", c)):
        if matrix.dtype != np.float16 or matrix.ndim != 2:
            raise refcheck.UsageError(
                f"{name} must be a float16 matrix, not {matrix.dtype} {tuple(matrix.shape)}"
            )
    if a.shape[1] != b.shape[0] or tuple(c.shape) != (a.shape[0], b.shape[1]):
        raise refcheck.UsageError(
            f"a, b and c are {a.shape}, {b.shape} and {c.shape}, "
            "but must be (M, K), (K, N) and (M, N)"
        )


@refcheck.launcher
def portable(a: Any, b: Any, c: Any) -> None:
    _require_operands(a, b, c)
    if c.size:
        tiles = math.ceil(c.shape[0] / TILE) * math.ceil(c.shape[1] / TILE)
        tiled_product[tiles, (SIDE, SIDE)](a, b, c)


@refcheck.launcher
def hgemm(a: Any, b: Any, c: Any) -> None:
    """Write to `c` the product that `refcheck.references.gemm` defines, the fastest way."""
    _require_operands(a, b, c)
    # Later GPUs do not have Hopper's matrix instructions.
    if hardware.capability() == hardware.HOPPER and hardware.are_device_arrays(a, b, c):
        from refcheck_kernels.hgemm import tuned

        if tuned.fits(a, b, c):
            return tuned.launch(a, b, c)
    portable(a, b, c)
