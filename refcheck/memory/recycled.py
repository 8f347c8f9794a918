"""Poison the memory that a kernel is about to be given for its own result.

Allocators hand back what was freed last. That may be the reference's result or an earlier run's,
and then a kernel that writes nothing would look right.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from refcheck.gpu import driver
from refcheck.memory.patterns import Fill

# NaN in every floating type; and for the second run, a large number.
_BYTES = (0xFF, 0x7B)
# malloc maps anything larger afresh, as zeros.
_LARGEST_RECYCLED = 2**25


def _decoys(allocate: Callable[[int], Any], sizes: Iterable[int]) -> None:
    """Take and poison the blocks that these sizes would get, and free them all together."""
    held = []
    with contextlib.suppress(MemoryError, RuntimeError):
        for size in sizes:
            held.append(allocate(size))


def _several(sizes: Iterable[int]) -> list[int]:
    # Small blocks wait in lists of up to seven, NumPy's on top of malloc's.
    return [size for size in sizes for _ in range(16 if size < 2**18 else 2)]


def _in_torch_cache(torch: Any, device: int) -> list[int]:
    stream = torch.cuda.current_stream(device).cuda_stream
    free = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], segment["stream"]) == (device, stream)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    return sorted(free, reverse=True)


def _on_gpu(sizes: list[int], byte: int, device: int) -> None:
    def from_the_driver(size: int) -> Any:
        memory = driver.DeviceMemory(device, size)
        with driver.context(device):
            driver.checked(driver.api().cuMemsetD8(memory.address, byte, size))
        return memory

    _decoys(from_the_driver, sizes)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        options = {"dtype": torch.uint8, "device": f"cuda:{device}"}
        for wanted in (_several(sizes), _in_torch_cache(torch, device)):
            _decoys(lambda size: torch.full((size,), byte, **options), wanted)
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()
            _decoys(lambda size: cupy.full(size, byte, "u1"), _several(sizes))


def poison_recycled(sizes: list[int], devices: set[int], fill: Fill) -> None:
    """`sizes` are those, in bytes, that the results may have."""
    byte = _BYTES[fill.poison < 0]
    for device in devices:
        _on_gpu(sizes, byte, device)
    on_host = _several(size for size in sizes if size <= _LARGEST_RECYCLED)
    if torch := sys.modules.get("torch"):
        _decoys(lambda size: torch.full((size,), byte, dtype=torch.uint8, device="cpu"), on_host)
    _decoys(lambda size: np.full(size, byte, np.uint8), on_host)
