"""Seeded faults of each kind get their hint first, and failures with no structure get none."""

import math
from typing import get_args

import ml_dtypes
import numpy as np
import pytest

import refcheck
from refcheck.report.records import HintKind

KINDS = get_args(HintKind)
TYPES = ("float32", "float32", "float64", "float16", "bfloat16", "int32", "complex64")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw(rng, ranks=(1, 2, 2, 3, 4), types=TYPES):
    rank, name = pick(rng, ranks), pick(rng, types)
    low, high = {1: (40, 5000), 2: (12, 150), 3: (6, 40), 4: (4, 16)}[rank]
    shape = tuple(rng.integers(low, high, rank).tolist())
    size = math.prod(shape)
    values = pick(
        rng,
        [
            lambda: rng.normal(size=size),
            lambda: rng.normal(size=size) * 30,
            lambda: rng.uniform(0.5, 2, size),
            lambda: np.maximum(rng.normal(size=size), 0),
            lambda: np.sin(np.arange(size) * rng.uniform(0.1, 0.4)) + 2,
        ],
    )().reshape(shape)
    if name == "int32":
        values = np.round(values * 100)
    if name == "complex64":
        values = values + 1j * rng.normal(size=shape)
    return values, np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def spoil(rng, expected, mask, dtype):
    scale = abs(expected).max()
    garbage = rng.normal(size=expected.shape) * scale + 3 * scale * pick(rng, (0, 1))
    options = [garbage, 0, expected + scale, expected * 2] + [np.nan] * (dtype.kind != "i")
    return np.where(mask, pick(rng, options), expected)


def edge(rng):
    expected, dtype = draw(rng)
    mask = np.zeros(expected.shape, bool)
    for axis in rng.permutation(mask.ndim)[: pick(rng, (1, 1, 2))]:
        lines, extent = np.moveaxis(mask, axis, 0), mask.shape[axis]
        tile = pick(rng, [t for t in (2, 4, 8, 16, 32, 128) if 2 * t <= extent][-3:])
        width = max(extent % tile or tile // 2, 8 * (mask.ndim == 1))
        side = pick(rng, ("tail", "tail", "head", "both" if extent > 4 * width else "tail"))
        lines[-width:] |= side != "head"
        lines[:width] |= side != "tail"
    return spoil(rng, expected, mask, dtype), expected, dtype


def periodic(rng):
    expected, dtype = draw(rng)
    mask = np.zeros(expected.shape, bool)
    axis = int(np.argmax(mask.shape))
    lines = pick(rng, (mask.reshape(-1), np.moveaxis(mask, axis, 0), np.moveaxis(mask, axis, 0)))
    periods = [
        k for k in (2, 3, 4, 5, 7, 8, 16, 32, 50) if (8 if lines.ndim == 1 else 3) * k <= len(lines)
    ]
    period = pick(rng, periods or [2])
    lines[rng.integers(period) :: period] = True
    return spoil(rng, expected, mask, dtype), expected, dtype


def transposed(rng):
    expected, dtype = draw(rng, (2, 2, 3, 4))
    first, second = rng.permutation(expected.ndim)[:2]
    if rng.random() < 0.5:
        side = range(min(expected.shape[first], expected.shape[second]))
        expected = expected.take(side, first).take(side, second)
    return expected.swapaxes(first, second).reshape(expected.shape), expected, dtype


def shifted(rng):
    expected, dtype = draw(rng)
    axis = int(rng.integers(expected.ndim))
    step = int(rng.integers(1, max(2, expected.shape[axis] // pick(rng, (3, 20))))) * pick(
        rng, (1, -1)
    )
    actual = np.roll(expected, step, pick(rng, (axis, axis, axis, None)))
    if rng.random() < 0.5:
        actual = np.roll(expected, step, axis)
        np.moveaxis(actual, axis, 0)[slice(step) if step > 0 else slice(step, None)] = 0
    return actual, expected, dtype


def scaled(rng):
    expected, dtype = draw(rng)
    factor = pick(rng, (-1, 2, 0.5, 0.125, 8, 80**-0.5, math.log(2), 1.1, rng.uniform(1.2, 9)))
    return expected * factor, expected, dtype


def offset(rng):
    expected, dtype = draw(rng)
    step = pick(rng, (1, -1, 0.2, -5)) * rng.uniform(0.5, 1) * abs(expected).mean()
    return expected + step, expected, dtype


def narrowed(values, name):
    if name == "tf32":
        return (values.astype("f4").view("u4") & 0xFFFFE000).view("f4").astype("f8")
    return values.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name).astype("f8")


def precision(rng):
    name = pick(rng, ("float16", "bfloat16", "tf32"))
    expected, dtype = draw(rng, types=("float32", "float64"))
    style = pick(rng, ("output", "product", "elementwise"))
    if style == "output":
        return narrowed(expected, name), expected, dtype
    if style == "elementwise":
        return np.tanh(narrowed(expected, name) / 40) * 50, np.tanh(expected / 40) * 50, dtype
    m, k, n = rng.integers(8, 100, 3)
    sample = pick(rng, (rng.normal, rng.normal, rng.uniform))
    a, b = sample(size=(m, k)), sample(size=(k, n))
    return narrowed(a, name) @ narrowed(b, name), a @ b, dtype


def overflow(rng):
    x = rng.normal(size=draw(rng)[0].shape)
    style = pick(rng, ("float16", "through float16", "exp", "softplus", "softmax", "integer"))
    if style == "integer":
        expected = np.round(x * 30000)
        return expected.astype("i8").astype("i2"), expected, np.dtype("i4")
    if style.endswith("float16"):
        dtype = np.dtype("f2" if style == "float16" else "f4")
        return (x * 5e4).astype("f2"), x * 5e4, dtype
    x *= 70
    powers = np.exp(x.astype("f4"))
    if style == "exp":
        return np.where(np.isinf(powers), np.inf, np.exp(x)), np.exp(x), np.dtype("f4")
    if style == "softplus":
        return np.log1p(powers), np.logaddexp(0, x), np.dtype("f4")
    exact = np.exp(x - x.max(-1, keepdims=True))
    actual = powers / powers.sum(-1, keepdims=True)
    return actual, exact / exact.sum(-1, keepdims=True), np.dtype("f4")


def constant(rng):
    expected, dtype = draw(rng)
    value = pick(rng, (0, 1, expected.mean(), expected.flat[0]))
    return np.full_like(expected, value), expected, dtype


def unstructured(rng):
    expected, dtype = draw(rng)
    style = pick(rng, ("few", "sparse", "dense", "noise", "blocks", "shuffled"))
    if style == "noise":
        noise = rng.normal(size=expected.shape) * expected.std() * rng.uniform(0.1, 2)
        return expected + noise, expected, dtype
    if style == "shuffled":
        return rng.permutation(expected.ravel()).reshape(expected.shape), expected, dtype
    share = {"sparse": rng.uniform(0.005, 0.1), "dense": rng.uniform(0.3, 0.95)}.get(style, 0)
    mask = rng.random(expected.shape) < share
    mask.flat[rng.integers(mask.size, size=rng.integers(1, 6) * (style != "blocks"))] = True
    for _ in range(rng.integers(1, 4) * (style == "blocks")):
        widths = [rng.integers(1, extent // 3 + 1) for extent in mask.shape]
        starts = [rng.integers(n - w + 1) for n, w in zip(mask.shape, widths, strict=True)]
        mask[tuple(slice(s, s + w) for s, w in zip(starts, widths, strict=True))] = True
    return spoil(rng, expected, mask, dtype), expected, dtype


def failure(plant, rng):
    """A report of `plant`'s fault, on top of rounding noise."""
    while True:
        with np.errstate(all="ignore"):
            actual, expected, dtype = plant(rng)
            if dtype.kind == "i":
                actual, expected = np.round(actual), expected.astype("i8")
            elif plant not in (precision, constant):
                roundoff = float(ml_dtypes.finfo(dtype).eps) / 2
                actual = actual * (1 + roundoff * rng.uniform(-1, 1, actual.shape))
            report = refcheck.compare(actual.astype(dtype), expected)
        if not report:
            return report


def planted(seed, count):
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        yield kind, failure(globals()[kind], np.random.default_rng([seed, number]))


def unplanted(seed, count):
    for number in range(count):
        yield failure(unstructured, np.random.default_rng([seed, number, 1]))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_first_hint_names_the_planted_fault(seed):
    firsts = [(kind, [hint.kind for hint in r.hints[:1]]) for kind, r in planted(seed, 200)]
    missed = [(kind, first) for kind, first in firsts if first != [kind]]
    assert len(missed) <= 10, missed


@pytest.mark.parametrize("seed", SEEDS)
def test_failures_with_no_structure_get_no_hint(seed):
    hinted = [report.hints for report in unplanted(seed, 200) if report.hints]
    assert len(hinted) <= 4, hinted
