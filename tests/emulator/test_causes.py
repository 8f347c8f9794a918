"""A failure's message or hint leads to its cause, and a right kernel hears none of it."""

import numpy as np
import pytest
from numba import cuda, float32, int32

import refcheck
from refcheck import inout, out
from tests.emulator.harness import Out, clean, fault, ramp


def hints(kernel, reference, *inputs):
    report = refcheck.check(kernel, reference, inputs, device="cpu")
    return {hint.kind: hint.message for hint in report.hints}


@cuda.jit
def double_2d(x, y):
    i, j = cuda.grid(2)
    if i < x.shape[0] and j < x.shape[1]:
        y[i, j] = 2 * x[i, j]


def test_a_launch_with_too_few_dimensions():
    inputs = lambda x: 2 * x, ramp(6, 6), out((6, 6), "f4")
    assert "2 dimensions" in hints(double_2d[1, 36], *inputs)["launch"]
    assert hints(double_2d[1, (6, 6)], *inputs) == {}


def test_blocks_that_all_do_the_same():
    @cuda.jit
    def kernel(x, y):
        y[cuda.threadIdx.x] = x[cuda.threadIdx.x]

    inputs = lambda x: x, ramp(64), out(64, "f4")
    assert "blockIdx.x" in hints(kernel[2, 32], *inputs)["launch"]
    assert hints(kernel[1, 64], *inputs) == {}


@cuda.jit
def gather(start, x, y):
    t = cuda.threadIdx.x
    values = cuda.shared.array(0, float32)
    places = cuda.shared.array(0, int32)
    values[t] = x[t]
    places[start + t] = 7 - t
    cuda.syncthreads()
    y[t] = values[places[start + t]]


def test_dynamic_shared_arrays_that_overlap():
    def run(start, expected):
        return hints(gather[1, 8, 0, 64], expected, start, ramp(8), out(8, "f4"))

    assert "values and places" in run(0, ramp(8)[::-1])["aliased"]
    assert "aliased" not in run(8, ramp(8))


def test_a_launch_that_gives_no_shared_bytes():
    findings = refcheck.check(
        gather[1, 8], ramp(8), (8, ramp(8), out(8, "f4")), device="cpu"
    ).findings
    assert {finding.argument for finding in findings} >= {"values", "places"}
    assert "kernel[grid, block, 0, shared_bytes]" in findings[0].message


@pytest.mark.parametrize("x", [ramp(40), ramp(80)[::2], ramp(40, dtype="i1")])
def test_inputs_that_no_thread_read(x):
    @cuda.jit
    def total(n, x, y):
        if cuda.threadIdx.x < n:
            cuda.atomic.add(y, 0, x[cuda.threadIdx.x])

    def run(n, expected):
        return hints(total[1, 64], np.float32([expected]), n, x, inout(np.zeros(1, "f4")))

    assert run(37, -1)["unread"] == "no thread read 3 of the 40 elements of x, first x[37]"
    assert run(0, -1)["unread"] == "no thread read x at all"
    assert "unread" not in run(40, -1)
    assert run(37, x[:37].sum(dtype="f4")) == {}


def test_a_write_from_the_next_round_and_its_remedy():
    @cuda.jit
    def kernel(mended, x, y):
        tile, t, total = cuda.shared.array(64, float32), cuda.threadIdx.x, 0.0
        for start in range(0, x.size, 64):
            tile[t] = x[start + t]
            cuda.syncthreads()
            total += tile[63 - t]
            if mended:
                cuda.syncthreads()
        y[t] = total

    message = fault("race", kernel[1, 64], False, ramp(128), Out(64)).message
    assert "next round" in message and "second cuda.syncthreads()" in message
    clean(kernel[1, 64], True, ramp(128), Out(64))


def test_a_race_within_a_warp_and_its_remedy():
    @cuda.jit
    def kernel(mended, x):
        t = cuda.threadIdx.x
        if t < 4:
            other = x[3 - t]
            if mended:
                cuda.syncwarp(0xF)
            x[t] = other

    assert "cuda.syncwarp(mask)" in fault("race", kernel[1, 64], False, ramp(4)).message
    assert clean(kernel[1, 64], True, ramp(4)).tolist() == [3, 2, 1, 0]


def test_an_atomic_on_an_unwritten_output():
    @cuda.jit
    def kernel(y):
        cuda.atomic.add(y, 0, 1)

    assert "refcheck.inout" in fault("uninitialized-read", kernel[1, 1], Out(1)).message


def sized(x):
    x[0] = cuda.shared.array((4, cuda.blockDim.x), float32)[0, 0]


def gives(x):
    return x[0]


@pytest.mark.parametrize(("function", "cure"), [(sized, "constant"), (gives, "output array")])
def test_a_compile_error_has_its_cure(function, cure):
    assert cure in fault("compile", cuda.jit(function)[1, 1], ramp(1)).message
