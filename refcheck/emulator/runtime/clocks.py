"""Vector clocks that share structure, so that a million fences do not cost a million copies.

A clock maps a key to a time. It never changes; null is the empty one. A function that returns
a clock hands its caller one hold on it.
"""

from refcheck.emulator.native.dialect import WORD, Array, inline
from refcheck.emulator.runtime.fibers import allocate, deallocate
from refcheck.emulator.runtime.state import Clock, machine

LEVEL_BITS = 4
FAN_OUT = 1 << LEVEL_BITS


@inline
def _slots(clock: Clock) -> Array[int]:
    return Array[int].at(clock.address + Clock.BYTES)


def _new() -> Clock:
    clock = Clock.at(allocate(Clock.BYTES + FAN_OUT * WORD))
    clock.holders = 1
    return clock


def hold(clock: Clock) -> Clock:
    if clock:
        clock.holders += 1
    return clock


def _drop(clock: Clock, level: int) -> None:
    if not clock:
        return
    clock.holders -= 1
    if clock.holders == 0:
        if level:
            for slot in range(FAN_OUT):
                _drop(Clock.at(_slots(clock)[slot]), level - 1)
        deallocate(clock.address)


def drop(clock: Clock) -> None:
    _drop(clock, machine.clock_levels)


def time_of(clock: Clock, key: int) -> int:
    word = clock.address
    shift = machine.clock_levels * LEVEL_BITS
    while word and shift >= 0:
        word = _slots(Clock.at(word))[(key >> shift) & (FAN_OUT - 1)]
        shift -= LEVEL_BITS
    return word


def _join(first: Clock, second: Clock, level: int) -> Clock:
    if not second or first is second:
        return hold(first)
    if not first:
        return hold(second)
    joined = _new()
    is_first = True
    is_second = True
    for slot in range(FAN_OUT):
        a = _slots(first)[slot]
        b = _slots(second)[slot]
        word = _join(Clock.at(a), Clock.at(b), level - 1).address if level else max(a, b)
        _slots(joined)[slot] = word
        is_first &= word == a
        is_second &= word == b
    if is_first or is_second:
        # Reusing a node keeps the next join short.
        _drop(joined, level)
        return hold(second if is_second else first)
    return joined


def absorb(clock: Clock, other: Clock) -> Clock:
    """The later time for each key. Takes over the caller's hold on `clock`."""
    joined = _join(clock, other, machine.clock_levels)
    drop(clock)
    return joined


def advance(clock: Clock, key: int, time: int) -> Clock:
    """`clock` with `key` at `time` or later. Takes over the caller's hold on `clock`."""
    if time <= time_of(clock, key):
        return clock
    word = time
    for level in range(machine.clock_levels + 1):
        node = _new()
        _slots(node)[(key >> (level * LEVEL_BITS)) & (FAN_OUT - 1)] = word
        word = node.address
    clock = absorb(clock, Clock.at(word))
    drop(Clock.at(word))
    return clock
