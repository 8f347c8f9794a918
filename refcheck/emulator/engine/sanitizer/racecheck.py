"""Finds two accesses to one byte that nothing orders, where one writes.

An access is forgotten only once another in the cell would conflict with all that it would.
"""

from refcheck.emulator.engine.faults import report_pair
from refcheck.emulator.engine.sanitizer.clocks import covers, scope_of, scoped, unknown, unordered
from refcheck.emulator.engine.sanitizer.heap import (
    BOTH,
    KIND_BITS,
    LIST,
    NODE_SHIFT,
    PAGE_SHIFT,
    WRITER,
    ShadowAccess,
    access_of,
    first_of,
    is_final,
    lanes_at,
    link_of,
    node,
    others_in,
    refine,
    releases_of,
    rest_of,
    role_of,
    roles_of,
    set_others,
)
from refcheck.emulator.engine.state import (
    ALL_LANES,
    BLOCK_SCOPE,
    CARRIES_FLAGS,
    CLUSTER_SCOPE,
    GPU_SCOPE,
    LANES,
    NEEDS_ALL_BYTES,
    NONCOHERENT,
    OBSERVES,
    OPERATION_TIME,
    PENDING,
    RACE,
    ROLE_SHIFT,
    SAME_VALUE,
    SCOPE_SHIFT,
    SIZE_SHIFT,
    STALE_CACHE,
    UPDATE,
    VOLATILE,
    WRITES,
    Block,
    Launch,
    LoggedRead,
    NativeOp,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import equal32, equal64, narrow_and_bound, put32, thread_of
from refcheck.emulator.native.dialect import (
    Array,
    Struct,
    calloc,
    copy,
    free,
    inline,
    leading_zeros,
    load8,
    rare,
    set_bits,
    store8,
    trailing_zeros,
)

LOG_LENGTH = 8192
# Sets of roles. Weak writes are in a list only where all wrote the same value.
_SAME_VALUE_WRITES = 1 << WRITES
_STRONG_WRITES = sum(1 << role for role in range(16) if role & WRITES and role >> SCOPE_SHIFT & 3)
_GPU_WIDE = sum(1 << role for role in range(16) if role >> SCOPE_SHIFT & 3 == GPU_SCOPE)
LEAST_CREDIT = 8


class _Covered(Struct):
    """The lanes of one warp that have a newer access of one kind in a list."""

    key: int
    lanes: int
    time: int


@inline
def has_cells(launch: Launch, region: Region, site: int) -> bool:
    shift = site >> SIZE_SHIFT & 7
    return (region.cells and region.shift <= shift) or refine(launch, region, shift)


@inline
def stamp(warp: Warp, region: Region, site: int) -> int:
    """A site's word for this warp. In a lone block's shared memory, every scope takes in all."""
    if region.is_shared and scope_of(site) and warp.launch.cluster_size == 1:
        site |= GPU_SCOPE << ROLE_SHIFT + SCOPE_SHIFT
    return site | warp.index


@inline
def access_node(launch: Launch, block: Block, time: int, site: int, lanes: int) -> int:
    return node(launch, time | block.number << 32, lanes | site << 32) << NODE_SHIFT


@inline
def rotation(site: int, lane: int, offset: int) -> int:
    return (lane - (offset >> (site >> SIZE_SHIFT & 7)) & 31) << 2


@inline
def _is_behind(warp: Warp, lane: int, cell: int, offset: int) -> bool:
    """The two commonest orders: a barrier, and one thread's own."""
    access = access_of(warp.launch, cell)
    return access.block == warp.block.number and (
        access.time < warp.block.synced
        or (
            access.site & (PENDING | 31) == warp.index
            and lanes_at(access, cell, offset) == 1 << lane
        )
    )


def _unordered_pair(warp: Warp, lanes: int, cell: int, offset: int, is_volatile: bool) -> int:
    """0 if the earlier access precedes all of `lanes`; else 1 + a lane * 32 + an earlier lane."""
    launch = warp.launch
    access = access_of(launch, cell)
    if access.block == warp.block.number and access.time < warp.block.synced:
        return 0
    for lane in set_bits(lanes):
        earlier = unordered(warp, lane, access, lanes_at(access, cell, offset))
        if is_volatile:
            # These are strong, so they need no acquire: only a reason to come in this order.
            for step in range(GPU_SCOPE):
                observed = warp.observed[scoped(BLOCK_SCOPE + step, lane)]
                earlier = unknown(launch, observed, access, earlier)
        if earlier:
            return 1 + lane * LANES + trailing_zeros(earlier)
    return 0


@rare
def report_conflict(
    warp: Warp, kind: int, site: int, earlier: ShadowAccess, pair: int, offset: int
) -> None:
    launch, lane = warp.launch, pair - 1 >> 5
    other = earlier.block << 10 | (earlier.site & 31) << 5 | pair - 1 & 31
    address = launch.addresses[lane] + offset - launch.offsets[lane]
    report_pair(launch, kind, site, thread_of(warp, lane), earlier.site, other, address)


def link(launch: Launch, first: int, rest: int, releases: int, credit: int) -> int:
    summary = roles_of(launch, first) | roles_of(launch, rest) | min(credit, 0xFFFF) << 16
    return node(launch, first | rest << 32, releases | summary << 32) << NODE_SHIFT | LIST


@rare
def _compacted(launch: Launch, block: Block, region: Region, others: int, offset: int) -> int:
    length, rest = 0, others
    while rest:
        length, rest = length + 1, rest_of(launch, rest)
    slots = 2 << 64 - leading_zeros(length)
    table = Array[_Covered].at(calloc(slots * _Covered.BYTES + length * 8, 1))
    kept = Array[int].at(table.address + slots * _Covered.BYTES)
    count, final_kinds, recent_kinds, rest = 0, 0, 0, others
    while rest:
        cell, rest = first_of(launch, rest), rest_of(launch, rest)
        access = access_of(launch, cell)
        kind, lanes = 1 << ((access.site & KIND_BITS) >> ROLE_SHIFT), lanes_at(access, cell, offset)
        if launch.horizons[access.block] and final_kinds & kind:
            continue
        if access.block == block.number:
            is_replaced = region.is_settled_by_barriers or recent_kinds & kind
            if access.time < block.synced and is_replaced:
                continue
            if access.time >= block.synced and not access.site & OBSERVES:
                recent_kinds |= kind
        key = 1 + (access.block << 40 | access.site & (KIND_BITS | 31))
        key ^= access.lanes << 11 if access.time >= OPERATION_TIME else 0
        covered = table[key * 0x9E3779B97F4A7C15 >> 32 & slots - 1]
        if covered.key != key:
            covered.key, covered.lanes, covered.time = key, 0, access.time
        if lanes & ~covered.lanes or access.time > covered.time:
            covered.lanes, covered.time = covered.lanes | lanes, min(covered.time, access.time)
            final_kinds |= kind if is_final(launch, access) else 0
            kept[count], count = cell, count + 1
    for taken in range(count):
        credit = max(LEAST_CREDIT, count)
        rest = link(launch, kept[count - 1 - taken], rest, releases_of(launch, others), credit)
    free(table.address)
    return rest


def push(
    launch: Launch, block: Block, region: Region, index: int, cell: int, releases: int
) -> None:
    others, own, offset = others_in(region, index), access_of(launch, cell), index << region.shift
    if others:
        first, rest = first_of(launch, others), rest_of(launch, others)
        head = access_of(launch, first)
        is_settled = head.block == block.number and head.time < block.synced
        if is_settled and region.is_settled_by_barriers:
            others = 0
        elif (head.site ^ own.site) & KIND_BITS:
            pass
        elif is_final(launch, head):
            if not own.site & OBSERVES and releases == releases_of(launch, others):
                return
            second = access_of(launch, first_of(launch, rest))
            if rest and not (second.site ^ own.site) & KIND_BITS and is_final(launch, second):
                others = rest
        elif (is_settled and not own.site & OBSERVES) or (
            head.block == own.block
            and head.site & 31 == own.site & 31
            and head.time <= own.time
            and (own.time < OPERATION_TIME or head.lanes == own.lanes)
            and not lanes_at(head, first, offset) & ~lanes_at(own, cell, offset)
        ):
            others = rest
    if others or releases:
        credit = link_of(launch, others).summary >> 16 if others & LIST else LEAST_CREDIT
        cell = link(launch, cell, others, releases, max(credit - 1, 0))
        if credit <= 1:
            cell = _compacted(launch, block, region, cell, offset)
    set_others(region, index, cell)


def _knows_value(warp: Warp, lanes: int, others: int, offset: int) -> bool:
    """Whether each lane's read follows one of several writes of the same value."""
    while lanes and roles_of(warp.launch, others) & _SAME_VALUE_WRITES:
        cell, others = first_of(warp.launch, others), rest_of(warp.launch, others)
        if role_of(access_of(warp.launch, cell)) == WRITES:
            lanes = _unordered_lanes(warp, lanes, cell, offset)
    return not lanes


def _unordered_lanes(warp: Warp, lanes: int, cell: int, offset: int) -> int:
    for lane in set_bits(lanes):
        if not _unordered_pair(warp, 1 << lane, cell, offset, False):
            lanes &= ~(1 << lane)
    return lanes


def _check_others(warp: Warp, region: Region, index: int, lanes: int, site: int) -> None:
    launch, role, offset = warp.launch, site >> ROLE_SHIFT & 15, index << region.shift
    rivals = 0xFFFF if role & WRITES else _STRONG_WRITES
    if scope_of(site) == GPU_SCOPE:
        # Between volatile accesses PTX sees no race, but data read too early is just as wrong.
        rivals = rivals & ~_GPU_WIDE | (1 << (role ^ WRITES) if role & VOLATILE else 0)
    others = others_in(region, index)
    while roles_of(launch, others) & rivals:
        cell, others = first_of(launch, others), rest_of(launch, others)
        access = access_of(launch, cell)
        is_near = access.block == warp.block.number
        if is_near and region.is_settled_by_barriers and access.time < warp.block.synced:
            return
        if min(scope_of(site), scope_of(access.site)) == CLUSTER_SCOPE:
            is_near = (
                access.block // launch.cluster_size == warp.block.number // launch.cluster_size
            )
        is_volatile = role ^ role_of(access) == WRITES and role & VOLATILE != 0
        is_rival = rivals >> role_of(access) & 1 and (
            is_volatile or not (is_near and scope_of(site) and scope_of(access.site))
        )
        if is_rival or access.site & OBSERVES:
            pair = _unordered_pair(warp, lanes, cell, offset, is_volatile)
            if pair and is_rival:
                report_conflict(warp, RACE, site, access, pair, offset)
                return
            if not pair and access.site & OBSERVES:
                # It read what the older strong writes left, so they precede it.
                rivals &= ~_STRONG_WRITES


def check(warp: Warp, op: NativeOp, index: int, lanes: int, cell: int, is_same: bool) -> None:
    """Checks an access against one cell of the region at hand, and notes it there."""
    launch, region = warp.launch, warp.launch.region
    site, offset = access_of(launch, cell).site, index << region.shift
    role, others, writer = site >> ROLE_SHIFT & 15, others_in(region, index), region.cells[index]
    roles = roles_of(launch, others)
    if writer & WRITER:
        # A volatile read goes past the cache, so it sees what was released before a flag it saw.
        earlier, is_fresh = access_of(launch, writer), role & (VOLATILE | WRITES) == VOLATILE
        pair = _unordered_pair(warp, lanes, writer, offset, is_fresh)
        is_blind = role == WRITES and role_of(earlier) == WRITES and not roles & _STRONG_WRITES
        if is_same and is_blind and (pair or roles & _SAME_VALUE_WRITES):
            if pair:
                report_conflict(warp, SAME_VALUE, site, earlier, pair, offset)
            push(launch, warp.block, region, index, cell, 0)
            return
        if pair and (
            role & WRITES
            or not _knows_value(warp, _unordered_lanes(warp, lanes, writer, offset), others, offset)
        ):
            report_conflict(warp, RACE, site, earlier, pair, offset)
        elif op.flags & NONCOHERENT:
            written_by = lanes_at(earlier, writer, offset)
            is_own_warp = earlier.block == warp.block.number and earlier.site & 31 == warp.index
            strangers = lanes & ~written_by if is_own_warp else lanes
            if strangers:
                pair = 1 + trailing_zeros(strangers) * LANES + trailing_zeros(written_by)
                report_conflict(warp, STALE_CACHE, site, earlier, pair, offset)
    if others:
        _check_others(warp, region, index, lanes, site)
    if role != WRITES:
        push(launch, warp.block, region, index, cell, releases_of(launch, others))
        return
    if others and not site & PENDING:
        head = access_of(launch, first_of(launch, others))
        clock = warp.clocks[trailing_zeros(lanes)]
        is_settled = head.time < warp.block.synced or covers(launch, clock, head)
        if head.block != warp.block.number or not is_settled:
            # The reads are forgotten now, so no later write may pass as one of the same value.
            site |= UPDATE << ROLE_SHIFT
            cell = access_node(launch, warp.block, warp.time, site, 1) | cell & 127
    region.cells[index] = cell | WRITER


def set_releases(launch: Launch, region: Region, offset: int, releases: int) -> None:
    """For the strong write that was just noted."""
    index = offset >> region.shift
    others = others_in(region, index)
    if releases != releases_of(launch, others):
        credit = link_of(launch, others).summary >> 16 if others & LIST else LEAST_CREDIT
        first, rest = first_of(launch, others), rest_of(launch, others)
        set_others(region, index, link(launch, first, rest, releases, credit))


def note_reads(warp: Warp, op: NativeOp, lanes: int, size: int) -> None:
    launch, region = warp.launch, warp.launch.region
    site = stamp(warp, region, op.site)
    if not has_cells(launch, region, site):
        return
    single = access_node(launch, warp.block, warp.time, site, 1)
    while lanes:
        lane = trailing_zeros(lanes)
        offset = launch.offsets[lane]
        group = equal64(launch.offsets.address, offset) & lanes
        lanes &= ~group
        cell = single
        if group != 1 << lane:
            cell = access_node(launch, warp.block, warp.time, site, group >> lane)
        cell |= rotation(site, lane, offset)
        store8(region.pages + (offset >> PAGE_SHIFT), 1)
        for index in range(offset >> region.shift, offset + size >> region.shift):
            old = region.cells[index]
            if not old:
                region.cells[index] = cell
            elif (
                old & 3 == WRITER
                and group == 1 << lane
                and not op.flags & ~(NEEDS_ALL_BYTES | CARRIES_FLAGS)
                and _is_behind(warp, lane, old, offset)
            ):
                region.cells[index], region.readers[index] = old | BOTH, cell
            else:
                check(warp, op, index, group, cell, False)


@inline
def _is_each_behind(warp: Warp, cell: int, site: int, offset: int) -> bool:
    """For a cell that is the same under a whole coalesced access, which starts at `offset`."""
    access = access_of(warp.launch, cell)
    is_alike = access.time < warp.block.synced or (access.site ^ site) >> SIZE_SHIFT & 7 == 0
    return is_alike and _is_behind(warp, 0, cell, offset)


@inline
def _are_equal(cells: int, count: int, cell: int) -> bool:
    equal = ALL_LANES
    for part in range(count):
        equal &= equal32(cells + 4 * LANES * part, cell)
    return equal == ALL_LANES


def note_coalesced(warp: Warp, op: NativeOp, size: int) -> bool:
    """Notes a weak access of 32 elements in a row, if all their cells plainly allow it."""
    launch, region, site = warp.launch, warp.launch.region, op.site | warp.index
    if scope_of(site) or not has_cells(launch, region, site):
        return False
    offset, count = launch.offsets[0], size >> region.shift
    index = offset >> region.shift
    cells, readers = region.cells.address + 4 * index, region.readers.address + 4 * index
    old, other = region.cells[index], others_in(region, index)
    if other & LIST or not _are_equal(cells, count, old):
        return False
    if old & WRITER and (op.flags & NONCOHERENT or not _is_each_behind(warp, old, site, offset)):
        return False
    writes = site >> ROLE_SHIFT & WRITES
    if other:
        if role_of(access_of(launch, other)) or not _is_each_behind(warp, other, site, offset):
            return False
        if old & WRITER and not _are_equal(readers, count, other):
            return False
        if writes and access_of(launch, other).time >= warp.block.synced:
            site |= UPDATE << ROLE_SHIFT
    cell = access_node(launch, warp.block, warp.time, site, 1) | rotation(site, 0, offset)
    for part in range(count):
        if old & WRITER and not writes:
            put32(readers + 4 * LANES * part, ALL_LANES, cell)
        new = cell | WRITER if writes else old | BOTH if old & WRITER else cell
        put32(cells + 4 * LANES * part, ALL_LANES, new)
    store8(region.pages + (offset >> PAGE_SHIFT), 1)
    store8(region.pages + (offset + LANES * size - 1 >> PAGE_SHIFT), 1)
    return True


@inline
def is_first_or_behind(warp: Warp, lane: int, old: int, offset: int) -> bool:
    """Whether a weak write may just take the cell."""
    return not old or (old & 3 == WRITER and _is_behind(warp, lane, old, offset))


@inline
def pages_within(launch: Launch, bounds: int, size: int) -> int:
    last = (bounds >> 32) + size - 1 >> launch.page_shift
    return (2 << last) - (1 << ((bounds & 0xFFFFFFFF) >> launch.page_shift))


@inline
def pages_touched(launch: Launch, lanes: int, size: int, copy: int) -> int:
    return pages_within(launch, narrow_and_bound(copy, launch.offsets.address, lanes), size)


@inline
def log_read(warp: Warp, op: NativeOp, lanes: int, size: int, pages: int) -> None:
    """Its offsets are in the log's next entry already."""
    block = warp.block
    read = block.log[block.logged]
    read.pages, read.time, read.lanes, read.size = pages, warp.time, lanes, size
    read.site = stamp(warp, block.shared, op.site)
    block.logged, block.logged_pages = block.logged + 1, block.logged_pages | pages


@rare
def replay(launch: Launch, block: Block, pages: int) -> None:
    """Moves the logged reads of some pages into the cells. They conflicted with nothing."""
    region, kept, block.logged_pages = block.shared, 0, 0
    for number in range(block.logged):
        read = block.log[number]
        if not read.pages & pages:
            if kept != number:
                copy(block.log[kept].address, read.address, LoggedRead.BYTES)
            kept, block.logged_pages = kept + 1, block.logged_pages | read.pages
            continue
        lanes = read.lanes if has_cells(launch, region, read.site) else 0
        while lanes:
            lane = trailing_zeros(lanes)
            offset = read.offsets[lane]
            group = equal32(read.offsets.address, offset) & lanes
            lanes &= ~group
            cell = access_node(launch, block, read.time, read.site, group >> lane)
            store8(region.pages + (offset >> PAGE_SHIFT), 1)
            for index in range(offset >> region.shift, offset + read.size >> region.shift):
                push(launch, block, region, index, cell | rotation(read.site, lane, offset), 0)
    block.logged = kept


@inline
def note_shared_reads(warp: Warp, op: NativeOp, lanes: int, size: int) -> None:
    """Where nothing was written since the barrier, a read is only logged."""
    launch, block = warp.launch, warp.block
    if block.logged == LOG_LENGTH:
        replay(launch, block, -1)
    pages = pages_touched(launch, lanes, size, block.log[block.logged].offsets.address)
    if pages & block.written_pages:
        note_reads(warp, op, lanes, size)
    else:
        log_read(warp, op, lanes, size, pages)


def before_shared_writes(warp: Warp, lanes: int, size: int) -> None:
    launch, block = warp.launch, warp.block
    pages, extent = pages_touched(launch, lanes, size, launch.narrowed.address), launch.extent
    for lane in set_bits(lanes if extent.bit else 0):
        for byte in range(size):
            names = launch.writers + launch.offsets[lane] + byte
            extent.overlaps |= load8(names)
            store8(names, load8(names) | extent.bit)
    if pages & block.logged_pages:
        replay(launch, block, pages)
    block.written_pages |= pages
