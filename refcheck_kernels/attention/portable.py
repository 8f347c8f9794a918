"""Causal attention over a sliding window, for any shape and any GPU.

    qkv: (B, T, 3, NH, HS) float32 or float16, with any strides
    out: (B, T, NH, HS) of the same type, with any strides

A block takes TILE queries of one head and COLUMNS of their results, and walks over their keys a
tile at a time. The softmax is online, so no score reaches global memory. Each key and value is
read about (window + TILE) / TILE times. The arithmetic is float64: where a result is near zero,
float32's rounding takes up nearly all that the original verifier's rule allows.
"""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numba import cuda, float64

import refcheck

TILE = 16
COLUMNS_PER_THREAD = 4
COLUMNS = TILE * COLUMNS_PER_THREAD
# One more than the tile, so that a column lies in different banks of shared memory.
PADDED = TILE + 1
Q, K, V = range(3)


@cuda.jit(device=True)
def _element(qkv: Any, batch: int, token: int, part: int, head: int, column: int) -> Any:
    if token < qkv.shape[1] and column < qkv.shape[4]:
        return float64(qkv[batch, token, part, head, column])
    return 0.0


@cuda.jit
def attention_kernel(qkv: Any, out: Any, window: int, scale: float) -> None:
    """The grid is flat. A thread's y is its query; its x is a key, and then a column."""
    queries = cuda.shared.array((TILE, PADDED), float64)
    keys = cuda.shared.array((TILE, PADDED), float64)
    scores = cuda.shared.array((TILE, PADDED), float64)
    values = cuda.shared.array((TILE, COLUMNS), float64)
    sums = cuda.local.array(COLUMNS_PER_THREAD, float64)

    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    length, heads, head_size = out.shape[1], out.shape[2], out.shape[3]
    column_tiles, query_tiles = (head_size + COLUMNS - 1) // COLUMNS, (length + TILE - 1) // TILE
    block = cuda.blockIdx.x
    first_column = block % column_tiles * COLUMNS
    first_query = block // column_tiles % query_tiles * TILE
    head = block // (column_tiles * query_tiles) % heads
    batch = block // (column_tiles * query_tiles * heads)
    query = first_query + y

    peak, total = -math.inf, 0.0
    for i in range(COLUMNS_PER_THREAD):
        sums[i] = 0.0

    for first_key in range(max(first_query - window, 0), min(first_query + TILE, length), TILE):
        score = 0.0
        for start in range(0, head_size, TILE):
            queries[y, x] = _element(qkv, batch, query, Q, head, start + x)
            keys[y, x] = _element(qkv, batch, first_key + y, K, head, start + x)
            cuda.syncthreads()
            for d in range(TILE):
                score += queries[y, d] * keys[x, d]
            cuda.syncthreads()
        # The barriers above also keep these stores after the last tile's loads.
        scores[y, x] = score * scale
        for column in range(x, COLUMNS, TILE):
            values[y, column] = _element(qkv, batch, first_key + y, V, head, first_column + column)
        cuda.syncthreads()

        # Hidden keys are skipped, not weighted by zero, since their values may be infinite.
        first_seen, past_seen = max(query - window - first_key, 0), min(query - first_key + 1, TILE)
        old_peak = peak
        for key in range(first_seen, past_seen):
            if scores[y, key] > peak:
                peak = scores[y, key]
        shift = peak if peak > -math.inf else 0.0
        decay = math.exp(old_peak - shift)
        total *= decay
        for i in range(COLUMNS_PER_THREAD):
            sums[i] *= decay
        for key in range(first_seen, past_seen):
            weight = math.exp(scores[y, key] - shift)
            total += weight
            for i in range(COLUMNS_PER_THREAD):
                sums[i] += weight * values[key, x + i * TILE]

    for i in range(COLUMNS_PER_THREAD):
        column = first_column + x + i * TILE
        if query < length and column < head_size:
            out[batch, query, head, column] = sums[i] / total


def _blocks(shape: tuple[int, ...]) -> int:
    batch, length, heads, head_size = shape
    return batch * heads * -(-length // TILE) * -(-head_size // COLUMNS)


def multiply_adds(shape: tuple[int, ...], window: int) -> int:
    """About how many the kernel does for a result of this shape, idle threads included."""
    _, length, _, head_size = shape
    reach = min(window, length - 1)
    mean_reach = reach - reach * reach // (2 * length)
    return _blocks(shape) * TILE * (mean_reach + TILE) * (max(head_size, TILE) + COLUMNS)


def require_operands(qkv: Any, out: Any, window: int) -> None:
    if qkv.ndim != 5 or qkv.shape[2] != 3 or qkv.dtype not in (np.float32, np.float16):
        raise refcheck.UsageError(
            f"qkv must be float32 or float16 (B, T, 3, NH, HS), not {qkv.dtype} {qkv.shape}"
        )
    batch, length, _, heads, head_size = qkv.shape
    shape = batch, length, heads, head_size
    if (tuple(out.shape), out.dtype) != (shape, qkv.dtype):
        raise refcheck.UsageError(f"out must be {qkv.dtype} {shape}, not {out.dtype} {out.shape}")
    if not isinstance(window, Integral) or window < 0:
        raise refcheck.UsageError(f"window={window!r} must be a whole number, 0 or more")


@refcheck.launcher
def local_attention(qkv: Any, out: Any, window: int = 128, workspace: Any = None) -> None:
    """Fill the device array `out` as `refcheck.references.local_attention` defines.

    It needs no `workspace`, and takes one only to fit every form of the driver's call.
    """
    require_operands(qkv, out, window)
    _, length, _, head_size = out.shape
    if out.size:
        launch = attention_kernel[_blocks(out.shape), (TILE, TILE)]
        launch(qkv, out, min(int(window), length), 1 / math.sqrt(head_size))
