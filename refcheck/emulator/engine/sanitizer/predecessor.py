"""The launch before a programmatic dependent one, as an actor whose writes are in the cells."""

from refcheck.emulator.engine.sanitizer.clocks import PREDECESSOR, actor_lanes, with_key
from refcheck.emulator.engine.sanitizer.heap import NODE_SHIFT, PAGE_SHIFT, WRITER, node
from refcheck.emulator.engine.sanitizer.racecheck import has_cells
from refcheck.emulator.engine.state import (
    OPERATION_TIME,
    PENDING,
    ROLE_SHIFT,
    SIZE_SHIFT,
    WRITES,
    Launch,
    Op,
    Region,
    Warp,
)
from refcheck.emulator.engine.vectors import executing
from refcheck.emulator.native.dialect import Array, set_bits, store8, trailing_zeros


def note_unfinished(launch: Launch, region: Region, runs: Array[int], count: int) -> int:
    """`runs` has a first offset and an end for each. The writes have no site."""
    launch.has_predecessor, site = True, WRITES << ROLE_SHIFT | PENDING
    cell = node(launch, OPERATION_TIME, actor_lanes(0, 0, PREDECESSOR) | site << 32) << NODE_SHIFT
    for run in range(count):
        first, end = runs[2 * run], runs[2 * run + 1]
        if has_cells(launch, region, trailing_zeros(first | end | 4) << SIZE_SHIFT):
            for index in range(first >> region.shift, end >> region.shift):
                region.cells[index] = cell | WRITER
                store8(region.pages + (index << region.shift >> PAGE_SHIFT), 1)
    return 0


def wait(warp: Warp, op: Op) -> Op:
    """`griddepcontrol.wait`."""
    for lane in set_bits(executing(warp, op) if warp.launch.has_predecessor else 0):
        warp.clocks[lane] = with_key(warp.launch, warp.clocks[lane], 0, PREDECESSOR, 1)
        warp.block.has_clocks = True
    return op.next
