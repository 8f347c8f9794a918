"""Races, and the orders that barriers, fences and atomics give."""

import numpy as np
import pytest
from numba import cuda, float32, int32

import refcheck
from tests.emulator.harness import FULL, Out, clean, fault, ramp, run, source, warning


@cuda.jit
def one_writer_one_reader(writer, reader, synced, cell, out):
    i = cuda.grid(1)
    if i == writer:
        cell[0] = 5
    if synced == 1:
        cuda.syncwarp()
    elif synced == 2:
        cuda.syncthreads()
    elif synced == 3:
        cuda.syncwarp(0xFFFF if cuda.laneid < 16 else 0xFFFF0000)
    if i == reader:
        out[0] = cell[0]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("other", "orders"), [(0, {0, 1, 2, 3}), (1, {1, 2, 3}), (16, {1, 2}), (32, {2}), (64, set())]
)
def test_each_barrier_orders_its_own_threads_whichever_runs_first(other, orders, swapped):
    writer, reader = (other, 0) if swapped else (0, other)
    for synced in range(4):
        session = run(one_writer_one_reader[2, 64], writer, reader, synced, ramp(1), Out(1))
        assert [f.kind for f in session.findings] == ([] if synced in orders else ["race"])


def test_a_race_names_both_accesses():
    finding = fault("race", one_writer_one_reader[2, 64], 3, 65, 0, ramp(1), Out(1))
    read, write = finding.accesses
    assert (finding.argument, finding.index) == ("cell", (0,))
    assert (read.action, read.thread, read.block) == ("read", (1, 0, 0), (1, 0, 0))
    assert (write.action, write.thread, write.block) == ("write", (3, 0, 0), (0, 0, 0))
    assert (source(read), source(write)) == ("out[0] = cell[0]", "cell[0] = 5")


@pytest.mark.parametrize("writer", [0, 1, 31, 32, 63])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_write_must_follow_every_read(writer, blocks):
    @cuda.jit
    def kernel(writer, whole_block, cell, out):
        out[cuda.grid(1)] = cell[0]
        if whole_block:
            cuda.syncthreads()
        else:
            cuda.syncwarp()
        if cuda.threadIdx.x == writer and cuda.blockIdx.x == cuda.gridDim.x - 1:
            cell[0] = 5

    fault("race", kernel[blocks, 64], writer, False, ramp(1), Out(128))
    findings = run(kernel[blocks, 64], writer, True, ramp(1), Out(128)).findings
    assert len(findings) == blocks - 1


def test_a_missing_barrier_is_a_race_and_not_an_unwritten_read():
    @cuda.jit
    def reverse(synced, x, out):
        tile = cuda.shared.array(64, float32)
        t = cuda.threadIdx.x
        tile[t] = x[t]
        if synced:
            cuda.syncthreads()
        out[t] = tile[63 - t]

    np.testing.assert_array_equal(clean(reverse[1, 64], True, ramp(64), Out(64)), ramp(64)[::-1])
    assert fault("race", reverse[1, 64], False, ramp(64), Out(64)).argument == "tile"


def test_writes_of_one_value_are_a_warning():
    @cuda.jit
    def kernel(first, last, out):
        out[0] = first
        if cuda.grid(1) == cuda.gridsize(1) - 1:
            out[0] = last

    assert any("same value" in text for text in run(kernel[2, 8], 1, 1, Out(1)).warnings)
    assert run(kernel[2, 8], 1, 1, Out(1)).findings == []
    fault("race", kernel[2, 8], 1, 2, Out(1))


def test_each_thread_may_read_back_the_value_that_all_wrote():
    @cuda.jit
    def kernel(out):
        flag = cuda.shared.array(1, int32)
        flag[0] = 3
        out[cuda.grid(1)] = flag[0]

    assert "same value" in warning(kernel[2, 64], Out(128))


def test_neighbouring_bytes_and_fields_do_not_race():
    @cuda.jit
    def kernel(words, points):
        i = cuda.grid(1)
        if i == 0:
            words[1] = 0
        if i < 4:
            words.view(np.uint8)[i] = i
        elif i == 4:
            points[0].x = 1
        else:
            points[0].y = 2

    clean(kernel[1, 6], np.zeros(2, "u4"), np.zeros(1, [("x", "f4"), ("y", "f4")]))


def test_a_race_is_seen_through_a_view_of_another_type():
    @cuda.jit
    def kernel(words):
        if cuda.grid(1) == 0:
            words[0] = 1
        else:
            words.view(np.uint8)[2] = 9

    fault("race", kernel[1, 2], np.zeros(2, "u4"))


def test_a_race_is_seen_between_arguments_that_alias():
    @cuda.jit
    def shift(x, out):
        out[cuda.grid(1)] = x[cuda.grid(1)]

    memory = ramp(9)
    clean(shift[1, 8], memory[:8], memory[:8])
    fault("race", shift[1, 8], memory[1:], memory[:8])


def test_a_shuffle_ends_earlier_reads_but_publishes_no_write():
    @cuda.jit
    def kernel(reads_first, x, out):
        lane = cuda.laneid
        if reads_first:
            value = cuda.shfl_xor_sync(FULL, x[lane ^ 1], 2)
            x[lane] = value
        else:
            x[lane] = 1
            out[lane] = cuda.shfl_xor_sync(FULL, lane, 2) + x[lane ^ 1]

    clean(kernel[1, 32], True, ramp(32), Out(32))
    fault("race", kernel[1, 32], False, ramp(32), Out(32))


@pytest.mark.parametrize("reader", [0, 63])
@pytest.mark.parametrize("keeps_result", [False, True])
def test_a_plain_read_races_with_atomics(reader, keeps_result):
    @cuda.jit
    def kernel(reader, total, out):
        if keeps_result:
            out[cuda.grid(1)] = cuda.atomic.add(total, 0, 1)
        else:
            cuda.atomic.add(total, 0, 1)
        cuda.syncthreads()
        if cuda.grid(1) == reader:
            out[64] = total[0]

    assert clean(kernel[1, 64], reader, np.zeros(1, "i4"), Out(65))[64] == 64
    # The reader's own atomic follows the others in one order of blocks, but not in both.
    inputs = reader, refcheck.inout(np.zeros(1, "i4")), refcheck.scratch(65, "f4")
    report = refcheck.check(kernel[2, 32], lambda reader, total: total + 64, inputs, device="cpu")
    assert {finding.kind for finding in report.findings} == {"race"}


def last_block_sum(fence):
    @cuda.jit
    def kernel(x, partial, counter, out):
        is_last = cuda.shared.array(1, int32)
        if cuda.threadIdx.x == 1:
            partial[cuda.blockIdx.x] = x[cuda.blockIdx.x]
            if fence == "writer":
                cuda.threadfence()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            if fence == "counter":
                cuda.threadfence()
            elif fence == "block":
                cuda.threadfence_block()
            is_last[0] = cuda.atomic.add(counter, 0, 1) == cuda.gridDim.x - 1
            if fence == "late":
                cuda.threadfence()
        cuda.syncthreads()
        if is_last[0] and cuda.threadIdx.x == 2:
            total = 0.0
            for block in range(cuda.gridDim.x):
                total += partial[block]
            out[0] = total
            counter[0] = 0

    return kernel[300, 8], ramp(300), Out(300), np.zeros(1, "i4"), Out(1)


@pytest.mark.parametrize("fence", ["writer", "counter"])
def test_the_last_block_sees_what_was_fenced(fence):
    assert clean(*last_block_sum(fence))[0] == 300 * 299 / 2


@pytest.mark.parametrize("fence", ["none", "block", "late"])
def test_the_last_block_needs_a_device_fence_before_the_counter(fence):
    assert fault("race", *last_block_sum(fence)).argument == "partial"


@cuda.jit
def locked_increment(fence, work, lock, total):
    while cuda.atomic.cas(lock, 0, 0, 1) != 0:
        pass
    cuda.threadfence() if fence == 2 else cuda.threadfence_block()
    for _ in range(work):
        total[0] += 1
    if fence == 2:
        cuda.threadfence()
    elif fence == 1:
        cuda.threadfence_block()
    cuda.atomic.exch(lock, 0, 0)


@pytest.mark.parametrize(
    ("fence", "blocks", "right"), [(2, 8, True), (1, 1, True), (1, 2, False), (0, 1, False)]
)
def test_a_lock_needs_a_fence_as_wide_as_its_users(fence, blocks, right):
    session = run(locked_increment[blocks, 64], fence, 1, np.zeros(1, "i4"), np.zeros(1, "i4"))
    assert {finding.kind for finding in session.findings} == (set() if right else {"race"})
    assert session.out[0] == blocks * 64


def test_a_lock_held_for_long_is_waited_for():
    total = clean(locked_increment[2, 4], 2, 40_000, np.zeros(1, "i4"), np.zeros(1, "i4"))
    assert total[0] == 8 * 40_000


def test_a_block_may_wait_for_a_later_one():
    @cuda.jit
    def kernel(fenced, flags, out):
        block = cuda.blockIdx.x
        value = 0
        if block + 1 < cuda.gridDim.x:
            while cuda.atomic.add(flags, block + 1, 0) == 0:
                pass
            cuda.threadfence()
            value = out[block + 1] + 1
        out[block] = value
        if fenced:
            cuda.threadfence()
        cuda.atomic.exch(flags, block, 1)

    assert clean(kernel[40, 1], True, np.zeros(40, "i4"), Out(40, "i4"))[0] == 39
    fault("race", kernel[40, 1], False, np.zeros(40, "i4"), Out(40, "i4"))


def test_a_whole_block_may_wait_at_barriers_for_a_later_one():
    @cuda.jit
    def kernel(flag):
        seen = cuda.shared.array(1, int32)
        while True:
            if cuda.threadIdx.x == 0:
                seen[0] = cuda.atomic.or_(flag, 0, cuda.blockIdx.x)
            cuda.syncthreads()
            done = seen[0] != 0
            cuda.syncthreads()
            if done:
                break

    clean(kernel[2, 64], np.zeros(1, "i4"))


def test_a_flag_without_atomics_is_a_race():
    @cuda.jit
    def kernel(flag):
        if cuda.blockIdx.x == 0:
            while flag[0] == 0:
                pass
        else:
            flag[0] = 1

    fault("race", kernel[2, 1], np.zeros(1, "i4"))


def test_a_grid_sync_orders_blocks():
    @cuda.jit
    def kernel(synced, rows):
        grid, i = cuda.cg.this_grid(), cuda.grid(1)
        for row in range(1, rows.shape[0]):
            rows[row, i] = rows[row - 1, rows.shape[1] - 1 - i] + 1
            if synced:
                grid.sync()

    assert clean(kernel[4, 32], True, np.zeros((5, 128), "i4"))[4].tolist() == [4] * 128
    fault("race", kernel[4, 32], False, np.zeros((5, 128), "i4"))


def test_a_read_that_only_guides_an_atomic_is_a_warning():
    @cuda.jit
    def multiply(factor, cell):
        seen = cell[0]
        while True:
            old = cuda.atomic.cas(cell, 0, seen, seen * factor)
            if old == seen:
                break
            seen = old

    @cuda.jit
    def running_max(x, best, out):
        i = cuda.grid(1)
        out[i] = best[0]
        cuda.atomic.max(best, 0, x[i])

    @cuda.jit
    def peeking_max(x, best):
        if x[cuda.grid(1)] > best[0]:
            cuda.atomic.max(best, 0, x[cuda.grid(1)])

    assert clean(multiply[2, 4], 2, np.ones(1, "i8"))[0] == 256
    assert "stale" in warning(peeking_max[2, 4], ramp(8), ramp(1))
    fault("race", running_max[1, 4], ramp(4), ramp(1), Out(4))
