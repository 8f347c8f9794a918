"""A product of float16 matrices on Hopper's tensor cores, accumulated in float32.

    a: (M, K), contiguous along K
    b: (K, N), contiguous along K
    c: (M, N), contiguous along N

Each line starts on a 16-byte boundary. N is a multiple of 8. M and K are free, since the copy
engine pads and clips tiles.

One block stays on each multiprocessor and makes ROWS x COLUMNS of c at a time. Its last warp keeps
a ring of STAGES slices of a and b filled, and two groups of four warps multiply 64 rows each. The
blocks of a cluster make tiles one above the other, so each fetches its share of b for all.

No loop is a `range` with a step: its 64-bit division is a call, and a call anywhere in the kernel
makes the assembler wait for each product before it starts the next.
"""

from typing import Any

from numba import cuda, float32, int32, uint8, uint32

from refcheck_kernels.hgemm import hopper
from refcheck_kernels.hgemm.tensor_maps import BOX_WIDTH, MAP_BYTES, Boxes, tensor_maps
from refcheck_kernels.tuning import hardware
from refcheck_kernels.tuning.ptx import pack_halves, shared_address
from refcheck_kernels.tuning.threads import ALL_LANES
from refcheck_kernels.tuning.unrolling import unrolled
from refcheck_kernels.tuning.vectors import address

ROWS, COLUMNS, DEPTH = 128, 256, BOX_WIDTH
STAGES = 4
CLUSTER = 2
# Clusters that run at the same time work on this many rows of tiles, which keeps a and b in L2.
BAND = 8
MULTIPLYING_WARPS = 8
THREADS = 32 * (MULTIPLYING_WARPS + 1)
WARP_ROWS = ROWS // MULTIPLYING_WARPS
SUMS = WARP_ROWS * COLUMNS // 32

# Shared memory, in bytes: the ring, two boxes of results for each warp, and the barriers.
LINE = 2 * BOX_WIDTH
A_SLICE, B_SLICE, C_BOX = ROWS * LINE, COLUMNS * LINE, WARP_ROWS * LINE
STAGE = A_SLICE + B_SLICE
RESULTS = STAGES * STAGE
FULL = RESULTS + MULTIPLYING_WARPS * 2 * C_BOX
EMPTY = FULL + 8 * STAGES
SHARED = EMPTY + 8 * STAGES


@cuda.jit(device=True, forceinline=True)
def _corner(tile: int, tiles_down: int, tiles_across: int) -> tuple[int, int]:
    """The first row and column of this block's part of a cluster's tile."""
    band, place = divmod(uint32(tile), uint32(BAND * tiles_across))
    across, down = divmod(place, uint32(min(BAND, tiles_down - int32(band) * BAND)))
    row = (int32(band) * BAND + int32(down)) * CLUSTER + cuda.blockIdx.x % CLUSTER
    return row * ROWS, int32(across) * COLUMNS


@cuda.jit(device=True, forceinline=True)
def _place_in_ring(turn: int) -> tuple[int, int]:
    """The stage, and the parity of the lap."""
    lap, stage = divmod(uint32(turn), uint32(STAGES))
    return int32(stage), int32(lap) & 1


@cuda.jit(device=True, forceinline=True)
def _fill_ring(shared: int, maps: int, tiles_down: int, tiles_across: int, steps: int) -> None:
    a_map, b_map, rank = maps, maps + MAP_BYTES, cuda.blockIdx.x % CLUSTER
    hopper.acquire_map(a_map)
    hopper.acquire_map(b_map)
    turn, tile = 0, cuda.blockIdx.x // CLUSTER
    while tile < tiles_down * tiles_across:
        top, left = _corner(tile, tiles_down, tiles_across)
        tile += cuda.gridDim.x // CLUSTER
        step = 0
        while step < steps:
            stage, parity = _place_in_ring(turn)
            a_slice, full = shared + stage * STAGE, shared + FULL + 8 * stage
            # In the first lap this asks for the phase before the first, which counts as over.
            hopper.wait_for_phase(shared + EMPTY + 8 * stage, 1 - parity)
            hopper.arrive_and_expect(full, STAGE)
            hopper.load_box(a_slice, a_map, step * DEPTH, top, full)
            share = rank * (COLUMNS // CLUSTER)
            b_share = a_slice + A_SLICE + share * LINE
            hopper.broadcast_box(b_share, b_map, step * DEPTH, left + share, full, 2**CLUSTER - 1)
            turn, step = turn + 1, step + 1


@cuda.jit(device=True, forceinline=True)
def _release(shared: int, turn: int) -> None:
    if cuda.laneid < CLUSTER:
        hopper.arrive_at_block(shared + EMPTY + 8 * _place_in_ring(turn)[0], cuda.laneid)


@cuda.jit(device=True, forceinline=True)
def _store_sums(sums: Any, boxes: int, c_map: int, top: int, left: int) -> None:
    """A warp's rows leave through its two boxes in turn, while the next tile is under way."""
    words = cuda.local.array(4, uint32)
    lane = cuda.laneid
    for part in unrolled(COLUMNS // BOX_WIDTH):
        box = boxes + part % 2 * C_BOX
        hopper.wait_for_all_stores_but_one()
        cuda.syncwarp()
        for square in unrolled(BOX_WIDTH // 16):
            for i in unrolled(4):
                first = part * BOX_WIDTH // 2 + 8 * square + 2 * i
                words[i] = pack_halves(sums[first], sums[first + 1])
            swizzled = (2 * square + lane // 16) ^ lane % 8
            hopper.store_matrices(box + lane % 16 * LINE + 16 * swizzled, words, 0)
        hopper.show_to_copy_engine()
        cuda.syncwarp()
        if lane == 0:
            hopper.store_box(c_map, left + part * BOX_WIDTH, top, box)


@cuda.jit(device=True, forceinline=True)
def _multiply_tiles(
    shared: int, maps: int, tiles_down: int, tiles_across: int, steps: int, warp: int
) -> None:
    sums = cuda.local.array(SUMS, float32)
    for i in unrolled(SUMS):
        sums[i] = 0
    c_map = maps + 2 * MAP_BYTES
    hopper.acquire_map(c_map)
    first_a = hopper.descriptor(shared + warp // 4 * (A_SLICE // 2))
    first_b = hopper.descriptor(shared + A_SLICE)
    turn, tile = 0, cuda.blockIdx.x // CLUSTER
    while tile < tiles_down * tiles_across:
        top, left = _corner(tile, tiles_down, tiles_across)
        tile += cuda.gridDim.x // CLUSTER
        step = 0
        while step < steps:
            stage, parity = _place_in_ring(turn)
            a, b = first_a + stage * (STAGE // 16), first_b + stage * (STAGE // 16)
            hopper.wait_for_phase(shared + FULL + 8 * stage, parity)
            hopper.start_products()
            for k in unrolled(DEPTH // 16):
                hopper.multiply(sums, 0, a + 2 * k, b + 2 * k, k > 0 or step > 0)
            hopper.wait_for_earlier_products()
            if step:
                _release(shared, turn - 1)
            turn, step = turn + 1, step + 1
        hopper.wait_for_all_products(sums, 0)
        _release(shared, turn - 1)
        _store_sums(sums, shared + RESULTS + warp * 2 * C_BOX, c_map, top + warp * WARP_ROWS, left)
    hopper.wait_for_all_stores()


@cuda.jit(launch_bounds=(THREADS, 1), lto=False)
def warpgroup_product(maps: Any, tiles_down: int, tiles_across: int, steps: int) -> None:
    hopper.launch_in_clusters(CLUSTER)
    shared = int32(shared_address(address(cuda.shared.array(SHARED, uint8, alignment=1024))))
    # The shuffle tells the compiler that a warp's lanes agree.
    warp = cuda.shfl_sync(ALL_LANES, int32(cuda.threadIdx.x // 32), 0)
    if cuda.threadIdx.x < STAGES:
        hopper.init_barrier(shared + FULL + 8 * cuda.threadIdx.x, 1)
        hopper.init_barrier(shared + EMPTY + 8 * cuda.threadIdx.x, MULTIPLYING_WARPS * CLUSTER)
    hopper.sync_cluster()

    if warp < MULTIPLYING_WARPS:
        _multiply_tiles(shared, address(maps), tiles_down, tiles_across, steps, warp)
    elif cuda.laneid == 0:
        _fill_ring(shared, address(maps), tiles_down, tiles_across, steps)
    # No block may leave while another can still signal its barriers.
    hopper.sync_cluster()


def _lines_overlap(matrix: Any, axis: int) -> bool:
    """A tensor map's pitch must hold a whole line."""
    return bool(matrix.shape[1 - axis] > 1 and matrix.strides[1 - axis] < 2 * matrix.shape[axis])


def fits(a: Any, b: Any, c: Any) -> bool:
    lines = ((a, 1), (b, 0), (c, 1))
    # The copy engine clips a store to whole pieces of 16 bytes, so it would write past a row's end.
    return c.shape[1] % 8 == 0 and all(
        0 < min(matrix.shape) <= max(matrix.shape) < 2**30
        and hardware.has_vector_rows(matrix, axis)
        and not _lines_overlap(matrix, axis)
        for matrix, axis in lines
    )


def launch(a: Any, b: Any, c: Any) -> None:
    maps = tensor_maps(
        Boxes.of(a, 1, ROWS), Boxes.of(b, 0, COLUMNS // CLUSTER), Boxes.of(c, 1, WARP_ROWS)
    )
    tiles_down, tiles_across = -(-c.shape[0] // (ROWS * CLUSTER)), -(-c.shape[1] // COLUMNS)
    clusters = min(tiles_down * tiles_across, hardware.multiprocessors() // CLUSTER)
    steps = -(-a.shape[1] // DEPTH)
    warpgroup_product[clusters * CLUSTER, THREADS](maps, tiles_down, tiles_across, steps)
