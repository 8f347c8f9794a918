"""How a block of the tuned kernel moves slices of A or B: into registers, then to shared memory.

There each depth has a line of its own, whichever way the operand lies.
"""

from typing import Any

from numba import cuda

from refcheck_kernels.tuning.register_tiles import RUN
from refcheck_kernels.tuning.threads import WARP
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load, store


@cuda.jit(device=True, forceinline=True)
def inside(place: int, extent: int) -> int:
    """A run of 4 rows or columns that would cross the edge is moved back inside it."""
    return min(place & -RUN, extent - RUN) + (place & RUN - 1)


def slice_mover(
    side: int, depth: int, threads: int, along_depth: bool, width: int
) -> tuple[Any, ...]:
    """For slices of `side` by `depth`, read `width` elements at a time.

    Returns a thread's number of runs, the pitch of the lines in shared memory, and the functions.
    """
    depth_runs = depth // RUN
    runs = side * depth_runs // threads
    across = depth_runs if along_depth else side // RUN
    down = threads // across
    # With this padding, and the depths in the order 0, 4, ... 1, 5, ..., no two stores collide.
    pitch = side + WARP // depth_runs

    @cuda.jit(device=True, forceinline=True)
    def place_of(run: int) -> tuple[int, int]:
        fast, slow = cuda.threadIdx.x % across * RUN, cuda.threadIdx.x // across + run * down
        return (slow, fast) if along_depth else (fast, slow)

    @cuda.jit(device=True, forceinline=True)
    def fetch_first(
        staged: Any, offsets: Any, stack: Any, batch: int, corner: int, extent: int, start: int
    ) -> None:
        """`start` is 0 or less, and the depths below 0 are zeros."""
        memory, strides = stack
        ahead = start if along_depth else start * strides[2]
        for run in unrolled(runs):
            place, k = place_of(run)
            place = inside(corner + place, extent)
            within = place * strides[1] + k if along_depth else place + k * strides[2]
            offsets[run] = batch * strides[0] + within
            for i in unrolled(RUN):
                staged[run, i] = 0
            for i in unrolled(RUN // width):
                if start + k + i * along_depth >= 0:
                    load(staged, RUN * run + i, memory, offsets[run] + ahead + i, width)

    @cuda.jit(device=True, forceinline=True)
    def fetch_next(staged: Any, offsets: Any, stack: Any, start: int) -> None:
        memory, strides = stack
        ahead = start if along_depth else start * strides[2]
        for run in unrolled(runs):
            for i in unrolled(RUN // width):
                load(staged, RUN * run + i, memory, offsets[run] + ahead + i, width)

    @cuda.jit(device=True, forceinline=True)
    def stash(tile: Any, buffer: int, staged: Any) -> None:
        for run in unrolled(runs):
            place, k = place_of(run)
            offset = (buffer + k % RUN * depth_runs + k // RUN) * pitch + place
            if along_depth:
                for i in unrolled(RUN):
                    store(tile, offset + i * depth_runs * pitch, staged, RUN * run + i, 1)
            else:
                store(tile, offset, staged, RUN * run, RUN)

    return runs, pitch, fetch_first, fetch_next, stash
