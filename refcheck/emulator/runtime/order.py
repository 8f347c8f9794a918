"""Happens-before: whether a remembered access is ordered before the running thread's next one.

Order comes from the program alone: from one thread, a barrier, a syncwarp, a grid sync, or a
fence followed by an atomic that another thread's atomic observes. The schedule plays no part.
"""

from refcheck.emulator.native.dialect import inline
from refcheck.emulator.runtime.clocks import absorb, advance, time_of
from refcheck.emulator.runtime.fibers import pause
from refcheck.emulator.runtime.state import (
    BLOCK_SPAN,
    MOMENT,
    OUT_OF_TIME,
    THREAD_BITS,
    WARP,
    Clock,
    machine,
)

# A clock's key is a thread's number, and above it these bits.
_WHOLE_WARP = 1
_WHOLE_BLOCK = 2
_BLOCK_SCOPE = 4
KEY_BITS = 3


def next_time() -> int:
    """Moves the running block's clock on."""
    block = machine.block
    block.now += machine.tick
    if block.now > MOMENT:
        pause(OUT_OF_TIME)
    return block.now


@inline
def restamp() -> None:
    block = machine.block
    machine.stamp = block.now | (block.index << THREAD_BITS) | machine.thread.index


@inline
def distance(stamp: int, other: int) -> int:
    """0 for one thread; under WARP within a warp; under BLOCK_SPAN within a block."""
    return (stamp ^ other) & (machine.tick - 1)


@inline
def _key(who: int, flags: int) -> int:
    if flags & _WHOLE_BLOCK:
        who &= -BLOCK_SPAN
    elif flags & _WHOLE_WARP:
        who &= -WARP
    return who + flags * machine.tick


def _covers(clock: Clock, stamp: int, scope: int) -> bool:
    who = stamp & (machine.tick - 1)
    for extent in range(_WHOLE_BLOCK + 1):
        if stamp & MOMENT < time_of(clock, _key(who, scope | extent)):
            return True
    return False


def _ordered_finely(stamp: int, apart: int) -> bool:
    thread = machine.thread
    lanes = machine.warp.lanes
    pair = thread.index % WARP * WARP + stamp % WARP
    if apart < WARP and lanes and stamp & MOMENT < lanes[pair]:
        return True
    if _covers(thread.known, stamp, 0):
        return True
    return apart < BLOCK_SPAN and _covers(thread.known, stamp, _BLOCK_SCOPE)


@inline
def ordered_by_barriers(stamp: int, warp_time: int) -> bool:
    """The whole answer for a thread that `has_only_barriers`."""
    moment = stamp & MOMENT
    apart = distance(stamp, machine.stamp)
    if apart < BLOCK_SPAN and (moment < machine.block.synced or apart == 0):
        return True
    return moment < machine.floor or (apart < WARP and moment < warp_time)


@inline
def has_only_barriers() -> bool:
    return not (machine.thread.known.address | machine.warp.lanes.address)


def _ordered(stamp: int, warp_time: int) -> bool:
    if ordered_by_barriers(stamp, warp_time):
        return True
    return not has_only_barriers() and _ordered_finely(stamp, distance(stamp, machine.stamp))


def ordered(stamp: int) -> bool:
    return _ordered(stamp, machine.warp.synced)


def read_ordered(stamp: int) -> bool:
    """A shuffle or a vote makes no write visible, but a read before it is over."""
    return _ordered(stamp, machine.warp.met)


def is_unfenced(stamp: int) -> bool:
    """Whether an ordered access is another block's, learnt of since the last device fence."""
    if stamp & MOMENT < machine.floor or distance(stamp, machine.stamp) < BLOCK_SPAN:
        return False
    return not _covers(machine.thread.acquired, stamp, 0)


def fence(whole_device: int) -> None:
    """Readies all that is ordered before this point for the thread's next atomic to publish."""
    thread = machine.thread
    warp = machine.warp
    scope = 0 if whole_device else _BLOCK_SCOPE
    who = machine.stamp & (machine.tick - 1)
    if whole_device:
        thread.acquired = absorb(thread.acquired, thread.known)
    clock = absorb(thread.released, thread.known)
    clock = advance(clock, _key(who, scope | _WHOLE_BLOCK), machine.block.synced)
    clock = advance(clock, _key(who, scope | _WHOLE_WARP), warp.synced)
    if warp.lanes:
        for lane in range(WARP):
            time = warp.lanes[thread.index % WARP * WARP + lane]
            clock = advance(clock, _key((who & -WARP) + lane, scope), time)
    thread.released = advance(clock, _key(who, scope), next_time())
    restamp()
