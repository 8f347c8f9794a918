"""The K best of each batch's K * V scores, one block to a batch.

    log_probs:  (B * K, V) float32, each row contiguous, at any alignment
    ids:        (B * K,) int32, indices into the scores as if they were flat

The kernel reads each score once, and K segments of each batch again.

Rows are cut into segments, and the one pass keeps only each segment's peak. Put the segments in
order of peak, and equal ones in order of place. A score outside the first K comes after the peaks
of all those K, so it is not among the K best, and only those segments need a closer look.
"""

import math
from typing import Any

from numba import cuda, float32, int32, int64, uint32
from numba.cuda.libdevice import float_as_int, fmaxf

from refcheck_kernels.tuning.threads import ALL_LANES, WARP, divide
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import address, load

THREADS = 1024
VECTOR = 4
# Loads in flight for each thread: of vectors in the pass, and of single scores in the closer look.
DEPTH, LOOKS = 8, 4
IN_FLIGHT = DEPTH * VECTOR
LEAST_WORDS = 1024
LAST_INDEX = 2**31 - 1
NO_KEY, ABOVE_ALL_KEYS = -(2**63), 2**63 - 1


@cuda.jit(device=True)
def _key(score: float, index: int) -> int:
    """Larger for what the reference puts first: larger scores, NaN last, equal ones by index."""
    # Adding zero turns -0 into +0.
    bits = int64(float_as_int(score + float32(0)))
    level = bits ^ ((bits >> 31) & LAST_INDEX) if score == score else -LAST_INDEX
    return (level << 32) | (LAST_INDEX - index)


@cuda.jit(device=True)
def _best_in_warp(key: int) -> int:
    for level in unrolled(5):
        key = max(key, cuda.shfl_xor_sync(ALL_LANES, key, 1 << level))
    return key


@cuda.jit(device=True)
def _leads_block(warp_best: int) -> bool:
    """Whether no other warp has a better key."""
    bests = cuda.shared.array(WARP, int64)
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    if lane == 0:
        bests[warp] = warp_best
    cuda.syncthreads()
    rival = bests[lane]
    cuda.syncthreads()
    return bool(cuda.all_sync(ALL_LANES, rival <= warp_best))


@cuda.jit(device=True)
def _peak(log_probs: Any, begin: int, count: int) -> float:
    """A warp finds the largest of `count` scores. It is NaN only if they all are.

    A load that would pass the end repeats an earlier one, which cannot change a maximum.
    """
    scores, edge = cuda.local.array(IN_FLIGHT, float32), cuda.local.array(1, float32)
    lane = cuda.threadIdx.x % WARP
    # Even lanes cover what lies before the first whole vector, and odd ones what follows the last.
    near_an_end = min(lane // 2, count - 1)
    load(edge, 0, log_probs, begin + (count - 1 - near_an_end if lane % 2 else near_an_end), 1)

    head = -(address(log_probs) // 4 + begin) % VECTOR
    vectors, vector = int32((count - head) // VECTOR), lane
    peak = float32(math.nan)
    while vector < vectors:
        for step in unrolled(DEPTH):
            nearest = min(int32(vector + step * WARP), int32(vectors - 1))
            load(scores, step * VECTOR, log_probs, begin + head + nearest * VECTOR, VECTOR)
        for slot in unrolled(IN_FLIGHT):
            peak = fmaxf(peak, scores[slot])
        vector += DEPTH * WARP

    peak = fmaxf(peak, edge[0])
    for level in unrolled(5):
        peak = fmaxf(peak, cuda.shfl_xor_sync(ALL_LANES, peak, 1 << level))
    return peak


@cuda.jit(device=True)
def _offer(log_probs: Any, stride: int, span: int, chosen: Any, beams: int, below: int) -> int:
    """The best key under `below` among this thread's words of the chosen segments."""
    scores, indices = cuda.local.array(LOOKS, float32), cuda.local.array(LOOKS, int64)
    words, offer = log_probs.shape[1], NO_KEY
    for place in range(cuda.threadIdx.x, span, THREADS):
        for group in range(0, beams, LOOKS):
            for look in unrolled(LOOKS):
                rank = uint32(min(group + look, beams - 1))
                row, word = chosen[rank, 0], chosen[rank, 1] + place
                load(scores, look, log_probs, row * stride + min(word, words - 1), 1)
                indices[look] = row * words + word if word < words else -1
            for look in unrolled(LOOKS):
                key = _key(scores[look], indices[look])
                offer = max(offer, key if (indices[look] >= 0) & (key < below) else NO_KEY)
    return offer


@cuda.jit(device=True)
def _locate(segment: int, beams: int, per_row: int, span: int) -> tuple[int, int]:
    """The row and the first word of one of this block's segments."""
    beam, place = divide(segment, per_row)
    return cuda.blockIdx.x * beams + beam, place * span


@cuda.jit(launch_bounds=(THREADS, 1), lto=False)
def select_best(log_probs: Any, ids: Any, beams: int, stride: int, per_row: int, span: int) -> None:
    peaks = cuda.shared.array(THREADS, float32)
    chosen = cuda.shared.array((THREADS, 2), int32)
    thread, words, segments = cuda.threadIdx.x, log_probs.shape[1], beams * per_row

    for segment in range(thread // WARP, segments, THREADS // WARP):
        row, word = _locate(segment, beams, per_row, span)
        peak = _peak(log_probs, row * stride + word, min(span, words - word))
        if thread % WARP == 0:
            peaks[segment] = peak
    cuda.syncthreads()

    # Each thread offers one segment. After a round, only the warp that won it has work to do.
    row, word = _locate(thread, beams, per_row, span)
    offer = _key(peaks[thread], thread) if thread < segments else NO_KEY
    best = _best_in_warp(offer)
    for rank in range(beams):
        if _leads_block(best):
            if offer == best:
                chosen[rank, 0], chosen[rank, 1] = row, word
                offer = NO_KEY
            best = _best_in_warp(offer)
    cuda.syncthreads()

    # Now each offers one score, and looks for another once that is taken.
    offer, best, leads = ABOVE_ALL_KEYS, ABOVE_ALL_KEYS, True
    for rank in range(beams):
        if leads:
            if offer == best:
                offer = _offer(log_probs, stride, span, chosen, beams, best)
            best = _best_in_warp(offer)
        leads = _leads_block(best)
        if leads and offer == best:
            ids[cuda.blockIdx.x * beams + rank] = LAST_INDEX - (best & LAST_INDEX)


def fits(log_probs: Any, beams: int) -> bool:
    row_stride, word_stride = log_probs.strides
    return (
        log_probs.shape[1] >= LEAST_WORDS
        and beams <= THREADS
        and word_stride == 4
        and row_stride % 4 == 0
    )


def launch(log_probs: Any, ids: Any, beams: int) -> None:
    rows, words = log_probs.shape
    # The shortest segments of which a batch has no more than its block has threads.
    span = THREADS * math.ceil(words / (THREADS * (THREADS // beams)))
    sizes = beams, log_probs.strides[0] // 4, math.ceil(words / span), span
    select_best[rows // beams, THREADS](log_probs, ids, *sizes)
