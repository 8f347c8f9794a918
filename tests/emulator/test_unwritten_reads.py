"""Reads of memory that nothing wrote."""

import numpy as np
from numba import cuda, float32

from refcheck.emulator import Session
from refcheck.gpu.numba_target import launch_of
from tests.emulator.harness import Out, clean, fault, ramp, run, source


@cuda.jit
def accumulate(x, out):
    i = cuda.grid(1)
    out[i] += x[i]


@cuda.jit
def fill(out):
    out[cuda.grid(1)] = 77


def test_adding_to_an_output():
    finding = fault("uninitialized-read", accumulate[1, 4], ramp(4), Out(4))
    assert (finding.argument, finding.index, finding.count) == ("out", (0,), 4)
    assert source(finding) == "out[i] += x[i]"
    clean(accumulate[1, 4], ramp(4), np.zeros(4, "f4"))


def test_an_atomic_on_an_output():
    @cuda.jit
    def kernel(adds, out):
        if adds:
            cuda.atomic.add(out, 0, 1)
        else:
            cuda.atomic.exch(out, 0, 1)

    fault("uninitialized-read", kernel[1, 4], True, Out(1, "i4"))
    clean(kernel[1, 4], False, Out(1, "i4"))


def test_shared_memory_does_not_carry_over_to_the_next_block():
    @cuda.jit
    def kernel(writers, out):
        tile = cuda.shared.array(4, float32)
        if cuda.blockIdx.x < writers:
            tile[cuda.threadIdx.x] = 1
        out[cuda.grid(1)] = tile[cuda.threadIdx.x]

    clean(kernel[2, 4], 2, Out(8))
    finding = fault("uninitialized-read", kernel[2, 4], 1, Out(8))
    assert (finding.argument, finding.accesses[0].block) == ("tile", (1, 0, 0))


def test_local_memory_does_not_carry_over_to_the_next_thread():
    @cuda.jit
    def kernel(writers, out):
        first = cuda.local.array(3, float32)
        second = cuda.local.array((2, 2), float32)
        first[:] = 1
        if cuda.threadIdx.x < writers:
            second[1, 0] = 2
        out[cuda.threadIdx.x] = first[2] + second[1, 0]

    assert clean(kernel[1, 4], 4, Out(4))[3] == 3
    finding = fault("uninitialized-read", kernel[1, 4], 3, Out(4))
    assert (finding.argument, finding.index) == ("second", (1, 0))


def test_an_earlier_launch_or_the_host_may_write_it():
    session, out = Session(), np.full(6, 77, "f4")
    session.track("out", out, written=False)
    session.launch(launch_of(fill[1, 4]), (out,))
    out[4] = 0
    session.launch(launch_of(accumulate[1, 6]), (ramp(6), out))
    assert [(finding.index, finding.count) for finding in session.findings] == [((5,), 1)]


def test_an_output_that_aliases_an_input_is_written():
    session, memory = Session(), ramp(4)
    session.track("x", memory, written=True)
    session.track("out", memory, written=False)
    session.launch(launch_of(accumulate[1, 4]), (memory, memory))
    assert session.findings == []


def test_interleaved_arrays_keep_their_own_state():
    session, memory = Session(), ramp(8)
    x, out = memory[::2], memory[::-2]
    session.track("x", x, written=True)
    session.track("out", out, written=False)
    session.launch(launch_of(accumulate[1, 2]), (x, out))
    assert [(f.argument, f.index, f.count) for f in session.findings] == [("out", (0,), 2)]


def test_half_of_a_word_is_not_enough():
    @cuda.jit
    def kernel(count, words, out):
        halves = words.view(np.uint16)
        for i in range(count):
            halves[i] = 1
        out[0] = words[0]

    clean(kernel[1, 1], 2, Out(1, "u4"), Out(1, "u4"))
    fault("uninitialized-read", kernel[1, 1], 1, Out(1, "u4"), Out(1, "u4"))


def test_a_shared_sum_into_an_output_has_both_faults():
    @cuda.jit
    def kernel(x, out):
        out[0] += x[cuda.grid(1)]

    kinds = {finding.kind for finding in run(kernel[1, 4], ramp(4), Out(1)).findings}
    assert kinds == {"race", "uninitialized-read"}
