"""No right kernel fails, and no wrong one passes."""

import pytest

from tests.tolerance import (
    application_cases,
    demanding_cases,
    everyday_cases,
    layer_cases,
    step_cases,
)
from tests.tolerance.arithmetic import Draw
from tests.tolerance.margins import reports_of

CASES = everyday_cases.CASES | demanding_cases.CASES | step_cases.CASES | application_cases.CASES
CASES |= layer_cases.CASES


def assert_judged_rightly(name, seed):
    right, wrong = reports_of(CASES[name](Draw(seed)))
    for kernel, report in right.items():
        assert report.passed, f"false alarm on {kernel!r}, seed {seed}:\n{report}"
    for kernel, report in wrong.items():
        kinds = [finding.kind for finding in report.findings]
        assert kinds == ["mismatch"], f"missed {kernel!r}, seed {seed}:\n{report}"


@pytest.mark.parametrize("name", CASES)
def test_one_seed(name):
    assert_judged_rightly(name, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_more_seeds(name):
    for seed in range(1, 21 if name in everyday_cases.CASES else 6):
        assert_judged_rightly(name, seed)


def test_the_everyday_cases_are_all_there():
    cases = [build(Draw(0)) for build in everyday_cases.CASES.values()]
    assert sum(len(case.right) for case in cases) == 48
    assert sum(len(case.wrong) for case in cases) == 43
