"""Poison the free memory from which a kernel will allocate its results."""

import contextlib
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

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
# While these figures of PyTorch's stay as they are, so do its free blocks.
_STATE = "reserved_bytes", "active", "active_bytes", "inactive_split", "inactive_split_bytes"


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


def _in_torch_cache(torch: Any, device: int, stream: int, wanted: list[int]) -> list[int]:
    """The sizes of the free blocks that results of these sizes may get, after temporaries."""
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        # The pools of CUDA graphs serve nobody else.
        if (segment["device"], segment["stream"]) != (device, stream) or any(
            segment["segment_pool_id"]
        ):
            continue
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            # A request that no free block of its pool fits would grow the cache, in every run.
            piece = _LARGEST_SMALL if segment["segment_type"] == "small" else size
            sizes += [min(piece, size - start) for start in range(0, size, piece)]
    # The best fit comes first, so large blocks, as a reference leaves, are out of reach.
    chosen, room, largest = [], _SPARE * sum(wanted), max(wanted)
    for size in sorted(sizes):
        if room > 0:
            chosen.append(size)
            room -= size * (size >= largest)
    return chosen


class _Poisoned(NamedTuple):
    """PyTorch's cache, as it was left. To list its blocks takes longer than many kernels do."""

    state: tuple[int, ...]
    # The bytes that it had handed out in all its life.
    served: int
    blocks: list[int]


_poisoned: dict[int, _Poisoned] = {}


def _with_torch(torch: Any, sizes: list[int], byte: int, device: int, is_repeat: bool) -> None:
    def poison(wanted: list[int]) -> None:
        _decoys(lambda size: torch.full((size,), byte, dtype=torch.uint8, device=device), wanted)

    def state_now() -> tuple[tuple[int, ...], int]:
        figures = torch.cuda.memory_stats_as_nested_dict(device)
        state = stream, *(figures[name]["all"]["current"] for name in _STATE)
        return state, figures["allocated_bytes"]["all"]["allocated"]

    if not _lists_blocks(torch):
        poison(_several(sizes))
        return
    stream, last = torch.cuda.current_stream(device).cuda_stream, _poisoned.get(device)
    if is_repeat and last and (now := state_now())[0] == last.state:
        # The best fit never passes over a block that holds all that was asked for since.
        blocks, since = last.blocks, max(now[1] - last.served, _LARGEST_SMALL + 1)
        used = [min(size, since) for size in blocks[: bisect_left(blocks, since) + 1]]
    else:
        poison(_several(sizes))
        blocks = used = _in_torch_cache(torch, device, stream, sizes)
    poison(used[::-1])
    _poisoned[device] = _Poisoned(*state_now(), blocks)


def _on_gpu(sizes: list[int], byte: int, device: int, is_repeat: bool) -> None:
    def from_the_driver(size: int) -> Any:
        memory = driver.DeviceMemory(device, size)
        with driver.context(device):
            driver.checked(driver.api().cuMemsetD8(memory.address, byte, size))
        return memory

    _decoys(from_the_driver, [] if is_repeat else sizes)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        _with_torch(torch, sizes, byte, device, is_repeat)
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
