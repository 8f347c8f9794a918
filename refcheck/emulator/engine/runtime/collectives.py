"""What the lanes in a mask do together: shuffles, votes, matches and reductions.

Each lane waits until all live lanes of its mask wait with the same mask and the same operation,
though perhaps at another place.
"""

from refcheck.emulator.engine.faults import report, report_pair
from refcheck.emulator.engine.runtime.control import suspend, wake
from refcheck.emulator.engine.sanitizer.clocks import synchronize_lanes, tick
from refcheck.emulator.engine.state import (
    ABSENT_LANE,
    MISSED_COLLECTIVE,
    OUTSIDE_MASK,
    Launch,
    NativeOp,
    Warp,
)
from refcheck.emulator.engine.vectors import equal32, equal64, executing, put32, thread_of
from refcheck.emulator.native.dialect import (
    inline,
    load32,
    load64,
    rare,
    set_bits,
    shift_signed,
    store32,
    trailing_zeros,
)

(
    SYNC,
    CONVERGE,
    ELECT,
    UP,
    DOWN,
    BUTTERFLY,
    INDEX,
    ALL,
    ANY,
    UNIFORM,
    BALLOT,
    MATCH_ANY,
    MATCH_ALL,
    ADD,
    MIN,
    MAX,
    AND,
    OR,
    XOR,
) = range(19)
# How a lane's value is read.
PREDICATE, NEGATED_PREDICATE, UNSIGNED, SIGNED, WIDE = range(5)
_UNDEFINED = 0x7F7F7F7F


class CollectiveOp(NativeOp):
    mode: int
    members: int
    result: int
    flag: int
    value: int
    value_type: int
    source: int
    clamp: int


@inline
def undefined_word(launch: Launch) -> int:
    """A huge number, whether integer or float. The second order negates it."""
    launch.depends_on_order = True
    return _UNDEFINED | launch.is_reordered << 31


@inline
def _op_of(warp: Warp, lane: int) -> CollectiveOp:
    return CollectiveOp.at(warp.pcs[lane])


@inline
def set_predicate(warp: Warp, slot: int, lanes: int, is_true: bool) -> None:
    others = load32(warp.address + slot) & ~lanes
    store32(warp.address + slot, others | lanes if is_true else others)


@inline
def _value_of(warp: Warp, op: CollectiveOp, lane: int) -> int:
    register = warp.address + op.value
    if op.value_type < UNSIGNED:
        return (load32(register) >> lane ^ op.value_type) & 1
    if op.value_type == WIDE:
        return load64(register + 8 * lane)
    value = load32(register + 4 * lane)
    return shift_signed(value << 32, 32) if op.value_type == SIGNED else value


def _shuffle(warp: Warp, lanes: int, mode: int) -> None:
    launch = warp.launch
    for lane in set_bits(lanes):
        op = _op_of(warp, lane)
        step = load32(warp.address + op.source + 4 * lane) & 31
        control = load32(warp.address + op.clamp + 4 * lane)
        segment = control >> 8 & 31
        edge = lane & segment | control & 31 & ~segment
        source = lane & segment | step & ~segment
        if mode != INDEX:
            source = lane - step if mode == UP else lane + step if mode == DOWN else lane ^ step
        is_inside = source >= edge if mode == UP else source <= edge
        source = source if is_inside else lane
        value = launch.addresses[source]
        if not lanes >> source & 1:
            value = undefined_word(launch)
            report(warp, op, lane, ABSENT_LANE, source)
        store32(warp.address + op.result + 4 * lane, value)
        set_predicate(warp, op.flag, 1 << lane, is_inside)


def _reduced(warp: Warp, lanes: int, mode: int) -> int:
    total = warp.launch.addresses[trailing_zeros(lanes)]
    for lane in set_bits(lanes & lanes - 1):
        value = warp.launch.addresses[lane]
        if mode == ADD:
            total += value
        elif mode <= MAX:
            total = min(total, value) if mode == MIN else max(total, value)
        else:
            total = total & value if mode == AND else total | value if mode == OR else total ^ value
    return total


def _exchange(warp: Warp, lanes: int, mode: int) -> None:
    values = warp.launch.addresses
    for lane in set_bits(lanes):
        values[lane] = _value_of(warp, _op_of(warp, lane), lane)
    if mode >= UP and mode <= INDEX:
        _shuffle(warp, lanes, mode)
        return
    leader, result = trailing_zeros(lanes), equal64(values.address, 1) & lanes
    flag = equal64(values.address, values[leader]) & lanes == lanes
    if mode >= ADD:
        result = _reduced(warp, lanes, mode)
    elif mode == MATCH_ALL:
        result = lanes if flag else 0
    elif mode >= ALL and mode <= ANY:
        flag = result == lanes if mode == ALL else result != 0
    for lane in set_bits(lanes):
        if mode == MATCH_ANY:
            result = equal64(values.address, values[lane]) & lanes
        elif mode == ELECT:
            result, flag = leader, lane == leader
        store32(warp.address + _op_of(warp, lane).result + 4 * lane, result)
        set_predicate(warp, _op_of(warp, lane).flag, 1 << lane, flag)


def _waiting_alike(warp: Warp, lanes: int, mode: int, members: int) -> int:
    alike = 0
    while lanes:
        op = _op_of(warp, trailing_zeros(lanes))
        there = equal64(warp.pcs.address, op.address) & lanes
        lanes &= ~there
        if op.mode == mode:
            alike |= there & equal32(warp.address + op.members, members)
    return alike


@rare
def _report_exits(warp: Warp, op: CollectiveOp, lane: int, exited: int) -> None:
    """With each one's last write, from which Python tells whether it went around."""
    for other in set_bits(exited & ~equal32(warp.last_writes.address, 0)):
        thread, write = thread_of(warp, lane), warp.last_writes[other]
        report_pair(
            warp.launch, MISSED_COLLECTIVE, op.site, thread, write, thread_of(warp, other), 0
        )


def complete_collectives(warp: Warp) -> None:
    candidates = warp.waiting & ~warp.at_barrier
    while candidates:
        lane = trailing_zeros(candidates)
        op = _op_of(warp, lane)
        members = load32(warp.address + op.members + 4 * lane)
        lanes = _waiting_alike(warp, candidates & members, op.mode, members)
        if not members >> lane & 1:
            report(warp, op, lane, OUTSIDE_MASK, members)
            lanes, members = 1 << lane, 1 << lane
        candidates &= ~lanes
        if lanes != members & warp.live:
            continue
        if members & warp.newly_exited and op.mode != CONVERGE:
            _report_exits(warp, op, lane, members & warp.newly_exited)
        if op.mode == SYNC:
            synchronize_lanes(warp, lanes)
        else:
            if op.mode != CONVERGE:
                _exchange(warp, lanes, op.mode)
            if lanes == warp.live:
                warp.shuffled = tick(warp)
            else:
                put32(warp.shuffled_at.address, lanes, tick(warp))
                put32(warp.shuffled_with.address, lanes, lanes)
        wake(warp, lanes)


def collective(warp: Warp, op: CollectiveOp) -> NativeOp:
    if executing(warp, op):
        suspend(warp, executing(warp, op), op)
        complete_collectives(warp)
    return op.next
