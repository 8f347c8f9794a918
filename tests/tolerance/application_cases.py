"""Operations from signal processing, simulation and learning. Model-labelled."""

from functools import partial

import numpy as np

from tests.tolerance.arithmetic import (
    Case,
    Catalogue,
    bf16,
    f16,
    f32,
    f64,
    fast_exp,
    kernel,
    serial_sum,
    stepped_matmul,
    tf32,
    through,
)
from tests.tolerance.formulas import sigmoid, softmax

CASES = Catalogue()


@CASES.add(f32, f16)
def fir_filter(draw, dtype):
    def apply(signal, taps):
        return np.convolve(signal, taps, "valid")

    def tap_by_tap(signal, taps):
        return serial_sum(np.lib.stride_tricks.sliding_window_view(signal, 63) * taps[::-1])

    return Case(
        apply,
        (draw.normal(4096, dtype=dtype), draw.uniform(63, dtype=dtype, low=0.1)),
        {"tap by tap": kernel(tap_by_tap)},
        {"last tap lost": kernel(lambda x, taps: apply(x[1:], taps[:-1]))},
    )


@CASES.add()
def heat_step(draw):
    def step(u, rate):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u[1:-1, 1:-1] + rate * (around - 4 * u[1:-1, 1:-1])

    def by_weights(u, rate):
        around = (u[:-2, 1:-1] + u[1:-1, 2:]) * rate + (u[2:, 1:-1] + u[1:-1, :-2]) * rate
        return around + (1 - 4 * rate) * u[1:-1, 1:-1]

    return Case(
        step,
        (draw.normal(96, 96, mean=300), 0.2),
        {"plain": kernel(step), "weights": kernel(by_weights)},
        {"rate off by 1%": kernel(lambda u, rate: step(u, rate * 1.01))},
    )


@CASES.add(f32, f64)
def gravity(draw, dtype):
    def pull(places, masses, softening=1e-3, total=np.sum):
        offsets = places - places[:, None]
        squares = (offsets * offsets).sum(-1, keepdims=True) + softening
        return total(masses[:, None] * offsets / (squares * np.sqrt(squares)), 1)

    return Case(
        pull,
        (draw.normal(96, 3, dtype=dtype), draw.uniform(96, dtype=dtype)),
        {"serial": partial(pull, total=serial_sum)},
        {"softening": partial(pull, softening=1.1e-3)},
    )


@CASES.add(f32, bf16)
def lstm_cell(draw, dtype):
    def cell(x, weights, state, keep=lambda gates: gates, forget_bias=0):
        enter, forget, show, new = np.split(keep(x @ weights), 4, axis=1)
        state = sigmoid(forget + forget_bias) * state + sigmoid(enter) * np.tanh(new)
        return sigmoid(show) * np.tanh(state)

    weights = draw.normal(64, 128, dtype=dtype, scale=0.125)
    return Case(
        cell,
        (draw.normal(48, 64, dtype=dtype), weights, draw.normal(48, 32, dtype=dtype)),
        {"stored gates": kernel(partial(cell, keep=partial(through, dtype)))},
        {"forget bias": kernel(partial(cell, forget_bias=0.25))},
    )


@CASES.add()
def horner(draw):
    def by_powers(coefficients, x):
        return serial_sum(coefficients[::-1] * x[:, None] ** np.arange(12, dtype=f32))

    return Case(
        np.polyval,
        (draw.normal(12), draw.uniform(8192, low=-1.5, high=1.5)),
        {"horner": kernel(np.polyval), "powers": kernel(by_powers)},
        {"float16 coefficients": kernel(lambda c, x: np.polyval(through(f16, c), x))},
    )


@CASES.add(f32, f16)
def correlation(draw, dtype):
    def pearson(x, y, total=lambda terms: terms.sum(-1), centre=True):
        x, y = x - x.mean(-1, keepdims=True), y - centre * y.mean(-1, keepdims=True)
        return total(x * y) / np.sqrt(total(x * x) * total(y * y))

    return Case(
        pearson,
        (draw.normal(64, 512, dtype=dtype), draw.normal(64, 512, dtype=dtype, mean=0.5)),
        {"serial": kernel(partial(pearson, total=serial_sum))},
        {"one side uncentred": kernel(partial(pearson, centre=False))},
    )


@CASES.add()
def mean_kl_divergence(draw):
    def divergence(a, b, exp=np.exp):
        p, q = softmax(a, exp), softmax(b, exp)
        return (p * np.log(p / q)).sum(-1)

    return Case(
        lambda a, b: divergence(a, b).mean(),
        (draw.normal(32, 128), draw.normal(32, 128)),
        {"atomics": kernel(lambda a, b: serial_sum(divergence(a, b, fast_exp)) / 32)},
        {"last row lost": kernel(lambda a, b: divergence(a, b)[:-1].sum() / 32)},
    )


@CASES.add(f32, f16)
def sparse_matrix_times_vector(draw, dtype):
    def product(values, rows, columns, x, accumulator=None):
        y = np.zeros(128, accumulator or x.dtype)
        np.add.at(y, rows, (values * x[columns]).astype(y.dtype))
        return y

    rows, columns = draw.integers(16384, high=128), draw.integers(16384, high=512)
    return Case(
        product,
        (draw.normal(16384, dtype=dtype), rows, columns, draw.normal(512, dtype=dtype)),
        {"reversed": kernel(lambda v, r, c, x: product(v[::-1], r[::-1], c[::-1], x))},
        {"float16 atomics": kernel(partial(product, accumulator=f16))},
    )


@CASES.add(f32, bf16)
def linear_attention(draw, dtype):
    def attend(q, k, v, diagonal=0):
        return np.tril(q @ k.T, diagonal) @ v

    def recurrent(q, k, v):
        return np.einsum("td,tde->te", q, np.cumsum(k[:, :, None] * v[:, None], 0))

    return Case(
        attend,
        tuple(draw.normal(96, 16, dtype=dtype) for _ in range(3)),
        {"quadratic": kernel(attend), "recurrent": kernel(recurrent)},
        {"blind to itself": kernel(partial(attend, diagonal=-1))},
    )


@CASES.add()
def covariance(draw):
    def by_centring(x, product=np.matmul):
        x = x - x.mean(0)
        return product(x.T, x) / (len(x) - 1)

    def by_moments(x):
        return (x.T @ x - np.outer(x.sum(0), x.mean(0))) / (len(x) - 1)

    return Case(
        by_centring,
        (draw.normal(256, 24, mean=200),),
        {"serial": kernel(partial(by_centring, product=stepped_matmul))},
        {"moments": kernel(by_moments)},
    )


@CASES.add()
def boxes_that_overlap(draw):
    def overlapping(boxes, margin=0, divide=True):
        low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
        sides = np.minimum(high, high[:, None]) - np.maximum(low, low[:, None]) + margin
        shared, areas = np.maximum(sides, 0).prod(-1), boxes[:, 2:].prod(-1)
        union = areas + areas[:, None] - shared
        return shared / union > 0.3 if divide else shared > 0.3 * union

    return Case(
        overlapping,
        (draw.integers(128, 4, low=1, high=12).astype(f32),),
        {"divides": overlapping, "multiplies": partial(overlapping, divide=False)},
        {"sides too long": partial(overlapping, margin=0.25)},
    )


@CASES.add()
def frequency_response(draw):
    def response(gains, signal):
        return np.fft.ifft(np.fft.fft(signal) * gains)

    def rounded_gains(gains, signal):
        return response(tf32(gains.view(f32)).view(np.complex64), signal)

    inputs = tuple(draw.normal(*shape).view(np.complex64) for shape in ((512,), (8, 512)))
    return Case(response, inputs, {"single": response}, {"tf32 gains": rounded_gains})
