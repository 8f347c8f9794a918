"""The record of faults: one entry for each kind and place, however often it happens."""

from refcheck.emulator.native.dialect import WORD, Array, copy, inline, rare
from refcheck.emulator.runtime.fibers import allocate
from refcheck.emulator.runtime.state import (
    BLOCK_SPAN,
    MAX_RANK,
    RACE,
    SITE_SHIFT,
    STRAY_BASE,
    STRAY_SLOT_BITS,
    STRAYS,
    THREAD_BITS,
    Fault,
    Region,
    Stray,
    Thread,
    machine,
)

STRAY_BYTES = Stray.BYTES + 2 * MAX_RANK * WORD
NOWHERE_BYTES = 4096


@inline
def who_is(thread: Thread) -> int:
    return (machine.block.index << THREAD_BITS) | thread.index


@rare
def record(kind: int, site: int, other_site: int, key: int, thread: Thread) -> Fault:
    """Counts a fault. Where its count is 1, the caller adds the details."""
    fault = Fault.at(machine.fault_of_site[site])
    while fault and (fault.kind != kind or fault.other_site != other_site or fault.key != key):
        fault = fault.next_of_site
    if not fault:
        fault = Fault.at(allocate(Fault.BYTES))
        fault.kind = kind
        fault.site = site
        fault.other_site = other_site
        fault.key = key
        fault.who = who_is(thread)
        fault.root = thread.root
        fault.next = machine.faults
        machine.faults = fault
        fault.next_of_site = Fault.at(machine.fault_of_site[site])
        machine.fault_of_site[site] = fault.address
    fault.count += 1
    return fault


@rare
def record_access(kind: int, site: int, region: Region, address: int, other: int) -> None:
    """A fault of the running thread; `other` is the stamp of the access it conflicts with."""
    fault = record(kind, site, other >> SITE_SHIFT, region.key if region else 0, machine.thread)
    who = who_is(machine.thread)
    other_who = other & (machine.tick - 1)
    # A pair from two blocks is the better example, since no barrier would mend it.
    is_wider = kind == RACE and who ^ other_who >= BLOCK_SPAN
    if fault.count == 1 or (is_wider and fault.who ^ fault.other_who < BLOCK_SPAN):
        fault.offset = address - region.start if region else address
        fault.who = who
        fault.other_who = other_who


@rare
def record_pair(kind: int, thread: Thread, other: Thread, other_site: int, other_root: int) -> None:
    """A fault of a waiting thread that involves another one of its block."""
    fault = record(kind, thread.site, other_site, other_root, thread)
    if fault.count == 1:
        fault.other_who = who_is(other)
        fault.other_root = other_root
        fault.other_passed = other.passed


@rare
def record_index(kind: int, site: int, stray: Stray, region: Region) -> None:
    fault = record(kind, site, 0, region.key if region else 0, machine.thread)
    if fault.count == 1:
        fault.offset = stray.data - region.start if region else stray.data
        fault.stray = Stray.at(allocate(STRAY_BYTES))
        copy(fault.stray.address, stray.address, STRAY_BYTES)


@inline
def stray_at(address: int) -> Stray:
    slot = ((address - STRAY_BASE) >> STRAY_SLOT_BITS) % STRAYS
    return Stray.at(machine.strays + slot * STRAY_BYTES)


def new_stray(data: int, rank: int, indexes: Array[int]) -> int:
    """Notes an index, and returns an address that leads back to it.

    `indexes` holds `rank` indexes, then as many lengths.
    """
    machine.stray_count += 1
    slot = machine.stray_count % STRAYS
    address = STRAY_BASE + (slot << STRAY_SLOT_BITS) + (1 << (STRAY_SLOT_BITS - 1))
    stray = stray_at(address)
    stray.data = data
    stray.rank = min(rank, MAX_RANK)
    words = Array[int].at(stray.address + Stray.BYTES)
    for axis in range(stray.rank):
        words[axis] = indexes[axis]
        words[MAX_RANK + axis] = indexes[rank + axis]
    return address
