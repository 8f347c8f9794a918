"""Bias and log-softmax in place, one block to a row.

    logits:    (B * K, V) float32, each row contiguous, at any alignment
    bias:      (V,) float32, contiguous
    finished:  (B * K,) bool

A row of up to about 51,000 words stays in the block's registers, so it is read once and written
once. A longer one goes through them in tiles, and is read twice. The bias comes from the cache.

Each thread sums its exponentials against a peak of its own, so a warp starts on them as soon as
its words arrive, and the block meets only to merge the pairs of peak and sum.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, float32, int32
from numba.cuda.libdevice import fast_expf, fmaxf

from refcheck_kernels.tuning.threads import ALL_LANES, WARP
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load, store

# With twice the threads, what each needs beside its words would spill from the registers.
THREADS = 512
# A slot is a register in each thread. They come in steps, so that few variants are compiled.
SLOT_STEP, MOST_SLOTS, TILE_SLOTS = 10, 100, 32
# A row's tiles are shifted back to a multiple of this, so that a warp touches whole cache lines.
LINE = 32
LEAST_WORDS, MOST_WORDS = 1024, 2**30
MOST_BLOCKS = 2**16
# A peak is never below this, or a thread with only banned words would compute -inf - -inf.
LOWEST: Any = np.finfo(np.float32).min


@cuda.jit(device=True)
def _merge_in_warp(peak: float, total: float) -> tuple[float, float]:
    highest = peak
    for level in unrolled(5):
        highest = fmaxf(highest, cuda.shfl_xor_sync(ALL_LANES, highest, 1 << level))
    total *= fast_expf(peak - highest)
    for level in unrolled(5):
        total += cuda.shfl_xor_sync(ALL_LANES, total, 1 << level)
    return highest, total


@cuda.jit(device=True)
def _merge_in_block(peak: float, total: float) -> tuple[float, float]:
    """The row's peak, and the logarithm of its sum."""
    peaks, totals = cuda.shared.array(WARP, float32), cuda.shared.array(WARP, float32)
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    peak, total = _merge_in_warp(peak, total)
    if lane == 0:
        peaks[warp], totals[warp] = peak, total
    cuda.syncthreads()
    peak, total = (peaks[lane], totals[lane]) if lane < THREADS // WARP else (LOWEST, float32(0))
    # All must have read these before the block's next row replaces them.
    cuda.syncthreads()
    peak, total = _merge_in_warp(peak, total)
    return peak, math.log(total)


def _tile_functions(slots: int, full_slots: int) -> tuple[Any, Any, Any]:
    """A thread's words are `first`, and each THREADS after it.

    Of its first `full_slots`, only the very first can lie outside the row, and that in front.
    """

    @cuda.jit(device=True)
    def is_inside(slot: int, first: int, words: int) -> bool:
        return (slot > 0 or first >= 0) and (
            slot < full_slots or slot * THREADS < int32(words - first)
        )

    @cuda.jit(device=True)
    def read(scores: Any, logits: Any, start: int, bias: Any, first: int) -> None:
        extra = cuda.local.array(slots, float32)
        for slot in unrolled(slots):
            scores[slot], extra[slot] = -math.inf, 0
            if is_inside(slot, first, bias.size):
                load(scores, slot, logits, start + first + slot * THREADS, 1)
                load(extra, slot, bias, first + slot * THREADS, 1)
        for slot in unrolled(slots):
            scores[slot] += extra[slot]

    @cuda.jit(device=True)
    def gather(scores: Any, peak: float, total: float) -> tuple[float, float]:
        highest = peak
        for slot in unrolled(slots):
            highest = fmaxf(highest, scores[slot])
        total *= fast_expf(peak - highest)
        for slot in unrolled(slots):
            total += fast_expf(scores[slot] - highest)
        return highest, total

    @cuda.jit(device=True)
    def write(
        scores: Any, logits: Any, start: int, first: int, peak: float, log_total: float
    ) -> None:
        for slot in unrolled(slots):
            scores[slot] = scores[slot] - peak - log_total
            if is_inside(slot, first, logits.shape[1]):
                store(logits, start + first + slot * THREADS, scores, slot, 1)

    return read, gather, write


@cache
def log_softmax_kernel(slots: int, is_one_tile: bool) -> Any:
    # The row has over `slots - SLOT_STEP` slots of words, less the room left for its shift.
    read, gather, write = _tile_functions(slots, slots - SLOT_STEP - 1 if is_one_tile else 0)
    tile = slots * THREADS

    @cuda.jit(launch_bounds=(THREADS, 1), lto=False)
    def log_softmax(logits: Any, bias: Any, finished: Any, end_id: int, stride: int) -> None:
        scores = cuda.local.array(slots, float32)
        rows, words = logits.shape
        row = cuda.blockIdx.x
        while row < rows:
            start = row * stride
            first = cuda.threadIdx.x - start % LINE
            peak, total = LOWEST, float32(0)
            if finished[row]:
                for word in range(cuda.threadIdx.x, words, THREADS):
                    logits[row, word] = 0.0 if word == end_id else -math.inf
            elif is_one_tile:
                read(scores, logits, start, bias, first)
                peak, total = gather(scores, peak, total)
                peak, log_total = _merge_in_block(peak, total)
                write(scores, logits, start, first, peak, log_total)
            else:
                while first < words:
                    read(scores, logits, start, bias, first)
                    peak, total = gather(scores, peak, total)
                    first += tile
                peak, log_total = _merge_in_block(peak, total)
                # Backwards, since the last tiles are the likeliest to be in the cache still.
                while first > tile - LINE:
                    first -= tile
                    read(scores, logits, start, bias, first)
                    write(scores, logits, start, first, peak, log_total)
            row += cuda.gridDim.x

    return log_softmax


def fits(logits: Any, bias: Any) -> bool:
    rows, words = logits.shape
    row_stride, word_stride = logits.strides
    return (
        LEAST_WORDS <= words <= MOST_WORDS
        and word_stride == bias.strides[0] == 4
        and (rows == 1 or (row_stride >= 4 * words and row_stride % 4 == 0))
    )


def launch(logits: Any, bias: Any, finished: Any, end_id: int) -> None:
    rows, words = logits.shape
    slots = SLOT_STEP * math.ceil((words + LINE - 1) / (SLOT_STEP * THREADS))
    is_one_tile = slots <= MOST_SLOTS
    kernel = log_softmax_kernel(slots if is_one_tile else TILE_SLOTS, is_one_tile)
    kernel[min(rows, MOST_BLOCKS), THREADS](logits, bias, finished, end_id, logits.strides[0] // 4)
