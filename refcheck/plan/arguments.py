"""A kernel's arguments: the marks that say what it does with each, and their private copies."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from refcheck.arrays.libraries import Library
from refcheck.arrays.reading import (
    JAX,
    LIBRARIES,
    NUMPY,
    TORCH,
    Path,
    label,
    library_of,
    looks_like_array,
    map_leaves,
    require_comparable,
    values_of,
)
from refcheck.arrays.torch_modules import is_parameter
from refcheck.arrays.transfer import clone, to_numpy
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


@dataclass(frozen=True)
class Slot:
    """Stands where an array was among the arguments."""

    number: int


@dataclass(frozen=True, eq=False)
class Argument:
    # Its first key is a position in `inputs`, or a name in `kwargs`.
    path: Path
    role: Role
    # The private copy; for `out` and `scratch`, a layout with no memory.
    view: View
    library: Library
    where: View | None
    compared: bool
    as_bits: bool
    # How far it lies into the NumPy allocation that it is part of.
    offset_in_base: int | None = None
    requires_grad: bool = False
    # Whether it is an `nn.Parameter`.
    is_weight: bool = False

    @property
    def has_values(self) -> bool:
        return self.role in ("in", "inout")


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass to run. Arrays go by their numbers, outputs by their place in the result."""

    # The arrays whose gradients are checked.
    wanted: tuple[int, ...]
    # The gradient that each output gets.
    incoming: dict[Path, int]
    # Whether a result with no graph fails.
    is_required: bool
    # All of a module's, by name.
    parameters: dict[str, int] = field(default_factory=dict)
    # The `out` and `inout` arrays, if they are the outputs.
    marked: dict[Path, int] = field(default_factory=dict)
    # Whether the incoming gradients are not contiguous; and a name for values not the problem's.
    is_strided: bool = False
    other_values: str = ""
    # Whether the forward pass is one that has been checked, so that only gradients are wanted.
    repeats_forward: bool = False


@dataclass(frozen=True, eq=False)
class Arguments:
    inputs: tuple[Any, ...]
    kwargs: dict[str, Any]
    arrays: list[Argument]
    # The numbers of arrays that overlap in memory; most groups hold one.
    groups: list[list[int]]
    backward: Backward | None = None

    @property
    def outputs(self) -> list[int]:
        return [number for number, array in enumerate(self.arrays) if array.compared]

    def filled(self, value_of: Callable[[int], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inputs and kwargs, with `value_of(number)` in each slot."""

        def fill(path: Path, leaf: Any) -> Any:
            return value_of(leaf.number) if isinstance(leaf, Slot) else unshared(leaf)

        return map_leaves(fill, self.inputs), map_leaves(fill, self.kwargs)

    def is_given(self, value: Any) -> bool:
        """Whether a reference gets this one of `inputs`: it is not only `out` or `scratch`."""
        if isinstance(value, Slot):
            return self.arrays[value.number].has_values
        inside = list(value.values()) if isinstance(value, dict) else value
        return not isinstance(inside, tuple | list) or not inside or any(map(self.is_given, inside))


def unshared(leaf: Any) -> Any:
    """A random generator is copied for each call, so that all of them draw the same numbers."""
    kind = type(leaf)
    is_generator = kind.__name__ in ("Generator", "RandomState", "Random")
    return deepcopy(leaf) if is_generator and "random" in kind.__module__.split(".") else leaf


def _refuse_hidden_arrays(path: Path, leaf: Any) -> None:
    if any(leaf is mark for mark in (out, inout, scratch)):
        raise UsageError(f"{place_of(path)} is refcheck.{leaf.__name__} itself; call it")
    if looks_like_array(leaf):
        known = ", ".join(library.name for library in LIBRARIES)
        raise UsageError(
            f"{place_of(path)} is a {type(leaf).__name__}, which refcheck cannot copy and "
            f"guard; give an array of one of {known}"
        )
    held: Any = ()
    if isinstance(leaf, SimpleNamespace):
        held = vars(leaf).values()
    elif is_dataclass(leaf) and not isinstance(leaf, type):
        held = [getattr(leaf, part.name, None) for part in fields(leaf)]
    if any(isinstance(value, Mark) or looks_like_array(value) for value in held):
        raise UsageError(
            f"{place_of(path)} is a {type(leaf).__name__} with arrays in it, which refcheck cannot "
            "copy and guard; give them in a tuple, a named tuple, a list or a dict"
        )


def place_of(path: Path) -> str:
    return label("inputs" if isinstance(path[0], int) else "kwargs", path)


def _offset_in_base(array: Any) -> int | None:
    if TORCH.owns(array):
        return int(array.storage_offset() * array.element_size())
    base = array
    while isinstance(base, np.ndarray) and isinstance(base.base, np.ndarray):
        base = base.base
    return int(array.ctypes.data - base.ctypes.data) if isinstance(base, np.ndarray) else None


def _argument(path: Path, mark: Mark) -> Argument:
    name, library, view, offset = place_of(path), library_of(mark.array), mark.layout, None
    if library is not None:
        if isinstance(mark.array, np.matrix):
            raise UsageError(f"{name} is a np.matrix, whose * differs; give np.asarray() of it")
        view = library.view(mark.array, name)
        if mark.compared:
            require_comparable(view.dtype, name)
        if not view.dtype.isnative:
            view = View.of(view.numpy().astype(native(view.dtype)))
        else:
            offset = _offset_in_base(mark.array)
    assert view is not None
    if mark.as_bits and view.dtype.itemsize not in (1, 2, 4, 8):
        raise UsageError(f"{name}: no integer is as wide as {name_of(view.dtype)}, so drop bits()")
    requires_grad = bool(getattr(mark.array, "requires_grad", False))
    where = None if mark.where is None else View.of(mark.where)
    return Argument(
        path,
        mark.role,
        view,
        library or NUMPY,
        where,
        mark.compared,
        mark.as_bits,
        offset,
        requires_grad,
        is_parameter(mark.array),
    )


def _overlapping(arrays: list[Argument]) -> list[list[int]]:
    """Groups, each in order of address."""
    given = [n for n, array in enumerate(arrays) if array.has_values and array.view.size]
    groups = [[n] for n in range(len(arrays)) if n not in given]
    device, end = None, 0
    for n in sorted(given, key=lambda n: (str(arrays[n].view.device), arrays[n].view.bounds)):
        view = arrays[n].view
        low, high = view.bounds
        if view.device == device and low < end:
            groups[-1].append(n)
            end = max(end, high)
        else:
            groups.append([n])
            device, end = view.device, high
    return sorted(groups, key=min)


def privatise(arrays: list[Argument], group: list[int]) -> None:
    """Move a group's arrays to a copy of their memory, in which they overlap as before."""
    first = arrays[group[0]].view
    low, high = first.bounds[0], max(arrays[n].view.bounds[1] for n in group)
    memory = clone(first.bytes_between(low, high), first.device)
    for n in group:
        view = arrays[n].view
        arrays[n] = replace(arrays[n], view=view.moved(memory, view.address - low))


def _home(arrays: list[Argument]) -> tuple[Library, int | None]:
    """Where `out` and `scratch` arrays belong: with the inputs, and on a GPU if any of them is."""
    given = [array for array in arrays if array.has_values and array.library is not JAX]
    given.sort(key=lambda array: (array.view.device is None, array.library is NUMPY))
    return (given[0].library, given[0].view.device) if given else (NUMPY, None)


def plan_arguments(inputs: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Arguments:
    if not isinstance(inputs, tuple | list):
        raise UsageError(
            f"inputs is {type(inputs).__name__}; give a tuple of the kernel's arguments, as in (x,)"
        )
    if not (kwargs is None or isinstance(kwargs, Mapping)) or not all(
        isinstance(key, str) for key in kwargs or ()
    ):
        raise UsageError("kwargs must be a dict of the kernel's keyword arguments")
    arrays: list[Argument] = []

    def set_aside(path: Path, leaf: Any) -> Any:
        if library_of(leaf):
            leaf = Mark("in", array=leaf)
        if isinstance(leaf, Mark):
            arrays.append(_argument(path, leaf))
            return Slot(len(arrays) - 1)
        _refuse_hidden_arrays(path, leaf)
        return unshared(leaf)

    slotted = map_leaves(set_aside, tuple(inputs)), map_leaves(set_aside, dict(kwargs or {}))
    groups = _overlapping(arrays)
    for group in groups:
        if arrays[group[0]].has_values:
            privatise(arrays, group)
    library, device = _home(arrays)
    for n, array in enumerate(arrays):
        if not array.has_values:
            arrays[n] = replace(array, library=library, view=replace(array.view, device=device))
    return Arguments(*slotted, arrays, groups)
