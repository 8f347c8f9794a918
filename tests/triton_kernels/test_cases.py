import pytest
import torch

from refcheck.emulator.engine import launch
from tests.cuda_cpp.case import line_of
from tests.support import finding
from tests.triton_kernels import communicating, everyday, hopper
from tests.triton_kernels.case import Case, normal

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


def test_what_the_compiler_is_excused_does_not_stop_a_long_launch(monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(launch, "_BUDGET", 1)
    report = next(case for case in CASES if case.name == "scaled_product").check()
    assert report.passed and not report.warnings, report


SCATTER = """
@triton.jit
def kernel(x, places, y, n):
    i = tl.arange(0, 1024)
    values, at = tl.load(x + i), y + tl.load(places + i)
    for _ in range(n):
        for factor in tl.static_range(2):
            tl.store(at, factor * values)

def scatter(x, places):
    kernel[(1,)](x, places, y := torch.zeros_like(x), 2)
    return y
"""


@pytest.mark.parametrize("second", [None, 1, 128, 512, 1023])
def test_duplicate_indices_of_a_store_race_whichever_threads_hold_them(second):
    places = torch.arange(1024)
    places[second or 0] = 0
    inputs = normal(1024), places
    report = Case("scatter", inputs, lambda x, at: (0 * x).index_put((at,), x), SCATTER).check()
    if second is None:
        assert report.passed and not report.warnings, report
    else:
        assert "Two stores go to one element" in finding(report, "race").message


TRIANGLE = """
@triton.jit
def lower(x, work):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None]
    tl.store(work + 16 * i + j, tl.load(x + 16 * i + j), i >= j)

@triton.jit
def kernel(work, y):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None]
    tile = tl.load(work + 16 * i + j)
    tl.store(y + i, tl.sum(%s, 1, keep_dims=True))

def row_sums(x):
    lower[(1,)](x, work := torch.empty_like(x))
    kernel[(1,)](work, y := x.new_empty(16))
    return y
"""


@pytest.mark.parametrize(
    ("kept", "is_dropped"),
    [
        ("tl.where(i >= j, tile, 0)", True),
        ("tl.where(i + 1 >= j, tile, 0)", False),
        ("tile * (i >= j)", False),
        ("tl.where(i >= j, tile, tl.minimum(tile, 0))", False),
    ],
)
def test_an_unwritten_part_of_a_tile_may_be_loaded_if_it_is_dropped(kept, is_dropped):
    case = Case("row_sums", (normal(16, 16),), lambda x: x.tril().sum(1), TRIANGLE % kept)
    if is_dropped:
        assert (report := case.check()).passed and "dropped" in report.warnings[0], report
    else:
        assert finding(case.check(), "uninitialized-read").argument == "work"
