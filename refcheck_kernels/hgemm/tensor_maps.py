"""The descriptions of matrices that Hopper's copy engine reads."""

import ctypes
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numba import cuda

import refcheck
from refcheck_kernels.tuning.hardware import VECTOR_BYTES, address_of

MAP_BYTES = 128
# A box is as wide as the 128 bytes over which shared memory is swizzled.
BOX_WIDTH = 64


class Boxes(NamedTuple):
    """A float16 matrix as contiguous lines, copied `height` lines by BOX_WIDTH at a time."""

    address: int
    lines: int
    length: int
    pitch: int
    height: int

    @classmethod
    def of(cls, matrix: Any, contiguous_axis: int, height: int) -> "Boxes":
        lines, length = matrix.shape[1 - contiguous_axis], matrix.shape[contiguous_axis]
        # The stride of a single line can be anything, but the encoder wants a valid one.
        pitch = matrix.strides[1 - contiguous_axis] if lines > 1 else length * VECTOR_BYTES
        return cls(address_of(matrix), lines, length, pitch, height)


def _checked(result: tuple[Any, Any]) -> Any:
    if result[0]:
        raise RuntimeError(f"the driver made no tensor map: {result[0].name}")
    return result[1]


def _encode(boxes: Boxes) -> bytes:
    tensor_map = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            2,
            boxes.address,
            [driver.cuuint64_t(boxes.length), driver.cuuint64_t(boxes.lines)],
            [driver.cuuint64_t(boxes.pitch)],
            [driver.cuuint32_t(BOX_WIDTH), driver.cuuint32_t(boxes.height)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(tensor_map.getPtr(), MAP_BYTES)


def _to_device(matrices: tuple[Boxes, ...]) -> Any:
    return cuda.to_device(np.frombuffer(bytearray().join(map(_encode, matrices)), np.uint8))


@lru_cache(maxsize=256)
def _kept(context: int, matrices: tuple[Boxes, ...]) -> Any:
    return _to_device(matrices)


def tensor_maps(*matrices: Boxes) -> Any:
    """A device array of their maps. A map holds only addresses and sizes, so a GPU's is kept."""
    if not refcheck.has_gpu():
        return _to_device(matrices)
    cuda.current_context()
    return _kept(int(_checked(driver.cuCtxGetId(None))), matrices)
