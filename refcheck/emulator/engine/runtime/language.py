"""Checks that need a front end which still sees axes, variables and statements."""

from refcheck.emulator.engine.faults import report, report_subscript
from refcheck.emulator.engine.runtime.collectives import undefined_word
from refcheck.emulator.engine.state import (
    LANES,
    MAX_RANK,
    NEGATIVE_INDEX,
    OUT_OF_BOUNDS,
    RAISED,
    STRAY_SHIFT,
    STRAY_ZONE,
    NativeOp,
    PlainOp,
    Trailing,
    Warp,
)
from refcheck.emulator.engine.vectors import executing, put64
from refcheck.emulator.native.dialect import (
    instructions,
    load64,
    set_bits,
    store64,
)

SLICED = -1

_call_math = instructions(
    "{r}.f = inttoptr i64 {0} to ptr\n"
    "{r}.x = bitcast i64 {1} to double\n{r}.y = bitcast i64 {2} to double\n"
    "{r}.v = call double {r}.f(double {r}.x, double {r}.y, i64 {3})\n"
    "{r} = bitcast double {r}.v to i64"
)


class IndexOp(NativeOp):
    # What to add to the pointer.
    result: int
    slot: int
    wraps: int
    pointer: int
    data: int
    rank: int
    # An index and a length for each axis.
    pairs: Trailing


def odd_index(warp: Warp, op: IndexOp) -> NativeOp:
    """Some index is negative or too large. A pointer that is outside faults only when used."""
    for lane in set_bits(executing(warp, op)):
        own, is_inside = warp.address + 8 * lane, True
        subscript = warp.launch.strays[op.slot << 10 | warp.index * LANES + lane]
        subscript.data, subscript.rank = load64(own + op.data), min(op.rank, MAX_RANK)
        for axis in range(op.rank):
            index, length = load64(own + op.pairs[2 * axis]), load64(own + op.pairs[2 * axis + 1])
            if length != SLICED and (index >= length or index < -length * op.wraps):
                is_inside = False
            if axis < MAX_RANK:
                subscript.indexes[axis], subscript.lengths[axis] = index, length
        stray = STRAY_ZONE + (op.slot << STRAY_SHIFT) - load64(own + op.pointer)
        store64(own + op.result, 0 if is_inside else stray)
        if is_inside:
            report_subscript(warp, op, lane, NEGATIVE_INDEX, subscript)
    return op.next


def outside_axis(warp: Warp, op: PlainOp) -> NativeOp:
    """An address, and the index on the way to it that is outside its site's `axis`."""
    for lane in set_bits(executing(warp, op)):
        own = warp.address + 8 * lane
        subscript = warp.launch.strays[warp.index * LANES + lane]
        subscript.data, subscript.rank = load64(own + op.operands[0]), 1
        subscript.indexes[0] = load64(own + op.operands[1])
        report_subscript(warp, op, lane, OUT_OF_BOUNDS, subscript)
    return op.next


def undefined(warp: Warp, op: PlainOp) -> NativeOp:
    """What an unassigned variable holds, in each half of a wide register: a number, or else 0."""
    word = undefined_word(warp.launch) if op.operands[1] else 0
    put64(warp.address + op.operands[0], executing(warp, op), word | word << 32)
    return op.next


def note_return(warp: Warp, op: NativeOp) -> NativeOp:
    warp.returned |= executing(warp, op)
    return op.next


def raise_(warp: Warp, op: NativeOp) -> NativeOp:
    for lane in set_bits(executing(warp, op)):
        report(warp, op, lane, RAISED, 0)
    return note_return(warp, op)


def mathematics(warp: Warp, op: PlainOp) -> NativeOp:
    """A result, a function of the host's C library, and its two doubles and its integer."""
    words = op.operands
    for lane in set_bits(executing(warp, op)):
        own = warp.address + 8 * lane
        x, y, n = load64(own + words[2]), load64(own + words[3]), load64(own + words[4])
        store64(own + words[0], _call_math(words[1], x, y, n))
    return op.next
