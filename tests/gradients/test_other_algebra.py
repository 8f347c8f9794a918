"""Backward passes whose rounding is unlike the reference's, in masked rows and at exact zeros."""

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
@pytest.mark.parametrize("sentinel", [-1e9, torch.finfo(torch.bfloat16).min])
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
