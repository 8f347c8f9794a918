"""Errors that are each allowed but together are no noise, and passes that show little."""

import warnings

import numpy as np
import pytest

import refcheck
from refcheck import WeakCheckWarning, inout
from tests.tolerance.arithmetic import Draw, bf16, f16, f32, kernel, serial_sum, through
from tests.tolerance.formulas import layer_norm, softmax

X = Draw(0).normal(64, 256)


@pytest.mark.parametrize(("dtype", "rate"), [(bf16, 0.99), (bf16, 0.995), (f16, 0.9993)])
def test_an_update_that_is_not_made(dtype, rate):
    def decay(w):
        w[:] = w.astype(f32) * f32(rate)

    problem = refcheck.prepare(lambda w: w * rate, (inout(X.astype(dtype)),))
    problem.validate(decay)
    assert not problem.check(lambda w: None)


def test_half_of_a_small_step():
    def step(w, g, rate=0.01):
        w[:] = w.astype(f32) * f32(0.9999) - f32(rate) * g.astype(f32)

    inputs = (
        inout(Draw(0).uniform(9999, dtype=bf16, low=1, high=2)),
        Draw(1).uniform(9999, dtype=bf16, low=-1),
    )
    problem = refcheck.prepare(lambda w, g: w * 0.9999 - 0.01 * g, inputs)
    problem.validate(step)
    assert "of the change that is due" in str(problem.check(lambda w, g: step(w, g, 0.005)))


def test_an_update_too_small_to_store_may_be_lost():
    refcheck.validate(lambda w: None, lambda w: w * 0.9999, (inout(X.astype(bf16)),))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, keep=np.asarray: softmax(keep(x / 3)),
        layer_norm,
        lambda x, keep=np.asarray: keep(x @ x.T),
    ],
)
def test_one_scale_on_all(formula):
    problem = refcheck.prepare(formula, (X.astype(bf16),))
    problem.validate(kernel(lambda x: formula(x, keep=lambda y: through(bf16, y))))
    report = problem.check(kernel(lambda x: formula(x) * f32(1.008)))
    assert "not all of them together: the values are 0." in report.findings[0].message


def test_one_offset_on_all():
    report = refcheck.check(
        kernel(lambda x: x @ x.T + f32(0.12)), lambda x: x @ x.T, (X.astype(bf16),)
    )
    assert "on average" in report.findings[0].message


WEAK = {
    "no finite value": (np.sqrt, np.log, -abs(X)),
    "no element": (np.exp, np.exp, X[:0]),
    "zeros would pass": (np.zeros_like, lambda x: np.maximum(x, 0), -abs(X)),
    "one constant would pass": (np.ones_like, lambda x: np.minimum(x + 9, 1), X),
    "one constant would pass for": (
        kernel(lambda x: x[:, :2048].max(1)),
        lambda x: x.max(1),
        Draw(0).uniform(8, 16384, dtype=bf16, low=0.99),
    ),
}


@pytest.mark.parametrize("words", WEAK)
def test_a_pass_that_shows_little_is_a_python_warning(words):
    implementation, reference, x = WEAK[words]
    with (
        pytest.warns(WeakCheckWarning, match=f"{words}.*; use") as caught,
        np.errstate(all="ignore"),
    ):
        refcheck.validate(implementation, reference, (x,))
    assert caught[0].filename == __file__


def test_an_ordinary_pass_is_quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not refcheck.validate(softmax, softmax, (X,)).warnings
        assert not refcheck.validate(softmax, softmax, (100 * X,)).warnings


def test_values_that_vary_less_than_their_bound():
    def attention(q, k, v):
        return softmax(q @ k.T / 8) @ v

    inputs = [Draw(n).uniform(rows, 64, dtype=bf16) for n, rows in enumerate((64, 2048, 2048))]
    with pytest.warns(WeakCheckWarning, match="both signs"):
        refcheck.validate(kernel(attention), attention, inputs)


@pytest.mark.parametrize("terms", [16, 24, 32])
def test_a_scalar_of_a_few_terms_has_a_wide_accumulator(terms):
    def loss(x, scale=1.0):
        return (x * x).mean() * f32(scale)

    for seed in range(4):
        problem = refcheck.prepare(loss, (Draw(seed).normal(terms, dtype=bf16),))
        problem.validate(kernel(lambda x: through(bf16, x * x).mean()))
        assert not problem.check(kernel(lambda x: loss(x, 1.03)))


def test_one_accumulator_may_lean_on_equal_terms():
    refcheck.validate(serial_sum, np.sum, (np.full(2**20, 0.1, f32),))


def test_a_sum_of_millions_of_varied_terms_may_not_be_percents_off():
    problem = refcheck.prepare(np.sum, (Draw(0).normal(2**21) ** 4,))
    problem.validate(np.sum)
    assert not problem.check(lambda x: x.sum() * f32(0.98))
