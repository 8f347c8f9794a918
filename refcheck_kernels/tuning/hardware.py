"""What a launcher asks before it picks a tuned kernel."""

from typing import Any

from numba import cuda

import refcheck

VECTOR_BYTES = 16
AMPERE, HOPPER = (8, 0), (9, 0)


def capability() -> tuple[int, int]:
    """The GPU's compute capability. The emulator is a Hopper, but tuned kernels need numba-cuda."""
    if not refcheck.has_gpu():
        return HOPPER if cuda.implementation == "NVIDIA" else (0, 0)
    major, minor = cuda.get_current_device().compute_capability
    return major, minor


def multiprocessors() -> int:
    return int(cuda.get_current_device().MULTIPROCESSOR_COUNT)


def are_device_arrays(*arrays: Any) -> bool:
    """Whether all are Numba's own. A portable kernel also takes NumPy's and CuPy's."""
    return all(array is None or hasattr(array, "__cuda_ndarray__") for array in arrays)


def address_of(array: Any) -> int:
    return int(array.device_ctypes_pointer.value or 0)


def has_vector_rows(array: Any, axis: int = -1) -> bool:
    """Whether `axis` is contiguous, and each line along it starts on a 16-byte boundary."""
    steps = [
        stride
        for other, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True))
        if size > 1 and other != axis % array.ndim
    ]
    return (
        (array.shape[axis] == 1 or array.strides[axis] == array.dtype.itemsize)
        and all(step > 0 and step % VECTOR_BYTES == 0 for step in steps)
        and address_of(array) % VECTOR_BYTES == 0
    )
