"""Causal attention over a sliding window, in float32 arithmetic with no tensor cores.

    qkv: (B, T, 3, NH, HS) float32; HS is a multiple of 4, up to 128, and heads are 16-byte aligned
    out: (B, T, NH, HS) float32, likewise

A block keeps some queries of one head in shared memory, and walks over their keys 32 at a time.
Keys and values take turns in one buffer, and each is fetched while the other is in use. Both
products are tiled in registers, and the softmax is online. A warp skips the keys that none of its
queries sees. With 32 queries a block, Q is read once, and K and V (window + 32) / 32 times, mostly
from the L2 cache.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, int64, uint32
from numba.cuda import libdevice

from refcheck_kernels.attention.arguments import HIDDEN, LOWEST, kernel_arguments
from refcheck_kernels.attention.careful import attend_carefully
from refcheck_kernels.attention.portable import K, Q, V
from refcheck_kernels.attention.token_tiles import token_mover
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.register_tiles import (
    COLUMN_STEP,
    LANE_COLUMNS,
    LANE_ROWS,
    ROW_STEP,
    RUN,
    lane_corner,
    outer_product,
    row_of,
)
from refcheck_kernels.tuning.threads import ALL_LANES, WARP
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import store


class Tiling(NamedTuple):
    # A shorter head is padded with zeros.
    head_size: int
    warps: int
    thread_queries: int
    resident_blocks: int
    # Outer products in one turn of a loop.
    unrolling: int

    @property
    def queries(self) -> int:
        return self.warps * LANE_ROWS * self.thread_queries


TILINGS = Tiling(32, 2, 8, 6, 16), Tiling(64, 2, 4, 6, 16), Tiling(128, 2, 4, 4, 16)
KEYS = RUN * LANE_COLUMNS
KEY_PITCH = KEYS + RUN
_MOST_BLOCKS = 2**31 - 1


def _product(rows: int, columns: int, depth: int, pitches: tuple[int, int], unrolling: int) -> Any:
    read, multiply_add = outer_product(rows, columns)
    a_pitch, b_pitch = pitches

    @cuda.jit(device=True, forceinline=True)
    def add_product(sums: Any, a_tile: Any, y: int, b_tile: Any, x: int) -> None:
        left, right = cuda.local.array(rows, float32), cuda.local.array(columns, float32)
        line = 0
        while line < depth:
            for step in unrolled(unrolling):
                in_a, in_b = y + step * a_pitch, x + step * b_pitch
                read(left, a_tile, in_a, right, b_tile, in_b)
                multiply_add(sums, left, right)
            line, y, x = line + unrolling, y + unrolling * a_pitch, x + unrolling * b_pitch

    return add_product


@cache
def attention_kernel(tiling: Tiling) -> Any:
    padded, warps, rows, resident_blocks, unrolling = tiling
    queries, warp_queries, columns = tiling.queries, LANE_ROWS * rows, padded // LANE_COLUMNS
    pitch = queries + RUN
    query_share, fetch_queries, _, stash_queries = token_mover(queries, padded, warps * WARP)
    key_share, fetch, stash_values, stash_keys = token_mover(KEYS, padded, warps * WARP)
    add_scores = _product(rows, RUN, padded, (pitch, KEY_PITCH), unrolling)
    add_values = _product(rows, columns, KEYS, (pitch, padded), unrolling // 2)

    @cuda.jit(device=True, forceinline=True)
    def weigh(scores: Any, peaks: Any, totals: Any, sums: Any) -> None:
        """Turn scores into weights, and bring the sums so far to the same scale."""
        for i in unrolled(rows):
            peak = peaks[i]
            for j in unrolled(RUN):
                peak = libdevice.fmaxf(peak, scores[i, j])
            for bit in unrolled(3):
                peak = libdevice.fmaxf(peak, cuda.shfl_xor_sync(ALL_LANES, peak, 2 << bit))
            decay = libdevice.exp2f(peaks[i] - peak)
            peaks[i] = peak
            totals[i] *= decay
            for j in unrolled(RUN):
                scores[i, j] = libdevice.exp2f(scores[i, j] - peak)
                totals[i] += scores[i, j]
            for j in unrolled(columns):
                sums[i, j] *= decay

    @cuda.jit(launch_bounds=(warps * WARP, resident_blocks), lto=False)
    def attention(
        qkv: Any, strides: Any, out: Any, out_strides: Any, sizes: Any, window: int, scale: Any
    ) -> None:
        query_tile = cuda.shared.array((padded, pitch), float32, alignment=16)
        weight_tile = cuda.shared.array((KEYS, pitch), float32, alignment=16)
        key_or_value_tile = cuda.shared.array((padded, KEY_PITCH), float32, alignment=16)
        own_queries = cuda.local.array(query_share, float32)
        staged, run = cuda.local.array(key_share, float32), cuda.local.array(RUN, float32)
        scores = cuda.local.array((rows, RUN), float32)
        sums = cuda.local.array((rows, columns), float32)
        peaks, totals = cuda.local.array(rows, float32), cuda.local.array(rows, float32)

        length, heads, head_size = sizes
        tiles = (length + queries - 1) // queries
        head, tile = divmod(int64(cuda.blockIdx.x), tiles)
        batch, head = divmod(head, heads)
        first_query = tile * queries
        source = qkv, batch * strides[0] + head * strides[3], strides[1], strides[2]
        out_first = batch * out_strides[0] + head * out_strides[2]
        warp_start = cuda.threadIdx.x // WARP * warp_queries
        warp_query = first_query + warp_start
        y, x = lane_corner()
        y += warp_start
        first_key, past_keys = max(first_query - window, 0), min(first_query + queries, length)

        for i in unrolled(query_share):
            own_queries[i] = 0
        for i in unrolled(key_share):
            staged[i] = 0
        fetch_queries(own_queries, source, Q, first_query, length, head_size)
        fetch(staged, source, K, first_key, length, head_size)
        for i in unrolled(query_share):
            own_queries[i] *= scale
        stash_queries(query_tile, own_queries)
        for i in unrolled(rows):
            peaks[i], totals[i] = LOWEST, 0
            for j in unrolled(columns):
                sums[i, j] = 0

        while first_key < past_keys:
            # How far the warp's first query is past the first key.
            lead = warp_query - first_key
            sees_any = lead + warp_queries > 0 and lead - KEYS < window
            stash_keys(key_or_value_tile, staged)
            cuda.syncthreads()
            fetch(staged, source, V, first_key, length, head_size)
            if sees_any:
                for i in unrolled(rows):
                    for j in unrolled(RUN):
                        scores[i, j] = 0
                add_scores(scores, query_tile, y, key_or_value_tile, x)
                if lead < KEYS - 1 or lead + warp_queries - 1 > window:
                    for i in unrolled(rows):
                        for j in unrolled(RUN):
                            distance = first_query + y - first_key - x + (row_of(i) - j)
                            # A negative distance wraps round to a large one.
                            if uint32(distance) > uint32(window):
                                scores[i, j] = HIDDEN
                weigh(scores, peaks, totals, sums)
                for j in unrolled(RUN):
                    for part in unrolled(rows // RUN):
                        for i in unrolled(RUN):
                            run[i] = scores[part * RUN + i, j]
                        store(weight_tile, (x + j) * pitch + y + part * ROW_STEP, run, 0, RUN)
            cuda.syncthreads()
            stash_values(key_or_value_tile, staged)
            cuda.syncthreads()
            first_key += KEYS
            if first_key < past_keys:
                fetch(staged, source, K, first_key, length, head_size)
            if sees_any:
                add_values(sums, weight_tile, y, key_or_value_tile, x)
            cuda.syncthreads()

        is_spoiled = False
        for i in unrolled(rows):
            for bit in unrolled(3):
                totals[i] += cuda.shfl_xor_sync(ALL_LANES, totals[i], 2 << bit)
            share, probe = float32(1) / totals[i], float32(0)
            for j in unrolled(columns):
                sums[i, j] *= share
                probe += sums[i, j]
            is_spoiled |= (first_query + y + row_of(i) < length) & (not math.isfinite(probe))

        if cuda.any_sync(ALL_LANES, is_spoiled):
            target = out, out_first, out_strides[1]
            for query in range(warp_query, min(warp_query + warp_queries, length)):
                attend_carefully(source, target, query, window, head_size)
            return
        for i in unrolled(rows):
            query = first_query + y + row_of(i)
            for j in unrolled(columns // RUN):
                column = x + j * COLUMN_STEP
                if query < length and column < head_size:
                    offset = out_first + query * out_strides[1] + column
                    store(out, offset, sums, i * columns + j * RUN, RUN)

    return attention


def _tiling(head_size: int) -> Tiling:
    return next(tiling for tiling in TILINGS if head_size <= tiling.head_size)


def _blocks(shape: tuple[int, ...], tiling: Tiling) -> int:
    batch, length, heads, _ = shape
    return batch * heads * -(-length // tiling.queries)


def fits(qkv: Any, out: Any, window: int) -> bool:
    head_size = out.shape[3]
    return (
        qkv.dtype == np.float32
        and head_size % RUN == 0
        and head_size <= TILINGS[-1].head_size
        # Distances between tokens are compared in 32 bits.
        and 0 < out.size // RUN < _MOST_BLOCKS
        and hardware.has_vector_rows(qkv)
        and hardware.has_vector_rows(out)
    )


def launch(qkv: Any, out: Any, window: int, *, tiling: Tiling | None = None) -> None:
    tiling = tiling or _tiling(out.shape[3])
    kernel = attention_kernel(tiling)
    kernel[_blocks(out.shape, tiling), tiling.warps * WARP](*kernel_arguments(qkv, out, window))
