"""The records that the native runtime and Python share, and the layout of addresses."""

from typing import Annotated

from refcheck.emulator.native.dialect import Array, Struct, u32

LANES = 32
ALL_LANES = 2**LANES - 1
MAX_WARPS = 32
BARRIERS = 16
WARPGROUP = 4
MAX_CLUSTER = 16
CHECKED_MATRICES = 61
REGISTER_FILE = 2**16

# The top bits of a generic address name its allocation, which starts near the middle of a range
# of its own. So no overrun reaches another one. Smaller tags are the host's own addresses.
TAG_SHIFT = 40
CENTRE = 1 << TAG_SHIFT - 1
SHARED_TAG, LOCAL_TAG, FIRST_GLOBAL_TAG = 128, 129, 256
MAX_REGIONS = 2**18
SHARED_WINDOW = SHARED_TAG << TAG_SHIFT | CENTRE
LOCAL_WINDOW = LOCAL_TAG << TAG_SHIFT | CENTRE
# Likewise a 32-bit address in shared or local memory has its array's number above the offset.
SHARED_ARRAY_SHIFT, MAX_SHARED_ARRAYS = 19, 256
# Above that is the rank of the block that has it, xor the rank of the block at hand.
RANK_SHIFT = 27
LOCAL_ARRAY_SHIFT, MAX_LOCAL_ARRAYS = 21, 1024
# An index outside its axis leads here, past every shared array, and by way of one of a few slots.
STRAY_ZONE, STRAY_SHIFT, STRAY_SLOTS = SHARED_WINDOW + 2**30, 24, 16
MAX_RANK = 8
# A GPU keeps this much at the start of a block's shared memory.
RESERVED_SHARED_BYTES = 1024
# What unwritten shared memory holds. Only a load that sees it need look at the marks.
POISON_BYTE = 0xFF

# The role of an access, in four bits. A weak access has no scope.
WRITES = 1
SCOPE_SHIFT = 1
WEAK, BLOCK_SCOPE, CLUSTER_SCOPE, GPU_SCOPE = range(4)
# A volatile store, or a volatile load of data. On a weak write: it followed a read.
VOLATILE = UPDATE = 8
# A site's word: the warp, the role, two flags, log2 of the size, and the site's number.
ROLE_SHIFT = 5
# The second is of a weak write that the async proxy sees as it is.
OBSERVES = NEEDS_NO_FENCE = 1 << 9
# An asynchronous access that no wait has observed.
PENDING = 1 << 10
# Its time is later than any barrier. That of a `cp.async` has its number among all copies added,
# and that of an operation in the async proxy the number of its group or phase.
COPY_TIME, OPERATION_TIME, MAX_COPIES = 2**31, 2**31 + 2**30, 2**30
SIZE_SHIFT = 11
SITE_SHIFT = 14

# Flags of a memory operation.
(
    ACQUIRES,
    RELEASES,
    POLLS,
    NONCOHERENT,
    ACQUIRES_AFTER_FENCE,
    SEQUENTIAL,
    NO_RACES,
    NEEDS_ALL_BYTES,
) = (1 << n for n in range(8))
# After its values it has a predicate for each, which says whether that was ever assigned.
CARRIES_FLAGS = 1 << 8
# A store that nothing orders after the thread's others of this site and time.
SCATTERS = 1 << 9
# How far apart the threads of a race are.
SAME_WARP, SAME_BLOCK, OTHER_BLOCK = range(3)

# Why the native code came back.
(
    RUNNING,
    FINISHED,
    PAUSED,
    FIRST_WRITE,
    SERVICE,
    DEADLOCKED,
    CRASHED,
    COMMUNICATES,
    OUT_OF_MEMORY,
) = range(9)

# Kinds of fault.
(
    OUT_OF_BOUNDS,
    UNWRITTEN_READ,
    UNASSIGNED,
    RACE,
    SAME_VALUE,
    STALE_CACHE,
    MISALIGNED,
    CONSTANT_WRITE,
    DIVERGENT_BARRIER,
    BAD_BARRIER,
    BAD_ARRIVAL,
    EARLY_EXIT,
    OUTSIDE_MASK,
    ABSENT_LANE,
    TRAP,
    STACK_OVERFLOW,
    BAD_JUMP,
    LOCAL_ATOMIC,
    NEGATIVE_INDEX,
    RAISED,
    MISSED_COLLECTIVE,
    UNFENCED_PROXY,
    UNFENCED_MAP,
    UNFENCED_HOST_MAP,
    UNFENCED_REGISTER,
    OWNED_REGISTER,
    PARTIAL_WARPGROUP,
    BAD_COPY,
    BAD_RANK,
    BEFORE_START,
    AFTER_END,
) = range(31)

# How a region's accesses are followed. Reads are not, until something writes there.
UNTOUCHED, ONLY_READ, TRACKED, CONSTANT = range(4)

# A warp's `clocks` and those after them lie end to end: this many for each lane.
LANE_CLOCKS = 1 + 2 * GPU_SCOPE

PerLane = Annotated[Array[u32], LANES]
WidePerLane = Annotated[Array[int], LANES]
Trailing = Annotated[Array[int], 0]


class NativeOp(Struct):
    """One instruction. A register operand is an offset from the warp's record."""

    handler: int
    next: "NativeOp"
    guard: u32
    negation: u32
    site: u32
    flags: u32


class PlainOp(NativeOp):
    operands: Trailing


class MemoryOp(NativeOp):
    base: int
    base_bytes: int
    displacement: int
    # What a 32-bit address is an offset into; 0 for a generic or global one.
    window: int
    size: int
    element_bytes: int
    count: int
    # Of the registers in `values`.
    lane_bytes: int
    is_signed: int
    # A bit for each element whose value matters.
    checked: int
    values: Trailing


class Region(Struct):
    """An allocation in global memory, or a block's shared memory."""

    start: int
    size: int
    # These three, and the cells, begin `start % 32` bytes early, so that offsets are aligned.
    host: int
    marks: int
    # Its bytes while unwritten, if the host may have written some.
    original: int
    status: int
    # Whether a write may have changed it, as a poll does not.
    is_changed: int
    is_shared: int
    # Of shared memory: its block, and whether that block's barrier settles every access here.
    owner: "Block"
    is_settled_by_barriers: int
    # A cell stands for 2**shift bytes: the smallest access so far.
    shift: int
    cells: Array[u32]
    readers: Array[u32]
    # A byte for each 4 KiB that this worker touched.
    pages: int
    next_shadowed: "Region"
    # Of an input: a byte for each 2**read_shift, set once they are read; to 2 after a trigger.
    reads: int
    read_shift: int
    # In a trial with earlier work: whether a flag was polled here.
    is_polled: int


class Extent(Struct):
    """An array in shared or local memory."""

    offset: int
    size: int
    # Of one of several names of dynamic memory: its bit, and those of names that wrote where it
    # did.
    bit: int
    overlaps: int


class Subscript(Struct):
    """Indexes into the array that starts at `data`. A sliced axis has the length -1."""

    data: int
    rank: int
    indexes: Annotated[Array[int], MAX_RANK]
    lengths: Annotated[Array[int], MAX_RANK]


class Fault(Struct):
    """The first fault of its kind at these sites, and how many followed."""

    next: "Fault"
    next_in_bucket: "Fault"
    kind: int
    site: int
    other_site: int
    key: int
    count: int
    address_or_value: int
    # A thread is its block's number times 1024, plus its own.
    thread: int
    other_thread: int
    subscript: Annotated[Array[int], Subscript.BYTES // 8]


class LoggedRead(Struct):
    """A warp's read of shared memory. If no write comes before the barrier, it is never used."""

    offsets: PerLane
    pages: int
    time: u32
    site: u32
    lanes: u32
    size: u32
    padding: Annotated[Array[int], 5]


class PendingCopy(Struct):
    """One lane's part of an asynchronous copy."""

    pages: int
    node: u32
    lane: u32
    group: int


class Barrier(Struct):
    arrivals: int
    # A bit for each warp that came, and for each that also waits.
    arrived: int
    waiting: int
    # In warps; 0 for all that have not exited.
    expected: int
    clock: int
    op: NativeOp
    thread: int


class PhaseClocks(Struct):
    """Of an `mbarrier`."""

    next: "PhaseClocks"
    offset: int
    gathering: int
    completed: int
    phase: int
    # Whether a bulk copy is part of this phase; and the warps that have yet to see the last one
    # unfinished, if it had one.
    has_copies: int
    early_warps: int


class Visit(Struct):
    """An access to a block's shared memory that the block could end before. It starts as an
    `ShadowAccess` does."""

    time: u32
    block: u32
    lanes: u32
    site: u32
    place: int


class Memo(Struct):
    """What an operation last made of a cell, whichever lanes had been there."""

    access: int
    cell: int
    others: int
    new_cell: int
    new_others: int


class CheckedMatrix(Struct):
    """A product's B, as one warp found it to lie wholly inside an array."""

    op: int
    descriptor: int
    # The operation's cell, and above it the warp's clock without its proxy fences.
    reader: int
    # What to add to a shared address for the host's.
    host: int


class Block(Struct):
    next: "Block"
    number: int
    warps: Annotated[Array[int], MAX_WARPS]
    live_warps: int
    # The next turn, in a round that was interrupted.
    turn: int
    # Each synchronization takes a new time. All accesses before `synced` precede what comes now.
    time: int
    synced: int
    last_release: int
    has_clocks: int
    has_new_exits: int
    has_triggered: int
    barriers: Array[Barrier]
    phases: PhaseClocks
    shared: Region
    # The 64 parts of shared memory that were written since the last barrier, and those in the log.
    written_pages: int
    logged_pages: int
    # Those with copies that only an `mbarrier` waits for, which a barrier does not settle.
    handed_over_pages: int
    log: Array[LoggedRead]
    logged: int
    rank: int
    # The block that has the cluster's state: its blocks by rank, and its barrier.
    cluster: "Block"
    members: Annotated[Array[int], MAX_CLUSTER]
    cluster_gathering: int
    cluster_completed: int
    cluster_phase: int
    visits: Array[Visit]
    visit_count: int
    # All that its threads knew as they exited.
    last_clock: int


class Launch(Struct):
    """What one worker knows. Python fills in the second part."""

    # The access at hand. Arrays come first, so that they start on cache lines.
    addresses: WidePerLane
    offsets: WidePerLane
    narrowed: PerLane
    loaded: Annotated[Array[u32], 8 * LANES]
    staged: Annotated[Array[int], 4]
    region: Region
    extent: Extent
    # The array at hand: its address, its bytes, and its offset in the region.
    array_start: int
    array_size: int
    array_offset: int
    # Of the range that an operation last asked for, the bytes before the first that it lacks.
    owned_bytes: int
    # Whether that operation was allowed by more than a clock tells: its warp's fences or writes.
    depends_on_warp: int
    # A `Memo` for reads, and one for writes.
    memos: Annotated[Array[int], 2 * Memo.BYTES // 8]
    checked_matrices: Annotated[Array[int], CHECKED_MATRICES * CheckedMatrix.BYTES // 8]

    entry: NativeOp
    # The C library's `FE_DFL_ENV`.
    default_environment: int
    grid: Annotated[Array[int], 3]
    # Blocks are numbered cluster by cluster.
    cluster: Annotated[Array[int], 3]
    cluster_size: int
    # Whether the kernel asks for its rank. If not, an address with one is merely far out.
    maps_ranks: int
    block_x: int
    block_y: int
    threads: int
    blocks: int
    # This worker runs the blocks from `started` up to `last`.
    started: int
    last: int
    resident_limit: int
    is_reordered: int
    is_parallel: int
    # Whether later work may run beside it, so that its triggers and its flags matter.
    may_overlap: int
    # Whether lanes and blocks that wait must get a turn even though nothing polls.
    is_starved: int
    budget: int
    # What each thread has of the register file as it starts.
    registers: int
    # The registers of a new warp, and those to poison or to fill in for each block.
    template: int
    register_bytes: int
    poisoned_start: int
    poisoned_bytes: int
    thread_slots: Annotated[Array[int], 4]
    block_slots: Annotated[Array[int], 7]
    regions: Array[Region]
    region_count: int
    shared_arrays: Array[Extent]
    shared_bytes: int
    # The first ones, if the kernel uses those that CUDA reserves.
    zeroed_bytes: int
    # What the others hold. Only `POISON_BYTE` is known for unwritten.
    shared_fill: int
    page_shift: int
    local_arrays: Array[Extent]
    local_bytes: int
    # For each finished block, one more than the time of its last release.
    horizons: Array[u32]
    # The shadow heap: 16-byte nodes, a mark for each, and a cache that lets equal ones be shared.
    nodes: int
    node_marks: int
    node_cache: Array[u32]
    # For each counted block of code, the threads that ran it.
    counts: Array[int]
    # For each byte of shared memory, the names of dynamic memory that wrote it.
    writers: int
    # For each stray slot, each thread's last subscript that led there.
    strays: Array[Subscript]

    stop: int
    stopped_warp: "Warp"
    stopped_op: NativeOp
    stopped_for: int
    resident: Block
    resident_count: int
    current: Block
    spare: Block
    exits: int
    has_polled: int
    has_progressed: int
    polled_rounds: int
    has_communicated: int
    # Whether a strong write has changed global memory.
    has_signalled: int
    has_predecessor: int
    # Whether some block waited for the launch before, and had not yet let the next one start.
    waits_first: int
    depends_on_order: int
    ticks: int
    idle_readings: int
    copies: int
    shadowed: Region
    cell_count: int
    node_count: int
    free_node: int
    until_collection: int
    faults: Fault
    buckets: Annotated[Array[int], 256]
    environment: Annotated[Array[int], 16]


class Warp(Struct):
    """The registers follow it. Each live lane is active, ready, deferred or waiting."""

    pcs: WidePerLane
    shuffled_at: PerLane
    shuffled_with: PerLane
    last_writes: PerLane
    clocks: PerLane
    # What a lane will acquire at its next fence, and what its last fence released. Each has a
    # clock for each scope but the weak: see `scoped`.
    observed: Annotated[Array[u32], GPU_SCOPE * LANES]
    released: Annotated[Array[u32], GPU_SCOPE * LANES]
    # The groups of copies that each lane has committed.
    groups: PerLane
    bulk_groups: PerLane
    # The lanes that came to a `return` statement.
    returned: int
    limit: int
    active: int
    fuel: int
    launch: Launch
    block: Block
    index: int
    live: int
    ready: int
    deferred: int
    waiting: int
    at_barrier: int
    has_yielded: int
    # Whether it has let a dependent launch start, if the launch notes that.
    has_triggered: int
    has_polled: int
    newly_exited: int
    time: int
    # Like the block's `synced`: of the last `__syncwarp()`, and of the last shuffle of all lanes.
    synced: int
    shuffled: int
    # The lanes whose last strong operation was a sequentially consistent fence.
    fenced: int
    local: int
    local_marks: int
    pending: Array[PendingCopy]
    pending_count: int
    # The lanes that have issued a bulk copy for a group.
    bulk_lanes: int
    # The groups of `wgmma` that it has committed and waited for, and where it stands with fences.
    product_groups: int
    finished_products: int
    product_fence: int
    # The lanes that came to the cluster's barrier in this phase, and those that may leave it.
    cluster_arrived: int
    cluster_released: int
    # The `mbarrier` that it last tested in vain, if it has passed none since.
    awaited: int
    # For each thread, as `setmaxnreg` changes them.
    registers: int


REGISTERS_START = -(-Warp.BYTES // 64) * 64
