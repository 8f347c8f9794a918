"""Layers, losses and transforms of several steps each. Model-labelled."""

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


def varied(formula, inputs, right, wrong):
    """A case whose kernels are `formula` in float32, each with its own options."""
    right, wrong = (
        {name: kernel(partial(formula, **options)) for name, options in side.items()}
        for side in ({"plain": {}, **right}, wrong)
    )
    return Case(formula, inputs, right, wrong)


@CASES.add(f32, f16)
def group_norm(draw, dtype):
    def norm(x, gain, groups=4, eps=1e-5):
        parts = x.reshape(len(x), groups, -1)
        centred = parts - parts.mean(-1, keepdims=True)
        return (centred / np.sqrt(parts.var(-1, keepdims=True) + eps)).reshape(x.shape) * gain

    inputs = draw.normal(4, 16, 32, dtype=dtype, scale=0.05), draw.normal(16, 1, dtype=dtype)
    return varied(norm, inputs, {}, {"two groups": {"groups": 2}, "eps": {"eps": 1e-4}})


@CASES.add()
def windowed_power(draw):
    def power(frames, dtype=f64, period=400):
        window = 0.5 - 0.5 * np.cos(np.arange(400, dtype=dtype) * dtype(2 * np.pi / period))
        return (frames * window) ** 2

    right, wrong = {"float32 window": {"dtype": f32}}, {"symmetric window": {"period": 399}}
    return varied(power, (draw.normal(16, 400),), right, wrong)


@CASES.add()
def box_muller(draw):
    def transform(u, v, turn=2 * np.pi):
        return np.sqrt(-2 * np.log(u)) * np.cos(turn * v)

    inputs = draw.uniform(5000, low=1e-6), draw.uniform(5000)
    return varied(transform, inputs, {}, {"short pi": {"turn": 6.2831}})


@CASES.add()
def cosine_transform(draw):
    def transform(x, dtype=f64, product=np.matmul, half=0.5):
        steps = np.arange(64, dtype=dtype)
        basis = np.cos(np.outer(steps + half, steps) * dtype(np.pi / 64))
        return product(x, basis.astype(x.dtype))

    right = {"float32 angles": {"dtype": f32, "product": stepped_matmul}}
    wrong = {"no half step": {"half": 0}, "tf32": {"product": lambda a, b: tf32(a) @ tf32(b)}}
    return varied(transform, (draw.normal(64, 64),), right, wrong)


@CASES.add(f32, bf16)
def capped_logits(draw, dtype):
    def logits(x, weights, product=np.matmul, cap=30):
        return cap * np.tanh(product(x, weights) / cap)

    inputs = draw.normal(32, 256, dtype=dtype), draw.normal(256, 48, dtype=dtype)
    return varied(logits, inputs, {"serial": {"product": stepped_matmul}}, {"cap": {"cap": 32}})


@CASES.add()
def focal_loss(draw):
    def loss(x, power=2, keep=np.asarray):
        p = keep(sigmoid(x))
        return -0.25 * (1 - p) ** power * np.log(p)

    wrong = {"power": {"power": 2.01}, "float16 odds": {"keep": partial(through, f16)}}
    return varied(loss, (draw.normal(5000, scale=2),), {}, wrong)


@CASES.add(f32, f16)
def mixture_of_experts(draw, dtype):
    def combine(scores, outputs, exp=np.exp, best=2):
        chosen = scores >= np.sort(scores)[:, -best, None]
        return (softmax(np.where(chosen, scores, -np.inf), exp)[..., None] * outputs).sum(1)

    ranks = np.argsort(draw.uniform(64, 8)) / 2 + draw.uniform(64, 8, high=0.25)
    inputs = ranks.astype(dtype), draw.normal(64, 8, 32, dtype=dtype)
    return varied(combine, inputs, {"fast exp": {"exp": fast_exp}}, {"three": {"best": 3}})


@CASES.add()
def alpha_compositing(draw):
    def render(density, colour, total=lambda x: x.sum(-1), own=1):
        light = np.exp(own * density - np.cumsum(density, -1))
        return total(light * -np.expm1(-density) * colour)

    inputs = draw.uniform(128, 96, high=0.1), draw.uniform(128, 96)
    return varied(render, inputs, {"serial": {"total": serial_sum}}, {"inclusive": {"own": 0}})


@CASES.add()
def quaternion_rotation(draw):
    def rotate(q, v, eps=0.0, hand=1):
        q = q / np.sqrt((q * q).sum(-1, keepdims=True) + eps)
        twice = 2 * hand * np.cross(q[:, 1:], v)
        return v + q[:, :1] * twice + hand * np.cross(q[:, 1:], twice)

    wrong = {"left-handed": {"hand": -1}, "eps": {"eps": 1e-4}}
    return varied(rotate, (draw.normal(1000, 4), draw.normal(1000, 3)), {}, wrong)


@CASES.add()
def sinkhorn(draw):
    def balance(cost, total=lambda x: x.sum(-1), rounds=3):
        plan = np.exp(-cost)
        for _ in range(2 * rounds):
            plan = (plan / total(plan)[:, None]).T
        return plan

    right, wrong = {"serial": {"total": serial_sum}}, {"a round short": {"rounds": 2}}
    return varied(balance, (draw.normal(48, 48, scale=2),), right, wrong)


@CASES.add(f32, bf16)
def clipped_gradient(draw, dtype):
    def clip(gradient, total=np.sum, used=None):
        return gradient / np.maximum(np.sqrt(total(gradient[:used] ** 2)), 1)

    wrong = {"last block lost": {"used": -16 if dtype is f32 else -512}}
    inputs = (draw.normal(5000, dtype=dtype),)
    return varied(clip, inputs, {"serial": {"total": serial_sum}}, wrong)
