"""`D = alpha * sum(A * B) + beta * C`, for any indices, strides and sizes.

The indices fall into four groups, and each group counts as one long index:

    batch    in A, B and D
    rows     in A and D
    columns  in B and D
    depth    summed

That leaves a stack of matrix products, in tiles through shared memory. Sums are 64 bits wide.
Each element of A is read once for each tile of columns, and each of B once for each tile of rows.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

import refcheck
from refcheck_kernels.contraction.elements import ARITHMETIC, as_bytes, common_kind

TILE = 16
# One more column keeps the rows of a shared tile on different banks.
TILE_PITCH = TILE + 1
MOST_BLOCKS = 2**16
BATCH, ROWS, COLUMNS, DEPTH = range(4)
# The table of axes has a row for each index: its stride in bytes in each tensor, and its extent.
A, B, C, D, EXTENT = range(5)


@cuda.jit(device=True)
def _offset(axes: Any, group: Any, tensor: int, number: int) -> int:
    """How far into a tensor the `number`th combination of a group's indices lies."""
    first, last, _ = group
    offset = 0
    for axis in range(first, last):
        rest = number // axes[axis, EXTENT]
        offset += (number - rest * axes[axis, EXTENT]) * axes[axis, tensor]
        number = rest
    return offset + number * axes[last, tensor]


@cache
def contraction_kernel(kind: str) -> Any:
    """A block of TILE by TILE threads works out one tile of D at a time, x along its rows."""
    wide, _, load, store = ARITHMETIC[kind]

    @cuda.jit(device=True)
    def read(tensor: Any, offset: int, conjugate: bool) -> Any:
        memory, first, form = tensor
        value = load(memory, first + offset, form)
        return value.conjugate() if conjugate else value

    @cuda.jit
    def contraction(
        a: Any, b: Any, c: Any, d: Any, axes: Any, groups: Any, scalars: Any, conjugated: Any
    ) -> None:
        a_tile = cuda.shared.array((TILE, TILE_PITCH), wide)
        b_tile = cuda.shared.array((TILE, TILE_PITCH), wide)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        batches, rows, columns, depths = groups
        alpha, beta = scalars
        row_tiles, column_tiles = (rows[2] + TILE - 1) // TILE, (columns[2] + TILE - 1) // TILE
        depth = depths[2] if alpha != 0 else 0

        for tile in range(cuda.blockIdx.x, row_tiles * column_tiles * batches[2], cuda.gridDim.x):
            row = tile % row_tiles * TILE + x
            column = tile // row_tiles % column_tiles * TILE + y
            batch = tile // (row_tiles * column_tiles)
            in_a = _offset(axes, batches, A, batch) + _offset(axes, rows, A, row)
            in_b = _offset(axes, batches, B, batch) + _offset(axes, columns, B, column)

            total = wide(0)
            for start in range(0, depth, TILE):
                from_a = from_b = wide(0)
                if row < rows[2] and start + y < depth:
                    from_a = read(a, in_a + _offset(axes, depths, A, start + y), conjugated[A])
                if column < columns[2] and start + x < depth:
                    from_b = read(b, in_b + _offset(axes, depths, B, start + x), conjugated[B])
                a_tile[y, x], b_tile[y, x] = from_a, from_b
                cuda.syncthreads()
                for k in range(min(TILE, depth - start)):
                    total += a_tile[k, x] * b_tile[y, k]
                cuda.syncthreads()

            if row < rows[2] and column < columns[2]:
                in_c = in_d = 0
                for group, number in ((batches, batch), (rows, row), (columns, column)):
                    in_c += _offset(axes, group, C, number)
                    in_d += _offset(axes, group, D, number)
                total *= alpha
                if beta != 0:
                    total += beta * read(c, in_c, conjugated[C])
                memory, first, form = d
                store(memory, first + in_d, form, total.conjugate() if conjugated[D] else total)

    return contraction


def grouped_axes(indices: Any, tensors: dict[str, Any]) -> list[list[list[int]]]:
    """Each group's rows of the table of axes, the fastest in memory first."""
    groups: list[list[list[int]]] = [[], [], [], []]
    sizes = indices.sizes(**{name: tensor.shape for name, tensor in tensors.items()})
    for index, extent in sizes.items():
        # A tensor without the index stays in place, and one that repeats it walks a diagonal.
        strides = [
            sum(s for i, s in zip(getattr(indices, name), t.strides, strict=True) if i == index)
            for name, t in tensors.items()
        ]
        free = COLUMNS if index not in indices.a else BATCH if index in indices.b else ROWS
        groups[free if index in indices.d else DEPTH].append([*strides, extent])
    if tensors["a"].dtype == refcheck.references.INT8X4:
        groups[DEPTH].append([1, 1, 0, 0, 4])
    return [
        sorted(group, key=lambda axis: (abs(axis[D]), abs(axis[A]))) or [[0, 0, 0, 0, 1]]
        for group in groups
    ]


@refcheck.launcher
def contract(spec: str, a: Any, b: Any, c: Any, d: Any, alpha: Any = 1, beta: Any = 0) -> None:
    """Write `refcheck.references.contraction` of device arrays into `d`, which may be `c`."""
    indices = refcheck.references.ContractionSpec.parse(spec, (a.ndim, b.ndim))
    if c is None and beta != 0:
        raise refcheck.UsageError(f"beta={beta!r} needs a c")
    if c is None:
        indices, c = replace(indices, c=indices.d), d
    if [a.dtype, b.dtype].count(refcheck.references.INT8X4) == 1:
        raise refcheck.UsageError("only one of a and b is INT8X4; pack both, or neither")
    tensors = {"a": a, "b": b, "c": c, "d": d}
    kind = common_kind(**tensors)
    scalars = tuple(ARITHMETIC[kind].scalar(scalar) for scalar in (alpha, beta))
    if kind == "integer" and scalars != (alpha, beta):
        raise refcheck.UsageError(
            f"alpha={alpha} and beta={beta} must be whole, as the tensors are"
        )

    table: list[list[int]] = []
    # For each group, its first and last row in the table, and the product of its extents.
    groups = []
    for axes in grouped_axes(indices, tensors):
        count = math.prod(int(axis[EXTENT]) for axis in axes)
        groups.append((len(table), len(table) + len(axes) - 1, count))
        table += axes
    if not d.size:
        return
    tiles = groups[BATCH][2] * math.prod(-(-groups[side][2] // TILE) for side in (ROWS, COLUMNS))
    # An empty tensor is never read, and has no memory to hand over.
    operands = [as_bytes(tensor if tensor.size else d) for tensor in tensors.values()]
    conjugated = tuple(name in indices.conjugated for name in tensors)
    contraction_kernel(kind)[min(tiles, MOST_BLOCKS), (TILE, TILE)](
        *operands, cuda.to_device(np.array(table, np.int64)), tuple(groups), scalars, conjugated
    )
