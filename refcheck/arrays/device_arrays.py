"""Numba device arrays: real ones, and those that stand in for them on the emulator."""

from typing import Any

import numpy as np

from refcheck import emulator
from refcheck.arrays.numpy_arrays import NumPyArrays
from refcheck.arrays.view import View, dense_strides
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.gpu.numba_target import device_array_at, is_device_array


def view_of_interface(array: Any, name: str) -> View:
    """The memory of any object with the CUDA Array Interface."""
    driver.require_gpu(f"{name}, an array in GPU memory,")
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise UsageError(f"{name} has a mask, which would be lost; give a plain array")
    # The interface calls bfloat16 and records just so many bytes.
    dtype = getattr(array, "dtype", None)
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    shape, address = tuple(interface["shape"]), int(interface["data"][0] or 0)
    # Numba's interface leaves out the strides of a Fortran-ordered array.
    strides = array.strides if is_device_array(array) else interface.get("strides")
    strides = tuple(map(int, strides or dense_strides(shape, dtype.itemsize)))
    return View(address, shape, strides, dtype, driver.device_of(address), array)


class DeviceArrays(NumPyArrays):
    name = "Numba"

    def owns(self, value: object) -> bool:
        return is_device_array(value) or emulator.host_array_of(value) is not None

    def view(self, array: Any, name: str) -> View:
        host = emulator.host_array_of(array)
        return view_of_interface(array, name) if host is None else View.of(host)

    def wrap(self, view: View, within: View | None = None) -> Any:
        if view.device is None:
            return emulator.simulated_array(view.numpy())
        return device_array_at(view.address, view.shape, view.strides, view.dtype, view.owner)
