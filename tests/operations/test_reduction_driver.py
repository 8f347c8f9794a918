"""`refcheck reducecalculation`, and each defect of the driver that it replaces."""

import json
import math
import re

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.cli import main
from refcheck_kernels import driving
from refcheck_kernels.driving.timing import Times
from refcheck_kernels.reduction import reduce
from refcheck_kernels.reduction.driver import uniform_input
from tests.support import ROOT, python

TOLERANCES = {"": "1.5e-06", "fp16": "0.0082", "bfp16": "0.0656"}
OK = re.compile(
    r"^Forward Reduce Calculation Verifies OK on CPU reference \((\S+) < (\S+)\)$", re.M
)
FAILED = re.compile(r"^Forward Reduce Calculation FAILED: (\S+) > (\S+)$", re.M)
TIME = re.compile(r"^(.+) Time Forward Reduce Calculation Elapsed: ([0-9.]+) ms$", re.M)
MIOPEN_TESTS = [
    *("8x120x1 -R 0", "8x1023x1 -R 0", "8x1024x768 -R 0", "16x1024x768 -R 0"),
    *("48x8x512x512 -R 0", "16x311x98x512 -R 2"),
]


def on_host(compute):
    def kernel(x, y, axis, op, nan_to_zero):
        y.copy_to_device(compute(x.copy_to_host(), axis).astype(y.dtype))

    return kernel


def with_one_changed(x, axis, change):
    sums = x.sum(axis, np.float64)
    sums[2, 3] += change
    return sums


one_too_high = on_host(lambda x, axis: with_one_changed(x, axis, 1))
one_slightly_high = on_host(lambda x, axis: with_one_changed(x, axis, 1e-4))
one_nan = on_host(lambda x, axis: with_one_changed(x, axis, np.nan))
product_from_zero = on_host(lambda x, axis: x.prod(axis, initial=0))


def ignores_nan_flag(x, y, axis, op, nan_to_zero):
    reduce(x, y, axis, op)


def raises(x, y, axis, op, nan_to_zero):
    raise RuntimeError("no such tile")


@cuda.jit
def copy(source, target, count):
    i = cuda.grid(1)
    if i < count:
        target[i] = source[i % source.size]


def staged(x, y, axis, op, nan_to_zero, workspace):
    copy.forall(x.size)(x.reshape(x.size), workspace, x.size)
    reduce(workspace.reshape(*x.shape), y, axis, op, nan_to_zero)


def overruns(x, y, axis, op, nan_to_zero, workspace):
    reduce(x, y, axis, op, nan_to_zero)
    copy.forall(x.size + 1)(x.reshape(x.size), workspace, x.size + 1)


def asks_badly(x, y, axis, op, nan_to_zero, workspace):
    reduce(x, y, axis, op, nan_to_zero)


staged.workspace = overruns.workspace = lambda shape, dtype, axis: (math.prod(shape), dtype)
asks_badly.workspace = lambda shape, dtype, axis: 1024
marked_staged = refcheck.launcher(staged)


@pytest.fixture
def driver(capsys):
    def driver(arguments, form="", kernel=None, device="cpu"):
        chosen = ["--kernel", f"{__name__}:{kernel}"] if kernel else []
        code = main([f"reducecalculation{form}", "--device", device, *chosen, *arguments.split()])
        output = capsys.readouterr()
        return code, output.err if code == 2 else output.out

    return driver


@pytest.mark.parametrize("form", TOLERANCES)
@pytest.mark.parametrize(
    "arguments",
    [
        "-X 5x6x7",
        "-X 9 -R 0",
        "-X 40x3 -R -1 -O 1 -N 1",
        "--input 8x120x1 --DimToReduce 0 --ReduceCalculationOp 2 --NanPropagation 1 --forw 1 "
        "--iter 2 --verify 1 --time 0 --wall 0",
    ],
)
def test_each_form_passes_under_both_rules(driver, device, form, arguments):
    for rule, tolerance in [("original", TOLERANCES[form]), ("auto", "1")]:
        code, output = driver(f"{arguments} --rule {rule}", form, device=device)
        ((error, shown),) = OK.findall(output)
        assert (code, shown, "warning" in output) == (0, tolerance, False)
        assert float(error) <= float(tolerance)


def test_the_defaults_are_the_original_s(driver, tmp_path):
    assert driver(f"--json {tmp_path / 'report.json'} --kernel reduce")[0] == 0
    document = json.loads((tmp_path / "report.json").read_text())
    (check,) = document["checks"]
    assert (document["passed"], check["name"]) == (True, "float32 256x4x8732")
    assert check["report"]["outputs"][0]["shape"] == [256, 8732]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_inputs_are_seeded_and_below_1(dtype):
    x, again, other = (
        uniform_input((100, 1000), np.dtype(dtype), 1, seed=seed, with_nans=False).astype("f8")
        for seed in (0, 0, 1)
    )
    assert 0 <= x.min() < 0.01 and 0.99 < x.max() < 1
    assert np.array_equal(x, again) and not np.array_equal(x, other)


def test_a_broken_kernel_exits_1_with_miopen_s_error_and_says_where(driver, device):
    code, output = driver("-X 5x6x7 -t 1", kernel="one_too_high", device=device)
    ((error, tolerance),) = FAILED.findall(output)
    x = uniform_input((5, 6, 7), np.dtype("f4"), 1, seed=0, with_nans=False)
    peak = with_one_changed(x, 1, 1).max()
    assert (code, tolerance) == (1, "1.5e-06")
    assert float(error) == pytest.approx(math.sqrt(1 / 35) / peak, rel=1e-5)
    assert "first y[2, 3]" in output and "not timed: the kernel is wrong" in output
    assert not OK.search(output) and not TIME.search(output)


def test_a_failure_reaches_the_shell_as_1():
    arguments = "-X", "5x6x7", "--device", "cpu", "--kernel", f"{__name__}:one_too_high"
    result = python("-m", "refcheck", "reducecalculation", *arguments, PYTHONPATH=ROOT)
    assert (result.returncode, bool(FAILED.search(result.stdout))) == (1, True)


def test_the_product_starts_from_1(driver):
    assert refcheck.references.reduce([[2.0, 3.0]], 1, "prod").tolist() == [6]
    assert driver("-X 5x6x7 -O 1", kernel="product_from_zero")[0] == 1


def test_a_product_that_underflows_comes_with_a_warning(driver):
    code, output = driver("-X 3x500 -O 1")
    assert (code, "zeros would pass" in output) == (0, True)


@pytest.mark.parametrize("rule", ["original", "auto"])
@pytest.mark.parametrize("kernel", ["one_nan", "ignores_nan_flag", "raises"])
def test_nan_and_crashes_fail_with_a_line_that_parses(driver, kernel, rule):
    nans = int(kernel == "ignores_nan_flag")
    code, output = driver(f"-X 5x6x7 -N {nans} --rule {rule}", kernel=kernel)
    ((error, tolerance),) = FAILED.findall(output)
    assert code == 1
    assert not float(error) <= float(tolerance)


def test_auto_finds_an_error_that_the_mean_hides(driver):
    assert driver("-X 50x6x70", kernel="one_slightly_high")[0] == 0
    code, output = driver("-X 50x6x70 --rule auto", kernel="one_slightly_high")
    assert (code, "first y[2, 3]" in output) == (1, True)


@pytest.mark.parametrize("kernel", ["staged", "marked_staged"])
def test_a_kernel_may_ask_for_a_workspace(driver, device, kernel):
    assert driver("-X 5x6x7 -t 1", kernel=kernel, device=device)[0] == 0


def test_a_write_past_the_workspace_fails_though_the_values_are_right(driver, device):
    code, output = driver("-X 5x6x7", kernel="overruns", device=device)
    assert (code, FAILED.findall(output)) == (1, [("inf", "1.5e-06")])
    assert re.search("out-of-bounds-write.*workspace", output)


def test_the_emulator_s_time_is_never_shown(driver, monkeypatch):
    monkeypatch.setattr(refcheck, "has_gpu", lambda: False)
    code, output = driver("-X 5x6x7 -t 1 -w 1", device="auto")
    assert (code, output.splitlines()[-1], "Elapsed" in output) == (0, "not timed: no GPU", False)


def test_no_verification_claims_no_pass(driver, tmp_path):
    code, output = driver(f"-X 5x6x7 -V 0 --json {tmp_path / 'a.json'}", kernel="one_too_high")
    assert (code, output.startswith("not verified"), OK.search(output)) == (0, True, None)
    assert json.loads((tmp_path / "a.json").read_text())["passed"] is False


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("-i 3 -t 1", [("GPU Kernel", "2.500000")]),
        ("-i 3 -t 1 -w 1", [("Wall-clock", "20.000000"), ("GPU Kernel", "2.500000")]),
        ("-i 1 -t 1", [("GPU Kernel", "9.000000")]),
        ("-i 3 -w 1", []),
    ],
)
def test_the_kernel_time_leaves_out_the_first_run(driver, monkeypatch, arguments, lines):
    def time_kernel(kernel, problem, warmups, runs):
        return Times([9.0, 2.0, 3.0][:runs], [30.0, 20.0, 10.0][:runs])

    monkeypatch.setattr(driving, "on_gpu", lambda options: True)
    monkeypatch.setattr(driving, "time_kernel", time_kernel)
    code, output = driver(f"-X 5x6x7 {arguments}")
    assert (code, TIME.findall(output)) == (0, lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-X 4x5 -R 2", "--DimToReduce 2 is not an axis of 4x5"),
        ("-X 4x5 -R -3", "is not an axis"),
        ("-X 4x0", "whole numbers of 1 or more"),
        ("-X " + "x".join("1" * 70), "70 axes"),
        ("-X 99999x99999x99999", "too large"),
        ("-O 3", "invalid choice"),
        ("-F 2", "invalid choice"),
        ("-N 2", "invalid choice"),
        ("-i 0", "1 or more"),
        ("--accumulate float16", "without --rule auto"),
        ("--kernel attention", "called with (x, y, axis, op, nan_to_zero)"),
        (f"--kernel {__name__}:asks_badly", "must return a shape and a type"),
    ],
)
def test_bad_usage_exits_2_in_one_line(driver, arguments, message):
    code, error = driver(arguments)
    assert (code, len(error.splitlines())) == (2, 1)
    assert message in error


@pytest.mark.gpu
@pytest.mark.parametrize("form", TOLERANCES)
def test_the_default_size_is_checked_and_timed(driver, form):
    for rule in ("original", "auto"):
        code, output = driver(f"-t 1 -w 1 --rule {rule}", form, device="cuda")
        assert (code, bool(OK.search(output))) == (0, True), output
        assert [name for name, _ in TIME.findall(output)] == ["Wall-clock", "GPU Kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["original", "auto"])
@pytest.mark.parametrize(
    ("form", "problem"),
    # The host takes seconds to convert each of the two largest to a narrow type.
    [("", problem) for problem in MIOPEN_TESTS]
    + [(form, problem) for form in ("fp16", "bfp16") for problem in MIOPEN_TESTS[:4]],
)
def test_miopen_s_own_sizes(driver, form, problem, rule):
    code, output = driver(f"-X {problem} --rule {rule}", form, device="cuda")
    assert (code, "on the GPU" in output) == (0, True), output
