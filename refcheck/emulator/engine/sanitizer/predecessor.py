"""Earlier work that may still be running, as actors whose accesses are in the cells."""

from refcheck.emulator.engine.sanitizer.clocks import (
    PREDECESSORS,
    actor_lanes,
    covers,
    join,
    knows_block,
    previous_value,
    released_to_all,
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
from refcheck.emulator.memory import CHANNELS
from refcheck.emulator.native.dialect import (
    Array,
    Struct,
    inline,
    load8,
    set_bits,
    store8,
    trailing_zeros,
)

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
                # Several launches may add to one counter.
                joined = join(launch, clock, released_to_all(launch, releases_of(launch, others)))
                releases = node(launch, GPU_SCOPE, joined) if joined else 0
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
        warp.block.has_triggered, warp.has_triggered = True, warp.launch.may_overlap
    return op.next


@inline
def _channel(region: Region, index: int) -> int:
    return (region.start + (index << region.shift) >> 2) % CHANNELS


def gather_releases(launch: Launch, clocks: Array[int]) -> int:
    """Of a launch that has ended: what each channel releases. Returns the number of flags."""
    flags, region = 0, launch.shadowed
    while region:
        per_page = 1 << PAGE_SHIFT - region.shift
        for page in range(0 if region.is_shared else pages_of(region)):
            first = page * per_page
            for index in range(first, first + per_page * load8(region.pages + page)):
                releases = releases_of(launch, others_in(region, index))
                last = released_to_all(launch, releases)
                if last:
                    channel, previous, flags = _channel(region, index), last, flags + 1
                    if previous_value(launch, releases):
                        previous = Release.at(at(launch, releases)).clock
                    clocks[channel] = join(launch, clocks[channel], last)
                    clocks[CHANNELS + channel] = join(launch, clocks[CHANNELS + channel], previous)
                if flags > _MOST_FLAGS or launch.until_collection < -_MOST_NODES:
                    return 0
        region = region.next_shadowed
    return flags


def mark_released(
    launch: Launch, region: Region, clocks: Array[int], first: int, end: int, marks: Array[int]
) -> int:
    """Two words for each of these cells.

    One has the channels that release its weak write. The other, of a flag, has 1 + its channel in
    the low byte, and above that its `previous_value`.
    """
    block, last, possible, whole = -1, 0, 0, 0
    for index in range(first, end):
        cell, releases = region.cells[index], releases_of(launch, others_in(region, index))
        if released_to_all(launch, releases):
            flag = previous_value(launch, releases) << 8 | 1 + _channel(region, index)
            marks[2 * (index - first) + 1] = flag
        if not cell & WRITER:
            continue
        access = access_of(launch, cell)
        if access.block != block:
            block, possible = access.block, 0
            for channel in range(2 * CHANNELS):
                possible |= knows_block(launch, clocks[channel], block) << channel
            # An operation's actor may be of another block in its cluster.
            possible = possible if launch.cluster_size == 1 else (1 << 2 * CHANNELS) - 1
        if cell >> NODE_SHIFT != last:
            last, whole = cell >> NODE_SHIFT, 0
            for channel in set_bits(possible):
                whole |= covers(launch, clocks[channel], access) << channel
        channels, lanes = whole, lanes_at(access, cell, index << region.shift)
        for channel in set_bits(possible & ~whole):
            channels |= (not unknown(launch, clocks[channel], access, lanes)) << channel
        marks[2 * (index - first)] = channels
    return 0
