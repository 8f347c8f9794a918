"""Errors of the size that rounding to some type leaves."""

import math

import numpy as np

from refcheck.arrays.view import Array
from refcheck.dtypes import name_of
from refcheck.report.hints.residuals import FEWEST
from refcheck.report.hints.survey import Survey
from refcheck.tolerance.study import Study
from refcheck.tracing.operations import PRODUCTS, Kind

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


def rounded(survey: Survey) -> str | None:
    """The output holds only values of a narrower type, each next to the expected one."""
    wrong, typical = survey.wrong, survey.typical
    both = wrong + typical[np.isfinite(typical.actual) & np.isfinite(typical.expected)]
    if not np.isfinite(wrong.error).all() or len(np.unique(wrong.actual)) < 2:
        return None
    for name, bits, spacing in _TYPES:
        if 2.0**-bits <= survey.roundoff or not _is_held(both.actual, bits, spacing).all():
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


def noisy(survey: Survey) -> str | None:
    """For errors that have the shape of rounding: the type that their size fits."""
    wrong, typical = survey.wrong, survey.typical
    typical = typical[np.isfinite(typical.error) & np.isfinite(typical.expected)]
    typical = typical[typical.expected != 0]
    if len(typical) < FEWEST:
        return None
    sizes = abs(typical.expected)
    relative = typical.error / sizes
    if np.mean(relative > 0) < 0.3:
        return None
    level = float(np.median(relative[relative > 0]))
    is_own = level <= 4 * survey.roundoff
    if not is_own and np.quantile(relative, 0.25) < level / 12:
        return None
    # Cancellation leaves a small value with the error of a typical one.
    reach = abs(wrong.expected) + math.sqrt(np.mean(sizes**2))
    if np.max(wrong.error / reach) > (12 if is_own else 25) * level:
        return None
    # Noise of one size, on values of many, is not rounding.
    low, high = np.quantile(sizes, [0.25, 0.75])
    if high > 1000 * low and np.median(relative[sizes >= high]) < level / 30:
        return None
    fits = f"errors of about {level:.1e} of each value fit the rounding of"
    for name, bits, least, most in _LEVELS:
        if 2.0**-bits == survey.roundoff and least <= level <= _LONG_SUMS.get(name, most):
            # A derived bound allows for storing the result, and for sums in 32 bits or more.
            if survey.is_derived and (bits > 11 or level < survey.roundoff):
                return None
            return f"{fits} {name}, the output's own type; sum in a wider one, or allow for it"
    for name, bits, least, most in _LEVELS:
        if 2.0**-bits > survey.roundoff and least <= level <= most:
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
            left = " or ".join(words for key, words in names.items() if _may_use(survey, key))
            return f"{fits} {left}; look for operands or sums of that type" if left else None
    return None


def _may_use(survey: Survey, name: str) -> bool:
    """A kernel that reads or writes a 16-bit type works in no other, and TF32 is for products."""
    pair = survey.evidence.pair
    views = [pair.actual_view, *(pair.source.given if pair.source else ())]
    if narrow := {name_of(view.dtype) for view in views} & {"float16", "bfloat16"}:
        return name in narrow
    study = Study.of(pair.source) if pair.source else None
    if name == "TF32" and study and study.kinds and not study.unseen:
        return bool(study.kinds & {*PRODUCTS, Kind.OPAQUE})
    return True


def is_truncation(survey: Survey) -> bool:
    """Chopping operands shrinks long sums by a steady factor, which is then no wrong scale."""
    wrong = survey.wrong
    shrunk = 1 - float(np.median(abs(wrong.actual / wrong.expected)))
    return any(0.6 < shrunk * 2**bits < 1.6 and 2.0**-bits > survey.roundoff for bits in (8, 11))
