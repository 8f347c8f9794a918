"""References in each array library and in none, and kernels that use other algorithms."""

import math
import random
import sys
import threading
import warnings
from types import ModuleType

import numba
import numpy as np
import pytest

import refcheck
from tests.tolerance.arithmetic import Draw, bf16, f16, f32, kernel, stepped_matmul, through
from tests.tolerance.formulas import softmax
from tests.tolerance.test_references import A, B, assert_tells_apart, tf32_product

X = Draw(0).normal(4096)


def resized(x, dtype=np.float64):
    at = (np.arange(3000, dtype=dtype) + dtype(0.5)) * dtype(4095 / 3000)
    low = at.astype(int)
    return x[low] + (at - low.astype(dtype)) * (x[low + 1] - x[low])


def online_softmax(x):
    top, total = np.full((len(x), 1), -np.inf, f32), 0
    for block in np.split(x, 64, 1):
        new = np.maximum(top, block.max(1, keepdims=True))
        top, total = new, total * np.exp(top - new) + np.exp(block - new).sum(1, keepdims=True)
    return np.exp(x - top) * (1 / total)


def serial_softmax(x):
    return np.exp(x) / np.cumsum(np.exp(x), 1)[:, -1:]


def adam(p, g, v, real=np.float64, step=7, beta=0.999):
    beta = real(beta)
    v = beta * v + (1 - beta) * g * g
    return p - g / (np.sqrt(v) / np.sqrt(1 - beta**step) + real(1e-8))


def by_fft(x, taps):
    return np.fft.irfft(np.fft.rfft(x, 8192) * np.fft.rfft(taps, 8192))[: len(x) + len(taps) - 1]


ALGORITHMS = {
    "a bias correction": (lambda *x: adam(*x, f32), adam, (X / 50, X[::-1].copy(), X * X)),
    "a folded constant": (lambda v: v / (1 - f32(0.999) ** 2), lambda v: v / (1 - 0.999**2), (X,)),
    "a doubling": (lambda x: x * f32(6) / f32(3), lambda x: 2 * x, (X,)),
    "decimals": (lambda x: np.rint(x * 1000) * f32(0.001), lambda x: np.round(x, 3), (X,)),
    "pow by exp2": (lambda x: np.exp2(f32(2.2) * np.log2(x)), lambda x: x**2.2, (abs(X) ** 3,)),
    "softplus": (lambda x: np.log(1 + np.exp(x)), lambda x: np.logaddexp(0, x), (3 * X,)),
    "a convolution by FFT": (by_fft, np.convolve, (X, X[:64].copy())),
    "exp(x) - 1": (lambda x: np.exp(x) - 1, np.expm1, (X,)),
    "log(1 + x)": (lambda x: np.log(1 + x), np.log1p, (abs(X),)),
    "tanh by exp": (lambda x: 1 - 2 / (np.exp(2 * x) + 1), np.tanh, (X,)),
    "sigmoid by tanh": (lambda x: np.tanh(x / 2) / 2 + 0.5, lambda x: 1 / (1 + np.exp(-x)), (X,)),
    "a constant worked out in float32": (
        lambda g: (f32(1) - f32(0.999)) * g * g,
        lambda g: (1 - 0.999) * g * g,
        (X,),
    ),
    "coordinates in float32": (lambda x: resized(x, f32), resized, (X,)),
    "online softmax": (online_softmax, softmax, (3 * A,)),
    "a serial sum of equal terms": (serial_softmax, softmax, (np.eye(1024, dtype=f32),)),
    "split-K": (lambda a, b: stepped_matmul(a, b, 128), np.matmul, (A, B)),
    "a reciprocal in 16 bits": (
        kernel(lambda x, y: x * through(bf16, 1 / y)),
        np.divide,
        (X.astype(bf16), X[::-1].astype(bf16)),
    ),
    "a short sum in 16 bits": (
        lambda x: np.cumsum(x, 1, dtype=f16)[:, -1],
        lambda x: x.sum(1),
        (A.reshape(-1, 32).astype(f16),),
    ),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_another_algorithm_passes_and_a_percent_does_not(name):
    right, reference, inputs = ALGORITHMS[name]
    scale = inputs[0].dtype.type(1.01 if inputs[0].itemsize == 2 else 1.001)
    assert_tells_apart(right, lambda *x: right(*x) * scale, reference, inputs)


def looped(a, b):
    c = np.zeros((len(a), b.shape[1]))
    for i in range(len(a)):
        for k in range(len(b)):
            c[i] += a[i, k] * b[k]
    return c


def by_scipy(a, b):
    return pytest.importorskip("scipy.linalg").blas.dgemm(1, a, b)


@pytest.mark.parametrize("reference", [numba.njit(looped), looped, by_scipy])
def test_a_reference_that_cannot_be_traced_gets_a_derived_bound(reference):
    report = assert_tells_apart(stepped_matmul, tf32_product, reference, (A[:16], B))
    assert "bound from perturbed inputs" in str(report)
    assert not report.warnings


def test_an_untraced_part_beside_traced_ones():
    special = pytest.importorskip("scipy.special")

    def gelu(x):
        return x * (1 + special.erf(x * x.dtype.type(0.5**0.5))) / 2

    assert_tells_apart(gelu, lambda x: gelu(through(f16, x)), gelu, (3 * X,))


def test_an_untraced_selection_is_exact():
    ndimage = pytest.importorskip("scipy.ndimage")

    def median(x):
        return ndimage.median_filter(x, 3)

    assert_tells_apart(median, lambda x: np.nextafter(median(x), f32(9)), median, (A,))


def waves(x, real=np.float64, start=0):
    return x * np.cos(np.arange(start, start + len(x), dtype=real) * real(0.37))


class Waves:
    def __init__(self):
        self.parts = {"waves": waves}

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        return self.parts["waves"](x)

    @staticmethod
    def apply(x):
        return waves(x)


def importing(x):
    from numpy import arange, cos

    return x * cos(arange(len(x)) * 0.37)


@pytest.mark.parametrize(
    "reference",
    [
        Waves(),
        Waves().forward,
        lambda x: Waves()(x),
        lambda x: Waves.apply(x),
        importing,
        lambda x: x * np.vectorize(math.cos)(np.arange(len(x)) * 0.37),
    ],
)
def test_ways_to_reach_numpy(reference):
    report = assert_tells_apart(
        lambda x: waves(x, f32), lambda x: waves(x, f32, 1), reference, (X,)
    )
    assert "not traced" not in str(report)


def test_a_reference_that_refuses_tracing_without_a_word():
    def reference(x):
        if type(x) is not np.ndarray:
            raise TypeError
        return (x * x).sum(1)

    assert_tells_apart(reference, lambda x: reference(x[:, 1:]), reference, (A,))


@pytest.mark.parametrize("form", ["a loop", "NumPy inputs"])
def test_forms_of_jax_reference(form):
    jax = pytest.importorskip("jax")

    def gelu(x):
        return jax.lax.map(jax.nn.gelu, x) if form == "a loop" else jax.nn.gelu(x)

    x = jax.numpy.asarray(3 * A[:8]) if form == "a loop" else 3 * A[:8]
    report = assert_tells_apart(gelu, lambda x: gelu(x) * 1.0001, gelu, (x,))
    assert "not traced" not in str(report)


def test_a_jax_reference():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def layer(a, b):
        return jax.nn.softmax(jnp.matmul(a, b, precision="highest") / 32)

    inputs = [jax.device_put(x, jax.devices("cpu")[0]) for x in (A, B)]
    for reference in (layer, jax.jit(layer)):
        report = assert_tells_apart(
            layer, lambda a, b: layer(a.astype(f16).astype(f32), b), reference, inputs
        )
        assert "not traced" not in str(report)


def test_a_jax_gradient_in_bfloat16():
    jax = pytest.importorskip("jax")
    gradient = jax.grad(lambda a, b: jax.nn.logsumexp(a @ b / 32, 1).sum())
    inputs = [jax.numpy.asarray(x, bf16) for x in (A, B)]
    assert_tells_apart(gradient, lambda a, b: gradient(a, b) * 1.03, gradient, inputs)


@pytest.mark.gpu
def test_a_cupy_reference():
    cupy = pytest.importorskip("cupy")

    def layer(a, b):
        e = cupy.exp(a @ b / np.float32(32))
        return e / cupy.sum(e, axis=1, keepdims=True)

    report = assert_tells_apart(
        layer,
        lambda a, b: layer(a.astype(f16).astype(f32), b),
        layer,
        [cupy.asarray(x) for x in (A, B)],
    )
    assert "not traced" not in str(report)


def test_the_rest_of_the_process_sees_no_change():
    def state():
        numpy = sys.modules["numpy"]
        return type(numpy), numpy.sin, numpy.matmul, list(warnings.filters), numpy.geterr()

    def reference(a, b):
        other = threading.Thread(target=lambda: seen.append(state()))
        other.start()
        other.join()
        draws.append((np.random.random(), random.random()))
        return np.sin(a @ b)

    seen, draws = [], []
    refcheck.check(tf32_product, lambda a, b: a @ b, (A, B))  # imports may add filters
    before = state()
    assert not refcheck.check(lambda a, b: np.sin(tf32_product(a, b)), reference, (A, B))
    assert type(np) is ModuleType
    assert len(seen) > 8
    assert seen == [before] * len(seen)
    assert all(len(set(column)) == len(draws) for column in zip(*draws, strict=True))


def test_checks_in_threads_do_not_disturb_each_other():
    def outputs(product):
        return refcheck.check(product, lambda a, b: np.matmul(a, b), (A, B)).outputs

    products, found = [stepped_matmul, tf32_product] * 2, {}
    threads = [
        threading.Thread(target=lambda n=n, p=p: found.update({n: outputs(p)}))
        for n, p in enumerate(products)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [found[n] for n in range(4)] == list(map(outputs, products))
