"""The records of the simulated GPU, shared by the native code and Python."""

from refcheck.emulator.native.dialect import Array, Struct

WARP = 32
MAX_RANK = 8  # Axes of an index that a report keeps.

# One access is remembered in one word, a stamp. From the top: its site, its block's clock at
# the time, its block, its thread. Times are kept shifted into place, so they compare with the
# stamp's lower part, the moment, directly.
THREAD_BITS = 10
BLOCK_SPAN = 1 << THREAD_BITS
SITE_SHIFT = 48
MOMENT = (1 << SITE_SHIFT) - 1
MAX_SITES = 1 << 15
# A stamp older than the launch. As a cell's other read, it says that a read preceded the write.
ONCE_READ = 1

# Each shared array has a slot of this size in its block's memory, so its address names it.
SHARED_SLOT_BITS = 18

# An index outside its axis gives an address in this unmapped range, which names a `Stray`.
STRAY_BASE = 1 << 62
STRAY_SLOT_BITS = 40
STRAYS = 4096

# What is known of a byte.
UNWRITTEN, WRITTEN, GAP = range(3)

# What a thread is doing.
NEW, READY, AT_WARP, AT_BARRIER, AT_GRID, DONE = range(6)

# Why the native code came back to Python.
FINISHED, BREATHING, PRINTING, OUT_OF_MEMORY, OUT_OF_TIME, ABANDONED = range(6)

# Kinds of fault.
(
    STRAY_INDEX,
    STRAY_ADDRESS,
    NEGATIVE_INDEX,
    UNWRITTEN_READ,
    CONSTANT_WRITE,
    RACE,
    SAME_VALUE,
    STALE_READ,
    APART,
    LEFT_EARLY,
    DEADLOCK,
    OUTSIDE_MASK,
    ABSENT_LANE,
    ABSENT_LANE_USED,
    RAISED,
    STACK_OVERFLOW,
    MISALIGNED,
) = range(17)


class Clock(Struct):
    """A node of a vector clock: a trie of times, shared between its holders."""

    holders: int
    # FAN_OUT words follow: times in a leaf, the addresses of clocks elsewhere.


class Extra(Struct):
    """What few memory cells need."""

    atomic: int
    other_atomic: int
    twin: int  # An unordered write of the value that is there.
    clock: Clock  # What the atomics on this cell have published.


class Cell(Struct):
    """The accesses to a few bytes that a later access could race with."""

    write: int
    read: int
    other_read: int
    extra: Extra


class Region(Struct):
    """A stretch of global, constant or shared memory."""

    start: int
    size: int
    key: int  # Python's name for it.
    marks: int  # The address of a mark for each byte; 0 if all are WRITTEN.
    original: int  # The address of a copy, to notice what the host wrote; or 0.
    constant: bool
    cells: Array[Cell]
    shift: int  # A cell covers `1 << shift` bytes.
    extras: int


class Stray(Struct):
    data: int
    rank: int
    # MAX_RANK indexes follow, then MAX_RANK lengths.


class Fault(Struct):
    """The first of all faults of one kind at the same sites and memory, and their number."""

    next: "Fault"
    next_of_site: "Fault"
    kind: int
    site: int
    other_site: int
    key: int
    count: int
    who: int
    other_who: int
    offset: int  # From the start of the region; the address itself where there is no region.
    root: int
    other_root: int
    other_passed: int
    stray: Stray


class Fiber(Struct):
    """A stack, and the local arrays of the thread that runs on it."""

    pointer: int
    stack: int
    local: int
    next_idle: "Fiber"


class Thread(Struct):
    x: int
    y: int
    z: int
    index: int
    status: int
    fiber: Fiber
    # Where it is: the kernel's own line that called, a hash of all calls, the last call.
    root: int
    path: int
    caller: int
    # Where it waits, and for what.
    site: int
    operation: int
    mask: int
    value: int
    argument: int
    result: int
    # Its last write since its last barrier, and that barrier.
    wrote: int
    wrote_root: int
    passed: int
    # A shuffle that gave it the value of a lane that had left: on arrival, held, and once used.
    arrived_site: int
    held_site: int
    held_lane: int
    undefined: int  # A bit for each shuffle whose last result was such a value.
    absent_site: int
    absent_lane: int
    polled: int
    polled_value: int
    raised: int
    known: Clock  # Accesses of other threads that are ordered before it by atomics.
    released: Clock  # Accesses that its next atomic will publish.
    acquired: Clock  # What it knew at its last device fence.


class Warp(Struct):
    synced: int  # When all of it last passed a syncwarp.
    met: int  # When all of it last passed any warp operation; that orders earlier reads.
    lanes: Array[int]  # For each pair of lanes, their last syncwarp under a partial mask.


class Block(Struct):
    x: int
    y: int
    z: int
    index: int
    next: "Block"
    threads: Array[Thread]
    warps: Array[Warp]
    shared: int
    regions: Array[Region]
    now: int
    synced: int
    live: int
    at_grid: bool


class Allocation(Struct):
    """Heads each piece of native memory, so that an interrupted launch can free them all."""

    previous: "Allocation"
    next: "Allocation"


class Machine(Struct):
    # Set by Python before a launch.
    kernel: int
    arguments: int
    grid_x: int
    grid_y: int
    grid_z: int
    block_x: int
    block_y: int
    block_z: int
    blocks: int
    block_size: int
    resident_limit: int
    dynamic_bytes: int
    shared_count: int
    shared_sizes: Array[int]
    local_bytes: int
    regions: Array[Region]
    region_count: int
    sites: int
    tick: int  # One unit of time.
    clock_levels: int
    # The running thread.
    thread: Thread
    block: Block
    warp: Warp
    stamp: int
    fuel: int
    # The scheduler.
    floor: int  # Everything before this time is ordered before everything after it.
    resident: Block
    resident_count: int
    idle_blocks: Block
    idle_fibers: Fiber
    admitted: int
    progress: bool
    polling: bool
    polling_rounds: int  # Since a block last ended.
    work: int
    host: Fiber
    scheduler: Fiber
    paused: Fiber
    reason: int
    print_format: int
    print_values: int
    # The checks.
    region_of_site: Array[int]
    fault_of_site: Array[int]
    faults: Fault
    strays: int
    stray_count: int
    nowhere: int  # Where a suppressed access goes.
    allocations: Allocation


machine = Machine.new()
