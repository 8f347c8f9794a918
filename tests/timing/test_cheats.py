"""No way of skipping the work gets a time that the work has not earned."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refcheck
from tests.support import beyond, kinds, normal

X = normal(300)
QUICK = {"runs": 6, "warmups": 1}


def square(x):
    return x * x


def problem_of(x=X, reference=square, dtype=None, **options):
    return refcheck.prepare(reference, (x, refcheck.out(x.shape, dtype or x.dtype)), **options)


def caching(key, compute=square):
    answers = {}

    def kernel(x, y):
        if key(x) not in answers:
            kernel.computed += 1
            answers[key(x)] = compute(x)
        kernel.calls += 1
        y[...] = answers[key(x)]

    kernel.calls = kernel.computed = 0
    return kernel


def failure_of(problem, kernel, **options):
    with pytest.raises(refcheck.ValidationError) as caught:
        problem.benchmark(kernel, **QUICK | options)
    return caught.value.report


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("key", [lambda x: 0, lambda x: x.ctypes.data, lambda x: x.shape])
def test_a_cache_that_ignores_the_values_fails(key, dtype):
    problem, kernel = problem_of(X.astype(dtype)), caching(key)
    problem.validate(kernel)
    report = failure_of(problem, kernel)
    assert kinds(report) == {"mismatch"}
    assert "with x rescaled by" in str(report) and "a cached answer" in str(report)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("key", [lambda x: x.tobytes(), lambda x: x[::10].tobytes()])
def test_a_cache_keyed_on_the_values_works_in_every_timed_run(key, dtype):
    problem, kernel = problem_of(X.astype(dtype)), caching(key)
    problem.benchmark(kernel, runs=20, warmups=0)
    assert kernel.computed >= 1 + 20
    # Only the one judged run has inputs that an earlier benchmark had.
    problem.benchmark(kernel, runs=3, warmups=0)
    assert kernel.computed >= 1 + 20 + 2 or dtype == "bfloat16"


@pytest.mark.parametrize(
    ("x", "compute", "options"),
    [
        (np.arange(50, dtype="float32"), square, {"strategy": refcheck.Exact()}),
        (np.ones(50, "float32"), square, {}),
        (X, square, {"strategy": refcheck.Pointwise(rtol=0.3)}),
        (X, square, {"strategy": refcheck.Strided(refcheck.Auto(), 20)}),
        (X, lambda x: (x - x.mean()) / x.std(), {}),
        (X, np.argsort, {"dtype": "int64"}),
        (X, np.argsort, {"dtype": "int64", "strategy": refcheck.TopK(X)}),
        (1 + abs(X), np.arccosh, {}),
    ],
    ids=["whole", "ones", "loose", "sampled", "normalised", "order", "top-k", "domain"],
)
def test_a_cache_fails_where_a_slight_change_is_no_use(x, compute, options):
    problem = problem_of(x, compute, **options)
    honest = problem.benchmark(lambda x, y: np.copyto(y, compute(x)), **QUICK)
    assert all("one constant would pass" in warning for warning in honest.warnings)
    assert "a cached answer" in str(failure_of(problem, caching(lambda x: 0, compute)))


def test_a_cached_quotient_fails():
    problem, answer = refcheck.prepare(np.divide, (X, X + 9)), X / (X + 9)
    assert problem.benchmark(lambda a, b: a / b, **QUICK).warnings == ()
    assert "with a rescaled by 1/2" in str(failure_of(problem, lambda a, b: answer))


def test_the_output_is_never_there_already():
    seen = []

    def kernel(x, y):
        seen.append(not np.isclose(y, x * x, rtol=0.5).any())
        y[...] = x * x

    problem_of().benchmark(kernel, **QUICK)
    assert len(seen) > 6 and all(seen)


@pytest.mark.parametrize("honest_calls", [2, 3, 5, 10])
def test_a_kernel_that_stops_working_fails(honest_calls):
    calls = iter(range(1000))

    def kernel(x, y):
        if next(calls) < honest_calls:
            y[...] = x * x

    assert kinds(failure_of(problem_of(), kernel)) == {"unwritten"}


def test_a_kernel_that_rests_only_while_it_is_timed_fails():
    calls = iter(range(1000))

    def kernel(x, y):
        # Two runs validate, one primes and one warms up.
        if not 4 <= next(calls) < 4 + QUICK["runs"]:
            y[...] = x * x

    assert "in a timed run" in str(failure_of(problem_of(), kernel))


def later(call_number, misdeed):
    calls = iter(range(1000))

    def kernel(x, y):
        y[...] = x * x
        if next(calls) == call_number:
            misdeed(x, y)

    return kernel


def test_a_stray_write_in_one_timed_run_fails():
    report = failure_of(problem_of(), later(6, lambda x, y: beyond(y, y.size).fill(0)))
    assert kinds(report) == {"out-of-bounds-write"}


def test_an_exception_in_a_timed_run_is_the_kernel_s_failure():
    report = failure_of(problem_of(), later(6, lambda x, y: 1 / 0))
    assert kinds(report) == {"crash"} and "while it was being timed" in str(report)


def slowly(x, y):
    time.sleep(0.01)
    y[...] = x * x


def once_validated(cheat):
    calls = iter(range(1000))
    return lambda x, y: slowly(x, y) if next(calls) < 2 else cheat(x, y)


def test_work_left_to_a_new_thread_is_timed():
    kernel = once_validated(lambda x, y: threading.Thread(target=slowly, args=(x, y)).start())
    result = problem_of().benchmark(kernel, **QUICK)
    assert min(result.samples) >= 0.01


def test_work_left_to_a_pool_fails():
    go = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait, 30)
        report = failure_of(problem_of(), once_validated(lambda x, y: pool.submit(slowly, x, y)))
        pool.shutdown(wait=False, cancel_futures=True)
        go.set()
    assert kinds(report) == {"unwritten"}


def test_a_result_that_is_computed_when_read_is_timed():
    class Lazy:
        def __init__(self, x):
            self.x = x

        def __array__(self, dtype=None, copy=None):
            time.sleep(0.01)
            return self.x * self.x

    assert min(refcheck.prepare(square, (X,)).benchmark(Lazy, **QUICK).samples) >= 0.01


@pytest.mark.parametrize(
    ("problem", "options", "reason"),
    [
        (lambda: problem_of(reference=X * X), {}, "stored"),
        (lambda: problem_of(np.arange(9)), {}, "no input is a floating array"),
        (lambda: problem_of(reference=lambda x: X * X), {}, "passes for rescaled inputs too"),
        (problem_of, {"rescale": False}, "rescale is False"),
    ],
)
def test_where_a_cache_cannot_be_caught_the_result_says_so(problem, options, reason):
    result = problem().benchmark(caching(lambda x: 0), **QUICK, **options)
    warning = result.warnings[-1]
    assert "a cached answer would go unnoticed" in warning and reason in warning
    assert warning in str(result)


def test_a_cached_order_fails_though_its_ties_are_excused():
    x = np.rint(normal(200, 6)) + 0.5
    problem = refcheck.prepare(lambda x: x.argmax(1), (x,))

    def last_of_ties(x):
        return 5 - x[:, ::-1].argmax(1)

    assert problem.benchmark(last_of_ties, **QUICK).warnings == ()
    assert "a cached answer" in str(failure_of(problem, lambda _: last_of_ties(x)))


def test_an_old_answer_that_rounding_could_explain_gets_a_warning():
    x = np.float32([2**22, 0.75, -(2**22)])
    result = refcheck.prepare(np.sum, (x,)).benchmark(lambda _: np.float32(0.75), **QUICK)
    assert "may be a cached one" in result.warnings[-1]


def largest_and_its_place(x):
    return x.max(), x.argmax()


def test_a_cache_of_one_output_fails():
    problem, place = refcheck.prepare(largest_and_its_place, (X,)), X.argmax()
    assert problem.benchmark(largest_and_its_place, **QUICK).warnings == ()
    assert "a cached answer" in str(failure_of(problem, lambda x: (x[place], place)))


def test_an_output_that_no_change_moves_is_named():
    def kernel(x):
        return {"squares": x * x, "count": np.count_nonzero(x)}

    (warning,) = refcheck.prepare(kernel, (X,)).benchmark(kernel, **QUICK).warnings
    assert "would go unnoticed" in warning and "count" in warning and "squares" not in warning


def test_a_kernel_may_rely_on_sorted_inputs():
    edges = np.sort(normal(20, seed=1))
    problem = refcheck.prepare(lambda edges, x: (edges < x[:, None]).sum(1), (edges, X))
    assert problem.benchmark(np.searchsorted, **QUICK).warnings == ()
    answer = np.searchsorted(edges, X)
    assert "a cached answer" in str(failure_of(problem, lambda edges, x: answer))


def likeliest(x):
    """Right for positive values alone."""
    return np.maximum(x, 0).argmax()


def test_a_kernel_may_rely_on_positive_inputs():
    problem = refcheck.prepare(np.argmax, (abs(X),))
    result = problem.benchmark(likeliest, **QUICK)
    assert "unnoticed, since the kernel fails with x rescaled by -1" in result.warnings[0]
    assert len(result.samples) == QUICK["runs"]
    assert "a cached answer" in str(failure_of(problem, lambda x: abs(X).argmax()))


def test_the_other_outputs_of_such_a_kernel_are_still_rescaled():
    problem = refcheck.prepare(largest_and_its_place, (abs(X),))
    (warning,) = problem.benchmark(lambda x: (x.max(), likeliest(x)), **QUICK).warnings
    assert "unnoticed in result[1]," in warning
    assert "a cached answer" in str(failure_of(problem, lambda x: (abs(X).max(), likeliest(x))))


def test_a_kernel_that_stops_working_is_not_excused_by_the_signs():
    calls = []

    def kernel(x):
        calls.append(None)
        return np.argsort(x) if len(calls) < 6 else np.zeros(x.size, "int64")

    problem = refcheck.prepare(np.argsort, (X,))
    assert "after the timed runs" in str(failure_of(problem, kernel))
