"""An array of any library, as an address and a layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refcheck.dtypes import DType

Array = NDArray[Any]
_BYTE = np.dtype(np.uint8)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


@lru_cache(1024)
def _footprint(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int, bool]:
    """The bounds of a view at address 0, and whether it has gaps."""
    if 0 in shape:
        return 0, 0, False
    low, covered, has_gaps = 0, itemsize, False
    for stride, extent in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        has_gaps |= extent > 1 and abs(stride) > covered
        covered += (extent - 1) * abs(stride)
        low += (extent - 1) * min(stride, 0)
    return low, low + covered, has_gaps


class _Exposed:
    """Hands NumPy an address, and keeps the memory's owner alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


@dataclass(slots=True, eq=False)
class View:
    """`address` is that of the first element, and `strides` count bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    # The GPU's ordinal; None for host memory.
    device: int | None
    owner: object = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> "View":
        return cls(array.ctypes.data, array.shape, array.strides, array.dtype, None, array)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.owner is not None:
            raise TypeError("refcheck's arrays, and so a Problem, cannot be pickled or copied")
        return View, (self.address, self.shape, self.strides, self.dtype, self.device, None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address of any element, and the one past the highest."""
        low, high, _ = _footprint(self.shape, self.strides, self.dtype.itemsize)
        return self.address + low, self.address + high

    @property
    def has_gaps(self) -> bool:
        """Whether some byte within `bounds` may belong to no element."""
        return _footprint(self.shape, self.strides, self.dtype.itemsize)[2]

    def span(self) -> "View":
        """All the bytes within `bounds`."""
        return self.bytes_between(*self.bounds)

    def bytes_between(self, low: int, high: int) -> "View":
        return View(low, (high - low,), (1,), _BYTE, self.device, self.owner)

    def as_type(self, dtype: DType) -> "View":
        return replace(self, dtype=dtype)

    @property
    def word_size(self) -> int:
        """The widest aligned integer that the elements divide into."""
        return math.gcd(8, self.dtype.itemsize, self.address, *self.strides)

    def as_words(self, word: int) -> "View":
        """The raw bits: unsigned integers of `word` bytes, along a new last axis."""
        shape, strides = (*self.shape, self.dtype.itemsize // word), (*self.strides, word)
        return View(self.address, shape, strides, np.dtype(f"u{word}"), self.device, self.owner)

    def repeated(self, shape: tuple[int, ...]) -> "View":
        """The first element, at every index of `shape`."""
        return replace(self, shape=shape, strides=(0,) * len(shape))

    def element(self, index: Sequence[int]) -> "View":
        offset = sum(i * stride for i, stride in zip(index, self.strides, strict=True))
        return replace(self, address=self.address + offset, shape=(), strides=())

    def moved(self, memory: "View", offset: int) -> "View":
        """The same layout, with its first element `offset` bytes into `memory`."""
        address = memory.address + offset
        return View(address, self.shape, self.strides, self.dtype, memory.device, memory.owner)

    def numpy(self) -> Array:
        """The same host memory, as a writable NumPy array."""
        if self.device is not None:
            raise ValueError("this view is of GPU memory")
        if not self.address:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(_Exposed(interface, self.owner)).view(self.dtype)


class LoopAxis(NamedTuple):
    extent: int
    # One for each array.
    strides: tuple[int, ...]


def joint_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[LoopAxis]:
    """At least one axis, the first array's fastest first, merged wherever every array allows."""
    axes = [LoopAxis(n, steps) for n, steps in zip(shape, zip(*strides, strict=True), strict=True)]
    axes = [axis for axis in reversed(axes) if axis.extent != 1]
    if len(axes) < 2:
        return axes or [LoopAxis(1, (0,) * len(strides))]
    # An axis that repeats one element goes last, so that runs of memory stay long.
    axes.sort(key=lambda axis: (axis.strides[0] == 0, abs(axis.strides[0])))
    merged = [axes[0]]
    for axis in axes[1:]:
        inner = merged[-1]
        if axis.strides == tuple(inner.extent * stride for stride in inner.strides):
            merged[-1] = LoopAxis(inner.extent * axis.extent, inner.strides)
        else:
            merged.append(axis)
    return merged


def axis_table(axes: Sequence[LoopAxis]) -> list[int]:
    """The axes as compiled code reads them: a row each, its extent and then its strides."""
    return [number for axis in axes for number in (axis.extent, *axis.strides)]
