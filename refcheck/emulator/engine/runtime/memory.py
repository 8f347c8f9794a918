"""Loads, stores and atomics, with the checks of bounds, alignment and unwritten bytes."""

from refcheck.emulator.engine.faults import crash, report, stop
from refcheck.emulator.engine.runtime.control import end_turn, poll, set_aside
from refcheck.emulator.engine.sanitizer.clocks import observe, release, scope_of, tick
from refcheck.emulator.engine.sanitizer.heap import PAGE_SHIFT, WRITER, others_in, releases_of
from refcheck.emulator.engine.sanitizer.racecheck import (
    access_node,
    before_shared_writes,
    check,
    has_cells,
    is_first_or_behind,
    note_coalesced,
    note_reads,
    note_shared_reads,
    rotation,
    set_releases,
    stamp,
)
from refcheck.emulator.engine.state import (
    ACQUIRES,
    ACQUIRES_AFTER_FENCE,
    ALL_LANES,
    COMMUNICATES,
    CONSTANT,
    CONSTANT_WRITE,
    FIRST_GLOBAL_TAG,
    FIRST_WRITE,
    GAP,
    LANES,
    LOCAL_ARRAY_SHIFT,
    LOCAL_TAG,
    LOCAL_WINDOW,
    MAX_LOCAL_ARRAYS,
    MAX_SHARED_ARRAYS,
    MISALIGNED,
    OBSERVES,
    ONLY_READ,
    OUT_OF_BOUNDS,
    POLLS,
    RELEASES,
    RESERVED_SHARED_BYTES,
    SHARED_ARRAY_SHIFT,
    SHARED_TAG,
    SHARED_WINDOW,
    TAG_SHIFT,
    TRACKED,
    UNTOUCHED,
    UNWRITTEN,
    UNWRITTEN_READ,
    WRITTEN,
    Launch,
    MemoryOp,
    Op,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import (
    any_bits,
    displace,
    equal64,
    executing,
    gather32,
    gather64,
    is_run,
    next_lane,
    put32,
    put64,
    run32,
    run64,
    window32,
    window64,
    within,
)
from refcheck.emulator.native.dialect import (
    below,
    call_with_two,
    copy,
    external,
    fill,
    inline,
    load8,
    load16,
    load32,
    load64,
    rare,
    set_bits,
    shift_signed,
    store8,
    store16,
    store32,
    store64,
    trailing_zeros,
)

_ALL_WRITTEN = 0x0101010101010101
_compare_bytes = external("memcmp")


@inline
def fetch(address: int, size: int) -> int:
    """Up to 8 bytes."""
    if size == 4:
        return load32(address)
    return load16(address) if size == 2 else load8(address) if size == 1 else load64(address)


@inline
def deposit(address: int, size: int, value: int) -> None:
    if size == 4:
        store32(address, value)
    elif size == 2:
        store16(address, value)
    elif size == 1:
        store8(address, value)
    else:
        store64(address, value)


@inline
def _is_all_written(marks: int, size: int) -> bool:
    if size < 8:
        return fetch(marks, size) == _ALL_WRITTEN >> 64 - 8 * size
    return size <= 16 and load64(marks) & load64(marks + size - 8) == _ALL_WRITTEN


@inline
def mark_written(marks: int, size: int) -> None:
    deposit(marks, size, _ALL_WRITTEN)
    for word in range(1, size >> 3):
        store64(marks + 8 * word, _ALL_WRITTEN)


@inline
def form_addresses(warp: Warp, op: MemoryOp) -> None:
    addresses, base = warp.launch.addresses.address, warp.address + op.base
    if op.base_bytes == 4:
        window32(addresses, base, op.displacement, op.window)
    elif op.window:
        window64(addresses, base, op.displacement, op.window)
    else:
        displace(addresses, base, op.displacement)


@rare
def _host_region(launch: Launch, address: int) -> Region:
    """For a pointer that the host put into an array or a number."""
    for number in range(launch.region_count):
        region = launch.regions[number]
        if below(address - region.host - (region.start & 31), region.size):
            return region
    return Region.at(0)


@rare
def _refuse(warp: Warp, op: MemoryOp, lane: int) -> None:
    address = warp.launch.addresses[lane]
    if address & op.size - 1:
        crash(warp, op, lane, MISALIGNED, address)
    else:
        report(warp, op, lane, OUT_OF_BOUNDS, address)


def claim(warp: Warp, op: MemoryOp, lanes: int) -> int:
    """The lanes that lie well inside the lowest one's array; none if that one does not.

    Sets the launch's `region`, which is null for local memory, and the `offsets` in it.
    """
    launch, lane = warp.launch, trailing_zeros(lanes)
    address, start, size, bias = launch.addresses[lane], 0, 0, 0
    tag = address >> TAG_SHIFT
    if tag == SHARED_TAG:
        number = address - SHARED_WINDOW + (1 << SHARED_ARRAY_SHIFT - 2) >> SHARED_ARRAY_SHIFT
        if below(number, MAX_SHARED_ARRAYS):
            extent = launch.shared_arrays[number]
            start = SHARED_WINDOW + (number << SHARED_ARRAY_SHIFT) + extent.offset
            size, bias = extent.size, extent.offset - RESERVED_SHARED_BYTES
        launch.region = warp.block.shared
    elif tag == LOCAL_TAG:
        number = address - LOCAL_WINDOW + (1 << LOCAL_ARRAY_SHIFT - 2) >> LOCAL_ARRAY_SHIFT
        if below(number, MAX_LOCAL_ARRAYS):
            extent = launch.local_arrays[number]
            start = LOCAL_WINDOW + (number << LOCAL_ARRAY_SHIFT) + extent.offset
            size, bias = extent.size, extent.offset
        launch.region = Region.at(0)
    else:
        is_tagged = below(tag - FIRST_GLOBAL_TAG, launch.region_count)
        region = (
            launch.regions[tag - FIRST_GLOBAL_TAG] if is_tagged else _host_region(launch, address)
        )
        if region:
            size, bias = region.size, region.start & 31
            start = region.start if is_tagged else region.host + bias
        launch.region = region
    inside = 0
    if size >= op.size:
        addresses, offsets = launch.addresses.address, launch.offsets.address
        inside = lanes & within(offsets, addresses, start, size - op.size, op.size - 1, bias)
    if inside >> lane & 1:
        return inside
    _refuse(warp, op, lane)
    return 0


@rare
def _check_marks(warp: Warp, op: MemoryOp, lane: int, marks: int, reads: bool) -> bool:
    """For bytes that are not all written. False if some belong to no array."""
    launch, region = warp.launch, warp.launch.region
    for byte in range(op.size):
        if load8(marks + byte) == GAP:
            report(warp, op, lane, OUT_OF_BOUNDS, launch.addresses[lane] + byte)
            return False
    for element in set_bits(op.checked if reads else 0):
        start = element * op.element_bytes
        offset = launch.offsets[lane] + start
        # A part is enough: the rest may be padding, or a neighbour that is loaded and dropped.
        if fetch(marks + start, op.element_bytes) == UNWRITTEN and (
            not region
            or not region.original
            or fetch(region.original + offset, op.element_bytes)
            == fetch(region.host + offset, op.element_bytes)
        ):
            report(warp, op, lane, UNWRITTEN_READ, launch.addresses[lane] + start)
            break
    return True


def readable(warp: Warp, op: MemoryOp, lanes: int) -> int:
    """Checks the marks of the region at hand."""
    launch, marks = warp.launch, warp.launch.region.marks
    for lane in set_bits(lanes):
        own = marks + launch.offsets[lane]
        if not _is_all_written(own, op.size) and not _check_marks(warp, op, lane, own, True):
            lanes &= ~(1 << lane)
    return lanes


@inline
def _put(register: int, size: int, lanes: int, value: int) -> None:
    if size == 4:
        put32(register, lanes, value)
    else:
        put64(register, lanes, value)


@inline
def _is_coalesced(launch: Launch, lanes: int, size: int) -> bool:
    return lanes == ALL_LANES and is_run(launch.offsets.address, launch.offsets[0], size)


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
            elif _is_coalesced(warp.launch, lanes, size):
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
def _zero_registers(warp: Warp, op: MemoryOp, lanes: int) -> None:
    for element in range(op.count):
        _put(warp.address + op.values[element], op.lane_bytes, lanes, 0)


def _in_frames(warp: Warp, lanes: int) -> None:
    """Each lane has a stack of its own."""
    for lane in set_bits(lanes):
        warp.launch.offsets[lane] += lane * warp.launch.local_bytes


def _communicate(warp: Warp, region: Region) -> None:
    launch = warp.launch
    launch.depends_on_order = True
    if not region.is_shared:
        launch.has_communicated = True
        if launch.is_parallel:
            stop(warp, COMMUNICATES)
    if launch.is_reordered:
        end_turn(warp)


def _acquire(warp: Warp, op: MemoryOp, lane: int) -> None:
    launch, region = warp.launch, warp.launch.region
    releases = releases_of(launch, others_in(region, launch.offsets[lane] >> region.shift))
    # CUDA's own last-block reduction has no fence after its ticket, only one before it.
    acquires = op.flags & ACQUIRES or (op.flags & ACQUIRES_AFTER_FENCE and warp.fenced >> lane & 1)
    if releases:
        observe(warp, lane, releases, scope_of(op.site) if acquires else 0)


def _poll(warp: Warp, region: Region) -> None:
    poll(warp)
    if not region.is_shared:
        warp.launch.has_polled = True


@rare
def _after_strong_load(warp: Warp, op: MemoryOp, lanes: int) -> None:
    region = warp.launch.region
    _communicate(warp, region)
    if region.cells:
        for lane in set_bits(lanes):
            _acquire(warp, op, lane)
    if op.flags & POLLS:
        _poll(warp, region)


def _load_local(warp: Warp, op: MemoryOp, lanes: int) -> None:
    _in_frames(warp, lanes)
    for lane in set_bits(_fill_registers(warp, op, lanes, warp.local)):
        _check_marks(warp, op, lane, warp.local_marks + warp.launch.offsets[lane], True)


def load(warp: Warp, op: MemoryOp) -> Op:
    launch, rest = warp.launch, executing(warp, op)
    form_addresses(warp, op)
    while rest:
        lanes, region = claim(warp, op, rest), launch.region
        if not lanes:
            _zero_registers(warp, op, rest & -rest)
            rest &= rest - 1
            continue
        rest &= ~lanes
        if not region:
            _load_local(warp, op, lanes)
            continue
        suspects = _fill_registers(warp, op, lanes, region.host)
        if region.is_shared:
            if suspects:
                readable(warp, op, suspects)
            note_shared_reads(warp, op, lanes, op.size)
        else:
            if region.marks:
                inside = readable(warp, op, lanes)
                if inside != lanes:
                    _zero_registers(warp, op, lanes & ~inside)
                lanes = inside
            if region.status == TRACKED:
                if not (
                    _is_coalesced(launch, lanes, op.size) and note_coalesced(warp, op, op.size)
                ):
                    note_reads(warp, op, lanes, op.size)
            elif region.status == UNTOUCHED:
                region.status = ONLY_READ
        if scope_of(op.site):
            _after_strong_load(warp, op, lanes)
    return op.next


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
    return fetch(a, size) == fetch(b, size) and (size <= 8 or not _compare_bytes(a, b, size) << 32)


def writable(warp: Warp, op: MemoryOp, lanes: int, rest: int) -> bool:
    """Readies the region at hand for a write. If Python must do so, `rest` will try again."""
    launch, region = warp.launch, warp.launch.region
    if region.is_shared:
        before_shared_writes(warp, lanes, op.size)
    elif region.status == CONSTANT:
        lane = trailing_zeros(lanes)
        crash(warp, op, lane, CONSTANT_WRITE, launch.addresses[lane])
        return False
    elif region.status != TRACKED:
        set_aside(warp, rest, op)
        stop(warp, FIRST_WRITE)
        return False
    put32(warp.last_writes.address, lanes, op.site)
    return has_cells(launch, region, op.site)


@inline
def _has_room(warp: Warp, op: MemoryOp, lane: int, reads: bool) -> bool:
    """Marks a lane's bytes as written, unless some are in a gap."""
    region = warp.launch.region
    if not region.marks:
        return True
    marks = region.marks + warp.launch.offsets[lane]
    is_doubtful = reads or op.size > 8 or fetch(marks, op.size) & GAP * _ALL_WRITTEN
    if is_doubtful and not _is_all_written(marks, op.size):
        if not _check_marks(warp, op, lane, marks, reads):
            return False
    mark_written(marks, op.size)
    return True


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
        if not _has_room(warp, op, lane, False):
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


def _combined(warp: Warp, op: MemoryOp, lane: int, address: int) -> int:
    """An atomic's new bytes. `values` has registers for the old elements, then for the new."""
    for element in range(op.count):
        value = fetch(address + element * op.element_bytes, op.element_bytes)
        deposit(warp.address + op.values[element] + op.lane_bytes * lane, op.lane_bytes, value)
    inner = Op.at(op.address + MemoryOp.BYTES + 16 * op.count)
    while inner.address != op.next.address:
        inner = Op.at(call_with_two(inner.handler, warp.address, inner.address))
    return _stage(warp, op, lane, op.count)


def _store_strongly(warp: Warp, op: MemoryOp, lanes: int, is_atomic: bool) -> None:
    launch, region, size = warp.launch, warp.launch.region, op.size
    _communicate(warp, region)
    if op.flags & RELEASES:
        tick(warp)
    site, rest = stamp(warp, region, op.site), lanes
    own = access_node(launch, warp.block, warp.time, site, 1)
    while rest:
        lane = next_lane(launch, rest)
        rest &= ~(1 << lane)
        if not _has_room(warp, op, lane, is_atomic):
            continue
        offset = launch.offsets[lane]
        store8(region.pages + (offset >> PAGE_SHIFT), 1)
        for index in range(offset >> region.shift, offset + size >> region.shift):
            check(warp, op, index, 1 << lane, own | rotation(site, lane, offset), False)
        # An atomic continues the release sequence that it reads; a store starts a new one.
        releases = 0
        if is_atomic:
            releases = releases_of(launch, others_in(region, offset >> region.shift))
            if op.site & OBSERVES:
                _acquire(warp, op, lane)
        set_releases(launch, region, offset, release(warp, lane, op, releases))
        address = region.host + offset
        source = _combined(warp, op, lane, address) if is_atomic else _stage(warp, op, lane, 0)
        if not _is_same(address, source, size):
            launch.has_progressed = True
            move_bytes(address, source, size)
        elif op.flags & POLLS:
            _poll(warp, region)
    warp.fenced &= ~lanes


def _store_local(warp: Warp, op: MemoryOp, lanes: int, is_atomic: bool) -> None:
    _in_frames(warp, lanes)
    for lane in set_bits(lanes):
        offset = warp.launch.offsets[lane]
        address = warp.local + offset
        source = _combined(warp, op, lane, address) if is_atomic else _stage(warp, op, lane, 0)
        move_bytes(address, source, op.size)
        mark_written(warp.local_marks + offset, op.size)


def _write(warp: Warp, op: MemoryOp, is_atomic: bool) -> Op:
    rest = executing(warp, op)
    form_addresses(warp, op)
    while rest:
        lanes = claim(warp, op, rest)
        if not lanes:
            lanes = rest & -rest
            if is_atomic:
                _zero_registers(warp, op, lanes)
        elif not warp.launch.region:
            _store_local(warp, op, lanes, is_atomic)
        elif not writable(warp, op, lanes, rest):
            break
        elif scope_of(op.site):
            _store_strongly(warp, op, lanes, is_atomic)
        elif not (_is_coalesced(warp.launch, lanes, op.size) and _store_coalesced(warp, op)):
            own = access_node(warp.launch, warp.block, warp.time, op.site | warp.index, 1)
            store_weakly(warp, op, lanes, own)
        rest &= ~lanes
    return op.next


def store(warp: Warp, op: MemoryOp) -> Op:
    return _write(warp, op, False)


def atomic(warp: Warp, op: MemoryOp) -> Op:
    return _write(warp, op, True)
