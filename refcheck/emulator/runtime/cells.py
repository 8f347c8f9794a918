"""The shadow memory of a region, made on first use and as fine as its accesses need."""

from refcheck.emulator.native.dialect import (
    Array,
    below,
    inline,
    rare,
    trailing_zeros,
)
from refcheck.emulator.runtime.clocks import drop, hold
from refcheck.emulator.runtime.fibers import allocate, deallocate
from refcheck.emulator.runtime.state import (
    Cell,
    Extra,
    Region,
)

_WIDEST_CELL = 16


@rare
def _split_cells(region: Region, shift: int) -> None:
    """Makes the cells as small as the smallest access, so that neighbours never share one."""
    cells = Array[Cell].at(allocate(((region.size >> shift) + 1) * Cell.BYTES))
    if region.cells:
        for number in range(region.size >> shift):
            old = region.cells[number >> (region.shift - shift)]
            cell = cells[number]
            if old.write | old.read:
                cell.write = old.write
                cell.read = old.read
                cell.other_read = old.other_read
            if old.extra:
                extra = extra_of(region, cell)
                extra.atomic = old.extra.atomic
                extra.other_atomic = old.extra.other_atomic
                extra.twin = old.extra.twin
                extra.clock = hold(old.extra.clock)
        forget_extras(region)
        deallocate(region.cells.address)
    region.cells = cells
    region.shift = shift


def forget_extras(region: Region) -> None:
    for number in range((region.size >> region.shift) + 1):
        extra = region.cells[number].extra
        if extra:
            drop(extra.clock)
            deallocate(extra.address)


def extra_of(region: Region, cell: Cell) -> Extra:
    if not cell.extra:
        cell.extra = Extra.at(allocate(Extra.BYTES))
        region.extras += 1
    return cell.extra


def first_cell(region: Region, offset: int, size: int) -> int:
    shift = trailing_zeros(offset | size | _WIDEST_CELL)
    if not region.cells or shift < region.shift:
        _split_cells(region, shift)
    return offset >> region.shift


@inline
def plain_cell(region: Region, address: int, size: int) -> Cell:
    """The cell that is exactly these bytes, if there is one and no atomic has touched it."""
    if not region or not region.cells or size != 1 << region.shift:
        return Cell.at(0)
    offset = address - region.start
    if offset & (size - 1) or not below(offset, region.size & -size):
        return Cell.at(0)
    cell = region.cells[offset >> region.shift]
    return Cell.at(0) if cell.extra else cell
