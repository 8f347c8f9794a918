"""Sines and cosines inside a reference: rounded angles, and the fast intrinsics."""

from functools import partial

import numpy as np
import pytest

import refcheck
from tests.tolerance.arithmetic import Draw, f16, f32, f64, kernel, through
from tests.tolerance.test_references import assert_tells_apart


def fast_wave(angles, function):
    """`__sinf` and `__cosf` work on a fixed-point fraction of a turn."""
    turns = (angles * f32(0.5 / np.pi)).astype(f64) % 1
    return function(np.floor(turns * 2**23) * (2 * np.pi / 2**23)).astype(f32)


def rotate(x, dtype=f64, base=1e4, wave=lambda angles, function: function(angles)):
    rates = np.exp(np.arange(16, dtype=dtype) * dtype(-np.log(base) / 16))
    angles = np.arange(len(x), dtype=dtype)[:, None] * rates
    return x[:, :16] * wave(angles, np.cos) - x[:, 16:] * wave(angles, np.sin)


def rotate_as_complex(x):
    angles = np.outer(np.arange(len(x)), 1e4 ** -(np.arange(16) / 16))
    return ((x[:, :16] + 1j * x[:, 16:]) * np.exp(1j * angles)).real


@pytest.mark.parametrize("reference", [rotate, rotate_as_complex])
@pytest.mark.parametrize("dtype", [f32, f16])
def test_angles_that_the_reference_builds_in_float64(reference, dtype):
    problem = refcheck.prepare(reference, (Draw(0).normal(2048, 32, dtype=dtype),))
    problem.validate(kernel(partial(rotate, dtype=f32)))
    problem.validate(kernel(partial(rotate, dtype=f32, wave=fast_wave)))
    assert not problem.check(kernel(partial(rotate, base=10001)))
    assert not problem.check(kernel(partial(rotate, wave=lambda a, f: f(through(f16, a)))))
    if dtype is f32:
        assert not problem.check(kernel(partial(rotate, wave=lambda a, f: through(f16, f(a)))))


@pytest.mark.parametrize("form", ["methods", "polar"])
@pytest.mark.parametrize("table", ["float32", "float64"])
def test_angles_in_a_torch_reference(form, table):
    torch = pytest.importorskip("torch")

    def reference(x):
        steps = partial(torch.arange, dtype=getattr(torch, table))
        angles = torch.outer(steps(len(x)), 1e4 ** -(steps(16) / 16))
        if form == "methods":
            return x[:, :16] * angles.cos() - x[:, 16:] * torch.sin(angles)
        phases = torch.polar(torch.ones_like(angles), angles)
        return (torch.complex(x[:, :16], x[:, 16:]) * phases).real

    assert_tells_apart(
        lambda x: torch.tensor(rotate(x.numpy(), f32)),
        lambda x: torch.tensor(rotate(x.numpy(), f32, base=10001)),
        reference,
        (torch.tensor(Draw(0).normal(1024, 32)),),
    )


def test_functions_that_the_reference_bound_beforehand():
    def encode(x, dtype=f64, start=0, sine=np.sin):
        angles = np.arange(start, start + len(x), dtype=dtype)
        angles *= 0.3
        return x + sine(angles)

    inputs = (Draw(0).normal(2048),)
    assert_tells_apart(partial(encode, dtype=f32), kernel(partial(encode, start=1)), encode, inputs)


@pytest.mark.parametrize("reference", [lambda x: np.sin(np.array(x)), np.sin])
def test_the_fast_sine_passes_unless_all_angles_are_tiny(reference):
    fast, x = partial(fast_wave, function=np.sin), Draw(0).uniform(5000, low=-3, high=3)
    assert_tells_apart(fast, lambda x: np.sin(x) + f32(1e-5), reference, (x,))
    assert not refcheck.check(fast, reference, (x * f32(1e-4),))
