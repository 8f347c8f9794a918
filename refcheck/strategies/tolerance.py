"""The family of elementwise rules that the comparison kernels apply."""

import math
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from refcheck.dtypes import DType, float_info, is_inexact, kind_of, part_type
from refcheck.errors import UsageError
from refcheck.strategies.kernels.operands import Rule


def require_tolerance(value: Any, name: str, *, may_be_infinite: bool = False) -> float:
    is_real = isinstance(value, Real) or (
        isinstance(value, np.generic) and kind_of(value.dtype) == "floating"
    )
    if not is_real or not value >= 0 or (value == math.inf and not may_be_infinite):
        limit = "a number" if may_be_infinite else "a finite number"
        raise UsageError(f"{name}={value!r} must be {limit}, 0 or more")
    return float(value)


@cache
def _rounding(actual: DType, expected: DType, saturate: bool) -> tuple[float, ...]:
    """The fields of a rule that round `expected` to the type of `actual`; none if that is idle."""
    if not (is_inexact(actual) and is_inexact(expected)):
        return ()
    if part_type(actual) in (part_type(expected), np.float64):
        return ()
    info = float_info(actual)
    largest = float(info.max)
    shift = 1.5 * 2.0 ** (52 - info.nmant)
    return shift, float(info.smallest_normal), largest, largest if saturate else math.inf


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Passes where `error <= atol + rtol*|expected| + actual_rtol*|actual|`, plus any bound."""

    rtol: float = 0.0
    atol: float = 0.0
    actual_rtol: float = 0.0
    equal_nan: bool = False
    # `<` in place of `<=`.
    strict: bool = False
    # Real and imaginary parts are judged apart.
    by_part: bool = False
    # `expected` is first rounded to the type of `actual`; `saturate` keeps it finite on the way.
    round_expected: bool = False
    saturate: bool = False

    def rule(self, actual: DType, expected: DType) -> Rule:
        rounding = _rounding(actual, expected, self.saturate) if self.round_expected else ()
        fields = (self.rtol, self.atol, self.equal_nan, self.actual_rtol, self.strict, self.by_part)
        return Rule(*map(float, fields), *rounding)

    def allowed(self, actual: complex, expected: complex) -> float | None:
        """What one element was allowed, for a message. None if no error could have passed."""
        sizes = [math.hypot(value.real, value.imag) for value in (actual, expected)]
        if not all(map(math.isfinite, sizes)) or (self.by_part and isinstance(actual, complex)):
            return None
        return self.atol + self.rtol * sizes[1] + self.actual_rtol * sizes[0]
