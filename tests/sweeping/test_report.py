"""What a sweep tells."""

import enum
import json
import pickle

import numpy as np
import pytest

import refcheck
from refcheck.report.html import Entry
from tests.sweeping.edge_bugs import build_with
from tests.sweeping.harness import QUICK, failure, right

SIZES = {"n": (1, 100), "mode": ["plain", "<b>"]}


@pytest.fixture(scope="module")
def report():
    build = build_with(lambda n, mode: n % 32 == 1 and n > 1 and mode == "<b>")
    return failure(build, SIZES, **QUICK)


def test_the_text_has_the_case_and_the_picture(report):
    lines = str(report).splitlines()
    assert lines[0] == "FAILED: the sweep of the kernel fails at n=33, mode='<b>'"
    assert lines[2].startswith("    mismatch: ")
    start = lines.index("  With one size changed at a time (. passed, X failed):")
    assert lines[start + 1 : start + 4] == [
        "    n     ................................X...............................X",
        "          1                               33                              65",
        "    mode  . plain   X <b>",
    ]


def test_it_is_a_report_of_the_smallest_case(report):
    assert isinstance(report, refcheck.Report) and not report
    assert report.findings == report.smallest.report.findings
    np.testing.assert_allclose(report.outputs[0].actual - report.outputs[0].expected, 1)
    assert (report.device, report.hints) == ("cpu", report.smallest.report.hints)


def test_json(report):
    document = json.loads(report.to_json())
    assert (document["format"], document["version"]) == ("refcheck-sweep", 1)
    assert document["passed"] is False and document["findings"][0]["kind"] == "mismatch"
    assert document["smallest"]["sizes"] == {"n": 33, "mode": "<b>"}
    assert document["smallest"]["report"]["format"] == "refcheck-report"
    assert document["strips"][1]["marks"] == ["passed", "failed"]


def test_html_shows_the_sizes_and_keeps_text_as_text(report):
    fragment = report._repr_html_()
    assert "<title>n=65: failed</title>" in fragment and "<title>n=64: passed</title>" in fragment
    for markup in (fragment, refcheck.html_page(report), Entry.of("sweep", report).body):
        assert "n=33" in markup and "mismatch" in markup and "<b>" not in markup
        assert "on logarithmic axes" in markup and "cannot be shown" not in markup


def test_a_pass_says_how_much_ran_and_gathers_warnings():
    def build(rng, n):
        return lambda x: x + x, lambda x: 2 * x, (rng.random(4) * (n % 4),)

    report = refcheck.sweep(build, {"n": (1, 12)})
    assert report and report.smallest is None and report.outputs[0].checked == 4
    assert str(report).startswith("PASSED: the kernel ran on the CPU, in 12 cases")
    (warning,) = report.warnings
    assert warning.startswith("zeros would pass") and "(in 3 of 12 cases, first n=4)" in warning
    assert "PASSED" in report._repr_html_() and json.loads(report.to_json())["cases"] == 12


def test_it_pickles_whatever_the_choices_are():
    sizes = {"n": (1, 9), "op": [lambda: 0], "dtype": [np.dtype("f2")]}
    report = failure(build_with(lambda n, op, dtype: n > 3), sizes)
    copy = pickle.loads(pickle.dumps(refcheck.ValidationError(report))).report
    assert copy.smallest.sizes == {"n": 4, "op": "<lambda>", "dtype": np.dtype("f2")}
    assert "X" in str(copy) and copy.findings == report.findings and copy._repr_html_()
    assert pickle.loads(pickle.dumps(refcheck.sweep(right, {"n": (1, 3)})))


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize(
    "choice",
    [np.float16, np.dtype("f2"), np.int64(3), np.add, Mode.FAST, (1, "a"), float("inf"), object()],
    ids=lambda choice: type(choice).__name__,
)
def test_the_line_reproduces_the_case(choice):
    def make(rng, n, c):
        def kernel(x):
            return 2 * x + (n > 2 and not x.flags.c_contiguous and x.max() > 1000)

        return kernel, lambda x: 2 * x, (rng.random((2, n)),)

    options = {"layouts": True, "values": ["as built", "large"], "seed": 7}
    with pytest.raises(refcheck.ValidationError) as first:
        refcheck.sweep(make, {"n": (1, 4), "c": [choice]}, strategy=refcheck.Exact(), **options)
    case = first.value.report.smallest
    assert (case.sizes["n"], case.layout, case.values) == (3, "transposed", "large")
    assert str(first.value).splitlines()[-1].strip() == case.reproduce
    with pytest.raises(refcheck.ValidationError) as second:
        eval(case.reproduce)
    again = second.value.report
    assert (again.cases, again.smallest.sizes) == (1, case.sizes)
    np.testing.assert_array_equal(again.outputs[0].actual, case.report.outputs[0].actual)


def test_the_line_finds_a_lambda_in_its_list_or_says_what_it_assumes():
    build, ops = build_with(lambda op: op()), [lambda: False, lambda: True]
    with pytest.raises(refcheck.ValidationError, match=r"sweep\(build, \{'op': \[ops\[1\]\]\}"):
        refcheck.sweep(build, {"op": ops})
    with pytest.raises(refcheck.ValidationError, match="# with sizes as in the sweep"):
        refcheck.sweep(build, {"op": [lambda: True]})
