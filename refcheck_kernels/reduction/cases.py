"""The problems that `refcheck run reduce` checks."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.reduction.operands import result_shape
from refcheck_kernels.reduction.portable import TERMS_PER_THREAD, THREADS
from refcheck_kernels.storage import STORAGE, VALUE_TYPES


def random_inputs(
    shape: tuple[int, ...], axis: int, dtype: str, op: str, nans: bool, rng: np.random.Generator
) -> tuple[Any, ...]:
    x = rng.random(shape, np.float32)
    if op == "prod":
        # Factors around 1 keep a long product away from zero, where any kernel would pass.
        x = 2 ** ((x - 0.5) / 4)
    if nans:
        x[rng.random(shape) < 0.1] = np.nan
    return (
        x.astype(VALUE_TYPES[dtype]),
        refcheck.out(result_shape(shape, axis), dtype),
        axis,
        op,
        nans,
    )


def _case(
    shape: tuple[int, ...], axis: int, dtype: str = "float32", op: str = "sum", nans: bool = False
) -> refcheck.Case:
    name = f"{op} of {'x'.join(map(str, shape))} {dtype}, axis {axis}{', NaN as 0' * nans}"
    large = math.prod(shape) > 2**20
    # A float64 accumulator leaves only the rounding of the result, which a fixed rule covers.
    strategy = refcheck.presets.torch(dtype) if large else None
    inputs = partial(random_inputs, shape, axis, dtype, op, nans)
    return refcheck.Case(name, inputs, strategy=strategy, large=large)


def cases() -> Iterator[refcheck.Case]:
    yield _case((1,), 0)
    for size in (THREADS - 1, THREADS, THREADS + 1):
        yield _case((3, 4, size), 1)
        yield _case((3, size * TERMS_PER_THREAD), 1)
    yield _case((8, 1023, 1), 0)
    yield _case((7, 131, 33), 1, nans=True)
    for dtype in STORAGE:
        yield _case((5, 67, 3), 1, dtype)
        yield _case((37, 31), -1, dtype, "prod")
        yield _case((256, 4, 8732), 1, dtype)
    yield _case((48, 8, 512, 512), 0)
