import pytest

from tests.cuda_cpp.case import line_of
from tests.triton_kernels import communicating, everyday, hopper

CASES = everyday.CASES + communicating.CASES + hopper.CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_right_kernel_passes_with_no_warning(case, device):
    report = case.check(device=device)
    assert report.passed and not report.warnings, report
    assert report.device == device


@pytest.mark.parametrize(
    ("case", "fault"),
    [pytest.param(c, f, id=f"{c.name}-{n}") for c in CASES for n, f in enumerate(c.faults)],
)
def test_a_fault_gets_its_kind_its_array_and_its_line(case, fault):
    assert case.source.count(fault.old) == 1
    source = case.source.replace(fault.old, fault.new)
    report = case.check(source)
    found = [
        f for f in report.findings if f.kind == fault.kind and fault.argument in (None, f.argument)
    ]
    assert found, report
    if fault.at != "":
        wanted = line_of(source, fault.at) if fault.at else line_of(case.source, fault.old)
        assert wanted in {at.line for each in found for at in (each, *each.accesses)}, report
