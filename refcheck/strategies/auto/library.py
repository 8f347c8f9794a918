"""The few array operations that NumPy and PyTorch spell differently.

Everything else in this package is written once, against `Library.xp`, so a reference is studied
in its own library and on its own device.
"""

import sys
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a PyTorch tensor


class Library:
    """NumPy."""

    xp: Any = np
    may_use_tf32 = False  # for float32 products, unasked

    def type_name(self, array: Array) -> str:
        return str(array.dtype.name)

    def cast(self, array: Array, type_name: str) -> Array:
        """`array` in C order and the named type; a copy only where one is needed."""
        return np.asarray(array, dtype=type_name, order="C")

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def arange(self, size: int) -> Array:
        return np.arange(size, dtype=np.float64)

    def noise(self, shape: tuple[int, ...], seed: int, reach: float) -> Array:
        """Uniform between `-reach` and `reach`. The opposite reach gives the opposite values."""
        size = int(np.prod(shape))
        # Raw bits are several times cheaper than `Generator.uniform`, and 32 of them are plenty.
        bits = np.random.SFC64(seed).random_raw((size + 1) // 2).view(np.int32)[:size]
        return (bits * (reach / 2.0**31)).reshape(shape)

    def indices(self, size: int, count: int, seed: int) -> Array:
        return np.random.default_rng(seed).integers(size, size=count)

    def group_max(self, values: Array, groups: Array, count: int) -> Array:
        largest = np.zeros(count)
        np.maximum.at(largest, groups, values)
        return largest

    def finish(self) -> None:
        """Wait until the arrays made so far can be read from another stream."""

    def wide(self, array: Array) -> Array:
        """`array` as float64, or as complex128 if it is complex."""
        return self.cast(array, "complex128" if is_complex(array) else "float64")

    def finite_or_zero(self, array: Array) -> Array:
        # A sum is the cheapest way to find that all is finite, as it nearly always is.
        if bool(self.xp.isfinite(array.sum())):
            return array
        return self.xp.where(self.xp.isfinite(array), array, 0)

    def sample(self, array: Array, count: int = 4096) -> np.ndarray:
        """At most `count` elements on the host: enough for a quantile."""
        flat = array.reshape(-1)
        if len(flat) > count:
            flat = flat[self.indices(len(flat), count, seed=0)]
        return self.to_numpy(flat)


class TorchLibrary(Library):
    """PyTorch, on one device."""

    def __init__(self, device: Any) -> None:
        self.xp = sys.modules["torch"]
        self.device = device
        self.may_use_tf32 = device.type == "cuda"

    def type_name(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def cast(self, array: Array, type_name: str) -> Array:
        return array.detach().to(getattr(self.xp, type_name)).resolve_conj().contiguous()

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self.xp.contiguous_format)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array.cpu().numpy())

    def arange(self, size: int) -> Array:
        return self.xp.arange(size, dtype=self.xp.float64, device=self.device)

    def noise(self, shape: tuple[int, ...], seed: int, reach: float) -> Array:
        values = self.xp.empty(shape, dtype=self.xp.float64, device=self.device)
        return values.uniform_(-1, 1, generator=self._generator(seed)).mul_(reach)

    def indices(self, size: int, count: int, seed: int) -> Array:
        return self.xp.randint(size, (count,), device=self.device, generator=self._generator(seed))

    def group_max(self, values: Array, groups: Array, count: int) -> Array:
        return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")

    def finish(self) -> None:
        if self.device.type == "cuda":
            self.xp.cuda.current_stream(self.device).synchronize()

    def _generator(self, seed: int) -> Any:
        return self.xp.Generator(self.device).manual_seed(seed)


NUMPY = Library()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def library_of(array: Array) -> Library:
    return TorchLibrary(array.device) if is_tensor(array) else NUMPY


def is_complex(array: Array) -> bool:
    return "complex" in str(array.dtype)


def is_inexact(type_name: str) -> bool:
    return ("float" in type_name or "complex" in type_name) and not type_name.endswith("_x2")


def share(mask: Array) -> float:
    """The share of `mask` that is true."""
    return int(mask.sum()) / max(len(mask), 1)
