"""Barriers in shared memory, whose arrivals and waits are separate.

The counts are in the barrier's own 64 bits. Its clocks are beside the block: what the arrivals of
this phase released, and what those of the last did. A wait acquires only the latter.
"""

from refcheck.emulator.engine.faults import crash
from refcheck.emulator.engine.runtime.collectives import set_predicate
from refcheck.emulator.engine.runtime.control import poll
from refcheck.emulator.engine.sanitizer.clocks import (
    MBARRIERS,
    join,
    known_time,
    scoped,
    snapshot,
    tick,
    with_copies,
    with_key,
    with_reads,
)
from refcheck.emulator.engine.sanitizer.memcheck import claim, form_addresses
from refcheck.emulator.engine.state import (
    ACQUIRES,
    BAD_ARRIVAL,
    BLOCK_SCOPE,
    RELEASES,
    Block,
    MemoryOp,
    NativeOp,
    PendingCopy,
    PhaseClocks,
    Warp,
)
from refcheck.emulator.engine.vectors import equal64, executing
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


def clocks_of(block: Block, offset: int) -> PhaseClocks:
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


def decoded(state: int) -> tuple[int, int, int, int]:
    """For Python: the parity, the arrivals to come, those of each phase, and the bytes to come."""
    count = ((state >> _BYTES_SHIFT) + _BYTES // 2 & _BYTES) - _BYTES // 2
    return state >> 63 & 1, state & _COUNT, state >> COUNT_BITS & _COUNT, count


def advance(warp: Warp, owner: Block, offset: int, arrivals: int, drops: int, size: int) -> None:
    """Counts arrivals, and `size` more bytes to come. That may end the phase."""
    launch, address, clocks = warp.launch, owner.shared.host + offset, clocks_of(owner, offset)
    state = load64(address)
    pending, expected = (state & _COUNT) - arrivals, (state >> COUNT_BITS & _COUNT) - drops
    count, parity = (state >> _BYTES_SHIFT) + size & _BYTES, state >> 63
    if not pending and not count:
        pending, parity, clocks.phase = expected, parity ^ 1, clocks.phase + 1
        if clocks.has_copies:
            actor = MBARRIERS + offset // 8
            clocks.gathering = with_key(launch, clocks.gathering, owner.number, actor, clocks.phase)
        clocks.completed, clocks.early_warps = clocks.gathering, -clocks.has_copies
        clocks.has_copies = False
    store64(address, parity << 63 | count << _BYTES_SHIFT | expected << COUNT_BITS | pending)
    launch.has_progressed = True


def _update(warp: Warp, op: MemoryOp, lane: int) -> None:
    launch, offset, owner = warp.launch, warp.launch.offsets[lane], warp.launch.region.owner
    state, clocks = load64(launch.region.host + offset), clocks_of(owner, offset)
    arrivals = load32(warp.address + op.values[_ARRIVALS] + 4 * lane)
    store64(warp.address + op.values[_STATE] + 8 * lane, state)
    if state & _COUNT < arrivals:
        crash(warp, op, lane, BAD_ARRIVAL, launch.addresses[lane])
        return
    if op.values[_AFTER_COPIES]:
        _hand_over_copies(warp, lane, clocks)
    elif op.flags & RELEASES:
        clocks.gathering = join(launch, clocks.gathering, snapshot(warp, lane))
    elif arrivals:
        fenced = warp.released[scoped(BLOCK_SCOPE, lane)]
        clocks.gathering = with_reads(warp, join(launch, clocks.gathering, fenced))
    size = load32(warp.address + op.values[_MORE_BYTES] + 4 * lane)
    advance(warp, owner, offset, arrivals, arrivals * op.values[_DROPS], size)


def arrive(warp: Warp, op: MemoryOp) -> NativeOp:
    """Also what only changes the count of bytes."""
    rest = executing(warp, op)
    form_addresses(warp, op)
    tick(warp)
    while rest:
        lanes = claim(warp, op, rest)
        for lane in set_bits(lanes if warp.launch.region and warp.launch.region.is_shared else 0):
            _update(warp, op, lane)
        rest &= ~lanes if lanes else rest - 1
    return op.next


def _fail_once(warp: Warp, op: MemoryOp, lane: int, lanes: int, clocks: PhaseClocks) -> None:
    """A copy takes time on a GPU, so a test that is not repeated does not wait for it."""
    launch, actor = warp.launch, MBARRIERS + clocks.offset // 8
    clocks.early_warps &= ~(1 << warp.index)
    if known_time(launch, warp.clocks[lane], launch.region.owner.number, actor) < clocks.phase:
        alike = lanes & equal64(launch.offsets.address, clocks.offset)
        set_predicate(warp, op.values[0], alike, False)


def after_test(warp: Warp, op: MemoryOp) -> NativeOp:
    """Its word is the predicate that says whether the phase has ended."""
    launch, rest, predicate = warp.launch, executing(warp, op), warp.address + op.values[0]
    form_addresses(warp, op)
    while rest:
        lanes = claim(warp, op, rest)
        for lane in set_bits(lanes if launch.region and launch.region.is_shared else 0):
            clocks = clocks_of(launch.region.owner, launch.offsets[lane])
            if load32(predicate) >> lane & 1 and clocks.early_warps >> warp.index & 1:
                _fail_once(warp, op, lane, lanes, clocks)
            warp.awaited = 0 if load32(predicate) >> lane & 1 else launch.addresses[lane]
            if warp.awaited:
                continue
            warp.block.has_clocks = True
            if op.flags & ACQUIRES:
                warp.clocks[lane] = join(launch, warp.clocks[lane], clocks.completed)
            else:
                place = scoped(BLOCK_SCOPE, lane)
                warp.observed[place] = join(launch, warp.observed[place], clocks.completed)
        rest &= ~lanes if lanes else rest - 1
    if executing(warp, op) & ~load32(predicate):
        poll(warp)
    return op.next
