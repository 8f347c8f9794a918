"""The few array operations that NumPy, CuPy and PyTorch spell differently.

An observer is written once with these, and works on the reference's own device.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from refcheck.precision import FLOAT64, Format, format_named

# An array or a scalar of NumPy or CuPy, or a tensor.
Array: TypeAlias = Any
SAMPLE = 4096
_QUICK_PASS = 2**22


class Promised:
    """A float64 array that is not worked out yet. It has a shape and a type, and no elements."""

    dtype = np.dtype(np.float64)
    shape: tuple[int, ...]


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_queued(array: Array) -> bool:
    """Whether a GPU works on it while Python goes on. To ask about its values would end that."""
    return is_tensor(array) and array.is_cuda


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm" and value.dtype.names is None
    return is_tensor(value) or is_cupy(value) or isinstance(value, Promised)


def namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return np
    return sys.modules["torch" if is_tensor(array) else "cupy"]


_NAMES: dict[Any, str] = {}


def type_name(array: Array) -> str:
    # NumPy takes microseconds to spell a type, and a traced run asks at every step.
    if array.dtype not in _NAMES:
        _NAMES[array.dtype] = str(array.dtype).removeprefix("torch.")
    return _NAMES[array.dtype]


def is_complex(array: Array) -> bool:
    return "complex" in type_name(array)


def is_floating(value: object) -> bool:
    """Whether this is an array of real or complex numbers, and not an empty one."""
    if not is_array(value) or not size(value):
        return False
    # PyTorch's packed float4 has no arithmetic.
    name = type_name(value)
    return ("float" in name and not name.endswith("_x2")) or "complex" in name


def floating(result: Any) -> list[Array]:
    """The floating arrays of a result, which may be several."""
    return list(filter(is_floating, result if isinstance(result, tuple | list) else [result]))


def each(function: Callable[..., Array], result: Any, *others: Any) -> Any:
    """Apply a function to those arrays."""
    if isinstance(result, tuple | list):
        mapped = [each(function, *group) for group in zip(result, *others, strict=True)]
        return getattr(result, "_make", type(result))(mapped)
    return function(result, *others) if is_floating(result) else result


def format_in(array: Array) -> Format:
    return format_named(type_name(array))


def size(array: Array) -> int:
    return math.prod(array.shape)


def cast(array: Array, name: str) -> Array:
    if type_name(array) == name and (is_tensor(array) or isinstance(array, Promised)):
        return array
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], name))
    return array.astype(name, copy=False)


def wide(array: Array) -> Array:
    return cast(array, "complex128" if is_complex(array) else "float64")


def copy(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy(order="K")


def to_host(array: Array) -> np.ndarray:
    if is_tensor(array):
        return np.asarray(array.detach().resolve_conj().resolve_neg().cpu().numpy())
    return np.asarray(array.get() if is_cupy(array) else array)


def beside(array: Array, values: Any) -> Array:
    """`values`, from the host, in the library and on the device of `array`."""
    if is_tensor(array):
        return sys.modules["torch"].as_tensor(np.asarray(values), device=array.device)
    return namespace(array).asarray(values)


def positions(array: Array) -> Array:
    """Each element's flat index, as a float64."""
    xp, place = namespace(array), {"device": array.device} if is_tensor(array) else {}
    return xp.arange(size(array), dtype=xp.float64, **place).reshape(array.shape)


def finite_or_zero(array: Array) -> Array:
    if is_queued(array) and not is_complex(array):
        return array.nan_to_num(0, 0, 0)
    xp = namespace(array)
    # A sum is the cheapest way to find that all is finite, as it nearly always is.
    return array if math.isfinite(abs(array.sum())) else xp.where(xp.isfinite(array), array, 0)


def counts(masks: Sequence[Array]) -> list[int]:
    """The true elements of each, for one wait on a GPU."""
    xp = namespace(masks[0])
    return list(xp.stack([xp.asarray(xp.count_nonzero(mask)) for mask in masks]).tolist())


@lru_cache(64)
def sample_indices(total: int, count: int = SAMPLE) -> np.ndarray:
    """Ascending flat indices: all, or about `count` that follow no period. Callers share them."""
    if total <= count:
        return np.arange(total)
    return np.unique(np.random.default_rng(0).integers(total, size=count))


def take(array: Array, flat: np.ndarray) -> np.ndarray:
    """The elements at these indices in C order, on the host in 64 bits."""
    if is_tensor(array) or not array.shape or array.flags.c_contiguous:
        return to_host(wide(array.reshape(-1)[beside(array, flat)]))
    return to_host(wide(array[np.unravel_index(flat, array.shape)]))


def sample(array: Array, count: int = SAMPLE) -> np.ndarray:
    return take(array, sample_indices(size(array), count))


def quantile(values: np.ndarray, share: float) -> float:
    """NumPy's own takes ten times as long as its sort."""
    place, ordered = share * (len(values) - 1), np.sort(values)
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return float(low if low == high else low + (high - low) * (place % 1))


def typical_size(array: Array, share: float = 0.5) -> float:
    """Among the finite elements that are not zero."""
    sizes = abs(sample(array))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return quantile(sizes, share) if len(sizes) else 0.0


def parts(array: Array) -> list[Array]:
    """The real part, and the imaginary one if there is one."""
    return [array.real, array.imag] if is_complex(array) else [array]


def bit_patterns(array: Array) -> Array:
    """Of real values, as float64."""
    values = wide(array.resolve_neg() if is_tensor(array) else array)
    return values.view(namespace(array).int64)


def fits(array: Array, bits: int) -> bool:
    """Whether every value has at most this many significant bits."""
    surplus = 2 ** (53 - bits) - 1
    # Most arrays are settled by a few elements. On a GPU, the wait for those costs as much.
    is_large = size(array) > (_QUICK_PASS if is_queued(array) else SAMPLE)
    corner = [array[(slice(2),) * array.ndim]] if is_large else []
    pieces = (part for piece in (*corner, array) for part in parts(piece))
    return not any(bool((bit_patterns(piece) & surplus).any()) for piece in pieces)


def rounded(value: Any, target: Format) -> Any:
    """A number or an array, to the format's precision, whatever its range."""
    if not is_array(value):
        return float(rounded(np.float64(value), target))
    # Veltkamp's splitting.
    large = wide(value) * (2.0 ** (FLOAT64.bits - target.bits) + 1)
    short = cast(large - (large - value), type_name(value))
    return namespace(value).where(abs(short) < target.largest, short, value)[()]
