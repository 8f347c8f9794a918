"""Results of honest rounding and of small bugs, each as (actual, expected) in float64."""

import math
from functools import partial

import ml_dtypes
import numpy as np

erf = np.vectorize(math.erf)


def narrowed(values, name):
    if name.endswith("tf32"):
        bits = values.astype("f4").view("u4") + np.uint32(0x1000 * (name == "tf32"))
        return (bits & 0xFFFFE000).view("f4").astype("f8")
    return values.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name).astype("f8")


def operands(rng, side, depth, inputs):
    draw = getattr(rng, inputs)
    return narrowed(draw(size=(side, depth)), "f4"), narrowed(draw(size=(depth, side)), "f4")


def product(rng, side, name, inputs, depth=256, then=lambda y: y):
    a, b = operands(rng, side, depth, inputs)
    return then(narrowed(a, name) @ narrowed(b, name)), then(a @ b)


def running_sum(rng, side, name, inputs):
    a, b = operands(rng, side, 256, inputs)
    total = np.zeros((side, side))
    for column, row in zip(a.T, b, strict=True):
        total = narrowed(total + np.outer(column, row), name)
    return total, a @ b


def gelu(x):
    c = x.dtype.type
    return c(0.5) * x * (c(1) + np.tanh(c(0.7978845608) * (x + c(0.044715) * x * x * x)))


def half_gelu(rng, side, spread):
    x = rng.normal(size=(side, side)) * spread
    return gelu(x.astype("f2")).astype("f8"), gelu(x)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def single(rng, side, function):
    x = rng.normal(size=(side, side)).astype("f4")
    return function(x).astype("f8"), function(x.astype("f8"))


def attention(rng, side, mask=0):
    q, k, v = rng.normal(size=(3, 2 * side, 32))
    weights = softmax(q @ k.T / 32**0.5 - mask * (1 - np.tri(2 * side)))
    return narrowed(weights, "f2") @ v, weights @ v


def chopped_attention(rng, side):
    inputs = rng.normal(size=(3, 2 * side, 32))
    q, k, v = np.stack([narrowed(inputs, "chopped tf32"), inputs], 1)
    return tuple(softmax(q @ k.swapaxes(1, 2) / 32**0.5) @ v)


def dropped_term(rng, side, depth, inputs):
    a, b = operands(rng, side, depth, inputs)
    return narrowed(a[:, :-1] @ b[:-1], "f4"), a @ b


def short_row_sum(rng, side):
    x = rng.uniform(size=(4 * side, 4096))
    return narrowed(x[:, 1:].sum(-1), "f4"), x.sum(-1)


def norm(x, epsilon=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def dropped_mean(rng, side, width, name):
    x, g = rng.normal(size=(2, side, width))
    g = g * rng.normal(size=width)
    return narrowed(g, name), g - norm(x) * (g * norm(x)).mean(-1, keepdims=True)


def wrong_epsilon(rng, side, epsilon):
    x = rng.normal(size=(side, 256))
    return narrowed(norm(x, epsilon), "f4"), norm(x)


def formula(rng, side, wrong, right=lambda x: x, name="f4", inputs="normal"):
    x = getattr(rng, inputs)(size=(side, side))
    return narrowed(wrong(x), name), right(x)


def confined(rng, side, place, name):
    expected = rng.normal(size=(side, side))
    actual = narrowed(expected, name)
    actual[place] += (
        0.02 * (2 + rng.random(actual[place].shape)) * (-1) ** np.arange(side)[place[1]]
    )
    return actual, expected


INPUTS = ("normal", "uniform")
ROUNDING = {
    **{
        f"{name} operands, {inputs}, depth {depth}": partial(
            product, name=name, inputs=inputs, depth=depth
        )
        for name in ("tf32", "chopped tf32", "float16", "bfloat16")
        for inputs in INPUTS
        for depth in (32, 2048)
    },
    **{
        f"{name} operands, then ReLU": partial(
            product, name=name, inputs="normal", then=partial(np.maximum, 0)
        )
        for name in ("chopped tf32", "bfloat16")
    },
    **{
        f"{name} running sum, {inputs}": partial(running_sum, name=name, inputs=inputs)
        for name in ("float16", "bfloat16", "float32")
        for inputs in INPUTS
    },
    **{f"float16 GELU of spread {s}": partial(half_gelu, spread=s) for s in (1, 3)},
    **{
        f"float32 {f.__name__}": partial(single, function=f)
        for f in (np.exp, np.tanh, gelu, softmax, norm)
    },
    "attention": attention,
    "attention, chopped tf32": chopped_attention,
    "causal attention": partial(attention, mask=1e9),
}
BUGS = {
    **{
        f"dropped term, {inputs}, depth {depth}": partial(dropped_term, depth=depth, inputs=inputs)
        for inputs in INPUTS
        for depth in (16, 512, 16384)
    },
    **{
        f"dropped mean, {name}, width {width}": partial(dropped_mean, width=width, name=name)
        for name in ("bfloat16", "float32")
        for width in (256, 4096)
    },
    "dropped term of a row sum": short_row_sum,
    **{f"epsilon {e}": partial(wrong_epsilon, epsilon=e) for e in (0, 1e-5, 1e-3)},
    **{
        f"times {factor}, {name}, {inputs}": partial(
            formula, wrong=partial(np.multiply, factor), name=name, inputs=inputs
        )
        for factor, name in ((0.9993, "f4"), (1.001, "f4"), (0.98, "bfloat16"), (1.01, "bfloat16"))
        for inputs in INPUTS
    },
    "offset": partial(formula, wrong=lambda x: x - 1e-3),
    "offset in bfloat16": partial(formula, wrong=lambda x: x + 0.01, name="bfloat16"),
    "another GELU": partial(formula, wrong=gelu, right=lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    "a short series": partial(
        formula, wrong=lambda x: x - x**3 / 6 + x**5 / 120, right=np.sin, inputs="uniform"
    ),
    "constant": partial(formula, wrong=lambda x: np.full_like(x, 0.5), inputs="uniform"),
    "zeros": partial(formula, wrong=np.zeros_like),
    **{
        f"{words}, {name}": partial(confined, place=place, name=name)
        for words, place in (("three elements", np.s_[5, 3:6]), ("two rows", np.s_[5:7, :]))
        for name in ("f2", "f4", "f8")
    },
}
