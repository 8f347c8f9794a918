"""Finds the array of each address, and checks bounds, alignment and unwritten bytes."""

from refcheck.emulator.engine.faults import crash, report, report_at, report_subscript, stop
from refcheck.emulator.engine.state import (
    ALL_LANES,
    BAD_RANK,
    CRASHED,
    FIRST_GLOBAL_TAG,
    LANES,
    LOCAL_ARRAY_SHIFT,
    LOCAL_TAG,
    LOCAL_WINDOW,
    MAX_CLUSTER,
    MAX_LOCAL_ARRAYS,
    MAX_SHARED_ARRAYS,
    MISALIGNED,
    NEEDS_ALL_BYTES,
    OUT_OF_BOUNDS,
    RESERVED_SHARED_BYTES,
    SHARED_ARRAY_SHIFT,
    SHARED_TAG,
    SHARED_WINDOW,
    STRAY_SHIFT,
    STRAY_SLOTS,
    STRAY_ZONE,
    TAG_SHIFT,
    UNWRITTEN_READ,
    Block,
    Launch,
    MemoryOp,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import (
    displace,
    is_run,
    window32,
    window64,
    within,
)
from refcheck.emulator.memory import GAP, UNWRITTEN
from refcheck.emulator.native.dialect import (
    below,
    compare_bytes,
    inline,
    load8,
    load16,
    load32,
    load64,
    rare,
    set_bits,
    store8,
    store16,
    store32,
    store64,
    trailing_zeros,
)

_ALL_WRITTEN = 0x0101010101010101


@inline
def fetch(address: int, size: int) -> int:
    """Up to 8 bytes."""
    if size == 4:
        return load32(address)
    return load16(address) if size == 2 else load8(address) if size == 1 else load64(address)


@inline
def deposit(address: int, size: int, value: int) -> None:
    if size == 4:
        store32(address, value)
    elif size == 2:
        store16(address, value)
    elif size == 1:
        store8(address, value)
    else:
        store64(address, value)


@inline
def is_all_written(marks: int, size: int) -> bool:
    if size < 8:
        return fetch(marks, size) == _ALL_WRITTEN >> 64 - 8 * size
    return size <= 16 and load64(marks) & load64(marks + size - 8) == _ALL_WRITTEN


@inline
def mark_written(marks: int, size: int) -> None:
    deposit(marks, size, _ALL_WRITTEN)
    for word in range(1, size >> 3):
        store64(marks + 8 * word, _ALL_WRITTEN)


@inline
def form_addresses(warp: Warp, op: MemoryOp) -> None:
    addresses, base = warp.launch.addresses.address, warp.address + op.base
    if op.base_bytes == 4:
        window32(addresses, base, op.displacement, op.window)
    elif op.window:
        window64(addresses, base, op.displacement, op.window)
    else:
        displace(addresses, base, op.displacement)


@rare
def _host_region(launch: Launch, address: int) -> Region:
    """For a pointer that the host put into an array or a number."""
    for number in range(launch.region_count):
        region = launch.regions[number]
        if below(address - region.host - (region.start & 31), region.size):
            return region
    return Region.at(0)


@rare
def has_bad_rank(warp: Warp, site: int, lane: int, address: int) -> bool:
    number = _shared_array(address)
    rank = warp.block.rank ^ number // MAX_SHARED_ARRAYS
    is_mapped = warp.launch.maps_ranks and below(number, MAX_SHARED_ARRAYS * MAX_CLUSTER)
    if is_mapped and rank >= warp.launch.cluster_size:
        report_at(warp, site, lane, BAD_RANK, rank)
        stop(warp, CRASHED)
        return True
    return False


@rare
def _refuse(warp: Warp, op: MemoryOp, lane: int) -> None:
    address = warp.launch.addresses[lane]
    slot = address - STRAY_ZONE + (1 << STRAY_SHIFT - 1) >> STRAY_SHIFT
    if below(slot, STRAY_SLOTS):
        subscript = warp.launch.strays[slot << 10 | warp.index * LANES + lane]
        if subscript.rank:
            report_subscript(warp, op, lane, OUT_OF_BOUNDS, subscript)
            return
    if has_bad_rank(warp, op.site, lane, address):
        return
    if address & op.size - 1:
        crash(warp, op, lane, MISALIGNED, address)
    else:
        report(warp, op, lane, OUT_OF_BOUNDS, address)


@inline
def _shared_array(address: int) -> int:
    """Its number, with the bits for the rank above."""
    return address - SHARED_WINDOW + (1 << SHARED_ARRAY_SHIFT - 2) >> SHARED_ARRAY_SHIFT


@inline
def locate(warp: Warp, address: int) -> None:
    """Sets the launch's array, and its `region`, which is null for local memory."""
    launch, start, size, bias = warp.launch, 0, 0, 0
    tag = address >> TAG_SHIFT
    if tag == SHARED_TAG:
        number, owner = _shared_array(address), warp.block
        rank = owner.rank ^ number // MAX_SHARED_ARRAYS
        if below(number, MAX_SHARED_ARRAYS * MAX_CLUSTER) and rank < launch.cluster_size:
            extent = launch.shared_arrays[number % MAX_SHARED_ARRAYS]
            launch.extent, owner = extent, Block.at(owner.cluster.members[rank])
            start = SHARED_WINDOW + (number << SHARED_ARRAY_SHIFT) + extent.offset
            size, bias = extent.size, extent.offset - RESERVED_SHARED_BYTES
        launch.region = owner.shared
    elif tag == LOCAL_TAG:
        number = address - LOCAL_WINDOW + (1 << LOCAL_ARRAY_SHIFT - 2) >> LOCAL_ARRAY_SHIFT
        if below(number, MAX_LOCAL_ARRAYS):
            extent = launch.local_arrays[number]
            start = LOCAL_WINDOW + (number << LOCAL_ARRAY_SHIFT) + extent.offset
            size, bias = extent.size, extent.offset
        launch.region = Region.at(0)
    else:
        is_tagged = below(tag - FIRST_GLOBAL_TAG, launch.region_count)
        region = (
            launch.regions[tag - FIRST_GLOBAL_TAG] if is_tagged else _host_region(launch, address)
        )
        if region:
            size, bias = region.size, region.start & 31
            start = region.start if is_tagged else region.host + bias
        launch.region = region
    launch.array_start, launch.array_size, launch.array_offset = start, size, bias


def claim(warp: Warp, op: MemoryOp, lanes: int) -> int:
    """The lanes that lie well inside the lowest one's array; none if that one does not.

    Sets the launch's `offsets` in the region.
    """
    launch, lane, inside = warp.launch, trailing_zeros(lanes), 0
    locate(warp, launch.addresses[lane])
    if launch.array_size >= op.size:
        inside = lanes & within(
            launch.offsets.address,
            launch.addresses.address,
            launch.array_start,
            launch.array_size - op.size,
            op.size - 1,
            launch.array_offset,
        )
    if inside >> lane & 1:
        return inside
    _refuse(warp, op, lane)
    return 0


@inline
def _is_original(region: Region, offset: int, size: int) -> bool:
    """Where the host may have written unmarked bytes, whether it has not."""
    return (
        not region.original
        or not compare_bytes(region.original + offset, region.host + offset, size) << 32
    )


def is_blank(region: Region, offset: int, size: int) -> bool:
    for byte in range(size):
        if load8(region.marks + offset + byte) != UNWRITTEN:
            return False
    return _is_original(region, offset, size)


@rare
def check_marks(warp: Warp, op: MemoryOp, lane: int, marks: int, reads: bool) -> bool:
    """For bytes that are not all written. False if some belong to no array."""
    launch, region = warp.launch, warp.launch.region
    for byte in range(op.size):
        if load8(marks + byte) == GAP:
            report(warp, op, lane, OUT_OF_BOUNDS, launch.addresses[lane] + byte)
            return False
    for element in set_bits(op.checked if reads else 0):
        start = element * op.element_bytes
        offset = launch.offsets[lane] + start
        # In PTX a part is enough: the rest may be padding, or a neighbour that is loaded and
        # dropped.
        blank = 0
        for byte in range(op.element_bytes):
            blank += load8(marks + start + byte) == UNWRITTEN
        is_partly = blank and blank < op.element_bytes and op.flags & NEEDS_ALL_BYTES
        if is_partly or (
            blank == op.element_bytes
            and (not region or _is_original(region, offset, op.element_bytes))
        ):
            report(warp, op, lane, UNWRITTEN_READ, launch.addresses[lane] + start)
            break
    return True


def readable(warp: Warp, op: MemoryOp, lanes: int) -> int:
    """Checks the marks of the region at hand."""
    launch, marks = warp.launch, warp.launch.region.marks
    for lane in set_bits(lanes):
        own = marks + launch.offsets[lane]
        if not is_all_written(own, op.size) and not check_marks(warp, op, lane, own, True):
            lanes &= ~(1 << lane)
    return lanes


@inline
def is_coalesced(launch: Launch, lanes: int, size: int) -> bool:
    return lanes == ALL_LANES and is_run(launch.offsets.address, launch.offsets[0], size)


def in_frames(warp: Warp, lanes: int) -> None:
    """Each lane has a stack of its own."""
    for lane in set_bits(lanes):
        warp.launch.offsets[lane] += lane * warp.launch.local_bytes


@inline
def has_room(warp: Warp, op: MemoryOp, lane: int, reads: bool) -> bool:
    """Marks a lane's bytes as written, unless some are in a gap."""
    region = warp.launch.region
    if not region.marks:
        return True
    marks = region.marks + warp.launch.offsets[lane]
    is_doubtful = reads or op.size > 8 or fetch(marks, op.size) & GAP * _ALL_WRITTEN
    is_doubtful = is_doubtful and not is_all_written(marks, op.size)
    if is_doubtful and not check_marks(warp, op, lane, marks, reads):
        return False
    mark_written(marks, op.size)
    return True
