"""What the text of a report shows, and that it stays short."""

import json
import linecache
import re
from dataclasses import replace

import numpy as np
import pytest

import refcheck
from refcheck import RMS, Exact, Finding, Pointwise, Report, Strided, presets
from refcheck.findings import Access
from tests.support import on


def suggested(report):
    return eval(re.search(r"would pass with (Pointwise\(.*\))", str(report))[1])


@pytest.mark.parametrize("strategy", [None, Exact(), RMS(1e-9), presets.tensile("float32")])
@pytest.mark.parametrize("seed", range(6))
def test_the_tolerance_shown_passes(device, strategy, seed):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=200) * 10.0 ** rng.integers(-2, 4, 200)
    expected[: seed % 3] = 0
    actual = expected * (1 + 0.01 * rng.normal(size=200)) + (seed % 2) * rng.normal(size=200)
    actual = on(device, actual.astype("f4"))
    report = refcheck.compare(actual, expected, strategy)
    rule = suggested(report)
    assert refcheck.compare(actual, expected, rule)
    assert not refcheck.compare(actual, expected, Pointwise(rtol=rule.rtol / 2, atol=rule.atol / 2))
    assert Pointwise(**json.loads(report.to_json())["outputs"][0]["would_pass"]) == rule


def test_the_tolerance_keeps_equal_nan_and_knows_of_samples():
    report = refcheck.compare([np.nan, 1025.0], [np.nan, 1024.0], Pointwise(equal_nan=True))
    assert suggested(report) == Pointwise(atol=1, equal_nan=True)
    expected = np.linspace(1, 2, 99)
    report = refcheck.compare(expected.astype("f4"), expected, Strided(Pointwise(rtol=1e-12), 9))
    assert f"would pass with {suggested(report)} as the inner strategy" in str(report)


def test_no_tolerance_passes_nan():
    text = str(refcheck.compare([np.nan, 3.0], [1.0, 1.0]))
    assert "no tolerance would pass" in text
    assert "would pass with" not in text


def test_the_worst_elements_come_in_order():
    text = str(refcheck.compare([2, 9, 0, 5, 1], [0] * 5))
    assert re.findall(r"actual\[(\d)\] is (\d), expected 0, allowed error 0", text) == [
        ("1", "9"),
        ("3", "5"),
        ("0", "2"),
    ]


def test_a_located_fault_shows_its_source_even_from_a_notebook_cell(monkeypatch):
    cell = ["def kernel(y):\n", "    y[0] = 1\n", "    total = y[0]\n"]
    monkeypatch.setitem(linecache.cache, "<cell-3>", (0, None, cell, "<cell-3>"))
    accesses = tuple(Access("reads", (0, 0, 0), (0, 0, 0), line, "<cell-3>") for line in (3, 2))
    race = Finding("race", "a race", "y", 3, "<cell-3>", accesses=accesses)
    lost = Finding("crash", "no source", line=9, file="missing.py")
    assert str(Report((race, lost), (), (), "cpu")).splitlines()[1:] == [
        "  race at <cell-3>:3: a race",
        "    3 | total = y[0]",
        "    2 | y[0] = 1",
        "  crash at missing.py:9: no source",
    ]


@pytest.mark.parametrize("count", [1, 3, 50])
@pytest.mark.parametrize("height", [1, 5, 200])
def test_text_fits_30_lines_whatever_it_holds(count, height):
    expected = np.random.default_rng(0).normal(size=(9, 9))
    report = refcheck.compare([expected * 2] * count, [expected] * count)
    tall = "\n".join(["words"] * height)
    accesses = tuple(Access("reads", (0, 0, 0), (0, 0, 0), line, __file__) for line in (1, 3))
    races = (Finding("race", tall, line=1, file=__file__, accesses=accesses),) * count
    report = replace(
        report,
        findings=races + report.findings,
        warnings=(tall,) * count,
        outputs=tuple(replace(output, notes=(tall,)) for output in report.outputs),
        kernel=tall,
        not_checked=(tall,),
    )
    text = str(report)
    assert len(text.splitlines()) <= 30
    assert all(words in text for words in ("mismatch:", "worst:", "hint (scaled)"))
