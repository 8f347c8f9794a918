"""What a kernel may use, and what is refused."""

import collections
import enum

import numba
import numpy as np
import pytest
from numba import cuda, float32, int32
from numba.cuda.random import init_xoroshiro128p_states_cpu, xoroshiro128p_dtype
from numba.cuda.random import xoroshiro128p_uniform_float32 as uniform
from numba.extending import overload, register_jitable

from refcheck.errors import UsageError
from tests.emulator.harness import Out, clean, fault, needs_numba_cuda, ramp, run, source, warning

equal = np.testing.assert_array_equal


@cuda.jit
def double(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = 2 * x[i]


def test_three_dimensions():
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        width, height, _ = cuda.gridsize(3)
        out[z, y, x] = (z * height + y) * width + x

    equal(clean(kernel[(2, 3, 4), (5, 2, 3)], Out((12, 6, 10))), ramp(12, 6, 10))


def test_forall():
    equal(clean(double.forall(3000), ramp(3000), Out(3000)), 2 * ramp(3000))


def test_arguments_of_every_kind():
    class Mode(enum.IntEnum):
        ON = 3

    pair = collections.namedtuple("pair", "scale table")

    @cuda.jit
    def kernel(flag, small, z, mode, both, record, scalar, out):
        out[0] = (
            flag + small + z.imag + mode.value + both.scale * both.table[1] + record.b + scalar[()]
        )

    record = np.array([(1, 0.25)], [("a", "i8"), ("b", "f8")])[0]
    arguments = True, np.int8(-2), np.complex64(5j), Mode.ON, pair(2.0, ramp(3)), record
    assert clean(kernel[1, 1], *arguments, np.array(10.0), Out(1))[0] == 19.25


def test_views_and_iteration():
    @cuda.jit
    def kernel(x, out):
        out[:] = 0
        for row in x.T[::-1]:
            out[0] = out[0] * 10 + row[1]
        out[1] = x.reshape(6)[4] + x.flat[5]

    assert clean(kernel[1, 1], ramp(2, 3), Out(2)).tolist() == [543, 9]


def test_dynamic_shared_arrays_are_one_memory():
    @cuda.jit
    def kernel(out):
        floats = cuda.shared.array(0, float32)
        words = cuda.shared.array(0, int32)[1:]
        floats[1] = 1
        out[0] = words[0]

    assert clean(kernel[1, 1, 0, 8], Out(1, "i4"))[0] == 0x3F800000


def test_a_local_array_far_larger_than_a_stack():
    @cuda.jit
    def kernel(out):
        table = cuda.local.array(100_000, float32)
        table[:] = cuda.threadIdx.x
        cuda.syncthreads()
        out[cuda.threadIdx.x] = table[0] + table[99_999]

    equal(clean(kernel[1, 4], Out(4)), 2 * ramp(4))


def test_helpers_of_every_kind():
    @numba.njit
    def compiled_for_the_cpu(x):
        return x + 1

    @register_jitable
    def jitable(x):
        return x * 2

    def overloaded(x):
        raise NotImplementedError

    overload(overloaded, target="generic")(lambda x: lambda x: x + 3)

    @cuda.jit(device=True)
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    @cuda.jit(device=True)
    def with_default(x, step=100):
        return x + step

    @cuda.jit
    def kernel(out):
        def closure(x):
            return x + out.size

        out[0] = with_default(
            closure(overloaded(jitable(compiled_for_the_cpu(factorial(out.size + 3)))))
        )

    assert clean(kernel[1, 1], Out(1))[0] == 154
    assert compiled_for_the_cpu.signatures == factorial.signatures == []
    assert compiled_for_the_cpu(1) == 2


def test_vector_types_and_strings():
    @cuda.jit(device=True)
    def pick(name, vector):
        return vector.x if name == "x" else vector.y

    @cuda.jit
    def kernel(out):
        out[0] = pick("y", cuda.float32x2(1, 2))

    assert clean(kernel[1, 1], Out(1))[0] == 2


@needs_numba_cuda
def test_cache_hints_are_checked_accesses():
    @cuda.jit
    def kernel(x, i, out):
        cuda.stcg(out, 0, cuda.ldcs(x, i))

    assert clean(kernel[1, 1], ramp(3), 2, Out(1))[0] == 2
    fault("out-of-bounds-read", kernel[1, 1], ramp(3), 3, Out(1))


def test_random_numbers_are_numbas_and_faults_in_them_have_the_callers_line():
    @cuda.jit
    def kernel(states, out):
        out[cuda.grid(1)] = uniform(states, cuda.grid(1))

    states = np.zeros(4, xoroshiro128p_dtype)
    init_xoroshiro128p_states_cpu(states, 1, 0)
    on_cpu = states.copy()
    equal(clean(kernel[1, 4], states, Out(4)), [np.float32(uniform(on_cpu, i)) for i in range(4)])
    findings = run(kernel[1, 5], states, Out(5)).findings
    assert {(f.argument, source(f)[:3]) for f in findings} == {("states", "out")}


def test_a_kernel_with_no_source():
    namespace = {"cuda": cuda}
    exec("@cuda.jit\ndef kernel(out):\n    out[cuda.grid(1)] = 1", namespace)
    clean(namespace["kernel"][1, 4], Out(4))
    assert fault("out-of-bounds-write", namespace["kernel"][1, 5], Out(4)).line == 3


def test_print(capsys):
    @cuda.jit
    def kernel():
        print("thread", cuda.threadIdx.x, 0.5)

    clean(kernel[1, 2])
    assert capsys.readouterr().out == "thread 0 0.500000\nthread 1 0.500000\n"


def test_an_exception_is_a_crash_only_under_debug():
    def kernel(limit):
        if cuda.threadIdx.x >= limit:
            raise ValueError("too many")

    debugged = cuda.jit(debug=True, opt=False)(kernel)
    clean(debugged[1, 4], 4)
    finding = fault("crash", debugged[1, 4], 3)
    assert (
        finding.message
        == f"Thread 3 of block 0 raises ValueError at line {finding.line}: too many."
    )
    assert "debug=True" in warning(cuda.jit(kernel)[1, 4], 3)


def test_endless_recursion_is_a_crash():
    @cuda.jit(device=True)
    def descend(n):
        return 0 if n < 0 else descend(n + 1) + 1

    @cuda.jit
    def kernel(out):
        out[0] = descend(out.size)

    assert "stack" in fault("crash", kernel[1, 1], Out(1)).message


def allocates(out):
    out[0] = np.zeros(3)[0]


def makes_a_list(out):
    out[0] = [1, 2][out.size]


def sizes_shared_memory_at_run_time(out):
    out[0] = cuda.shared.array(out.size, float32)[0]


def has_too_much_shared_memory(out):
    out[0] = cuda.shared.array(58_113, float32)[0]


def uses_an_unknown_name(out):
    out[0] = undefined  # noqa: F821


@pytest.mark.parametrize(
    "function",
    [
        allocates,
        makes_a_list,
        sizes_shared_memory_at_run_time,
        has_too_much_shared_memory,
        uses_an_unknown_name,
    ],
)
def test_what_cuda_would_not_compile(function):
    finding = fault("compile", cuda.jit(function)[1, 1], Out(1))
    assert finding.line == function.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    "shape",
    [
        (0, 32),
        (1, 0),
        (1, 2048),
        (1, (32, 33)),
        (1, (1, 1, 65)),
        ((1, 65536), 1),
        (1, 1, 0, 50_000),
    ],
)
def test_what_a_gpu_would_not_launch(shape):
    fault("launch", double[shape], ramp(1), Out(1))


def test_an_argument_that_numba_cannot_type():
    assert "argument x" in fault("launch", double[1, 1], {}, Out(1)).message


def test_a_grid_sync_needs_every_block_at_once():
    @cuda.jit
    def kernel():
        cuda.cg.this_grid().sync()

    fault("launch", kernel[1000, 1024])


def test_the_wrong_number_of_arguments():
    with pytest.raises(UsageError, match=r"takes 2 arguments \(x, out\), but 1"):
        run(double[1, 1], ramp(1))
