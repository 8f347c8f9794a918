"""The shapes of a reduction, and what it asks of its arguments."""

import math
from typing import Any

import refcheck


def result_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :] or (1,)


def merged_shape(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """(outer, length, inner): the axes before and after the reduced one, each merged into one."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def require_operands(x: Any, y: Any, axis: int, op: str) -> None:
    if op not in ("sum", "prod"):
        raise refcheck.UsageError(f"op={op!r} must be 'sum' or 'prod'")
    if not -x.ndim <= axis < x.ndim:
        raise refcheck.UsageError(f"axis={axis} is not an axis of shape {x.shape}")
    shape = result_shape(tuple(x.shape), axis)
    if (tuple(y.shape), y.dtype) != (shape, x.dtype):
        raise refcheck.UsageError(f"y must be {x.dtype} {shape}, not {y.dtype} {y.shape}")
