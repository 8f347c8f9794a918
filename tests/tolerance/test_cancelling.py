"""Results that are mostly or wholly cancellation, and constants that a long run amplifies."""

from functools import partial

import numpy as np
import pytest

import refcheck
from tests.tolerance.arithmetic import Draw, bf16, f32, kernel, serial_sum, through
from tests.tolerance.formulas import softmax
from tests.tolerance.test_references import assert_tells_apart


def query_gradient(q, k, v, upstream, from_output=False, first=0.0):
    weights = softmax(np.where(np.tri(len(q), dtype=bool), q @ k.T / 8, -np.inf))
    pulled = upstream @ v.T
    mean = (upstream * (weights @ v) if from_output else weights * pulled).sum(-1)
    gradient = (weights * (pulled - mean[:, None])) @ k / 8
    gradient[0] += first
    return gradient


@pytest.mark.parametrize(("dtype", "length"), [(f32, 16), (f32, 256), (bf16, 64)])
def test_noise_where_a_sum_is_taken_from_itself(dtype, length):
    assert_tells_apart(
        kernel(partial(query_gradient, from_output=True)),
        kernel(partial(query_gradient, first=1e-3)),
        query_gradient,
        tuple(Draw(seed).normal(length, 64, dtype=dtype) for seed in range(4)),
    )


@pytest.mark.parametrize("reference", [np.matmul, lambda a, b: np.tril(a @ b)])
def test_masks_and_products_of_zeros_stay_exact(reference):
    a, b = Draw(0).normal(32, 64), Draw(1).normal(64, 32)
    a[3] = 0
    assert not refcheck.check(lambda a, b: reference(a, b) + f32(1e-9), reference, (a, b))


def test_a_result_far_below_its_inputs_gets_the_wide_bound_and_its_warning():
    def centre(x):
        return x - x.mean()

    report = refcheck.check(centre, centre, (Draw(0).normal(5000, mean=1e6, scale=0.3),))
    assert "so wide that this check means little" in report.warnings[0]


def test_a_fused_product_need_not_cancel_exactly():
    x = Draw(0).normal(1000)
    assert_tells_apart(
        lambda x, y: (x.astype(float) * x - y * y).astype(f32),
        lambda x, y: x * x - y * y * f32(1.0001),
        lambda x, y: x * x - y * y,
        (x, x.copy()),
    )


def test_a_decay_rate_that_is_a_constant_of_the_reference():
    def average(x, rate=0.999):
        states = [0 * x[0]]
        for row in x:
            states.append(rate * states[-1] + (1 - rate) * row)
        return np.stack(states[1:])

    inputs = (Draw(0).normal(1024, 16, mean=1),)
    assert_tells_apart(average, partial(average, rate=0.998999), average, inputs)


def test_a_function_that_hands_back_a_stored_result_falls_back():
    x = Draw(0).normal(64, 200)
    stored = x.astype(float).sum(-1)
    report = assert_tells_apart(serial_sum, lambda x: x[:, 1:].sum(-1), lambda _: stored, (x,))
    assert "same result whatever its inputs" in report.warnings[0]


@pytest.mark.parametrize("words", [3, 1000])
@pytest.mark.parametrize("lead", [8, 12, 17, 23, 29])
def test_a_lone_tiny_element_under_a_constant_that_the_reference_keeps_in_float64(lead, words):
    def log_softmax(x):
        x = x - x.max(1, keepdims=True)
        return x - np.log(np.exp(x).sum(1, keepdims=True))

    x = Draw(lead).normal(15, words, scale=3)
    x[3, 2] = x[3].max() + lead
    assert_tells_apart(
        log_softmax,
        lambda x: log_softmax(x) + f32(2e-5),
        lambda x: log_softmax(x.astype("f8")),
        (x,),
    )


def test_only_an_exponential_takes_a_shift_as_a_share_of_itself():
    def spread(x, scale=1.0):
        return ((x - x.min(-1, keepdims=True)) ** 3).sum(-1) * scale

    x = Draw(0).normal(4, 8) * f32(1e6)
    assert_tells_apart(kernel(spread), kernel(partial(spread, scale=1.001)), spread, (x,))


def test_a_small_constant_is_no_difference():
    def averaged(x, count=1_000_000):
        return x * (1 / count)

    wrong = kernel(partial(averaged, count=999_900))
    assert_tells_apart(kernel(averaged), wrong, averaged, (Draw(0).normal(100),))


def test_the_sign_of_terms_that_cancel_may_be_zero():
    def lion(weight, gradient, momentum, keep=np.asarray, rate=0.9):
        return weight - 0.01 * np.sign(keep(rate * momentum) + keep((1 - rate) * gradient))

    assert_tells_apart(
        kernel(partial(lion, keep=partial(through, bf16))),
        kernel(partial(lion, rate=0.91)),
        lion,
        tuple(Draw(n).normal(20_000, dtype=bf16, scale=s) for n, s in enumerate((0.02, 1, 0.1))),
    )


@pytest.mark.parametrize(
    "around",
    [lambda x, level: np.sign(x) * level, lambda x, level: np.sign(x) + level],
    ids=["times", "plus"],
)
def test_a_sign_gives_no_other_step_a_midpoint(around):
    def quantised(x):
        return around(x, np.floor(abs(x) * 1.7))

    def halfway(x):
        scaled = abs(x) * 1.7
        is_at_edge = abs(scaled - scaled.round()) < scaled * 2.0**-10
        return around(x, np.where(is_at_edge, scaled.round() - 0.5, np.floor(scaled)))

    x = Draw(0).normal(20_000, dtype=bf16)
    assert_tells_apart(kernel(quantised), kernel(halfway), quantised, (x,))


def test_only_the_sign_that_is_at_its_edge_may_be_zero():
    def votes(a, b, keep=np.asarray):
        return np.sign(keep(0.7 * a) + keep(0.4 * b)) + 4 * np.sign(b)

    inputs = tuple(Draw(n).normal(20_000, dtype=bf16) for n in range(2))
    right = kernel(partial(votes, keep=partial(through, bf16)))
    assert (right(*inputs) % 2 == 0).any()
    assert_tells_apart(right, lambda a, b: right(a, b) * (right(a, b) % 2), votes, inputs)


@pytest.mark.parametrize(("dtype", "rate"), [(f32, 0.99), (np.float16, 0.99), (bf16, 0.9)])
@pytest.mark.parametrize("finish", [np.positive, np.sign])
def test_a_weighted_mean_from_its_far_end(dtype, rate, finish):
    def interpolated(m, g, rate=rate):
        return finish(through(dtype, m - g) * f32(rate) + g)

    assert_tells_apart(
        kernel(interpolated),
        kernel(partial(interpolated, rate=rate - (1 - rate) / 4)),
        lambda m, g: finish(rate * m + (1 - rate) * g),
        tuple(Draw(n).normal(20_000, dtype=dtype, scale=s) for n, s in enumerate((0.1, 1))),
    )


def test_a_slow_float32_mean_may_not_read_its_update_in_16_bits():
    def mean(m, g):
        return 0.999 * m + 0.001 * g

    inputs = tuple(Draw(n).normal(2000, scale=s) for n, s in enumerate((0.001, 1)))
    narrowing = kernel(lambda m, g: mean(m, through(np.float16, g)))
    assert_tells_apart(kernel(mean), narrowing, mean, inputs)


def test_a_weighted_mean_may_not_lose_its_lighter_term():
    def mean(m, g):
        return 0.99 * m + 0.01 * g

    inputs = tuple(Draw(n).normal(2000, dtype=bf16, scale=s) for n, s in enumerate((0.1, 1)))
    lossy = kernel(lambda m, g: through(bf16, m - g) * 0.99 + g)
    assert_tells_apart(kernel(mean), lossy, mean, inputs)
