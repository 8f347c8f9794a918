"""`Problem.benchmark` on a real GPU. Other processes may share it, so bounds are coarse."""

import numpy as np
import pytest
from numba import cuda, float32

import refcheck
from tests.support import normal

pytestmark = pytest.mark.gpu

X = normal(64)
QUICK = {"runs": 3, "warmups": 1}
# Each step waits for the one before: four cycles at least, of half a nanosecond at least.
STEPS, HALF_THEIR_SECONDS = 10**6, 1e-3


@cuda.jit
def double_slowly(x, y, steps):
    i = cuda.grid(1)
    value = total = x[i]
    for _ in range(steps):
        total = total * float32(0.5) + value
    y[i] = total


@refcheck.launcher
def double(x, y):
    double_slowly[1, 64](x, y, 40)


@pytest.fixture
def problem():
    return refcheck.prepare(lambda x: 2 * x, (X, refcheck.out(64, "float32")))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def test_a_short_kernel_is_timed_without_its_launch(problem):
    result = problem.benchmark(double, baseline=double, bytes=2 * X.nbytes, runs=9, warmups=1)
    assert (result.device, result.cold, result.baseline.device) == ("cuda", True, "cuda")
    assert 0 < min(result.samples) < min(result.wall_samples)
    assert result.method != "the host's clock" and result.device_name in str(result)
    assert 0 < result.bandwidth_share < 1


def test_work_on_a_side_stream_is_timed(problem):
    stream = cuda.stream()
    kernel = refcheck.launcher(lambda x, y: double_slowly[1, 64, stream](x, y, STEPS))
    result = problem.benchmark(kernel, **QUICK)
    assert min(result.samples) > HALF_THEIR_SECONDS and result.method != "the host's clock"


def test_work_on_a_non_blocking_stream_is_timed(torch):
    side = torch.cuda.Stream()
    stream = cuda.external_stream(side.cuda_stream)

    def with_numba(x, y):
        double_slowly[1, 64, stream](x, y, STEPS)

    def with_pytorch(x, y):
        with torch.cuda.stream(side):
            torch.cuda._sleep(4 * STEPS)
            torch.mul(x, 2, out=y)

    inputs = torch.from_numpy(X).cuda(), refcheck.out(64, "float32")
    problem = refcheck.prepare(lambda x: 2 * x, inputs)
    result = problem.benchmark(refcheck.launcher(with_numba), baseline=with_pytorch, **QUICK)
    for each in (result, result.baseline):
        assert min(each.samples) > HALF_THEIR_SECONDS and each.method != "the host's clock"


def test_a_cached_answer_fails(problem):
    answer = cuda.to_device(2 * X)
    with pytest.raises(refcheck.ValidationError, match="a cached answer"):
        problem.benchmark(refcheck.launcher(lambda x, y: y.copy_to_device(answer)), **QUICK)


def test_a_cache_keyed_on_the_values_works_in_every_timed_run(problem):
    answers = {}

    @refcheck.launcher
    def kernel(x, y):
        key = x.copy_to_host().tobytes()
        if key not in answers:
            answers[key] = cuda.device_array(64, "float32")
            double_slowly[1, 64](x, answers[key], STEPS)
        y.copy_to_device(answers[key])

    assert min(problem.benchmark(kernel, **QUICK).samples) > HALF_THEIR_SECONDS


def test_work_on_the_host_gets_the_wall_time(problem):
    kernel = refcheck.launcher(lambda x, y: y.copy_to_device(2 * x.copy_to_host()))
    result = problem.benchmark(kernel, **QUICK)
    assert any("host" in warning for warning in result.warnings)
    assert result.samples == result.wall_samples or "CUPTI's records" not in result.method


def test_a_wrapper_of_host_arrays_is_timed_with_its_copies(problem):
    def kernel(x, y):
        result = cuda.device_array(64, "float32")
        double_slowly[1, 64](cuda.to_device(x), result, STEPS)
        result.copy_to_host(y)

    result = problem.benchmark(kernel, **QUICK)
    assert result.device == "cuda" and "its own copies" in str(result)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_tensors_and_a_peer_that_returns_its_result(torch, dtype):
    a, b = (
        torch.from_numpy(normal(64, 64, seed=n)).to("cuda", getattr(torch, dtype)) for n in (0, 1)
    )
    problem = refcheck.prepare(torch.maximum, (a, b.T, refcheck.out((64, 64), dtype)))
    result = problem.benchmark(
        lambda a, b, c: torch.maximum(a, b, out=c), baseline=torch.maximum, **QUICK
    )
    assert result.speedup > 0
    assert not [w for w in result.warnings if "baseline" in w or "cached" in w]


def test_inout_is_restored():
    @refcheck.launcher
    def in_place(x):
        double(x, x)

    problem = refcheck.prepare(lambda x: 2 * x, (refcheck.inout(np.copy(X)),))
    assert "cached" not in str(problem.benchmark(in_place, **QUICK))
