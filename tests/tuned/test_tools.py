"""Vector accesses, unrolled loops and inline PTX, and what the emulator finds in the first."""

import numpy as np
import pytest

import refcheck
from refcheck.gpu.numba_target import compile_ptx

pytest.importorskip("numba_cuda")
from numba import cuda, float32, types, uint32

from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.ptx import assembly
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load, store

VECTOR = types.Array(types.float32, 1, "C")


def doubling(count):
    @cuda.jit
    def double(x, y, read_shift, write_shift):
        values, first = cuda.local.array(count, float32), cuda.grid(1) * count
        load(values, 0, x, first + read_shift, count)
        for i in unrolled(count):
            values[i] *= float32(2)
        store(y, first + write_shift, values, 0, count)

    return double


double_four = doubling(4)


def check_doubling(x, read_shift=0, write_shift=0):
    def reference(x, y, *_):
        y[write_shift : write_shift + 32] = 2 * x[read_shift : read_shift + 32]
        return y

    inputs = x, refcheck.inout(np.zeros(40, np.float32)), read_shift, write_shift
    return refcheck.check(double_four[1, 8], reference, inputs, device="cpu")


@pytest.mark.parametrize(("dtype", "count"), [("float32", 2), ("float32", 4), ("float16", 8)])
def test_vectors_keep_their_order(dtype, count, device):
    x = np.arange(32 * count).astype(dtype)
    inputs = x, refcheck.out(x.shape, dtype), 0, 0
    assert refcheck.validate(doubling(count)[1, 32], lambda x, *_: 2 * x, inputs, device=device)


def test_aligned_offsets_pass():
    assert check_doubling(np.arange(40, dtype=np.float32), 4, 8)


@pytest.mark.parametrize(
    ("start", "shifts", "words"),
    [
        (0, (2, 0), "reads x[2]"),
        (1, (0, 0), "reads x[0]"),
        (0, (0, 3), "writes y[3]"),
    ],
)
def test_a_misaligned_vector_is_a_crash(start, shifts, words):
    report = check_doubling(np.arange(41, dtype=np.float32)[start:], *shifts)
    (finding,) = report.findings
    assert finding.kind == "crash" and "16 bytes" in finding.message
    assert words in finding.message


def test_a_vector_that_ends_past_the_array_is_found():
    inputs = np.ones(30, np.float32), refcheck.out(32, "float32"), 0, 0
    report = refcheck.check(double_four[1, 8], np.full(32, 2.0), inputs, device="cpu")
    assert report.findings[0].kind == "out-of-bounds-read"


def test_halves_move_in_one_instruction():
    halves = types.Array(cuda.types.float16, 1, "C")
    ptx = compile_ptx(doubling(8).py_func, (halves, halves, types.int64, types.int64), (9, 0))
    assert (ptx.count("ld.global.v4"), ptx.count("st.global.v4")) == (1, 1)


def test_a_loop_too_long_for_the_optimiser_is_unrolled():
    def chain(steps):
        def kernel(x):
            for i in steps(400):
                x[i] = x[i + 5] * x[2 * i] + x[0]

        return compile_ptx(kernel, (VECTOR,), (9, 0)).count("st.global")

    assert chain(range) < chain(unrolled) == 400


def test_inline_ptx_numbers_operands_after_tied_ones():
    instruction = assembly("made.up @0, @1, @2;", "+2f", "r", "2r")

    def kernel(x):
        sums, words = cuda.local.array(2, float32), cuda.local.array(2, uint32)
        sums[0], sums[1], words[0], words[1] = x[0], x[1], 1, 2
        instruction(sums, 0, cuda.threadIdx.x, words, 0)
        x[0] = sums[1]

    (line,) = (t for t in compile_ptx(kernel, (VECTOR,), (9, 0)).splitlines() if "made.up" in t)
    assert "".join(c for c in line if not c.isdigit()).strip() == "made.up {%f, %f}, %r, {%r, %r};"


@cuda.jit
def reverse_through_shared_memory(x, y):
    staged = cuda.shared.array(58_112, float32)
    for i in range(cuda.threadIdx.x, x.size, cuda.blockDim.x):
        staged[i] = x[i]
    cuda.syncthreads()
    for i in range(cuda.threadIdx.x, x.size, cuda.blockDim.x):
        y[i] = staged[x.size - 1 - i]


def test_static_shared_memory_can_take_all_that_hopper_has(device):
    if device == "cuda" and hardware.capability() != hardware.HOPPER:
        pytest.skip("needs a Hopper GPU")
    x = np.arange(58_112, dtype=np.float32)
    kernel, inputs = reverse_through_shared_memory[1, 256], (x, refcheck.out(x.shape, x.dtype))
    report = refcheck.validate(kernel, x[::-1], inputs, device=device, strategy=refcheck.Exact())
    assert any("Hopper alone" in warning for warning in report.warnings) == (device == "cpu")
