"""What training sends into a backward pass, and what that pass may do to memory."""

import pytest

import refcheck
from refcheck import check, validate
from tests.gradients.layers import (
    fused_norm,
    norm_gradients,
    norm_inputs,
    randn,
    rms_norm,
    told,
    torch,
)


def reading(strides):
    """A backward that takes these strides for its incoming gradient's."""
    return fused_norm(lambda g, *rest: norm_gradients(g.as_strided(g.shape, strides(g)), *rest))


@pytest.mark.parametrize(
    ("strides", "words"),
    [
        (lambda g: (64, 1), "a transposed incoming gradient"),
        (lambda g: (64, 1) if g.stride(1) == 1 else g.stride(), "gradient that has gaps"),
        (lambda g: g.stride() if any(g.stride()) else (64, 1), "a broadcast incoming gradient"),
        (lambda g: (g.stride(0) or 64 * g.stride(1), g.stride(1)), "repeats one row"),
    ],
)
def test_a_backward_that_assumes_a_layout(strides, words, device):
    report = check(reading(strides), rms_norm, norm_inputs(device=device))
    assert told(report) == [("mismatch", "x.grad"), ("mismatch", "weight.grad")]
    assert words in report.findings[0].message
    assert [output.passed for output in report.outputs] == [True, False, False]


def test_one_run_leaves_the_other_passes_out():
    report = validate(reading(lambda g: (64, 1)), rms_norm, norm_inputs(), runs=1)
    assert "other forms of the backward pass" in report.not_checked[0]


def test_layouts_are_left_out_only_if_all_of_the_backward_pass_is_pytorch_s():
    assert "other layouts" in validate(rms_norm, rms_norm, norm_inputs()).not_checked[0]
    dense = reading(lambda g: (64, 1))
    assert not check(lambda x, weight: dense(x, weight) + 0, rms_norm, norm_inputs())


def test_a_layout_that_is_refused_in_words_is_a_warning_and_a_failed_view_is_a_crash():
    def asserting(g, *rest):
        assert g.is_contiguous()
        return norm_gradients(g, *rest)

    (warning,) = validate(fused_norm(asserting), rms_norm, norm_inputs()).warnings
    assert "refuses an incoming gradient that is not contiguous" in warning
    viewing = fused_norm(lambda g, *rest: norm_gradients(g.view(-1).view(g.shape), *rest))
    assert told(check(viewing, rms_norm, norm_inputs())) == [("crash", None)]


def test_sums_in_another_order_for_another_layout_pass():
    def backward(g, x, weight):
        if g.is_contiguous():
            return norm_gradients(g, x, weight)
        dx, dweight = norm_gradients(g.flip(0), x.flip(0), weight)
        return dx.flip(0), dweight

    validate(fused_norm(backward), rms_norm, norm_inputs(256))


def test_a_backward_that_asks_about_the_wrong_input():
    def backward(g, x, weight):
        return norm_gradients(g, x, weight) if backward.ctx.needs_input_grad[0] else (None, None)

    report = check(fused_norm(backward), rms_norm, norm_inputs())
    assert told(report) == [("unwritten", "weight.grad")]
    assert "with only weight requiring a gradient" in report.findings[0].message


def test_a_launcher_that_drops_the_graph_unless_x_requires_a_gradient():
    def kernel(x, weight):
        with torch.set_grad_enabled(x.requires_grad):
            return rms_norm(x, weight)

    assert told(check(kernel, rms_norm, norm_inputs())) == [("unwritten", "weight.grad")]


@pytest.mark.parametrize(
    ("backward", "found"),
    [
        (lambda a, b: (0 if a is None else 2 * a) + (0 if b is None else 3 * b), []),
        (lambda a, b: 2 * a + 3 * b, [("crash", None)]),
        (lambda a, b: None if a is None or b is None else 2 * a + 3 * b, [("unwritten", "x.grad")]),
    ],
)
def test_an_unused_output(backward, found):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, a, b):
            return backward(a, b)

    report = check(Both.apply, lambda x: (2 * x, 3 * x), (randn(9),))
    assert told(report) == found
    assert all("with result[0] unused" in finding.message for finding in report.findings)


@pytest.mark.parametrize("at", [0, 1])
def test_a_backward_that_changes_an_input(at, device):
    def backward(g, *saved):
        gradients = norm_gradients(g, *saved)
        saved[at].data.copy_(gradients[at])
        return gradients

    inputs = norm_inputs(device=device)
    (found,) = check(fused_norm(backward), rms_norm, inputs).findings
    assert (found.kind, found.argument) == ("input-modified", ["x", "weight"][at])
    assert found.phase == "backward" and found.message.startswith("in the backward pass, ")
    assert torch.equal(inputs[at], norm_inputs(device=device)[at])


def test_a_forward_that_changes_an_input_is_told_apart():
    def kernel(x):
        y = 2 * x
        x.data[0] = 7
        return y

    (found,) = check(kernel, lambda x: 2 * x, (randn(9),)).findings
    assert (found.kind, found.phase) == ("input-modified", "forward")


def test_reusing_the_incoming_gradient_is_a_warning(device):
    def backward(g, *rest):
        dx, dweight = norm_gradients(g, *rest)
        return g.contiguous().copy_(dx), dweight

    (warning,) = validate(fused_norm(backward), rms_norm, norm_inputs(device=device)).warnings
    assert "writes over its incoming gradient result.grad" in warning


def test_an_activation_may_become_its_own_gradient_and_a_parameter_may_not():
    def in_place(at):
        def backward(g, *saved):
            gradients = list(norm_gradients(g, *saved))
            gradients[at] = saved[at].data.copy_(gradients[at])
            return tuple(gradients)

        return fused_norm(backward)

    x, weight = norm_inputs()
    problem = refcheck.prepare(rms_norm, (x, torch.nn.Parameter(weight)))
    assert "x is written over and returned as its own" in problem.validate(in_place(0)).warnings[0]
    assert told(problem.check(in_place(1))) == [("input-modified", "weight")]


def test_an_activation_may_become_the_result_and_a_parameter_may_not():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.data.mul_(2))
        backward = staticmethod(lambda ctx, g: 2 * g)

    (warning,) = validate(Double.apply, lambda x: 2 * x, (randn(9),)).warnings
    assert "x is written over and returned as a result" in warning
    for x in (torch.nn.Parameter(randn(9)), randn(9, requires_grad=False)):
        assert told(check(Double.apply, lambda x: 2 * x, (x,))) == [("input-modified", "x")]


def test_reusing_the_result_is_a_warning(device):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        backward = staticmethod(lambda ctx, g: ctx.saved_tensors[0].data.mul_(g))

    (warning,) = validate(Exp.apply, torch.exp, (randn(9, device=device),)).warnings
    assert "the backward pass writes over result," in warning


def beyond(tensor):
    return tensor.data.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())


@pytest.mark.parametrize(("at", "name"), [(0, "result.grad"), (1, "x"), (2, "weight")])
def test_a_backward_that_leaves_its_arrays(at, name, device):
    def writing(*given):
        beyond(given[at]).zero_()
        return norm_gradients(*given)

    def reading(*given):
        dx, dweight = norm_gradients(*given)
        return dx, dweight + beyond(given[at]).nan_to_num(0).clamp(0, 1)

    problem = refcheck.prepare(rms_norm, norm_inputs(device=device))
    for backward, kind in ((writing, "out-of-bounds-write"), (reading, "out-of-bounds-read")):
        (found,) = problem.check(fused_norm(backward)).findings
        assert (found.kind, found.argument, found.phase) == (kind, name, "backward")


def test_a_gradient_that_is_never_written_does_not_find_an_earlier_one(device):
    problem = refcheck.prepare(rms_norm, norm_inputs(device=device))
    problem.validate(fused_norm())
    lazy = fused_norm(lambda g, x, w: (torch.empty_like(x), norm_gradients(g, x, w)[1]))
    assert {argument for _, argument in told(problem.check(lazy))} == {"x.grad"}


class DynamicTanh(torch.nn.Module):
    """`slope` scales the gradient of `alpha`, whose terms cancel."""

    def __init__(self, slope=None, device="cpu"):
        super().__init__()
        self.slope, self.alpha = slope, torch.nn.Parameter(torch.tensor([1.5], device=device))
        self.bfloat16()

    def forward(self, x, alpha=None):
        alpha = self.alpha if alpha is None else alpha
        if self.slope is None:
            return torch.tanh(alpha * x)
        fixed = alpha.detach().float()
        return torch.tanh((fixed + self.slope * (alpha - fixed)) * x).to(x.dtype)


@pytest.mark.parametrize("is_weight", [True, False])
def test_a_scale_in_a_gradient_whose_terms_cancel(is_weight, device):
    messages = []
    for seed in range(3):
        x = randn(24, 96, seed=seed, dtype=torch.bfloat16, device=device)
        layers = [DynamicTanh(slope, device) for slope in (None, 1, 1.03)]
        inputs = (x,) if is_weight else (x, layers[0].alpha)
        problem = refcheck.prepare(layers[0], inputs, gradients=is_weight or None)
        assert problem.check(layers[0]) and problem.check(layers[1])
        (finding,) = problem.check(layers[2]).findings
        assert (finding.argument, finding.phase) == ("alpha.grad", "backward")
        messages.append(finding.message)
    assert any("the terms of alpha.grad do not cancel" in message for message in messages)
