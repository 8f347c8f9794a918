"""Infinities, NaN, clipping or wrapping, where values pass some type's range."""

import math
from dataclasses import replace

import numpy as np

from refcheck.arrays.view import Array
from refcheck.report.diagnosis.statistics import ErrorStatistics

_LARGEST = {
    "float64": float(np.finfo(np.float64).max),
    "float32": float(np.finfo(np.float32).max),
    "bfloat16": 2.0**127 * (2 - 2.0**-7),
    "float16": 65504.0,
    "float8_e5m2": 57344.0,
    "float8_e4m3fn": 448.0,
}
_INTEGERS = ("int32", "uint32", "int16", "uint16", "int8", "uint8")


def _sizes(values: Array) -> Array:
    return np.maximum(abs(values.real), abs(values.imag))


def _subject(stats: ErrorStatistics) -> str:
    """Only some of the mismatches are looked at, if there are many."""
    is_all = len(stats.wrong) == stats.is_wrong.sum()
    return stats.mismatches() if is_all else "the sampled mismatches are"


def _not_finite(actual: Array) -> str:
    kinds = {"infinite": np.isinf(actual).any(), "NaN": np.isnan(actual).any()}
    return " or ".join(word for word, is_there in kinds.items() if is_there)


def _wrapped(stats: ErrorStatistics) -> str | None:
    actual, expected = stats.wrong.actual.real, stats.wrong.expected.real
    right = stats.right.expected.real
    for name in _INTEGERS:
        low, high = int(np.iinfo(name).min), int(np.iinfo(name).max)
        if not np.all((expected < low) | (expected > high)) or np.any(
            (right < low) | (right > high)
        ):
            continue
        period = high - low + 1
        # Past 2**53, the expected value has itself been rounded on the way here.
        miss = abs((expected - actual + period / 2) % period - period / 2)
        is_known = abs(expected) < 2.0**52 * period / 256
        wraps = (miss <= abs(expected) * 2.0**-52) & (actual >= low) & (actual <= high)
        if is_known.any() and wraps[is_known].all():
            return f"{_subject(stats)} wrapped around, where values pass the range of {name}"
        if np.all(actual == np.clip(expected, low, high)) and actual.any():
            return f"{_subject(stats)} clipped to the range of {name}, {low} to {high}"
    return None


def _past_a_range(stats: ErrorStatistics) -> str | None:
    wrong = stats.wrong
    sizes, actual = _sizes(wrong.expected), _sizes(wrong.actual)
    right = _sizes(stats.right.expected)
    highest_right = right[np.isfinite(right)].max(initial=0)
    for name, largest in _LARGEST.items():
        is_past = sizes >= largest * 0.998
        # Rounding lets a value a little past the largest still come out as the largest.
        if not is_past.all() or highest_right > largest * 1.07:
            continue
        limit = f"the expected value passes {largest:.5g}, the largest {name}"
        if np.all(actual == largest):
            return f"{_subject(stats)} clipped, where {limit}"
        # Many values pass so low a limit that it takes some right ones to point at it.
        is_plain = largest > 448 or stats.output.dtype == name or highest_right > largest / 2
        if is_plain and not np.isfinite(actual).any():
            return f"{_subject(stats)} {_not_finite(wrong.actual)}, where {limit}"
    return None


def _past_a_step(stats: ErrorStatistics) -> str | None:
    """The result is in range, but its exponential or its square is not."""
    wrong, right = stats.wrong, stats.right.expected
    right = right[np.isfinite(right)]
    if np.isfinite(wrong.actual).any() or not len(right) or not np.isinf(wrong.actual).any():
        return None
    for name in ("float16", "float32", "float64"):
        steps = (("exp", math.log, np.real), ("the square", math.sqrt, _sizes))
        for step, inverse, measure in steps:
            limit, lowest = inverse(_LARGEST[name]), measure(wrong.expected).min()
            highest_right = measure(right).max()
            if limit / 4 < highest_right <= 1.05 * limit and lowest >= 0.998 * limit:
                return (
                    f"{_subject(stats)} {_not_finite(wrong.actual)}, where the expected value "
                    f"passes {limit:.4g}: there {step} of it overflows {name}"
                )
    return None


def _among_noise(stats: ErrorStatistics) -> str | None:
    """A narrow type rounds the values that it can hold, so those may be wrong too."""
    seen = stats.seen
    is_lost = stats.is_wrong & ~np.isfinite(seen.actual)
    is_close = seen.error <= 0.1 * abs(seen.expected)
    large = stats.without_noise()
    if np.all(is_lost | is_close | ~stats.is_wrong):
        large = replace(stats, is_wrong=is_lost, ignores_noise=True)
    if large is None:
        return None
    return _past_a_range(large) or _past_a_step(large)


def overflow(stats: ErrorStatistics) -> str | None:
    """Where the limit that was passed can be named."""
    if stats.has_unwritten:
        return None
    found = _past_a_range(stats) or _past_a_step(stats) or _wrapped(stats)
    if found or np.isfinite(stats.wrong.actual).all():
        return found
    return _among_noise(stats)


def _stand_out(chosen: Array, others: Array) -> bool:
    """Whether `chosen` are mostly the larger, by more than chance: a rank-sum test."""
    others = np.sort(others)
    below = np.searchsorted(others, chosen, "left") + np.searchsorted(others, chosen, "right")
    share = below.mean() / 2 / len(others)
    deviation = math.sqrt((len(chosen) + len(others) + 1) / (12 * len(chosen) * len(others)))
    return bool(share > 0.85 and (share - 0.5) / deviation > 3.3)


def overflow_within(stats: ErrorStatistics) -> str | None:
    """Where only the sizes of the expected values point to an overflow on the way to them."""
    wrong = stats.wrong
    is_lost = ~np.isfinite(wrong.actual) & np.isfinite(wrong.expected)
    # Dividing by an infinite sum, as a softmax does, leaves zeros beside the NaN.
    is_explained = is_lost | (wrong.actual == 0) | (wrong.error <= 0.01 * abs(wrong.expected))
    if stats.has_unwritten or not is_lost.any() or is_explained.mean() < 0.95:
        return None
    lost, typical = wrong[is_lost], stats.typical
    others = typical.expected[np.isfinite(typical.actual) & np.isfinite(typical.expected)]
    advice = "a step on the way, such as exp or a sum, may overflow"
    if len(others) and any(_stand_out(f(lost.expected), f(others)) for f in (_sizes, np.real)):
        where = "where the expected values are largest"
        return f"the output is {_not_finite(lost.actual)} {where}; {advice}"
    same_sign = np.isinf(lost.actual) & (np.sign(lost.actual.real) == np.sign(lost.expected.real))
    if not len(others) and same_sign.all() and _sizes(lost.expected).min() > 10:
        return f"the output is infinite, with the sign of the large expected values; {advice}"
    return None
