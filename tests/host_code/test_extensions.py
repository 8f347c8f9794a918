import importlib
import importlib.util
import runpy

import pytest

import refcheck
from tests.cuda_cpp.case import line_of
from tests.support import kinds

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def extension():
    with refcheck.simulate():
        return importlib.import_module("tests.host_code.extension")


def inputs(dtype=torch.float32):
    # Its rows are not contiguous.
    return (torch.randn(100, 5, generator=torch.manual_seed(0)).to(dtype).t(),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_is_checked_against_its_module(extension, dtype):
    new, model = extension.ModelNew().to(dtype), extension.Model().to(dtype)
    report = refcheck.check(new, model, inputs(dtype), device="cpu")
    assert report.passed and not report.warnings and report.ran_on == "on the emulator", report


@pytest.mark.gpu
def test_the_model_is_right_on_a_gpu():
    built = runpy.run_path(importlib.util.find_spec("tests.host_code.extension").origin)
    refcheck.validate(built["ModelNew"]().cuda(), built["Model"]().cuda(), (inputs()[0].cuda(),))


@pytest.mark.parametrize(
    ("fault", "kind", "at"),
    [
        ("race", "race", "sum += part[i]"),
        ("no zeros", "uninitialized-read", "y[blockIdx.x] +="),
        ("extra row", "out-of-bounds-read", "sum += x["),
        ("freed", "out-of-bounds-read", "sum += x["),
        ("on the host", "out-of-bounds-write", "y[blockIdx.x] +="),
        ("host read", "crash", '"host read"'),
        ("block", "launch", "AT_DISPATCH"),
        ("strides", "mismatch", None),
    ],
)
def test_a_fault_gets_its_kind_and_its_line(extension, fault, kind, at):
    report = refcheck.check(extension.ModelNew(fault), extension.Model(), inputs(), device="cpu")
    found = [finding for finding in report.findings if finding.kind == kind]
    lines = {each.line for finding in found for each in (finding, *finding.accesses)}
    assert found and (at is None or line_of(extension.SOURCE, at) in lines), report


@pytest.mark.parametrize(("fault", "found"), [("", set()), ("default stream", {"race"})])
def test_a_launch_must_be_on_the_current_stream(extension, fault, found):
    def on_a_side_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return extension.module.sums(x, fault).cpu()

    report = refcheck.check(on_a_side_stream, lambda x: x.sum(1, True), inputs(), device="cpu")
    assert kinds(report) == found, report


@pytest.mark.parametrize(("fault", "found"), [("", set()), ("block", {"launch"})])
def test_an_operator_runs_its_kernel_for_cuda(extension, fault, found):
    operator, given = torch.ops.refcheck_tests.sums, (*inputs(), fault)
    report = refcheck.check(operator, lambda x, fault: x.sum(1, True), given, device="cpu")
    assert kinds(report) == found, report


def test_an_operator_reaches_a_worker(extension):
    refcheck.validate(
        lambda x: torch.ops.refcheck_tests.sums(x, ""),
        lambda x: x.sum(1, True),
        inputs(),
        device="cpu",
        isolate=True,
    )


def test_a_namespace_that_is_taken_is_refused(extension):
    with refcheck.simulate(), pytest.raises(refcheck.UsageError, match="refcheck_tests"):
        extension.load_inline("edited", "", extension.SOURCE + "\n")


def test_a_file_that_does_not_compile_is_one_finding(extension, tmp_path):
    from torch.utils.cpp_extension import load

    (path := tmp_path / "broken.cu").write_text("\n__global__ void k(float* y) { y[idx] = 0; }")
    report = refcheck.check(lambda x: load("broken", [path]).k(x), abs, inputs(), device="cpu")
    assert [(f.kind, f.file, f.line) for f in report.findings] == [("compile", str(path), 2)]


def test_static_memory_and_a_table_of_pointers_last_from_check_to_check(extension):
    for _ in range(2):
        refcheck.validate(
            lambda x: extension.module.seconds(list(x)),
            lambda x: 2 * x[:, 1] + x[0, 0],
            (inputs()[0].contiguous(),),
            device="cpu",
        )


def test_under_simulate_a_fault_raises_and_the_extension_goes_on(extension):
    with refcheck.simulate():
        x = torch.ones(3, 70, device="cuda")
        for fault in ("race", "host read"):
            with pytest.raises(refcheck.ValidationError):
                extension.module.sums(x, fault)
        y = extension.module.sums(x, "")
        assert y.is_cuda and y.tolist() == [[70]] * 3
        with pytest.raises(RuntimeError, match="x must be on a GPU"):
            extension.module.sums(x.cpu(), "")
