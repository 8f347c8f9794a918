"""A type or a tolerance is suggested for rounding, and never for a bug."""

import ml_dtypes
import numpy as np
import pytest

import refcheck
from refcheck import Pointwise
from tests.explaining.error_samples import BUGS, ROUNDING, gelu, narrowed, norm, softmax
from tests.support import on

TIGHT = Pointwise(rtol=1e-12)
BFLOAT16 = ml_dtypes.bfloat16


def failure(sample, seed=0):
    actual, expected = sample(np.random.default_rng(seed), 64)
    return refcheck.compare(actual.astype("f4"), expected, TIGHT)


def precision_hint(report):
    assert not report
    return "".join(hint.message for hint in report.hints if hint.kind == "precision")


def assert_no_advice(report):
    assert (precision_hint(report), report.outputs[0].would_pass) == ("", None)
    assert "would pass with" not in str(report)


def drawn(*shapes, dtype="f4", inputs="normal"):
    draw = getattr(np.random.default_rng(0), inputs)
    return tuple(draw(size=shape).astype(dtype) for shape in shapes)


def stored(formula, dtype):
    """A kernel that loads as float32, and rounds as it stores."""
    return lambda *inputs: formula(*(x.astype("f4") for x in inputs)).astype(dtype)


def summed_in(name):
    def product(a, b):
        total = 0
        for column, row in zip(a.T, b, strict=True):
            total = narrowed(total + np.outer(column, row), name)
        return total

    return product


@pytest.mark.parametrize("name", BUGS)
def test_a_small_bug_gets_no_advice(name):
    assert_no_advice(failure(BUGS[name]))


@pytest.mark.parametrize("seed", range(6))
def test_a_wrong_count_in_a_mean_gets_no_advice(seed):
    x = np.random.default_rng(seed).standard_normal((32, 256)).astype("f4")
    x[x > 2.5] = np.nan
    assert_no_advice(
        refcheck.check(lambda x: np.nansum(x, 1) / 256, lambda x: np.nanmean(x, 1), (x,))
    )


# A sum that stalls in bfloat16 is coarser than any type that a float32 output could suggest.
@pytest.mark.parametrize("name", [n for n in ROUNDING if not n.startswith("bfloat16 running")])
def test_rounding_gets_a_hint_and_a_tolerance_that_passes(name):
    report = failure(ROUNDING[name])
    (output,) = report.outputs
    assert precision_hint(report)
    assert refcheck.compare(output.actual, output.expected, output.would_pass)
    assert not refcheck.compare(0 * output.actual, output.expected, output.would_pass)


@pytest.mark.parametrize("strategy", [None, Pointwise(rtol=1e-6)])
@pytest.mark.parametrize("inputs", ["normal", "uniform"])
@pytest.mark.parametrize("dtype", ["f4", "f2", BFLOAT16])
def test_lost_terms_of_a_product_get_no_advice(dtype, inputs, strategy):
    kernel = stored(lambda a, b: a[:, 4:] @ b[4:], dtype)
    arguments = drawn((64, 256), (256, 48), dtype=dtype, inputs=inputs)
    assert_no_advice(refcheck.check(kernel, np.matmul, arguments, strategy=strategy))


@pytest.mark.parametrize("dtype", ["f4", "f2", BFLOAT16])
def test_a_gradient_without_its_mean_term_gets_no_advice(dtype):
    def gradient(x, w, g):
        return g * w - norm(x) * (g * w * norm(x)).mean(-1, keepdims=True)

    arguments = drawn((64, 1024), 1024, (64, 1024), dtype=dtype)
    assert_no_advice(refcheck.check(stored(lambda x, w, g: g * w, dtype), gradient, arguments))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_accumulator_is_named_under_auto(dtype):
    arguments = drawn((64, 512), (512, 48), dtype=dtype)
    report = refcheck.check(stored(summed_in(dtype), dtype), np.matmul, arguments)
    assert f"{dtype}, the output's own type" in precision_hint(report)


def test_auto_has_already_allowed_for_storing_the_result():
    leaky = stored(lambda x: np.maximum(x, 0.001 * x) / 3, BFLOAT16)
    arguments = drawn(4096, dtype=BFLOAT16)
    assert_no_advice(refcheck.check(leaky, lambda x: np.maximum(x, 0) / 3, arguments))


def test_one_number_past_a_derived_bound_gets_no_tolerance():
    arguments = drawn(4096, inputs="uniform")
    assert_no_advice(refcheck.check(lambda x: x[8:].sum(), np.sum, arguments))
    right = refcheck.check(lambda x: x.cumsum()[-1], np.sum, arguments, strategy=TIGHT)
    assert right.outputs[0].would_pass is not None


@pytest.mark.parametrize(
    ("dtype", "noise", "words"),
    [
        ("f4", 3e-4, "of float16 or TF32;"),
        ("f2", 3e-4, "of float16;"),
        (BFLOAT16, 3e-4, None),
        ("f4", 3e-3, "of bfloat16 or a long sum in float16;"),
        ("f2", 3e-3, "of a long sum in float16;"),
        (BFLOAT16, 3e-3, "of bfloat16;"),
    ],
)
def test_only_a_type_that_the_kernel_can_have_used_is_named(dtype, noise, words):
    (errors,) = drawn((64, 48))
    kernel = stored(lambda a, b: a @ b + 16 * noise * errors, "f4")
    a, b = (x[::-1] for x in drawn((64, 256), (256, 48), dtype=dtype))
    hint = precision_hint(refcheck.check(kernel, np.matmul, (a, b)))
    assert words in hint if words else not hint


def test_tf32_is_not_named_without_a_product():
    kernel = stored(lambda x: gelu(x.astype("f2")), "f4")
    assert "of float16;" in precision_hint(refcheck.check(kernel, gelu, drawn(4096)))


@pytest.mark.parametrize("value", [0, 1 / 4096])
def test_a_constant_output_gets_its_own_hint_and_no_advice(value):
    report = refcheck.check(lambda x: np.full_like(x, value), softmax, drawn((4, 4096)))
    assert [hint.kind for hint in report.hints] == ["constant"]
    assert_no_advice(report)


@pytest.mark.parametrize(("spread", "is_offered"), [(1e-4, False), (0.1, True)])
def test_no_tolerance_that_a_constant_would_pass(spread, is_offered):
    values, noise = drawn(500, 500, dtype="f8")
    expected = 1 + spread * values
    report = refcheck.compare((expected + 3e-4 * noise).astype("f4"), expected)
    assert (report.outputs[0].would_pass is not None) == is_offered


def test_the_tolerance_of_a_sampled_output_passes(device):
    (expected,) = drawn(2**21)
    actual = on(device, expected.astype("f2").astype("f4"))
    rule = refcheck.compare(actual, expected).outputs[0].would_pass
    assert rule is not None and refcheck.compare(actual, expected, rule)
