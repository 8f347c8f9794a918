import numpy as np
import pytest

from refcheck import out
from tests.cuda_cpp import communicating, everyday, hopper
from tests.cuda_cpp.case import line_of, run
from tests.support import finding, kinds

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


ONE_WARP_COPIES = r"""
__global__ void k(const short* b, float* c) {
  __shared__ alignas(128) short tile[128];
  int t = threadIdx.x;
  if (t < 16) PTX("cp.async.cg.shared.global [%0], [%1], 16;", "r"(at(tile + 8 * t)), "l"(b));
  PTX("cp.async.wait_all;");
  __syncthreads();
  u64 matrix = (at(tile) & 0x3ffff) >> 4 | 8ull << 16 | 16ull << 32;
  asm volatile("{ .reg .b32 a; mov.b32 a, 0; .reg .f32 d<3>; wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, d0, d1, d2}, "
      "{a, a, a, a}, %1, 0, 1, 1, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
      : "=f"(c[t]) : "l"(matrix) : "memory");
}"""


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_each_warp_of_a_product_must_follow_the_copy(barrier):
    source = hopper.TOOLS + ONE_WARP_COPIES.replace("__syncthreads();", barrier)
    inputs = np.zeros(8, "i2"), out(128, "f4")
    report = run(source, *inputs, launch=(1, 128), reference=lambda b: np.zeros(128, "f4"))
    assert kinds(report) == (set() if barrier else {"race"}), report
