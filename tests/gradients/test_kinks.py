"""Inputs on a kink, or tied with each other, have more than one right gradient."""

import pytest

from refcheck import check, prepare
from tests.gradients.layers import F, randn, told, torch


def with_slope(function, slope):
    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g.reshape(*g.shape, *[1] * (x.ndim - g.ndim)) * slope(x).to(g.dtype)

    return Layer.apply


def coarse(device):
    """Many values are 0, 1 or -1, and most rows have several maxima."""
    return (2 * randn(64, 100, device=device)).detach().round().clamp(-4, 4).div(2).requires_grad_()


def largest(x):
    return x.amax(-1)


def first_largest(x):
    return x.max(-1).values


def clamped(x):
    return x.clamp(-1, 1)


def is_largest(x):
    return x == x.amax(-1, True)


@pytest.mark.parametrize(
    ("function", "slope", "is_right"),
    [
        (torch.relu, lambda x: x >= 0, True),
        (torch.relu, lambda x: (x > 0) + 2 * (x == 0), False),
        (torch.relu, lambda x: x >= -0.5, False),
        (lambda x: x * (x != 0), torch.ones_like, False),
        (clamped, lambda x: x.abs() < 1, True),
        (clamped, lambda x: (x > -1) & (x <= 1), True),
        (clamped, lambda x: 1.03 * (x.abs() < 1), False),
        (largest, lambda x: F.one_hot(x.argmax(-1), 100), True),
        (largest, lambda x: F.one_hot(99 - x.flip(-1).argmax(-1), 100), True),
        (largest, is_largest, False),
        (first_largest, lambda x: is_largest(x) / is_largest(x).sum(-1, True), True),
        (first_largest, lambda x: is_largest(x) / is_largest(x).sum(-1, True).clamp(max=2), False),
        (largest, lambda x: is_largest(x) & (is_largest(x).sum(-1, True) == 1), False),
    ],
)
def test_another_subgradient(function, slope, is_right, device):
    report = check(with_slope(function, slope), function, (coarse(device),))
    assert told(report) == ([] if is_right else [("mismatch", "x.grad")])
    assert ("another side of a kink" in str(report)) == is_right


@pytest.mark.parametrize("reference", [largest, first_largest])
def test_maxima_that_tie_once_they_are_stored(reference):
    x, w = randn(128, 32, dtype=torch.bfloat16), randn(32, 128, seed=1, dtype=torch.bfloat16)
    problem = prepare(lambda x, w: reference(x @ w), (x, w))
    assert problem.check(lambda x, w: largest(x @ w))
    assert problem.check(lambda x, w: first_largest(x @ w))
    assert not problem.check(lambda x, w: largest(x @ (2 * w - w.detach())))


def test_a_choice_among_ties_excuses_no_scale():
    def route(x):
        weights, experts = x.softmax(-1).topk(2)
        return torch.zeros_like(x).scatter(1, experts, weights / weights.sum(-1, True))

    problem = prepare(route, (randn(512, 8, dtype=torch.bfloat16),))
    assert problem.check(route)
    assert not problem.check(lambda x: route(x.detach() + 1.02 * (x - x.detach())))


def test_a_mask_has_no_other_side():
    def masked(x, mask):
        return torch.where(mask != 0, x * x, 0)

    def kernel(x, mask):
        return masked(x, mask).detach() + x * x - (x * x).detach()

    inputs = randn(50), (randn(50, seed=1) > 0).float()
    assert told(check(kernel, masked, inputs)) == [("mismatch", "x.grad")]


def test_a_gradient_of_zeros_on_the_other_side_is_a_weak_pass():
    report = check(torch.relu, lambda x: x.clamp(min=0), (torch.zeros(50, requires_grad=True),))
    assert report and any("zeros would pass for" in w and ".grad" in w for w in report.warnings)


def pairs(x):
    return x.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2)).amax((-1, -3))


def overlapping(x):
    return F.pad(x, (1, 1), value=-9).unfold(-1, 3, 2).amax(-1)


def adaptive(x):
    return torch.stack(
        [x[..., at * 100 // 3 : -(-(at + 1) * 100 // 3)].amax(-1) for at in range(3)], -1
    )


def three_largest(x):
    is_tied = x[..., None, :] == x.detach().topk(3).values[..., None]
    return (is_tied * x[..., None, :]).sum(-1) / is_tied.sum(-1)


@pytest.mark.parametrize(
    ("sharing", "reference"),
    [
        (pairs, lambda x: F.max_pool2d(x, 2)),
        (pairs, lambda x: F.max_pool3d(x[None], (1, 2, 2), return_indices=True)[0][0]),
        (overlapping, lambda x: F.max_pool1d(x, 3, stride=2, padding=1)),
        (adaptive, lambda x: F.adaptive_max_pool1d(x, 3)),
        (three_largest, lambda x: x.topk(3).values),
        (three_largest, lambda x: x.mT.sort(dim=1, descending=True).values.mT[..., :3]),
    ],
)
def test_ties_shared_against_a_reference_that_picks_one(sharing, reference, device):
    problem = prepare(reference, (coarse(device).detach()[None].requires_grad_(),))
    assert "another side of a kink" in str(problem.validate(sharing))
    steeper = problem.check(lambda x: sharing(x + 0.03 * (x - x.detach())))
    assert told(steeper) == [("mismatch", "x.grad")]


def test_pooling_may_not_give_each_tie_the_whole_gradient():
    def kernel(x):
        windows = x.unflatten(-1, (-1, 4))
        return largest(windows).detach() + ((windows - windows.detach()) * is_largest(windows)).sum(
            -1
        )

    report = check(kernel, lambda x: F.max_pool1d(x, 4), (coarse("cpu"),))
    assert told(report) == [("mismatch", "x.grad")]
