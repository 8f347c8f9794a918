"""Where an address lies: in which array, within its bounds, in bytes that were written."""

from refcheck.emulator.native.dialect import (
    Array,
    below,
    fill,
    inline,
    load8,
    load32,
    rare,
    store8,
)
from refcheck.emulator.runtime.faults import (
    NOWHERE_BYTES,
    new_stray,
    record_access,
    record_index,
    stray_at,
)
from refcheck.emulator.runtime.fibers import STACK_BYTES
from refcheck.emulator.runtime.state import (
    GAP,
    MISALIGNED,
    NEGATIVE_INDEX,
    SHARED_SLOT_BITS,
    STRAY_ADDRESS,
    STRAY_BASE,
    STRAY_INDEX,
    STRAY_SLOT_BITS,
    STRAYS,
    UNWRITTEN,
    UNWRITTEN_READ,
    WRITTEN,
    Region,
    machine,
)

LOCAL_KEY = -1


def _search(address: int, site: int) -> Region:
    for number in range(machine.region_count):
        region = machine.regions[number]
        if below(address - region.start, region.size):
            machine.region_of_site[site] = region.address
            return region
    return Region.at(0)


@inline
def likely_region(address: int, site: int) -> Region:
    """The shared array at this address, or else the region that this site last used."""
    block = machine.block
    slot = (address - block.shared) >> SHARED_SLOT_BITS
    if below(slot, machine.shared_count):
        return block.regions[slot]
    return Region.at(machine.region_of_site[site])


def region_at(address: int, site: int) -> Region:
    region = likely_region(address, site)
    if region and (region.key < 0 or below(address - region.start, region.size)):
        return region
    return _search(address, site)


@inline
def _is_local(address: int) -> bool:
    return below(address - machine.thread.fiber.local, machine.local_bytes)


@inline
def _is_stray(address: int) -> bool:
    return below(address - STRAY_BASE, STRAYS << STRAY_SLOT_BITS)


def _local_region() -> Region:
    """The running thread's local arrays as a region, for a report."""
    region = Region.at(machine.nowhere)
    region.key = LOCAL_KEY
    region.start = machine.thread.fiber.local
    return region


def _named_region(address: int, site: int) -> Region:
    return _local_region() if _is_local(address) else region_at(address, site)


def require_alignment(address: int, alignment: int, site: int) -> None:
    if address & (alignment - 1) and not _is_stray(address):
        record_access(MISALIGNED, site, _named_region(address, site), address, alignment)


@rare
def odd_index(address: int, data: int, rank: int, indexes: Array[int], site: int) -> int:
    """Judges an index with a part outside `range(length)`, and returns the address to go on with.

    Taking a view is no access, so the fault waits until that address is used.
    """
    if _is_stray(data):
        return data
    stray = new_stray(data, rank, indexes)
    for axis in range(rank):
        length = indexes[rank + axis]
        if length >= 0 and not below(indexes[axis] + length, 2 * length):
            return stray
    record_index(NEGATIVE_INDEX, site, stray_at(stray), _named_region(data, site))
    return address


@inline
def all_written(marks: int, size: int) -> bool:
    byte = 0
    while byte + 4 <= size and load32(marks + byte) == WRITTEN * 0x01010101:
        byte += 4
    while byte < size and load8(marks + byte) == WRITTEN:
        byte += 1
    return byte == size


@rare
def suppress(address: int, size: int, site: int) -> int:
    if _is_stray(address):
        stray = stray_at(address)
        record_index(STRAY_INDEX, site, stray, _named_region(stray.data, site))
    else:
        record_access(STRAY_ADDRESS, site, _named_region(address, site), address, 0)
    fill(machine.nowhere, 0, min(size, NOWHERE_BYTES))
    return machine.nowhere


def access_private(address: int, size: int, site: int, reads: bool, writes: bool) -> int:
    """An access outside every region: to a local array, to the thread's stack, or astray."""
    if not _is_local(address) or not _is_local(address + size - 1):
        on_stack = below(address - machine.thread.fiber.stack, STACK_BYTES)
        return address if on_stack else suppress(address, size, site)
    marks = address + machine.local_bytes
    if reads and not all_written(marks, size):
        record_access(UNWRITTEN_READ, site, _local_region(), address, 0)
    if writes:
        for byte in range(size):
            store8(marks + byte, WRITTEN)
    return address


def declare_local(offset: int, size: int) -> int:
    address = machine.thread.fiber.local + offset
    fill(address, 0, size)
    fill(address + machine.local_bytes, UNWRITTEN, size)
    return address


def _mark_of(region: Region, offset: int, size: int) -> int:
    """The mark of some bytes that are not all marked as written."""
    result = UNWRITTEN
    for byte in range(offset, offset + size):
        mark = load8(region.marks + byte)
        if mark == GAP:
            return GAP
        # The host can write to an array between launches without telling anyone.
        watched = mark == UNWRITTEN and region.original
        if watched and load8(region.start + byte) != load8(region.original + byte):
            result = WRITTEN
    return result


def admit(region: Region, address: int, size: int, site: int, reads: bool, writes: bool) -> bool:
    """Checks and updates the marks; false if the access lies outside the arrays."""
    offset = address - region.start
    if offset + size > region.size:
        return False
    marks = region.marks + offset
    if region.marks and not all_written(marks, size):
        mark = _mark_of(region, offset, size)
        if mark == GAP:
            return False
        if mark == UNWRITTEN and reads:
            record_access(UNWRITTEN_READ, site, region, address, 0)
        if writes:
            fill(marks, WRITTEN, size)
    return True
