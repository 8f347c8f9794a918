"""The marks that say what a kernel does with an argument."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from refcheck.arrays.reading import JAX, library_of, require_comparable, values_of
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View, dense_strides
from refcheck.dtypes import DType, as_dtype, is_extended, name_of, native
from refcheck.errors import UsageError

Role = Literal["in", "out", "inout", "scratch"]
Shape = int | Sequence[int]

# Up to this size, strides that interleave are checked for overlap element by element.
_LARGEST_OVERLAP_SEARCH = 2**24
_LARGEST_ARRAY = 2**48


@dataclass(frozen=True, eq=False)
class Mark:
    role: Role
    # For `in` and `inout`.
    array: Any = None
    # For `out` and `scratch`: a layout with no memory.
    layout: View | None = None
    where: Array | None = None
    compared: bool = False
    as_bits: bool = False


def _integers(value: Any, name: str) -> tuple[int, ...]:
    try:
        items = [value] if isinstance(value, int | np.integer) else list(value)
        return tuple(operator.index(item) for item in items)
    except TypeError:
        raise UsageError(f"{name}={value!r} must be a whole number or a tuple of them") from None


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = sorted((abs(step), n) for step, n in zip(strides, shape, strict=True) if n > 1)
    reaches = np.cumsum([0] + [step * (n - 1) for step, n in axes])
    if 0 in shape or all(step > reach for (step, _), reach in zip(axes, reaches, strict=False)):
        return False
    if np.prod(shape) > _LARGEST_OVERLAP_SEARCH:
        return True
    offsets = np.asarray(sum(np.ix_(*(step * np.arange(n) for step, n in axes))))
    return np.unique(offsets).size < offsets.size


def _layout(shape: Any, dtype: DType, strides: Any = None) -> View:
    extents = _integers(shape, "shape")
    if any(extent < 0 for extent in extents):
        raise UsageError(f"shape={shape!r} has a negative size")
    if math.prod(extents) * dtype.itemsize > _LARGEST_ARRAY:
        raise UsageError(f"shape={shape!r} is larger than any memory")
    if dtype.hasobject or not dtype.itemsize or dtype.shape or is_extended(dtype):
        raise UsageError(f"dtype={name_of(dtype)} is not a type that a kernel can write")
    steps = dense_strides(extents, 1) if strides is None else _integers(strides, "strides")
    if len(steps) != len(extents):
        raise UsageError(f"strides={strides!r} must have one entry for each axis of {extents}")
    if _overlaps(extents, steps):
        raise UsageError(f"strides={strides!r} make elements of {extents} share memory")
    return View(0, extents, tuple(s * dtype.itemsize for s in steps), native(dtype), None, None)


def _mask(where: Any, shape: tuple[int, ...]) -> Array:
    mask = to_numpy(values_of(where, "where"))
    if mask.dtype != bool:
        raise UsageError(f"where must be a bool array, not {name_of(mask.dtype)}")
    try:
        return np.broadcast_to(mask.copy(), shape)
    except ValueError:
        raise UsageError(f"where has shape {mask.shape}, which does not fit {shape}") from None


def out(shape: Shape, dtype: Any, strides: Shape | None = None, where: Any = None) -> Mark:
    """An output. The kernel must write every element, or every one that is True in `where`.

    `strides` count elements.
    """
    layout = _layout(shape, as_dtype(dtype), strides)
    require_comparable(layout.dtype, "the output")
    mask = None if where is None else _mask(where, layout.shape)
    return Mark("out", layout=layout, where=mask, compared=True)


def inout(array: Any, *, compared: bool = True) -> Mark:
    """An array that the kernel reads and writes.

    With `compared=False` it may end up holding anything, as a counter or a generator's state
    does, and the reference returns no value for it.
    """
    if library_of(array) is None:
        raise UsageError(f"inout takes an array, not {type(array).__name__}")
    if library_of(array) is JAX:
        raise UsageError("a JAX array cannot be written; let the kernel return the new value")
    return Mark("inout", array=array, compared=compared)


def scratch(shape: Shape, dtype: Any) -> Mark:
    """A workspace: poisoned and guarded, but not compared."""
    return Mark("scratch", layout=_layout(shape, as_dtype(dtype)))


def bits(argument: Any) -> Mark:
    """Hand the kernel an array, or a marked one, as unsigned integers of the same width.

    The reference and the comparison still see the values. It serves types that the kernel's
    compiler lacks, such as float8.
    """
    if not isinstance(argument, Mark) and library_of(argument) is None:
        raise UsageError(f"bits takes an array or a mark, not {type(argument).__name__}")
    mark = argument if isinstance(argument, Mark) else Mark("in", array=argument)
    return replace(mark, as_bits=True)
