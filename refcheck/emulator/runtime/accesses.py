"""The checks on every read, write and atomic.

Each takes the address that the kernel computed and returns the one it may use: the same, or a
harmless one if the access is out of bounds.
"""

from refcheck.emulator.native.dialect import (
    inline,
    load8,
    load32,
    load64,
    rare,
    store8,
)
from refcheck.emulator.runtime.cells import extra_of, first_cell, plain_cell
from refcheck.emulator.runtime.clocks import absorb, drop
from refcheck.emulator.runtime.faults import (
    record,
    record_access,
    who_is,
)
from refcheck.emulator.runtime.order import (
    distance,
    has_only_barriers,
    is_unfenced,
    ordered,
    ordered_by_barriers,
    read_ordered,
)
from refcheck.emulator.runtime.regions import (
    access_private,
    admit,
    all_written,
    likely_region,
    region_at,
    suppress,
)
from refcheck.emulator.runtime.state import (
    ABSENT_LANE_USED,
    CONSTANT_WRITE,
    ONCE_READ,
    RACE,
    SAME_VALUE,
    SITE_SHIFT,
    STALE_READ,
    Cell,
    Clock,
    Extra,
    Region,
    machine,
)

# What the kernel does with an atomic.
OBSERVES = 1  # It uses the result.
COUNTS = 2  # It tests the result for equality, as when it asks whether it came last.
OVERWRITES = 4  # The old value does not matter.

_POLL_COST = 1 << 12


def _same(first: int, second: int, size: int) -> bool:
    if size == 4:
        return load32(first) == load32(second)
    byte = 0
    while byte < size and load8(first + byte) == load8(second + byte):
        byte += 1
    return byte == size


def _check(stamp: int, site: int, region: Region, address: int) -> bool:
    if ordered(stamp):
        return False
    record_access(RACE, site, region, address, stamp)
    return True


def _check_reads(cell: Cell, site: int, region: Region, address: int) -> bool:
    stamp = cell.other_read if read_ordered(cell.read) else cell.read
    if read_ordered(stamp):
        return False
    record_access(RACE, site, region, address, stamp)
    return True


def _check_atomics(extra: Extra, site: int, region: Region, address: int) -> bool:
    if _check(extra.atomic, site, region, address):
        return True
    return _check(extra.other_atomic, site, region, address)


@inline
def _is_farther(stamp: int, other: int, kept: int) -> bool:
    """Of unordered accesses that do not conflict, a cell keeps the two that are farthest apart.

    Whatever barrier orders both of those before a later access orders the others too.
    """
    return distance(stamp, kept) > distance(other, kept)


def _read_in_full(address: int, size: int, site: int) -> int:
    region = region_at(address, site)
    if not region:
        return access_private(address, size, site, True, False)
    if not admit(region, address, size, site, True, False):
        return suppress(address, size, site)
    if region.constant:
        return address
    stamp = machine.stamp | (site << SITE_SHIFT)
    first = first_cell(region, address - region.start, size)
    raced = False
    for number in range(first, first + (size >> region.shift)):
        cell = region.cells[number]
        raced = raced or _check(cell.write, site, region, address)
        if cell.extra:
            raced = raced or _check_atomics(cell.extra, site, region, address)
        if cell.other_read == ONCE_READ and not raced and is_unfenced(cell.write):
            record_access(STALE_READ, site, region, address, cell.write)
        if read_ordered(cell.read):
            cell.read = stamp
        elif _is_farther(stamp, cell.other_read, cell.read) or read_ordered(cell.other_read):
            cell.other_read = stamp
    return address


def read(address: int, size: int, site: int) -> int:
    """Settles the everyday case in a few instructions."""
    region = likely_region(address, site)
    cell = plain_cell(region, address, size)
    if not cell or not has_only_barriers():
        return _read_in_full(address, size, site)
    if cell.write:
        if not ordered_by_barriers(cell.write, machine.warp.synced):
            return _read_in_full(address, size, site)
    elif region.marks and not all_written(region.marks + address - region.start, size):
        return _read_in_full(address, size, site)
    stamp = machine.stamp | (site << SITE_SHIFT)
    met = machine.warp.met
    if ordered_by_barriers(cell.read, met):
        cell.read = stamp
    elif _is_farther(stamp, cell.other_read, cell.read) or ordered_by_barriers(
        cell.other_read, met
    ):
        cell.other_read = stamp
    return address


@inline
def _forget_reads(cell: Cell) -> None:
    cell.other_read = ONCE_READ if cell.read | cell.other_read else 0
    cell.read = 0


@inline
def _note_write(site: int) -> None:
    thread = machine.thread
    thread.wrote = site
    thread.wrote_root = thread.root
    if thread.absent_site:
        fault = record(ABSENT_LANE_USED, thread.absent_site, site, 0, thread)
        if fault.count == 1:
            fault.other_who = who_is(thread) - thread.index + thread.absent_lane


@rare
def _refuse_constant(region: Region, address: int, site: int) -> int:
    record_access(CONSTANT_WRITE, site, region, address, 0)
    return machine.nowhere


def _write_in_full(address: int, size: int, site: int, value: int) -> int:
    region = region_at(address, site)
    if not region:
        return access_private(address, size, site, False, True)
    if not admit(region, address, size, site, False, True):
        return suppress(address, size, site)
    if region.constant:
        return _refuse_constant(region, address, site)
    _note_write(site)
    first = first_cell(region, address - region.start, size)
    raced = False
    for number in range(first, first + (size >> region.shift)):
        cell = region.cells[number]
        rival = 0 if ordered(cell.write) else cell.write
        if cell.extra:
            raced = raced or _check_atomics(cell.extra, site, region, address)
            if not rival and not ordered(cell.extra.twin):
                rival = cell.extra.twin
        if rival and _same(address, value, size):
            # Reads since that write saw this value whichever came first, so they stay unjudged.
            if number == first:
                record_access(SAME_VALUE, site, region, address, rival)
            extra = extra_of(region, cell)
            if ordered(extra.twin) or _is_farther(rival, extra.twin, machine.stamp):
                extra.twin = rival
        else:
            raced = raced or _check(rival, site, region, address)
            raced = raced or _check_reads(cell, site, region, address)
            _forget_reads(cell)
            if cell.extra:
                _restart(cell.extra)
        cell.write = machine.stamp | (site << SITE_SHIFT)
    return address


def write(address: int, size: int, site: int, value: int) -> int:
    """`value` is the address of the bytes about to be stored."""
    region = likely_region(address, site)
    cell = plain_cell(region, address, size)
    if not cell or not ordered_by_barriers(cell.write, machine.warp.synced):
        return _write_in_full(address, size, site, value)
    met = machine.warp.met
    if not (ordered_by_barriers(cell.read, met) and ordered_by_barriers(cell.other_read, met)):
        return _write_in_full(address, size, site, value)
    if not cell.write and not admit(region, address, size, site, False, True):
        return suppress(address, size, site)
    _note_write(site)
    cell.write = machine.stamp | (site << SITE_SHIFT)
    _forget_reads(cell)
    return address


def _restart(extra: Extra) -> None:
    """A plain write ends the chain of atomics that carried order through this cell."""
    drop(extra.clock)
    extra.clock = Clock.at(0)
    extra.atomic = 0
    extra.other_atomic = 0
    extra.twin = 0


def _note_poll(address: int, size: int) -> None:
    """A thread that keeps seeing one value is waiting for another, so its turn ends sooner."""
    thread = machine.thread
    value = load64(address) if size == 8 else load32(address) if size == 4 else load8(address)
    if thread.polled == address and thread.polled_value == value:
        machine.fuel -= _POLL_COST
        machine.polling = True
    thread.polled = address
    thread.polled_value = value


def atomic(address: int, size: int, site: int, use: int) -> int:
    reads = not use & OVERWRITES
    region = region_at(address, site)
    if not region:
        return access_private(address, size, site, reads, True)
    if not admit(region, address, size, site, reads, True):
        return suppress(address, size, site)
    if region.constant:
        return _refuse_constant(region, address, site)
    _note_write(site)
    thread = machine.thread
    stamp = machine.stamp | (site << SITE_SHIFT)
    first = first_cell(region, address - region.start, size)
    raced = False
    for number in range(first, first + (size >> region.shift)):
        cell = region.cells[number]
        extra = extra_of(region, cell)
        if use & OBSERVES and extra.clock:
            thread.known = absorb(thread.known, extra.clock)
        if thread.released:
            extra.clock = absorb(extra.clock, thread.released)
        raced = raced or _check(cell.write, site, region, address)
        raced = raced or _check_reads(cell, site, region, address)
        if use & COUNTS or (use & OBSERVES and thread.released):
            # It has seen the earlier atomics, so it may, say, reset the counter.
            extra.atomic = stamp
            extra.other_atomic = 0
        elif ordered(extra.atomic):
            extra.atomic = stamp
        elif _is_farther(stamp, extra.other_atomic, extra.atomic) or ordered(extra.other_atomic):
            extra.other_atomic = stamp
    if use & OBSERVES:
        _note_poll(address, size)
    return address


def copy_bytes(target: int, source: int, size: int, read_site: int) -> None:
    """The site of a write follows that of a read."""
    for byte in range(size):
        value = read(source + byte, 1, read_site)
        store8(write(target + byte, 1, read_site + 1, value), load8(value))
