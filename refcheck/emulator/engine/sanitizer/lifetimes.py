"""Finds uses of a block's shared memory before the block starts, or after it may have ended.

Those are by the other blocks of its cluster, and by operations in the async proxy.
"""

from refcheck.emulator.engine.faults import report_at, report_pair, stop
from refcheck.emulator.engine.sanitizer.clocks import unknown
from refcheck.emulator.engine.sanitizer.heap import ShadowAccess
from refcheck.emulator.engine.state import (
    AFTER_END,
    BEFORE_START,
    OPERATION_TIME,
    OUT_OF_MEMORY,
    Block,
    Launch,
    NativeOp,
    Visit,
    Warp,
)
from refcheck.emulator.native.dialect import Array, inline, reallocate, trailing_zeros


def visit(warp: Warp, lane: int, time: int, site: int, lanes: int) -> None:
    """Of the region at hand. Only the latest by the same lanes or actor is kept."""
    owner, address = warp.launch.region.owner, warp.launch.addresses[lane]
    if owner.address != warp.block.address and not owner.cluster.cluster_phase:
        report_at(warp, site, lane, BEFORE_START, address)
    number, count = 0, owner.visit_count
    while number < count and (
        owner.visits[number].lanes != lanes
        or owner.visits[number].block != warp.block.number
        or (owner.visits[number].site ^ site) & 31
        or (owner.visits[number].time >= OPERATION_TIME) != (time >= OPERATION_TIME)
    ):
        number += 1
    if number == count:
        if not count & count - 1:
            grown = reallocate(owner.visits.address, max(2 * count, 16) * Visit.BYTES)
            if not grown:
                stop(warp, OUT_OF_MEMORY)
                return
            owner.visits = Array[Visit].at(grown)
        owner.visit_count += 1
    entry = owner.visits[number]
    entry.time, entry.block, entry.lanes, entry.site = time, warp.block.number, lanes, site
    entry.place = address


@inline
def visit_lanes(warp: Warp, op: NativeOp, lanes: int) -> None:
    if warp.launch.region.owner.address != warp.block.address:
        visit(warp, trailing_zeros(lanes), warp.time, op.site | warp.index, lanes)


def check_visits(launch: Launch, block: Block) -> None:
    """Some thread of the block must have known of each before it exited."""
    for number in range(block.visit_count):
        entry = block.visits[number]
        lanes = 1 << (entry.lanes & 31) if entry.time >= OPERATION_TIME else entry.lanes
        lanes = unknown(launch, block.last_clock, ShadowAccess.at(entry.address), lanes)
        if lanes:
            thread = entry.block << 10 | (entry.site & 31) << 5 | trailing_zeros(lanes)
            report_pair(launch, AFTER_END, entry.site, thread, 0, block.number << 10, entry.place)
