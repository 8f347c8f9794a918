"""Starts blocks and gives their warps turns.

Clusters run one after another, and more start only while those that run wait for something. In the
second order, blocks, warps and lanes go backward, and several blocks take turns at every atomic.
"""

from refcheck.emulator.engine.runtime.control import QUANTUM
from refcheck.emulator.engine.sanitizer.heap import clear_cells, collect, free_shadows
from refcheck.emulator.engine.sanitizer.lifetimes import check_visits
from refcheck.emulator.engine.sanitizer.racecheck import LOG_LENGTH
from refcheck.emulator.engine.state import (
    ALL_LANES,
    BARRIERS,
    DEADLOCKED,
    FINISHED,
    LANES,
    OUT_OF_MEMORY,
    PAUSED,
    POISON_BYTE,
    REGISTERS_START,
    RUNNING,
    TRACKED,
    Barrier,
    Block,
    Launch,
    LoggedRead,
    NativeOp,
    Region,
    Visit,
    Warp,
)
from refcheck.emulator.engine.vectors import equal64, least64, put32, put64
from refcheck.emulator.memory import UNWRITTEN, WRITTEN
from refcheck.emulator.native.dialect import (
    Array,
    call_with_two,
    calloc,
    copy,
    external,
    fill,
    free,
    inline,
    rare,
    store32,
)

# A GPU starts blocks roughly in order, and kernels lean on that. So only waves are reversed.
_WAVE = 128
_INTERLEAVED_BLOCKS = 8
_PATIENT_ROUNDS = 64
# A block starts with its `next`, so this field and those are all links of one list.
_RESIDENT = Launch.OFFSETS["resident"]
_save_environment, _set_environment = external("fegetenv"), external("fesetenv")


@inline
def _warp_count(launch: Launch) -> int:
    return (launch.threads + LANES - 1) // LANES


@inline
def _rounded(size: int) -> int:
    return size + 63 & -64


@rare
def _new_block(launch: Launch) -> Block:
    """In one allocation. Much of it, such as the log, is seldom touched."""
    records = _rounded(Block.BYTES + Region.BYTES + BARRIERS * Barrier.BYTES)
    shared, local = _rounded(launch.shared_bytes), _rounded(LANES * launch.local_bytes)
    per_warp = _rounded(REGISTERS_START + launch.register_bytes) + 2 * local
    log = (LOG_LENGTH + 1) * LoggedRead.BYTES if launch.shared_bytes else 0
    block = Block.at(calloc(records + 64 + 2 * shared + _warp_count(launch) * per_warp + log, 1))
    if not block:
        return block
    region = Region.at(block.address + Block.BYTES)
    block.shared, block.barriers = region, Array[Barrier].at(region.address + Region.BYTES)
    region.host, region.size = _rounded(block.address + records), launch.shared_bytes
    region.owner = block
    region.marks, region.is_shared, region.status = region.host + shared, True, TRACKED
    for index in range(_warp_count(launch)):
        address = region.marks + shared + index * per_warp
        block.warps[index] = address
        copy(address + REGISTERS_START, launch.template, launch.register_bytes)
        for lane in range(LANES):
            thread, slots = index * LANES + lane, launch.thread_slots
            row = thread // launch.block_x
            store32(address + slots[0] + 4 * lane, thread % launch.block_x)
            store32(address + slots[1] + 4 * lane, row % launch.block_y)
            store32(address + slots[2] + 4 * lane, row // launch.block_y)
            store32(address + slots[3] + 4 * lane, index)
    block.log = Array[LoggedRead].at(region.marks + shared + _warp_count(launch) * per_warp)
    return block


def _place(launch: Launch, warp: Warp) -> None:
    """Its block's position in the grid, its cluster's, and its rank."""
    number, rank, slots = (
        warp.block.number // launch.cluster_size,
        warp.block.rank,
        launch.block_slots,
    )
    put32(warp.address + slots[6], ALL_LANES, rank)
    for axis in range(3):
        size = launch.cluster[axis]
        clusters = launch.grid[axis] // size
        put32(warp.address + slots[axis], ALL_LANES, number % clusters * size + rank % size)
        put32(warp.address + slots[3 + axis], ALL_LANES, number % clusters)
        number, rank = number // clusters, rank // size


def _start_block(launch: Launch, block: Block, cluster: Block) -> None:
    number = launch.started
    launch.started += 1
    if launch.is_reordered:
        wave = min(_WAVE, launch.resident_limit)
        wave -= wave % launch.cluster_size
        first = number - number % wave
        number = min(first + wave, launch.blocks) - 1 - number % wave
    block.number, block.live_warps, block.turn = number, _warp_count(launch), 0
    block.time, block.synced, block.last_release, block.has_clocks = 0, 0, 0, False
    block.has_new_exits, block.logged_pages, block.logged = False, 0, 0
    block.cluster, block.rank = cluster, number % launch.cluster_size
    cluster.members[block.rank] = block.address
    block.cluster_gathering, block.cluster_completed, block.cluster_phase = 0, 0, 0
    block.visit_count, block.last_clock, block.has_triggered = 0, 0, False
    # The other blocks of a cluster do not take this one's barriers.
    block.shared.is_settled_by_barriers = launch.cluster_size == 1
    block.handed_over_pages = 0 if launch.cluster_size == 1 else -1
    block.written_pages = block.handed_over_pages
    fill(block.barriers.address, 0, BARRIERS * Barrier.BYTES)
    fill(block.shared.host, launch.shared_fill, launch.shared_bytes)
    fill(block.shared.marks, UNWRITTEN, launch.shared_bytes)
    fill(block.shared.host, 0, launch.zeroed_bytes)
    fill(block.shared.marks, WRITTEN, launch.zeroed_bytes)
    clear_cells(block.shared)
    for index in range(_warp_count(launch)):
        warp = Warp.at(block.warps[index])
        fill(warp.address, 0, Warp.BYTES)
        fill(warp.address + launch.poisoned_start, POISON_BYTE, launch.poisoned_bytes)
        warp.launch, warp.block, warp.index, warp.fuel = launch, block, index, QUANTUM
        warp.local = warp.address + _rounded(REGISTERS_START + launch.register_bytes)
        warp.local_marks = warp.local + _rounded(LANES * launch.local_bytes)
        warp.live = ALL_LANES >> max(0, (index + 1) * LANES - launch.threads)
        warp.ready, warp.registers = warp.live, launch.registers
        put64(warp.pcs.address, ALL_LANES, launch.entry.address)
        _place(launch, warp)


def _admit(launch: Launch) -> None:
    """Between rounds. New blocks go to the end, so that the oldest keep their lead."""
    wanted = _INTERLEAVED_BLOCKS if launch.is_reordered else 1
    launch.polled_rounds += launch.has_polled
    is_waiting = launch.has_polled and not launch.has_progressed
    if is_waiting or launch.is_starved or launch.polled_rounds > _PATIENT_ROUNDS:
        wanted, launch.polled_rounds = max(wanted, launch.resident_count * 3 // 2 + 1), 0
    launch.idle_readings *= not launch.has_progressed
    launch.has_polled, launch.has_progressed = False, False
    end = Array[int].at(launch.address + _RESIDENT)
    while end[0]:
        end = Array[int].at(end[0])
    cluster = Block.at(0)
    while launch.started % launch.cluster_size or (
        launch.resident_count < min(wanted, launch.resident_limit) and launch.started < launch.last
    ):
        block = launch.spare
        if block:
            launch.spare = block.next
        else:
            block = _new_block(launch)
            if not block:
                launch.stop = OUT_OF_MEMORY
                return
        cluster = cluster if launch.started % launch.cluster_size else block
        _start_block(launch, block, cluster)
        end[0], block.next = block.address, Block.at(0)
        end, launch.resident_count = Array[int].at(block.address), launch.resident_count + 1


def _retire(launch: Launch, block: Block) -> None:
    link = Array[int].at(launch.address + _RESIDENT)
    while link[0] != block.address:
        link = Array[int].at(link[0])
    link[0], block.next, launch.spare = block.next.address, launch.spare, block
    launch.resident_count, launch.polled_rounds = launch.resident_count - 1, 0
    for index in range(_warp_count(launch)):
        if Warp.at(block.warps[index]).pending:
            free(Warp.at(block.warps[index]).pending.address)
    while block.phases:
        phases, block.phases = block.phases, block.phases.next
        free(phases.address)
    free(block.visits.address)
    block.visits = Array[Visit].at(0)
    launch.horizons[block.number] = block.last_release + 1


def _retire_cluster(launch: Launch, cluster: Block) -> None:
    """If all its blocks have ended."""
    for rank in range(launch.cluster_size):
        if Block.at(cluster.members[rank]).live_warps:
            return
    for rank in range(launch.cluster_size):
        check_visits(launch, Block.at(cluster.members[rank]))
        _retire(launch, Block.at(cluster.members[rank]))


def _run_warp(warp: Warp) -> None:
    warp.ready, warp.deferred, warp.has_yielded = warp.ready | warp.deferred, 0, False
    pcs = warp.pcs.address
    while warp.ready and not warp.has_yielded and not warp.launch.stop:
        op = least64(pcs, warp.ready)
        warp.active = equal64(pcs, op) & warp.ready
        warp.ready &= ~warp.active
        warp.limit = least64(pcs, warp.ready) if warp.ready else 1 << 62
        while op < warp.limit:
            op = call_with_two(NativeOp.at(op).handler, warp.address, op)
        if warp.active:
            put64(pcs, warp.active, op)
            warp.ready, warp.active = warp.ready | warp.active, 0


def _run_round(launch: Launch, block: Block) -> bool:
    """A turn for each warp. Returns whether any can go on."""
    count = _warp_count(launch)
    while block.turn < count:
        warp = Warp.at(block.warps[count - 1 - block.turn if launch.is_reordered else block.turn])
        if warp.ready | warp.deferred:
            launch.budget -= 4
            _run_warp(warp)
            if launch.until_collection < 0 and not launch.stop:
                collect(launch)
            if launch.stop:
                return True
        block.turn += 1
    block.turn = 0
    for index in range(count):
        if Warp.at(block.warps[index]).ready | Warp.at(block.warps[index]).deferred:
            return True
    return False


def _run(launch: Launch) -> int:
    while True:
        if not launch.current:
            if launch.budget <= 0:
                return PAUSED
            _admit(launch)
            launch.current = launch.resident
            if launch.stop or not launch.current:
                return launch.stop if launch.stop else FINISHED
        block = launch.current
        can_go_on = _run_round(launch, block)
        if launch.stop:
            return launch.stop
        if block.live_warps and not can_go_on:
            return DEADLOCKED
        launch.current = block.next
        if not block.next or block.next.cluster.address != block.cluster.address:
            _retire_cluster(launch, block.cluster)


def resume(launch: Launch) -> int:
    """Runs until the budget is spent, or something needs Python."""
    # Another library may have set this thread to flush subnormals.
    _save_environment(launch.environment.address)
    _set_environment(launch.default_environment)
    launch.stop = RUNNING
    reason = _run(launch)
    _set_environment(launch.environment.address)
    return reason


def dispose(launch: Launch) -> int:
    free_shadows(launch)
    while launch.resident:
        _retire(launch, launch.resident)
    while launch.spare:
        block, launch.spare = launch.spare, launch.spare.next
        free(block.address)
    while launch.faults:
        fault, launch.faults = launch.faults, launch.faults.next
        free(fault.address)
    return 0
