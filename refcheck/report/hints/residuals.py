"""Whether errors have the shape of rounding noise, or the structure of a bug."""

import math

import numpy as np

from refcheck.arrays.view import Array

FEWEST = 32
_BANDS = 16
# Chopping both operands to bfloat16, the coarsest way to truncate, shrinks a product by less.
_MOST_CHOPPED = 2.0**-7


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(values**2))


def looks_like_rounding(error: Array, expected: Array, scale: Array) -> bool:
    """Judges the shape of `error`, which is `actual - expected`, whatever its size.

    The arrays are flat and real. `scale` is proportional to what rounding would leave at each
    element. Fewer than `FEWEST` elements show no shape, and get the benefit of the doubt.
    """
    counts = np.isfinite(expected) & (scale > 0) & ((expected != 0) | (error != 0))
    if not np.isfinite(error[counts]).all() or np.any(error[scale == 0]):
        return False
    (moved,) = np.nonzero(counts & (error != 0) & np.isfinite(scale))
    if counts.sum() < FEWEST or not len(moved):
        return True
    # Rounding spares few elements.
    if len(moved) < max(_BANDS, counts.sum() / 3):
        return False
    moved = moved[np.argsort(expected[moved], kind="stable")]
    with np.errstate(all="ignore"):
        return _is_noise(error[moved] / scale[moved], expected[moved] / scale[moved])


def _is_noise(errors: Array, values: Array) -> bool:
    """Both are in units of the scale, and in the order of the expected values."""
    # How far chance moves a mean of this many.
    chance = 1 / math.sqrt(len(errors))
    gain = float(errors @ values / (values @ values)) if values.any() else 0.0
    rest = errors - gain * values
    noise, steady = _rms(rest), abs(gain) * _rms(values)
    bands = np.array_split(rest / noise, _BANDS)
    # The share of the error that is a smooth function of the value.
    smooth = sum(band.sum() ** 2 / len(band) for band in bands) / len(rest)
    # Neighbours also show a function that has too many turns for the bands.
    some = rest[:: max(1, len(rest) // 64)]
    is_rough = np.median(abs(np.diff(some))) > 0.5 * np.median(abs(some))
    # The scale is a guess, so each band is evened out; but a quiet one stays quiet.
    even = np.concatenate([band / max(_rms(band), 0.5) for band in bands])
    even /= _rms(even)
    # The mean size is 0.80 for normal noise, and 0.64 for a lost product of two normal factors.
    has_light_tails = np.mean(abs(even)) > min(0.71, 0.76 - chance) and abs(even).max() < 15
    if not (has_light_tails and is_rough and smooth < 0.35 + _BANDS / len(rest)):
        return False
    if steady < (0.5 + 3 * chance) * noise:
        return True
    # Only truncation, or a long sum that drops small terms, moves all one way: towards zero.
    # Unlike a wrong factor, both are uneven.
    variation = abs(gain) * values.std()
    if gain >= 0 or noise <= 0.4 * variation:
        return False
    # Truncation varies about as much as the values do.
    is_in_step = noise < 4 * variation
    if is_in_step and -gain < _MOST_CHOPPED:
        return True
    # Unlike a lost term, a sum's drift is symmetric, and now and then goes up.
    is_small = -gain < _MOST_CHOPPED or (steady < 4 * noise and -gain < 0.1)
    is_symmetric = abs(np.mean(even**3 * np.sign(values))) < 0.2 + 6 * chance
    return bool(is_small and is_symmetric and (is_in_step or np.mean(errors * values > 0) > 0.01))
