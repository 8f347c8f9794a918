"""The copy engine: runs of bytes and boxes of tensors, copied or reduced into their targets.

A copy ends with a phase of an `mbarrier`, or else with a group of the thread that issued it.
"""

from typing import Annotated

from refcheck.emulator.engine.faults import crash, report_at, stop
from refcheck.emulator.engine.runtime.control import set_aside
from refcheck.emulator.engine.runtime.loads import communicate
from refcheck.emulator.engine.runtime.mbarriers import advance, clocks_of
from refcheck.emulator.engine.sanitizer.async_proxy import CHUNK, operation, own_range
from refcheck.emulator.engine.sanitizer.clocks import (
    BULK_READS,
    BULK_WRITES,
    MAP_FENCE_KEYS,
    MAP_FENCES,
    MBARRIERS,
    known_time,
    learn,
    scope_of,
    tick,
)
from refcheck.emulator.engine.sanitizer.heap import WRITER, access_of
from refcheck.emulator.engine.sanitizer.memcheck import locate
from refcheck.emulator.engine.state import (
    ALL_LANES,
    BAD_COPY,
    CONSTANT,
    FIRST_WRITE,
    LANES,
    ONLY_READ,
    UNFENCED_HOST_MAP,
    UNFENCED_MAP,
    NativeOp,
    PlainOp,
    Warp,
)
from refcheck.emulator.engine.vectors import equal32, equal64, executing
from refcheck.emulator.native.dialect import (
    Array,
    below,
    call_with_two,
    copy,
    inline,
    load32,
    load64,
    set_bits,
    shift_signed,
    store16,
    store32,
    trailing_zeros,
)
from refcheck.emulator.tensor_maps import (
    ELEMENT_BYTES,
    ELEMENT_TYPES,
    MAP_BYTES,
    MAX_RANK,
    TensorMap,
)

# What is wrong with a copy.
(
    ODD_SIZE,
    ODD_ADDRESS,
    ODD_BOX_ADDRESS,
    ODD_MAP_ADDRESS,
    ODD_COORDINATE,
    NEGATIVE_COORDINATE,
    NO_BARRIER,
    NO_MAP,
    OTHER_RANK,
    OTHER_BLOCK,
    NO_REDUCTION,
    UNKNOWN_LAYOUT,
) = range(12)
_TYPES = len(ELEMENT_TYPES)
_SIZES = sum(size << 4 * number for number, size in enumerate(ELEMENT_BYTES))
_TF32 = ELEMENT_TYPES.index("tf32")
_BOX_ALIGNMENT, _MAP_ALIGNMENT = 128, 64
# Repeated, it is a NaN of every width.
_NAN = 0x7FF7


class BulkOp(NativeOp):
    """Its site is that of its writes. Its inner operations reduce, each in another type."""

    read_site: int
    # Registers of generic addresses. A tensor's is that of its map.
    target: int
    source: int
    barrier: int
    size: int
    # Of a tensor; 0 for a run of bytes.
    rank: int
    coordinates: Annotated[Array[int], MAX_RANK]
    # The words that `st.async` takes from registers, in place of a source.
    count: int
    words: Annotated[Array[int], 4]
    # Of a run of bytes that is reduced.
    element_type: int
    # For each type, one more than the number of its inner operation.
    reductions: Annotated[Array[int], _TYPES]
    # Their registers: the target and the operand of 32 bits, then of 64.
    staged: Annotated[Array[int], 4]


@inline
def _bytes_of(kind: int) -> int:
    return _SIZES >> 4 * kind & 15


@inline
def _word(warp: Warp, slot: int, lane: int) -> int:
    return load32(warp.address + slot + 4 * lane)


@inline
def _pointer(warp: Warp, slot: int, lane: int) -> int:
    return load64(warp.address + slot + 8 * lane)


def _refused(warp: Warp, op: BulkOp, lane: int, problem: int) -> int:
    crash(warp, op, lane, BAD_COPY, problem)
    return 0


def _deliver(warp: Warp, op: BulkOp, target: int, source: int, size: int, kind: int) -> None:
    """Between addresses of the host."""
    if not scope_of(op.site):
        copy(target, source, size)
        return
    inner, wide, active = (
        NativeOp.at(op.address + BulkOp.BYTES),
        _bytes_of(kind) // 8 * 2,
        warp.active,
    )
    for _ in range(op.reductions[kind] - 1):
        inner = inner.next
    old, given = warp.address + op.staged[wide], warp.address + op.staged[wide + 1]
    warp.active = ALL_LANES
    while size > 0:
        length = min(size, 4 * LANES)
        copy(old, target, length)
        copy(given, source, length)
        call_with_two(inner.handler, warp.address, inner.address)
        copy(target, old, length)
        target, source, size = target + length, source + length, size - length
    warp.active = active


def _copy_run(warp: Warp, op: BulkOp, lane: int, reads: int, writes: int) -> int:
    """Returns its bytes."""
    size, target = _word(warp, op.size, lane), _pointer(warp, op.target, lane)
    source, unit = warp.launch.staged.address, _bytes_of(op.element_type) * (scope_of(op.site) != 0)
    if op.count:
        for n in range(op.count):
            store32(source + 4 * n, _word(warp, op.words[n], lane))
    elif size % CHUNK:
        return _refused(warp, op, lane, ODD_SIZE)
    if not size:
        return 0
    if (target | (0 if op.count else _pointer(warp, op.source, lane))) & min(size, CHUNK) - 1:
        return _refused(warp, op, lane, ODD_ADDRESS)
    room = size
    if not op.count:
        source = _pointer(warp, op.source, lane)
        source = own_range(warp, op, lane, reads, source, size, unit if unit else CHUNK)
        room = warp.launch.owned_bytes
    target = own_range(warp, op, lane, writes, target, size, unit)
    _deliver(warp, op, target, source, min(room, warp.launch.owned_bytes), op.element_type)
    return size


@inline
def _coordinate(warp: Warp, op: BulkOp, lane: int, axis: int) -> int:
    return shift_signed(_word(warp, op.coordinates[axis], lane) << 32, 32)


def _problem_of(warp: Warp, op: BulkOp, lane: int, tensor: TensorMap, box: int) -> int:
    """-1 if there is none."""
    if tensor.rank >= MAX_RANK or tensor.elemtype >= _TYPES or tensor.swizzle_mode > 3:
        return NO_MAP
    for axis in range(tensor.rank + 1):
        if not below(tensor.box_dim[axis] - 1, 256) or not tensor.element_stride[axis]:
            return NO_MAP
    if tensor.rank + 1 != op.rank:
        return OTHER_RANK
    size = _bytes_of(tensor.elemtype)
    row, span = tensor.box_dim[0] * size, CHUNK << tensor.swizzle_mode
    if tensor.interleave_layout or (tensor.swizzle_mode and row != span):
        return UNKNOWN_LAYOUT
    for axis in range(op.rank):
        step = tensor.global_stride[axis - 1] if axis else row | tensor.global_address
        if step & CHUNK - 1:
            return NO_MAP
        if not op.barrier and _coordinate(warp, op, lane, axis) < 0:
            return NEGATIVE_COORDINATE
    if box & _BOX_ALIGNMENT - 1:
        return ODD_BOX_ADDRESS
    if _coordinate(warp, op, lane, 0) * size & CHUNK - 1:
        return ODD_COORDINATE
    return NO_REDUCTION if scope_of(op.site) and not op.reductions[tensor.elemtype] else -1


@inline
def _steps(tensor: TensorMap, axis: int) -> int:
    return (tensor.box_dim[axis] - 1) // tensor.element_stride[axis] + 1


def _row_address(warp: Warp, op: BulkOp, lane: int, tensor: TensorMap, row: int) -> int:
    """Of the tensor's line that a row of the box is in; 0 if that is outside."""
    address = tensor.global_address
    for axis in range(1, op.rank):
        at = (
            _coordinate(warp, op, lane, axis)
            + row % _steps(tensor, axis) * tensor.element_stride[axis]
        )
        if not below(at, tensor.global_dim[axis]):
            return 0
        address, row = address + at * tensor.global_stride[axis - 1], row // _steps(tensor, axis)
    return address


@inline
def _swizzled(tensor: TensorMap, address: int) -> int:
    return address ^ (address >> 7 & (1 << tensor.swizzle_mode) - 1) << 4


def _load_chunk(tensor: TensorMap, target: int, source: int, size: int) -> None:
    """The first `size` bytes are inside the tensor."""
    if size == CHUNK:
        copy(target, source, CHUNK)
    else:
        for n in range(CHUNK // 2):
            store16(target + 2 * n, _NAN * tensor.fill_mode)
        copy(target, source, size)
    for n in range(size // 4 if tensor.elemtype >= _TF32 else 0):
        bits = load32(target + 4 * n)
        if ~bits & 0x7F800000:
            store32(target + 4 * n, bits + 0xFFF + (bits >> 13 & 1) & -0x2000)


def _copy_box(warp: Warp, op: BulkOp, lane: int, tensor: TensorMap, reads: int, writes: int) -> int:
    """Returns its bytes."""
    box = _pointer(warp, op.target if op.barrier else op.source, lane)
    problem = _problem_of(warp, op, lane, tensor, box)
    if problem >= 0:
        return _refused(warp, op, lane, problem)
    size, rows = _bytes_of(tensor.elemtype), 1
    for axis in range(1, op.rank):
        rows *= _steps(tensor, axis)
    pitch, left = tensor.box_dim[0] * size, _coordinate(warp, op, lane, 0) * size
    first, end = max(-left, 0), min(pitch, tensor.global_dim[0] * size - left)
    launch, host = warp.launch, 0
    if op.barrier:
        host = own_range(warp, op, lane, writes, box, rows * pitch, 0)
        if launch.owned_bytes < rows * pitch:
            return rows * pitch
    else:
        # A store is clipped to whole chunks.
        end += -end & CHUNK - 1
    own, unit = reads if op.barrier else writes, size * (op.barrier or scope_of(op.site))
    for row in range(rows):
        line, last = _row_address(warp, op, lane, tensor, row) if first < end else 0, 0
        if line:
            line = own_range(warp, op, lane, own, line + left + first, end - first, unit)
            last = first + launch.owned_bytes
        for chunk in range(pitch // CHUNK):
            at, place = chunk * CHUNK, _swizzled(tensor, box + row * pitch + chunk * CHUNK)
            inside = min(max(last - at, 0), CHUNK) if at >= first else 0
            if op.barrier:
                _load_chunk(tensor, host + place - box, line + at - first, inside)
            elif inside:
                is_whole = left + at + CHUNK <= tensor.global_dim[0] * size
                source = own_range(warp, op, lane, reads, place, CHUNK, size * is_whole)
                inside = min(inside, launch.owned_bytes)
                _deliver(warp, op, line + at - first, source, inside, tensor.elemtype)
    return rows * pitch


@inline
def _map_fence(address: int) -> int:
    return MAP_FENCES + (address // MAP_BYTES + (address >> 40) * 41) % MAP_FENCE_KEYS


def _check_map_fence(warp: Warp, op: BulkOp, lane: int, address: int) -> None:
    """A cache may hold an older map at this address, unless the map is a constant."""
    launch, region = warp.launch, warp.launch.region
    cell = region.cells[launch.offsets[lane] >> region.shift] if region.cells else 0
    writer, written = access_of(launch, cell), 0
    if cell & WRITER and writer.block == warp.block.number:
        written = writer.time
    fenced = known_time(launch, warp.clocks[lane], warp.block.number, _map_fence(address))
    if region.status != CONSTANT and fenced <= written:
        kind = UNFENCED_MAP if cell & WRITER else UNFENCED_HOST_MAP
        report_at(warp, op.read_site, lane, kind, address)


def _issue(warp: Warp, op: BulkOp, lane: int) -> bool:
    """False if Python must first ready the target for a write."""
    launch, owner, time = warp.launch, warp.block, warp.bulk_groups[lane]
    thread = warp.index * LANES + lane
    reader, writer, target = (
        BULK_READS + thread,
        BULK_WRITES + thread,
        _pointer(warp, op.target, lane),
    )
    barrier = _pointer(warp, op.barrier, lane) if op.barrier else 0
    locate(warp, barrier)
    offset = barrier - launch.array_start + launch.array_offset
    if launch.region and launch.region.is_shared and below(offset, launch.shared_bytes):
        owner, reader = launch.region.owner, MBARRIERS + offset // 8
        writer, time = reader, clocks_of(owner, offset).phase
    reads = operation(warp, lane, op.read_site | warp.index, owner.number, reader, time)
    writes = operation(warp, lane, op.site | warp.index, owner.number, writer, time)
    if op.barrier:
        if not own_range(warp, op, lane, reads, barrier, 8, 8):
            return True
        if barrier & 7 or not launch.region.is_shared:
            return not _refused(warp, op, lane, NO_BARRIER)
        locate(warp, target)
        if launch.array_size and launch.region.address != owner.shared.address:
            return not _refused(warp, op, lane, OTHER_BLOCK)
        clocks_of(owner, offset).has_copies = True
    else:
        warp.bulk_lanes |= 1 << lane
    tensor = TensorMap.at(launch.loaded.address)
    if op.rank:
        address = _pointer(warp, op.source if op.barrier else op.target, lane)
        if address & _MAP_ALIGNMENT - 1:
            return not _refused(warp, op, lane, ODD_MAP_ADDRESS)
        host = own_range(warp, op, lane, reads, address, MAP_BYTES, CHUNK)
        if launch.owned_bytes < MAP_BYTES:
            return not _refused(warp, op, lane, NO_MAP)
        _check_map_fence(warp, op, lane, address)
        copy(tensor.address, host, TensorMap.BYTES)
        target = target if op.barrier else tensor.global_address
    locate(warp, target)
    if launch.region and launch.region.status <= ONLY_READ:
        return False
    if launch.region and scope_of(op.site):
        communicate(warp, launch.region)
    if op.rank:
        size = _copy_box(warp, op, lane, tensor, reads, writes)
    else:
        size = _copy_run(warp, op, lane, reads, writes)
    if op.barrier:
        advance(warp, owner, offset, 0, 0, -size)
    return True


def _alike(warp: Warp, op: BulkOp, lane: int) -> int:
    """The lanes whose copies come to one, since they store the same bytes and count nothing."""
    if op.barrier or scope_of(op.site):
        return 1 << lane
    lanes = equal64(warp.address + op.target, _pointer(warp, op.target, lane))
    lanes &= equal64(warp.address + op.source, _pointer(warp, op.source, lane))
    for axis in range(op.rank):
        lanes &= equal32(
            warp.address + op.coordinates[axis], _word(warp, op.coordinates[axis], lane)
        )
    return lanes if op.rank else lanes & equal32(warp.address + op.size, _word(warp, op.size, lane))


def bulk_copy(warp: Warp, op: BulkOp) -> NativeOp:
    rest = executing(warp, op)
    while rest:
        lane = trailing_zeros(rest)
        if not _issue(warp, op, lane):
            set_aside(warp, rest, op)
            stop(warp, FIRST_WRITE)
            break
        rest &= ~_alike(warp, op, lane)
    return op.next


def commit_group(warp: Warp, op: NativeOp) -> NativeOp:
    for lane in set_bits(executing(warp, op)):
        warp.bulk_groups[lane] += 1
    return op.next


def wait_for_groups(warp: Warp, op: PlainOp) -> NativeOp:
    """Its words: the latest groups that may go on, and whether it waits for reads alone."""
    for lane in set_bits(executing(warp, op) & warp.bulk_lanes):
        finished, thread = (
            max(warp.bulk_groups[lane] - op.operands[0], 0),
            warp.index * LANES + lane,
        )
        learn(warp, lane, BULK_READS + thread, finished)
        if not op.operands[1]:
            learn(warp, lane, BULK_WRITES + thread, finished)
    return op.next


def acquire_map(warp: Warp, op: PlainOp) -> NativeOp:
    now = tick(warp)
    for lane in set_bits(executing(warp, op)):
        learn(warp, lane, _map_fence(_pointer(warp, op.operands[0], lane)), now)
    return op.next
