"""Numba kernels with bugs at some sizes, and builds for them."""

import numpy as np
from numba import cuda, float32

import refcheck

WARP = 32


@cuda.jit
def row_sums(x, y):
    row = cuda.grid(1)
    if row < x.shape[0]:
        total = 0.0
        for column in range(x.shape[1]):
            total += x[row, column]
        y[row] = total


@cuda.jit
def row_sums_dropping_a_lone_tail(x, y):
    """From the third row on, a last tile of one element is lost, after two whole tiles."""
    row = cuda.grid(1)
    if row < x.shape[0]:
        length = x.shape[1]
        if row >= 2 and length > 2 * WARP:
            length = min((length + WARP - 2) // WARP * WARP, length)
        total = 0.0
        for column in range(length):
            total += x[row, column]
        y[row] = total


@cuda.jit
def double_one_too_many(x, y):
    """The grid hides the bad bound unless it has a spare thread."""
    i = cuda.grid(1)
    if i < x.size or (i == x.size and x.size % 128 == 0):
        y[i] = 2 * x[min(i, x.size - 1)]


@cuda.jit
def sum_missing_a_barrier(x, y):
    """The tile is reused with no barrier, which takes a second tile to matter."""
    tile = cuda.shared.array(64, float32)
    lane, total = cuda.threadIdx.x, 0.0
    for start in range(0, x.size, 64):
        tile[lane] = x[start + lane] if start + lane < x.size else 0
        cuda.syncthreads()
        if lane == 0:
            for i in range(64):
                total += tile[i]
    if lane == 0:
        y[0] = total


def _rows(kernel, rng, m, k, dtype):
    x = rng.uniform(1, 2, (m, k)).astype(dtype)
    return kernel[-(-m // WARP), WARP], lambda x: x.sum(1), (x, refcheck.out(m, dtype))


def right_rows(rng, m, k, dtype="float32"):
    return _rows(row_sums, rng, m, k, dtype)


def wrong_rows(rng, m, k, dtype="float32"):
    return _rows(row_sums_dropping_a_lone_tail, rng, m, k, dtype)


def overrun(rng, n):
    inputs = rng.random(n, np.float32), refcheck.out(n, "float32")
    return double_one_too_many[n // 128 + 1, 128], lambda x: 2 * x, inputs


def racing(rng, n):
    inputs = rng.random(n, np.float32), refcheck.out(1, "float32")
    return sum_missing_a_barrier[1, 64], lambda x: x.sum(keepdims=True), inputs
