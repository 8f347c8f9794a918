"""Gradients of PyTorch functions: their values, their form, and which of them are checked."""

import json
from functools import partial

import numpy as np
import pytest

import refcheck
from refcheck import UsageError, check, inout, out, validate
from tests.gradients.layers import (
    F,
    edited,
    fused_norm,
    names,
    norm_gradients,
    norm_inputs,
    randn,
    rms_norm,
    told,
    torch,
)

TYPES = [torch.float32, torch.bfloat16]


def without_last_rows(g, x, weight):
    return norm_gradients(g, x, weight)[0], norm_gradients(g[:-1], x[:-1], weight)[1]


FAULTS = {
    "zeros": (edited(lambda dx, dw: (0 * dx, dw)), "x.grad"),
    "dropped term": (fused_norm(partial(norm_gradients, centring=0)), "x.grad"),
    "3% in x": (edited(lambda dx, dw: (1.03 * dx, dw)), "x.grad"),
    "3% in weight": (edited(lambda dx, dw: (dx, 0.97 * dw)), "weight.grad"),
    "last row": (fused_norm(without_last_rows), "weight.grad"),
    "ignores g": (fused_norm(lambda g, *rest: norm_gradients(g * 0 + 1, *rest)), "x.grad"),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(24, 64), (256, 512), (3, 4096)])
def test_a_right_backward_passes_and_each_fault_names_its_gradient(shape, dtype, device):
    inputs = norm_inputs(*shape, dtype=dtype, device=device)
    problem = refcheck.prepare(rms_norm, inputs)
    report = problem.validate(fused_norm())
    assert (report.kernel, report.warnings) == ("RmsNorm", ())
    assert names(report) == ["result", "x.grad", "weight.grad"]
    for fault, (kernel, gradient) in FAULTS.items():
        found = problem.check(kernel).findings
        assert [(f.kind, f.argument, f.phase) for f in found[:1]] == [
            ("mismatch", gradient, "backward")
        ], fault
        assert len(found) == 1 + (fault == "ignores g")
    assert all(tensor.grad is None for tensor in inputs)


def test_a_float32_weight_gradient_may_come_from_16_bit_activations():
    x, weight = norm_inputs()
    problem = refcheck.prepare(
        lambda x, weight: rms_norm(x, weight).to(x.dtype), (x.bfloat16(), weight)
    )
    problem.validate(fused_norm())
    assert told(problem.check(FAULTS["3% in weight"][0])) == [("mismatch", "weight.grad")]


def test_a_float32_backward_may_not_round_its_incoming_gradient():
    kernel = fused_norm(lambda g, *rest: norm_gradients(g.bfloat16().float(), *rest))
    assert not check(kernel, rms_norm, norm_inputs())


def test_the_option_chooses_the_gradients():
    x, weight = norm_inputs()
    kernel, inputs = FAULTS["3% in weight"][0], (x, weight.detach())
    assert names(validate(kernel, rms_norm, inputs)) == ["result", "x.grad"]
    assert names(validate(kernel, rms_norm, (x, weight), gradients=False)) == ["result"]
    assert names(validate(kernel, rms_norm, (x.detach(), weight.detach()))) == ["result"]
    assert told(check(kernel, rms_norm, inputs, gradients=True)) == [("mismatch", "weight.grad")]


def test_incoming_gradients_are_random_and_the_same_each_time():
    seen = []

    def noting(g, *rest):
        seen.append(g.clone())
        return norm_gradients(g, *rest)

    for _ in range(2):
        validate(fused_norm(noting), rms_norm, norm_inputs(), runs=1)
    assert torch.equal(*seen)
    assert abs(seen[0].mean()) < 0.2 < 0.8 < seen[0].std() < 1.2


def test_a_loss_may_not_take_its_incoming_gradient_for_one():
    def loss(uses_it):
        class Loss(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.square().sum()

            @staticmethod
            def backward(ctx, g):
                return 2 * ctx.saved_tensors[0] * (g if uses_it else 1)

        return Loss.apply

    problem = refcheck.prepare(lambda x: x.square().sum(), (randn(50),))
    problem.validate(loss(True))
    assert told(problem.check(loss(False))) == [("mismatch", "x.grad")]


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda dx, dw: (dx, None), "unwritten", "weight.grad is missing"),
        (lambda dx, dw: (dx, dw[1:]), "shape", "shape (63,) for weight.grad, where (64,)"),
        (lambda dx, dw: (dx, dw.half()), "dtype", "float16 for weight.grad, where float32"),
    ],
)
def test_a_gradient_of_the_wrong_form(change, kind, words):
    report = check(edited(change), rms_norm, norm_inputs())
    assert told(report)[0] == (kind, "weight.grad")
    assert words in report.findings[0].message
    assert {f.argument for f in report.findings} == {"weight.grad"}
    assert report.outputs[1].name == "x.grad" and report.outputs[1].passed


def test_what_autograd_converts_without_loss_passes():
    report = validate(edited(lambda dx, dw: (dx, dw.double())), rms_norm, norm_inputs())
    assert "float64 for weight.grad" in report.warnings[0]
    validate(edited(lambda dx, dw: (dx, dw[None])), rms_norm, norm_inputs())


def test_an_input_that_the_result_does_not_depend_on():
    inputs = norm_inputs()
    assert not validate(lambda x, weight: x.sin(), lambda x, weight: x.sin(), inputs).warnings
    leaking = lambda x, weight: x.sin() + (weight - weight.detach())  # noqa: E731
    assert told(check(leaking, lambda x, weight: x.sin(), inputs)) == [("mismatch", "weight.grad")]


def test_a_backward_that_raises_leaves_the_result_judged():
    def failing(g, x, weight):
        raise IndexError("too far")

    report = check(fused_norm(failing), rms_norm, norm_inputs())
    (found,) = report.findings
    assert found.message == "in the backward pass, the kernel raised IndexError: too far"
    assert found.phase == "backward"
    assert names(report) == ["result"]
    assert "gradients, since the backward" in report.not_checked[0]


def test_a_wrong_result_is_from_the_forward_pass():
    report = check(lambda x: x.sin() + 1, torch.sin, (randn(9),))
    assert [(f.argument, f.phase) for f in report.findings] == [("result", "forward")]
    assert json.loads(report.to_json())["findings"][0]["phase"] == "forward"
    assert told(check(lambda x: x.sin()[1:], torch.sin, (randn(9),))) == [("shape", "result")]


@pytest.mark.parametrize(
    "kernel",
    [lambda x: x.detach().sin(), lambda x: torch.from_numpy(np.sin(x.numpy()))],
    ids=["detached", "through NumPy"],
)
def test_a_result_with_no_graph(kernel):
    report = validate(kernel, torch.sin, (randn(9),))
    assert "gradients, since the kernel's result has no graph" in report.not_checked
    assert told(check(kernel, torch.sin, (randn(9),), gradients=True)) == [("unwritten", "x.grad")]


def test_one_output_with_no_graph():
    def reference(x):
        return x.softmax(1), x.logsumexp(1)

    def kernel(x):
        return x.softmax(1), x.logsumexp(1).detach()

    report = validate(kernel, reference, (randn(5, 9),))
    assert names(report) == ["result[0]", "result[1]", "x.grad"]
    assert "gradients through result[1], which has no graph" in report.not_checked
    assert not check(kernel, reference, (randn(5, 9),), gradients=True)
    validate(reference, kernel, (randn(5, 9),), gradients=True)


@pytest.mark.parametrize(
    ("reference", "options", "words"),
    [
        (np.sin, {"to_numpy": True}, "to_numpy"),
        (lambda x: x.detach().sin(), {}, "the reference's result has no graph"),
        (randn(9).detach().sin(), {}, "stored result"),
    ],
)
def test_a_reference_with_no_gradients(reference, options, words):
    assert words in validate(torch.sin, reference, (randn(9),), **options).not_checked[0]
    with pytest.raises(UsageError, match=f"gradients=True, but .*{words}"):
        check(torch.sin, reference, (randn(9),), gradients=True, **options)


def test_mistaken_calls():
    with pytest.raises(UsageError, match="floating inputs, all PyTorch tensors or all JAX"):
        check(np.sin, np.sin, (np.ones(3),), gradients=True)
    with pytest.raises(UsageError, match="must be True or False"):
        check(torch.sin, torch.sin, (randn(3),), gradients=["x"])
    with pytest.raises(UsageError, match=r"give RmsNorm\.apply"):
        check(fused_norm().__self__, rms_norm, norm_inputs())


def test_the_callers_grad_mode():
    kernel, inputs = FAULTS["zeros"][0], norm_inputs()
    with torch.no_grad():
        assert "grad mode is off" in validate(kernel, rms_norm, inputs).not_checked[0]
        assert not check(kernel, rms_norm, inputs, gradients=True)


def test_a_strategy_for_one_gradient():
    kernel, loose = FAULTS["3% in weight"][0], refcheck.Pointwise(rtol=0.05, atol=1e-4)
    validate(kernel, rms_norm, norm_inputs(), strategy={"weight.grad": loose})
    validate(kernel, rms_norm, norm_inputs(), strategy=[None, None, loose])
    assert not check(kernel, rms_norm, norm_inputs(), strategy=[loose])
    with pytest.raises(UsageError, match=r"names 'w\.grad'"):
        check(kernel, rms_norm, norm_inputs(), strategy={"w.grad": loose})


def test_nested_inputs_and_results_of_several_kinds():
    def function(pair, index, scale):
        return {"picked": pair["a"][index] * pair["b"].sum() * scale, "best": pair["a"].argmax()}

    inputs = {"a": randn(9), "b": randn(3, seed=1)}, torch.tensor([1, 4, 4]), 0.5
    report = validate(function, function, inputs)
    assert names(report)[2:] == ["pair['a'].grad", "pair['b'].grad"]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64, torch.float16])
def test_other_types(dtype):
    problem = refcheck.prepare(lambda x: x * x, (randn(7, 9, dtype=dtype),))
    problem.validate(torch.square)
    assert told(problem.check(lambda x: x * x.detach())) == [("mismatch", "x.grad")]


def test_autocast_covers_the_forward_pass():
    inputs = randn(16, 64), randn(32, 64, seed=1)
    with torch.autocast("cpu", torch.bfloat16):
        problem = refcheck.prepare(F.linear, inputs)
        problem.validate(lambda x, w: F.linear(x, w))
        assert not problem.check(lambda x, w: F.linear(x, w + 0.05 * (w - w.detach())))


@pytest.mark.parametrize("factor", [2, 3])
def test_a_function_that_works_in_place(factor):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, g):
            return factor * g

    for compared in (True, False):
        report = check(Double.apply, lambda x: x.mul_(2), (inout(randn(9), compared=compared),))
        assert told(report) == [("mismatch", "x.grad")] * (factor == 3)
        assert names(report)[1] == "x.grad"


def test_a_marked_output():
    inputs = randn(9), out(9, "float32")
    assert names(validate(lambda x, y: y.copy_(x.sin()), torch.sin, inputs)) == ["y", "x.grad"]
    report = validate(lambda x, y: torch.sin(x, out=y), torch.sin, inputs)
    assert "no graph" in report.not_checked[0]


def test_a_weight_in_a_closure_collects_no_gradient():
    x, weight = norm_inputs()
    validate(lambda x: fused_norm()(x, weight), lambda x: rms_norm(x, weight), (x,))
    assert weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_kernel(reentrant):
    from torch.utils.checkpoint import checkpoint

    def kernel(x, weight):
        return checkpoint(rms_norm, x, weight, use_reentrant=reentrant)

    assert len(validate(kernel, rms_norm, norm_inputs()).outputs) == 3


def operator(name, factor):
    @torch.library.custom_op(f"refcheck_tests::{name}", mutates_args=())
    def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * weight

    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return g * weight, factor * (g * x).sum(0)

    if factor:
        scaled.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
        )
    return scaled


def test_library_operators():
    problem = refcheck.prepare(torch.mul, norm_inputs())
    assert problem.validate(operator("right", 1)).kernel == "refcheck_tests::right"
    wrong = operator("wrong", 1.03)
    for form in (wrong, torch.ops.refcheck_tests.wrong, torch.ops.refcheck_tests.wrong.default):
        assert told(problem.check(form)) == [("mismatch", "weight.grad")]
    assert "no autograd formula" in str(problem.check(operator("forward_only", 0)))


def test_the_page_has_a_picture_of_the_gradient():
    right, wrong = (
        check(k, rms_norm, norm_inputs()) for k in (fused_norm(), FAULTS["last row"][0])
    )
    assert "<svg" not in refcheck.html_page(right)
    assert "<svg" in refcheck.html_page(wrong).split("weight.grad <small>")[1]


def test_float16_lacks_the_range_of_a_bfloat16_gradient():
    kernel = edited(lambda dx, dweight: (dx, dweight.half()))
    report = check(kernel, rms_norm, norm_inputs(dtype=torch.bfloat16))
    assert told(report) == [("dtype", "weight.grad")]
