"""The problems that `refcheck run attention` checks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.attention.portable import COLUMNS, TILE

WINDOW = 128
USUAL_SHAPE = (8, 1024, 12, 64)


def random_qkv(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Normal values, for a result of this shape. The scaled scores then have a variance of 1."""
    batch, length, heads, head_size = shape
    return rng.standard_normal((batch, length, 3, heads, head_size), np.float32)


def random_inputs(
    shape: tuple[int, ...],
    window: int,
    rng: np.random.Generator,
    *,
    pitch: int | None = None,
    gain: int = 1,
    dtype: str = "float32",
) -> tuple[Any, ...]:
    batch, length, heads, head_size = shape
    row = pitch or head_size
    qkv = random_qkv((batch, length, heads, row), rng).astype(dtype, copy=False)[..., :head_size]
    qkv[:, :, 0] *= gain
    strides = length * heads * row, heads * row, row, 1
    return qkv, refcheck.out(shape, dtype, strides), window


def _case(
    shape: tuple[int, ...],
    window: int = WINDOW,
    *,
    pitch: int | None = None,
    gain: int = 1,
    dtype: str = "float32",
) -> refcheck.Case:
    name = f"{'x'.join(map(str, shape))}, window {window}"
    name += f", heads {pitch} apart" * bool(pitch) + ", scores that overflow exp" * (gain > 1)
    name += f", {dtype}" * (dtype != "float32")
    inputs = partial(random_inputs, shape, window, pitch=pitch, gain=gain, dtype=dtype)
    return refcheck.Case(name, inputs, large=shape == USUAL_SHAPE)


def cases() -> Iterator[refcheck.Case]:
    yield _case((1, 1, 1, 1))
    yield _case((2, 19, 3, 5), 0)
    for step in (-1, 0, 1):
        yield _case((2, TILE + step, 2, TILE + step))
        yield _case((1, 2 * TILE + 3, 1, COLUMNS + step), TILE + step)
        # The first query that loses a key is the one after the window.
        yield _case((1, WINDOW + 1 + step, 1, 8))
    yield _case((2, 37, 3, 11), 7, pitch=13)
    yield _case((1, 40, 1, 8), 20, gain=1000)
    yield _case((2, 37, 3, 11), 7, pitch=13, dtype="float16")
    yield _case((1, 65, 2, 16), 33, dtype="float16")
    yield _case((1, 40, 1, 8), 20, gain=1000, dtype="float16")
    yield _case(USUAL_SHAPE)
    yield _case(USUAL_SHAPE, dtype="float16")
