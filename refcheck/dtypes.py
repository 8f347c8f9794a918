"""What refcheck knows about element types, NumPy's and those of ml_dtypes.

ml_dtypes takes up to a second to import, so it is loaded only for one of its types.
"""

import contextlib
from functools import cache
from typing import Any, Literal

import numpy as np

from refcheck.errors import UsageError

DType = np.dtype[Any]
TypeKind = Literal["bool", "integer", "floating", "complex"]

_NARROW_COMPLEX_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16"}
# PyTorch's packed type, which NumPy lacks: two values in a byte, the first in the low bits.
_FLOAT4_PAIR_NAME = "float4_e2m1fn_x2"
FLOAT4_PAIR = np.dtype([(_FLOAT4_PAIR_NAME, np.uint8)])


def _ml_dtypes() -> Any:
    import ml_dtypes

    return ml_dtypes


def is_from_ml_dtypes(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(spec: Any) -> DType:
    """A NumPy dtype from a name, or from a NumPy, ml_dtypes, Numba or PyTorch type."""
    library = type(spec).__module__.partition(".")[0]
    name = str(spec).removeprefix("torch.") if library in ("torch", "numba") else spec
    if isinstance(name, str) and name == _FLOAT4_PAIR_NAME:
        return FLOAT4_PAIR
    # NumPy reads None as float64, which would hide a forgotten type.
    if name is not None:
        with contextlib.suppress(TypeError, ValueError):
            return np.dtype(name)
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            return np.dtype(getattr(_ml_dtypes(), name))
    raise UsageError(f"dtype={spec!r} is not a known type; give one such as 'float32'")


@cache
def kind_of(dtype: DType) -> TypeKind | None:
    """The kind of number that a type holds; None for records, text, dates and objects."""
    if is_from_ml_dtypes(dtype):
        name = dtype.type.__name__
        return "complex" if "complex" in name else "floating" if "float" in name else "integer"
    kinds: dict[str, TypeKind] = {
        "b": "bool",
        "i": "integer",
        "u": "integer",
        "f": "floating",
        "c": "complex",
    }
    return kinds.get(dtype.kind)


def is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in ("floating", "complex")


@cache
def name_of(dtype: DType) -> str:
    if dtype == FLOAT4_PAIR:
        return _FLOAT4_PAIR_NAME
    return dtype.name if dtype.names is None else str(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@cache
def part_type(dtype: DType) -> DType:
    """The type of one part of a complex number; any other type is its own. In native order."""
    if kind_of(dtype) != "complex":
        return native(dtype)
    return as_dtype(_NARROW_COMPLEX_PARTS.get(dtype.name) or np.finfo(native(dtype)).dtype)


def float_info(dtype: DType) -> Any:
    part = part_type(dtype)
    return _ml_dtypes().finfo(part) if is_from_ml_dtypes(part) else np.finfo(part)


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype == np.bool_:
        return 0, 1
    info = _ml_dtypes().iinfo(dtype) if is_from_ml_dtypes(dtype) else np.iinfo(native(dtype))
    return int(info.min), int(info.max)


def bits_used(dtype: DType) -> int:
    """A value of fewer than 8 bits still takes a byte."""
    if dtype.itemsize > 1:
        return 8 * dtype.itemsize
    if is_inexact(dtype):
        return int(float_info(dtype).bits)
    low, high = integer_range(dtype)
    return (high - low).bit_length()


@cache
def is_extended(dtype: DType) -> bool:
    """Whether this is `longdouble` or its complex form, on a machine where that is wider."""
    return is_inexact(dtype) and part_type(dtype).itemsize > 8


def widened(dtype: DType) -> DType:
    """The 64-bit form of a floating or complex type; any other type is its own."""
    if not is_inexact(dtype):
        return dtype
    return np.dtype(np.complex128 if kind_of(dtype) == "complex" else np.float64)


def bits_type(dtype: DType) -> DType:
    """The unsigned integer that is as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")
