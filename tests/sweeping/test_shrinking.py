"""From the first failure to the smallest."""

import ctypes
from dataclasses import replace

import pytest

import refcheck
from refcheck.run.failures import device_fault
from refcheck.sweeping import cases
from tests.support import kinds, run_script
from tests.sweeping import kernels
from tests.sweeping.edge_bugs import BUGS, ONE, TWO, build_with
from tests.sweeping.harness import QUICK, failure, right, smallest, tried


@pytest.mark.slow
def test_every_seed_shrinks_the_lone_tail_to_3_by_65():
    # The limit leaves out the slow proof that nothing smaller fails.
    assert {smallest(BUGS[0].shows, TWO, seed=seed, shrink=60) for seed in range(20)} == {(3, 65)}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS[1::3], ids=lambda b: b.when)
def test_edge_bugs_shrink_to_their_smallest(bug):
    assert smallest(bug.shows, bug.sizes, seed=5) == bug.smallest


@pytest.mark.parametrize(
    ("build", "sizes", "wanted", "kind"),
    [
        (kernels.wrong_rows, TWO, {"m": 3, "k": 65}, "mismatch"),
        (kernels.overrun, ONE, {"n": 128}, "out-of-bounds-write"),
        (kernels.racing, ONE, {"n": 65}, "race"),
    ],
)
def test_numba_kernels_on_the_emulator(build, sizes, wanted, kind):
    report = failure(build, sizes, device="cpu", strategy=refcheck.Pointwise(rtol=1e-5))
    assert (report.smallest.sizes, report.findings[0].kind) == (wanted, kind)
    assert type(report.smallest.sizes) is dict


def test_a_periodic_bug_far_up_a_huge_range():
    report = failure(build_with(lambda n: n % 32 == 1 and n > 100_000), {"n": (1, 2**30)}, **QUICK)
    assert report.smallest.sizes == {"n": 100_001} and report.shrink_runs < 1000
    assert "too many smaller sizes" in str(report)


@pytest.mark.parametrize(
    ("shows", "wanted"),
    [
        (lambda m, k: m == k and m > 20, (21, 21)),
        (lambda m, k: m * k >= 23 and m * k % 2, (1, 23)),
        (lambda m, k: (m + k) % 32 == 1 and min(m, k) > 4, (5, 28)),
        (lambda m, k: m == 11 or k > 30, (11, 1)),
    ],
)
def test_sizes_that_must_change_together(shows, wanted):
    assert smallest(shows, {"m": (1, 64), "k": (1, 64)}) == wanted


def test_choices_shrink_to_earlier_entries():
    sizes = {"n": (1, 40), "tile": [64, 8, 16, 32]}
    assert smallest(lambda n, tile: n > 9 and tile < 32, sizes) == (10, 8)


@pytest.fixture(scope="module")
def undrawn():
    """A size just under 351 that only shrinking meets."""
    return max(set(range(330, 350)) - {case["n"] for case in tried(ONE)})


def test_shrinking_keeps_the_way_of_failing(undrawn):
    def build(rng, n):
        def kernel(x):
            return x[:2] if n == undrawn else 2 * x + (n > 350)

        return kernel, lambda x: 2 * x, (rng.random(4),)

    report = failure(build, ONE, **QUICK)
    assert (report.smallest.sizes, kinds(report)) == ({"n": 351}, {"mismatch"})
    assert f".o{'.' * (350 - undrawn)}XXX" in str(report) and "o failed in another way" in str(
        report
    )


def test_shrinking_crosses_skipped_cases():
    def build(rng, m, k):
        return None if k % 24 or m > k else build_with(lambda: m > 30 and k > 100)(rng)

    assert failure(build, TWO, **QUICK).smallest.sizes == {"m": 31, "k": 120}


def test_a_mistake_met_while_shrinking_does_not_cost_the_failure(undrawn):
    def build(rng, n):
        if n == undrawn:
            raise ZeroDivisionError
        return build_with(lambda: n > 350)(rng)

    report = failure(build, ONE, **QUICK)
    assert report.smallest.sizes == {"n": 351}
    assert f"with n={undrawn}: build raised ZeroDivisionError" in report.warnings[-1]


def test_shrinking_has_a_limit():
    build = build_with(lambda n: n > 700)
    report = failure(build, ONE, shrink=10, **QUICK)
    assert report.shrink_runs == 10 and "reached its limit" in str(report)
    report = failure(build, ONE, shrink=0, **QUICK)
    assert (report.shrink_runs, report.smallest.sizes) == (0, report.first.sizes)


@pytest.mark.slow
def test_with_isolation_a_crash_is_one_failed_case_and_shrinks():
    def build(rng, n):
        def kernel(x):
            return ctypes.string_at(8) if n % 16 == 1 and n > 20 else 2 * x

        return kernel, lambda x: 2 * x, (rng.random(4),)

    report = failure(build, {"n": (1, 200)}, isolate=True, **QUICK)
    assert (report.smallest.sizes, kinds(report)) == ({"n": 33}, {"crash"})
    assert "SIGSEGV" in str(report)


def test_after_a_gpu_fault_the_failure_is_kept_and_nothing_more_runs(monkeypatch):
    reports = []

    def check(*arguments, **options):
        reports.append(refcheck.check(*arguments, **options))
        fault = device_fault(RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS"))
        return replace(reports[-1], findings=(fault,)) if len(reports) == 20 else reports[-1]

    monkeypatch.setattr(cases, "check", check)
    report = failure(right, ONE, **QUICK)
    assert (len(reports), kinds(report)) == (20, {"crash"})
    assert "ruined the CUDA context" in report.notes[0]
    assert "isolate=True" in report.smallest.reproduce


@pytest.mark.gpu
def test_a_real_gpu_fault_is_kept():
    printed = run_script(
        """
        import numpy as np, refcheck
        from numba import cuda

        @cuda.jit
        def double(x, y, far):
            i = cuda.grid(1)
            if i < x.size:
                y[i + far] = 2 * x[i]

        def build(rng, n):
            inputs = rng.random(n), refcheck.out(n, "float64"), 2**40 * (n > 32)
            return double[1, 64], lambda x, far: 2 * x, inputs

        try:
            refcheck.sweep(build, {"n": (1, 64)}, device="cuda")
        except refcheck.ValidationError as error:
            print(error.report)
        """
    )
    assert "fails at n=33" in printed and "ruined the CUDA context" in printed


def interrupted_at(call, shows):
    calls = []

    def build(rng, n):
        calls.append(n)
        if len(calls) == call:
            raise KeyboardInterrupt
        return build_with(shows)(rng, n=n)

    with pytest.raises(KeyboardInterrupt) as caught:
        refcheck.sweep(build, ONE, **QUICK)
    return caught.value


def test_ctrl_c_keeps_the_failure_found_so_far():
    error = interrupted_at(120, lambda n: n > 700)
    assert isinstance(error, refcheck.ValidationError)
    assert error.report.smallest.sizes["n"] > 700 and "interrupted" in str(error)


def test_ctrl_c_with_no_failure_is_no_pass():
    error = interrupted_at(8, lambda n: False)
    assert not isinstance(error, refcheck.ValidationError)
    assert (error.report.passed, error.report.cases) == (False, 7)
    assert "interrupted, with 7 cases passed" in error.__notes__[0]
