"""The comparison kernels against a plain model in exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import refcheck
from refcheck.arrays.view import View
from refcheck.dtypes import kind_of
from refcheck.strategies.kernels import cpu, gpu, scan
from refcheck.strategies.kernels.operands import Operands
from refcheck.strategies.tolerance import Tolerance
from tests.support import normal, on

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FAMILIES = [
    ["bool"],
    ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", ">u8", "int4"],
    ["f2", "f4", "f8", "bfloat16", ">f2", ">f8", *FLOAT8],
    ["c8", "c16", ">c8"],
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.T.copy().T,
    lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    lambda x: np.stack([x, x, x], -1).astype(x.dtype)[..., 1],
]
TOLERANCES = st.sampled_from([0, 2**-20, 1e-3, 0.25, 1, 3, 1e30])
# A kernel in float64 may round either way this near to the bound.
DOUBT = Fraction(1, 2**48)


def parts(value):
    kind = kind_of(value.dtype)
    if kind in ("bool", "integer"):
        return int(value), 0
    return (float(value.real), float(value.imag)) if kind == "complex" else (float(value), 0)


def modulus(x, y):
    if not y:
        return abs(x)
    square = (x * x + y * y) * 4**1200
    return Fraction(math.isqrt(square.numerator // square.denominator), 2**1200)


def model(actual, expected, rule):
    """Whether one element passes, its error, and the size of the expected value."""
    a, e = parts(actual), parts(expected)
    if not all(map(math.isfinite, a + e)):
        both_nan = any(map(math.isnan, a)) and any(map(math.isnan, e))
        passes = a == e or (rule.equal_nan and both_nan)
        return passes, 0 if passes else None, 0
    a, e = list(map(Fraction, a)), list(map(Fraction, e))
    error, size = modulus(a[0] - e[0], a[1] - e[1]), modulus(*e)
    allowed = Fraction(rule.atol) + Fraction(rule.rtol) * size
    if error and error != allowed:
        assume(abs(error - allowed) > DOUBT * allowed + Fraction(1, 2**1075))
    assume(not (error == allowed and error and (a[1] or e[1] or size > 2**53)))
    return error <= allowed, error, size


def near(value, exact):
    if exact > Fraction(np.finfo("f8").max):
        return value == math.inf
    return math.isfinite(value) and abs(Fraction(value) - exact) <= exact / 10**12 + Fraction(
        2e-323
    )


@st.composite
def pairs(draw):
    family = draw(st.sampled_from(FAMILIES[:1] + FAMILIES[1:] * 3))
    types = [np.dtype(draw(st.sampled_from(family))) for _ in range(2)]
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=3)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def any_bits(dtype):
        raw = rng.integers(0, 256, math.prod(shape) * dtype.itemsize, dtype="u1")
        limit = {"bool": 2, "int4": 16}.get(dtype.name)
        return (raw % limit if limit else raw).view(dtype).reshape(shape)

    def converted(array, dtype):
        return array.astype("c16" if dtype.kind == "c" else "f8").astype(dtype)

    with np.errstate(all="ignore"):
        if draw(st.booleans()):
            actual = any_bits(types[0])
        else:
            edges = [0, -0.0, 1, 1.001, -1, 7, 1e-7, 6e4, 2.0**53, 1.7e308, 5e-324]
            actual = np.asarray(rng.choice([*edges, np.inf, -np.inf, np.nan], shape)).astype(
                types[0]
            )
        expected = converted(actual, types[1])
    changed = rng.random(shape) < draw(st.sampled_from([0, 0.1, 1]))
    np.copyto(expected, any_bits(types[1]), where=changed)
    return [draw(st.sampled_from(LAYOUTS))(array) for array in (actual, expected)]


@settings(max_examples=600)
@given(pair=pairs(), rtol=TOLERANCES, atol=TOLERANCES, equal_nan=st.booleans())
def test_pointwise_agrees_with_the_model(device, pair, rtol, atol, equal_nan):
    actual, expected = pair
    rule = refcheck.Pointwise(rtol=rtol, atol=atol, equal_nan=equal_nan)
    elements = {i: model(actual[i], expected[i], rule) for i in np.ndindex(actual.shape)}
    wrong = [index for index, (passes, _, _) in elements.items() if not passes]

    report = refcheck.compare(on(device, actual), on(device, expected), rule)
    output = report.outputs[0]
    assert (report.passed, output.mismatches) == (not wrong, len(wrong))
    assert output.first_mismatch == (wrong[0] if wrong else None)
    assert output.checked == output.size == actual.size
    if wrong:
        explained = output._evidence.at(range(actual.size)).wrong.reshape(actual.shape)
        huge = any(error and error > 1e307 for _, error, _ in elements.values())
        assert huge or list(map(tuple, np.argwhere(explained))) == wrong
    errors = [error for _, error, _ in elements.values()]
    if None in errors:
        assert not math.isfinite(output.max_abs_error)
        assert not math.isfinite(output.rmse)
        return
    assert near(output.max_abs_error, max(errors))
    if max(errors) > Fraction(1e-290):
        mean_square = sum(error * error for error in errors) / len(errors) * 4**1200
        assert near(output.rmse, Fraction(math.isqrt(int(mean_square)), 2**1200))
    if wrong:
        largest = min(max(elements[index][1] for index in wrong), Fraction(1e308))
        assert elements[output.worst.index][1] >= largest * (1 - DOUBT) - Fraction(2e-323)
    if actual.dtype.kind != "c":
        relative = [error / size for _, error, size in elements.values() if size]
        assert near(output.max_rel_error, max(relative, default=0))


def assert_same_bits(actual, expected, tolerance, bound=None, where=None):
    arrays = actual, expected, bound, where
    operands = Operands(*(None if array is None else View.of(array) for array in arrays))
    rule = tolerance.rule(actual.dtype, expected.dtype)
    compiled = scan(operands, rule)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_numpy_allowance", math.inf)
        patch.setattr(cpu, "_run", pytest.fail)
        assert repr(scan(operands, rule)) == repr(compiled)


SWITCHES = ("equal_nan", "strict", "by_part", "round_expected", "saturate")
RULES = st.builds(
    Tolerance,
    **dict.fromkeys(("rtol", "atol", "actual_rtol"), TOLERANCES),
    **dict.fromkeys(SWITCHES, st.booleans()),
)


@settings(max_examples=600)
@given(pair=pairs(), tolerance=RULES, bounded=st.booleans(), masked=st.booleans())
def test_numpy_gives_the_compiled_kernel_s_bits(pair, tolerance, bounded, masked):
    rng, shape = np.random.default_rng(0), pair[0].shape
    bound, where = np.array(rng.random(shape), "f4"), np.array(rng.random(shape) < 0.7)
    assert_same_bits(*pair, tolerance, bound if bounded else None, where if masked else None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(255,), (257, 3), (31, 7, 101), (cpu.CHUNK,)])
def test_numpy_sums_in_the_compiled_kernel_s_order(shape, layout):
    actual, expected = layout(normal(*shape)), normal(*shape, dtype="f8", seed=1)
    assert_same_bits(actual, expected, Tolerance(atol=1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FLOAT8, "float8_e3m4", "float4_e2m1fn"])
def test_every_narrow_value_loads_exactly(dtype, device):
    dtype = np.dtype(dtype)
    values = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype("f8")
    assert refcheck.assert_close(on(device, values), on(device, wide), atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", *FLOAT8])
def test_exact_rounds_as_a_cast_does(dtype, device):
    info = ml_dtypes.finfo(dtype)
    rng = np.random.default_rng(0)
    exponents = rng.integers(info.minexp - info.nmant - 3, info.maxexp + 2, 20_000)
    # Few bits, so that many values are ties and a cast through float32 rounds but once.
    steps = 2 ** (info.nmant + 3)
    wide = np.ldexp(rng.integers(-steps, steps, 20_000) / steps, exponents)
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
        lost = np.isnan(narrow.astype("f8"))
    output = refcheck.compare(on(device, narrow), on(device, wide), refcheck.Exact()).outputs[0]
    assert output.mismatches == lost.sum()
    neighbours = (narrow.view(f"u{narrow.itemsize}") ^ 1).view(dtype)
    output = refcheck.compare(on(device, neighbours), on(device, wide), refcheck.Exact()).outputs[0]
    assert output.mismatches >= (~lost).sum()


def spoil(name, actual, expected, rng):
    some = rng.integers(0, actual.size, 50)
    if name == "a few":
        actual[some] += 1
    elif name == "the last":
        actual[-1] += 1
    elif name == "all, growing":
        actual += np.linspace(1, 9, actual.size).astype(actual.dtype)
    elif name == "NaN":
        actual[some] = np.nan
    elif name == "infinities that match":
        actual[some] = expected[some] = -np.inf
    elif name == "zeros":
        actual[:] = expected[:] = 0


@pytest.mark.parametrize("types", [("f4", "f4"), ("f2", "f8"), ("f8", "f8"), ("bfloat16", "f4")])
def test_the_direct_kernel_gives_the_general_one_s_report(types, device, monkeypatch):
    size = 3 * (max(cpu.DIRECT_FROM, gpu.DIRECT_FROM) // 3 + 1021)
    rng = np.random.default_rng(0)
    values = rng.standard_normal(size).astype(types[0]).astype("f8")
    noisy = values * (1 + 1e-3 * rng.random(size))
    rule = refcheck.Pointwise(rtol=2e-3, atol=1e-6)
    faults = ["none", "a few", "the last", "all, growing", "NaN", "infinities that match", "zeros"]
    for number, fault in enumerate(faults):
        pair = [values.astype(types[0]), noisy.astype(types[1])]
        spoil(fault, *pair, rng)
        if fault == "the last":
            pair = [array[1:] for array in pair]
        elif number % 2:
            pair = [array.reshape(-1, 3).T for array in pair]
        fast = refcheck.compare(*(on(device, array) for array in pair), rule)
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "DIRECT_FROM", math.inf)
            general = refcheck.compare(*pair, rule)
        assert fast.passed == (fault in ("none", "infinities that match", "zeros"))
        assert (fast.findings, fast.warnings) == (general.findings, general.warnings)
        for field in ("mismatches", "first_mismatch", "max_abs_error", "max_rel_error"):
            np.testing.assert_equal(*(getattr(r.outputs[0], field) for r in (fast, general)))
        assert repr(fast.outputs[0].worst) == repr(general.outputs[0].worst)
        assert fast.outputs[0].rmse == pytest.approx(general.outputs[0].rmse, 1e-9, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_more_than_two_to_the_31_elements(dtype, device):
    size = 2**31 + 5
    # Untouched zeros take no memory.
    actual, expected = np.zeros(size, dtype), np.zeros(size, dtype)
    actual[[-3, -1]] = 1, 2
    output = refcheck.compare(on(device, actual), on(device, expected)).outputs[0]
    assert (output.checked, output.mismatches) == (size, 2)
    assert (output.first_mismatch, output.worst.index) == ((size - 3,), (size - 1,))
