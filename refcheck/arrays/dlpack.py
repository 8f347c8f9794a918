"""Read any array that speaks DLPack, where it is."""

import ctypes
from typing import Protocol

from refcheck.arrays.view import View, dense_strides
from refcheck.dtypes import FLOAT4_PAIR, DType, as_dtype
from refcheck.errors import UsageError
from refcheck.gpu import driver

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_SUBBYTE_TYPES = {15: "float6_e2m3fn", 16: "float6_e3m2fn", 17: "float4_e2m1fn"}
# The flag for a sub-byte type that takes a whole byte.
_IS_PADDED = 1 << 2
_VERSION = (1, 1)

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class SupportsDLPack(Protocol):
    def __dlpack__(self, *, max_version: tuple[int, int] | None = None) -> object: ...


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _export(array: SupportsDLPack) -> object:
    try:
        # Only the versioned protocol can export a read-only array.
        return array.__dlpack__(max_version=_VERSION)
    except TypeError:
        # As the standard prescribes for a producer that predates it, such as NumPy 2.0.
        return array.__dlpack__()


def _tensor_and_flags(capsule: object, name: str) -> tuple[_Tensor, int]:
    if _is_capsule(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer_of(capsule, b"dltensor")), 0
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise UsageError(f"the __dlpack__ of {name} returned no unused DLPack capsule")
    managed = _VersionedTensor.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:
        raise UsageError(f"{name} speaks DLPack {managed.major}; give a NumPy array or a tensor")
    return managed.tensor, managed.flags


def _dtype_of(tensor: _Tensor, flags: int, name: str) -> DType:
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if _SUBBYTE_TYPES.get(code) == "float4_e2m1fn" and lanes == 2:
        return FLOAT4_PAIR
    names = _SUBBYTE_TYPES if bits < 8 else _BYTE_TYPES if bits == 8 else {}
    type_name = f"{_FAMILIES[code]}{bits}" if code in _FAMILIES else names.get(code)
    if type_name is None or lanes != 1 or (bits < 8 and not flags & _IS_PADDED):
        raise UsageError(
            f"{name} has a packed or unknown type (DLPack's code {code}, {lanes} x {bits} bits); "
            "convert it"
        )
    return as_dtype(type_name)


def view_of_dlpack(array: SupportsDLPack, name: str) -> View:
    """The capsule is never claimed, so it keeps the memory alive, and frees it in the end."""
    try:
        capsule = _export(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{name} could not be read through DLPack: {error}") from error
    tensor, flags = _tensor_and_flags(capsule, name)
    if tensor.device_type not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise UsageError(f"{name} is on neither the CPU nor a CUDA device; copy it to one")
    device = tensor.device_id if tensor.device_type in (_CUDA, _MANAGED) else None
    if device is not None:
        driver.require_gpu(f"{name}, an array in GPU memory,")
    dtype, shape = _dtype_of(tensor, flags, name), tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape, 1)
    strides = tuple(step * dtype.itemsize for step in steps)
    return View((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, device, capsule)
