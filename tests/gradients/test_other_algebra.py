"""Backward passes whose rounding is unlike the reference's, in masked rows or as terms cancel."""

import pytest

from refcheck import prepare
from tests.gradients.layers import F, randn, told, torch

TYPES = [torch.float32, torch.bfloat16]


def with_gradient(change, x):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def attention(q, k, v, mask):
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("sentinel", [-1e4, -1e7, -1e9, torch.finfo(torch.bfloat16).min])
def test_rows_that_a_finite_mask_covers_whole(sentinel, dtype, device):
    def kernel(q, k, v, mask):
        scores = q.float() @ k.float().mT / 4 + mask
        weights = ((scores - scores.detach().amax(-1, True)) * 1.442695041).exp2()
        return (weights @ v.float() / weights.sum(-1, True)).to(dtype)

    def doubled(q, k, v, mask):
        return kernel(q, k, with_gradient(lambda g: 2 * g, v), mask)

    # Causal, and padded on the left.
    mask = torch.full((48, 48), sentinel, dtype=dtype, device=device).triu(1)
    mask[:, :2] = sentinel
    q, k, v = (randn(48, 16, seed=seed, dtype=dtype, device=device) for seed in range(3))
    problem = prepare(attention, (q, k, v, mask))
    assert told(problem.check(kernel)) == []
    assert told(problem.check(attention)) == []
    assert told(problem.check(doubled)) == [("mismatch", "v.grad")]


def recurrent(x, gate):
    states = [torch.zeros_like(x[0])]
    for row, decay in zip(x, gate.exp(), strict=True):
        states.append(states[-1] * decay + row)
    return torch.stack(states[1:])


@pytest.mark.parametrize("dtype", TYPES)
def test_a_zero_gradient_may_come_from_terms_that_cancel(dtype, device):
    """The first gate decays an empty state."""

    def chunked(x, gate):
        decay = gate.float().cumsum(0).exp()
        return (decay * (x / decay).cumsum(0)).to(dtype)

    def leaking(x, gate):
        return chunked(x, with_gradient(lambda g: torch.cat([g[1:2] / 4, g[1:]]), gate))

    x = randn(8, 4, 32, dtype=dtype, device=device)
    gate = F.logsigmoid(randn(8, 4, 1, seed=1, requires_grad=False) + 2).to(device, dtype)
    problem = prepare(recurrent, (x, gate.requires_grad_()))
    assert told(problem.check(chunked)) == []
    assert told(problem.check(leaking)) == [("mismatch", "gate.grad")]


def assert_tells_apart(kernel, reference, inputs):
    """From itself with 3% more in its first input's gradient."""

    def scaled(x, *rest):
        return kernel(with_gradient(lambda g: 1.03 * g, x), *rest)

    problem = prepare(reference, inputs)
    assert told(problem.check(kernel)) == []
    assert told(problem.check(scaled)) == [("mismatch", "x.grad")]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_scan_over_strong_gates_by_differences_of_their_running_sum(dtype):
    def chunked(x, gate):
        total = gate.float().cumsum(0)
        is_past = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        return (torch.where(is_past, total - total.T, -torch.inf).exp() @ x.float()).to(dtype)

    gate = F.logsigmoid(20 * randn(32, 1, seed=1, requires_grad=False)).to(dtype)
    assert_tells_apart(chunked, recurrent, (randn(32, 32, dtype=dtype), gate.requires_grad_()))


def test_a_saturated_router_whose_reference_normalises_twice():
    def twice(x):
        weights = x.softmax(-1).topk(2).values
        return weights / weights.sum(-1, True)

    logits = (20 * randn(64, 8)).detach().requires_grad_()
    assert_tells_apart(lambda x: x.topk(2).values.softmax(-1), twice, (logits,))


@pytest.mark.parametrize("scale", [0.02, 8])
def test_a_distribution_that_checks_and_normalises_its_probabilities(scale):
    def entropy(x):
        return torch.distributions.Categorical(probs=x.softmax(-1)).entropy()

    logits = (scale * randn(32, 64)).detach().requires_grad_()
    assert_tells_apart(lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1), entropy, (logits,))


def test_a_scale_shows_in_the_few_large_elements_if_the_small_ones_all_round_alike():
    def loss(x, labels):
        return F.cross_entropy(x, labels, label_smoothing=0.1)

    logits = (0.002 * randn(48, 500)).detach().bfloat16().requires_grad_()
    assert_tells_apart(loss, loss, (logits, torch.arange(48)))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("function", "slope"),
    [(F.elu, lambda y: (y + 1).clamp(max=1)), (F.softplus, lambda y: 1 - (-y).exp())],
)
def test_a_slope_from_the_stored_result(function, slope, dtype):
    def kernel(x):
        y = function(x.detach())
        return y + ((x - x.detach()) * slope(y.float())).to(dtype)

    x = 3 * randn(48, 160, dtype=dtype, requires_grad=False)
    assert_tells_apart(kernel, function, (x.requires_grad_(),))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "distances",
    [lambda x: torch.cdist(x[:20], x[20:], torch.inf), lambda x: F.pdist(x, torch.inf)],
    ids=["cdist", "pdist"],
)
def test_distances_by_the_largest_difference(distances, dtype):
    inputs = (randn(40, 30, dtype=dtype),)
    assert_tells_apart(lambda x: distances(x.float()).to(dtype), distances, inputs)
