"""See a contraction as one stack of matrix products, where its strides allow that."""

from typing import Any, NamedTuple

import refcheck
from refcheck_kernels.contraction.kernel import EXTENT, A, B, C, D, grouped_axes


class Stack(NamedTuple):
    """An array, and its strides in elements. Those of A and B are (batch, side, depth), where the
    side is the rows or the columns. Those of C and D are (batch, row, column)."""

    array: Any
    strides: tuple[int, int, int]


class Product(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    a: Stack
    b: Stack
    c: Stack
    d: Stack


def _merged(group: list[list[int]]) -> list[int] | None:
    """The one axis that a group's axes amount to, if each starts where the one before ends."""
    first, *others = [axis for axis in group if axis[EXTENT] != 1] or [[0, 0, 0, 0, 1]]
    strides, extent = first[:EXTENT], first[EXTENT]
    for axis in others:
        if axis[:EXTENT] != [stride * extent for stride in strides]:
            return None
        extent *= axis[EXTENT]
    return [*strides, extent]


def as_product(
    indices: refcheck.references.ContractionSpec, a: Any, b: Any, c: Any, d: Any
) -> Product | None:
    """If need be the product is transposed, so that D's elements lie closest along a row."""
    arrays = a, b, c, d
    groups = grouped_axes(indices, dict(zip("abcd", arrays, strict=True)))
    axes = [axis for group in groups if (axis := _merged(group))]
    if len(axes) < len(groups):
        return None
    if any(axis[n] % arrays[n].dtype.itemsize for axis in axes for n in (A, B, C, D)):
        return None
    batch, rows, columns, depth = axes
    left, right = A, B
    if abs(rows[D]) < abs(columns[D]):
        left, right, rows, columns = B, A, columns, rows

    def stack(tensor: int, *sides: list[int]) -> Stack:
        x, y, z = (int(axis[tensor]) // arrays[tensor].dtype.itemsize for axis in (batch, *sides))
        return Stack(arrays[tensor], (x, y, z))

    return Product(
        int(batch[EXTENT]),
        int(rows[EXTENT]),
        int(columns[EXTENT]),
        int(depth[EXTENT]),
        stack(left, rows, depth),
        stack(right, columns, depth),
        stack(C, rows, columns),
        stack(D, rows, columns),
    )
