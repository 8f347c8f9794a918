import numpy as np
import pytest

from tests.cuda_cpp import communicating, everyday, hopper
from tests.cuda_cpp.case import line_of
from tests.support import finding

CASES = everyday.CASES + communicating.CASES + hopper.CASES


def named(case, *rest, id=""):
    return pytest.param(case, *rest, id=case.name + id, marks=[pytest.mark.slow] * case.is_heavy)


@pytest.mark.parametrize("case", list(map(named, CASES)))
def test_a_right_kernel_passes_with_no_warning(case, device):
    report = case.check(device=device)
    assert report.passed and not report.warnings, report
    assert report.device == device


@pytest.mark.parametrize(
    ("case", "fault"),
    [named(case, fault, id=f"-{n}") for case in CASES for n, fault in enumerate(case.faults)],
)
def test_a_fault_gets_its_kind_its_array_and_its_line(case, fault):
    assert fault.old in case.source
    source = case.source.replace(fault.old, fault.new, 1)
    report = case.check(source, device="cpu")
    found = [
        f for f in report.findings if f.kind == fault.kind and fault.argument in (None, f.argument)
    ]
    lines = {access.line for finding in found for access in finding.accesses}
    assert lines, report
    if fault.at != "":
        wanted = line_of(source, fault.at) if fault.at else line_of(case.source, fault.old)
        assert wanted in lines, report


def test_a_whole_warp_may_issue_one_store():
    case = next(case for case in CASES if "// scaled\n  " in case.source)
    source = case.source.replace("// scaled\n    if (t == 0)", "\n    if (t < 32)")
    report = case.check(source, device="cpu")
    assert source != case.source and report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("stored", [24, 25])
def test_a_tile_may_have_unwritten_rows_whose_results_are_dropped(stored):
    source = hopper.WMMA.replace("i < 512", "i < 24 * 16").replace(
        "store_matrix_sync(c + warp * 256, sum, 16, mem_row_major);",
        f"""__shared__ alignas(32) float sums[512];
        store_matrix_sync(sums + warp * 256, sum, 16, mem_row_major);
        __syncthreads();
        for (int i = threadIdx.x; i < 512; i += 64) c[i] = i < {stored} * 16 ? sums[i] : 0;""",
    )
    case = next(case for case in CASES if case.name == "tiles")
    case = case._replace(reference=lambda a, b: a @ b * (np.arange(32) < 24)[:, None])
    report = case.check(source, device="cpu")
    if stored == 24:
        assert report.passed and "dropped" in report.warnings[0], report
    else:
        assert finding(report, "uninitialized-read").argument == "own"
