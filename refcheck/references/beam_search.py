"""The stages of a beam search over B batches, K beams and V words.

Arrays with one entry for each beam are flat, `(B * K,)`. Scores come back in float64, ids and
lengths in int32.
"""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.errors import UsageError
from refcheck.references.operands import numbers, require_shape, wide

Array = NDArray[Any]
# Only a batch's first beam is alive at the start, or all K would pick the same word.
_NOT_STARTED = -1e20


def _require_count(value: int, name: str, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number, {least} or more")


def _for_each_beam(value: ArrayLike, name: str, scores: Array) -> Array:
    array = numbers(value, name)
    require_shape(array, name, scores.shape[:1])
    return array


def beam_init(batch: int, beams: int, start_id: int) -> tuple[Array, Array, Array, Array]:
    """Returns `finished`, `lengths`, `word_ids` and `cum_log_probs`."""
    _require_count(batch, "batch", 0)
    _require_count(beams, "beams", 1)
    if not isinstance(start_id, Integral) or not -(2**31) <= start_id < 2**31:
        raise UsageError(f"start_id={start_id!r} must be a whole number that fits int32")
    size = batch * beams
    cum_log_probs = np.where(np.arange(size) % beams == 0, 0.0, _NOT_STARTED)
    word_ids = np.full(size, start_id, np.int32)
    return np.zeros(size, bool), np.zeros(size, np.int32), word_ids, cum_log_probs


def update_logits(logits: ArrayLike, bias: ArrayLike, finished: ArrayLike, end_id: int) -> Array:
    """The log-softmax of `logits + bias` in each row. A finished row can only pick `end_id`."""
    logits, bias = numbers(logits, "logits", 2), numbers(bias, "bias")
    require_shape(bias, "bias", logits.shape[1:])
    finished = _for_each_beam(finished, "finished", logits).astype(bool)
    if not isinstance(end_id, Integral) or not 0 <= end_id < bias.size:
        raise UsageError(f"end_id={end_id!r} is not one of the {bias.size} words")

    with np.errstate(invalid="ignore"):
        scores = wide(logits) + wide(bias)
        scores[finished] = np.where(np.arange(bias.size) == end_id, 0.0, -np.inf)
        scores -= scores.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
    return scores


def broadcast(log_probs: ArrayLike, cum_log_probs: ArrayLike) -> Array:
    """Each row plus its beam's sum."""
    log_probs = numbers(log_probs, "log_probs", 2)
    sums = _for_each_beam(cum_log_probs, "cum_log_probs", log_probs)
    with np.errstate(invalid="ignore"):
        return wide(log_probs) + wide(sums)[:, None]


def top_k(log_probs: ArrayLike, beams: int) -> Array:
    """For each batch, its K largest scores, descending, as indices into the whole flat array.

    Of equal scores the first comes first. NaN counts as less than any number.
    """
    log_probs = numbers(log_probs, "log_probs", 2)
    _require_count(beams, "beams", 1)
    rows, words = log_probs.shape
    if rows % beams or not words:
        raise UsageError(f"log_probs has shape {log_probs.shape}, but must be (B * {beams}, V)")

    ids = np.empty((rows // beams, beams), np.int32)
    for batch, scores in enumerate(log_probs.reshape(rows // beams, beams * words)):
        costs = -wide(scores)
        # Only those that are no worse than the K-th need sorting.
        candidates = np.flatnonzero(~(costs > np.partition(costs, beams - 1)[beams - 1]))
        best = candidates[np.argsort(costs[candidates], kind="stable")[:beams]]
        ids[batch] = batch * scores.size + best
    return ids.ravel()


def beam_update(
    log_probs: ArrayLike, ids: ArrayLike, finished: ArrayLike, lengths: ArrayLike, end_id: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Returns the new `cum_log_probs`, `finished`, `parent_ids`, `lengths` and `word_ids`."""
    log_probs = numbers(log_probs, "log_probs", 2)
    ids = _for_each_beam(ids, "ids", log_probs)
    finished = _for_each_beam(finished, "finished", log_probs).astype(bool)
    lengths = _for_each_beam(lengths, "lengths", log_probs)
    if ids.dtype.kind not in "iu" or np.any((ids < 0) | (ids >= log_probs.size)):
        raise UsageError(f"ids must be indices into the {log_probs.size} scores")

    parents, words = np.divmod(ids, log_probs.shape[1])
    new_lengths = lengths[parents] + ~finished[parents]
    return (
        wide(log_probs[parents, words]),
        words == end_id,
        parents.astype(np.int32),
        new_lengths.astype(np.int32),
        words.astype(np.int32),
    )
