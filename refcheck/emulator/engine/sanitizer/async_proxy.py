"""Checks the accesses of bulk copies and of `wgmma`, a range of bytes at a time.

The data moves when such an operation is issued. But its accesses are an actor's, and precede only
what follows a wait for that actor. It sees a plain write only by way of a proxy fence.
"""

from refcheck.emulator.engine.faults import report_at, stop
from refcheck.emulator.engine.sanitizer.clocks import (
    actor_lanes,
    covers,
    fenced_part,
    scope_of,
    unknown,
    unordered,
)
from refcheck.emulator.engine.sanitizer.heap import (
    BOTH,
    PAGE_SHIFT,
    WRITER,
    ShadowAccess,
    access_of,
    first_of,
    lanes_at,
    others_in,
    releases_of,
    rest_of,
    role_of,
    roles_of,
)
from refcheck.emulator.engine.sanitizer.lifetimes import visit
from refcheck.emulator.engine.sanitizer.memcheck import (
    has_bad_rank,
    is_all_written,
    is_blank,
    locate,
)
from refcheck.emulator.engine.sanitizer.racecheck import (
    access_node,
    check,
    has_cells,
    pages_within,
    push,
    replay,
    report_conflict,
)
from refcheck.emulator.engine.state import (
    CONSTANT,
    CONSTANT_WRITE,
    CRASHED,
    LANES,
    NEEDS_NO_FENCE,
    ONLY_READ,
    OPERATION_TIME,
    OUT_OF_BOUNDS,
    PENDING,
    TRACKED,
    UNFENCED_PROXY,
    UNTOUCHED,
    UNWRITTEN_READ,
    WRITES,
    Memo,
    NativeOp,
    Warp,
)
from refcheck.emulator.memory import GAP, WRITTEN
from refcheck.emulator.native.dialect import (
    Array,
    below,
    fill,
    inline,
    load8,
    rare,
    store8,
    trailing_zeros,
)

CHUNK = 16
_ALL_WRITES = sum(1 << role for role in range(16) if role & WRITES)


def operation(warp: Warp, lane: int, site: int, block: int, actor: int, time: int) -> int:
    """The cell for an operation's reads, or for its writes. `site` names the issuing warp."""
    fill(warp.launch.memos.address, 0, 2 * Memo.BYTES)
    warp.launch.depends_on_warp = False
    word = actor_lanes(lane, block - warp.block.number, actor)
    return access_node(warp.launch, warp.block, OPERATION_TIME + time, site, word)


@inline
def _precedes(warp: Warp, lane: int, access: ShadowAccess) -> bool:
    """Whichever lanes made it."""
    if access.block == warp.block.number and (
        access.time < warp.block.synced
        or (access.site & (PENDING | 31) == warp.index and access.time < warp.synced)
    ):
        return True
    return covers(warp.launch, warp.clocks[lane], access)


@inline
def _needs_fence(write: ShadowAccess) -> bool:
    return not write.site & PENDING and (
        scope_of(write.site) != 0 or not write.site & NEEDS_NO_FENCE
    )


def _is_plainly_allowed(warp: Warp, lane: int, cell: int, others: int, writes: int) -> bool:
    launch = warp.launch
    if cell & WRITER:
        writer = access_of(launch, cell)
        is_recent = writer.time >= warp.block.synced and not writer.site & PENDING
        launch.depends_on_warp |= is_recent or _needs_fence(writer)
        if not _precedes(warp, lane, writer):
            return False
        fenced = fenced_part(launch, warp.clocks[lane])
        if not writes and _needs_fence(writer) and not covers(launch, fenced, writer):
            return False
    while others and writes:
        if not _precedes(warp, lane, access_of(launch, first_of(launch, others))):
            return False
        others = rest_of(launch, others)
    return not roles_of(launch, others) & _ALL_WRITES


def _check_fence(warp: Warp, lane: int, site: int, cell: int, offset: int) -> None:
    launch, write = warp.launch, access_of(warp.launch, cell)
    lanes = lanes_at(write, cell, offset)
    if role_of(write) & WRITES and _needs_fence(write) and not unordered(warp, lane, write, lanes):
        lanes = unknown(launch, fenced_part(launch, warp.clocks[lane]), write, lanes)
        if lanes:
            pair = 1 + lane * LANES + trailing_zeros(lanes)
            report_conflict(warp, UNFENCED_PROXY, site, write, pair, offset)


def _note(warp: Warp, op: NativeOp, lane: int, own: int, offset: int, size: int) -> None:
    launch, region = warp.launch, warp.launch.region
    role, shift = role_of(access_of(launch, own)), region.shift
    memo = Array[Memo].at(launch.memos.address)[role & WRITES]
    for page in range(offset >> PAGE_SHIFT, (offset + size - 1 >> PAGE_SHIFT) + 1):
        store8(region.pages + page, 1)
    for index in range(offset >> shift, (offset + size - 1 >> shift) + 1):
        cell, others = region.cells[index], others_in(region, index)
        if memo.access == own and memo.cell == cell and memo.others == others:
            region.cells[index] = memo.new_cell
            if memo.new_cell & 3 == BOTH:
                region.readers[index] = memo.new_others
        elif _is_plainly_allowed(warp, lane, cell, others, role & WRITES):
            if role == WRITES:
                region.cells[index] = own | WRITER
            elif not others or first_of(launch, others) != own:
                push(launch, warp.block, region, index, own, releases_of(launch, others))
            memo.access, memo.cell, memo.others = own, cell, others
            memo.new_cell, memo.new_others = region.cells[index], others_in(region, index)
        else:
            site, launch.depends_on_warp = access_of(launch, own).site, True
            if role != WRITES and cell & WRITER:
                _check_fence(warp, lane, site, cell, index << shift)
            if role != WRITES and others:
                _check_fence(warp, lane, site, first_of(launch, others), index << shift)
            check(warp, op, index, 1 << lane, own, False)


@rare
def _check_marks(warp: Warp, lane: int, site: int, offset: int, size: int, unit: int) -> int:
    launch, region = warp.launch, warp.launch.region
    address = launch.addresses[lane] + offset - launch.offsets[lane]
    for byte in range(size):
        if load8(region.marks + offset + byte) == GAP:
            report_at(warp, site, lane, OUT_OF_BOUNDS, address + byte)
            return byte
    for element in range(size // unit if unit else 0):
        if is_blank(region, offset + element * unit, unit):
            report_at(warp, site, lane, UNWRITTEN_READ, address + element * unit)
            break
    return size


@inline
def _room(warp: Warp, lane: int, site: int, offset: int, size: int, unit: int) -> int:
    """The bytes before the first gap."""
    region = warp.launch.region
    for chunk in range((size + CHUNK - 1) // CHUNK if unit or not region.is_shared else 0):
        at, length = offset + chunk * CHUNK, min(CHUNK, size - chunk * CHUNK)
        if length != CHUNK or not is_all_written(region.marks + at, CHUNK):
            room = _check_marks(warp, lane, site, at, length, unit)
            if room < length:
                return chunk * CHUNK + room
    return size


def own_range(
    warp: Warp, op: NativeOp, lane: int, own: int, address: int, size: int, unit: int
) -> int:
    """The host's address of some bytes. The launch's `owned_bytes` of them are inside an array.

    `own` is from `operation`. Elements of `unit` bytes must hold a value, unless that is 0.
    """
    launch, access = warp.launch, access_of(warp.launch, own)
    locate(warp, address)
    launch.owned_bytes = 0
    region, inside, site = launch.region, address - launch.array_start, access.site
    if not region or not below(inside, launch.array_size):
        if not has_bad_rank(warp, site, lane, address):
            report_at(warp, site, lane, OUT_OF_BOUNDS, address)
        return 0
    if inside + size > launch.array_size:
        report_at(warp, site, lane, OUT_OF_BOUNDS, launch.array_start + launch.array_size)
        size = launch.array_size - inside
    offset, role = inside + launch.array_offset, role_of(access)
    launch.addresses[lane], launch.offsets[lane] = address, offset
    if role & WRITES and region.status == CONSTANT:
        report_at(warp, site, lane, CONSTANT_WRITE, address)
        stop(warp, CRASHED)
        return 0
    region.is_changed |= role & WRITES
    launch.has_signalled |= role & WRITES and role != WRITES and not region.is_shared
    if region.marks:
        size = _room(warp, lane, site, offset, size, unit)
        if not size:
            return 0
        if role & WRITES:
            fill(region.marks + offset, WRITTEN, size)
    if region.reads and role != WRITES:
        first, last = inside >> region.read_shift, inside + size - 1 >> region.read_shift
        fill(region.reads + first, 1 + warp.has_triggered, last - first + 1)
    if region.is_shared:
        owner, region.is_settled_by_barriers = region.owner, False
        if Array[Memo].at(launch.memos.address)[role & WRITES].access != own:
            visit(warp, lane, access.time, site, access.lanes)
        if role & WRITES:
            pages = pages_within(launch, offset | offset << 32, size)
            if pages & owner.logged_pages:
                replay(launch, owner, pages)
            owner.handed_over_pages |= pages
            owner.written_pages |= pages
    if region.status == UNTOUCHED:
        region.status = ONLY_READ
    elif region.status == TRACKED and has_cells(launch, region, site):
        _note(warp, op, lane, own, offset, size)
    launch.owned_bytes = size
    return region.host + offset
