"""What the real compiler refuses, traps on, or computes in its own way."""

import math

import numpy as np
import pytest
from numba import cuda, float32, int32
from numba.cuda import libdevice

import refcheck
from refcheck import UnsupportedError, inout, out
from tests.emulator.harness import Out, clean, fault, needs_numba_cuda, ramp, run, source
from tests.support import kinds


def arithmetic(x, y, z):
    i = cuda.grid(1)
    z[0, i] = x[i] % y[i]
    z[1, i] = x[i] // y[i]
    z[2, i] = math.pow(x[i], y[i])
    z[3, i] = x[i] / y[i]
    z[4, i] = x[i] * y[i]
    cuda.atomic.add(z, (5, i), x[i])


X = np.float32([1e9, 7e8, 5, -2, 1e-40, 1e38])
Y = np.float32([3, 6.2831855, np.inf, 3, 1, 2e38])


def results(**options):
    z = np.zeros((6, X.size), "f4")
    return clean(cuda.jit(arithmetic, **options)[1, X.size], X, Y, z)


def test_a_remainder_is_not_exact_and_a_global_atomic_flushes():
    z = results(fastmath=False)
    assert z[0, 1] != X[1] % Y[1] and z[0, 3] == 1
    assert (z[2, 3], z[4, 4], z[5, 4]) == (-8, X[4], 0)


def test_fastmath_flushes_and_has_no_power_of_a_negative_number():
    z = results(fastmath=True)
    assert np.isnan(z[2, 3]) and (z[3, 4], z[3, 5]) == (0, 0)


@needs_numba_cuda
@pytest.mark.parametrize(("lto", "product"), [(False, 0), (True, X[4])])
def test_a_fast_product_flushes_unless_it_is_optimised_at_link_time(lto, product):
    assert results(fastmath=True, lto=lto)[4, 4] == product


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"fastmath": True}, {"fastmath": True, "lto": False}])
def test_a_gpu_gives_the_same(options):
    z = cuda.to_device(np.zeros((6, X.size), "f4"))
    cuda.jit(arithmetic, **options)[1, X.size](cuda.to_device(X), cuda.to_device(Y), z)
    np.testing.assert_allclose(results(**options), z.copy_to_host(), rtol=1e-4)


def test_directed_rounding():
    @cuda.jit
    def kernel(x, y):
        y[0], y[1] = libdevice.fadd_rd(x[0], x[1]), libdevice.fadd_ru(x[0], x[1])

    assert clean(kernel[1, 1], np.float32([1, 1e-9]), Out(2)).tolist() == [1, 1 + 2**-23]


def test_an_atomic_on_a_local_array_traps():
    @cuda.jit
    def kernel(is_atomic, y):
        count = cuda.local.array(1, int32)
        count[0] = 0
        if is_atomic:
            cuda.atomic.add(count, 0, 1)
        y[0] = count[0]

    clean(kernel[1, 1], False, Out(1))
    assert "atomic.add" in source(fault("crash", kernel[1, 1], True, Out(1)))


@needs_numba_cuda
def test_an_intrinsic_that_nvvm_refuses():
    def kernel_of(function):
        @cuda.jit
        def kernel(x, y):
            y[0] = function(x[0])

        return kernel[1, 1], np.float32([2.5]), Out(1)

    assert "NVVM" in fault("compile", *kernel_of(np.round)).message
    assert clean(*kernel_of(round))[0] == 2


@needs_numba_cuda
def test_the_device_allocator_is_unsupported_only_where_it_is_used(monkeypatch):
    monkeypatch.setattr(cuda.config, "CUDA_ENABLE_NRT", True)

    @cuda.jit
    def view(x, y):
        y[0] = x[1][0]

    @cuda.jit
    def copy(x, y):
        y[0] = x[1].copy()[0]

    assert clean(view[1, 1], ramp(2, 2), Out(1))[0] == 2
    with pytest.raises(UnsupportedError, match="allocates"):
        run(copy[1, 1], ramp(2, 2), Out(1))


@needs_numba_cuda
def test_forall_keeps_within_launch_bounds():
    @cuda.jit(launch_bounds=96)
    def kernel(y):
        y[0] = cuda.blockDim.x

    assert run(kernel.forall(50), Out(1)).out[0] == 96


@needs_numba_cuda
def test_launch_bounds_have_three_values_at_most():
    def kernel(y):
        y[0] = 1

    assert clean(cuda.jit(launch_bounds=[32, 2, 4])(kernel)[1, 1], Out(1))[0] == 1
    refused = cuda.jit(launch_bounds=(32, 2, 4, 8))(kernel)
    assert "4 launch bounds" in fault("compile", refused[1, 1], Out(1)).message


def test_one_signature_is_not_enforced_but_misread():
    with refcheck.simulate():
        one = cuda.jit("void(float32[:])")(lambda x: None)
        two = cuda.jit(["void(float32[:])", "void(int32[:])"])(lambda x: None)
    assert "misreads" in fault("launch", one[1, 1], np.zeros(1)).message
    assert "refuse" in fault("launch", two[1, 1], np.zeros(1)).message


def test_a_variable_that_no_branch_assigned():
    @cuda.jit
    def kernel(limit, x, y):
        i = cuda.grid(1)
        if i < limit:
            value = x[i]
        kept = value
        if i < 3:
            y[i] = kept

    clean(kernel[1, 8], 3, ramp(8), Out(3))
    found = fault("uninitialized-read", kernel[1, 8], 2, ramp(8), Out(3))
    assert source(found) == "y[i] = kept" and found.accesses[0].thread == (2, 0, 0)


def test_an_unassigned_variable_may_go_into_a_shuffle_that_does_not_take_it():
    @cuda.jit
    def kernel(lane, x, y):
        if cuda.laneid == 0:
            value = x[0]
        y[cuda.laneid] = min(x[0], cuda.shfl_sync(0xFFFFFFFF, value, lane))

    def check(lane):
        inputs = lane, np.float32([3]), out(32, "f4")
        return refcheck.check(kernel[1, 32], np.full(32, 3, "f4"), inputs, device="cpu")

    assert check(0).passed and not check(1).passed


def test_a_barrier_that_threads_skip_with_no_return():
    @cuda.jit
    def kernel(returns, y):
        if returns and cuda.threadIdx.x >= 32:
            return
        if cuda.threadIdx.x < 32:
            cuda.syncthreads()
            y[cuda.threadIdx.x] = 1

    assert "skips it" in fault("barrier", kernel[1, 64], False, Out(32)).message
    assert not run(kernel[1, 64], True, Out(32)).findings


def test_two_barriers_on_one_line():
    @cuda.jit
    def kernel(split):
        cuda.syncthreads() if cuda.threadIdx.x < split else cuda.syncthreads()  # noqa: RUF034

    assert not run(kernel[1, 64], 64).findings
    fault("barrier", kernel[1, 64], 32)


def test_an_index_into_flat_or_a_tuple():
    @cuda.jit
    def kernel(i, j, x, y):
        y[0] = x[0].flat[i] + (1.0, 2.0)[j]

    assert clean(kernel[1, 1], 3, 1, ramp(2, 4), Out(1))[0] == 5
    for i, j in (4, 0), (-1, 0), (0, 2):
        fault("out-of-bounds-read", kernel[1, 1], i, j, ramp(2, 4), Out(1))


def test_a_spin_that_nothing_ends():
    @cuda.jit
    def kernel(flag):
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass

    clean(kernel[4, 32], np.ones(1, "i4"))
    assert "while" in source(fault("barrier", kernel[4, 32], np.zeros(1, "i4")))


@pytest.mark.parametrize("lazy", range(5))
def test_no_reader_is_forgotten(lazy):
    @cuda.jit
    def kernel(lazy, y):
        slot, done = cuda.shared.array(1, float32), cuda.shared.array(1, int32)
        warp = cuda.threadIdx.x // 32
        if cuda.threadIdx.x == 0:
            slot[0], done[0] = 1, 0
        cuda.syncthreads()
        if cuda.laneid == 0 and warp < 4:
            y[warp] = slot[0]
            if warp != lazy:
                cuda.threadfence_block()
                cuda.atomic.add(done, 0, 1)
        elif cuda.laneid == 0:
            while cuda.atomic.add(done, 0, 0) < 3 + (lazy == 4):
                pass
            cuda.threadfence_block()
            slot[0] = 2

    assert kinds(run(kernel[1, 160], lazy, Out(4))) == ({"race"} if lazy < 4 else set())


def test_a_result_that_holds_only_in_index_order():
    @cuda.jit
    def kernel(x, count, y):
        y[cuda.atomic.add(count, 0, 1)] = x[cuda.grid(1)]

    def check(**options):
        inputs = ramp(64), inout(np.zeros(1, "i4"), compared=False), out(64, "f4")
        return refcheck.check(kernel[2, 32], ramp(64), inputs, device="cpu", **options)

    assert kinds(check()) == {"nondeterministic"}
    assert check(strategy=refcheck.Unordered(refcheck.Auto())).passed


def test_unwritten_mapped_memory():
    @cuda.jit
    def kernel(x):
        x[1] = x[0]

    with refcheck.simulate():
        written, blank = cuda.mapped_array(2), cuda.mapped_array(2)
        written[0] = 1
        kernel[1, 1](written)
        with pytest.raises(refcheck.ValidationError, match="nothing has written"):
            kernel[1, 1](blank)


@cuda.jit(device=True)
def from_lane(value, lane):
    return cuda.shfl_sync(0xFFFFFFFF, int32(value), lane)


@cuda.jit(device=True, inline="always")
def sign_of(value):
    if value > 0:
        sign = 1
    return sign


def test_an_undefined_value_is_followed_through_casts_calls_and_shuffles():
    @cuda.jit
    def kernel(lane, x, y):
        if cuda.laneid == 0:
            first = x[0]
        if from_lane(first, lane) > -1:
            y[cuda.laneid] = sign_of(x[1])

    clean(kernel[1, 32], 0, ramp(2), Out(32))
    found = fault("uninitialized-read", kernel[1, 32], 5, ramp(2), Out(32))
    assert "variable first" in found.message and source(found).startswith("if from_lane")
    assert (
        "variable sign," in fault("uninitialized-read", kernel[1, 32], 0, -ramp(2), Out(32)).message
    )


def test_an_absent_lanes_value_may_be_computed_with_and_dropped():
    @cuda.jit
    def kernel(limit, x, y):
        lane = cuda.laneid
        if lane >= x.size:
            return
        total = x[lane] + from_lane(x[lane], lane + 1)
        y[lane] = cuda.selp(lane + 1 < limit, total, 0.0)

    assert not run(kernel[1, 32], 20, ramp(20), Out(20)).findings
    assert "takes no part" in fault("barrier", kernel[1, 32], 21, ramp(20), Out(20)).message


def test_a_return_at_the_end_excuses_no_skipped_barrier():
    @cuda.jit
    def kernel(limit):
        if cuda.threadIdx.x < limit:
            cuda.syncthreads()
        return

    assert not run(kernel[1, 64], 64).findings
    fault("barrier", kernel[1, 64], 16)
