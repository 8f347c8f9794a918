"""Branches, loops and calls.

The lanes at the lowest address run first, so those that a branch parted meet again where it ends.
"""

from refcheck.emulator.engine.faults import crash, report, stop
from refcheck.emulator.engine.state import (
    BAD_JUMP,
    SERVICE,
    STACK_OVERFLOW,
    TRAP,
    UNASSIGNED,
    NativeOp,
    PlainOp,
    Trailing,
    Warp,
)
from refcheck.emulator.engine.vectors import equal32, equal64, executing, put32, put64
from refcheck.emulator.memory import UNWRITTEN
from refcheck.emulator.native.dialect import (
    bit_count,
    copy,
    fill,
    inline,
    load32,
    load64,
    set_bits,
    store32,
    trailing_zeros,
)

# Rounds of loops in a warp's turn. A poll uses up more than half.
QUANTUM = 256
_TICKS_PER_READING, _MOST_IDLE_READINGS = 10_000, 2**21


class FrameOp(NativeOp):
    pointer: int
    offset: int
    size: int
    # Where the registers are kept, and a slot and a number of bytes for each.
    spills: int
    count: int
    registers: Trailing


@inline
def set_aside(warp: Warp, lanes: int, op: NativeOp) -> None:
    """These lanes go on at `op`, when it is their turn."""
    put64(warp.pcs.address, lanes, op.address)
    warp.active &= ~lanes
    warp.ready |= lanes
    warp.limit = 0


def suspend(warp: Warp, lanes: int, op: NativeOp) -> None:
    put64(warp.pcs.address, lanes, op.address)
    warp.active &= ~lanes
    warp.waiting |= lanes
    warp.limit = 0


def wake(warp: Warp, lanes: int) -> None:
    warp.waiting &= ~lanes
    warp.ready |= lanes
    warp.limit = 0
    while lanes:
        op = NativeOp.at(warp.pcs[trailing_zeros(lanes)])
        there = equal64(warp.pcs.address, op.address) & lanes
        put64(warp.pcs.address, there, op.next.address)
        lanes &= ~there


@inline
def end_turn(warp: Warp) -> None:
    warp.has_yielded, warp.limit = True, 0


@inline
def poll(warp: Warp) -> None:
    """The lanes wait for another thread."""
    warp.fuel -= QUANTUM // 2 + 1
    warp.has_polled = True


def branch(warp: Warp, op: PlainOp) -> NativeOp:
    taken = executing(warp, op)
    if taken == warp.active:
        return NativeOp.at(op.operands[0])
    if taken:
        set_aside(warp, taken, NativeOp.at(op.operands[0]))
    return op.next


@inline
def refuel(warp: Warp) -> None:
    warp.launch.budget -= 16 if warp.has_polled else QUANTUM - warp.fuel
    warp.fuel, warp.has_polled = QUANTUM, False


def _run_dry(warp: Warp, target: NativeOp) -> None:
    if warp.has_polled or warp.launch.is_starved:
        # Lanes further on may hold the lock that these wait for.
        put64(warp.pcs.address, warp.active, target.address)
        warp.deferred |= warp.active
        warp.active, warp.limit = 0, 0
    else:
        end_turn(warp)
    refuel(warp)


def latch(warp: Warp, op: PlainOp) -> NativeOp:
    """The one way back to a loop's start. Its second word tells Python that the loop runs."""
    warp.fuel -= 1
    if not op.operands[1]:
        op.operands[1] = 1
    if warp.fuel <= 0:
        _run_dry(warp, NativeOp.at(op.operands[0]))
    return NativeOp.at(op.operands[0])


def switch(warp: Warp, op: PlainOp) -> NativeOp:
    """An index, the number of targets, and the targets."""
    lanes, indexes = executing(warp, op), warp.address + op.operands[0]
    while lanes:
        lane = trailing_zeros(lanes)
        index = load32(indexes + 4 * lane)
        if index >= op.operands[1] or not op.operands[2 + index]:
            crash(warp, op, lane, BAD_JUMP, index)
            break
        there = equal32(indexes, index) & lanes
        set_aside(warp, there, NativeOp.at(op.operands[2 + index]))
        lanes &= ~there
    return op.next


def call(warp: Warp, op: PlainOp) -> NativeOp:
    """A `switch` among routines. A last word is the register for the way back."""
    put64(warp.address + op.operands[2 + op.operands[1]], executing(warp, op), op.next.address)
    warp.launch.budget -= 1
    if warp.launch.budget <= 0:
        end_turn(warp)
    return switch(warp, op)


def come_back(warp: Warp, op: PlainOp) -> NativeOp:
    lanes, targets = executing(warp, op), warp.address + op.operands[0]
    while lanes:
        target = load64(targets + 8 * trailing_zeros(lanes))
        there = equal64(targets, target) & lanes
        set_aside(warp, there, NativeOp.at(target))
        lanes &= ~there
    return op.next


def _move_registers(warp: Warp, op: FrameOp, lane: int, frame: int, is_saving: bool) -> None:
    for number in range(op.count):
        slot, size = warp.address + op.registers[2 * number], op.registers[2 * number + 1]
        kept = frame + op.spills + 8 * number
        if not size and is_saving:
            store32(kept, load32(slot))
        elif not size:
            store32(slot, load32(slot) & ~(1 << lane) | load32(kept) & 1 << lane)
        elif is_saving:
            copy(kept, slot + size * lane, size)
        else:
            copy(slot + size * lane, kept, size)


def enter(warp: Warp, op: FrameOp) -> NativeOp:
    """A function's local memory starts unwritten. One that may recurse saves its registers."""
    room = warp.launch.local_bytes
    for lane in set_bits(executing(warp, op)):
        pointer = load32(warp.address + op.pointer + 4 * lane)
        if pointer + max(op.offset + op.size, op.spills + 8 * op.count) > room:
            crash(warp, op, lane, STACK_OVERFLOW, 0)
            break
        fill(warp.local_marks + lane * room + pointer + op.offset, UNWRITTEN, op.size)
        fill(warp.local + lane * room + pointer + op.offset, 0xFF, op.size)
        _move_registers(warp, op, lane, warp.local + lane * room + pointer, True)
    return op.next


def leave(warp: Warp, op: FrameOp) -> NativeOp:
    for lane in set_bits(executing(warp, op)):
        pointer = load32(warp.address + op.pointer + 4 * lane)
        _move_registers(
            warp, op, lane, warp.local + lane * warp.launch.local_bytes + pointer, False
        )
    return op.next


def count(warp: Warp, op: PlainOp) -> NativeOp:
    warp.launch.counts[op.operands[0]] += bit_count(warp.active)
    return op.next


def active_mask(warp: Warp, op: PlainOp) -> NativeOp:
    put32(warp.address + op.operands[0], executing(warp, op), executing(warp, op))
    return op.next


def read_clock(warp: Warp, op: PlainOp) -> NativeOp:
    """With a flag, it only paces a library's wait. That clock stops once all have long been idle,
    so that the wait's state comes round again."""
    warp.launch.idle_readings += 1
    if not op.flags or warp.launch.idle_readings < _MOST_IDLE_READINGS:
        warp.launch.ticks += _TICKS_PER_READING
    put64(warp.address + op.operands[0], executing(warp, op), warp.launch.ticks)
    return op.next


def sleep(warp: Warp, op: NativeOp) -> NativeOp:
    if executing(warp, op):
        poll(warp)
    return op.next


def trap(warp: Warp, op: NativeOp) -> NativeOp:
    if executing(warp, op):
        crash(warp, op, trailing_zeros(executing(warp, op)), TRAP, 0)
    return op.next


def unassigned(warp: Warp, op: PlainOp) -> NativeOp:
    """A value is used here, and its flag says in which lanes it is defined."""
    for lane in set_bits(executing(warp, op) & ~load32(warp.address + op.operands[0])):
        report(warp, op, lane, UNASSIGNED, 0)
    return op.next


def service(warp: Warp, op: NativeOp) -> NativeOp:
    """A call that Python answers, such as `printf`."""
    launch = warp.launch
    if executing(warp, op):
        launch.stopped_warp, launch.stopped_op, launch.stopped_for = warp, op, executing(warp, op)
        stop(warp, SERVICE)
    return op.next
