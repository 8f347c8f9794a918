"""Functions of libdevice and of the 16-bit types that the C library lacks, on doubles."""

import math
from collections.abc import Callable

from refcheck.emulator.native.dialect import (
    bits_of,
    external,
    from_bits,
    inline,
    instructions,
    leading_zeros,
    trailing_zeros,
)

NEAREST, TOWARD_ZERO, DOWN, UP = range(4)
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
fmax, fmin, nearest_away = map(_intrinsic, ("maximumnum", "minimumnum", "round"))
exp, log, sin, erf, erfc = (external(name, float) for name in ("exp", "log", "sin", "erf", "erfc"))
cbrt, power, remainder = (external(name, float) for name in ("cbrt", "pow", "remainder"))
population = instructions("{r} = call i64 @llvm.ctpop.i64(i64 {0})")


@inline
def _two_to(exponent: int) -> float:
    return from_bits((exponent + 1023) << 52)


@inline
def _bias(fraction_bits: int, total_bits: int) -> int:
    return (1 << (total_bits - fraction_bits - 2)) - 1


def decode(bits: int, fraction_bits: int) -> float:
    """The value of a 16-bit float."""
    bias = _bias(fraction_bits, 16)
    exponent = (bits & 0x7FFF) >> fraction_bits
    fraction = bits & ((1 << fraction_bits) - 1)
    if exponent == 2 * bias + 1:
        size = NAN if fraction else INFINITY
    else:
        fraction |= (exponent != 0) << fraction_bits
        size = fraction * _two_to(max(exponent, 1) - bias - fraction_bits)
    return -size if bits & 0x8000 else size


@inline
def round_to_integer(x: float, mode: int) -> float:
    if mode == NEAREST:
        return rint(x)
    if mode == TOWARD_ZERO:
        return trunc(x)
    return floor(x) if mode == DOWN else ceil(x)


def encode(x: float, fraction_bits: int, total_bits: int, mode: int) -> int:
    """The bits of the narrower float that `x` rounds to."""
    if x != x:
        return (1 << (total_bits - 1)) - 1
    bias = _bias(fraction_bits, total_bits)
    infinity = (2 * bias + 1) << fraction_bits
    negative = bits_of(x) >> 63
    sign = negative << (total_bits - 1)
    if fabs(x) == INFINITY:
        return sign | infinity
    exponent = max(((bits_of(x) >> 52) & 0x7FF) - 1023, 1 - bias)
    steps = int(fabs(round_to_integer(x * _two_to(fraction_bits - exponent), mode)))
    bits = ((exponent + bias - 1) << fraction_bits) + steps
    overflows = mode == NEAREST or mode == (DOWN if negative else UP)
    return sign | min(bits, infinity if overflows else infinity - 1)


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


def clz32(x: int) -> int:
    return leading_zeros(x & _LOW_WORD) - 32


def popc32(x: int) -> int:
    return population(x & _LOW_WORD)


def absolute(x: int) -> int:
    return max(x, -x)


def mulhi(x: int, y: int) -> int:
    return (x * y) >> 32


def mul24(x: int, y: int) -> int:
    return ((x & 0x7FFFFF) - (x & 0x800000)) * ((y & 0x7FFFFF) - (y & 0x800000))


def umul24(x: int, y: int) -> int:
    return (x & 0xFFFFFF) * (y & 0xFFFFFF)


def hadd(x: int, y: int) -> int:
    return (x + y) >> 1


def rhadd(x: int, y: int) -> int:
    return (x + y + 1) >> 1


def sad(x: int, y: int, z: int) -> int:
    return absolute(x - y) + z


def byte_perm(x: int, y: int, selector: int) -> int:
    result = 0
    both = (y << 32) | (x & _LOW_WORD)
    for byte in range(4):
        result |= ((both >> (8 * ((selector >> (4 * byte)) & 7))) & 0xFF) << (8 * byte)
    return result


def double2hiint(x: float) -> int:
    return bits_of(x) >> 32


def hiloint2double(high: int, low: int) -> float:
    return from_bits((high << 32) | (low & _LOW_WORD))
