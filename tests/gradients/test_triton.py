"""A norm whose backward pass is a Triton kernel, with a workspace for the weight's gradient."""

import pytest

from refcheck import check, validate
from tests.gradients.layers import fused_norm, norm_inputs, rms_norm, told, torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def backward_kernel(g, x, weight, dx, sums, rows, N: tl.constexpr, FAULT: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, N)
    incoming = tl.load(g + row * N + i).to(tl.float32)
    values = tl.load(x + row * N + i + (FAULT == "overrun")).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values) / N + 1e-6)
    unit, scaled = values * rstd, incoming * tl.load(weight + i)
    along = 0 if FAULT == "dropped term" else tl.sum(scaled * unit) / N
    tl.store(dx + row * N + i, rstd * (scaled - unit * along) * (1.03 if FAULT == "scale" else 1))
    if FAULT == "no atomic":
        tl.store(sums + i, tl.load(sums + i) + incoming * unit)
    elif FAULT != "last row" or row < rows - 1:
        tl.atomic_add(sums + i, incoming * unit)


def norm(fault=""):
    def backward(g, x, weight):
        dx, sums = torch.empty_like(x), torch.zeros(len(weight), device=x.device)
        grid = (len(x) - (fault == "short grid"),)
        backward_kernel[grid](g.contiguous(), x, weight, dx, sums, *x.shape, fault)
        return dx, sums.to(weight.dtype)

    return fused_norm(backward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_right_backward_kernel_passes(dtype, device):
    report = validate(norm(), rms_norm, norm_inputs(dtype=dtype, device=device), device=device)
    assert len(report.outputs) == 3 and not report.warnings


@pytest.mark.parametrize(
    ("fault", "name"),
    [("dropped term", "x.grad"), ("scale", "x.grad"), ("last row", "weight.grad")],
)
def test_a_wrong_value_names_its_gradient(fault, name, device):
    inputs = norm_inputs(dtype=torch.bfloat16, device=device)
    assert told(check(norm(fault), rms_norm, inputs, device=device)) == [("mismatch", name)]


def test_a_race_on_a_workspace_names_the_gradient_that_it_feeds():
    report = check(norm("no atomic"), rms_norm, norm_inputs(dtype=torch.bfloat16), device="cpu")
    (found,) = report.findings
    assert (found.kind, found.argument, found.phase) == ("race", "weight.grad", "backward")
    assert found.line and "sums goes into weight.grad" in found.message


def test_a_stray_read_says_its_pass():
    found = check(norm("overrun"), rms_norm, norm_inputs(), device="cpu").findings[0]
    assert (found.kind, found.argument, found.phase) == ("out-of-bounds-read", "x", "backward")


def test_rows_of_a_gradient_that_no_program_wrote():
    report = check(norm("short grid"), rms_norm, norm_inputs(), device="cpu")
    assert told(report) == [("unwritten", "x.grad"), ("mismatch", "weight.grad")]
    assert "from x.grad[23, 0] to x.grad[23, 63]" in report.findings[0].message
