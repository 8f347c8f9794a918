"""Gradients of JAX functions."""

import numpy as np
import pytest

import refcheck

jax = pytest.importorskip("jax")
jnp = jax.numpy


def gated(x, gate):
    return x * jnp.tanh(gate)


def fused(change=lambda *gradients: gradients):
    @jax.custom_vjp
    def fused_gate(x, gate):
        return gated(x, gate)

    def backward(saved, g):
        x, gate, g = (array.astype("float32") for array in (*saved, g))
        gradients = g * jnp.tanh(gate), (g * x).sum(0) / jnp.cosh(gate) ** 2
        return change(*(gradient.astype(saved[0].dtype) for gradient in gradients))

    fused_gate.defvjp(lambda *given: (gated(*given), given), backward)
    return fused_gate


def inputs(dtype="float32"):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in ((16, 48), 48)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_custom_vjp(dtype):
    problem = refcheck.prepare(gated, inputs(dtype), gradients=True)
    for kernel in (fused(), jax.jit(fused())):
        report = problem.validate(kernel)
        assert [output.name for output in report.outputs] == ["result", "x.grad", "gate.grad"]
        assert not report.warnings
    (found,) = problem.check(fused(lambda dx, dgate: (dx, 1.03 * dgate))).findings
    assert (found.kind, found.argument, found.phase) == ("mismatch", "gate.grad", "backward")


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda dx, dgate: (dx, None), "mismatch"),
        (lambda dx, dgate: (dx, dgate[1:]), "shape"),
        (lambda dx, dgate: (dx, dgate.astype("bfloat16")), "dtype"),
    ],
)
def test_a_gradient_of_the_wrong_form(change, kind):
    found = refcheck.check(fused(change), gated, inputs(), gradients=True).findings[0]
    assert (found.kind, found.argument) == (kind, "gate.grad")


def test_by_default_the_report_says_that_the_rule_is_left_out():
    report = refcheck.validate(fused(lambda dx, dgate: (dx, None)), gated, inputs())
    assert "gradients=True" in report.not_checked[0]


def test_several_outputs_of_a_pytree():
    def layer(weights, x):
        y = jnp.tanh(x * weights["scale"])
        return {"y": y, "loss": (y * y).sum(), "best": y.argmax()}

    x, scale = inputs()
    report = refcheck.validate(layer, layer, ({"scale": scale}, x), gradients=True)
    assert [output.name for output in report.outputs][3:] == ["weights['scale'].grad", "x.grad"]


def test_both_passes_are_timed():
    problem = refcheck.prepare(gated, inputs(), gradients=True)
    assert problem.benchmark(fused(), runs=2, warmups=0).backward > 0
