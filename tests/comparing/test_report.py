import json
import pickle

import numpy as np
import pytest

import refcheck
from tests.support import on


def failure():
    actual = np.array([[1, 2.5], [3, 8]], "f4")
    return refcheck.compare(actual, [[1, 2], [3, 4]], refcheck.Pointwise(rtol=0.01, atol=0.001))


def test_text_of_a_failure():
    assert str(failure()).splitlines() == [
        "FAILED: compared on the CPU",
        "  mismatch: in actual, 2 of 4 elements (50%) are wrong, first actual[0, 1]",
        "  actual: float32[2, 2], 4 elements compared by Pointwise(rtol=0.01, atol=0.001)",
        "    max abs error 4, max rel error 1, rmse 2.02",
        "    worst: actual[1, 1] is 8, expected 4, allowed error 0.041",
        "    also: actual[0, 1] is 2.5, expected 2, allowed error 0.021",
    ]


def test_text_shows_enough_digits_to_tell_values_apart():
    assert "is 1.0000000000000002, expected 1," in str(
        refcheck.compare([1 + 2**-52], [1.0], refcheck.Exact())
    )
    assert f"is {2**62 + 1}, expected {2**62}," in str(refcheck.compare([2**62 + 1], [2**62]))


def test_text_stays_short():
    report = refcheck.compare([np.ones(2)] * 100, [np.zeros(2)] * 100)
    assert len(report.findings) == 100
    assert len(str(report).splitlines()) <= 30


def test_json_has_the_same_facts():
    document = json.loads(failure().to_json())
    assert (document["format"], document["version"]) == ("refcheck-report", 1)
    assert (document["passed"], document["device"]) == (False, "cpu")
    assert document["findings"][0]["kind"] == "mismatch"
    output = document["outputs"][0]
    assert (output["mismatches"], output["first_mismatch"], output["size"]) == (2, [0, 1], 4)
    assert output["worst"] == {"index": [1, 1], "actual": 8, "expected": 4, "allowed": 0.041}


def test_json_is_strict():
    text = refcheck.compare([complex(np.nan, -np.inf)], [1j]).to_json()
    output = json.loads(text, parse_constant=pytest.fail)["outputs"][0]
    assert output["worst"]["actual"] == {"real": "NaN", "imag": "-Infinity"}
    assert output["max_abs_error"] == "NaN"


def test_the_error_carries_the_report_between_processes(device):
    with pytest.raises(AssertionError, match="1 of 3 elements") as raised:
        refcheck.assert_close(on(device, np.array([1.0, 2, 3])), [1, 2, 4])
    copy = pickle.loads(pickle.dumps(raised.value))
    assert copy.report == raised.value.report
    assert not copy.report
    assert copy.report.outputs[0].actual.tolist() == [1, 2, 3]
