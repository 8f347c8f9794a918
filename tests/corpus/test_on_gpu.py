"""The kernels are right on real hardware too, and the emulator computes what a GPU does."""

import numpy as np
import pytest

from refcheck import Exact, Pointwise, Unordered, check, validate
from refcheck.strategies.pair import Verdict
from tests.corpus.catalogue import BUILDERS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", BUILDERS)]


class Rejecting:
    """A report keeps the values of failed outputs only."""

    def judge(self, pair):
        return Verdict(passed=False)


def emulator_values(case):
    report = check(
        case.kernel, case.reference, case.inputs, strategy=Rejecting(), device="cpu", runs=1
    )
    assert {finding.kind for finding in report.findings} == {"mismatch"}, report
    return [np.array(output.actual) for output in report.outputs]


def agreement(case, values):
    """Fused multiply-adds, libdevice and the order of atomics move a float's last bits."""
    if values.dtype.kind in "fc":
        roundings = 1 if values.dtype == np.float16 else 8
        tolerance = roundings * float(np.finfo(values.dtype).eps)
        strategy = Pointwise(rtol=tolerance, atol=tolerance * float(abs(values).mean()))
    else:
        strategy = Exact()
    return Unordered(strategy) if case.unordered else strategy


def test_passes(name):
    case = BUILDERS[name]()
    report = validate(
        case.kernel, case.reference, case.inputs, strategy=case.strategy, device="cuda"
    )
    assert report.device == "cuda"
    assert not report.warnings, report


def test_gives_the_values_of_the_emulator(name):
    case = BUILDERS[name]()
    values = emulator_values(case)
    strategies = [agreement(case, array) for array in values]
    expected = values[0] if len(values) == 1 else tuple(values)
    report = validate(
        case.kernel, lambda *_: expected, case.inputs, strategy=strategies, device="cuda"
    )
    assert [output.checked for output in report.outputs] == [array.size for array in values]
