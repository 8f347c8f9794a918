"""The K best of each batch's K * V scores, one block to a batch.

    log_probs:  (B * K, V) float32, with any strides
    ids:        (B * K,) int32, indices into the scores as if they were flat

Each thread offers the best of its own words. In each of K rounds the block takes the best offer,
and only the thread that made it looks again. So K has no limit, and no score is overwritten.
"""

from typing import Any

import numpy as np
from numba import cuda, float32, int32, int64

import refcheck
from refcheck_kernels.beam_search.operands import require_array, require_scores
from refcheck_kernels.tuning import hardware

THREADS = 256
NO_OFFER = -1


@cuda.jit(device=True)
def _comes_before(score: float, index: int, other_score: float, other_index: int) -> bool:
    """The reference's order: larger scores first, NaN last, and equal ones by index."""
    if index == NO_OFFER or other_index == NO_OFFER:
        return index != NO_OFFER
    if score == score and other_score == other_score:
        return score > other_score or (score == other_score and index < other_index)
    return score == score or (other_score != other_score and index < other_index)


@cuda.jit
def select_best(log_probs: Any, ids: Any, beams: int) -> None:
    scores = cuda.shared.array(THREADS, float32)
    indices = cuda.shared.array(THREADS, int32)
    thread, first_row, words = cuda.threadIdx.x, cuda.blockIdx.x * beams, log_probs.shape[1]
    taken_score, taken = float32(0), int64(NO_OFFER)
    offer_score, offer = float32(0), int64(NO_OFFER)

    for rank in range(beams):
        if offer == taken:
            offer = int64(NO_OFFER)
            for row in range(first_row, first_row + beams):
                for word in range(thread, words, THREADS):
                    score, index = log_probs[row, word], row * words + word
                    is_left = rank == 0 or _comes_before(taken_score, taken, score, index)
                    if is_left and _comes_before(score, index, offer_score, offer):
                        offer_score, offer = score, index

        scores[thread], indices[thread] = offer_score, offer
        cuda.syncthreads()
        half = THREADS // 2
        while half:
            if thread < half:
                score, index = scores[thread + half], int64(indices[thread + half])
                if _comes_before(score, index, scores[thread], int64(indices[thread])):
                    scores[thread], indices[thread] = score, index
            cuda.syncthreads()
            half //= 2
        taken_score, taken = scores[0], int64(indices[0])
        if thread == 0:
            ids[first_row + rank] = taken
        # All must have seen the winner before the next round's offers replace it.
        cuda.syncthreads()


@refcheck.launcher
def top_k(log_probs: Any, ids: Any, beams: int) -> None:
    """Write to `ids` what `refcheck.references.top_k` defines."""
    rows, _ = require_scores(log_probs, "log_probs", beams)
    require_array(ids, "ids", np.int32, (rows,))
    if not rows:
        return
    if hardware.capability() >= hardware.AMPERE:
        from refcheck_kernels.beam_search import tuned_top_k as tuned

        if tuned.fits(log_probs, beams):
            tuned.launch(log_probs, ids, beams)
            return
    select_best[rows // beams, THREADS](log_probs, ids, beams)
