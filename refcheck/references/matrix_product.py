"""The product of two matrices."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.errors import UsageError
from refcheck.references.operands import numbers, wide


def gemm(a: ArrayLike, b: ArrayLike) -> NDArray[Any]:
    """`(M, K)` times `(K, N)`, with any strides. The result is row-major, in 64 bits."""
    a, b = numbers(a, "a", 2), numbers(b, "b", 2)
    if a.shape[1] != b.shape[0]:
        raise UsageError(f"a is {a.shape} and b is {b.shape}, but they must be (M, K) and (K, N)")
    with np.errstate(invalid="ignore"):
        return wide(a) @ wide(b)
