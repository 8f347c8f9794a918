"""Barriers, shuffles and votes: their results, and threads that reach them apart."""

import numpy as np
import pytest
from numba import cuda, float32, int32

from tests.emulator.harness import FULL, Out, clean, fault, ramp, run, source, warning


@cuda.jit(device=True)
def wait():
    cuda.syncthreads()


@cuda.jit(device=True)
def warp_sum(value):
    for offset in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(FULL, value, offset)
    return value


def test_counting_barriers():
    @cuda.jit
    def kernel(limit, out):
        t = cuda.threadIdx.x
        out[t, 0] = cuda.syncthreads_count(int32(t < limit))
        out[t, 1] = cuda.syncthreads_and(int32(t < limit))
        out[t, 2] = cuda.syncthreads_or(int32(t < limit))

    for limit, row in ((0, [0, 0, 0]), (37, [37, 0, 1]), (70, [70, 1, 1])):
        assert clean(kernel[1, 70], limit, Out((70, 3), "i4")).tolist() == [row] * 70


def test_barriers_in_two_branches():
    @cuda.jit
    def kernel(limit):
        if cuda.threadIdx.x < limit:
            cuda.syncthreads()  # first
        else:
            cuda.syncthreads()  # second

    clean(kernel[1, 64], 64)
    first, second = fault("barrier", kernel[1, 64], 32).accesses
    assert (source(first)[-5:], source(second)[-6:]) == ("first", "second")


def test_one_barrier_reached_through_two_calls():
    @cuda.jit
    def kernel(limit):
        if cuda.threadIdx.x < limit:
            wait()
        else:
            wait()

    clean(kernel[1, 64], 64)
    assert "called from line" in fault("barrier", kernel[1, 64], 32).message


def test_threads_that_go_around_a_barrier():
    @cuda.jit
    def kernel(limit, out):
        if cuda.threadIdx.x < limit:
            wait()
        out[cuda.threadIdx.x] = 1

    clean(kernel[1, 64], 64, Out(64))
    assert source(fault("barrier", kernel[1, 64], 16, Out(64))) == "cuda.syncthreads()"


def test_a_barrier_in_a_loop_of_uneven_length():
    @cuda.jit
    def kernel(out):
        for _ in range(cuda.threadIdx.x % 3 + 1):
            cuda.syncthreads()
        out[cuda.threadIdx.x] = 1

    fault("barrier", kernel[1, 64], Out(64))


def test_an_early_return_is_a_warning():
    @cuda.jit
    def kernel(limit, out):
        t = cuda.threadIdx.x
        if t >= limit:
            out[t] = 0
            return
        cuda.syncthreads()
        out[t] = 1

    assert "early return" in warning(kernel[1, 64], 40, Out(64))


def test_a_return_from_the_middle_of_a_loop_is_an_early_return():
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        for step in range(4):
            cuda.syncthreads()
            out[t] = step
            if t == step:
                return

    assert "early return" in warning(kernel[1, 8], Out(8))


def test_a_block_that_skips_a_grid_sync():
    @cuda.jit
    def kernel(blocks):
        if cuda.blockIdx.x < blocks:
            cuda.cg.this_grid().sync()

    clean(kernel[3, 32], 3)
    assert "grid sync" in fault("barrier", kernel[3, 32], 2).message


@pytest.mark.parametrize("dtype", ["i4", "i8", "f4", "f8"])
def test_shuffles(dtype):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x + 16 * cuda.threadIdx.y
        out[0, t] = cuda.shfl_sync(FULL, x[t], 37)
        out[1, t] = cuda.shfl_up_sync(FULL, x[t], 3)
        out[2, t] = cuda.shfl_down_sync(FULL, x[t], 3)
        out[3, t] = cuda.shfl_xor_sync(FULL, x[t], 9)

    x = ((ramp(64, dtype="i8") - 20) * (2**33 + 1)).astype(dtype)
    t = np.arange(64)
    lane = t % 32
    sources = [t - lane + 5, t - 3 * (lane >= 3), t + 3 * (lane < 29), t ^ 9]
    np.testing.assert_array_equal(clean(kernel[1, (16, 4)], x, Out((4, 64), dtype)), x[sources])


def test_votes_and_matches():
    @cuda.jit
    def kernel(out):
        lane = cuda.laneid
        out[lane, 0] = cuda.ballot_sync(FULL, lane % 2 == 0)
        out[lane, 1] = cuda.any_sync(FULL, lane == 7) + 2 * cuda.all_sync(FULL, lane < 31)
        out[lane, 2] = cuda.eq_sync(FULL, lane > 40) + 2 * cuda.eq_sync(FULL, lane > 4)
        out[lane, 3] = cuda.match_any_sync(FULL, lane // 4)
        out[lane, 4] = cuda.match_all_sync(FULL, 1.5)[0] + cuda.match_all_sync(FULL, lane)[1]
        out[lane, 5] = cuda.lanemask_lt() + cuda.warpsize

    assert clean(kernel[1, 32], Out((32, 6), "i8"))[5].tolist() == [0x55555555, 1, 1, 0xF0, -1, 63]


def test_activemask_follows_branches_and_converges_after_them():
    @cuda.jit
    def kernel(out):
        lane = cuda.laneid
        out[lane, 0] = 0
        if lane < 4:
            mask = cuda.activemask()
            out[lane, 0] = cuda.ballot_sync(mask, True)
        out[lane, 1] = cuda.activemask()

    assert clean(kernel[1, 20], Out((20, 2), "u4"))[3].tolist() == [0xF, 0xFFFFF]


def test_a_shuffle_that_part_of_its_mask_goes_around():
    @cuda.jit
    def kernel(mask, x, out):
        value = x[cuda.laneid]
        if cuda.laneid < 16:
            value = cuda.shfl_xor_sync(mask, value, 1)
        out[cuda.laneid] = value

    clean(kernel[1, 32], 0xFFFF, ramp(32), Out(32))
    fault("barrier", kernel[1, 32], FULL, ramp(32), Out(32))
    assert "leaves it out" in fault("barrier", kernel[1, 32], 0xFF, ramp(32), Out(32)).message


def test_a_shuffle_that_waits_for_lanes_at_a_barrier():
    @cuda.jit
    def kernel(x):
        if cuda.laneid < 16:
            x[cuda.laneid] = cuda.shfl_xor_sync(FULL, x[cuda.laneid], 1)
        cuda.syncthreads()

    assert "for lanes 16 to 31" in fault("barrier", kernel[1, 32], ramp(32)).message


def test_a_sum_that_takes_in_lanes_that_returned():
    @cuda.jit
    def kernel(x, out):
        i = cuda.grid(1)
        if i >= x.size:
            return
        total = warp_sum(x[i])
        if cuda.laneid == 0:
            cuda.atomic.add(out, 0, total)

    assert clean(kernel[1, 64], ramp(64), np.zeros(1, "f4"))[0] == 2016
    assert "undefined" in fault("barrier", kernel[1, 64], ramp(50), np.zeros(1, "f4")).message


def test_values_of_absent_lanes_that_go_unused_are_a_warning():
    @cuda.jit
    def kernel(x, out):
        if cuda.laneid < 8:
            total = x[cuda.laneid]
            for offset in (4, 2, 1):
                total += cuda.shfl_down_sync(FULL, total, offset)
            if cuda.laneid == 0:
                out[0] = total

    for threads in (8, 32):
        session = run(kernel[1, threads], ramp(8), Out(1))
        assert (session.findings, session.out[0]) == ([], 28)
        assert any("takes no part" in text for text in session.warnings)


def test_a_block_reduction_with_barriers_in_a_device_function():
    @cuda.jit(device=True)
    def block_sum(value):
        partial = cuda.shared.array(32, float32)
        value = warp_sum(value)
        cuda.syncthreads()
        if cuda.laneid == 0:
            partial[cuda.threadIdx.x // 32] = value
        cuda.syncthreads()
        return cuda.shfl_sync(FULL, warp_sum(partial[cuda.laneid]), 0)

    @cuda.jit
    def kernel(x, out):
        i = cuda.grid(1)
        out[i] = block_sum(x[i]) + block_sum(float32(1))

    assert set(clean(kernel[2, 1024], np.ones(2048, "f4"), Out(2048))) == {2048}
