"""Gradients in a sweep, a worker, a plugin's cases and a benchmark."""

import ctypes
import json

import pytest

import refcheck
from refcheck import ValidationError, check, validate
from refcheck.testing import case_tests
from refcheck.timing import clocks
from tests.gradients.layers import (
    Block,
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

SCALED = edited(lambda dx, dweight: (dx, 1.03 * dweight))
QUICK = {"runs": 3, "warmups": 0}


def in_whole_tiles(g, x, weight):
    rows = len(x) if len(x) < 8 else len(x) // 8 * 8
    return norm_gradients(g, x, weight)[0], norm_gradients(g[:rows], x[:rows], weight)[1]


def test_a_sweep_shrinks_a_wrong_gradient():
    def sweep(kernel, **options):
        def build(rng, rows):
            return kernel, rms_norm, norm_inputs(rows, 16, requires_grad=False)

        return refcheck.sweep(build, {"rows": (0, 20)}, cases=12, gradients=True, **options)

    sweep(fused_norm(), layouts=True)
    with pytest.raises(ValidationError) as caught:
        sweep(fused_norm(in_whole_tiles))
    report = caught.value.report
    assert (report.smallest.sizes, told(report)) == ({"rows": 9}, [("mismatch", "weight.grad")])
    assert "gradients=True" in report.smallest.reproduce


@pytest.mark.slow
def test_in_a_worker():
    options = {"gradients": True, "isolate": True}
    report = validate(Block(fused_norm()), Block(), (randn(24, 64),), **options)
    assert names(report) == ["result", "x.grad", "norm.weight.grad"]
    assert told(check(SCALED, rms_norm, norm_inputs(), timeout=60)) == [("mismatch", "weight.grad")]
    dying = fused_norm(lambda *_: ctypes.string_at(8))
    (found,) = check(dying, rms_norm, norm_inputs(), **options).findings
    assert (found.kind, found.phase) == ("crash", "backward")


@pytest.mark.slow
def test_guard_pages_around_the_incoming_gradient():
    def backward(g, *rest):
        ctypes.string_at(g.data_ptr() + 4 * g.numel() * g.is_contiguous(), 4)
        return norm_gradients(g, *rest)

    guard = refcheck.InvalidRegion("page-back")
    (found,) = check(fused_norm(backward), rms_norm, norm_inputs(), guard=guard).findings
    assert (found.kind, found.argument) == ("out-of-bounds-read", "result.grad")
    assert found.phase == "backward"


def test_a_plugins_cases():
    case = refcheck.Case("small", lambda rng: norm_inputs(requires_grad=False))
    plugin = refcheck.Plugin(name="norm", kernel=SCALED, reference=rms_norm, cases=[case])
    case_tests(plugin)((plugin, case))
    with pytest.raises(ValidationError, match=r"weight\.grad"):
        case_tests(plugin, gradients=True)((plugin, case))


def test_a_benchmark_times_both_passes(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clocks, "time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def backward(*given):
        now[0] += 3
        return norm_gradients(*given)

    def kernel(x, weight):
        now[0] += 1
        return fused_norm(backward)(x, weight)

    result = refcheck.prepare(rms_norm, norm_inputs()).benchmark(kernel, **QUICK)
    assert (result.median, result.forward, result.backward) == (4, 1, 3)
    assert "forward 1.00 s, backward 3.00 s" in str(result)
    assert json.loads(result.to_json())["backward"] == 3
    forward = refcheck.prepare(rms_norm, norm_inputs(), gradients=False).benchmark(kernel, **QUICK)
    assert (forward.median, forward.backward) == (1, None)


def test_a_module_is_timed_beside_another(device):
    x, reference = randn(24, 64, device=device), Block().to(device)
    problem = refcheck.prepare(reference, (x,), gradients=True)
    result = problem.benchmark(Block(fused_norm()).to(device), baseline=reference, **QUICK)
    assert result.backward > 0 and result.baseline.backward > 0
    assert not [warning for warning in result.warnings if "baseline" in warning]
    assert reference.norm.weight.grad is None


def test_a_baseline_with_no_backward_pass_does_another_job():
    problem = refcheck.prepare(rms_norm, norm_inputs())
    result = problem.benchmark(fused_norm(), baseline=torch.no_grad()(rms_norm), **QUICK)
    assert "it gives no x.grad" in result.warnings[0]


def test_a_cached_gradient_gets_no_time():
    kept = []

    def backward(g, *rest):
        kept.append(norm_gradients(g, *rest))
        return kept[0][0].clone(), kept[-1][1]

    problem = refcheck.prepare(rms_norm, norm_inputs(), runs=1)
    with pytest.raises(ValidationError, match=r"x\.grad"):
        problem.benchmark(fused_norm(backward), **QUICK)
