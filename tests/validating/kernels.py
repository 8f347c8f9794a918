"""Numba kernels, each right or with one fault of a kind that real projects have shipped."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32

from refcheck import inout, out
from tests.support import normal

TILE = 8


def tiled_matmul(fault=""):
    ragged, unsynced, adds = fault == "ragged", fault == "barrier", fault == "adds"

    @cuda.jit
    def matmul(a, b, c):
        tile_a = cuda.shared.array((TILE, TILE), float32)
        tile_b = cuda.shared.array((TILE, TILE), float32)
        col, row = cuda.grid(2)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        depth = a.shape[1] - a.shape[1] % TILE if ragged else a.shape[1]
        total = float32(0)
        for k in range(0, depth, TILE):
            tile_a[y, x] = a[row, k + x] if row < a.shape[0] and k + x < depth else 0
            tile_b[y, x] = b[k + y, col] if col < b.shape[1] and k + y < depth else 0
            cuda.syncthreads()
            for j in range(TILE):
                total += tile_a[y, j] * tile_b[j, x]
            if not unsynced:
                cuda.syncthreads()
        if row < c.shape[0] and col < c.shape[1]:
            c[row, col] = c[row, col] + total if adds else total

    return matmul


@cuda.jit(device=True)
def warp_sum(value):
    for offset in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, offset)
    return value


def row_sum(warps):
    @cuda.jit
    def kernel(x, y):
        partial = cuda.shared.array(32, float32)
        total = float32(0)
        for j in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
            total += x[cuda.blockIdx.x, j]
        total = warp_sum(total)
        if cuda.laneid == 0:
            partial[cuda.threadIdx.x // 32] = total
        cuda.syncthreads()
        if cuda.threadIdx.x < 32:
            total = warp_sum(partial[cuda.laneid] if cuda.laneid < warps else float32(0))
            if cuda.laneid == 0:
                y[cuda.blockIdx.x] = total

    return kernel


@cuda.jit
def double(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = 2 * x[i]


@cuda.jit
def double_one_past(x, y):
    i = cuda.grid(1)
    if i <= x.size:
        y[i] = 2 * x[min(i, x.size - 1)]


@cuda.jit
def double_in_the_input(x, y):
    i = cuda.grid(1)
    if i < x.size:
        x[i] *= 2
        y[i] = x[i]


@cuda.jit
def relu_skipping_zeros(x, y):
    i = cuda.grid(1)
    if i < x.size and x[i] > 0:
        y[i] = x[i]


@cuda.jit
def add_next_masked_by_zero(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = x[i] + x[i + 1] * float32(i + 1 < x.size)


@cuda.jit
def saxpy(alpha, x, y):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        y[i] += alpha * x[i]


@cuda.jit
def histogram(keys, counts):
    i = cuda.grid(1)
    if i < keys.size:
        cuda.atomic.add(counts, keys[i], 1)


@cuda.jit
def histogram_without_atomics(keys, counts):
    i = cuda.grid(1)
    if i < keys.size:
        counts[keys[i]] += 1


@cuda.jit
def sigmoid(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = float32(1) / (float32(1) + math.exp(-x[i]))


@cuda.jit
def sigmoid_that_overflows(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = math.exp(x[i]) / (float32(1) + math.exp(x[i]))


class Case(NamedTuple):
    kernel: Any
    reference: Any
    inputs: tuple
    # The kind that the report must name; None if the kernel is right.
    finding: str | None = None
    # Whether the fault may leave no trace in a GPU's global memory.
    needs_emulator: bool = False


def twice(x):
    return 2 * x


def count(keys, counts):
    return counts + np.bincount(keys, minlength=16)


TILES = (3, 3), (TILE, TILE)
PRODUCT = np.matmul, (normal(20, 29), normal(29, 23), out((20, 23), "f4"))
ROWS = (lambda x: x.sum(1)), (normal(5, 1000), out(5, "f4"))
VECTOR = normal(1000), out(1000, "f4")
KEYS = np.random.default_rng(0).integers(0, 16, 500).astype("i4"), inout(np.zeros(16, "i4"))
LOGITS = (lambda x: 1 / (1 + np.exp(-x))), (40 * normal(500), out(500, "f4"))

CASES = {
    "tiled matmul": Case(tiled_matmul()[TILES], *PRODUCT),
    "last tile dropped": Case(tiled_matmul("ragged")[TILES], *PRODUCT, "mismatch"),
    "second barrier missing": Case(tiled_matmul("barrier")[TILES], *PRODUCT, "race", True),
    "adds to its output": Case(tiled_matmul("adds")[TILES], *PRODUCT, "uninitialized-read"),
    "row sum": Case(row_sum(4)[5, 128], *ROWS),
    "shared memory never written": Case(row_sum(32)[5, 128], *ROWS, "uninitialized-read", True),
    "double": Case(double[8, 128], twice, VECTOR),
    "grid rounded down": Case(double[7, 128], twice, VECTOR, "unwritten"),
    "writes one past the end": Case(double_one_past[8, 128], twice, VECTOR, "out-of-bounds-write"),
    "changes its input": Case(double_in_the_input[8, 128], twice, VECTOR, "input-modified"),
    "counts on a zeroed output": Case(
        relu_skipping_zeros[8, 128], lambda x: np.maximum(x, 0), VECTOR, "unwritten"
    ),
    "over-read times zero": Case(
        add_next_masked_by_zero[8, 128],
        lambda x: x + np.append(x[1:], 0),
        VECTOR,
        "out-of-bounds-read",
    ),
    "in place": Case(
        saxpy[2, 64],
        lambda alpha, x, y: alpha * x + y,
        (np.float32(0.5), normal(1000), inout(normal(1000, seed=1))),
    ),
    "histogram": Case(histogram[4, 128], count, KEYS),
    "atomic missing": Case(histogram_without_atomics[4, 128], count, KEYS, "race", True),
    "sigmoid": Case(sigmoid[4, 128], *LOGITS),
    "exp overflows": Case(sigmoid_that_overflows[4, 128], *LOGITS, "mismatch"),
}
