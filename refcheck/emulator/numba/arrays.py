"""Device arrays whose memory is a NumPy array."""

import ctypes
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from refcheck.dtypes import as_dtype
from refcheck.emulator.backlog import Blocked
from refcheck.emulator.current import hosting_session
from refcheck.emulator.streams import Work
from refcheck.errors import UnsupportedError

_LOUD_BYTE = 0x5A
_DLPACK_CPU = 1
_ALIGNMENT = 256


def poison(array: np.ndarray) -> None:
    """Fills new memory with values that no kernel should be able to hide."""
    if array.dtype.names:
        for name in array.dtype.names:
            poison(array[name])
    elif array.dtype.kind in "iubmMSU" or array.dtype.name.startswith("void"):
        loud = bytes([1 if array.dtype.kind == "b" else _LOUD_BYTE]) * array.itemsize
        array[...] = np.frombuffer(loud, array.dtype)[0]
    else:
        array[...] = complex(math.nan, math.nan) if array.dtype.kind == "c" else math.nan


def _aligned(shape: tuple[int, ...], dtype: np.dtype, order: Any) -> np.ndarray:
    """As a GPU's allocations are. Its base is no array, so its views keep it alive."""
    storage = bytearray(max(math.prod(shape), 0) * dtype.itemsize + _ALIGNMENT)
    offset = -np.frombuffer(storage, np.uint8).ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, storage, offset, order=order)


def allocate(
    shape: Any, dtype: Any, strides: Any = None, order: Any = "C", like: np.ndarray | None = None
) -> np.ndarray:
    """Device memory that nothing has written. Reports call it what they call `like`."""
    dtype = np.dtype(dtype)
    shape = (shape,) if np.ndim(shape) == 0 else tuple(shape)
    if strides is None:
        owner = array = _aligned(shape, dtype, order)
    else:
        strides = (strides,) if np.ndim(strides) == 0 else tuple(strides)
        reach = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        owner = _aligned((max(reach + dtype.itemsize, 0),), np.dtype(np.uint8), "C")
        array = np.ndarray(shape, dtype, owner.data, 0, strides)
    poison(array)
    if session := hosting_session():
        name = None if like is None else session.memory.name_of(like)
        session.memory.add_while_alive(name, owner, written=False)
    return array


def transfer(target: np.ndarray, source: np.ndarray, stream: Any = 0, host: Any = None) -> None:
    """`host` is the one of the two that is the host's, if either is."""
    if (session := hosting_session()) is None:
        np.copyto(target, source, casting="unsafe")
        return
    # The driver stages pageable memory: a source at once, and a target before it returns.
    is_pageable = host is not None and not session.order.is_pinned(host.ctypes.data)
    is_staged = is_pageable and host is source
    waits = host is not None and (not stream or (is_pageable and host is target))
    work, order = Work.from_python("the copy", int(stream or 0)), session.order
    footprints = session.memory.footprints([] if is_staged else [source], [target])

    def copy(values: np.ndarray, place: Work | None = None, is_last: bool = False) -> bool:
        work.time = place.time if place else 0
        with session.enqueued(work, footprints, may_block=True):
            session.memory.copy(target, values)
            if waits and not place:
                order.synchronize(work.stream)
        return True

    with order.inside_cuda():
        try:
            if waits and is_staged:
                # Whether this waits on a GPU depends on its size, so it hangs nothing here.
                order.make_ready(work.stream, may_block=True)
            elif waits and order.backlog:
                order.synchronize(work.stream)
            copy(source)
        except Blocked:
            later = partial(copy, source.copy() if is_staged else source)
            order.defer(work.stream, later, is_of_python=True)


def host_side(value: Any, array: np.ndarray) -> np.ndarray | None:
    """`array`, which is the memory of `value`, if that is on the host."""
    return array if host_array_of(value) is None and tensor_memory(value) is None else None


def _check_compatible(device: np.ndarray, other: np.ndarray) -> None:
    if device.dtype != other.dtype:
        raise TypeError(f"incompatible dtype: {device.dtype} vs. {other.dtype}")
    if device.squeeze().shape != other.squeeze().shape:
        raise ValueError(f"incompatible shape: {device.shape} vs. {other.shape}")


def tensor_memory(value: Any) -> np.ndarray | None:
    """The memory of a tensor on the CPU, which with no GPU must stand in for a CUDA one."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    if value.__dlpack_device__()[0] != _DLPACK_CPU:
        return None
    # `np.from_dlpack` knows no bfloat16, and in NumPy 2.0 gives only read-only arrays.
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    dtype, tensor = as_dtype(value.dtype), value.detach()
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def as_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "__cuda_array_interface__"):
        raise UnsupportedError(
            f"The emulator cannot reach the GPU memory of a {type(value).__name__}. "
            "Pass a NumPy array, or make the device array inside the simulated code."
        )
    array = host_array_of(value)
    array = tensor_memory(value) if array is None else array
    return np.asarray(value) if array is None else array


class Handle(ctypes.c_void_p):
    """As Numba's own pointers and streams were, and as numba-cuda's are."""

    def __int__(self) -> int:
        return self.value or 0


@dataclass(frozen=True)
class GpuData:
    """Stands in for a device array's `gpu_data`."""

    address: int
    array: np.ndarray = field(compare=False)

    @property
    def device_pointer(self) -> Handle:
        """A kernel on the emulator can follow the host's address of any array."""
        return Handle(self.address)


class SimulatedArray:
    """Stands in for Numba's `DeviceNDArray`. Like it, it has no arithmetic."""

    __cuda_ndarray__ = True

    def __init__(self, array: np.ndarray, stream: Any = 0) -> None:
        self.host_array = array
        self.stream = stream

    shape = property(lambda self: self.host_array.shape)
    strides = property(lambda self: self.host_array.strides)
    dtype = property(lambda self: self.host_array.dtype)
    ndim = property(lambda self: self.host_array.ndim)
    size = property(lambda self: self.host_array.size)
    nbytes = property(lambda self: self.host_array.nbytes)
    alloc_size = nbytes
    device_ctypes_pointer = property(lambda self: self.gpu_data.device_pointer)
    gpu_data = property(lambda self: GpuData(self.host_array.ctypes.data, self.host_array))

    @property
    def _numba_type_(self) -> Any:
        from numba import typeof

        return typeof(self.host_array)

    @property
    def flags(self) -> dict[str, bool]:
        return {"C_CONTIGUOUS": self.is_c_contiguous(), "F_CONTIGUOUS": self.is_f_contiguous()}

    @property
    def T(self) -> "SimulatedArray":
        return self.transpose()

    def is_c_contiguous(self) -> bool:
        return self.host_array.flags.c_contiguous

    def is_f_contiguous(self) -> bool:
        return self.host_array.flags.f_contiguous

    def __len__(self) -> int:
        return len(self.host_array)

    def __repr__(self) -> str:
        return f"<simulated device array of shape {self.shape} and type {self.dtype}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy_to_host(), dtype)

    def _view(self, array: np.ndarray) -> "SimulatedArray":
        return SimulatedArray(array, self.stream)

    def getitem(self, item: Any, stream: Any = 0) -> Any:
        parts = item if isinstance(item, tuple) else (item,)
        if not all(isinstance(part, int | np.integer | slice) for part in parts):
            raise TypeError("A device array takes only integers and slices as indexes.")
        view = SimulatedArray(self.host_array[(*parts, ...)], stream or self.stream)
        return view if view.ndim else view.copy_to_host()[()]

    def setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if not any(part is Ellipsis for part in parts):
            parts += (Ellipsis,)
        source = as_numpy(value)
        transfer(self.host_array[parts], source, stream or self.stream, host_side(value, source))

    __getitem__, __setitem__ = getitem, setitem

    def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
        if any(stride < 0 for stride in self.host_array.strides):
            raise NotImplementedError("a device array with negative strides cannot be copied")
        if ary is None:
            ary = np.empty_like(self.host_array, order="A")
        _check_compatible(self.host_array, ary)
        target = ary.squeeze()
        transfer(target, self.host_array.squeeze(), stream or self.stream, target)
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        source = as_numpy(ary)
        _check_compatible(self.host_array, source)
        source = source.squeeze()
        transfer(self.host_array.squeeze(), source, stream or self.stream, host_side(ary, source))

    def bind(self, stream: Any = 0) -> "SimulatedArray":
        return SimulatedArray(self.host_array, stream)

    def reshape(self, *shape: Any, order: Any = "C") -> "SimulatedArray":
        reshaped = self.host_array.reshape(*shape, order=order)
        if self.size and not np.may_share_memory(reshaped, self.host_array):
            raise NotImplementedError("operation requires copying")
        return self._view(reshaped)

    def ravel(self, order: Any = "C", stream: Any = 0) -> "SimulatedArray":
        return self.reshape(-1, order=order)

    def squeeze(self, axis: Any = None, stream: Any = 0) -> "SimulatedArray":
        return self._view(self.host_array.squeeze(axis))

    def view(self, dtype: Any) -> "SimulatedArray":
        return self._view(self.host_array.view(dtype))

    def transpose(self, axes: Any = None) -> "SimulatedArray":
        """A copy, as on a GPU."""
        source = self.host_array.transpose(axes)
        target = allocate(source.shape, source.dtype)
        transfer(target, source, self.stream)
        return self._view(target)

    def split(self, section: int, stream: Any = 0) -> Iterator["SimulatedArray"]:
        if self.ndim != 1:
            raise ValueError("only support 1d array")
        return (self[start : start + section] for start in range(0, self.size, section))


def simulated_array(array: np.ndarray) -> SimulatedArray:
    """A device array of the emulator, over the same memory."""
    return SimulatedArray(array)


def host_array_of(obj: object) -> np.ndarray | None:
    """The memory of a simulated device array; None for anything else."""
    return obj.host_array if isinstance(obj, SimulatedArray) else None
