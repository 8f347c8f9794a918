"""What a GPU refuses. The figures are an H100's."""

import math
from typing import Any

from refcheck.emulator.arguments import LaunchError
from refcheck.emulator.compiler.layout import CompileError, Layout, size_of
from refcheck.emulator.compiler.origins import Origin
from refcheck.gpu.numba_target import Launch

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_SHARED_BYTES = 48 * 1024
# numba-cuda builds for the very GPU from Hopper on, and then static arrays may take all there is.
MAX_STATIC_SHARED_BYTES = 227 * 1024
MAX_LOCAL_BYTES = 512 * 1024
MAX_CONSTANT_BYTES = 64 * 1024
MULTIPROCESSORS = 132
THREADS_PER_MULTIPROCESSOR = 2048
_BLOCKS_PER_MULTIPROCESSOR = 32
_SHARED_BYTES_PER_MULTIPROCESSOR = 228 * 1024
_SHARED_BYTES_RESERVED = 1024


def resident_blocks(threads: int, shared_bytes: int) -> int:
    """The most blocks that can be on the GPU at once, were registers free."""
    return MULTIPROCESSORS * min(
        _BLOCKS_PER_MULTIPROCESSOR,
        THREADS_PER_MULTIPROCESSOR // (-(-threads // 32) * 32),
        _SHARED_BYTES_PER_MULTIPROCESSOR // (shared_bytes + _SHARED_BYTES_RESERVED),
    )


def check_shape(launch: Launch) -> None:
    for name, shape, most in (("grid", launch.grid, MAX_GRID), ("block", launch.block, MAX_BLOCK)):
        for axis, length, limit in zip("xyz", shape, most, strict=False):
            if not 1 <= length <= limit:
                raise LaunchError(f"the {name} has {axis} = {length}; it must be 1 to {limit}")
    threads = math.prod(launch.block)
    if threads > MAX_THREADS:
        raise LaunchError(f"a block has {threads} threads; the most is {MAX_THREADS}")
    bounds: Any = launch.dispatcher.targetoptions.get("launch_bounds") or MAX_THREADS
    promised = bounds[0] if isinstance(bounds, tuple) else bounds
    if threads > promised:
        raise LaunchError(f"a block has {threads} threads, but launch_bounds allows {promised}")
    if launch.dispatcher.targetoptions.get("device"):
        raise LaunchError(f"{launch.function.__name__} is a device function, not a kernel")


def check_memory(launch: Launch, layout: Layout) -> None:
    static = layout.static_shared_bytes
    if static > MAX_STATIC_SHARED_BYTES:
        largest = max((arrays[0] for arrays in layout.shared), key=size_of)
        message = f"Its shared arrays take {static} bytes; the most is {MAX_STATIC_SHARED_BYTES}."
        raise CompileError(message, largest.origin)
    constant = sum({array.tobytes(): array.nbytes for _, array in layout.constants}.values())
    if constant > MAX_CONSTANT_BYTES:
        raise CompileError(
            f"Its constant arrays take {constant} bytes; the most is {MAX_CONSTANT_BYTES}. "
            "Pass them as arguments.",
            Origin(),
        )
    shared = static + launch.shared_bytes
    if launch.shared_bytes < 0 or (launch.shared_bytes and shared > MAX_SHARED_BYTES):
        raise LaunchError(
            f"a block asks for {launch.shared_bytes} bytes of dynamic shared memory beside "
            f"{static} static ones; the most for both is {MAX_SHARED_BYTES}"
        )
    if layout.local_bytes > MAX_LOCAL_BYTES:
        raise LaunchError(
            f"a thread's local arrays take {layout.local_bytes} bytes; "
            f"the most is {MAX_LOCAL_BYTES}"
        )
    blocks, fitting = math.prod(launch.grid), resident_blocks(math.prod(launch.block), shared)
    if layout.cooperative and blocks > fitting:
        raise LaunchError(
            f"a grid sync needs all {blocks} blocks on the GPU at once, and at most {fitting} fit"
        )
