"""Mistakes in a call, options, and what a sweep costs."""

import gc
import io
import os
import sys
import tracemalloc

import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck import harness
from refcheck.emulator.numba.compiler import program
from refcheck.gpu.driver import why_no_gpu
from refcheck.sweeping import search
from tests.sweeping import kernels
from tests.sweeping.edge_bugs import build_with
from tests.sweeping.harness import QUICK, failure, right

FEW = {"n": (1, 12)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sizes": {}}, "give a dict"),
        ({"sizes": {"n": 5}}, r"such as \[5\]"),
        ({"sizes": {"n": (1, 2, 4)}}, r"such as \[1, 2, 4\]"),
        ({"sizes": {"n": ("f4", "f8")}}, "list of choices"),
        ({"sizes": {"n": (9, 1)}}, "swap them"),
        ({"sizes": {"n": []}}, "is empty"),
        ({"sizes": {"n": (1, 2**70)}}, "reaches past"),
        ({"sizes": {1: (1, 2)}}, "name a parameter"),
        ({"build": None}, "give a function"),
        ({"build": lambda n: None}, r"cannot be called as build\(rng, n\)"),
        ({"cases": 0}, "cases=0"),
        ({"seed": -1}, "seed=-1"),
        ({"shrink": True}, "shrink=True"),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"layouts": ["sideways"]}, "'transposed'"),
        ({"values": "huge"}, "'large'"),
        ({"rtol": 1}, "Pointwise"),
        ({"device": "tpu"}, "device='tpu'"),
        (
            {"build": lambda rng, n: 1 / (n - 1)},
            "n=1: build raised ZeroDivisionError at test_calls",
        ),
        ({"build": lambda rng, n: sys.exit(3)}, "build raised SystemExit"),
        ({"build": lambda rng, n: right(rng)[:2]}, "with n=1: build returned 2 values"),
        ({"build": lambda rng, n: (*right(rng), 4)}, "the fourth value"),
        ({"build": lambda rng, n: (*right(rng), {"BLOCK": 4})}, "n=1: BLOCK is not an option"),
        ({"build": lambda rng, n: (abs, lambda x: x[9 // n], (np.ones(3),))}, "n=1: .*reference"),
    ],
)
def test_a_mistake_is_a_usage_error(arguments, words):
    with pytest.raises(refcheck.UsageError, match=words) as caught:
        refcheck.sweep(**{"build": right, "sizes": FEW} | arguments)
    assert type(caught.value) is refcheck.UsageError


def test_the_error_of_build_is_the_cause():
    with pytest.raises(refcheck.UsageError) as caught:
        refcheck.sweep(lambda rng, n: {}[n], FEW)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine with no GPU")
def test_unsupported_stays_so():
    with pytest.raises(refcheck.UnsupportedError):
        refcheck.sweep(right, FEW, device="cuda")
    with pytest.raises(refcheck.UnsupportedError, match="with n=1"):
        refcheck.sweep(lambda rng, n: (*right(rng), {"device": "cuda"}), FEW)


def test_a_case_may_have_its_own_options():
    def build(rng, n, block):
        def kernel(x, *, BLOCK):
            return 2 * x + 0.01 * (BLOCK == 64 and n > 4)

        return kernel, lambda x: 2 * x, (rng.random(n),), {"kwargs": {"BLOCK": block}}

    sizes = FEW | {"block": [32, 64]}
    assert failure(build, sizes).smallest.sizes == {"n": 5, "block": 64}
    assert refcheck.sweep(build, sizes, strategy=refcheck.Pointwise(atol=0.02)).cases == 24


def test_a_test_runner_hears_of_one_report():
    heard = []
    with harness.installed(harness.Harness(observer=heard.append)):
        report = failure(build_with(lambda n: n > 5), FEW, **QUICK)
    assert heard == [report]


@pytest.fixture
def compiled(monkeypatch):
    """The argument types of each kernel that the executor compiles."""
    types, compile_program = [], program.NumbaProgram

    def counting(dispatcher, argument_types):
        types.append(argument_types)
        return compile_program(dispatcher, argument_types)

    monkeypatch.setattr(program, "NumbaProgram", counting)
    return types


def defining_a_kernel(wrapped, factor):
    def build(rng, n, dtype):
        scale = factor(n)

        @cuda.jit
        def times(x, y):
            y[cuda.grid(1)] = scale * x[cuda.grid(1)]

        kernel = refcheck.launcher(lambda x, y: times[1, n](x, y)) if wrapped else times[1, n]
        return kernel, lambda x: scale * x, (rng.random(n).astype(dtype), refcheck.out(n, dtype))

    return build


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_kernel_compiles_once_for_each_type_even_if_build_defines_it(compiled, wrapped):
    build = defining_a_kernel(wrapped, lambda n: 2)
    report = refcheck.sweep(build, FEW | {"dtype": ["float32", "float64"]}, device="cpu")
    assert (report.cases, len(compiled), report.warnings) == (24, 2, ())


def test_kernels_that_differ_are_not_mixed_up_and_get_a_warning(compiled):
    build = defining_a_kernel(False, lambda n: n)
    report = refcheck.sweep(build, {"n": (1, 10), "dtype": ["float32"]}, device="cpu")
    assert len(compiled) == 10 and "define the kernel outside build" in report.warnings[0]


def test_a_constant_that_build_sets_in_a_module_makes_another_kernel(monkeypatch):
    def build(rng, n):
        monkeypatch.setattr(kernels, "WARP", n)

        @cuda.jit
        def constant(y):
            y[0] = kernels.WARP

        return constant[1, 1], lambda: np.array([n]), (refcheck.out(1, "int64"),)

    assert refcheck.sweep(build, {"n": (1, 2)}, device="cpu")


@pytest.mark.slow
def test_a_worker_keeps_the_kernel_of_a_host_function(tmp_path):
    log = tmp_path / "kernels"

    def build(rng, m):
        kernel, reference, inputs = kernels.right_rows(rng, m, 5)

        def host(x, y):
            kernel(x, y)
            with open(log, "a") as file:
                (compiled,) = sys.modules[name]._programs[kernel.dispatcher].values()
                print(os.getpid(), id(compiled), file=file)

        return refcheck.launcher(host), reference, inputs

    name = program.__name__
    refcheck.sweep(build, {"m": (1, 8)}, device="cpu", isolate=True)
    (only,) = set(log.read_text().splitlines())
    assert int(only.split()[0]) != os.getpid()


def test_passed_cases_leave_no_memory_behind():
    held = []

    def build(rng, m, k):
        if len(held) < 2 and next(calls) in (20, 120):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return kernels.right_rows(rng, m, k)

    calls = iter(range(1000))
    refcheck.sweep(kernels.right_rows, {"m": [3], "k": [3]}, device="cpu")
    tracemalloc.start()
    try:
        refcheck.sweep(build, {"m": (20, 30), "k": (100, 110)}, cases=121, device="cpu")
    finally:
        tracemalloc.stop()
    # The inputs of those hundred cases alone take a megabyte.
    assert held[1] - held[0] < 100_000


@pytest.mark.parametrize(
    ("is_terminal", "wanted", "is_shown"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_the_bar_shows_in_a_terminal_and_not_in_a_log(monkeypatch, is_terminal, wanted, is_shown):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(search, "_DELAY_SECONDS", 0)
    refcheck.sweep(right, FEW, progress=wanted)
    assert "0/12" in stream.getvalue() if is_shown else stream.getvalue() == ""


def test_a_sweep_that_compared_nothing_fails_unless_it_was_asked_to_be_empty():
    def build(rng, n, m=0):
        return lambda x: x + 1, lambda x: x, (rng.random((m, n)),)

    report = failure(build, {"n": (1, 5)})
    assert str(report).startswith("FAILED: the sweep compared no element in 5 cases")
    assert "compared no element" in report._repr_html_()
    assert refcheck.sweep(build, {"n": (1, 5), "m": [0]}).cases == 5


@pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail])
def test_a_skip_inside_a_kernel_does_not_lose_the_failure(leave):
    def build(rng, n):
        def kernel(x):
            return leave("not supported") if n == 2 else x + (n > 3)

        return kernel, lambda x: x, (rng.random(n),)

    try:
        report = failure(build, {"n": (1, 9)})
    except (pytest.skip.Exception, pytest.xfail.Exception):
        pytest.fail("the skip of one case ended the sweep")
    assert (report.smallest.sizes, report.skipped) == ({"n": 4}, 1)
