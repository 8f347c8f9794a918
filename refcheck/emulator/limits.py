"""The launches and the memory of Numba kernels that a GPU refuses."""

import math
from typing import Any

from refcheck.emulator.compiler.layout import CompileError, Layout, size_of
from refcheck.emulator.compiler.origins import Origin
from refcheck.emulator.engine import limits
from refcheck.emulator.engine.limits import (
    MAX_CONSTANT_BYTES,
    MAX_LOCAL_BYTES,
    MAX_SHARED_BYTES,
    MAX_THREADS,
    PORTABLE_SHARED_BYTES,
    LaunchError,
    resident_blocks,
)
from refcheck.gpu.numba_target import Launch


def check_shape(launch: Launch) -> None:
    limits.check_shape(launch.grid, launch.block)
    threads = math.prod(launch.block)
    bounds: Any = launch.dispatcher.targetoptions.get("launch_bounds") or MAX_THREADS
    promised = bounds[0] if isinstance(bounds, tuple) else bounds
    if threads > promised:
        raise LaunchError(f"a block has {threads} threads, but launch_bounds allows {promised}")
    if launch.dispatcher.targetoptions.get("device"):
        raise LaunchError(f"{launch.function.__name__} is a device function, not a kernel")


def check_memory(launch: Launch, layout: Layout) -> None:
    static = layout.static_shared_bytes
    if static > MAX_SHARED_BYTES:
        largest = max((arrays[0] for arrays in layout.shared), key=size_of)
        message = f"Its shared arrays take {static} bytes; the most is {MAX_SHARED_BYTES}."
        raise CompileError(message, largest.origin)
    constant = sum({array.tobytes(): array.nbytes for _, array in layout.constants}.values())
    if constant > MAX_CONSTANT_BYTES:
        raise CompileError(
            f"Its constant arrays take {constant} bytes; the most is {MAX_CONSTANT_BYTES}. "
            "Pass them as arguments.",
            Origin(),
        )
    shared = static + launch.shared_bytes
    if launch.shared_bytes < 0 or (launch.shared_bytes and shared > PORTABLE_SHARED_BYTES):
        raise LaunchError(
            f"a block asks for {launch.shared_bytes} bytes of dynamic shared memory beside "
            f"{static} static ones; the most for both is {PORTABLE_SHARED_BYTES}"
        )
    if layout.local_bytes > MAX_LOCAL_BYTES:
        raise LaunchError(
            f"a thread's local arrays take {layout.local_bytes} bytes; "
            f"the most is {MAX_LOCAL_BYTES}"
        )
    if layout.cooperative:
        fitting = resident_blocks(math.prod(launch.block), shared)
        limits.check_cooperative(math.prod(launch.grid), fitting)
