"""The compiler's typing and the GPU's arithmetic."""

import cmath
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from numba import cuda, float32, int32, uint32
from numba.cuda import libdevice

from tests.emulator.harness import Out, clean, needs_numba_cuda, ramp

NAN, INF = math.nan, math.inf
equal = np.testing.assert_array_equal


def apply(function, *arrays, dtype="f8"):
    """`function` of each element, in a kernel."""
    if len(arrays) == 1:

        def kernel(x, out):
            for i in range(out.size):
                out[i] = function(x[i])
    else:

        def kernel(x, y, out):
            for i in range(out.size):
                out[i] = function(x[i], y[i])

    return clean(cuda.jit(kernel)[1, 1], *map(np.asarray, arrays), Out(len(arrays[0]), dtype))


def device(function):
    return cuda.jit(device=True)(function)


def test_promotion_is_the_compilers():
    third = np.array([1 / 3], "f4")
    equal(apply(device(lambda x: x * 0.1), third), third.astype("f8") * 0.1)
    equal(apply(device(lambda x: x * float32(0.1)), third), third * np.float32(0.1))
    large = np.array([2**20], "i4")
    equal(apply(operator.mul, large, large, dtype="i8"), [2**40])
    equal(apply(device(lambda x: int32(x * x + 1)), large, dtype="i8"), [1])


def test_nothing_raises():
    equal(apply(math.sqrt, [-1.0]), [NAN])
    equal(apply(math.exp, [1000.0]), [INF])
    equal(apply(operator.truediv, [1.0, 0.0], [0.0, 0.0]), [INF, NAN])
    equal(apply(operator.floordiv, [7, -(2**63), -7], [0, -1, 2], dtype="i8"), [0, 0, -4])


def test_min_and_max_skip_nan():
    equal(apply(max, [NAN, 1.0, 1.0], [2.0, NAN, 2.0]), [2, 1, 2])
    equal(apply(min, np.array([NAN, 1], "f4"), np.array([2, NAN], "f4")), [2, 1])
    equal(apply(device(lambda x, y: max(x, y, 3) + min((x, y))), [1, 5], [2, 4]), [4, 9])


def test_conversion_to_integers_saturates():
    x = np.array([1e30, -1e30, NAN, -2.9], "f4")
    equal(apply(device(lambda x: int32(x)), x), [2**31 - 1, -(2**31), 0, -2])
    equal(apply(device(lambda x: uint32(x)), x), [2**32 - 1, 0, 0, 0])
    equal(apply(round, [0.5, 1.5, -2.5, 1e300], dtype="i8"), [0, 2, -2, 2**63 - 1])


def test_a_shift_by_the_width_moves_every_bit_out():
    equal(apply(operator.lshift, [1, 1], [63, 64], dtype="i8"), [-(2**63), 0])
    equal(apply(operator.rshift, [-8, 8], [70, 70], dtype="i8"), [-1, 0])


def test_bit_intrinsics_and_casts():
    @cuda.jit
    def kernel(x, y, out):
        out[0], out[1], out[2], out[3] = cuda.popc(x), cuda.clz(x), cuda.ffs(x), cuda.brev(x)
        out[4] = cuda.selp(x > 3, 1, 2)
        out[5] = float32(y).view(np.uint32)
        out[6] = cuda.cbrt(cuda.fma(y, float32(7), y))

    result = clean(kernel[1, 1], np.uint32(12), np.float32(1), Out(7, "i8"))
    assert result.tolist() == [2, 28, 3, 0x30000000, 1, 0x3F800000, 2]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_math_module(dtype):
    def formula(x):
        return (
            *(math.sin(x), math.cos(x), math.tan(x), math.asin(x), math.acos(x), math.atan(x)),
            *(math.sinh(x), math.cosh(x), math.tanh(x), math.asinh(x), math.atanh(x)),
            *(math.exp(x), math.expm1(x), math.log(x), math.log2(x), math.log10(x)),
            *(math.log1p(x), math.erf(x), math.erfc(x), math.gamma(x), math.lgamma(x)),
            *(math.hypot(x, x), math.atan2(x, -x), math.pow(x, x), math.fmod(-x, x * x)),
            *(math.copysign(x, -x), math.fabs(-x), math.modf(x)[0], math.frexp(x)[0]),
            *(math.floor(-x) * x, math.ceil(x) * x, math.ldexp(x, 3), math.degrees(x)),
        )

    on_device = device(formula)

    @cuda.jit
    def kernel(x, out):
        for i, value in enumerate(on_device(x)):
            out[i] = value

    x = np.dtype(dtype).type(0.3)
    expected = formula(float(x))
    actual = clean(kernel[1, 1], x, Out(len(expected), dtype))
    np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("rsqrt", [4.0], [0.5]),
        ("exp10", [2.0], [100]),
        ("fast_expf", np.float32([0]), [1]),
        ("sinpi", [1e15, 2.5], [0, 1]),
        ("cospi", [0.5, 3.0], [0, -1]),
        ("saturatef", np.float32([NAN, 2, 0.5]), [0, 1, 0.5]),
        ("erfinv", [math.erf(1e-9), math.erf(-2), 1, 2], [1e-9, -2, INF, NAN]),
        ("erfcinv", [math.erfc(20), math.erfc(-1.5)], [20, -1.5]),
        ("normcdfinv", [0.5 * math.erfc(3 / math.sqrt(2))], [-3]),
        ("float2int_rd", np.float32([-0.5, 1e20]), [-1, 2**31 - 1]),
        ("double2float_ru", [1 + 1e-12], [1 + 2**-23]),
        ("float_as_int", np.float32([-2]), [-(2**30)]),
        ("llround", [2.5], [3]),
    ],
)
def test_libdevice(name, x, expected):
    np.testing.assert_allclose(apply(getattr(libdevice, name), x), expected, rtol=1e-13)


def test_libdevice_with_two_results():
    equal(apply(device(lambda x: libdevice.sincos(x)[1] + libdevice.frexp(x + 8)[1]), [0.0]), [5])


def test_complex_numbers():
    z = np.array([1 + 2j, -0.5j], "c8")
    formula = device(lambda z: cmath.exp(z) * z.conjugate() / (abs(z) + z**2))
    expected = np.exp(z) * z.conj() / (abs(z) + z**2)
    np.testing.assert_allclose(apply(formula, z, dtype="c8"), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
class TestSixteenBits:
    def test_every_value_widens_exactly(self, dtype):
        x = np.arange(2**16, dtype="u2").view(dtype)
        with np.errstate(invalid="ignore"):
            equal(apply(device(lambda x: float32(x)), x, dtype="f4"), x.astype("f4"))

    def test_narrowing_rounds_to_nearest_even(self, dtype):
        bits = np.random.default_rng(0).integers(0, 2**32, 50_000).astype("u4")
        x = np.concatenate([bits, bits & 0xFFFFF000, bits & 0xFFFF8000]).view("f4")
        with np.errstate(all="ignore"):
            equal(
                apply(device(lambda x: x), x, dtype=dtype).astype("f4"),
                x.astype(dtype).astype("f4"),
            )

    def test_each_operation_rounds(self, dtype):
        x, y = np.random.default_rng(0).uniform(0.1, 9, (2, 500)).astype(dtype)
        formula = device(lambda x, y: math.sqrt(x * y + x) / y - (x if x < y else -y))
        equal(apply(formula, x, y, dtype=dtype), np.sqrt(x * y + x) / y - np.where(x < y, x, -y))

    def test_a_float32_sum(self, dtype):
        @cuda.jit
        def kernel(x, out):
            total = float32(0)
            for value in x:
                total += float32(value)
            out[0] = total

        assert clean(kernel[1, 1], np.ones(3000, dtype), Out(1))[0] == 3000


def test_float16_intrinsics_and_arguments():
    @cuda.jit
    def kernel(a, b, out):
        out[0] = cuda.fp16.hfma(a, b, a)
        out[1] = cuda.fp16.hmax(cuda.fp16.habs(cuda.fp16.hneg(a)), b)
        out[2] = cuda.fp16.hrcp(cuda.fp16.hexp2(b))

    assert clean(kernel[1, 1], np.float16(3), np.float16(2), Out(3, "f2")).tolist() == [9, 3, 0.25]


@needs_numba_cuda
def test_bfloat16_intrinsics():
    from numba.cuda import bf16

    @cuda.jit
    def kernel(x, out):
        value = bf16.bfloat16(x)
        value += bf16.hfma(value, value, value)
        out[0] = value
        out[1] = bf16.float32_to_bfloat16_ru(float32(1.001))

    assert clean(kernel[1, 1], np.float32(3), Out(2)).tolist() == [15, 1 + 2**-7]


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integer_atomics(dtype):
    @cuda.jit
    def kernel(cells):
        t = cuda.grid(1)
        cuda.atomic.add(cells, 0, t)
        cuda.atomic.sub(cells, 1, 1)
        cuda.atomic.max(cells, 2, t * 9)
        cuda.atomic.min(cells, 3, t + 2)
        cuda.atomic.and_(cells, 4, 0xF0 | t)
        cuda.atomic.or_(cells, 5, t)
        cuda.atomic.xor(cells, 6, 1 << t)
        cuda.atomic.exch(cells, 7, 5)
        cuda.atomic.compare_and_swap(cells[8:], 40, 41)

    result = clean(kernel[2, 4], np.full(9, 40, dtype))
    assert result.tolist() == [68, 32, 63, 2, 32, 47, 215, 5, 41]


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_wrapping_atomics(dtype):
    @cuda.jit
    def kernel(cells):
        cuda.atomic.inc(cells, 0, 4)
        cuda.atomic.dec(cells, 1, 4)

    assert clean(kernel[1, 7], np.zeros(2, dtype)).tolist() == [2, 3]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_atomics(dtype):
    @cuda.jit
    def kernel(x, cells):
        value = x[cuda.grid(1)]
        cuda.atomic.add(cells, 0, 0.5)
        cuda.atomic.sub(cells, 1, 0.5)
        cuda.atomic.max(cells, 2, value)
        cuda.atomic.min(cells, 3, value)
        cuda.atomic.nanmax(cells, 4, value)
        cuda.atomic.nanmin(cells, 5, value)

    x = ramp(4, dtype=dtype)
    x[1] = NAN
    equal(clean(kernel[1, 4], x, np.array([0, 0, 1, NAN, NAN, NAN], dtype)), [2, -2, 3, NAN, 3, 0])
