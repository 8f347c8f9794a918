"""Stores and atomics."""

from refcheck.emulator.engine.faults import crash, report, stop
from refcheck.emulator.engine.runtime.control import set_aside
from refcheck.emulator.engine.runtime.loads import (
    acquire,
    communicate,
    mark_read,
    poll_at,
    zero_registers,
)
from refcheck.emulator.engine.sanitizer.clocks import (
    release,
    scope_of,
    tick,
    with_previous,
    without_previous,
)
from refcheck.emulator.engine.sanitizer.heap import (
    PAGE_SHIFT,
    WRITER,
    access_of,
    lanes_at,
    others_in,
    releases_of,
)
from refcheck.emulator.engine.sanitizer.lifetimes import visit_lanes
from refcheck.emulator.engine.sanitizer.memcheck import (
    claim,
    deposit,
    fetch,
    form_addresses,
    has_room,
    in_frames,
    is_coalesced,
    mark_written,
)
from refcheck.emulator.engine.sanitizer.racecheck import (
    access_node,
    before_shared_writes,
    check,
    has_cells,
    is_first_or_behind,
    note_coalesced,
    report_conflict,
    rotation,
    set_releases,
    stamp,
)
from refcheck.emulator.engine.state import (
    CARRIES_FLAGS,
    CONSTANT,
    CONSTANT_WRITE,
    FIRST_WRITE,
    LANES,
    LOCAL_ATOMIC,
    OBSERVES,
    POISON_BYTE,
    POLLS,
    RACE,
    RELEASES,
    SCATTERS,
    SITE_SHIFT,
    TRACKED,
    UNASSIGNED,
    MemoryOp,
    NativeOp,
    Warp,
)
from refcheck.emulator.engine.vectors import (
    any_bits,
    executing,
    next_lane,
    put32,
)
from refcheck.emulator.memory import GAP, UNWRITTEN, WRITTEN
from refcheck.emulator.native.dialect import (
    call_with_two,
    compare_bytes,
    copy,
    fill,
    inline,
    load32,
    load64,
    rare,
    set_bits,
    store8,
    store64,
    trailing_zeros,
)


@inline
def _stage(warp: Warp, op: MemoryOp, lane: int, first: int) -> int:
    """The address of the bytes that a lane stores, from the registers `values[first:]`."""
    if op.count == 1:
        return warp.address + op.values[first] + op.lane_bytes * lane
    staged = warp.launch.staged.address
    for element in range(op.count):
        value = fetch(
            warp.address + op.values[first + element] + op.lane_bytes * lane, op.lane_bytes
        )
        deposit(staged + element * op.element_bytes, op.element_bytes, value)
    return staged


@inline
def move_bytes(target: int, source: int, size: int) -> None:
    deposit(target, size, fetch(source, size))
    for word in range(1, size >> 3):
        store64(target + 8 * word, load64(source + 8 * word))


@inline
def _is_same(a: int, b: int, size: int) -> bool:
    return fetch(a, size) == fetch(b, size) and (size <= 8 or not compare_bytes(a, b, size) << 32)


def writable(warp: Warp, op: MemoryOp, lanes: int, rest: int) -> bool:
    """Readies the region at hand for a write. If Python must do so, `rest` will try again."""
    launch, region = warp.launch, warp.launch.region
    if region.is_shared:
        visit_lanes(warp, op, lanes)
        before_shared_writes(warp, lanes, op.size)
    elif region.status == CONSTANT:
        lane = trailing_zeros(lanes)
        crash(warp, op, lane, CONSTANT_WRITE, launch.addresses[lane])
        return False
    elif region.status != TRACKED:
        set_aside(warp, rest, op)
        stop(warp, FIRST_WRITE)
        return False
    region.is_changed |= not scope_of(op.site)
    put32(warp.last_writes.address, lanes, op.site)
    return has_cells(launch, region, op.site)


def _store_coalesced(warp: Warp, op: MemoryOp) -> bool:
    """All lanes at once, unless something needs a closer look."""
    region, first, size = warp.launch.region, warp.launch.offsets[0], op.size
    for part in range(size if region.marks else 0):
        if any_bits(region.marks + first + LANES * part) & GAP:
            return False
    if not note_coalesced(warp, op, size):
        return False
    if region.marks:
        fill(region.marks + first, WRITTEN, LANES * size)
    if size == op.lane_bytes and op.count == 1:
        copy(region.host + first, warp.address + op.values[0], LANES * size)
    else:
        for lane in range(LANES):
            move_bytes(region.host + first + lane * size, _stage(warp, op, lane, 0), size)
    return True


def store_weakly(warp: Warp, op: MemoryOp, lanes: int, own: int) -> None:
    """`own` is the node of the access."""
    launch, region, size = warp.launch, warp.launch.region, op.size
    site, shift, cells = op.site, region.shift, region.cells
    while lanes:
        lane = next_lane(launch, lanes)
        lanes &= ~(1 << lane)
        if not has_room(warp, op, lane, False):
            continue
        offset, source = launch.offsets[lane], _stage(warp, op, lane, 0)
        cell = own | rotation(site, lane, offset)
        store8(region.pages + (offset >> PAGE_SHIFT), 1)
        for index in range(offset >> shift, offset + size >> shift):
            at = index << shift
            if is_first_or_behind(warp, lane, cells[index], at):
                cells[index] = cell | WRITER
            else:
                is_same = _is_same(region.host + at, source + at - offset, 1 << shift)
                check(warp, op, index, 1 << lane, cell, is_same)
        move_bytes(region.host + offset, source, size)


def _check_duplicates(warp: Warp, op: MemoryOp, lanes: int) -> None:
    """Finds the places to which a lane has just scattered another value."""
    launch, region = warp.launch, warp.launch.region
    for lane in set_bits(lanes):
        offset = launch.offsets[lane]
        cell = region.cells[offset >> region.shift]
        earlier = access_of(launch, cell)
        if (
            cell & WRITER
            and earlier.time == warp.time
            and earlier.block == warp.block.number
            and (earlier.site ^ op.site) >> SITE_SHIFT == 0
            and earlier.site & 31 == warp.index
            and lanes_at(earlier, cell, offset) == 1 << lane
            and not _is_same(region.host + offset, _stage(warp, op, lane, 0), op.size)
        ):
            report_conflict(warp, RACE, op.site, earlier, 1 + lane * LANES + lane, offset)


def _combined(warp: Warp, op: MemoryOp, lane: int, address: int) -> int:
    """An atomic's new bytes. `values` has registers for the old elements, then for the new."""
    for element in range(op.count):
        value = fetch(address + element * op.element_bytes, op.element_bytes)
        deposit(warp.address + op.values[element] + op.lane_bytes * lane, op.lane_bytes, value)
    inner = NativeOp.at(op.address + MemoryOp.BYTES + 16 * op.count)
    while inner.address != op.next.address:
        inner = NativeOp.at(call_with_two(inner.handler, warp.address, inner.address))
    return _stage(warp, op, lane, op.count)


def _store_strongly(warp: Warp, op: MemoryOp, lanes: int, is_atomic: bool) -> None:
    launch, region, size = warp.launch, warp.launch.region, op.size
    communicate(warp, region)
    if op.flags & RELEASES:
        tick(warp)
    site, rest = stamp(warp, region, op.site), lanes
    own = access_node(launch, warp.block, warp.time, site, 1)
    while rest:
        lane = next_lane(launch, rest)
        rest &= ~(1 << lane)
        if not has_room(warp, op, lane, is_atomic):
            continue
        offset = launch.offsets[lane]
        if is_atomic and region.reads:
            mark_read(warp, 1 << lane, size)
        store8(region.pages + (offset >> PAGE_SHIFT), 1)
        for index in range(offset >> region.shift, offset + size >> region.shift):
            check(warp, op, index, 1 << lane, own | rotation(site, lane, offset), False)
        # An atomic continues the release sequence that it reads; a store starts a new one.
        found = releases_of(launch, others_in(region, offset >> region.shift))
        if is_atomic and op.site & OBSERVES:
            acquire(warp, op, lane)
        releases = release(warp, lane, op, without_previous(launch, found) if is_atomic else 0)
        address = region.host + offset
        source = _combined(warp, op, lane, address) if is_atomic else _stage(warp, op, lane, 0)
        is_word = size == 4 or (size == 8 and load32(address + 4) == load32(source + 4))
        if releases and launch.may_overlap and is_word and not region.is_shared:
            releases = with_previous(launch, releases, found, load32(address), load32(source))
        set_releases(launch, region, offset, releases)
        if not _is_same(address, source, size):
            launch.has_progressed, region.is_changed = True, True
            launch.has_signalled |= not region.is_shared
            move_bytes(address, source, size)
        elif op.flags & POLLS:
            poll_at(warp, region)
    warp.fenced &= ~lanes


@inline
def _unassigned(warp: Warp, op: MemoryOp, element: int) -> int:
    return ~load32(warp.address + op.values[op.count + element])


@rare
def _report_unassigned(warp: Warp, op: MemoryOp, lanes: int) -> None:
    for element in range(op.count):
        for lane in set_bits(lanes & _unassigned(warp, op, element)):
            report(warp, op, lane, UNASSIGNED, warp.launch.addresses[lane])


def _store_local(warp: Warp, op: MemoryOp, lanes: int) -> None:
    in_frames(warp, lanes)
    for lane in set_bits(lanes):
        offset = warp.launch.offsets[lane]
        move_bytes(warp.local + offset, _stage(warp, op, lane, 0), op.size)
        mark_written(warp.local_marks + offset, op.size)
        for element in range(op.count if op.flags & CARRIES_FLAGS else 0):
            if _unassigned(warp, op, element) >> lane & 1:
                at = offset + element * op.element_bytes
                fill(warp.local + at, POISON_BYTE, op.element_bytes)
                fill(warp.local_marks + at, UNWRITTEN, op.element_bytes)


def _write(warp: Warp, op: MemoryOp, is_atomic: bool) -> NativeOp:
    rest = executing(warp, op)
    form_addresses(warp, op)
    while rest:
        lanes = claim(warp, op, rest)
        if op.flags & CARRIES_FLAGS and warp.launch.region:
            _report_unassigned(warp, op, lanes)
        if not lanes:
            lanes = rest & -rest
            if is_atomic:
                zero_registers(warp, op, lanes)
        elif not warp.launch.region and is_atomic:
            lane = trailing_zeros(lanes)
            crash(warp, op, lane, LOCAL_ATOMIC, warp.launch.addresses[lane])
        elif not warp.launch.region:
            _store_local(warp, op, lanes)
        elif not writable(warp, op, lanes, rest):
            break
        elif scope_of(op.site):
            _store_strongly(warp, op, lanes, is_atomic)
        else:
            if op.flags & SCATTERS:
                _check_duplicates(warp, op, lanes)
            if not (is_coalesced(warp.launch, lanes, op.size) and _store_coalesced(warp, op)):
                own = access_node(warp.launch, warp.block, warp.time, op.site | warp.index, 1)
                store_weakly(warp, op, lanes, own)
        rest &= ~lanes
    return op.next


def store(warp: Warp, op: MemoryOp) -> NativeOp:
    return _write(warp, op, False)


def atomic(warp: Warp, op: MemoryOp) -> NativeOp:
    return _write(warp, op, True)
