"""Turn whatever the user gave into a view."""

from numbers import Number
from typing import Any

import numpy as np

from refcheck.arrays.cupy_arrays import CuPyArrays
from refcheck.arrays.device_arrays import DeviceArrays, view_of_interface
from refcheck.arrays.dlpack import view_of_dlpack
from refcheck.arrays.jax_arrays import JaxArrays, is_random_key
from refcheck.arrays.library import Library
from refcheck.arrays.numpy_arrays import NumPyArrays
from refcheck.arrays.torch_tensors import TorchTensors
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import FLOAT4_PAIR, DType, as_dtype, is_extended, kind_of, name_of, widened
from refcheck.errors import UsageError

NUMPY, TORCH, NUMBA = NumPyArrays(), TorchTensors(), DeviceArrays()
CUPY, JAX = CuPyArrays(), JaxArrays()
LIBRARIES: tuple[Library, ...] = (NUMPY, TORCH, NUMBA, CUPY, JAX)


def library_of(value: object) -> Library | None:
    for library in LIBRARIES:
        if library.owns(value):
            return library
    return None


def is_number(value: object) -> bool:
    return isinstance(value, Number | np.generic) and not isinstance(value, str | bytes)


def is_plain(value: object) -> bool:
    """Whether this is a number, or nested lists and tuples of nothing but numbers."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return is_number(value)


def looks_like_array(value: object) -> bool:
    if isinstance(value, (np.generic, type)) or is_random_key(value):
        return False
    others = ("__array_interface__", "__cuda_array_interface__", "__dlpack__")
    return hasattr(value, "__array__") or any(hasattr(value, protocol) for protocol in others)


def _from_numbers(value: Any, name: str) -> View:
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(f"{name} has rows of different lengths, so it is no array") from None
    if array.dtype.kind in "fc" and np.any(np.abs(array) >= np.float64(2**53)):
        # NumPy turns a list that mixes large integers with others into floats, and rounds them.
        given = np.asarray(value, dtype=object).flat
        if any(type(x) is int and x != y.item() for x, y in zip(given, array.flat, strict=True)):
            raise UsageError(f"{name} mixes numbers that no one type holds exactly; give an array")
    if array.dtype.hasobject:
        raise UsageError(f"{name} holds numbers that no array type holds exactly; give an array")
    return View.of(array)


def resolved(array: Any) -> Any:
    """The same array, or a copy of a tensor whose conjugate or negative bit is set."""
    if not TORCH.owns(array):
        return array
    # Autograd has a tensor of zeros with no memory.
    return array.clone() if array._is_zerotensor() else array.resolve_conj().resolve_neg()


def _any_view(value: Any, name: str) -> View:
    if library := library_of(value):
        return library.view(resolved(value), name)
    if is_plain(value) or isinstance(value, range):
        return _from_numbers(value, name)
    if hasattr(value, "__cuda_array_interface__"):
        return view_of_interface(value, name)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return NUMPY.view(np.asanyarray(value), name)
    if hasattr(value, "__dlpack__"):
        return view_of_dlpack(value, name)
    raise UsageError(f"{name} is {type(value).__name__}, not an array or a number")


def _unpacked(pairs: View) -> View:
    """A copy on the host with one float4 value to a byte, so its last axis is twice as long."""
    packed = np.atleast_1d(to_numpy(pairs.as_type(np.dtype(np.uint8))))
    values = np.stack([packed & 0xF, packed >> 4], axis=-1).view(as_dtype("float4_e2m1fn"))
    return View.of(values.reshape(*packed.shape[:-1], 2 * packed.shape[-1]))


def require_comparable(dtype: DType, name: str) -> None:
    """Raises unless memory of this type can be compared as it is."""
    if dtype == FLOAT4_PAIR:
        raise UsageError(
            f"{name} is {name_of(dtype)}, with two values in an element; make it uint8 and "
            "view it in the kernel, or let the kernel return it"
        )
    if kind_of(dtype) is None:
        raise UsageError(f"{name} has the type {name_of(dtype)}, which holds no numbers")
    if is_extended(dtype):
        raise UsageError(f"{name} is {dtype}; the widest type compared is 64 bits a part")


def values_of(value: Any, name: str, *, expected: bool = False) -> View:
    """A view of numbers that the comparison can read."""
    view = _any_view(value, name)
    if view.dtype == FLOAT4_PAIR:
        return _unpacked(view)
    if expected and is_extended(view.dtype):
        return View.of(view.numpy().astype(widened(view.dtype)))
    require_comparable(view.dtype, name)
    return view
