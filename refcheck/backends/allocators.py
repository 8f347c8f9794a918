"""Poison the free memory from which a kernel will allocate its results."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from refcheck.backends.poison import FillPatterns
from refcheck.gpu import driver

# NaN in every floating type; and for the second run, a large number.
_BYTES = (0xFF, 0x7B)
# Smaller blocks wait in lists of up to seven, NumPy's on top of malloc's.
_SMALLEST_UNLISTED = 2**18
# malloc maps anything larger afresh, as zeros.
_LARGEST_RECYCLED = 2**25
# PyTorch serves requests up to this size from a pool of their own.
_LARGEST_SMALL = 2**20
# A kernel's temporaries, as a multiple of its results, that poisoned memory is sure to outlast.
_SPARE = 64


def _decoys(allocate: Callable[[int], Any], sizes: Iterable[int]) -> None:
    """Take and poison the blocks that these sizes would get, and free them all together."""
    held = []
    with contextlib.suppress(MemoryError, RuntimeError):
        for size in sizes:
            held.append(allocate(size))


def _several(sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes for _ in range(16 if size < _SMALLEST_UNLISTED else 2)]


def _for_malloc(sizes: list[int]) -> list[int]:
    """An aligned block leaves scraps when freed, so the next may lie elsewhere, or a little on."""
    large = [size for size in sizes if size >= _SMALLEST_UNLISTED for _ in range(4)]
    return [*(size + 4096 for size in large), *_several(sizes)]


def _lists_blocks(torch: Any) -> bool:
    """cudaMallocAsync and plugged-in allocators cannot."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def sizes_for_torch(sizes: list[int]) -> list[int]:
    """Each result needs a decoy of its own, unless the free blocks can be listed."""
    return sorted(set(sizes)) if _lists_blocks(sys.modules["torch"]) else sizes


def _state_of_cache(torch: Any, device: int) -> tuple[int, ...]:
    figures = torch.cuda.memory_stats_as_nested_dict(device)
    names = "segment", "reserved_bytes", "active", "active_bytes", "inactive_split"
    return tuple(figures[name]["all"]["current"] for name in (*names, "inactive_split_bytes"))


@lru_cache(1)
def _free_blocks(device: int, stream: int, state: tuple[int, ...]) -> list[int]:
    """Their sizes, ascending. To list them takes longer than many kernels do."""
    sizes = []
    for segment in sys.modules["torch"].cuda.memory_snapshot():
        # The pools of CUDA graphs serve nobody else.
        if (segment["device"], segment["stream"]) != (device, stream) or any(
            segment["segment_pool_id"]
        ):
            continue
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            # A request that no free block of its pool fits would grow the cache, in every run.
            piece = _LARGEST_SMALL if segment["segment_type"] == "small" else size
            sizes += [min(piece, size - start) for start in range(0, size, piece)]
    return sorted(sizes)


def _in_torch_cache(torch: Any, device: int, wanted: list[int], is_repeat: bool) -> list[int]:
    """The sizes of the free blocks that results of these sizes may get, after temporaries."""
    if not _lists_blocks(torch):
        return []
    if not is_repeat:
        _free_blocks.cache_clear()
    stream = torch.cuda.current_stream(device).cuda_stream
    # The best fit comes first, so large blocks, as a reference leaves, are out of reach.
    chosen, room, largest = [], _SPARE * sum(wanted), max(wanted)
    for size in _free_blocks(device, stream, _state_of_cache(torch, device)):
        if room > 0:
            chosen.append(size)
            room -= size * (size >= largest)
    return chosen[::-1]


def _on_gpu(sizes: list[int], byte: int, device: int, is_repeat: bool) -> None:
    def from_the_driver(size: int) -> Any:
        memory = driver.DeviceMemory(device, size)
        with driver.context(device):
            driver.checked(driver.api().cuMemsetD8(memory.address, byte, size))
        return memory

    def from_torch(size: int) -> Any:
        return torch.full((size,), byte, dtype=torch.uint8, device=device)

    _decoys(from_the_driver, [] if is_repeat else sizes)
    torch: Any = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        _decoys(from_torch, _several(sizes))
        _decoys(from_torch, _in_torch_cache(torch, device, sizes, is_repeat))
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()
            _decoys(lambda size: cupy.full(size, byte, "u1"), _several(sizes))


def poison_allocators(
    sizes: list[int], devices: Collection[int | None], fill: FillPatterns, *, is_repeat: bool
) -> None:
    """Poison the memory that a kernel is about to be given for results of these sizes, in bytes.

    Allocators hand back what was freed last. That may be the reference's result or an earlier
    run's, and then a kernel that writes nothing would look right. None stands for the host.

    `is_repeat` says that only runs on PyTorch's cache have followed the last call.
    """
    byte = _BYTES[fill.poison < 0]
    for device in devices:
        if device is not None:
            _on_gpu(sizes, byte, device, is_repeat)
    if None not in devices:
        return
    on_host = _for_malloc([size for size in sizes if size <= _LARGEST_RECYCLED])
    if torch := sys.modules.get("torch"):
        _decoys(lambda size: torch.full((size,), byte, dtype=torch.uint8, device="cpu"), on_host)
    _decoys(lambda size: np.full(size, byte, np.uint8), on_host)
