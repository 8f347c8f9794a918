"""What both tuned kernels take."""

import math
from typing import Any

import numpy as np

import refcheck

# A peak starts above a hidden key's score, so that their difference is not NaN.
HIDDEN, LOWEST = np.float32(-np.inf), np.finfo(np.float32).min


def _memory_and_strides(array: Any) -> tuple[Any, tuple[int, ...]]:
    # An axis of one may have any stride, and even a copy of no bytes needs an aligned address.
    axes = zip(array.shape, array.strides, strict=True)
    strides = tuple(stride // array.dtype.itemsize if size > 1 else 0 for size, stride in axes)
    return refcheck.memory_of(array), strides


def kernel_arguments(qkv: Any, out: Any, window: int) -> tuple[Any, ...]:
    """Each array's memory and its strides in elements, the sizes, the window and the scale."""
    _, length, heads, head_size = out.shape
    # The softmax is in base 2.
    scale = np.float32(math.log2(math.e) / math.sqrt(head_size))
    arrays = *_memory_and_strides(qkv), *_memory_and_strides(out)
    return *arrays, (length, heads, head_size), min(int(window), length), scale
