"""Which lines ran: in a report, a sweep, a page and a pytest run."""

import json
import linecache
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck.toolchain import toolkit
from tests.emulator.harness import ramp


@cuda.jit(device=True)
def halved(value):
    return value / 2


@cuda.jit
def clamp(x, y):
    i = cuda.grid(1)
    if i >= x.size:
        return
    value = x[i]
    for _ in range(3):
        value = halved(value) + halved(value)
    if value > 40:
        value = 40.0
    y[i] = value


def case(n):
    return clamp[1, 64], lambda x: np.minimum(x, 40), (ramp(n), refcheck.out(n, "f4"))


def by_text(report):
    ((file, lines),) = report.coverage.items()
    return {linecache.getline(file, line).strip(): count for line, count in lines.items()}


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_line_has_the_threads_that_ran_it(isolate):
    assert by_text(refcheck.check(*case(10), device="cpu", isolate=isolate)) == {
        "return value / 2": 60,
        "i = cuda.grid(1)": 64,
        "if i >= x.size:": 64,
        "return": 54,
        "value = x[i]": 10,
        "for _ in range(3):": 40,
        "value = halved(value) + halved(value)": 30,
        "if value > 40:": 10,
        "value = 40.0": 0,
        "y[i] = value": 10,
    }


def test_it_is_empty_unless_the_emulator_ran():
    assert refcheck.check(lambda x: x, lambda x: x, (ramp(3),)).coverage == {}


def test_the_page_and_the_json_show_it():
    missed, whole = (refcheck.check(*case(n), device="cpu") for n in (10, 50))
    assert "9 of 10 lines ran" in missed._repr_html_() and ">never<" in missed._repr_html_()
    assert "10 of 10 lines ran" in whole._repr_html_() and ">never<" not in whole._repr_html_()
    assert 0 in json.loads(missed.to_json())["coverage"][__file__].values()


def test_a_sweep_joins_its_cases():
    report = refcheck.sweep(lambda rng, n: case(n), {"n": [10, 50]}, device="cpu")
    assert by_text(report)["i = cuda.grid(1)"] == 64 * report.cases
    assert by_text(report)["value = 40.0"] > 0
    assert "10 of 10 lines ran" in report._repr_html_()


@pytest.mark.skipif(toolkit.nvrtc_version() is None, reason="needs the extra 'cpp'")
@pytest.mark.parametrize("blocks", [1, 40])
def test_lines_of_cuda_cpp(blocks):
    text = """__global__ void k(const float* x, float* y, float* spare) {
      int i = blockIdx.x * 64 + threadIdx.x;
      if (x[i] < 0)
        spare[i] = 1;
      y[i] = x[i];
    }"""
    inputs = ramp(64 * blocks), refcheck.out(64 * blocks, "f4"), refcheck.scratch(1, "f4")
    report = refcheck.check(
        refcheck.cuda_module(text)["k"][blocks, 64], inputs[0], inputs, device="cpu"
    )
    (lines,) = pickle.loads(pickle.dumps(report)).coverage.values()
    assert [lines[n] for n in (2, 3, 4, 5)] == [64 * blocks, 64 * blocks, 0, 64 * blocks]
    assert "spare[i] = 1;" in report._repr_html_()


TESTS = """import numpy as np, refcheck
from numba import cuda

@cuda.jit
def kernel(x, y):
    if x[0] > 1:
        y[0] = 2
    elif x[0] > 0:
        y[0] = 1
    else:
        y[0] = 0

def test_check():
    refcheck.check(kernel[1, 1], np.ones(1), (np.ones(1), refcheck.out(1, "f8")), device="cpu")

def test_simulate():
    with refcheck.simulate():
        kernel[1, 1](np.zeros(1), np.zeros(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_a_pytest_run_writes_lcov(tmp_path, options):
    (path := tmp_path / "test_kernel.py").write_text(TESTS)
    flags = ["--refcheck-lcov=kernels.info", "--refcheck-html=page.html", *options]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *flags], cwd=tmp_path, check=True)
    counts = ["DA:6,2", "DA:7,0", "DA:8,2", "DA:9,1", "DA:11,1", "LF:5", "LH:4"]
    written = (tmp_path / "kernels.info").read_text().splitlines()
    assert written == [f"SF:{path}", *counts, "end_of_record"]
    assert "4 of 5 lines ran" in (tmp_path / "page.html").read_text()


def test_a_plain_copy_counts_only_where_it_stands():
    @cuda.jit
    def kernel(x, y):
        best = 0.0
        for i in range(x.size):
            value = x[i]
            if value > 100:
                best = value
        y[0] = best

    counts = by_text(
        refcheck.check(kernel[1, 1], np.zeros(1), (ramp(4), refcheck.out(1, "f8")), device="cpu")
    )
    assert (counts["best = value"], counts["value = x[i]"], counts["best = 0.0"]) == (0, 4, 1)
