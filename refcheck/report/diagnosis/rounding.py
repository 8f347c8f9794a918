"""Whether rounding could be all that is wrong, and to which type.

Only then is a type or a tolerance suggested.
"""

import math

import numpy as np

from refcheck.arrays.view import Array
from refcheck.dtypes import name_of
from refcheck.precision import BFLOAT16, FLOAT32
from refcheck.report.diagnosis.statistics import ErrorStatistics, Values
from refcheck.tolerance.study import Study
from refcheck.tracing.operations import PRODUCTS, Kind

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
        if _has_few_factors(error[moved], expected[moved]):
            return False
        return _is_noise(error[moved] / scale[moved], expected[moved] / scale[moved])


def _has_few_factors(error: Array, expected: Array) -> bool:
    """A wrong count moves all values one way, each by one of a few factors. Rounding has many."""
    # Equal values may well round alike, so each counts once.
    values, firsts = np.unique(abs(expected), return_index=True)
    ratios = (error / expected)[firsts[values > 0]]
    if len(ratios) < _BANDS:
        return False
    ratios = np.sort(ratios[:: max(1, len(ratios) // 64)])
    low, high = np.quantile(ratios, [0.05, 0.95])
    hair = 1e-3 * (high - low)
    return bool((high < hair or low > -hair) and np.median(np.diff(ratios)) < hair)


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


def _is_low_rank(stats: ErrorStatistics) -> bool:
    """A few terms lost from a product leave an error of far lower rank than the values have."""
    shape = tuple(extent for extent in stats.output.shape if extent > 1)
    if len(shape) < 2 or min(shape[-2:]) < _SMALLEST_BLOCK or not stats.evidence.pair.is_whole:
        return False
    rows, columns = (np.arange(min(extent, _BLOCK)) for extent in shape[-2:])
    block = stats.evidence.at((rows[:, None] * shape[-1] + columns).ravel())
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


def is_rounding(stats: ErrorStatistics) -> bool:
    if stats.is_integer or stats.has_unwritten or not np.isfinite(stats.wrong.error).all():
        return False
    values = stats.sample(_SAMPLED)
    values = values[np.isfinite(values.error) & np.isfinite(values.expected)]
    sizes = abs(values.expected)
    reach = sizes + _typical_sizes(values, stats.output.shape)
    relative = (values.error / reach)[values.error > 0]
    # Errors in the last digit need no shape, unless the bound has allowed for those already.
    last_digit = stats.roundoff * (2 if stats.roundoff > FLOAT32.roundoff else 16)
    if not stats.is_derived and np.all(relative <= last_digit):
        return True
    most = _COARSEST if stats.roundoff >= BFLOAT16.roundoff else 2 * BFLOAT16.roundoff
    if not np.sqrt(np.mean(relative**2)) <= most or _is_low_rank(stats):
        return False
    # Values of many magnitudes were not summed together, so each may keep its own.
    low, high = np.quantile(sizes[sizes > 0], [0.1, 0.9])
    return _has_its_shape(values, reach) or (high > 100 * low and _has_its_shape(values, sizes))


# Each type's bits of precision and the spacing of its smallest numbers, narrowest first.
_TYPES = (
    ("float8_e5m2", 3, 2.0**-16),
    ("float8_e4m3fn", 4, 2.0**-9),
    ("bfloat16", 8, 2.0**-133),
    ("float16", 11, 2.0**-24),
    ("TF32", 11, 2.0**-136),
    ("float32", 24, 2.0**-149),
)
# The typical relative errors that arithmetic in a type leaves: long sums of one sign average its
# rounding down, and a running sum builds it up.
_LEVELS = (
    ("bfloat16", 8, 1e-3, 8e-3),
    ("float16", 11, 4e-6, 1e-3),
    ("float32", 24, 1e-9, 4e-6),
    ("float64", 53, 1e-18, 1e-14),
)
# How far that goes if the output has the type, so that no coarser one is the likelier cause.
_LONG_SUMS = {"bfloat16": 0.047, "float16": 8e-3}


def _is_held(values: Array, bits: int, spacing: float) -> Array:
    held = np.ones(len(values), bool)
    for part in (values.real, values.imag):
        held &= (np.frexp(part)[0] * 2.0**bits % 1 == 0) & (part / spacing % 1 == 0)
    return held


def rounded(stats: ErrorStatistics) -> str | None:
    """The output holds only values of a narrower type, each next to the expected one."""
    wrong, typical = stats.wrong, stats.typical
    both = wrong + typical[np.isfinite(typical.actual) & np.isfinite(typical.expected)]
    if not np.isfinite(wrong.error).all() or len(np.unique(wrong.actual)) < 2:
        return None
    for name, bits, spacing in _TYPES:
        if 2.0**-bits <= stats.roundoff or not _is_held(both.actual, bits, spacing).all():
            continue
        # Twice the error of rounding to the nearest, since a conversion may truncate.
        limit = 2.0 ** (1 - bits) * abs(wrong.expected) + spacing + wrong.allowed
        was_held = _is_held(wrong.expected, bits, spacing).mean() > 0.1
        if np.all(wrong.error <= limit) and not was_held and len(both) >= 8:
            twin = " (TF32 has the same precision)" * (name == "float16")
            return (
                f"the output is the expected values rounded to {name}{twin}; "
                "look for a cast or a buffer of that type"
            )
    return None


def noisy(stats: ErrorStatistics) -> str | None:
    """For errors that have the shape of rounding: the type that their size fits."""
    wrong, typical = stats.wrong, stats.typical
    typical = typical[np.isfinite(typical.error) & np.isfinite(typical.expected)]
    typical = typical[typical.expected != 0]
    if len(typical) < FEWEST:
        return None
    sizes = abs(typical.expected)
    relative = typical.error / sizes
    if np.mean(relative > 0) < 0.3:
        return None
    level = float(np.median(relative[relative > 0]))
    is_own = level <= 4 * stats.roundoff
    if not is_own and np.quantile(relative, 0.25) < level / 12:
        return None
    # Cancellation leaves a small value with the error of a typical one.
    reach = abs(wrong.expected) + math.sqrt(np.mean(sizes**2))
    if np.max(wrong.error / reach) > (12 if is_own else 25) * level:
        return None
    # Slack of one size, on values of many, is not rounding.
    low, high = np.quantile(sizes, [0.25, 0.75])
    if high > 1000 * low and np.median(relative[sizes >= high]) < level / 30:
        return None
    fits = f"errors of about {level:.1e} of each value fit the rounding of"
    for name, bits, least, most in _LEVELS:
        if 2.0**-bits == stats.roundoff and least <= level <= _LONG_SUMS.get(name, most):
            # A derived bound allows for storing the result, and for sums in 32 bits or more.
            if stats.is_derived and (bits > 11 or level < stats.roundoff):
                return None
            return f"{fits} {name}, the output's own type; sum in a wider one, or allow for it"
    for name, bits, least, most in _LEVELS:
        if 2.0**-bits > stats.roundoff and least <= level <= most:
            # Only chopping, which shrinks values, leaves errors at the top of the range.
            if level > 4.5e-3 and np.mean(abs(typical.actual) < sizes) < 0.7:
                return None
            names = {name: name}
            if bits == 11:
                names["TF32"] = "TF32"
                spread = float(np.std(typical.expected))
                if spread < np.mean(sizes) / 4 and np.median(typical.error) > 8e-4 * spread:
                    names["bfloat16"] = "bfloat16 averaged over a sum"
            elif bits == 8:
                names["float16"] = "a long sum in float16"
            left = " or ".join(words for key, words in names.items() if _may_use(stats, key))
            return f"{fits} {left}; look for operands or sums of that type" if left else None
    return None


def _may_use(stats: ErrorStatistics, name: str) -> bool:
    """A kernel that reads or writes a 16-bit type works in no other, and TF32 is for products."""
    pair = stats.evidence.pair
    views = [pair.actual_view, *(pair.source.given if pair.source else ())]
    if narrow := {name_of(view.dtype) for view in views} & {"float16", "bfloat16"}:
        return name in narrow
    study = Study.of(pair.source) if pair.source else None
    if name == "TF32" and study and study.kinds and not study.unseen:
        return bool(study.kinds & {*PRODUCTS, Kind.OPAQUE})
    return True


def is_truncation(stats: ErrorStatistics) -> bool:
    """Chopping operands shrinks long sums by a steady factor, which is then no wrong scale."""
    wrong = stats.wrong
    shrunk = 1 - float(np.median(abs(wrong.actual / wrong.expected)))
    return any(0.6 < shrunk * 2**bits < 1.6 and 2.0**-bits > stats.roundoff for bits in (8, 11))
