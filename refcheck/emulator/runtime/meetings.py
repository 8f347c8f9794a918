"""Barriers and warp operations: who may go on, with what result, and who came apart."""

from refcheck.emulator.native.dialect import WORD, Array, inline, trailing_zeros
from refcheck.emulator.runtime.clocks import absorb, drop, hold
from refcheck.emulator.runtime.faults import record, record_pair, who_is
from refcheck.emulator.runtime.fibers import allocate
from refcheck.emulator.runtime.order import next_time
from refcheck.emulator.runtime.state import (
    ABSENT_LANE,
    APART,
    AT_BARRIER,
    AT_GRID,
    AT_WARP,
    DEADLOCK,
    DONE,
    LEFT_EARLY,
    OUTSIDE_MASK,
    READY,
    WARP,
    Clock,
    Thread,
    machine,
)

# Warp operations. The first eight are in the order of NVVM's modes.
SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, ALL, ANY, EQUAL, BALLOT = range(8)
MATCH_ANY, MATCH_ALL, SYNC_WARP, ACTIVE_MASK = range(8, 12)
# Block operations.
SYNC, SYNC_COUNT, SYNC_AND, SYNC_OR = range(12, 16)

CLAMP_SHIFT = 8
# What a shuffle reads from a lane that takes no part: huge, as an integer and as a float.
_UNDEFINED = 0x7F7F7F7F


@inline
def _same_place(thread: Thread, other: Thread) -> bool:
    return thread.site == other.site and thread.path == other.path


@inline
def _pass(thread: Thread) -> None:
    thread.wrote = 0
    thread.passed = thread.root if thread.root else thread.site
    thread.status = READY
    machine.progress = True


def _share_clocks(threads: Array[Thread], count: int, lanes: int) -> None:
    """Gives each of the threads what any of them knows, or has fenced."""
    known = Clock.at(0)
    released = Clock.at(0)
    acquired = Clock.at(0)
    for number in range(count):
        thread = threads[number]
        if (lanes >> (number % WARP)) & 1 and (thread.known or thread.released):
            known = absorb(known, thread.known)
            released = absorb(released, thread.released)
            acquired = absorb(acquired, thread.acquired)
    if not known and not released:
        return
    for number in range(count):
        thread = threads[number]
        if (lanes >> (number % WARP)) & 1:
            drop(thread.known)
            drop(thread.released)
            drop(thread.acquired)
            thread.known = hold(known)
            thread.released = hold(released)
            thread.acquired = hold(acquired)
    drop(known)
    drop(released)
    drop(acquired)


def _shuffle(lanes: Array[Thread], count: int, group: int, lane: int) -> int:
    thread = lanes[lane]
    step = thread.argument % WARP
    segment = (thread.argument >> (CLAMP_SHIFT + 8)) % WARP
    limit = (lane & segment) | ((thread.argument >> CLAMP_SHIFT) % WARP & ~segment)
    if thread.operation == SHUFFLE_UP:
        source = lane - step
    elif thread.operation == SHUFFLE_DOWN:
        source = lane + step
    elif thread.operation == SHUFFLE_XOR:
        source = lane ^ step
    else:
        source = (lane & segment) | (step & ~segment)
    if source < limit if thread.operation == SHUFFLE_UP else source > limit:
        return thread.value
    if (group >> source) & 1:
        return thread.value if source == lane else _pass_on(lanes[source], thread)
    fault = record(ABSENT_LANE, thread.site, 0, 0, thread)
    if fault.count == 1:
        fault.other_who = who_is(thread) - lane + source
    if source < count and (thread.mask >> source) & 1:
        thread.arrived_site = thread.site
        thread.held_lane = lanes[source].index
    return _UNDEFINED


def _pass_on(source: Thread, thread: Thread) -> int:
    if source.absent_site:
        thread.arrived_site = source.absent_site
        thread.held_lane = source.absent_lane
    return source.value


def _lanes_with(lanes: Array[Thread], count: int, group: int, value: int) -> int:
    found = 0
    for lane in range(count):
        if lanes[lane].value == value:
            found |= 1 << lane
    return found & group


def _warp_result(lanes: Array[Thread], count: int, group: int, lane: int, ayes: int) -> int:
    operation = lanes[lane].operation
    if operation <= SHUFFLE_XOR:
        return _shuffle(lanes, count, group, lane)
    if operation == ALL:
        return ayes == group
    if operation == ANY:
        return ayes != 0
    if operation == EQUAL:
        return ayes == group or ayes == 0
    if operation == BALLOT:
        return ayes
    if operation == MATCH_ANY:
        return _lanes_with(lanes, count, group, lanes[lane].value)
    if operation == MATCH_ALL:
        return group if _lanes_with(lanes, count, group, lanes[lane].value) == group else 0
    return group


def _sync_lanes(group: int, time: int) -> None:
    """A syncwarp under a partial mask: each lane learns what the others were ordered after."""
    warp = machine.warp
    if not warp.lanes:
        warp.lanes = Array[int].at(allocate(WARP * WARP * WORD))
    for other in range(WARP):
        latest = time if (group >> other) & 1 else 0
        for lane in range(WARP):
            if (group >> lane) & 1:
                latest = max(latest, warp.lanes[lane * WARP + other])
        for lane in range(WARP):
            if (group >> lane) & 1:
                warp.lanes[lane * WARP + other] = latest


def _release_lanes(lanes: Array[Thread], count: int, group: int, gone: int) -> None:
    leader = lanes[trailing_zeros(group)]
    ayes = 0
    for lane in range(count):
        thread = lanes[lane]
        if (group >> lane) & 1:
            ayes |= (thread.value != 0) << lane
            if leader.operation != SYNC_WARP and not _same_place(leader, thread):
                record_pair(APART, leader, thread, thread.site, thread.root)
            if not (thread.mask >> lane) & 1:
                record(OUTSIDE_MASK, thread.site, 0, 0, thread)
        elif ((gone & leader.mask) >> lane) & 1 and leader.operation != ACTIVE_MASK:
            record_pair(LEFT_EARLY, leader, thread, thread.wrote, thread.wrote_root)
    for lane in range(count):
        if (group >> lane) & 1:
            lanes[lane].result = _warp_result(lanes, count, group, lane, ayes)
    for lane in range(count):
        if (group >> lane) & 1:
            _pass(lanes[lane])
    whole = group | gone == (1 << count) - 1
    if whole and leader.operation != ACTIVE_MASK:
        machine.warp.met = next_time()
    if leader.operation == SYNC_WARP:
        _share_clocks(lanes, count, group)
        if whole:
            machine.warp.synced = machine.warp.met
        else:
            _sync_lanes(group, next_time())


def _group_of(lanes: Array[Thread], count: int, leader: Thread) -> int:
    """The lanes that wait for the same thing as `leader`."""
    group = 0
    for lane in range(count):
        thread = lanes[lane]
        if thread.status != AT_WARP or thread.operation != leader.operation:
            continue
        if thread.mask == leader.mask and (
            leader.operation != ACTIVE_MASK or _same_place(thread, leader)
        ):
            group |= 1 << lane
    return group


def _lanes_in(lanes: Array[Thread], count: int, status: int) -> int:
    found = 0
    for lane in range(count):
        found |= (lanes[lane].status == status) << lane
    return found


def settle_warp(lanes: Array[Thread], count: int) -> bool:
    """Releases the lanes whose partners have all arrived; false if there are none."""
    waiting = _lanes_in(lanes, count, AT_WARP)
    if not waiting:
        return False
    gone = _lanes_in(lanes, count, DONE)
    released = False
    asker = Thread.at(0)
    while waiting:
        leader = lanes[trailing_zeros(waiting)]
        group = _group_of(lanes, count, leader)
        waiting &= ~group
        if leader.operation == ACTIVE_MASK:
            if not asker or leader.site < asker.site:
                asker = leader
        elif not leader.mask & ((1 << count) - 1) & ~(group | gone):
            _release_lanes(lanes, count, group, gone)
            released = True
    if asker and not released:
        # The lanes that are furthest behind go first, so that the warp converges again.
        _release_lanes(lanes, count, _group_of(lanes, count, asker), gone)
        released = True
    return released


def _break_deadlock(leader: Thread) -> None:
    """Lanes wait for lanes that wait elsewhere. They go on without them, to finish the run."""
    first = leader.index & -WARP
    lanes = Array[Thread].at(machine.block.threads[first].address)
    count = min(WARP, machine.block_size - first)
    group = _group_of(lanes, count, leader)
    gone = _lanes_in(lanes, count, DONE)
    other = lanes[trailing_zeros(leader.mask & ~(group | gone))]
    record_pair(DEADLOCK, leader, other, other.site, other.root)
    machine.warp = machine.block.warps[first // WARP]
    _release_lanes(lanes, count, group, gone)


def settle_block() -> None:
    """Called when no thread of the running block can go on."""
    block = machine.block
    leader = Thread.at(0)
    for number in range(machine.block_size):
        thread = block.threads[number]
        if thread.status == AT_WARP:
            _break_deadlock(thread)
            return
        if thread.status != DONE and (not leader or thread.status < leader.status):
            leader = thread
    present = 0
    ayes = 0
    for number in range(machine.block_size):
        thread = block.threads[number]
        if thread.status == DONE:
            record_pair(LEFT_EARLY, leader, thread, thread.wrote, thread.wrote_root)
            continue
        if not _same_place(leader, thread):
            record_pair(APART, leader, thread, thread.site, thread.root)
        present += 1
        ayes += thread.value != 0
    if leader.status == AT_GRID:
        block.at_grid = True
        return
    block.synced = next_time()
    _share_clocks(block.threads, machine.block_size, -1)
    for number in range(machine.block_size):
        thread = block.threads[number]
        if thread.status == AT_BARRIER:
            if thread.operation == SYNC_COUNT:
                thread.result = ayes
            else:
                thread.result = ayes == present if thread.operation == SYNC_AND else ayes != 0
            _pass(thread)


def settle_grid() -> None:
    """Called when every block that has not ended waits at a grid sync."""
    time = 0
    leader = Thread.at(0)
    leader_who = 0
    block = machine.resident
    while block:
        machine.block = block
        time = max(time, next_time())
        for number in range(machine.block_size):
            thread = block.threads[number]
            if thread.status != AT_GRID:
                continue
            if not leader:
                leader = thread
                leader_who = who_is(thread)
                if machine.resident_count < machine.blocks:
                    record(DEADLOCK, thread.site, 0, 0, thread)
            if not _same_place(leader, thread):
                fault = record(APART, thread.site, leader.site, 0, thread)
                if fault.count == 1:
                    fault.other_who = leader_who
            _pass(thread)
        block.at_grid = False
        block = block.next
    machine.floor = time
    block = machine.resident
    while block:
        block.now = time
        block = block.next
