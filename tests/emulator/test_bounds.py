"""Accesses outside an array, an axis or a view."""

import numpy as np
import pytest
from numba import cuda, float32, int32

from refcheck import check, out
from tests.emulator.harness import Out, clean, fault, ramp, run, source, warning
from tests.support import kinds


@cuda.jit
def gather(x, offset, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i + offset]


@cuda.jit
def scatter(offset, out):
    out[cuda.grid(1) + offset] = 1


def test_every_element_may_be_reached():
    np.testing.assert_array_equal(clean(gather[2, 8], ramp(10), 0, Out(10)), ramp(10))


def test_a_read_past_the_end_names_everything():
    finding = fault("out-of-bounds-read", gather[2, 8], ramp(10), 1, Out(10))
    (access,) = finding.accesses
    assert (finding.argument, finding.index, finding.count) == ("x", (10,), 1)
    assert (access.action, access.thread, access.block) == ("read", (1, 0, 0), (1, 0, 0))
    assert source(finding) == "out[i] = x[i + offset]"
    assert finding.message == (
        f"Thread 1 of block 1 reads x[10] at line {finding.line}, but its length is 10."
    )


@pytest.mark.parametrize("offset", [4, -100, 2**40, -(2**63)])
def test_a_stray_write_is_reported_and_not_made(offset):
    memory = np.zeros(12, "f4")
    finding = fault("out-of-bounds-write", scatter[1, 4], offset, memory[4:8])
    assert finding.count == 4
    assert not memory.any()


def test_a_million_repeats_are_one_finding():
    (finding,) = run(scatter[1000, 1000], 1, np.zeros(1, "f4")).findings
    assert finding.count == 1_000_000


def test_a_negative_index_wraps_with_a_warning():
    session = run(gather[1, 4], ramp(4), -1, Out(4))
    assert session.findings == []
    assert "x[-1]" in session.warnings[0]
    np.testing.assert_array_equal(session.out, [3, 0, 1, 2])


def test_an_empty_array_has_no_elements():
    assert fault("out-of-bounds-read", gather[1, 1], ramp(0), 0, Out(1)).argument == "x"


def test_past_one_axis_into_the_next_row():
    @cuda.jit
    def kernel(x, out):
        out[0] = x[0, x.shape[1]]

    finding = fault("out-of-bounds-read", kernel[1, 1], ramp(3, 4), Out(1))
    assert finding.index == (0, 4)
    assert "axis 1 has length 4" in finding.message


def test_a_row_outside_the_array_is_a_fault_only_when_used():
    @cuda.jit
    def kernel(x, rows, out):
        i = cuda.grid(1)
        row = x[i]
        if i < rows:
            out[i] = row[1]

    clean(kernel[1, 8], ramp(3, 4), 3, Out(8))
    assert fault("out-of-bounds-read", kernel[1, 8], ramp(3, 4), 4, Out(8)).index == (3,)


def test_a_slice_has_its_own_bounds():
    @cuda.jit
    def kernel(x, i, out):
        out[0] = x[1:3, ::2][1, i]

    assert clean(kernel[1, 1], ramp(4, 4), 1, Out(1))[0] == 10
    assert "a view of x" in fault("out-of-bounds-read", kernel[1, 1], ramp(4, 4), 2, Out(1)).message


def test_shared_local_and_constant_arrays():
    table = ramp(4)

    @cuda.jit
    def kernel(a, b, c, out):
        tile = cuda.shared.array(4, float32)
        mine = cuda.local.array(4, float32)
        weights = cuda.const.array_like(table)
        tile[a] = 1
        mine[b] = 2
        out[0] = weights[c]

    assert clean(kernel[1, 1], 3, 3, 3, Out(1))[0] == 3
    assert fault("out-of-bounds-write", kernel[1, 1], 4, 3, 3, Out(1)).argument == "tile"
    assert fault("out-of-bounds-write", kernel[1, 1], 3, 4, 3, Out(1)).argument == "mine"
    assert fault("out-of-bounds-read", kernel[1, 1], 3, 3, 4, Out(1)).argument == "table"


def test_dynamic_shared_memory_has_the_size_of_the_launch():
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array(0, int32)
        tile[cuda.threadIdx.x] = 1
        out[cuda.threadIdx.x] = tile.size

    assert clean(kernel[1, 8, 0, 32], Out(8))[0] == 8
    assert fault("out-of-bounds-write", kernel[1, 8, 0, 28], Out(8)).index == (7,)
    assert fault("out-of-bounds-write", kernel[1, 8], Out(8)).argument == "tile"


def test_atomics_are_checked_on_each_axis():
    @cuda.jit
    def kernel(j, counts):
        cuda.atomic.add(counts, (0, j), 1)

    clean(kernel[1, 4], 2, np.zeros((2, 3), "i4"))
    assert fault("out-of-bounds-write", kernel[1, 4], 3, np.zeros((2, 3), "i4")).index == (0, 3)
    assert "negative" in warning(kernel[1, 4], -1, np.zeros((2, 3), "i4"))


def test_an_unsigned_index_does_not_wrap():
    @cuda.jit
    def kernel(i, out):
        out[i] = 1

    fault("out-of-bounds-write", kernel[1, 1], np.uint64(2**64 - 1), Out(4))
    fault("out-of-bounds-write", kernel[1, 1], np.uint32(2**32 - 1), Out(4))


def test_a_flat_index_is_checked():
    @cuda.jit
    def kernel(x, i, out):
        out[0] = x.flat[i]

    assert clean(kernel[1, 1], ramp(2, 3), 5, Out(1))[0] == 5
    fault("out-of-bounds-read", kernel[1, 1], ramp(2, 3), 6, Out(1))


def test_a_fault_in_a_device_function_has_its_line():
    @cuda.jit(device=True)
    def next_one(x, i):
        return x[i + 1]

    @cuda.jit
    def kernel(x, out):
        out[0] = next_one(x, 3)

    assert source(fault("out-of-bounds-read", kernel[1, 1], ramp(4), Out(1))) == "return x[i + 1]"


def test_a_loop_that_only_a_stray_read_would_end_is_stopped(monkeypatch):
    monkeypatch.setattr("refcheck.emulator.engine.launch.PATIENCE_SECONDS", 0)

    @cuda.jit
    def kernel(x, out):
        i = 0
        while x[i] != 99:
            i += 1
        out[0] = i

    session = run(kernel[1, 32], ramp(4), Out(1))
    assert [finding.kind for finding in session.findings] == ["out-of-bounds-read"]
    assert "stopped" in session.warnings[0]
    report = check(kernel[1, 32], lambda x: 4, (ramp(4), out(1, "int32")), device="cpu")
    assert kinds(report) == {"out-of-bounds-read"} and not report.outputs
