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
