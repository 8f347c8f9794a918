"""How a block of the float32 kernel moves tokens: into registers, and then to shared memory."""

from typing import Any

from numba import cuda

from refcheck_kernels.tuning.register_tiles import COLUMN_STEP, LANE_COLUMNS, RUN
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import load, store


def token_mover(tokens: int, padded: int, threads: int) -> tuple[Any, ...]:
    """For so many tokens, padded to a head size. Eight lanes share 128 bytes of one token.

    Returns how many elements a thread holds, and the functions. `fetch` leaves the padding alone.
    """
    at_once = threads // LANE_COLUMNS
    passes, pieces, pitch = tokens // at_once, padded // COLUMN_STEP, tokens + RUN

    @cuda.jit(device=True, forceinline=True)
    def fetch(staged: Any, source: Any, part: int, start: int, length: int, head_size: int) -> None:
        qkv, first, token_stride, part_stride = source
        y, x = cuda.threadIdx.x // LANE_COLUMNS, cuda.threadIdx.x % LANE_COLUMNS * RUN
        for i in unrolled(passes):
            # A token past the end is a copy of the last, which only queries past the end see.
            token = min(start + y + i * at_once, length - 1)
            offset = first + part * part_stride + token * token_stride + x
            for j in unrolled(pieces):
                if x + j * COLUMN_STEP < head_size:
                    load(staged, (i * pieces + j) * RUN, qkv, offset + j * COLUMN_STEP, RUN)

    @cuda.jit(device=True, forceinline=True)
    def stash(tile: Any, staged: Any) -> None:
        y, x = cuda.threadIdx.x // LANE_COLUMNS, cuda.threadIdx.x % LANE_COLUMNS * RUN
        for i in unrolled(passes):
            for j in unrolled(pieces):
                offset = (y + i * at_once) * padded + x + j * COLUMN_STEP
                store(tile, offset, staged, (i * pieces + j) * RUN, RUN)

    @cuda.jit(device=True, forceinline=True)
    def stash_transposed(tile: Any, staged: Any) -> None:
        """Columns go in the order 0, 4, ... 1, 5, ..., so that no two stores collide."""
        y, x = cuda.threadIdx.x // LANE_COLUMNS, cuda.threadIdx.x % LANE_COLUMNS
        for i in unrolled(passes):
            for j in unrolled(pieces * RUN):
                offset = (x + j * LANE_COLUMNS) * pitch + y + i * at_once
                store(tile, offset, staged, i * pieces * RUN + j, 1)

    return passes * pieces * RUN, fetch, stash, stash_transposed
