"""Poison, bands and changed inputs, seen through NumPy callables."""

import itertools

import numpy as np
import pytest

from refcheck import Exact, InvalidRegion, Pointwise, TopK, Unordered, check, inout, out, scratch
from refcheck.arrays.view import View
from refcheck.backends.poison import FIRST, poison
from tests.support import beyond, finding, kinds, normal

TYPES = ["bool", "i1", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16", "bfloat16"]
TYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]


def copy(x, y):
    y[...] = x


def same(x):
    return x


@pytest.mark.parametrize("dtype", TYPES)
def test_an_unwritten_element_is_found_where_zero_is_right(dtype):
    def skips_one(x, y):
        y[:3], y[4:] = x[:3], x[4:]

    inputs = np.zeros(9, dtype), out(9, dtype)
    assert check(copy, same, inputs, strategy=Exact())
    report = check(skips_one, same, inputs, strategy=Exact())
    assert kinds(report) == {"unwritten"}
    assert (report.findings[0].argument, report.findings[0].index) == ("y", (3,))


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8", "f2", "f4", "float8_e4m3fnuz"])
def test_a_result_that_equals_the_poison(dtype, runs):
    x = np.full(5, poison(np.dtype(dtype), FIRST, 1))
    options = {"strategy": Pointwise(equal_nan=True), "runs": runs}
    assert check(copy, same, (x, out(5, dtype)), **options)
    assert kinds(check(lambda x, y: None, same, (x, out(5, dtype)), **options)) == {"unwritten"}


def test_no_strategy_excuses_an_unwritten_element():
    report = check(lambda y: None, np.ones(3, "i1"), (out(3, "i1"),), strategy=Pointwise(atol=1e3))
    assert kinds(report) == {"unwritten"}
    assert not report.outputs[0].passed


def test_unwritten_and_wrong_elements_are_told_apart():
    def kernel(x, y):
        y[1:] = x[1:] + 1

    assert kinds(check(kernel, same, (normal(4), out(4, "f4")))) == {"unwritten", "mismatch"}


@pytest.mark.parametrize("strategy", [None, Exact(), Unordered(Exact())], ids=repr)
def test_anything_goes_outside_the_mask(strategy):
    x, lower = normal(5, 5), np.tri(5, dtype=bool)
    inputs = x, out((5, 5), "f4", where=lower)

    def run(kernel):
        return check(kernel, same, inputs, strategy=strategy)

    report = run(lambda x, y: np.copyto(y, x, where=lower))
    assert (report.passed, report.outputs[0].checked, report.outputs[0].size) == (True, 15, 25)
    assert run(lambda x, y: copy(np.where(lower, x, np.inf), y))
    strictly_lower = np.tri(5, k=-1, dtype=bool)
    assert finding(run(lambda x, y: np.copyto(y, x, where=strictly_lower)), "unwritten").count == 5
    assert kinds(run(lambda x, y: copy(x + np.eye(5), y))) == {"mismatch"}


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
@pytest.mark.parametrize("victim", ["x", "work", "y"])
@pytest.mark.parametrize(("offset", "region"), [(-1, "before"), (10, "after"), (1000, "after")])
def test_a_write_beside_any_array(victim, offset, region, dtype):
    def kernel(x, work, y):
        y[:] = x
        beyond({"x": x, "work": work, "y": y}[victim], offset)[0] = 0

    report = check(kernel, same, (np.ones(10, dtype), scratch(10, dtype), out(10, dtype)))
    assert [(f.kind, f.argument, f.region, f.offsets) for f in report.findings] == [
        ("out-of-bounds-write", victim, region, (offset,))
    ]


@pytest.mark.parametrize("offset", [-(2**15), -1, 40, 40 + 2**15 - 1])
def test_the_first_and_last_byte_of_each_band(offset):
    def kernel(y):
        y[:] = 1
        beyond(y.view("u1"), offset)[0] ^= 1

    report = check(kernel, np.ones(10), (out(10, "f4"),))
    assert finding(report, "out-of-bounds-write").offsets == (offset // 4,)


def test_the_three_regions_are_reported_apart():
    def kernel(y):
        y[...] = 1
        for offset in (-2, -1, 3, 4, 9, 13):
            beyond(y, offset)[0] = 1

    report = check(kernel, np.ones((3, 3)), (out((3, 3), "f4", strides=(5, 1)),))
    assert {f.region: f.offsets for f in report.findings} == {
        "before": (-2, -1),
        "gap": (3, 4, 9),
        "after": (13,),
    }
    assert "3 elements written in the gaps between the strides of y, at offsets 3, 4, 9" in str(
        report
    )


def test_a_write_into_the_gap_of_an_input():
    def kernel(x):
        beyond(x, 1)[0] = 0
        return x

    assert finding(check(kernel, same, (normal(10)[::2],)), "out-of-bounds-write").region == "gap"


@pytest.mark.parametrize("dtype", ["u1", "i4", "f2", "f4", "float8_e4m3fnuz"])
def test_copying_one_band_over_another_shows(dtype):
    def copies_one_too_many(x, y):
        y[:] = x
        beyond(y, 8)[:] = beyond(x, 8)

    report = check(copies_one_too_many, same, (np.ones(8, dtype), out(8, dtype)))
    assert kinds(report) == {"out-of-bounds-write"}


def test_a_guard_that_is_off_says_so():
    report = check(copy, same, (normal(4), out(4, "f4")), guard=InvalidRegion("off"))
    assert report.passed
    assert "out-of-bounds writes" in str(report)


def test_a_changed_input_is_found_and_the_caller_s_is_safe():
    def kernel(x):
        x[1, 2] = -0.0
        return x + 1

    x = np.zeros((2, 3))
    found = finding(check(kernel, lambda x: x + 1, (x,)), "input-modified")
    assert (found.argument, found.index, found.count) == ("x", (1, 2), 1)
    assert not np.signbit(x).any()


def test_nan_in_an_input_is_no_change():
    assert check(np.isnan, np.isnan, (np.array([1, np.nan]),))


def test_an_input_may_change_only_where_an_inout_overlaps_it():
    def kernel(whole, part, index):
        whole[index] += 1

    x = np.zeros(6)
    assert check(kernel, [0, 1, 0], (x, inout(x[::2]), 2))
    assert finding(check(kernel, [0, 0, 0], (x, inout(x[::2]), 3)), "input-modified").index == (3,)


def test_copies_keep_strides_alignment_and_aliasing():
    def layout(*arrays):
        first = arrays[0].ctypes.data
        return first % 16, [(a.strides, a.ctypes.data - first) for a in arrays]

    memory = normal(8, 10)
    inputs = memory[1:, 1::3], memory.T, memory[::-1], np.broadcast_to(memory[0], (2, 10))
    seen = []
    assert check(lambda *arrays: seen.append(layout(*arrays)) or 1, 1, inputs)
    assert seen[0] == layout(*inputs)


def test_workspace_is_poisoned_but_not_compared():
    def accumulates(x, work, y, clear):
        if clear:
            work[:2] = 0
        work[:2] += x
        y[:] = work[:2]

    inputs = np.arange(2), scratch(9, "i8"), out(2, "i8")
    assert check(accumulates, same, inputs, kwargs={"clear": True})
    report = check(accumulates, same, inputs, kwargs={"clear": False})
    assert finding(report, "uninitialized-read").argument == "work"


def test_a_maximum_that_swallows_the_poison_is_found():
    def kernel(x, y):
        with np.errstate(invalid="ignore"):
            y[:] = np.where(y > x, y, x)

    report = check(kernel, same, (normal(5), out(5, "f4")))
    assert kinds(report) == {"uninitialized-read"}


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_stray_read_that_reaches_the_result_is_named():
    def kernel(w, x):
        return np.append(x[1:], beyond(x, x.size)) + w

    report = check(kernel, lambda w, x: np.append(x[1:], 0) + w, (normal(5), normal(5, seed=1)))
    assert finding(report, "out-of-bounds-read").argument == "x"


def test_the_first_call_is_the_one_judged():
    calls = itertools.count()

    def wrong_at_first(x, y):
        y[:] = x + (next(calls) == 0)

    report = check(wrong_at_first, same, (normal(4), out(4, "f4")))
    assert report.outputs[0].mismatches == 4
    assert "mismatch" in kinds(report)


def test_a_result_that_drifts_is_nondeterministic_only_beyond_the_strategy():
    def drifting(step):
        calls = itertools.count()
        return lambda x: x + step * next(calls)

    options = {"strategy": Pointwise(atol=1e-3)}
    assert check(drifting(1e-5), same, (normal(4),), **options)
    assert kinds(check(drifting(1), same, (normal(4),), **options)) == {"nondeterministic"}
    assert check(drifting(1), same, (normal(4),), runs=1, **options)


def test_more_runs_find_a_rarer_difference():
    def rarely_wrong():
        calls = itertools.count()
        return lambda x: x + (next(calls) == 5)

    assert check(rarely_wrong(), same, (normal(4),))
    assert kinds(check(rarely_wrong(), same, (normal(4),), runs=8)) == {"nondeterministic"}


def test_a_steadily_wrong_kernel_is_just_wrong():
    assert kinds(check(lambda x: x * np.nan, same, (normal(4),))) == {"mismatch"}


def test_empty_and_zero_dimensional_arrays():
    assert check(copy, same, (np.array(2.5), out((), "f8")))
    assert kinds(check(lambda x, y: None, same, (np.array(2.5), out((), "f8")))) == {"unwritten"}
    report = check(copy, same, (np.empty((0, 3)), out((0, 3), "f8")))
    assert report.passed
    assert "no element" in report.warnings[0]


def test_gaps_are_known_from_the_strides():
    x = np.zeros((4, 6))
    assert not any(View.of(v).has_gaps for v in (x, x.T, x[::-1], x[1:3], x[:0, ::2], x[2:3, :2]))
    assert all(View.of(v).has_gaps for v in (x[:, :5], x[::2], x[:, 0]))


def test_indices_built_on_poison_are_a_finding_under_top_k():
    def kernel(scores, ids):
        ids += np.argsort(-scores)[:4]

    scores = normal(16)
    inputs = scores, out(4, "i8")
    report = check(kernel, lambda s: np.argsort(-s)[:4], inputs, strategy=TopK(scores))
    assert kinds(report) == {"mismatch", "uninitialized-read"}


def test_a_crash_in_a_later_run_is_that_and_nothing_else():
    calls = itertools.count()
    report = check(lambda x: x * [1, 2][next(calls)], same, (normal(4),))
    assert kinds(report) == {"crash"}
    assert "in run 3" in report.findings[0].message


def test_a_whole_array_is_aligned_as_on_a_gpu():
    def kernel(x):
        assert x.ctypes.data % 256 == 0
        return x

    assert all(check(kernel, same, (x,)) for x in [normal(36) for _ in range(8)])
    assert kinds(check(kernel, same, (normal(36)[1:],))) == {"crash"}
