"""Barriers in shared memory, whose arrivals and waits are separate.

The counts are in the barrier's own 64 bits. Its clocks are beside the block: what the arrivals of
this phase released, and what those of the last did. A wait acquires only the latter.
"""

from refcheck.emulator.engine.faults import crash
from refcheck.emulator.engine.runtime.control import poll
from refcheck.emulator.engine.sanitizer.clocks import join, snapshot, tick, with_copies
from refcheck.emulator.engine.sanitizer.memcheck import claim, form_addresses
from refcheck.emulator.engine.state import (
    ACQUIRES,
    BAD_ARRIVAL,
    RELEASES,
    Block,
    MemoryOp,
    Op,
    PendingCopy,
    PhaseClocks,
    Warp,
)
from refcheck.emulator.engine.vectors import executing
from refcheck.emulator.native.dialect import (
    calloc,
    copy,
    load32,
    load64,
    set_bits,
    store64,
)

# From the low end: the arrivals still to come, those of each phase, the bytes, and the parity.
COUNT_BITS = 20
_COUNT, _BYTES_SHIFT, _BYTES = 2**COUNT_BITS - 1, 2 * COUNT_BITS, 2**23 - 1
# The words of an update. The first is the register for the state before it.
_STATE, _ARRIVALS, _DROPS, _MORE_BYTES, _AFTER_COPIES = range(5)


def _clocks_of(block: Block, offset: int) -> PhaseClocks:
    clocks = block.phases
    while clocks and clocks.offset != offset:
        clocks = clocks.next
    if not clocks:
        clocks = PhaseClocks.at(calloc(1, PhaseClocks.BYTES))
        clocks.offset, clocks.next, block.phases = offset, block.phases, clocks
    return clocks


def _hand_over_copies(warp: Warp, lane: int, clocks: PhaseClocks) -> None:
    """Whoever sees this phase end has waited for the lane's copies."""
    clocks.gathering, kept = with_copies(warp, lane, clocks.gathering), 0
    for number in range(warp.pending_count):
        entry = warp.pending[number]
        if entry.lane == lane:
            warp.block.handed_over_pages |= entry.pages
        else:
            copy(warp.pending[kept].address, entry.address, PendingCopy.BYTES)
            kept += 1
    warp.pending_count = kept


def _update(warp: Warp, op: MemoryOp, lane: int) -> None:
    launch, offset = warp.launch, warp.launch.offsets[lane]
    address, clocks = launch.region.host + offset, _clocks_of(warp.block, offset)
    state, arrivals = load64(address), load32(warp.address + op.values[_ARRIVALS] + 4 * lane)
    store64(warp.address + op.values[_STATE] + 8 * lane, state)
    pending, expected = (state & _COUNT) - arrivals, state >> COUNT_BITS & _COUNT
    count = (state >> _BYTES_SHIFT) + load32(
        warp.address + op.values[_MORE_BYTES] + 4 * lane
    ) & _BYTES
    if pending < 0:
        crash(warp, op, lane, BAD_ARRIVAL, launch.addresses[lane])
        return
    if op.values[_AFTER_COPIES]:
        _hand_over_copies(warp, lane, clocks)
    elif op.flags & RELEASES:
        clocks.gathering = join(launch, clocks.gathering, snapshot(warp, lane))
    else:
        clocks.gathering = join(launch, clocks.gathering, warp.released_near[lane])
    expected, parity = expected - arrivals * op.values[_DROPS], state >> 63
    if not pending and not count:
        pending, parity, clocks.completed = expected, parity ^ 1, clocks.gathering
    store64(address, parity << 63 | count << _BYTES_SHIFT | expected << COUNT_BITS | pending)
    launch.has_progressed = True


def arrive(warp: Warp, op: MemoryOp) -> Op:
    """Also what only changes the count of bytes."""
    rest = executing(warp, op)
    form_addresses(warp, op)
    tick(warp)
    while rest:
        lanes = claim(warp, op, rest)
        for lane in set_bits(
            lanes if warp.launch.region.address == warp.block.shared.address else 0
        ):
            _update(warp, op, lane)
        rest &= ~lanes if lanes else rest - 1
    return op.next


def after_test(warp: Warp, op: MemoryOp) -> Op:
    """Its word is the predicate that says whether the phase has ended."""
    launch, lanes = warp.launch, executing(warp, op)
    rest = lanes & load32(warp.address + op.values[0])
    if rest != lanes:
        poll(warp)
    form_addresses(warp, op)
    while rest:
        lanes = claim(warp, op, rest)
        for lane in set_bits(lanes):
            completed, warp.block.has_clocks = (
                _clocks_of(warp.block, launch.offsets[lane]).completed,
                True,
            )
            if op.flags & ACQUIRES:
                warp.clocks[lane] = join(launch, warp.clocks[lane], completed)
            else:
                warp.observed_near[lane] = join(launch, warp.observed_near[lane], completed)
        rest &= ~lanes if lanes else rest - 1
    return op.next
