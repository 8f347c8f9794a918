"""Sharing one noisy sample for each element among its row and column."""

import numpy as np

from refcheck.strategies.auto.library import Array, library_of

MEAN_TO_DEVIATION = 1.2533  # sqrt(pi / 2): a normal variable's deviation over its mean size
_LEAST_ELEMENTS = 256
_LEAST_SIDE = 16
_SCORES = 16384


def without_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those at the end, as of a batch of one that comes last. A matrix keeps both of its own."""
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def pooled_deviation(sample: Array, shape: tuple[int, ...]) -> Array | None:
    """The deviation behind each of the sizes in `sample`, or None if they cannot be pooled.

    They can if a scale for each row times a scale for each column explains them all, as in a
    matrix product.
    """
    size, mean = len(sample), float(sample.mean())
    if size < _LEAST_ELEMENTS or not mean > 0:
        return None
    library, shape = library_of(sample), without_unit_axes(shape)
    if min(shape[-1], size // shape[-1]) >= _LEAST_SIDE:
        table = sample.reshape(-1, shape[-1])
        pooled = (table.mean(1)[:, None] * (table.mean(0) * (MEAN_TO_DEVIATION / mean))).reshape(-1)
    else:
        pooled = library.xp.full_like(sample, mean * MEAN_TO_DEVIATION)

    scores, next_scores = (
        library.sample(sample[part], _SCORES) / library.sample(pooled[part], _SCORES)
        for part in (slice(None, -1), slice(1, None))
    )
    known = np.isfinite(scores + next_scores)  # a row of zeros has no scale
    return pooled if _is_plain_noise(scores[known], next_scores[known]) else None


def _is_plain_noise(scores: np.ndarray, next_scores: np.ndarray) -> bool:
    """Whether `scores` look like the sizes of independent standard normal variables.

    A mixture of scales has too many far out, too many near zero, or neighbours that agree.
    """
    if len(scores) < _LEAST_ELEMENTS // 2:
        return False
    luck = len(scores) ** -0.5
    return bool(
        (scores**2).mean() < 1.05 + 2 * luck
        and (scores < 0.1).mean() < 0.09 + luck
        and np.corrcoef(scores, next_scores)[0, 1] < 0.1 + 3 * luck
    )
