"""An adapter for each array library: NumPy, PyTorch, Numba, CuPy and JAX."""

import contextlib
import re
import sys
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import numpy as np

from refcheck import emulator
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View, dense_strides
from refcheck.dtypes import DType, as_dtype, name_of, native, widened
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.gpu.numba_target import device_array_at, is_device_array


class Library(Protocol):
    """What an array library provides to join refcheck."""

    name: str

    def owns(self, value: object) -> bool:
        """Whether this is one of the library's arrays. It must not import the library."""

    def view(self, array: Any, name: str) -> View:
        """The array's memory. Raises UsageError if that alone does not give its values."""

    def wrap(self, view: View, within: View | None = None) -> Any:
        """The library's array over `view`, with no copy. `within` is the memory around it."""

    def for_reference(self, view: View, widen: bool) -> Any:
        """A private copy for a reference: a NumPy array, or else a tensor."""

    def hand_over(self, array: Any, device: int | None) -> Any:
        """Such a copy, as the reference gets it."""


def _refuse_hidden_meaning(array: Array, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(array, masked.MaskedArray):
        if masked.is_masked(array):
            raise UsageError(
                f"{name} is a masked array, and its mask would be lost; give .filled(value), "
                "or mark an output with out(..., where=~mask)"
            )
    elif type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise UsageError(
            f"{name} is a {type(array).__name__}, which has arithmetic of its own, as units do; "
            "give np.asarray() of it if the bare numbers are meant"
        )


class NumPyArrays:
    name = "NumPy"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def view(self, array: Any, name: str) -> View:
        if type(array) is not np.ndarray:
            _refuse_hidden_meaning(array, name)
            array = array.view(np.ndarray)
        if array.dtype.hasobject:
            raise UsageError(f"{name} holds Python objects; convert it to a numeric type")
        return View.of(array)

    def wrap(self, view: View, within: View | None = None) -> Any:
        return view.numpy()

    def for_reference(self, view: View, widen: bool) -> Any:
        # A signalling NaN among the inputs is data, and no reason for a warning.
        with np.errstate(invalid="ignore"):
            return to_numpy(view).astype(native(widened(view.dtype) if widen else view.dtype))

    def hand_over(self, array: Any, device: int | None) -> Any:
        return array


_numpy_type = cache(as_dtype)


def _torch_type(dtype: DType) -> Any:
    import torch

    found = getattr(torch, name_of(dtype), None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"PyTorch has no type {name_of(dtype)}; hand over its bits with bits()")
    return found


class _DeviceBytes:
    def __init__(self, memory: View) -> None:
        self.owner = memory.owner
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (memory.address, False),
            "shape": memory.shape,
            "typestr": "|u1",
        }


def _obstacle(tensor: Any, torch: Any) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is not a dense tensor; give .to_dense()"
    if tensor.is_quantized:
        return "is quantized; give .dequantize() or .int_repr()"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"is on the device {tensor.device}; give .cpu()"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, whose memory is not its values; give a plain tensor"
    if tensor.is_conj() or tensor.is_neg():
        bit, method = ("conjugate", "conj") if tensor.is_conj() else ("negative", "neg")
        return (
            f"has its {bit} bit set, so a kernel that reads its memory gets other values than "
            f"the reference; give .resolve_{method}(), here and wherever the kernel is called"
        )
    return None


class TorchTensors:
    name = "PyTorch"

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))

    def view(self, array: Any, name: str) -> View:
        if obstacle := _obstacle(array, sys.modules["torch"]):
            raise UsageError(f"{name} {obstacle}")
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise UsageError(
                f"{name} has no memory of its own, as inside vmap; give a plain tensor"
            )
        dtype = _numpy_type(array.dtype)
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        device = array.get_device() if array.is_cuda else None
        return View(address, tuple(array.shape), strides, dtype, device, array)

    def wrap(self, view: View, within: View | None = None) -> Any:
        import torch

        dtype, itemsize = _torch_type(view.dtype), view.dtype.itemsize
        device = "cpu" if view.device is None else f"cuda:{view.device}"
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device=device)
        if any(stride < 0 or stride % itemsize for stride in view.strides):
            raise UsageError(f"PyTorch cannot have strides of {view.strides} bytes")
        low, high = (within or view).bounds
        before = (view.address - low) // itemsize
        low = view.address - before * itemsize
        memory = view.bytes_between(low, high - (high - low) % itemsize)
        if view.device is None:
            storage = torch.from_numpy(memory.numpy())
        else:
            storage = torch.as_tensor(_DeviceBytes(memory), device=device)
        strides = [stride // itemsize for stride in view.strides]
        return storage.view(dtype).as_strided(view.shape, strides, before)

    def for_reference(self, view: View, widen: bool) -> Any:
        dtype = native(widened(view.dtype) if widen else view.dtype)
        return self.wrap(view).to(_torch_type(dtype), copy=True)

    def hand_over(self, array: Any, device: int | None) -> Any:
        return array


def lacked_gradients(message: str) -> bool:
    """Whether PyTorch's error is that autograd was used on detached tensors."""
    return "does not require grad" in message or "do not require grad" in message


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
    # Numba's streams are of the primary context, all of which refcheck waits for anyway.
    if interface.get("stream") is not None and not is_device_array(array):
        driver.wait_for_stream(int(interface["stream"]))
    # Numba's interface leaves out the strides of a Fortran-ordered array.
    strides = array.strides if is_device_array(array) else interface.get("strides")
    strides = tuple(map(int, strides or dense_strides(shape, dtype.itemsize)))
    return View(address, shape, strides, dtype, driver.device_of(address), array)


class DeviceArrays(NumPyArrays):
    """Real ones, and those that stand in for them on the emulator."""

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


class CuPyArrays(NumPyArrays):
    name = "CuPy"

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def view(self, array: Any, name: str) -> View:
        return View(array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, array)

    def wrap(self, view: View, within: View | None = None) -> Any:
        import cupy

        with cupy.cuda.Device(view.device):
            if not view.size:
                return cupy.empty(view.shape, view.dtype)
            low, high = (within or view).bounds
            memory = cupy.cuda.UnownedMemory(low, high - low, view.owner, view.device)
            pointer = cupy.cuda.MemoryPointer(memory, view.address - low)
            return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    def hand_over(self, array: Any, device: int | None) -> Any:
        import cupy

        with cupy.cuda.Device(device):
            return cupy.asarray(array)


def in_64_bits() -> AbstractContextManager[Any]:
    """By default JAX narrows every 64-bit array that it meets, without a word."""
    jax = sys.modules.get("jax")
    if jax is None:
        return contextlib.nullcontext()
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def is_random_key(value: object) -> bool:
    return type(value).__name__ == "PRNGKeyArray"


def _is_in_c_order(array: Any) -> bool:
    layout = getattr(getattr(array, "format", None), "layout", None)
    return layout is None or tuple(layout.major_to_minor) == tuple(range(array.ndim))


class JaxArrays(NumPyArrays):
    """Nothing can write to one, so a kernel's copy needs no guard."""

    name = "JAX"

    def owns(self, value: object) -> bool:
        jax_array = getattr(sys.modules.get("jax"), "Array", ())
        return isinstance(value, jax_array) and not is_random_key(value)

    def view(self, array: Any, name: str) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer) or array.is_deleted():
            raise UsageError(f"{name} is a JAX array that is being traced, or was donated")
        array.block_until_ready()
        first, *others = array.devices()
        is_packed = array.dtype.itemsize == 1 and not re.search("bool|8", array.dtype.name)
        on_one_gpu = first.platform == "gpu" and not others and array.size
        if is_packed or not (on_one_gpu and _is_in_c_order(array)):
            # On the CPU this is the same memory. Anything else is gathered.
            return View.of(np.asarray(array))
        driver.require_gpu(f"{name}, an array in GPU memory,")
        address = array.unsafe_buffer_pointer()
        strides = dense_strides(array.shape, array.dtype.itemsize)
        return View(address, array.shape, strides, array.dtype, first.local_hardware_id, array)

    def wrap(self, view: View, within: View | None = None) -> Any:
        # A copy, since JAX may take over the memory of an array that is donated.
        return self.hand_over(to_numpy(view).copy(), view.device)

    def hand_over(self, array: Any, device: int | None) -> Any:
        import jax

        place = (
            jax.devices("cpu")[0] if device is None else jax.local_devices(backend="gpu")[device]
        )
        with in_64_bits():
            return jax.device_put(array, place)
