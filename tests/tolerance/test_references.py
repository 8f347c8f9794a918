"""The forms that references and calls come in, and the references that cannot be studied."""

import numpy as np
import pytest

import refcheck
from refcheck import Auto, Strided, Unordered, inout, out
from tests.tolerance.arithmetic import Draw, bf16, f8, f16, f32, kernel, stepped_matmul, tf32

A, B = Draw(0).normal(32, 1024), Draw(1).normal(1024, 32)


def tf32_product(a, b):
    return tf32(a) @ tf32(b)


def assert_tells_apart(right, wrong, reference, inputs, **options):
    problem = refcheck.prepare(reference, inputs, **options)
    report = problem.check(right)
    assert report.passed, str(report)
    assert [finding.kind for finding in problem.check(wrong).findings] == ["mismatch"]
    return report


def test_in_place_update_with_a_scalar():
    def update(total, alpha, a, b, product=stepped_matmul):
        total += f32(alpha) * product(a, b)

    assert_tells_apart(
        update,
        lambda *arguments: update(*arguments, product=tf32_product),
        lambda total, alpha, a, b: np.add(total, alpha * a @ b, out=total),
        (inout(Draw(2).normal(32, 32)), 0.3, A, B),
    )


def test_a_scalar_is_rounded_like_any_operand():
    assert_tells_apart(
        lambda steps, rate: f32(rate) ** steps.astype(f32),
        lambda steps, rate: f32(rate) ** (steps + 1).astype(f32),
        lambda steps, rate: rate**steps,
        (np.arange(5000), 0.999),
    )


def test_a_scalar_that_must_stay_exact():
    x = Draw(0).normal(64, 512)
    assert_tells_apart(
        lambda x, power: np.cumsum(x * x * x, 1)[:, -1],
        lambda x, power: (x * x * x)[:, 1:].sum(1),
        lambda x, power: (x**power).sum(1),
        (x, 3.0),
    )


def test_arrays_nested_in_containers():
    assert_tells_apart(
        lambda layer: stepped_matmul(*layer["factors"]),
        lambda layer: tf32_product(*layer["factors"]),
        lambda layer: np.matmul(*layer["factors"]),
        ({"factors": [A, B]},),
    )


def test_each_output_is_held_to_its_own_type():
    def reference(a, b):
        return (a @ b).astype(bf16), a @ b, (a @ b).argmax(1)

    def implementation(a, b, kept=f32):
        c = stepped_matmul(a, b)
        return c.astype(bf16), c.astype(kept).astype(f32), c.argmax(1)

    refcheck.validate(implementation, reference, (A, B))
    report = refcheck.check(lambda a, b: implementation(a, b, bf16), reference, (A, B))
    assert [output.passed for output in report.outputs] == [True, False, True]


@pytest.mark.parametrize("dtype", [f32, f16])
def test_a_reference_that_keeps_its_types(dtype):
    def reference(a, b):
        assert a.dtype == b.dtype == dtype
        return (a.astype(f32) @ b.astype(f32)).astype(dtype)

    wrong = kernel(lambda a, b: stepped_matmul(a, b, accumulator=f16))
    inputs = A.astype(dtype), B.astype(dtype)
    report = assert_tells_apart(kernel(stepped_matmul), wrong, reference, inputs, widen=False)
    assert not report.warnings


def test_a_reference_that_takes_only_float64():
    def reference(a, b):
        assert a.dtype == np.float64
        return a @ b

    assert not assert_tells_apart(stepped_matmul, tf32_product, reference, (A, B)).warnings


def test_a_reference_that_is_less_exact_than_the_kernel_says_so():
    inputs = A.astype(float), B.astype(float)
    report = refcheck.validate(np.matmul, lambda a, b: a.astype(f32) @ b.astype(f32), inputs)
    assert "the reference works in float32" in report.warnings[0]


def test_a_stored_result_falls_back():
    report = assert_tells_apart(stepped_matmul, tf32_product, A.astype(float) @ B, (A, B))
    (warning,) = report.warnings
    assert "fell back to a fixed rule, error <= " in warning
    assert "no reference to study" in warning


def test_a_sentinel_does_not_widen_the_fallback():
    expected = np.where(np.arange(1000) % 2, -1e20, 1.0)
    assert not refcheck.compare((expected + 0.01).astype(f32), expected, Auto())


def test_a_reference_that_checks_its_inputs_is_still_traced():
    def reference(a, b):
        if not np.array_equal(a, A):
            raise KeyError("not in the table")
        return a @ b

    assert not assert_tells_apart(stepped_matmul, tf32_product, reference, (A, B)).warnings


def test_a_reference_that_can_be_neither_traced_nor_varied_falls_back():
    table = {A.astype(float).tobytes(): A.astype(float) @ B}
    report = assert_tells_apart(
        stepped_matmul, tf32_product, lambda a, b: table[a.tobytes()], (A, B)
    )
    assert "fell back" in report.warnings[0]
    assert "refuses changed inputs" in report.warnings[0]


def test_an_array_of_records():
    records = np.rec.fromarrays([A, A[::-1]], names="a,b").view(np.ndarray)
    report = assert_tells_apart(
        lambda r: np.cumsum(r["a"] * r["b"], 1)[:, -1],
        lambda r: (tf32(r["a"]) * r["b"]).sum(1),
        lambda r: (r["a"] * r["b"]).sum(1),
        (records,),
    )
    assert not report.warnings


def test_a_reference_with_no_array_input():
    def wave(count, dtype=float, phase=0):
        return np.cos((np.arange(count) / count).astype(dtype) * 6 + phase)

    right, wrong = lambda n: wave(n, f32), lambda n: wave(n, f32, 1e-5)
    assert not assert_tells_apart(right, wrong, wave, (1000,)).warnings


@pytest.mark.parametrize("dtype", [f32, np.int32])
def test_a_random_reference_is_named_as_the_cause(dtype):
    def dropout(x):
        return (100 * x * (np.random.random(x.shape) < 0.5)).astype(dtype)

    report = refcheck.check(lambda x: (100 * x).astype(dtype), dropout, (A,))
    assert "the reference is not repeatable" in report.findings[0].message


def test_a_reference_that_only_reorders_its_sums_is_repeatable():
    rng = np.random.default_rng(0)

    def atomics(a, b):
        order = rng.permutation(len(b))
        return a[:, order] @ b[order]

    assert not assert_tells_apart(stepped_matmul, tf32_product, atomics, (A, B)).warnings


def test_values_outside_the_mask_are_free():
    lower = np.tri(32, dtype=bool)

    def fill(product):
        return lambda a, b, c: np.copyto(c, product(a, b), where=lower)

    inputs = (A, B, out((32, 32), f32, where=lower))
    assert_tells_apart(fill(stepped_matmul), fill(tf32_product), np.matmul, inputs)


def test_inside_other_strategies():
    assert_tells_apart(
        stepped_matmul, tf32_product, np.matmul, (A, B), strategy=Strided(Auto(), 99)
    )
    assert_tells_apart(
        lambda a, b: stepped_matmul(a, b)[:, ::-1],
        tf32_product,
        np.matmul,
        (A, B),
        strategy=Unordered(Auto()),
    )


def test_a_flip_is_excused_in_a_sample_too():
    x = np.full(1000, 0.35, f32)
    report = assert_tells_apart(
        lambda x: np.rint(x * f32(10)).astype(int),
        lambda x: np.full(1000, 5),
        lambda x: np.rint(x * 10).astype(int),
        (x,),
        strategy=Strided(Auto(), 100),
    )
    assert "on the other side of a step" in str(report)


def test_a_value_between_two_sides_of_a_step_fails():
    def reference(x, y):
        return np.floor(x / y) * 0.3

    y = Draw(0).integers(512, low=1, high=99).astype(f32)
    assert_tells_apart(
        lambda x, y: np.floor(x * (1 / y)) * f32(0.3),
        lambda x, y: (np.floor(x / y) - 0.5) * f32(0.3),
        reference,
        (7 * y, y),
    )


def test_integers_with_no_floating_input_are_exact():
    x = np.full(64, 2**60, np.int64)
    assert_tells_apart(lambda x: x + 1, lambda x: x, lambda x: x + 1, (x,))


def test_eight_bit_types_may_saturate():
    x = np.array([1, 500, -9000], f32)
    assert_tells_apart(
        lambda x, y: np.copyto(y, x.clip(-448, 448).astype(f8)),
        lambda x, y: np.copyto(y, x.clip(-256, 256).astype(f8)),
        np.copy,
        (x, out(3, f8)),
    )


def test_an_overflow_is_explained():
    report = refcheck.check(kernel(np.exp), np.exp, (np.array([1, 12], f16),))
    assert "beyond the range of float16" in report.findings[0].message


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,)])
def test_degenerate_shapes(shape):
    x = np.full(shape, 0.3, f32)
    assert refcheck.check(np.exp, np.exp, (x,))
    assert refcheck.check(np.expm1, np.exp, (x,)).passed == (x.size == 0)


def test_a_failure_says_that_the_reference_refused_some_noisy_runs():
    def entropy(x):
        p = x / x.sum()
        if p.sum() > 1 + 1e-12:
            raise ValueError("not a distribution")
        return -p * np.log(p)

    problem = refcheck.prepare(entropy, (abs(Draw(0).normal(8)),))
    report = problem.check(lambda x: -1.03 * (x / x.sum()) * np.log(x / x.sum()))
    assert not report.passed
    assert "the reference refused" in str(report)
    assert "refused" not in str(refcheck.check(lambda x: 1.03 * np.exp(x), np.exp, (A,)))
