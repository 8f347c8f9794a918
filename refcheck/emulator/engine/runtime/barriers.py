"""A block's barriers, and the exits that let them complete.

A warp arrives once all its live lanes wait at one barrier.
"""

from refcheck.emulator.engine.faults import crash, record, report_pair
from refcheck.emulator.engine.runtime.collectives import complete_collectives, set_predicate
from refcheck.emulator.engine.runtime.control import refuel, suspend, wake
from refcheck.emulator.engine.sanitizer.clocks import (
    clock_of_warp,
    join,
    share_clocks,
    spread_clocks,
)
from refcheck.emulator.engine.state import (
    BAD_BARRIER,
    BARRIERS,
    DIVERGENT_BARRIER,
    EARLY_EXIT,
    LANES,
    Barrier,
    Block,
    Launch,
    NativeOp,
    Warp,
)
from refcheck.emulator.engine.vectors import equal32, equal64, executing, put32, thread_of
from refcheck.emulator.native.dialect import (
    bit_count,
    fill,
    inline,
    load32,
    rare,
    set_bits,
    trailing_zeros,
)

WAIT, ARRIVE, COUNT, AND, OR = range(5)


class BarrierOp(NativeOp):
    mode: int
    # Whether all lanes of a warp must come by this one instruction.
    is_aligned: int
    # Whether all warps must too, as for `__syncthreads()`.
    is_uniform: int
    number: int
    threads: int
    result: int
    predicate: int
    is_negated: int


@inline
def _op_of(warp: Warp, lanes: int) -> BarrierOp:
    return BarrierOp.at(warp.pcs[trailing_zeros(lanes)])


@rare
def _reduce(block: Block, warps: int) -> None:
    votes, voters = 0, 0
    for is_counted in range(2):
        for index in set_bits(warps):
            warp = Warp.at(block.warps[index])
            for lane in set_bits(warp.live):
                op = _op_of(warp, 1 << lane)
                if not is_counted:
                    votes += (load32(warp.address + op.predicate) >> lane ^ op.is_negated) & 1
                    voters += 1
                elif op.mode == COUNT:
                    put32(warp.address + op.result, 1 << lane, votes)
                elif op.mode > COUNT:
                    is_true = votes == voters if op.mode == AND else votes != 0
                    set_predicate(warp, op.result, 1 << lane, is_true)


@rare
def _report_exits(launch: Launch, block: Block, barrier: Barrier) -> None:
    """With each thread's last write, from which Python tells whether it went around."""
    block.has_new_exits = False
    for index in range((launch.threads + LANES - 1) // LANES):
        warp = Warp.at(block.warps[index])
        while warp.newly_exited:
            lane = trailing_zeros(warp.newly_exited)
            write, other = warp.last_writes[lane], thread_of(warp, lane)
            has_returned = warp.returned >> lane & 1
            fault = record(launch, EARLY_EXIT, barrier.op.site, write, has_returned)
            if fault.count == 1:
                fault.thread, fault.other_thread = barrier.thread, other
            alike = warp.returned if has_returned else ~warp.returned
            warp.newly_exited &= ~(equal32(warp.last_writes.address, write) & alike)


def _order_all(block: Block, warps: int) -> None:
    block.time += 1
    block.synced = block.time
    block.written_pages, block.logged_pages, block.logged = block.handed_over_pages, 0, 0
    first = Warp.at(block.warps[trailing_zeros(warps)])
    has_fenced = False
    if block.has_clocks:
        for index in set_bits(warps):
            has_fenced = has_fenced or Warp.at(block.warps[index]).fenced != 0
            share_clocks(first, first.live, Warp.at(block.warps[index]))
    for index in set_bits(warps):
        warp = Warp.at(block.warps[index])
        warp.time, warp.fenced = block.time, warp.live if has_fenced else 0
        for number in range(warp.pending_count):
            block.written_pages |= warp.pending[number].pages
        fill(warp.last_writes.address, 0, 4 * LANES)
        if block.has_clocks:
            spread_clocks(warp, warp.live, first, trailing_zeros(first.live))


def _complete(launch: Launch, block: Block, barrier: Barrier) -> None:
    if barrier.arrivals < (barrier.expected if barrier.expected else block.live_warps):
        return
    warps = barrier.waiting
    if BarrierOp.at(barrier.op.address).mode > ARRIVE:
        _reduce(block, warps)
    if not barrier.expected and bit_count(warps) == barrier.arrivals:
        if block.has_new_exits:
            _report_exits(launch, block, barrier)
        _order_all(block, warps)
    else:
        for index in set_bits(warps):
            barrier.clock = join(launch, barrier.clock, clock_of_warp(Warp.at(block.warps[index])))
        block.has_clocks = True
        for index in set_bits(warps):
            warp = Warp.at(block.warps[index])
            put32(warp.clocks.address, warp.live, barrier.clock)
    for index in set_bits(warps):
        warp = Warp.at(block.warps[index])
        warp.at_barrier = 0
        wake(warp, warp.live)
    barrier.arrivals, barrier.arrived, barrier.waiting, barrier.clock = 0, 0, 0, 0


def _arrive(warp: Warp) -> None:
    launch, block, lane = warp.launch, warp.block, trailing_zeros(warp.live)
    op, thread, lanes = _op_of(warp, warp.live), thread_of(warp, lane), warp.live
    number = load32(warp.address + op.number + 4 * lane)
    threads = load32(warp.address + op.threads + 4 * lane)
    if number >= BARRIERS or threads % LANES:
        crash(warp, op, lane, BAD_BARRIER, number << 32 | threads)
        return
    while lanes:
        other = _op_of(warp, lanes)
        there = equal64(warp.pcs.address, other.address) & lanes
        if there & ~equal32(warp.address + other.number, number):
            return
        if other.site != op.site and op.is_aligned:
            other_thread = thread_of(warp, trailing_zeros(there))
            report_pair(launch, DIVERGENT_BARRIER, op.site, thread, other.site, other_thread, 0)
        lanes &= ~there
    barrier = block.barriers[number]
    if not barrier.arrivals:
        barrier.op, barrier.thread = op, thread
        is_whole = threads >= launch.threads and threads < launch.threads + LANES
        barrier.expected = 0 if is_whole else threads // LANES
    elif op.site != barrier.op.site and op.is_uniform:
        report_pair(launch, DIVERGENT_BARRIER, barrier.op.site, barrier.thread, op.site, thread, 0)
    barrier.arrivals, barrier.arrived = barrier.arrivals + 1, barrier.arrived | 1 << warp.index
    if op.mode == ARRIVE:
        barrier.clock = join(launch, barrier.clock, clock_of_warp(warp))
        warp.at_barrier = 0
        wake(warp, warp.live)
    else:
        barrier.waiting |= 1 << warp.index
    _complete(launch, block, barrier)


def barrier(warp: Warp, op: BarrierOp) -> NativeOp:
    lanes = executing(warp, op)
    if lanes:
        suspend(warp, lanes, op)
        warp.at_barrier |= lanes
        if warp.at_barrier == warp.live:
            _arrive(warp)
        if warp.at_barrier == warp.live:
            # Its turn ends here. With fresh fuel, a block that spins repeats its state at once.
            refuel(warp)
    return op.next


def exit_(warp: Warp, op: NativeOp) -> NativeOp:
    lanes, launch, block = executing(warp, op), warp.launch, warp.block
    if not lanes:
        return op.next
    warp.live, warp.active, warp.limit = warp.live & ~lanes, warp.active & ~lanes, 0
    warp.newly_exited |= lanes
    block.has_new_exits, launch.has_progressed = True, True
    launch.exits += 1
    for lane in set_bits(lanes if block.visit_count else 0):
        block.last_clock = join(launch, block.last_clock, warp.clocks[lane])
    if warp.waiting:
        complete_collectives(warp)
        if warp.at_barrier == warp.live:
            _arrive(warp)
    elif not warp.live:
        block.live_warps -= 1
        for number in range(BARRIERS):
            each = block.barriers[number]
            if not each.expected:
                # It counts the live warps, which this one no longer is.
                each.arrivals -= each.arrived >> warp.index & 1
            if each.arrivals:
                _complete(launch, block, each)
    return op.next
