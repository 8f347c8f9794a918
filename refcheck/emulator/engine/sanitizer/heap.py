"""Shadow memory: a cell for each element, and the garbage-collected nodes that cells name.

A cell has 32 bits: a node's number, a rotation and a kind. The node describes what a whole warp
did, and the rotation says which of its lanes was at this address. So a coalesced access leaves one
node, and the same cell at every element.

| Kind   | The cell in `cells`                       | The one in `readers`     |
| ------ | ----------------------------------------- | ------------------------ |
| SINGLE | the one access so far, not a weak write   |                          |
| LIST   | a list of such accesses, the newest first |                          |
| WRITER | the last weak write                       |                          |
| BOTH   | the last weak write                       | a SINGLE or a LIST since |
"""

from refcheck.emulator.engine.state import (
    BARRIERS,
    CHECKED_MATRICES,
    LANE_CLOCKS,
    LANES,
    OBSERVES,
    OPERATION_TIME,
    OUT_OF_MEMORY,
    PENDING,
    ROLE_SHIFT,
    SIZE_SHIFT,
    CheckedMatrix,
    Launch,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import rotated
from refcheck.emulator.native.dialect import (
    Array,
    Struct,
    calloc,
    fill,
    free,
    inline,
    load8,
    rare,
    store8,
    u32,
)

SINGLE, LIST, WRITER, BOTH = range(4)
NODE_SHIFT = 7
NODE_BYTES = 16
MAX_NODES = 2**25
CACHE_SIZE = 2**9
PAGE_SHIFT = 12
# A warp's turn may make this many nodes before the scheduler can collect, or give up.
_RESERVE = 2**22
LEAST_GARBAGE = 2**17
# Accesses that agree in these conflict with the same others.
KIND_BITS = 15 << ROLE_SHIFT | OBSERVES | PENDING


class ShadowAccess(Struct):
    time: u32
    block: u32
    # Of an operation in the async proxy: the one lane that issued it, and above that its actor.
    lanes: u32
    site: u32


class Link(Struct):
    first: u32
    rest: u32
    # What the newest strong write here releases.
    releases: u32
    # A bit for each role in the list; above, the pushes left before it is compacted.
    summary: u32


class Clock(Struct):
    """A node of a Patricia trie. The key's lowest set bit splits it; in a leaf that is bit 0."""

    key: int
    left_or_time: u32
    right: u32


class Release(Struct):
    # Who may acquire it: the number of a scope's first block, and in the low bits the scope.
    audience: int
    clock: u32
    next: u32


@inline
def at(launch: Launch, number: int) -> int:
    return launch.nodes + number * NODE_BYTES


@inline
def access_of(launch: Launch, cell: int) -> ShadowAccess:
    return ShadowAccess.at(at(launch, cell >> NODE_SHIFT))


@inline
def link_of(launch: Launch, cell: int) -> Link:
    return Link.at(at(launch, cell >> NODE_SHIFT))


@inline
def role_of(access: ShadowAccess) -> int:
    return access.site >> ROLE_SHIFT & 15


@inline
def lanes_at(access: ShadowAccess, cell: int, offset: int) -> int:
    if access.time >= OPERATION_TIME:
        return 1 << (access.lanes & 31)
    return rotated(access.lanes, (offset >> (access.site >> SIZE_SHIFT & 7)) + (cell >> 2))


@inline
def first_of(launch: Launch, cell: int) -> int:
    return link_of(launch, cell).first if cell & LIST else cell


@inline
def rest_of(launch: Launch, cell: int) -> int:
    return link_of(launch, cell).rest if cell & LIST else 0


@inline
def releases_of(launch: Launch, cell: int) -> int:
    return link_of(launch, cell).releases if cell & LIST else 0


@inline
def roles_of(launch: Launch, cell: int) -> int:
    if cell & LIST:
        return link_of(launch, cell).summary & 0xFFFF
    return 1 << role_of(access_of(launch, cell)) if cell else 0


@inline
def others_in(region: Region, index: int) -> int:
    cell = region.cells[index]
    return region.readers[index] if cell & 3 == BOTH else 0 if cell & WRITER else cell


@inline
def set_others(region: Region, index: int, others: int) -> None:
    if region.cells[index] & WRITER:
        region.cells[index] |= BOTH
        region.readers[index] = others
    else:
        region.cells[index] = others


@inline
def is_final(launch: Launch, access: ShadowAccess) -> bool:
    """Its block has ended and never released it, so nothing that comes can be ordered after it."""
    horizon = launch.horizons[access.block]
    if access.time >= OPERATION_TIME:
        return horizon != 0 and not launch.has_communicated
    return horizon != 0 and access.time + 1 >= horizon


def node(launch: Launch, first: int, second: int) -> int:
    """The number of a node with these two words. Nodes never change, so equal ones are shared."""
    slot = (first * 0x9E3779B97F4A7C15 + second) * 0xD6E8FEB86659FD93 >> 40 & CACHE_SIZE - 1
    number = launch.node_cache[slot]
    words = Array[int].at(at(launch, number))
    if number and words[0] == first and words[1] == second:
        return number
    number = launch.free_node
    if number:
        launch.free_node = Array[int].at(at(launch, number))[0]
    else:
        launch.node_count += 1
        number = launch.node_count
    launch.until_collection -= 1
    words = Array[int].at(at(launch, number))
    words[0], words[1], launch.node_cache[slot] = first, second, number
    return number


def pages_of(region: Region) -> int:
    return (region.size + 64 >> PAGE_SHIFT) + 1


@rare
def refine(launch: Launch, region: Region, shift: int) -> bool:
    """Gives a region cells of `2**shift` bytes. Pages that nothing touches take no memory."""
    count = pages_of(region) << PAGE_SHIFT - shift
    cells = Array[u32].at(calloc(2 * count, 4))
    if not cells:
        launch.stop = OUT_OF_MEMORY
        return False
    readers = Array[u32].at(cells.address + 4 * count)
    if region.cells:
        for page in range(pages_of(region)):
            if load8(region.pages + page):
                for index in range(page << PAGE_SHIFT - shift, page + 1 << PAGE_SHIFT - shift):
                    cells[index] = region.cells[index >> region.shift - shift]
                    if cells[index] & 3 == BOTH:
                        readers[index] = region.readers[index >> region.shift - shift]
        free(region.cells.address)
    else:
        region.pages = calloc(pages_of(region), 1)
        region.next_shadowed, launch.shadowed = launch.shadowed, region
    region.cells, region.readers, region.shift = cells, readers, shift
    return True


def clear_cells(region: Region) -> None:
    if region.cells:
        fill(region.cells.address, 0, (region.size + 31 >> region.shift) * 4)


def _is_marked(launch: Launch, number: int) -> bool:
    was_marked = not number or load8(launch.node_marks + number)
    store8(launch.node_marks + number, 1)
    return was_marked != 0


def _mark_clock(launch: Launch, number: int) -> None:
    if not _is_marked(launch, number):
        clock = Clock.at(at(launch, number))
        if not clock.key & 1:
            _mark_clock(launch, clock.left_or_time)
            _mark_clock(launch, clock.right)


def _mark_cell(launch: Launch, cell: int) -> None:
    while not _is_marked(launch, cell >> NODE_SHIFT) and cell & 3 == LIST:
        link = link_of(launch, cell)
        _is_marked(launch, link.first >> NODE_SHIFT)
        number, cell = link.releases, link.rest
        while not _is_marked(launch, number):
            _mark_clock(launch, Release.at(at(launch, number)).clock)
            number = Release.at(at(launch, number)).next


def _mark_region(launch: Launch, region: Region) -> None:
    per_page, last, last_others = 1 << PAGE_SHIFT - region.shift, 0, 0
    for page in range(pages_of(region)):
        if not load8(region.pages + page):
            continue
        launch.cell_count += per_page
        for index in range(page * per_page, (page + 1) * per_page):
            others = others_in(region, index)
            if (
                not others & LIST
                and (region.cells[index] ^ last | others ^ last_others) >> NODE_SHIFT == 0
            ):
                continue
            last, last_others = region.cells[index], others
            if others & LIST and not releases_of(launch, others):
                first = first_of(launch, others)
                is_uniform = roles_of(launch, others) == roles_of(launch, first)
                if is_uniform and is_final(launch, access_of(launch, first)):
                    # Whatever conflicts with the rest conflicts with this one.
                    others = first
                    set_others(region, index, first)
            _mark_cell(launch, others)
            if region.cells[index] & WRITER:
                _is_marked(launch, region.cells[index] >> NODE_SHIFT)


@rare
def collect(launch: Launch) -> None:
    """Only between turns, when every live node is reachable."""
    launch.cell_count, region, block = 0, launch.shadowed, launch.resident
    while region:
        _mark_region(launch, region)
        region = region.next_shadowed
    while block:
        phases = block.phases
        while phases:
            _mark_clock(launch, phases.gathering)
            _mark_clock(launch, phases.completed)
            phases = phases.next
        _mark_clock(launch, block.cluster_gathering)
        _mark_clock(launch, block.cluster_completed)
        _mark_clock(launch, block.last_clock)
        for number in range(BARRIERS):
            _mark_clock(launch, block.barriers[number].clock)
        for number in range((launch.threads + LANES - 1) // LANES):
            warp = Warp.at(block.warps[number])
            for index in range(LANE_CLOCKS * LANES):
                _mark_clock(launch, warp.clocks[index])
            for index in range(warp.pending_count):
                _is_marked(launch, warp.pending[index].node)
        block = block.next
    live, launch.free_node = 0, 0
    for below_top in range(launch.node_count):
        number = launch.node_count - below_top
        if load8(launch.node_marks + number):
            live += 1
        else:
            Array[int].at(at(launch, number))[0], launch.free_node = launch.free_node, number
    fill(launch.node_marks, 0, launch.node_count + 1)
    fill(launch.node_cache.address, 0, 4 * CACHE_SIZE)
    fill(launch.checked_matrices.address, 0, CHECKED_MATRICES * CheckedMatrix.BYTES)
    room = MAX_NODES - _RESERVE - live
    launch.until_collection = min(room, max(LEAST_GARBAGE, live + launch.cell_count // 16))
    if room < _RESERVE:
        launch.stop = OUT_OF_MEMORY


def free_shadows(launch: Launch) -> None:
    while launch.shadowed:
        free(launch.shadowed.cells.address)
        free(launch.shadowed.pages)
        launch.shadowed = launch.shadowed.next_shadowed


def overlap(launch: Launch, other: Launch) -> bool:
    """Whether two workers touched a byte that one of them wrote. Neither has used an atomic."""
    for number in range(min(launch.region_count, other.region_count)):
        a, b = launch.regions[number], other.regions[number]
        if not a.cells or not b.cells:
            continue
        shift = min(a.shift, b.shift)
        for page in range(pages_of(a)):
            if load8(a.pages + page) and load8(b.pages + page):
                for index in range(page << PAGE_SHIFT - shift, page + 1 << PAGE_SHIFT - shift):
                    x, y = a.cells[index >> a.shift - shift], b.cells[index >> b.shift - shift]
                    if x and y and (x | y) & WRITER:
                        return True
    return False
