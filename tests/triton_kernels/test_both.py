"""Under `device="both"`, tensors from either side reach the GPU and the emulator."""

import pytest
import torch
import triton
import triton.language as tl

from refcheck import check
from refcheck.kernels import adapt
from tests.support import kinds
from tests.triton_kernels.case import normal


@triton.jit
def scale(x, factor, y, n, STRAY: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i, i < n + STRAY) * tl.load(factor), i < n)


def doubled(x, stray=0, factor=None):
    factor = x.new_full((1,), 2) if factor is None else factor
    scale[(1,)](x, factor, y := torch.empty_like(x), len(x), stray)
    return y


def test_only_code_that_reaches_triton_has_its_tensors_moved():
    assert adapt(lambda x: doubled(x)).launches_triton and adapt(scale[(1,)]).launches_triton
    assert not adapt(lambda x: 2 * x.cuda()).launches_triton


@pytest.mark.gpu
@pytest.mark.parametrize("side", ["cpu", "cuda"])
def test_a_stray_read_that_leaves_the_result_right(side):
    inputs = (normal(40).to(side),)
    report = check(doubled, lambda x: 2 * x, inputs, device="both")
    assert report.passed and report.device == "both" and not report.warnings, report
    report = check(lambda x: doubled(x, 1), lambda x: 2 * x, inputs, device="both")
    assert kinds(report) == {"out-of-bounds-read"} and report.outputs[0].passed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "use", [lambda x, two: doubled(x, 0, two), lambda x, two: doubled(x * two) / 2]
)
def test_a_tensor_of_its_own_on_the_gpu_is_a_warning(use):
    two = torch.full((1,), 2.0, device="cuda")
    report = check(lambda x: use(x, two), lambda x: 2 * x, (normal(40).cuda(),), device="both")
    assert report.passed and "does not run on the emulator" in report.warnings[0], report
