"""The operands of a product, and what `refcheck run` checks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import refcheck
from refcheck_kernels.hgemm.kernel import DEPTH, TILE


def _rows(count: int, length: int, stride: int, rng: np.random.Generator) -> NDArray[np.float16]:
    # Values of either sign within 1 keep a sum near sqrt(K) / 3, far below float16's 65,504.
    values = 2 * rng.random((count, stride), np.float32) - 1
    return values.astype(np.float16)[:, :length]


def product_inputs(
    m: int, n: int, k: int, rng: np.random.Generator, stride: int | None = None
) -> tuple[Any, Any, Any]:
    """`a`, `b` and the mark of `c`. `stride` parts the rows of a and c, and the columns of b."""
    a, b = _rows(m, k, stride or k, rng), _rows(n, k, stride or k, rng).T
    return a, b, refcheck.out((m, n), "float16", strides=(stride or n, 1))


def _case(m: int, n: int, k: int, stride: int | None = None) -> refcheck.Case:
    name = f"{m}x{n}x{k}" + (f", stride {stride}" if stride else "")
    inputs = partial(product_inputs, m, n, k, stride=stride)
    return refcheck.Case(name, inputs, large=m * n * k > 2**24)


def cases() -> Iterator[refcheck.Case]:
    yield _case(1, 1, 1)
    for step in (-1, 0, 1):
        yield _case(TILE + step, TILE + step, DEPTH + step)
    yield _case(2 * TILE + 3, 5, 67)
    yield _case(3, 2 * TILE + 3, 67)
    yield _case(13, 7, 1031)
    yield _case(37, 41, 43, stride=47)
    yield _case(1021, 2053, 4099)
    yield _case(1021, 2056, 4099, stride=4104)
    yield _case(2048, 2048, 4096)
