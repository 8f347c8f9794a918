"""Whether rounding could be all that is wrong. Only then is a type or a tolerance suggested."""

import numpy as np

from refcheck.arrays.view import Array
from refcheck.precision import BFLOAT16, FLOAT32
from refcheck.report.hints.residuals import FEWEST, looks_like_rounding
from refcheck.report.hints.survey import Survey, Values

_SAMPLED, _BLOCK, _SMALLEST_BLOCK = 2**14, 64, 4
# Beside its value and a typical one, the error that a long sum in bfloat16 stays under.
_COARSEST = 0.05


def _typical_sizes(values: Values, shape: tuple[int, ...]) -> Array:
    """By row if the rows are long: rounding follows a row's size, as in causal attention."""
    sizes = abs(values.expected)
    unit = sizes.max() or 1.0
    squares = (sizes / unit) ** 2
    _, rows, counts = np.unique(
        values.flat // (shape or (1,))[-1], return_inverse=True, return_counts=True
    )
    by_row = (np.bincount(rows, squares) / counts)[rows]
    return unit * np.sqrt(np.where((counts[rows] >= FEWEST) & (by_row > 0), by_row, squares.mean()))


def _past_a_quarter(matrix: Array) -> float:
    """What is left of the sum of squares once a quarter of the rank is taken out."""
    return float(np.sum(np.linalg.svd(matrix, compute_uv=False)[min(matrix.shape) // 4 :] ** 2))


def _is_low_rank(survey: Survey) -> bool:
    """A few terms lost from a product leave an error of far lower rank than the values have."""
    shape = tuple(extent for extent in survey.output.shape if extent > 1)
    if len(shape) < 2 or min(shape[-2:]) < _SMALLEST_BLOCK or not survey.evidence.pair.is_whole:
        return False
    rows, columns = (np.arange(min(extent, _BLOCK)) for extent in shape[-2:])
    block = survey.evidence.at((rows[:, None] * shape[-1] + columns).ravel())
    expected = block.expected.reshape(len(rows), -1)
    error = block.actual.reshape(expected.shape) - expected
    # A steady factor is taken out, since truncation leaves one.
    rest = error - expected * np.vdot(expected, error) / np.vdot(expected, expected)
    if not (block.counted.all() and np.isfinite(rest).all()):
        return False
    usual = _past_a_quarter(expected) / np.sum(abs(expected - expected.mean()) ** 2)
    return bool(usual > 1e-3 and _past_a_quarter(error) < usual / 20 * np.sum(abs(rest) ** 2))


def _has_its_shape(values: Values, scale: Array) -> bool:
    error = np.where(values.error == 0, 0, values.actual - values.expected)
    parts = (np.real, np.imag) if np.iscomplexobj(error) else (np.real,)
    return all(looks_like_rounding(part(error), part(values.expected), scale) for part in parts)


def is_rounding(survey: Survey) -> bool:
    if survey.is_integer or survey.has_unwritten or not np.isfinite(survey.wrong.error).all():
        return False
    values = survey.sample(_SAMPLED)
    values = values[np.isfinite(values.error) & np.isfinite(values.expected)]
    sizes = abs(values.expected)
    reach = sizes + _typical_sizes(values, survey.output.shape)
    relative = (values.error / reach)[values.error > 0]
    # Errors in the last digit need no shape, unless the bound has allowed for those already.
    last_digit = survey.roundoff * (2 if survey.roundoff > FLOAT32.roundoff else 16)
    if not survey.is_derived and np.all(relative <= last_digit):
        return True
    most = _COARSEST if survey.roundoff >= BFLOAT16.roundoff else 2 * BFLOAT16.roundoff
    if not np.sqrt(np.mean(relative**2)) <= most or _is_low_rank(survey):
        return False
    # Values of many magnitudes were not summed together, so each may keep its own.
    low, high = np.quantile(sizes[sizes > 0], [0.1, 0.9])
    return _has_its_shape(values, reach) or (high > 100 * low and _has_its_shape(values, sizes))
