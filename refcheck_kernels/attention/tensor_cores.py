"""Causal attention over a sliding window, on the tensor cores of Ampere and later.

    qkv: (B, T, 3, NH, HS) float16; HS is a multiple of 8, up to 128, and heads are 16-byte aligned
    out: (B, T, NH, HS) float16, likewise

A warp keeps 16 queries of one head and their float32 sums in registers. The block copies the next
tile of keys and values while it works on the last, and a warp skips each 16 keys that none of its
queries sees. The softmax is online, and its weights are rounded to float16 for the second product.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, int32, uint32
from numba.cuda import libdevice
from numba.cuda.types import float16

from refcheck_kernels.attention.arguments import HIDDEN, LOWEST, kernel_arguments
from refcheck_kernels.attention.careful import attend_carefully
from refcheck_kernels.attention.portable import K, Q, V
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.ptx import assembly, pack_halves, shared_address
from refcheck_kernels.tuning.threads import ALL_LANES
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import address, load, store


class Tiling(NamedTuple):
    # A shorter head is padded with zeros.
    head_size: int
    warps: int
    keys: int
    resident_blocks: int


TILINGS = Tiling(64, 4, 64, 4), Tiling(128, 4, 32, 3)
# A product is SIDE x SIDE by SIDE x 8, and a copy moves PIECE elements.
SIDE, PIECE = 16, 8

# (target, source, bytes to read): the rest of the 16 are zeros.
copy_piece = assembly("cp.async.cg.shared.global [@0], [@1], 16, @2;", *"rlr")
wait_for_copies = assembly("cp.async.wait_all;")
# (words, first, each lane's row): four 8 x 8 matrices.
load_matrices = assembly("ldmatrix.sync.aligned.m8n8.x4.shared.b16 @0, [@1];", "=4r", "r")
load_transposed = assembly("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 @0, [@1];", "=4r", "r")
multiply_add = assembly(
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 @0, @1, @2, @0;", "+4f", "4r", "2r"
)
store_word = assembly("st.shared.b32 [@0], @1;", "r", "r")
exp2 = assembly("ex2.approx.ftz.f32 @0, @1;", "=f", "f", pure=True)


@cache
def attention_kernel(tiling: Tiling) -> Any:
    padded, warps, keys, resident_blocks = tiling
    queries, pieces, squares, groups = SIDE * warps, padded // PIECE, padded // SIDE, keys // SIDE
    tokens_at_once, line = 32 * warps // pieces, 2 * padded
    # Shared memory holds the queries, and then two stages, each of keys and values.
    stage_size, shared_elements = 2 * keys * line, (queries + 4 * keys) * padded
    query_words, sum_count, score_count = 4 * squares, 8 * squares, 8 * groups

    @cuda.jit(device=True, forceinline=True)
    def place(token: int, piece: int) -> int:
        """Pieces are swizzled, so that one piece of eight tokens takes every bank once."""
        return token * line + 16 * (piece ^ token & 7)

    @cuda.jit(device=True, forceinline=True)
    def fetch(tile: int, tokens: int, source: Any, part: int, start: int, sizes: Any) -> None:
        (qkv, first, token_stride, part_stride), (length, _, head_size) = source, sizes
        token, piece = cuda.threadIdx.x // pieces, cuda.threadIdx.x % pieces
        offset = first + part * part_stride + (start + token) * token_stride + piece * PIECE
        left = int32(length - start - token if piece * PIECE < head_size else 0)
        for i in unrolled(tokens // tokens_at_once):
            ahead = i * tokens_at_once
            at = address(qkv) + 2 * (offset + ahead * token_stride)
            copy_piece(tile + place(token, piece) + ahead * line, at, 16 * (ahead < left))

    @cuda.jit(device=True, forceinline=True)
    def score(scores: Any, first: int, own_queries: Any, tile: int, lead: int, window: int) -> None:
        """Against SIDE keys, the first of which is `lead` before the warp's first query."""
        words, lane = cuda.local.array(4, uint32), cuda.threadIdx.x % 32
        for i in unrolled(8):
            scores[first + i] = 0
        for d in unrolled(squares):
            load_matrices(words, 0, tile + place(lane % 8 + lane // 16 * 8, 2 * d + lane // 8 % 2))
            multiply_add(scores, first, own_queries, 4 * d, words, 0)
            multiply_add(scores, first + 4, own_queries, 4 * d, words, 2)
        if lead < SIDE or lead + SIDE - 1 > window:
            for i in unrolled(8):
                query, key = lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i // 4 * 8 + i % 2
                # A negative distance wraps round to a large one.
                if uint32(lead + query - key) > uint32(window):
                    scores[first + i] = HIDDEN

    @cuda.jit(device=True, forceinline=True)
    def attend(
        state: Any, own_queries: Any, stage: int, lead: int, window: int, scale: Any
    ) -> None:
        """A lane has a part of two queries, 8 apart: pairs of scores and sums take turns."""
        (sums, peaks, totals), lane = state, cuda.threadIdx.x % 32
        scores, tops = cuda.local.array(score_count, float32), cuda.local.array(2, float32)
        weights, words = cuda.local.array(4, uint32), cuda.local.array(4, uint32)
        tops[0], tops[1] = peaks[0], peaks[1]
        for group in unrolled(groups):
            if uint32(lead - SIDE * group) < uint32(window + SIDE):
                tile = stage + SIDE * group * line
                score(scores, 8 * group, own_queries, tile, lead - SIDE * group, window)
                for i in unrolled(8):
                    tops[i // 2 % 2] = libdevice.fmaxf(tops[i // 2 % 2], scores[8 * group + i])

        for row in unrolled(2):
            top = tops[row]
            for bit in unrolled(2):
                top = libdevice.fmaxf(top, cuda.shfl_xor_sync(ALL_LANES, top, 1 << bit))
            decay = exp2((peaks[row] - top) * scale)
            peaks[row] = top
            totals[row] *= decay
            for i in unrolled(sum_count // 2):
                sums[i // 2 * 4 + 2 * row + i % 2] *= decay

        for group in unrolled(groups):
            if uint32(lead - SIDE * group) < uint32(window + SIDE):
                for i in unrolled(4):
                    low = exp2((scores[8 * group + 2 * i] - peaks[i % 2]) * scale)
                    high = exp2((scores[8 * group + 2 * i + 1] - peaks[i % 2]) * scale)
                    totals[i % 2] += low + high
                    weights[i] = pack_halves(low, high)
                tile = stage + (keys + SIDE * group) * line
                for d in unrolled(squares):
                    load_transposed(words, 0, tile + place(lane % 16, 2 * d + lane // 16))
                    multiply_add(sums, 8 * d, weights, 0, words, 0)
                    multiply_add(sums, 8 * d + 4, weights, 0, words, 2)

    @cuda.jit(launch_bounds=(32 * warps, resident_blocks), lto=False)
    def attention(
        qkv: Any, strides: Any, out: Any, out_strides: Any, sizes: Any, window: int, scale: Any
    ) -> None:
        tiles = cuda.shared.array(shared_elements, float16, alignment=128)
        own_queries, run = cuda.local.array(query_words, uint32), cuda.local.array(PIECE, float16)
        sums = cuda.local.array(sum_count, float32)
        peaks, totals = cuda.local.array(2, float32), cuda.local.array(2, float32)

        length, heads, head_size = sizes
        # Blocks that run together take the heads of the same tokens, which lie side by side.
        rest, head = divmod(uint32(cuda.blockIdx.x), uint32(heads))
        batch, tile = divmod(rest, uint32((length + queries - 1) // queries))
        first_query = int32(tile) * queries
        source = qkv, batch * strides[0] + head * strides[3], strides[1], strides[2]
        lane = cuda.threadIdx.x % 32
        # The shuffle tells the compiler that a warp's lanes agree.
        warp_start = cuda.shfl_sync(ALL_LANES, int32(cuda.threadIdx.x // 32), 0) * SIDE
        shared = int32(shared_address(address(tiles)))
        own_tile, stages = shared + warp_start * line, shared + queries * line
        first_key = max(first_query - window, 0) // SIDE * SIDE
        past_keys = min(first_query + queries, length)

        fetch(shared, queries, source, Q, first_query, sizes)
        fetch(stages, keys, source, K, first_key, sizes)
        fetch(stages + keys * line, keys, source, V, first_key, sizes)
        for i in unrolled(sum_count):
            sums[i] = 0
        for row in unrolled(2):
            peaks[row], totals[row] = LOWEST, 0
        wait_for_copies()
        cuda.syncthreads()
        for d in unrolled(squares):
            load_matrices(own_queries, 4 * d, own_tile + place(lane % 16, 2 * d + lane // 16))

        stage = 0
        while True:
            has_more, other = first_key + keys < past_keys, stage ^ stage_size
            if has_more:
                fetch(stages + other, keys, source, K, first_key + keys, sizes)
                fetch(stages + other + keys * line, keys, source, V, first_key + keys, sizes)
            lead = first_query + warp_start - first_key
            if lead >= 0 and lead - keys < window:
                attend((sums, peaks, totals), own_queries, stages + stage, lead, window, scale)
            if not has_more:
                break
            first_key, stage = first_key + keys, other
            wait_for_copies()
            cuda.syncthreads()

        # The results pass through the warp's own queries' place, to leave in whole pieces.
        first_query += warp_start
        is_spoiled = False
        cuda.syncwarp()
        for row in unrolled(2):
            total, probe, token = totals[row], float32(0), lane // 4 + 8 * row
            for bit in unrolled(2):
                total += cuda.shfl_xor_sync(ALL_LANES, total, 1 << bit)
            share = libdevice.fast_fdividef(float32(1), total)
            for piece in unrolled(pieces):
                low, high = sums[4 * piece + 2 * row] * share, sums[4 * piece + 2 * row + 1] * share
                probe += low + high
                store_word(own_tile + place(token, piece) + lane % 4 * 4, pack_halves(low, high))
            is_spoiled |= (first_query + token < length) & (not math.isfinite(probe))

        out_first = batch * out_strides[0] + head * out_strides[2]
        # The cause may be a hidden value times its weight of zero.
        if cuda.any_sync(ALL_LANES, is_spoiled):
            for query in range(first_query, min(first_query + SIDE, length)):
                attend_carefully(source, (out, out_first, out_strides[1]), query, window, head_size)
            return
        cuda.syncwarp()
        for i in unrolled(SIDE * pieces // 32):
            token, piece = i * (32 // pieces) + lane // pieces, lane % pieces
            if first_query + token < length and piece * PIECE < head_size:
                load(run, 0, tiles, (warp_start * line + place(token, piece)) // 2, PIECE)
                offset = out_first + (first_query + token) * out_strides[1] + piece * PIECE
                store(out, offset, run, 0, PIECE)

    return attention


def fits(qkv: Any, out: Any, window: int) -> bool:
    head_size = out.shape[3]
    return (
        qkv.dtype == np.float16
        and head_size % PIECE == 0
        and head_size <= TILINGS[-1].head_size
        # Blocks and distances between tokens are counted in 32 bits.
        and 0 < out.size // PIECE < 2**30
        and hardware.has_vector_rows(qkv)
        and hardware.has_vector_rows(out)
    )


def launch(qkv: Any, out: Any, window: int, *, tiling: Tiling | None = None) -> None:
    batch, length, heads, head_size = out.shape
    tiling = tiling or next(tiling for tiling in TILINGS if head_size <= tiling.head_size)
    blocks = batch * heads * -(-length // (SIDE * tiling.warps))
    attention_kernel(tiling)[blocks, 32 * tiling.warps](*kernel_arguments(qkv, out, window))
