"""Device code for the functions of libdevice that the C library lacks, on doubles."""

import math
from collections.abc import Callable

from refcheck.emulator.native.dialect import (
    bits_of,
    external,
    from_bits,
    trailing_zeros,
)

PI = math.pi
INFINITY = math.inf
NAN = math.nan
ROOT_TWO = math.sqrt(2)
ROOT_PI = math.sqrt(math.pi)
_LOW_WORD = 0xFFFFFFFF


def _intrinsic(name: str) -> Callable[..., float]:
    return external(f"llvm.{name}.f64", float)


sqrt, fabs, copysign, fma = map(_intrinsic, ("sqrt", "fabs", "copysign", "fma"))
floor, ceil, trunc, rint = map(_intrinsic, ("floor", "ceil", "trunc", "rint"))
fmax, fmin, nearest_away = map(_intrinsic, ("maxnum", "minnum", "round"))
exp, log, sin, erf, erfc = (external(name, float) for name in ("exp", "log", "sin", "erf", "erfc"))
cbrt, power, remainder = (external(name, float) for name in ("cbrt", "pow", "remainder"))


logb, ldexp, fmod = (external(name, float) for name in ("logb", "ldexp", "fmod"))
_LEAST_INT = -(2**31)


def exp10(x: float) -> float:
    return power(10.0, x)


def reciprocal(x: float) -> float:
    return 1 / x


def rsqrt(x: float) -> float:
    return 1 / sqrt(x)


def rcbrt(x: float) -> float:
    return 1 / cbrt(x)


def powi(x: float, n: int) -> float:
    return power(x, float(n))


def saturate(x: float) -> float:
    return fmin(fmax(x, 0.0), 1.0)


def sinpi(x: float) -> float:
    turn = remainder(x, 2.0)
    if fabs(turn) > 0.5:
        turn = copysign(1.0, turn) - turn
    return sin(PI * turn)


def cospi(x: float) -> float:
    return sin(PI * (0.5 - fabs(remainder(x, 2.0))))


def normcdf(x: float) -> float:
    return 0.5 * erfc(-x / ROOT_TWO)


def erfcx(x: float) -> float:
    if x < 4:
        return exp(x * x) * erfc(x)
    tail = x  # Laplace's continued fraction, from the inside out.
    for step in range(60):
        tail = x + 0.5 * (60 - step) / tail
    return 1 / (ROOT_PI * tail)


def erfinv(y: float) -> float:
    if not fabs(y) < 0.5:
        return copysign(erfcinv(1 - fabs(y)), y)
    x = y
    for _ in range(8):
        x -= (erf(x) - y) * ROOT_PI / 2 * exp(x * x)
    return x


def erfcinv(y: float) -> float:
    if y > 1.5:
        return -erfcinv(2 - y)
    if y > 0.5:
        return erfinv(1 - y)
    if not y > 0:
        return INFINITY if y == 0 else NAN
    x = sqrt(-log(y))  # Newton's method on the logarithm, which is nearly a parabola.
    for _ in range(10):
        x += (log(erfcx(x)) - x * x - log(y)) * erfcx(x) * ROOT_PI / 2
    return x


def normcdfinv(p: float) -> float:
    return -ROOT_TWO * erfcinv(2 * p)


def isnan(x: float) -> bool:
    return x != x


def isinf(x: float) -> bool:
    return fabs(x) == INFINITY


def signed_isinf(x: float) -> int:
    return int(copysign(1.0, x)) if isinf(x) else 0


def isfinite(x: float) -> bool:
    return fabs(x) < INFINITY


def signbit(x: float) -> int:
    return bits_of(x) >> 63


def ffs(x: int) -> int:
    return trailing_zeros(x) + 1 if x else 0


def hadd(x: int, y: int) -> int:
    return (x + y) >> 1


def rhadd(x: int, y: int) -> int:
    return (x + y + 1) >> 1


def double2hiint(x: float) -> int:
    return bits_of(x) >> 32


def hiloint2double(high: int, low: int) -> float:
    return from_bits((high << 32) | (low & _LOW_WORD))


def ilogb(x: float) -> int:
    return _LEAST_INT if x == 0 or isnan(x) else ~_LEAST_INT if isinf(x) else int(logb(x))


def exponent(x: float) -> int:
    """As `frexp` gives it."""
    return int(logb(x)) + 1 if x != 0 and isfinite(x) else 0


def mantissa(x: float) -> float:
    return ldexp(x, -exponent(x))


def fraction(x: float) -> float:
    return copysign(0.0 if isinf(x) else x - trunc(x), x)


def quotient_bits(x: float, y: float) -> int:
    """As `remquo` gives them."""
    rest = fmod(fabs(x), 8 * fabs(y))
    bits = int(rint((rest - remainder(rest, y)) / fabs(y))) & 7
    return -bits if signbit(x) != signbit(y) else bits


def next_after(x: float, y: float, bits: int, sign: int) -> int:
    """From the bits of `x`, and the one of them that is its sign."""
    if isnan(x) or isnan(y):
        return sign - 1
    if x == 0:
        return (y != 0) | (sign if signbit(y) else 0)
    return bits if x == y else bits + 1 if (y > x) == (x > 0) else bits - 1
