"""Runs the grid: each thread on a fiber until it ends, waits, or has had its turn.

Blocks run one after another. More are let in only while those inside wait for them, at a grid
sync or in a spin loop.
"""

from refcheck.emulator.native.dialect import (
    WORD,
    Array,
    call_address,
    fill,
    inline,
    instructions,
    rare,
    stack_pointer,
)
from refcheck.emulator.runtime.cells import forget_extras
from refcheck.emulator.runtime.clocks import drop
from refcheck.emulator.runtime.faults import NOWHERE_BYTES, STRAY_BYTES, record
from refcheck.emulator.runtime.fibers import (
    STACK_RESERVE,
    allocate,
    deallocate,
    new_fiber,
    pause,
    switch,
)
from refcheck.emulator.runtime.meetings import settle_block, settle_grid, settle_warp
from refcheck.emulator.runtime.order import restamp
from refcheck.emulator.runtime.state import (
    ABANDONED,
    AT_BARRIER,
    AT_GRID,
    AT_WARP,
    BREATHING,
    DONE,
    FINISHED,
    NEW,
    PRINTING,
    RAISED,
    READY,
    SHARED_SLOT_BITS,
    STACK_OVERFLOW,
    STRAYS,
    UNWRITTEN,
    WARP,
    Block,
    Cell,
    Clock,
    Region,
    Thread,
    Warp,
    machine,
)

_TURN = 1 << 14  # Loop iterations before a thread lets the others run.
_BREATH = 1 << 19  # Work before Python gets to see a Ctrl-C.
_SWITCH_COST = 8
_WARP_ROUNDS = 64  # A warp that spins on a vote must not starve the others.
_PATIENCE = 256  # Rounds without progress before a loop is taken for a wait.
FIRST_SHARED_KEY = -2

_run_threads_address = instructions("{r} = ptrtoint ptr @refcheck_scheduler_run_threads to i64")
_run_grid_address = instructions("{r} = ptrtoint ptr @refcheck_scheduler_run_grid to i64")


@inline
def _leave(status: int) -> None:
    thread = machine.thread
    thread.status = status
    switch(thread.fiber, machine.scheduler)


@rare
def end_turn() -> None:
    _leave(READY)


def sleep() -> None:
    machine.polling = True
    _leave(READY)


@inline
def _wait(status: int, operation: int, value: int, site: int) -> int:
    thread = machine.thread
    thread.operation = operation
    thread.value = value
    thread.site = site
    _leave(status)
    return thread.result


def meet_warp(operation: int, mask: int, value: int, argument: int, site: int) -> int:
    machine.thread.mask = mask & 0xFFFFFFFF
    machine.thread.argument = argument & 0xFFFFFFFF
    return _wait(AT_WARP, operation, value, site)


def meet_block(operation: int, value: int, site: int) -> int:
    return _wait(AT_BARRIER, operation, value, site)


def meet_grid(site: int) -> int:
    _wait(AT_GRID, 0, 0, site)
    return 0


def show(template: int, values: int) -> int:
    machine.print_format = template
    machine.print_values = values
    pause(PRINTING)
    return 0


def check_stack(site: int) -> None:
    if stack_pointer() < machine.thread.fiber.stack + STACK_RESERVE:
        record(STACK_OVERFLOW, site, 0, 0, machine.thread)
        pause(ABANDONED)


def run_threads() -> None:
    """The body of a fiber, which serves one thread after another."""
    while True:
        if call_address(machine.kernel, machine.arguments) > 0:
            record(RAISED, machine.thread.raised, 0, 0, machine.thread)
        _leave(DONE)


@inline
def _run(thread: Thread) -> None:
    if thread.status == NEW:
        thread.fiber = machine.idle_fibers
        if thread.fiber:
            machine.idle_fibers = thread.fiber.next_idle
        else:
            thread.fiber = new_fiber(_run_threads_address())
            if machine.local_bytes:
                thread.fiber.local = allocate(2 * machine.local_bytes)
    machine.thread = thread
    machine.fuel = _TURN
    restamp()
    switch(machine.scheduler, thread.fiber)
    if thread.status == DONE:
        thread.fiber.next_idle = machine.idle_fibers
        machine.idle_fibers = thread.fiber
        machine.block.live -= 1
        machine.progress = True
    machine.work += _TURN - machine.fuel + _SWITCH_COST
    if machine.work > _BREATH:
        machine.work = 0
        pause(BREATHING)


def _run_warp(first: int) -> bool:
    """Runs a warp as far as it goes; true if some of it could go further."""
    lanes = Array[Thread].at(machine.block.threads[first].address)
    count = min(WARP, machine.block_size - first)
    machine.warp = machine.block.warps[first // WARP]
    for _ in range(_WARP_ROUNDS):
        unfinished = False
        for lane in range(count):
            if lanes[lane].status <= READY:
                _run(lanes[lane])
                unfinished |= lanes[lane].status == READY
        if not settle_warp(lanes, count):
            return unfinished
    return True


def _run_block(block: Block) -> None:
    machine.block = block
    unfinished = False
    for warp in range(_warp_count()):
        unfinished |= _run_warp(warp * WARP)
    if block.live and not unfinished:
        settle_block()


@inline
def _warp_count() -> int:
    return (machine.block_size + WARP - 1) // WARP


def _new_block() -> Block:
    block = Block.at(allocate(Block.BYTES))
    block.threads = Array[Thread].at(allocate(machine.block_size * Thread.BYTES))
    block.warps = Array[Warp].at(allocate(_warp_count() * Warp.BYTES))
    block.shared = (allocate((machine.shared_count << SHARED_SLOT_BITS) + 128) + 127) & -128
    block.regions = Array[Region].at(allocate(machine.shared_count * Region.BYTES))
    for slot in range(machine.shared_count):
        region = block.regions[slot]
        region.start = block.shared + (slot << SHARED_SLOT_BITS)
        region.size = machine.shared_sizes[slot]
        region.key = FIRST_SHARED_KEY - slot
        region.marks = allocate(region.size)
    for number in range(machine.block_size):
        thread = block.threads[number]
        thread.index = number
        thread.x = number % machine.block_x
        thread.y = number // machine.block_x % machine.block_y
        thread.z = number // machine.block_x // machine.block_y
    return block


def _admit() -> None:
    block = machine.idle_blocks
    if block:
        machine.idle_blocks = block.next
    else:
        block = _new_block()
    block.index = machine.admitted
    block.x = block.index % machine.grid_x
    block.y = block.index // machine.grid_x % machine.grid_y
    block.z = block.index // machine.grid_x // machine.grid_y
    block.now = machine.floor
    block.synced = 0
    block.live = machine.block_size
    block.next = machine.resident
    machine.resident = block
    machine.resident_count += 1
    machine.admitted += 1


def _retire(block: Block) -> None:
    """Clears a block that has ended, for the next one to use."""
    for number in range(machine.block_size):
        thread = block.threads[number]
        if thread.known or thread.released:
            drop(thread.known)
            drop(thread.released)
            drop(thread.acquired)
            thread.known = Clock.at(0)
            thread.released = Clock.at(0)
            thread.acquired = Clock.at(0)
        thread.status = NEW
        thread.wrote = 0
        thread.passed = 0
        thread.arrived_site = 0
        thread.undefined = 0
        thread.absent_site = 0
        thread.polled = 0
    for number in range(_warp_count()):
        if block.warps[number].lanes:
            deallocate(block.warps[number].lanes.address)
    fill(block.warps.address, 0, _warp_count() * Warp.BYTES)
    for slot in range(machine.shared_count):
        region = block.regions[slot]
        if region.extras:
            forget_extras(region)
            region.extras = 0
        if region.cells:
            fill(region.cells.address, 0, (region.size >> region.shift) * Cell.BYTES)
            fill(region.marks, UNWRITTEN, region.size)
            fill(region.start, 0, region.size)
    block.next = machine.idle_blocks
    machine.idle_blocks = block
    machine.resident_count -= 1
    machine.polling_rounds = 0


def _run_round() -> bool:
    """Gives each resident block a turn; true if all that are left wait at a grid sync."""
    all_at_grid = True
    previous = Block.at(0)
    block = machine.resident
    while block:
        following = block.next
        if not block.at_grid:
            _run_block(block)
        if block.live:
            all_at_grid &= block.at_grid
            previous = block
        else:
            if previous:
                previous.next = following
            else:
                machine.resident = following
            _retire(block)
        block = following
    return all_at_grid


def run_grid() -> None:
    machine.region_of_site = Array[int].at(allocate(machine.sites * WORD))
    machine.fault_of_site = Array[int].at(allocate(machine.sites * WORD))
    machine.strays = allocate(STRAYS * STRAY_BYTES)
    machine.nowhere = allocate(NOWHERE_BYTES)
    machine.floor = machine.tick
    stalled = 0
    while machine.resident or machine.admitted < machine.blocks:
        machine.progress = False
        machine.polling = False
        all_at_grid = _run_round()
        stalled = 0 if machine.progress else stalled + 1
        machine.polling_rounds += machine.polling
        if all_at_grid and machine.admitted < machine.blocks:
            _admit()
        elif all_at_grid:
            settle_grid()
        elif machine.polling_rounds > _PATIENCE or stalled > (1 if machine.polling else _PATIENCE):
            stalled = 0
            machine.polling_rounds = 0
            room = min(machine.resident_limit - machine.resident_count, machine.resident_count)
            for _ in range(min(room, machine.blocks - machine.admitted)):
                _admit()
    pause(FINISHED)


def resume() -> int:
    """Python's way in: runs until there is a reason to come back, and returns it."""
    if not machine.scheduler:
        machine.scheduler = new_fiber(_run_grid_address())
        machine.paused.pointer = machine.scheduler.pointer
    switch(machine.host, machine.paused)
    return machine.reason
