"""Loads."""

from refcheck.emulator.engine.faults import stop
from refcheck.emulator.engine.runtime.collectives import set_predicate
from refcheck.emulator.engine.runtime.control import end_turn, poll
from refcheck.emulator.engine.sanitizer.clocks import observe, scope_of
from refcheck.emulator.engine.sanitizer.heap import others_in, releases_of
from refcheck.emulator.engine.sanitizer.lifetimes import visit_lanes
from refcheck.emulator.engine.sanitizer.memcheck import (
    check_marks,
    claim,
    deposit,
    fetch,
    form_addresses,
    in_frames,
    is_all_written,
    is_coalesced,
    readable,
)
from refcheck.emulator.engine.sanitizer.racecheck import (
    LOG_LENGTH,
    log_read,
    note_coalesced,
    note_reads,
    note_shared_reads,
    pages_within,
)
from refcheck.emulator.engine.state import (
    ACQUIRES,
    ACQUIRES_AFTER_FENCE,
    ALL_LANES,
    CARRIES_FLAGS,
    COMMUNICATES,
    LANES,
    MAX_SHARED_ARRAYS,
    NO_RACES,
    ONLY_READ,
    POLLS,
    RESERVED_SHARED_BYTES,
    SHARED_ARRAY_SHIFT,
    TRACKED,
    UNTOUCHED,
    MemoryOp,
    NativeOp,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import (
    blend32,
    displace_and_bound,
    equal64,
    executing,
    gather32,
    gather32_near,
    gather64,
    gather_repeats,
    gather_runs,
    narrow,
    put32,
    put64,
    run32,
    run64,
    steps_in_eights,
)
from refcheck.emulator.memory import UNWRITTEN
from refcheck.emulator.native.dialect import (
    fill,
    inline,
    load32,
    rare,
    set_bits,
    shift_signed,
    store8,
    trailing_zeros,
)


@inline
def _put(register: int, size: int, lanes: int, value: int) -> None:
    if size == 4:
        put32(register, lanes, value)
    else:
        put64(register, lanes, value)


def _fill_registers(warp: Warp, op: MemoryOp, lanes: int, host: int) -> int:
    """Returns the lanes that loaded an element of all ones, as unwritten shared memory holds."""
    offsets, size, suspects = warp.launch.offsets, op.element_bytes, 0
    first = offsets[trailing_zeros(lanes)]
    for element in range(op.count):
        register, base = warp.address + op.values[element], host + size * element
        if size == op.lane_bytes:
            if not lanes & ~equal64(offsets.address, first):
                value = fetch(base + first, size)
                _put(register, size, lanes, value)
                suspects |= lanes if value << 64 - 8 * size == -1 << 64 - 8 * size else 0
            elif is_coalesced(warp.launch, lanes, size):
                base += first
                suspects |= (
                    run32(register, lanes, base, 0)
                    if size == 4
                    else run64(register, lanes, base, 0)
                )
            elif size == 4:
                suspects |= gather32(register, lanes, base, offsets.address)
            else:
                suspects |= gather64(register, lanes, base, offsets.address)
        else:
            spare = 64 - 8 * size
            for lane in set_bits(lanes):
                value = fetch(base + offsets[lane], size)
                signed = shift_signed(value << spare, spare)
                suspects |= (signed == -1) << lane
                value = signed if op.is_signed else value
                deposit(register + op.lane_bytes * lane, op.lane_bytes, value)
    return suspects & lanes


@rare
def zero_registers(warp: Warp, op: MemoryOp, lanes: int) -> None:
    for element in range(op.count):
        _put(warp.address + op.values[element], op.lane_bytes, lanes, 0)


def communicate(warp: Warp, region: Region) -> None:
    launch = warp.launch
    launch.depends_on_order = True
    if not region.is_shared:
        launch.has_communicated = True
        if launch.is_parallel:
            stop(warp, COMMUNICATES)
    if launch.is_reordered:
        end_turn(warp)


def acquire(warp: Warp, op: MemoryOp, lane: int) -> None:
    launch, region = warp.launch, warp.launch.region
    releases = releases_of(launch, others_in(region, launch.offsets[lane] >> region.shift))
    # CUDA's own last-block reduction has no fence after its ticket, only one before it.
    acquires = op.flags & ACQUIRES or (op.flags & ACQUIRES_AFTER_FENCE and warp.fenced >> lane & 1)
    if releases:
        region.is_polled |= launch.has_predecessor
        observe(warp, lane, releases, scope_of(op.site) if acquires else 0)


def poll_at(warp: Warp, region: Region) -> None:
    poll(warp)
    if not region.is_shared:
        warp.launch.has_polled = True


@rare
def _after_strong_load(warp: Warp, op: MemoryOp, lanes: int) -> None:
    region = warp.launch.region
    communicate(warp, region)
    if region.cells:
        for lane in set_bits(lanes):
            acquire(warp, op, lane)
    if op.flags & POLLS:
        poll_at(warp, region)


@inline
def mark_read(warp: Warp, lanes: int, size: int) -> None:
    launch, region = warp.launch, warp.launch.region
    early, shift, mark = region.start & 31, region.read_shift, 1 + warp.has_triggered
    if is_coalesced(launch, lanes, size):
        fill(region.reads + (launch.offsets[0] - early >> shift), mark, LANES * size >> shift)
        return
    for lane in set_bits(lanes):
        first = launch.offsets[lane] - early
        store8(region.reads + (first >> shift), mark)
        if size >> shift > 1:
            fill(region.reads + (first >> shift), mark, size >> shift)


def _load_local(warp: Warp, op: MemoryOp, lanes: int) -> None:
    in_frames(warp, lanes)
    for lane in set_bits(_fill_registers(warp, op, lanes, warp.local)):
        marks = warp.local_marks + warp.launch.offsets[lane]
        check_marks(warp, op, lane, marks, True)
        for element in range(op.count if op.flags & CARRIES_FLAGS else 0):
            if fetch(marks + element * op.element_bytes, op.element_bytes) == UNWRITTEN:
                set_predicate(warp, op.values[op.count + element], 1 << lane, False)


@inline
def _is_done_quickly(warp: Warp, op: MemoryOp, lanes: int) -> bool:
    """An inner loop's load: words from one shared array that nothing wrote since the barrier."""
    launch, block, base = warp.launch, warp.block, warp.address + op.base
    if op.base_bytes == 8:
        narrow(launch.narrowed.address, base)
        base = launch.narrowed.address
    address = load32(base + 4 * trailing_zeros(lanes)) + op.displacement
    number = address + (1 << SHARED_ARRAY_SHIFT - 2) >> SHARED_ARRAY_SHIFT & MAX_SHARED_ARRAYS - 1
    extent, offsets = launch.shared_arrays[number], block.log[block.logged].offsets.address
    if not extent.size:
        return False
    displacement = op.displacement - (number << SHARED_ARRAY_SHIFT) - RESERVED_SHARED_BYTES
    bounds = displace_and_bound(offsets, base, lanes, displacement, op.size - 1)
    low, high, start = bounds & 0xFFFFFFFF, bounds >> 32, extent.offset - RESERVED_SHARED_BYTES
    if low < start or high + op.size > start + extent.size:
        return False
    pages, suspects = pages_within(launch, bounds, op.size), 0
    if pages & block.written_pages:
        return False
    # The address may be in a register that is loaded, so all goes to a copy first.
    for element in range(op.count):
        staged, host = launch.loaded.address + 4 * LANES * element, block.shared.host + 4 * element
        # A tile's rows are read whole, or one word for each.
        if steps_in_eights(offsets, 0):
            suspects |= gather_repeats(staged, ALL_LANES, host, offsets)
        elif steps_in_eights(offsets, 4):
            suspects |= gather_runs(staged, ALL_LANES, host, offsets)
        else:
            suspects |= gather32_near(staged, ALL_LANES, host, offsets)
    for lane in set_bits(suspects & lanes):
        if not is_all_written(block.shared.marks + load32(offsets + 4 * lane), op.size):
            return False
    for element in range(op.count):
        blend32(
            warp.address + op.values[element], lanes, launch.loaded.address + 4 * LANES * element
        )
    log_read(warp, op, lanes, op.size, pages)
    return True


def load_shared_words(warp: Warp, op: MemoryOp) -> NativeOp:
    """For a weak load of 32-bit elements from shared memory. It does what `load` does."""
    lanes = executing(warp, op)
    if lanes == ALL_LANES and warp.block.logged < LOG_LENGTH:
        # With a constant for its lanes, this copy has no masks to apply.
        if _is_done_quickly(warp, op, ALL_LANES):
            return op.next
    elif lanes and warp.block.logged < LOG_LENGTH and _is_done_quickly(warp, op, lanes):
        return op.next
    return load(warp, op)


def load(warp: Warp, op: MemoryOp) -> NativeOp:
    launch, rest = warp.launch, executing(warp, op)
    form_addresses(warp, op)
    while rest:
        lanes, region = claim(warp, op, rest), launch.region
        if not lanes:
            zero_registers(warp, op, rest & -rest)
            rest &= rest - 1
            continue
        rest &= ~lanes
        if not region:
            _load_local(warp, op, lanes)
            continue
        suspects = _fill_registers(warp, op, lanes, region.host)
        if region.is_shared:
            visit_lanes(warp, op, lanes)
            if suspects:
                readable(warp, op, suspects)
            if not op.flags & NO_RACES:
                note_shared_reads(warp, op, lanes, op.size)
        else:
            if region.marks:
                inside = readable(warp, op, lanes)
                if inside != lanes:
                    zero_registers(warp, op, lanes & ~inside)
                lanes = inside
            if region.reads:
                mark_read(warp, lanes, op.size)
            if region.status == TRACKED and not op.flags & NO_RACES:
                if not (is_coalesced(launch, lanes, op.size) and note_coalesced(warp, op, op.size)):
                    note_reads(warp, op, lanes, op.size)
            elif region.status == UNTOUCHED:
                region.status = ONLY_READ
        if scope_of(op.site):
            _after_strong_load(warp, op, lanes)
    return op.next
