"""Triton, a CuPy RawKernel and a PyTorch function, each right and with each fault."""

import numpy as np
import pytest

import refcheck
from refcheck import InvalidRegion, check, out
from tests.support import finding, kinds, normal

pytestmark = pytest.mark.gpu
SIZE, BLOCK = 1000, 128
RIGHT, UNMASKED_STORE, UNWRITTEN_TAIL, CHANGED_INPUT, OVER_READ = range(5)

RAW_SOURCE = """
extern "C" __global__ void twice(float *x, float *y, int n, int fault) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = i < n || (fault == 4 && i == n) ? ((volatile float *)x)[i] : 0;
    if (fault == 1 || i < n - (fault == 2) * 8) y[i] = 2 * value;
    if (fault == 3 && i == 5) x[i] = 0;
}
"""


def with_triton(fault):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    from tests.frameworks.triton_kernels import twice

    inputs = torch.from_numpy(normal(SIZE)).cuda(), out(SIZE, "f4")
    return twice[(8,)], inputs, {"n": SIZE, "fault": fault, "BLOCK": BLOCK}


def with_raw_kernel(fault):
    cupy = pytest.importorskip("cupy")
    raw = cupy.RawKernel(RAW_SOURCE, "twice")

    def kernel(x, y):
        raw((8,), (BLOCK,), (x, y, np.int32(x.size), np.int32(fault)))

    return kernel, (cupy.asarray(normal(SIZE)), out(SIZE, "f4")), None


def with_torch(fault):
    torch = pytest.importorskip("torch")

    def kernel(x, y):
        count = SIZE - 8 * (fault == UNWRITTEN_TAIL)
        torch.mul(x[:count], 2, out=y[:count])
        if fault == UNMASKED_STORE:
            y.as_strided((24,), (1,), y.storage_offset() + SIZE).zero_()
        if fault == CHANGED_INPUT:
            x[5] = 0

    return kernel, (torch.from_numpy(normal(SIZE)).cuda(), out(SIZE, "f4")), None


def run(framework, fault, **options):
    kernel, inputs, kwargs = framework(fault)
    return check(kernel, lambda x: 2 * x, inputs, kwargs=kwargs, **options)


@pytest.mark.parametrize("framework", [with_triton, with_raw_kernel, with_torch])
def test_each_fault_is_named(framework):
    report = run(framework, RIGHT)
    assert (report.passed, report.device, report.warnings) == (True, "cuda", ())
    stray = finding(run(framework, UNMASKED_STORE), "out-of-bounds-write")
    assert (stray.argument, stray.offsets) == ("y", tuple(range(SIZE, 8 * BLOCK)))
    assert finding(run(framework, UNWRITTEN_TAIL), "unwritten").index == (SIZE - 8,)
    changed = finding(run(framework, CHANGED_INPUT), "input-modified")
    assert (changed.argument, changed.index) == ("x", (5,))


@pytest.mark.parametrize("framework", [with_triton, with_raw_kernel])
def test_guard_pages(framework):
    guard = InvalidRegion("page-back")
    assert run(framework, RIGHT, guard=guard)
    assert finding(run(framework, OVER_READ, guard=guard), "out-of-bounds-read").argument == "x"


def test_a_kernel_with_no_launch_shape_is_a_usage_error():
    cupy = pytest.importorskip("cupy")
    pytest.importorskip("triton")
    from tests.frameworks.triton_kernels import twice

    for kernel in (twice, cupy.RawKernel(RAW_SOURCE, "twice")):
        with pytest.raises(refcheck.UsageError, match="grid"):
            check(kernel, lambda x: x, (normal(3),))


def test_what_their_compilers_refuse_is_a_finding():
    cupy = pytest.importorskip("cupy")
    kernel, inputs, kwargs = with_triton(RIGHT)
    assert kinds(check(kernel, lambda x: x, inputs, kwargs=kwargs | {"BLOCK": 100})) == {"compile"}
    raw = cupy.RawKernel("not C", "twice")
    assert kinds(check(lambda x: raw((1,), (1,), (x,)), lambda x: x, (cupy.ones(3),))) == {
        "compile"
    }


def test_a_cupy_reference_gets_wide_cupy_arrays_and_auto_studies_it():
    cupy = pytest.importorskip("cupy")
    seen = []

    def reference(x):
        seen.append((x.__class__, x.dtype.name))
        return x.sum(1)

    x = cupy.asarray(normal(64, 3000))[::-1, ::2]
    assert refcheck.validate(lambda x: x.cumsum(1)[:, -1], reference, (x,)).warnings == ()
    assert not check(lambda x: x[:, 1:].sum(1), reference, (x,))
    assert seen[0] == (cupy.ndarray, "float64")
    assert {kind for kind, _ in seen} == {cupy.ndarray}


def test_pending_work_on_another_stream_comes_first():
    torch = pytest.importorskip("torch")
    for strategy in (None, refcheck.Unordered(refcheck.Exact())):
        x = torch.zeros(9, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            x.fill_(1)
        assert refcheck.compare(x, np.ones(9), strategy)
