"""Loads."""

from refcheck.emulator.engine.faults import stop
from refcheck.emulator.engine.runtime.control import end_turn, poll
from refcheck.emulator.engine.sanitizer.clocks import observe, scope_of
from refcheck.emulator.engine.sanitizer.heap import others_in, releases_of
from refcheck.emulator.engine.sanitizer.memcheck import (
    check_marks,
    claim,
    deposit,
    fetch,
    form_addresses,
    in_frames,
    is_coalesced,
    readable,
)
from refcheck.emulator.engine.sanitizer.racecheck import (
    note_coalesced,
    note_reads,
    note_shared_reads,
)
from refcheck.emulator.engine.state import (
    ACQUIRES,
    ACQUIRES_AFTER_FENCE,
    COMMUNICATES,
    ONLY_READ,
    POLLS,
    TRACKED,
    UNTOUCHED,
    MemoryOp,
    Op,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import (
    equal64,
    executing,
    gather32,
    gather64,
    put32,
    put64,
    run32,
    run64,
)
from refcheck.emulator.native.dialect import (
    inline,
    rare,
    set_bits,
    shift_signed,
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


def _load_local(warp: Warp, op: MemoryOp, lanes: int) -> None:
    in_frames(warp, lanes)
    for lane in set_bits(_fill_registers(warp, op, lanes, warp.local)):
        check_marks(warp, op, lane, warp.local_marks + warp.launch.offsets[lane], True)


def load(warp: Warp, op: MemoryOp) -> Op:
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
            if suspects:
                readable(warp, op, suspects)
            note_shared_reads(warp, op, lanes, op.size)
        else:
            if region.marks:
                inside = readable(warp, op, lanes)
                if inside != lanes:
                    zero_registers(warp, op, lanes & ~inside)
                lanes = inside
            if region.status == TRACKED:
                if not (is_coalesced(launch, lanes, op.size) and note_coalesced(warp, op, op.size)):
                    note_reads(warp, op, lanes, op.size)
            elif region.status == UNTOUCHED:
                region.status = ONLY_READ
        if scope_of(op.site):
            _after_strong_load(warp, op, lanes)
    return op.next
