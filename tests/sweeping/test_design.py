"""Which cases a sweep runs."""

import math

import numpy as np
import pytest

import refcheck
from refcheck.sweeping.cases import rng_for
from refcheck.sweeping.design import Design, is_prime
from refcheck.sweeping.space import Space, axes_of
from tests.support import run_script
from tests.sweeping.edge_bugs import BUGS, ONE, THREE, TWO, TYPED
from tests.sweeping.harness import QUICK, failure, right, tried


def drawn(sizes, seed, count=100):
    space = Space(axes_of(sizes), ["as built"], ["as built"])
    return [space.case_at(point)[0] for point in Design(space, seed).draw(count, {})]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [ONE, TWO, TYPED, THREE], ids="-".join)
def test_every_seed_meets_every_edge_bug(sizes):
    bugs = {bug.when: bug.shows for bug in BUGS if bug.sizes is sizes and bug.is_always_found}
    assert bugs
    for seed in range(20 if len(sizes) < 3 else 4):
        cases = drawn(sizes, seed)
        assert [when for when, shows in bugs.items() if not any(shows(**c) for c in cases)] == []


def test_cases_are_distinct_within_bounds_and_smallest_first():
    cases = [tuple(case.values()) for case in tried({"m": (5, 300), "k": (1, 1000)})]
    assert len(set(cases)) == len(cases) == 100
    assert all(type(m) is int and 5 <= m <= 300 and 1 <= k <= 1000 for m, k in cases)
    assert list(map(math.prod, cases)) == sorted(map(math.prod, cases))
    assert (cases[0], cases[-1]) == ((5, 1), (300, 1000))


def test_the_seed_decides_the_cases():
    assert drawn(ONE, 1) == drawn(ONE, 1) != drawn(ONE, 2)


def test_a_small_space_is_run_whole_and_once():
    cases = tried({"n": (0, 3), "flag": [False, True], "tile": [8, 16, 8]})
    assert sorted(tuple(case.values()) for case in cases) == [
        (n, flag, tile) for n in range(4) for flag in (False, True) for tile in (8, 16)
    ]


def test_a_space_just_larger_than_the_sweep_repeats_nothing():
    assert len({tuple(case.values()) for case in drawn({"m": (1, 10), "n": (1, 11)}, 0)}) == 100


@pytest.mark.parametrize("size", [(1, 2**30), (2**40, 2**60), (-50, 5000), (-900, -3)])
def test_any_range_is_drawn_with_its_bounds(size):
    values = [case["n"] for case in drawn({"n": size}, 0)]
    assert (len(set(values)), min(values), max(values)) == (100, *size)


def test_a_range_keeps_its_step():
    assert {case["k"] % 8 for case in drawn({"k": range(8, 5000, 8)}, 0, 600)} == {0}


def test_choices_may_be_any_objects_and_arrive_as_they_are():
    choices = [np.dtype("f4"), "f4", [1, 2], {"a": 1}, np.zeros(3), lambda: 0, (1, 2), None]
    assert [id(case["c"]) for case in tried({"c": choices})] == list(map(id, choices))


def test_is_prime():
    primes = [n for n in range(2, 3000) if all(n % d for d in range(2, n))]
    assert list(filter(is_prime, range(-3, 3000))) == primes
    assert is_prime(2**61 - 1) and not is_prime(3215031751)


def test_skipped_cases_do_not_count():
    def build(rng, m, k):
        return right(rng) if m % 8 == 0 and k % 16 == 0 else None

    report = refcheck.sweep(build, TWO, **QUICK)
    assert report.cases == 100 and report.skipped > 0
    assert f"{report.skipped:,} more skipped" in str(report)


def test_a_sweep_says_when_few_cases_were_valid():
    def build(rng, n):
        return right(rng) if n == 1 else pytest.skip("not valid")

    report = refcheck.sweep(build, {"n": (1, 10**4)}, cases=5)
    assert report.cases == 1 and "only 1 of the 5 cases ran" in report.warnings[0]


def test_a_sweep_that_ran_no_case_fails():
    report = failure(lambda rng, n: None, {"n": (1, 50)})
    assert (report.passed, bool(report), report.smallest) == (False, False, None)
    assert str(report).startswith("FAILED: the sweep ran no case")


def test_a_case_depends_on_the_seed_and_its_sizes_alone():
    def numbers(sizes, **options):
        seen = {}

        def build(rng, n, kind):
            seen[n, kind] = rng.random()
            return right(rng)

        refcheck.sweep(build, sizes, **QUICK | options)
        return seen

    wide, alone = {"n": (1, 9), "kind": ["a", "b"]}, {"kind": ["b"], "n": [7]}
    assert len(set(numbers(wide).values())) == 18
    assert numbers(wide)[7, "b"] == numbers(alone)[7, "b"] != numbers(alone, seed=1)[7, "b"]


def test_a_cases_rng_is_the_same_in_another_process():
    sizes = "dict(a='x', b=lambda: 0, c=object(), d=np.dtype('f2'), e=({'k'}, 1.5), f=np.add)"
    printed = run_script(
        f"""
        import numpy as np
        from refcheck.sweeping.cases import rng_for
        print(rng_for(3, {sizes}).random())
        """,
        PYTHONHASHSEED=123,
    )
    assert float(printed) == rng_for(3, eval(sizes, {"np": np})).random()
