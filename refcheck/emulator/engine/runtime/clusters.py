"""A cluster's barrier, whose arrivals and waits are separate."""

from refcheck.emulator.engine.faults import crash
from refcheck.emulator.engine.runtime.collectives import set_predicate
from refcheck.emulator.engine.runtime.control import poll
from refcheck.emulator.engine.sanitizer.clocks import join, scoped, snapshot, tick, with_reads
from refcheck.emulator.engine.state import (
    BAD_ARRIVAL,
    BLOCK_SCOPE,
    LANES,
    RELEASES,
    Block,
    Launch,
    NativeOp,
    PlainOp,
    Warp,
)
from refcheck.emulator.engine.vectors import executing
from refcheck.emulator.native.dialect import set_bits, trailing_zeros


def arrive(warp: Warp, op: NativeOp) -> NativeOp:
    launch, cluster, lanes = warp.launch, warp.block.cluster, executing(warp, op)
    again = lanes & (warp.cluster_arrived | warp.cluster_released)
    if again:
        crash(warp, op, trailing_zeros(again), BAD_ARRIVAL, 0)
    tick(warp)
    clock = cluster.cluster_gathering
    for lane in set_bits(lanes):
        fenced = warp.released[scoped(BLOCK_SCOPE, lane)]
        own = snapshot(warp, lane) if op.flags & RELEASES else fenced
        clock = join(launch, clock, own)
    cluster.cluster_gathering = with_reads(warp, clock) if lanes == warp.live else clock
    warp.cluster_arrived |= lanes
    launch.has_progressed = True
    return op.next


def _complete(launch: Launch, cluster: Block) -> None:
    """If every thread that has not exited has come."""
    for is_checked in range(2):
        for rank in range(launch.cluster_size):
            for index in range((launch.threads + LANES - 1) // LANES):
                warp = Warp.at(Block.at(cluster.members[rank]).warps[index])
                if is_checked:
                    warp.cluster_released, warp.cluster_arrived = warp.cluster_arrived, 0
                elif warp.live & ~warp.cluster_arrived:
                    return
    cluster.cluster_completed = cluster.cluster_gathering
    cluster.cluster_phase += 1


def try_wait(warp: Warp, op: PlainOp) -> NativeOp:
    """Its word is the predicate that says who must try again."""
    launch, cluster, lanes = warp.launch, warp.block.cluster, executing(warp, op)
    if lanes & warp.cluster_arrived:
        _complete(launch, cluster)
    passed = lanes & warp.cluster_released
    for lane in set_bits(passed):
        warp.clocks[lane] = join(launch, warp.clocks[lane], cluster.cluster_completed)
    warp.cluster_released, warp.block.has_clocks = warp.cluster_released & ~passed, True
    set_predicate(warp, op.operands[0], passed, False)
    set_predicate(warp, op.operands[0], lanes & ~passed, True)
    if passed != lanes:
        poll(warp)
    return op.next
