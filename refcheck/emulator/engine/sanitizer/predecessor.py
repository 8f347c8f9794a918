"""Earlier work that may still be running, as actors whose accesses are in the cells."""

from refcheck.emulator.engine.sanitizer.clocks import (
    PREDECESSORS,
    actor_lanes,
    join,
    unknown,
    with_key,
)
from refcheck.emulator.engine.sanitizer.heap import (
    NODE_SHIFT,
    PAGE_SHIFT,
    WRITER,
    Release,
    access_of,
    at,
    lanes_at,
    node,
    others_in,
    pages_of,
    releases_of,
    set_others,
)
from refcheck.emulator.engine.sanitizer.racecheck import LEAST_CREDIT, has_cells, link
from refcheck.emulator.engine.state import (
    GPU_SCOPE,
    OPERATION_TIME,
    PENDING,
    ROLE_SHIFT,
    SIZE_SHIFT,
    WRITES,
    Launch,
    NativeOp,
    Region,
    Trailing,
    Warp,
)
from refcheck.emulator.engine.vectors import executing
from refcheck.emulator.native.dialect import Array, Struct, load8, set_bits, store8, trailing_zeros

_FOREVER = 2**29
# The atomics of a launch that has more such places, or larger clocks, are no flags.
_MOST_FLAGS, _MOST_NODES = 2**13, 2**21


class Earlier(Struct):
    """What one piece of work did to some runs. The launch's own stream is actor 0."""

    actor: int
    time: int
    role: int
    # Of a strong write: for each actor, the time that it releases.
    actors: int
    released: Trailing


def note_unfinished(
    launch: Launch, region: Region, earlier: Earlier, runs: Array[int], count: int
) -> int:
    """`runs` has a first offset and an end for each. The accesses have no site."""
    launch.has_predecessor, site, clock = True, earlier.role << ROLE_SHIFT | PENDING, 0
    lanes = actor_lanes(0, 0, PREDECESSORS + earlier.actor)
    cell = node(launch, OPERATION_TIME + earlier.time, lanes | site << 32) << NODE_SHIFT
    for actor in range(earlier.actors):
        clock = with_key(launch, clock, 0, PREDECESSORS + actor, earlier.released[actor])
    for run in range(count):
        first, end = runs[2 * run], runs[2 * run + 1]
        if not has_cells(launch, region, trailing_zeros(first | end | 4) << SIZE_SHIFT):
            break
        for index in range(first >> region.shift, end >> region.shift):
            store8(region.pages + (index << region.shift >> PAGE_SHIFT), 1)
            others = others_in(region, index)
            if earlier.role == WRITES:
                region.cells[index] = cell | WRITER
            else:
                releases = node(launch, GPU_SCOPE, clock) if clock else releases_of(launch, others)
                set_others(region, index, link(launch, cell, others, releases, LEAST_CREDIT))
    return 0


def wait(warp: Warp, op: NativeOp) -> NativeOp:
    """`griddepcontrol.wait`."""
    launch, lanes = warp.launch, executing(warp, op)
    launch.waits_first |= lanes and not warp.block.has_triggered
    for lane in set_bits(lanes if launch.has_predecessor else 0):
        warp.clocks[lane] = with_key(launch, warp.clocks[lane], 0, PREDECESSORS, _FOREVER)
        warp.block.has_clocks = True
    return op.next


def trigger(warp: Warp, op: NativeOp) -> NativeOp:
    """`griddepcontrol.launch_dependents`."""
    if executing(warp, op):
        warp.block.has_triggered, warp.has_triggered = True, warp.launch.notes_triggers
    return op.next


def _released_by(launch: Launch, region: Region, index: int) -> int:
    """The clock that another launch may acquire from a cell."""
    releases = releases_of(launch, others_in(region, index))
    while releases and Release.at(at(launch, releases)).audience != GPU_SCOPE:
        releases = Release.at(at(launch, releases)).next
    return Release.at(at(launch, releases)).clock if releases else 0


def released_clock(launch: Launch) -> int:
    """Of a launch that has ended: all that its flags release."""
    clock, flags, region = 0, 0, launch.shadowed
    while region:
        per_page = 1 << PAGE_SHIFT - region.shift
        for page in range(0 if region.is_shared else pages_of(region)):
            first = page * per_page
            for index in range(first, first + per_page * load8(region.pages + page)):
                released = _released_by(launch, region, index)
                clock, flags = join(launch, clock, released), flags + (released != 0)
                if flags > _MOST_FLAGS or launch.until_collection < -_MOST_NODES:
                    return 0
        region = region.next_shadowed
    return clock


def mark_released(
    launch: Launch, region: Region, clock: int, first: int, end: int, marks: int
) -> int:
    """For each of these cells: 1 if the clock has its weak write, and 2 more if it is a flag."""
    for index in range(first, end):
        cell, mark = region.cells[index], 2 * (_released_by(launch, region, index) != 0)
        if cell & WRITER:
            access = access_of(launch, cell)
            lanes = lanes_at(access, cell, index << region.shift)
            mark |= not unknown(launch, clock, access, lanes)
        store8(marks + index - first, mark)
    return 0
