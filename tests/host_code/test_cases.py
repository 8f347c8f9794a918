import pytest

from tests.host_code import cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_right_host_code_passes_with_no_warning(case, device):
    if device == "cuda" and "Managed" in case.body:
        pytest.skip("only the emulator gets managed memory")
    if device == "cuda" and "lock_guard" in case.body:
        pytest.skip("a first launch may wait for the callback, while the host holds its mutex")
    report = cases.check(case, device=device)
    assert report.passed and not report.warnings, report
    assert report.device == device


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param(case, fault, id=f"{case.name}-{n}")
        for case in cases.CASES
        for n, fault in enumerate(case.faults)
    ],
)
def test_a_fault_gets_its_kind_and_its_line(case, fault):
    report = cases.check(case, fault, device="cpu")
    found = [finding for finding in report.findings if finding.kind == fault.kind]
    assert found, report
    lines = {each.line for finding in found for each in (finding, *finding.accesses)}
    assert fault.at == "" or cases.line_of(case, fault) in lines, report


def test_an_overrun_of_managed_memory_names_its_array():
    (case,) = (case for case in cases.CASES if case.name == "managed memory")
    report = cases.check(case, case.faults[-1], device="cpu")
    assert "y[499] at line" in report.findings[0].message, report
