"""A sum or a product along one axis."""

from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.dtypes import is_inexact, widened
from refcheck.errors import UsageError
from refcheck.references.operands import numbers


def reduce(
    x: ArrayLike, axis: int, op: Literal["sum", "prod"] = "sum", nan_to_zero: bool = False
) -> NDArray[Any]:
    """Reduce `axis` away, in 64 bits. A result with no axes has shape `(1,)`.

    With `nan_to_zero`, NaN counts as 0, in a product too.
    """
    x = numbers(x, "x")
    if op not in ("sum", "prod"):
        raise UsageError(f"op={op!r} must be 'sum' or 'prod'")
    if not isinstance(axis, Integral) or not -x.ndim <= axis < x.ndim:
        raise UsageError(f"axis={axis!r} is not an axis of shape {x.shape}")

    wide = widened(x.dtype) if is_inexact(x.dtype) else None
    if nan_to_zero and wide is not None:
        x = np.where(np.isnan(x), np.zeros((), x.dtype), x)
    operation = np.add if op == "sum" else np.multiply
    # NaN is the answer to inf - inf, and no cause for a warning.
    with np.errstate(invalid="ignore", over="ignore"):
        return np.atleast_1d(operation.reduce(x, axis, dtype=wide))
