"""What a check of both passes costs: calls of the reference, and memory that outlives it."""

import gc

import pytest

import refcheck
from refcheck.tolerance import comparison
from tests.gradients.layers import fused_norm, norm_inputs, randn, rms_norm, told, torch
from tests.tolerance.test_effort import Counted


def scores(q, k):
    is_ahead = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 8).masked_fill(is_ahead, -torch.inf)


def causal(q, k, v):
    return scores(q, k).softmax(-1) @ v


def flash(change=lambda dq: dq):
    """Rounds where flash attention does, and takes its row sums from the stored result."""

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            weights = scores(q.float(), k.float()).softmax(-1)
            y = (weights.to(v.dtype).float() @ v.float()).to(v.dtype)
            ctx.save_for_backward(q, k, v, y, weights)
            return y

        @staticmethod
        def backward(ctx, g):
            dtype, g = g.dtype, g.float()
            q, k, v, y, weights = (each.float() for each in ctx.saved_tensors)
            slopes = (weights * (g @ v.mT - (g * y).sum(-1, keepdim=True))).to(dtype).float()
            dq, dk, dv = slopes @ k / 8, slopes.mT @ q / 8, weights.to(dtype).float().mT @ g
            return change(dq).to(dtype), dk.to(dtype), dv.to(dtype)

    return Flash.apply


def heads(count, length, dtype, seed=0, device="cpu"):
    return [
        randn(count, length, 64, seed=3 * seed + n, dtype=dtype, device=device) for n in (0, 1, 2)
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_noisy_run_serves_both_passes(dtype, device):
    inputs = heads(2, 512, dtype, device=device)
    both = refcheck.validate(flash(), reference := Counted(causal), inputs, runs=1)
    assert reference.calls == 3
    alone = refcheck.validate(flash(), causal, inputs, gradients=False)
    assert both.outputs[0].worst_ratio == pytest.approx(alone.outputs[0].worst_ratio)


def test_a_shared_run_does_not_hide_a_wrong_forward_pass():
    def kernel(*inputs):
        return (y := flash()(*inputs)) + y.detach() / 32

    report = refcheck.check(kernel, causal, heads(2, 64, torch.bfloat16), runs=1)
    assert told(report) == [("mismatch", "result")]


def test_a_result_of_a_filter_s_shape_gets_the_same_bound_with_gradients():
    def kernel(q, k):
        return q.flip(-1) @ k.flip(-1).mT

    inputs = [randn(8, 4, 5, 256, seed=seed) for seed in (0, 1)]
    both, alone = (
        refcheck.validate(kernel, lambda q, k: q @ k.mT, inputs, gradients=choice).outputs[0]
        for choice in (True, False)
    )
    assert both.worst_ratio == alone.worst_ratio


def test_rows_that_the_first_run_left_unmoved_take_one_more_draw(monkeypatch):
    def calls(seed):
        inputs = heads(16, 128, torch.bfloat16, seed)
        refcheck.validate(flash(), reference := Counted(causal), inputs, runs=1)
        return reference.calls

    counts = list(map(calls, range(4)))
    assert max(counts) == 4
    monkeypatch.setattr(comparison, "_REDRAWS", 0)
    assert calls(counts.index(4)) > 5


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.5), (torch.float32, 1.001)])
def test_one_wrong_row_fails_every_draw(dtype, factor):
    def change(dq):
        dq[3, 5] *= factor
        return dq

    report = refcheck.check(flash(change), causal, heads(16, 128, dtype), runs=1)
    assert told(report) == [("mismatch", "q.grad")] and report.findings[0].index[:2] == (3, 5)


def test_no_tensor_waits_for_the_garbage_collector(device):
    inputs = norm_inputs(dtype=torch.bfloat16, device=device)
    refcheck.validate(fused_norm(), rms_norm, inputs)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        refcheck.validate(fused_norm(), rms_norm, inputs)
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
