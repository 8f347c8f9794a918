"""`Problem.benchmark` with right kernels."""

import gc
import json
import weakref

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.timing.clocks import Reading
from tests.support import normal
from tests.timing.pretending import PretendedGpu

A, B = normal(20, 30), normal(30, 10)
QUICK = {"runs": 4, "warmups": 1}


def product(a, b, c):
    c[...] = a @ b


@pytest.fixture
def problem():
    return refcheck.prepare(np.matmul, (A, B, refcheck.out((20, 10), "float32")))


def test_the_figures(problem):
    result = problem.benchmark(
        product, baseline=np.matmul, bytes=np.int64(4400), flops=12e3, runs=7
    )
    assert (result.kernel, result.device, result.cold) == ("product", "cpu", False)
    assert (len(result.samples), len(result.baseline.samples), result.warnings) == (7, 7, ())
    assert result.median == sorted(result.samples)[3] == result.wall
    assert 0 <= result.spread <= max(result.samples) - min(result.samples)
    assert result.flops_per_second == 12e3 / result.median
    assert result.bandwidth_share == 4400 / result.median / result.copy_bandwidth
    assert result.speedup == result.baseline.median / result.median
    assert result.report.passed and result.device_name in str(result)
    document = json.loads(result.to_json())
    assert (document["format"], document["version"]) == ("refcheck-benchmark", 1)
    assert (document["median"], document["baseline"]["kernel"]) == (result.median, "matmul")


def test_what_is_not_declared_is_not_shown(problem):
    result = problem.benchmark(product)
    assert 5 <= len(result.samples) <= 100
    assert {result.speedup, result.bytes_per_second, result.bandwidth_share} == {None}
    assert "/s" not in str(result)


def test_html_has_a_chart_and_keeps_names_as_text(problem):
    result = problem.benchmark(product, baseline=np.matmul, baseline_name="<b>peer", **QUICK)
    pages = refcheck.html_page(result), refcheck.html_page({"a": result, "b": result.report})
    for markup in (result._repr_html_(), *pages):
        assert "<svg" in markup and "&lt;b&gt;peer" in markup and "<b>peer" not in markup


def test_a_wrong_kernel_gets_no_time(problem):
    with pytest.raises(refcheck.ValidationError):
        problem.benchmark(lambda a, b, c: c.fill(0), baseline=pytest.fail)


@pytest.mark.parametrize(
    "option",
    [
        {"runs": 0},
        {"runs": 1.5},
        {"warmups": -1},
        {"bytes": "1"},
        {"flops": np.nan},
        {"baseline": A},
        {"repeats": 3},
    ],
    ids=lambda option: next(iter(option)),
)
def test_bad_options_are_named(problem, option):
    with pytest.raises(refcheck.UsageError, match=next(iter(option))):
        problem.benchmark(product, **option)


def test_the_reference_runs_once_more_for_any_number_of_kernels():
    calls = []
    problem = refcheck.prepare(lambda x: calls.append(1) or 2 * x, (A,))
    for kernel in (lambda x: x + x, lambda x: 2 * x):
        problem.benchmark(kernel, baseline=lambda x: 3 * x, **QUICK)
    assert len(calls) == 2


def test_a_problem_is_freed_with_its_last_reference():
    problem = refcheck.prepare(lambda x: 2 * x, (A,))
    gc.disable()
    try:
        problem.benchmark(lambda x: x + x, **QUICK)
        watched = weakref.ref(problem)
        del problem
        assert watched() is None
    finally:
        gc.enable()


def test_inout_is_restored_and_the_caller_s_array_is_left_alone():
    x, seen = np.full(8, 1.5), []

    def double(y):
        seen.append(y[0])
        y *= 2

    refcheck.prepare(lambda y: 2 * y, (refcheck.inout(x),)).benchmark(double, runs=20)
    assert min(seen) >= 1.5 * 15 / 16 and max(seen) == 1.5 and x[0] == 1.5


def test_only_floating_values_change_and_the_layout_stays():
    synchronized, mask, seen = normal(6, 8), np.float32([0, 1, 1, 0]), set()
    inputs = (
        synchronized[:, ::2],
        synchronized[:, :4],
        mask,
        np.arange(4),
        refcheck.bits(normal(4)),
    )

    def kernel(left, right, mask, counts, raw):
        assert left.ctypes.data == right.ctypes.data and left.strides == (32, 8)
        seen.add((left.ctypes.data, mask.tobytes(), counts.tobytes(), raw.tobytes()))
        return (left + right) * mask

    def reference(left, right, mask, *_):
        return np.where(mask, left + right, 0)

    assert refcheck.prepare(reference, inputs).benchmark(kernel, runs=9).warnings == ()
    assert len(seen) <= 3 and len({each[1:] for each in seen}) == 1


class SolvesOldSystem:
    def judge(self, pair):
        return refcheck.Verdict(bool(np.allclose(pair.actual / 2, A)))


def must_be(x):
    assert np.array_equal(x, A)
    return 2 * x


@pytest.mark.parametrize(
    ("function", "strategy"), [(must_be, refcheck.Exact()), (lambda x: 2 * x, SolvesOldSystem())]
)
def test_what_holds_only_for_the_given_inputs_does_not_fail_a_kernel(function, strategy):
    result = refcheck.prepare(function, (A,), strategy=strategy).benchmark(function, **QUICK)
    assert "refuses rescaled inputs" in result.warnings[0]


def test_an_output_is_not_pushed_past_its_range():
    x = np.float16([2e-5, 0.3])
    problem = refcheck.prepare(lambda x: 1 / x, (x,), strategy=refcheck.Pointwise(rtol=1e-3))
    assert problem.benchmark(lambda x: 1 / x, **QUICK).warnings == ()


def test_whole_numbers_stay_whole_for_an_integer_output():
    problem = refcheck.prepare(np.cumsum, (np.arange(9.0), refcheck.out(9, "int32")))
    result = problem.benchmark(lambda x, y: np.copyto(y, np.cumsum(x), "unsafe"), **QUICK)
    assert result.warnings == ()


def test_a_tolerance_that_is_just_missed_on_other_values_is_a_warning():
    problem = refcheck.prepare(
        lambda x: x, (np.float64([1.5, 2.5]),), strategy=refcheck.Pointwise(rtol=1e-6)
    )
    assert "missed the strategy" in problem.benchmark(lambda x: x + 1e-6, **QUICK).warnings[0]


def with_bias(a, b, bias=0):
    with np.errstate(invalid="ignore"):
        return a @ b + bias


@pytest.mark.parametrize(
    "baseline", [product, np.matmul, lambda a, b: a @ b, with_bias, lambda a, b, c: (a @ b).ravel()]
)
def test_the_forms_of_a_baseline(problem, baseline):
    result = problem.benchmark(product, baseline=baseline, **QUICK)
    assert result.speedup > 0 and result.warnings == ()


def test_kwargs_need_not_suit_the_baseline():
    problem = refcheck.prepare(np.negative, (A,), kwargs={"block": 4})
    assert problem.benchmark(lambda x, block: -x, baseline=np.negative, **QUICK).speedup > 0


@pytest.mark.parametrize(
    ("baseline", "words"),
    [(lambda a, b: 2 * a @ b, "fails the strategy"), (lambda a, b: a, "size")],
)
def test_a_wrong_baseline_is_a_warning(problem, baseline, words):
    result = problem.benchmark(product, baseline=baseline, **QUICK)
    assert result.speedup > 0 and words in result.warnings[0]


def test_a_baseline_that_does_not_run(problem):
    def unsupported(a, b, c):
        raise refcheck.UnsupportedError("it needs PyTorch")

    result = problem.benchmark(product, baseline=unsupported, **QUICK)
    assert result.speedup is None and "it needs PyTorch" in result.warnings[0]
    with pytest.raises(refcheck.UsageError, match="the baseline raised ZeroDivisionError"):
        problem.benchmark(product, baseline=lambda a, b, c: 1 / 0)


@cuda.jit
def negate(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = -x[i]


def wrapper(x, y):
    negate[1, 32](x, y)


@pytest.mark.parametrize("kernel", [negate[1, 32], wrapper, refcheck.launcher(wrapper)], ids=type)
def test_the_emulator_s_time_is_never_shown(kernel):
    inputs = normal(32), refcheck.out(32, "float32")
    problem = refcheck.prepare(np.negative, inputs, device="cpu")
    with pytest.raises(refcheck.UnsupportedError, match=r"passed, but is not timed.*emulator"):
        problem.benchmark(kernel)
    assert problem.benchmark(np.negative, baseline=kernel, **QUICK).speedup is None
    with pytest.raises(refcheck.ValidationError):
        refcheck.prepare(np.abs, inputs, device="cpu").benchmark(kernel)


def test_isolation_and_pages_serve_the_first_validation():
    problem = refcheck.prepare(np.negative, (A,), guard=refcheck.InvalidRegion("page-back"))
    assert problem.benchmark(np.negative, **QUICK).median > 0


def test_pytorch():
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(A).bfloat16(), torch.from_numpy(B).bfloat16()
    problem = refcheck.prepare(torch.matmul, (a, b, refcheck.out((20, 10), a.dtype)))
    assert problem.benchmark(product, baseline=torch.matmul, **QUICK).warnings == ()

    def gradient(x):
        (x * x).sum().backward()
        return x.grad

    problem = refcheck.prepare(lambda x: 2 * x, (torch.from_numpy(A).requires_grad_(),))
    assert problem.benchmark(gradient, **QUICK).warnings == ()


def test_jax_s_results_are_waited_for():
    jax = pytest.importorskip("jax")
    results, ready = [], []
    power = jax.jit(lambda x: x @ x @ x)

    def kernel(x):
        results.append(power(x))
        return results[-1]

    with pytest.MonkeyPatch.context() as patch:
        PretendedGpu(patch, lambda result: ready.append(result.is_ready()) or Reading(1e-5))
        x = jax.device_put(normal(300, 300), jax.devices("cpu")[0])
        problem = refcheck.prepare(lambda x: x @ x @ x, (x,), strategy=refcheck.RMS(1e-5))
        problem.benchmark(kernel, **QUICK)
    assert ready == [True] * 4


@pytest.mark.parametrize("cold", [True, False])
def test_on_a_device_runs_alternate_and_only_the_call_is_timed(problem, monkeypatch, cold):
    gpu = PretendedGpu(monkeypatch, lambda result: Reading(2e-5 if result is None else 6e-5))

    def kernel(a, b, c):
        gpu.events.append("kernel")
        product(a, b, c)

    def peer(a, b):
        gpu.events.append("peer")
        return a @ b

    result = problem.benchmark(kernel, baseline=peer, bytes=4e7, runs=3, cold=cold)
    traced = gpu.events[gpu.events.index("trace") + 1 : gpu.events.index("end of trace")]
    flush = ["flush"] * cold
    assert traced == [*flush, "start", "kernel", "stop", *flush, "start", "peer", "stop"] * 3
    assert (result.median, result.cold, len(result.wall_samples)) == (2e-5, cold, 3)
    assert (result.speedup, result.bandwidth_share) == pytest.approx((3, 0.5))
    assert "20.0 us on the GPU (a pretended GPU)" in str(result)
    assert "includes its own copies" in result.warnings[0]


@pytest.mark.parametrize(
    ("reading", "words"), [(Reading(0), "no work"), (Reading(1e-9, 1e-9), "little but copies")]
)
def test_work_that_the_device_did_not_do_gets_the_wall_time(problem, monkeypatch, reading, words):
    PretendedGpu(monkeypatch, lambda result: reading)
    result = problem.benchmark(product, **QUICK)
    assert result.samples == result.wall_samples and words in result.warnings[0]


def test_a_weak_pass_warns_once_at_the_callers_line():
    problem = refcheck.prepare(np.negative, (np.zeros(8), refcheck.out(8, "float64")))
    with pytest.warns(refcheck.WeakCheckWarning) as caught:
        problem.benchmark(lambda x, y: np.copyto(y, -x), runs=2)
    assert [each.filename for each in caught] == [__file__]
