"""The stages that turn logits into scores in place, one block to a row.

    logits, log_probs:  (B * K, V) float32, with any strides
    bias:               (V,) float32
    finished:           (B * K,) bool
    cum_log_probs:      (B * K,) float32

The portable log-softmax reads a live row three times, for its peak, its sum and the result, and
writes it once. The broadcast reads and writes it once.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, float32

import refcheck
from refcheck_kernels.beam_search.operands import require_array, require_scores
from refcheck_kernels.tuning import hardware

THREADS = 256


@cuda.jit
def log_softmax(logits: Any, bias: Any, finished: Any, end_id: int) -> None:
    peaks = cuda.shared.array(THREADS, float32)
    totals = cuda.shared.array(THREADS, float32)
    row, thread, words = cuda.blockIdx.x, cuda.threadIdx.x, logits.shape[1]

    # The whole block leaves here or none of it, so nobody is missed at a barrier.
    if finished[row]:
        for word in range(thread, words, THREADS):
            logits[row, word] = 0.0 if word == end_id else -math.inf
        return

    peak = float32(-math.inf)
    for word in range(thread, words, THREADS):
        peak = max(peak, logits[row, word] + bias[word])
    peaks[thread] = peak
    cuda.syncthreads()
    half = THREADS // 2
    while half:
        if thread < half:
            peaks[thread] = max(peaks[thread], peaks[thread + half])
        cuda.syncthreads()
        half //= 2
    peak = peaks[0]

    total = float32(0)
    for word in range(thread, words, THREADS):
        total += math.exp(logits[row, word] + bias[word] - peak)
    totals[thread] = total
    cuda.syncthreads()
    half = THREADS // 2
    while half:
        if thread < half:
            totals[thread] += totals[thread + half]
        cuda.syncthreads()
        half //= 2
    log_total = math.log(totals[0])

    for word in range(thread, words, THREADS):
        logits[row, word] = logits[row, word] + bias[word] - peak - log_total


@cuda.jit
def add_to_rows(log_probs: Any, cum_log_probs: Any) -> None:
    row = cuda.blockIdx.x
    so_far = cum_log_probs[row]
    for word in range(cuda.threadIdx.x, log_probs.shape[1], THREADS):
        log_probs[row, word] += so_far


@refcheck.launcher
def update_logits(logits: Any, bias: Any, finished: Any, end_id: int) -> None:
    """`refcheck.references.update_logits`, in place."""
    rows, words = require_scores(logits, "logits")
    require_array(bias, "bias", np.float32, (words,))
    require_array(finished, "finished", bool, (rows,))
    if not 0 <= end_id < words:
        raise refcheck.UsageError(f"end_id={end_id} is not one of the {words} words")
    if not rows:
        return
    if hardware.capability() >= hardware.AMPERE:
        from refcheck_kernels.beam_search import tuned_log_softmax as tuned

        if tuned.fits(logits, bias):
            tuned.launch(logits, bias, finished, end_id)
            return
    log_softmax[rows, THREADS](logits, bias, finished, end_id)


@refcheck.launcher
def broadcast(log_probs: Any, cum_log_probs: Any) -> None:
    """`refcheck.references.broadcast`, in place."""
    rows, _ = require_scores(log_probs, "log_probs")
    require_array(cum_log_probs, "cum_log_probs", np.float32, (rows,))
    if rows:
        add_to_rows[rows, THREADS](log_probs, cum_log_probs)
