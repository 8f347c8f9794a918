"""Causal attention over a sliding window."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.errors import UsageError
from refcheck.references.operands import numbers, wide

# Queries are taken this many at a time, so memory grows with the window and not with T squared.
_QUERIES = 128


def _weighted(weights: NDArray[Any], values: NDArray[Any], visible: NDArray[Any]) -> NDArray[Any]:
    if np.isfinite(values).all():
        return weights @ values
    # Zero times infinity is NaN, so a value outside the window must not be touched at all.
    rows = [weights[:, [t]][..., seen] @ values[:, seen] for t, seen in enumerate(visible)]
    return np.concatenate(rows, 1)


def local_attention(qkv: ArrayLike, window: int = 128) -> NDArray[Any]:
    """`qkv` is `(B, T, 3, NH, HS)`, and the result `(B, T, NH, HS)`, in float64.

    Query `t` sees the keys `max(0, t - window)` to `t`, both included. The scale is `1 / sqrt(HS)`.
    """
    qkv = numbers(qkv, "qkv", 5)
    batch, length, three, heads, head_size = qkv.shape
    if three != 3:
        raise UsageError(f"qkv has shape {qkv.shape}, but must be (B, T, 3, NH, HS)")
    if not isinstance(window, Integral) or window < 0:
        raise UsageError(f"window={window!r} must be a whole number, 0 or more")

    result = np.empty((batch, length, heads, head_size))
    for b in range(batch if result.size else 0):
        q, k, v = wide(qkv[b]).transpose(1, 2, 0, 3)
        for start in range(0, length, _QUERIES):
            queries = slice(start, min(start + _QUERIES, length))
            keys = slice(max(0, start - int(window)), queries.stop)
            distance = np.arange(start, queries.stop)[:, None] - np.arange(keys.start, keys.stop)
            visible = (distance >= 0) & (distance <= window)
            with np.errstate(invalid="ignore"):
                scores = q[:, queries] @ k[:, keys].swapaxes(1, 2) / np.sqrt(head_size)
                scores = np.where(visible, scores, -np.inf)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                weights /= weights.sum(-1, keepdims=True)
                result[b, queries] = _weighted(weights, v[:, keys], visible).swapaxes(0, 1)
    return result
