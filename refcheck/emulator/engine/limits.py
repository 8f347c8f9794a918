"""The launches that a GPU refuses. The figures are an H100's."""

import math

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
# More takes an opt-in, or for static arrays a build for the very GPU.
PORTABLE_SHARED_BYTES = 48 * 1024
MAX_SHARED_BYTES = 227 * 1024
MAX_LOCAL_BYTES = 512 * 1024
MAX_CONSTANT_BYTES = 64 * 1024
# More than 8 take an opt-in.
MAX_CLUSTER_BLOCKS = 16
MULTIPROCESSORS = 132
THREADS_PER_MULTIPROCESSOR = 2048
_BLOCKS_PER_MULTIPROCESSOR = 32
_SHARED_BYTES_PER_MULTIPROCESSOR = 228 * 1024
_SHARED_BYTES_RESERVED = 1024
# A multiprocessor has four parts, each with its own registers, which a warp takes 256 at a time.
_PARTS, _REGISTERS_PER_PART, _REGISTER_UNIT = 4, 16384, 256


class LaunchError(Exception):
    """A GPU would refuse the launch."""


def _warps_that_fit(registers: int) -> int:
    return _PARTS * (_REGISTERS_PER_PART // (-(-32 * registers // _REGISTER_UNIT) * _REGISTER_UNIT))


def resident_blocks(threads: int, shared_bytes: int, registers: int = 1) -> int:
    """The most blocks that can be on the GPU at once."""
    return MULTIPROCESSORS * min(
        _BLOCKS_PER_MULTIPROCESSOR,
        min(THREADS_PER_MULTIPROCESSOR // 32, _warps_that_fit(registers)) // -(-threads // 32),
        _SHARED_BYTES_PER_MULTIPROCESSOR // (shared_bytes + _SHARED_BYTES_RESERVED),
    )


def check_shape(grid: tuple[int, ...], block: tuple[int, ...], registers: int = 1) -> None:
    for name, shape, most in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        for axis, length, limit in zip("xyz", shape, most, strict=False):
            if not 1 <= length <= limit:
                raise LaunchError(f"the {name} has {axis} = {length}; it must be 1 to {limit}")
    threads = math.prod(block)
    if threads > MAX_THREADS:
        raise LaunchError(f"a block has {threads} threads; the most is {MAX_THREADS}")
    if threads > (most_threads := 32 * _warps_that_fit(registers)):
        raise LaunchError(
            f"a block has {threads} threads, but with {registers} registers each only "
            f"{most_threads} fit; use smaller blocks, or __launch_bounds__({threads})"
        )


def check_cluster(grid: tuple[int, ...], cluster: tuple[int, ...]) -> None:
    if not 1 <= math.prod(cluster) <= MAX_CLUSTER_BLOCKS:
        raise LaunchError(f"a cluster is {cluster}; it must have 1 to {MAX_CLUSTER_BLOCKS} blocks")
    if any(length % size for length, size in zip(grid, cluster, strict=True)):
        raise LaunchError(f"the grid {grid} is no whole number of clusters {cluster}")


def check_cooperative(blocks: int, fitting: int) -> None:
    if blocks > fitting:
        raise LaunchError(
            f"a grid sync needs all {blocks} blocks on the GPU at once, and at most {fitting} fit"
        )
