"""`D = alpha * A B + beta * C` for a stack of float32 matrices, with float32 sums and no TF32.

    A: (batches, rows, depth), contiguous along its rows or its depth
    B: (batches, columns, depth), likewise
    C: (batches, rows, columns), with any strides; it may be D
    D: (batches, rows, columns), contiguous along a row

A block works out one tile of D in registers. While it multiplies one slice of the depth from shared
memory, it fetches the next into the other buffer. A is read once for each tile of columns, and B
once for each tile of rows, mostly from the L2 cache.

The main loop tests no bounds. The slice that may be short comes first, and a run of 4 rows or
columns that would cross an edge is moved back inside it.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, int64

import refcheck
from refcheck_kernels.contraction.matrices import Product, Stack, as_product
from refcheck_kernels.contraction.slices import inside, slice_mover
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.register_tiles import (
    COLUMN_STEP,
    LANE_COLUMNS,
    LANE_ROWS,
    RUN,
    lane_corner,
    outer_product,
    row_of,
)
from refcheck_kernels.tuning.threads import WARP, divide
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load, store


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    resident_blocks: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)


TILING = Tiling(128, 128, 8, 16, 8, 2)
# Blocks go down so many rows of tiles before they go across, and so share more of the L2 cache.
BAND = 16
# In one matrix of D. Smaller ones are left to the portable kernel, whose tiles are small.
FEWEST_RESULTS = 128 * 128
_MOST_BLOCKS = 2**31 // BAND


def _writer(width: int) -> Any:
    @cuda.jit(device=True, forceinline=True)
    def write(c: Any, d: Any, place: Any, sizes: Any, values: Any, alpha: Any, beta: Any) -> None:
        (c_memory, c_strides), (d_memory, d_strides) = c, d
        batch, own_row, own_column = place
        row, column = inside(own_row, sizes[0]), inside(own_column, sizes[1])
        in_c = batch * c_strides[0] + row * c_strides[1] + column * c_strides[2]
        in_d = batch * d_strides[0] + row * d_strides[1] + column
        old = cuda.local.array(1, float32)
        for i in unrolled(RUN // width):
            # A run that was moved back repeats elements that another thread writes.
            if row >= (own_row & -RUN) and column + i >= own_column:
                for j in unrolled(width):
                    values[i + j] *= alpha
                    if beta != 0:
                        load(old, 0, c_memory, in_c + (i + j) * c_strides[2], 1)
                        values[i + j] += beta * old[0]
                store(d_memory, in_d + i, values, i, width)

    return write


@cache
def product_kernel(a_along_depth: bool, b_along_depth: bool, width: int, tiling: Tiling) -> Any:
    """`width` is how many elements one access to A, B or D moves: 4 or 1."""
    tile_rows, tile_columns, tile_depth, my_rows, my_columns, resident_blocks = tiling
    a_mover = slice_mover(tile_rows, tile_depth, tiling.threads, a_along_depth, width)
    b_mover = slice_mover(tile_columns, tile_depth, tiling.threads, b_along_depth, width)
    a_runs, a_pitch, first_a, next_a, stash_a = a_mover
    b_runs, b_pitch, first_b, next_b, stash_b = b_mover
    lines, warps_across = 2 * tile_depth, tile_columns // (LANE_COLUMNS * my_columns)
    read, multiply_add = outer_product(my_rows, my_columns)
    write = _writer(width)

    @cuda.jit(launch_bounds=(tiling.threads, resident_blocks), lto=False)
    def product(a: Any, b: Any, c: Any, d: Any, sizes: Any, alpha: Any, beta: Any) -> None:
        a_tile = cuda.shared.array((lines, a_pitch), float32, alignment=16)
        b_tile = cuda.shared.array((lines, b_pitch), float32, alignment=16)
        a_staged, a_at = cuda.local.array((a_runs, RUN), float32), cuda.local.array(a_runs, int64)
        b_staged, b_at = cuda.local.array((b_runs, RUN), float32), cuda.local.array(b_runs, int64)
        left, right = cuda.local.array(my_rows, float32), cuda.local.array(my_columns, float32)
        sums = cuda.local.array((my_rows, my_columns), float32)

        rows, columns, depth = sizes
        down, across = -(-rows // tile_rows), -(-columns // tile_columns)
        batch, tile = divide(cuda.blockIdx.x, down * across)
        band, tile = divide(tile, across * BAND)
        tile_column, tile_row = divide(tile, min(BAND, down - band * BAND))
        top, leftmost = (band * BAND + tile_row) * tile_rows, tile_column * tile_columns
        warp = cuda.threadIdx.x // WARP
        y, x = lane_corner()
        y += warp // warps_across * LANE_ROWS * my_rows
        x += warp % warps_across * LANE_COLUMNS * my_columns

        start = -(-depth % tile_depth)
        first_a(a_staged, a_at, a, batch, top, rows, start)
        first_b(b_staged, b_at, b, batch, leftmost, columns, start)
        for i in unrolled(my_rows):
            for j in unrolled(my_columns):
                sums[i, j] = left[i] = right[j] = 0

        buffer = 0
        while start < depth:
            stash_a(a_tile, buffer, a_staged)
            stash_b(b_tile, buffer, b_staged)
            start += tile_depth
            # Before the barrier, or the compiler puts these loads off until their values are due.
            if start < depth:
                next_a(a_staged, a_at, a, start)
                next_b(b_staged, b_at, b, start)
            cuda.syncthreads()
            in_a, in_b = buffer * a_pitch + y, buffer * b_pitch + x
            # The products lag a step, so that there is work to do around the barrier.
            for _ in unrolled(tile_depth):
                multiply_add(sums, left, right)
                read(left, a_tile, in_a, right, b_tile, in_b)
                # Were `read` the last statement, the compiler would leave this loop rolled.
                in_a, in_b = in_a + a_pitch, in_b + b_pitch
            buffer ^= tile_depth
        multiply_add(sums, left, right)

        values = cuda.local.array(RUN, float32)
        for i in unrolled(my_rows):
            for j in unrolled(my_columns // RUN):
                for n in unrolled(RUN):
                    values[n] = sums[i, j * RUN + n]
                place = batch, top + y + row_of(i), leftmost + x + j * COLUMN_STEP
                write(c, d, place, sizes, values, alpha, beta)

    return product


def _product(spec: str, a: Any, b: Any, c: Any, d: Any) -> Product | None:
    indices = refcheck.references.ContractionSpec.parse(spec, (a.ndim, b.ndim))
    if c is None:
        indices, c = replace(indices, c=indices.d), d
    return as_product(indices, a, b, c, d)


def _blocks(product: Product, tiling: Tiling) -> int:
    return product.batches * -(-product.rows // tiling.rows) * -(-product.columns // tiling.columns)


def _is_float32(scalar: Any) -> bool:
    """Whether rounding to float32 changes no more than its last digits."""
    limits = np.finfo(np.float32)
    is_real = not np.iscomplexobj(scalar)
    return is_real and (
        scalar == 0 or float(limits.tiny) <= abs(float(scalar)) <= float(limits.max)
    )


def fits(spec: str, a: Any, b: Any, c: Any, d: Any, alpha: Any = 1, beta: Any = 0) -> bool:
    arrays = [array for array in (a, b, c, d) if array is not None]
    if any(array.dtype != np.float32 or not array.size for array in arrays):
        return False
    if not (_is_float32(alpha) and _is_float32(beta)) or alpha == 0 or (c is None and beta != 0):
        return False
    product = _product(spec, a, b, c, d)
    return (
        product is not None
        and min(product.rows, product.columns) >= RUN
        and product.rows * product.columns >= FEWEST_RESULTS
        and _blocks(product, TILING) <= _MOST_BLOCKS
        and all(min(stack.strides) >= 0 for stack in (product.a, product.b, product.c, product.d))
        and all(1 in stack.strides[1:] for stack in (product.a, product.b))
        and product.d.strides[2] == 1
    )


def _has_whole_runs(stack: Stack, extents: tuple[int, int]) -> bool:
    batch, slow, fast = stack.strides
    extent, step = (extents[1], slow) if fast == 1 else (extents[0], fast)
    address = hardware.address_of(stack.array)
    return not (batch % RUN or step % RUN or extent % RUN or address % hardware.VECTOR_BYTES)


def launch(
    spec: str,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    alpha: Any = 1,
    beta: Any = 0,
    *,
    tiling: Tiling = TILING,
) -> None:
    product = _product(spec, a, b, c, d)
    assert product is not None
    _, rows, columns, depth, left, right, old, new = product
    extents = (left, (rows, depth)), (right, (columns, depth)), (new, (rows, columns))
    width = RUN if all(_has_whole_runs(*pair) for pair in extents) else 1
    kernel = product_kernel(left.strides[2] == 1, right.strides[2] == 1, width, tiling)
    stacks = [(refcheck.memory_of(array), strides) for array, strides in (left, right, old, new)]
    kernel[_blocks(product, tiling), tiling.threads](
        *stacks, (rows, columns, depth), np.float32(alpha), np.float32(beta)
    )
