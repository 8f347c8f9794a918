"""Kernels of numba-cuda-mlir get every memory check on a GPU, and no verdict without one."""

import numpy as np
import pytest

import refcheck
from refcheck import InvalidRegion, check, out
from tests.support import finding, kinds, normal

cuda = pytest.importorskip("numba_cuda_mlir.cuda")
pytestmark = pytest.mark.filterwarnings("ignore:Host array used")
RIGHT, STRAY_WRITE, UNWRITTEN_TAIL, CHANGED_INPUT, OVER_READ = range(5)


@cuda.jit
def double(x, y, fault):
    i = cuda.grid(1)
    if i < x.size - (fault == UNWRITTEN_TAIL):
        y[i] = 2 * x[i]
    if i == x.size and fault == STRAY_WRITE:
        y[i] = 0
    if i == 5 and fault == CHANGED_INPUT:
        x[i] = 0
    if i == x.size and fault == OVER_READ and x[i] == 12345:
        y[0] = 0


def run(kernel, fault=RIGHT, **options):
    return check(kernel, lambda x, _: 2 * x, (normal(100), out(100, "f4"), fault), **options)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: double[1, 128],
        lambda: double.forall(100),
        lambda: lambda *arguments: double[1, 128](*arguments),
        lambda: refcheck.launcher(lambda *arguments: double[1, 128](*arguments)),
    ],
    ids=["configured", "forall", "wrapper", "launcher"],
)
@pytest.mark.skipif(refcheck.has_gpu(), reason="this machine has a GPU")
def test_with_no_gpu_there_is_no_verdict(kernel):
    with pytest.raises(refcheck.UnsupportedError, match="needs a GPU"):
        run(kernel())


def test_mistakes_in_the_call():
    with pytest.raises(refcheck.UsageError, match=r"double\[grid, block\]"):
        run(double)
    with pytest.raises(refcheck.UsageError, match="do not fit"):
        check(double[1, 128], np.negative, (normal(4), out(4, "f4")))


@pytest.mark.slow
def test_a_configured_kernel_can_be_sent_to_a_worker():
    configured, each = double[2, 64, None, 16], double.forall(100)

    def shapes():
        return [configured._available_launch_config["sharedmem"], each.ntasks]

    assert check(shapes, [16, 100], (), isolate=True)


@pytest.mark.gpu
def test_each_fault_is_named():
    kernel = double[1, 128]
    report = run(kernel)
    assert (report.passed, report.device, report.kernel) == (True, "cuda", "double")
    assert run(double.forall(100), timeout=1)
    assert finding(run(kernel, STRAY_WRITE), "out-of-bounds-write").argument == "y"
    assert kinds(run(kernel, UNWRITTEN_TAIL)) == {"unwritten"}
    assert finding(run(kernel, CHANGED_INPUT), "input-modified").argument == "x"
    report = run(kernel, OVER_READ, guard=InvalidRegion("page-back"))
    assert finding(report, "out-of-bounds-read").argument == "x"
