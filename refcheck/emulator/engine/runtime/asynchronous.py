"""Copies that own their bytes from their issue until a wait that observes them.

The data moves at once. The write's node is marked pending, with a time that no barrier reaches, and
a wait turns it into a plain write that the waiting thread makes then.
"""

from refcheck.emulator.engine.faults import stop
from refcheck.emulator.engine.runtime.stores import store_weakly, writable
from refcheck.emulator.engine.sanitizer.heap import NODE_SHIFT, ShadowAccess, at
from refcheck.emulator.engine.sanitizer.memcheck import claim, form_addresses
from refcheck.emulator.engine.sanitizer.racecheck import access_node, pages_touched
from refcheck.emulator.engine.state import (
    COPY_TIME,
    MAX_COPIES,
    OUT_OF_MEMORY,
    PENDING,
    MemoryOp,
    NativeOp,
    PendingCopy,
    PlainOp,
    Warp,
)
from refcheck.emulator.engine.vectors import executing
from refcheck.emulator.native.dialect import Array, copy, reallocate, set_bits


def _add_pending(warp: Warp, node: int, lane: int, pages: int) -> None:
    count = warp.pending_count
    if not count & count - 1:
        grown = reallocate(warp.pending.address, max(2 * count, 64) * PendingCopy.BYTES)
        if not grown:
            stop(warp, OUT_OF_MEMORY)
            return
        warp.pending = Array[PendingCopy].at(grown)
    entry, warp.pending_count = warp.pending[count], count + 1
    entry.node, entry.lane, entry.group, entry.pages = node, lane, warp.groups[lane], pages


def copy_to_shared(warp: Warp, op: MemoryOp) -> NativeOp:
    launch, rest = warp.launch, executing(warp, op)
    form_addresses(warp, op)
    while rest:
        lanes = claim(warp, op, rest)
        if lanes and writable(warp, op, lanes, rest):
            pages = pages_touched(launch, lanes, op.size, launch.narrowed.address)
            for lane in set_bits(lanes):
                launch.copies += 1
                own = access_node(
                    launch,
                    warp.block,
                    COPY_TIME | launch.copies % MAX_COPIES,
                    op.site | warp.index,
                    1,
                )
                _add_pending(warp, own >> NODE_SHIFT, lane, pages)
                store_weakly(warp, op, 1 << lane, own)
        rest &= ~lanes if lanes else rest - 1
    return op.next


def commit_group(warp: Warp, op: NativeOp) -> NativeOp:
    for lane in set_bits(executing(warp, op)):
        warp.groups[lane] += 1
    return op.next


def wait_for_groups(warp: Warp, op: PlainOp) -> NativeOp:
    """Its word is the number of a thread's latest groups that may stay pending."""
    lanes, kept = executing(warp, op), 0
    for number in range(warp.pending_count):
        entry = warp.pending[number]
        if lanes >> entry.lane & 1 and warp.groups[entry.lane] - entry.group > op.operands[0]:
            access = ShadowAccess.at(at(warp.launch, entry.node))
            access.time, access.site = warp.time, access.site & ~PENDING
        else:
            copy(warp.pending[kept].address, entry.address, PendingCopy.BYTES)
            kept += 1
    warp.pending_count = kept
    return op.next
