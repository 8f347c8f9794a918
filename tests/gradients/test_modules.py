"""The gradients of a module's parameters."""

from functools import partial

import pytest

import refcheck
from refcheck import UsageError, check, validate
from tests.gradients.layers import (
    Block,
    Norm,
    edited,
    fused_norm,
    names,
    norm_gradients,
    randn,
    rms_norm,
    told,
    torch,
)

SCALED = edited(lambda dx, dweight: (dx, 1.03 * dweight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_are_matched_by_name(dtype, device):
    x = randn(24, 64, dtype=dtype, device=device, requires_grad=False)
    reference, right, wrong = (
        block.to(device, dtype) for block in (Block(), Block(fused_norm()), Block(SCALED))
    )
    problem = refcheck.prepare(reference, (x,), gradients=True)
    assert names(problem.validate(right)) == ["result", "x.grad", "norm.weight.grad"]
    assert told(problem.check(wrong)) == [("mismatch", "norm.weight.grad")]
    assert all(p.grad is None for block in (reference, right) for p in block.parameters())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_by_default_the_report_says_that_parameters_are_left_out(requires_grad):
    report = validate(Block(SCALED), Block(), (randn(24, 64, requires_grad=requires_grad),))
    assert names(report) == ["result", "x.grad"][: 1 + requires_grad]
    assert "module's parameters, which gradients=True checks" in report.not_checked[0]


@pytest.mark.parametrize("gradients", [None, True])
def test_a_backward_that_changes_a_weight(gradients):
    def backward(g, x, weight):
        found = norm_gradients(g, x, weight)
        weight.data[3] = 0
        return found

    block = Block(fused_norm(backward))
    report = check(block, Block(), (randn(24, 64),), gradients=gradients)
    assert told(report) == [("input-modified", "norm.weight")]
    assert torch.equal(block.norm.weight, Block().norm.weight)


@pytest.mark.parametrize("form", [lambda m: m.forward, partial], ids=["method", "partial"])
def test_other_forms_of_a_module(form):
    report = check(form(Norm(SCALED)), form(Norm()), (randn(24, 64),), gradients=True)
    assert told(report) == [("mismatch", "weight.grad")]


def test_a_module_whose_inputs_are_integers():
    table = torch.nn.Embedding.from_pretrained(randn(9, 4), freeze=False, sparse=True)
    report = validate(table, table, (torch.tensor([1, 5, 5]),), gradients=True)
    assert names(report) == ["result", "weight.grad"]


def test_the_references_weights_are_those_it_had_when_the_problem_was_posed():
    reference = Norm()
    problem = refcheck.prepare(reference, (randn(24, 64),), gradients=True)
    reference.weight.data.zero_()
    problem.validate(Norm(fused_norm()))


def test_a_failure_says_if_the_two_modules_have_other_weights():
    kernel, inputs = Norm(), (randn(24, 64),)
    assert not check(Norm(lambda *given: -rms_norm(*given)), Norm(), inputs).warnings
    kernel.weight.data[3] += 1
    (warning,) = check(kernel, Norm(), inputs).warnings
    assert "kernel's weight has other values" in warning


def test_parameters_that_do_not_match():
    with pytest.raises(UsageError, match=r"kernel has norm\.weight and the reference has weight"):
        check(Block(), Norm(), (randn(24, 64),), gradients=True)
    with pytest.raises(UsageError, match="the kernel has weight and the reference has none"):
        check(Norm(), torch.sin, (randn(24, 64),), gradients=True)


def closed(module):
    return lambda x: module(x)


def through_a_helper(module):
    def helper(x, depth=3):
        return helper(x, depth - 1) if depth else module(x)

    return lambda x: helper(x)


def as_a_global(module):
    return eval("lambda x: module(x)", {"module": module, "__name__": "script"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", [closed, through_a_helper, as_a_global])
def test_a_module_that_a_function_names(form, dtype):
    blocks = [block.to(dtype) for block in (Block(), Block(fused_norm()), Block(SCALED))]
    reference, right, wrong = map(form, blocks)
    problem = refcheck.prepare(reference, (randn(24, 64, dtype=dtype),), gradients=True)
    assert names(problem.validate(right)) == ["result", "x.grad", "norm.weight.grad"]
    assert told(problem.check(wrong)) == [("mismatch", "norm.weight.grad")]
    assert all(p.grad is None for block in blocks for p in block.parameters())


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tensors_that_both_functions_name(isolate):
    weight, bias = randn(64, seed=1), torch.nn.Parameter(randn(64, seed=2))
    problem = refcheck.prepare(
        lambda x: rms_norm(x, weight) + bias, (randn(24, 64),), gradients=True, isolate=isolate
    )
    report = problem.check(lambda x: bias + rms_norm(x, weight + 0.03 * (weight - weight.detach())))
    assert sorted(names(report)) == ["bias.grad", "result", "weight.grad", "x.grad"]
    assert told(report) == [("mismatch", "weight.grad")]
    assert weight.grad is None


def test_the_report_says_which_weights_of_a_function_are_left_out():
    inputs, own, others = (randn(24, 64),), randn(64, seed=1), randn(64, seed=1)
    report = validate(closed(Block(SCALED)), closed(Block()), inputs)
    assert "which gradients=True checks" in report.not_checked[0]
    report = validate(
        lambda x: SCALED(x, own), lambda x: rms_norm(x, others), inputs, gradients=True
    )
    assert "the kernel has own and the reference has others" in report.not_checked[0]
    table = {"weight": own}
    hidden = lambda x: SCALED(x, table["weight"]), lambda x: rms_norm(x, table["weight"])
    assert "tensors of shape (64,)" in validate(*hidden, inputs, gradients=True).not_checked[0]
    assert "gradients of" not in str(validate(fused_norm(), rms_norm, (*inputs, own)))
