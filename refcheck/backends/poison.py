"""The bytes that fill outputs, workspaces, redzones and free memory before a run."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.dtypes import DType, bits_type, float_info, is_inexact, part_type
from refcheck.gpu import driver

Side = Literal["front", "back"]


class FillPatterns(NamedTuple):
    """Which arguments get the second of two patterns, in their poison and in their guards.

    Each field has a bit for each argument. The first pattern is NaN wherever the type has one, and
    else a large negative integer. The second is large, finite and positive, since a maximum or a
    comparison can swallow NaN.
    """

    poison: int
    guard: int
    # The end of the arrays that lies at a page's edge, and which of them have a fence there.
    side: Side | None = None
    fenced: int = 0
    # Which configuration an autotuned kernel takes on the emulator.
    configuration: int = 0
    # A kernel's parameter that gets NaN after a backward launch races on it, to show what it feeds.
    dyed: str = ""


FIRST, SECOND = FillPatterns(0, 0), FillPatterns(-1, -1)


def _float_bits(dtype: DType, variant: int, salt: int) -> int:
    if dtype.itemsize == 1:
        with np.errstate(invalid="ignore"):
            values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
        nans = np.flatnonzero(np.isnan(values))
        if variant == 0 and nans.size:
            return int(nans[salt % nans.size])
        # The finite values in order, without the unused high bits of a type under one byte.
        finite = np.unique(np.where(np.isfinite(values), values, 0), return_index=True)[1]
        return int(finite[(salt % 6) if variant == 0 else -2 - salt % 6])
    mantissa = float_info(dtype).nmant
    exponent = (1 << (8 * dtype.itemsize - 1 - mantissa)) - 1
    # The top bit of the payload stays clear: arithmetic on a signalling NaN changes its bits.
    payloads = (1 << (mantissa - 1)) - 1
    payload = 1 + (0x5A5A5A5A5A5A5 + salt) % payloads
    return ((exponent if variant == 0 else exponent - exponent // 8) << mantissa) | payload


@cache
def pattern(dtype: DType, variant: int, salt: int) -> Array:
    """One element. Each `salt` gives other bytes, so that a copy of another pattern shows."""
    part = part_type(dtype)
    if is_inexact(dtype) and part.itemsize <= 8:
        words = np.full(dtype.itemsize // part.itemsize, _float_bits(part, variant, salt), "u8")
        raw = words.astype(bits_type(part)).view(np.uint8)
    else:
        raw = np.full(dtype.itemsize, (0xA5, 0x5A)[variant] + salt % 37, np.uint8)
    return raw.view(dtype).reshape(())


def poison(dtype: DType, fill: FillPatterns, number: int) -> Array:
    """What argument `number` holds until the kernel writes it."""
    return pattern(dtype, fill.poison >> number & 1, 2 * number)


def guard_pattern(dtype: DType, fill: FillPatterns, number: int) -> Array:
    return pattern(dtype, fill.guard >> number & 1, 2 * number + 1)


# NaN in every floating type; and for the second run, a large number.
_BYTES = (0xFF, 0x7B)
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
    # Small blocks wait in lists of up to seven, NumPy's on top of malloc's.
    return [size for size in sizes for _ in range(16 if size < 2**18 else 2)]


def _lists_blocks(torch: Any) -> bool:
    """cudaMallocAsync and plugged-in allocators cannot."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def sizes_for_torch(sizes: list[int]) -> list[int]:
    """Each result needs a decoy of its own, unless the free blocks can be listed."""
    return sorted(set(sizes)) if _lists_blocks(sys.modules["torch"]) else sizes


def _in_torch_cache(torch: Any, device: int, wanted: list[int]) -> list[int]:
    """The sizes of the free blocks that results of these sizes may get, after temporaries."""
    if not _lists_blocks(torch):
        return []
    stream = torch.cuda.current_stream(device).cuda_stream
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
    chosen, room = [], _SPARE * sum(wanted)
    for size in sorted(sizes):
        if room > 0:
            chosen.append(size)
            room -= size * (size >= max(wanted))
    return chosen[::-1]


def _on_gpu(sizes: list[int], byte: int, device: int) -> None:
    def from_the_driver(size: int) -> Any:
        memory = driver.DeviceMemory(device, size)
        with driver.context(device):
            driver.checked(driver.api().cuMemsetD8(memory.address, byte, size))
        return memory

    _decoys(from_the_driver, sizes)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        options = {"dtype": torch.uint8, "device": f"cuda:{device}"}
        for wanted in (_several(sizes), _in_torch_cache(torch, device, sizes)):
            _decoys(lambda size: torch.full((size,), byte, **options), wanted)
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(device):
            cupy.get_default_memory_pool().free_all_blocks()
            _decoys(lambda size: cupy.full(size, byte, "u1"), _several(sizes))


def poison_allocators(
    sizes: list[int], devices: Collection[int | None], fill: FillPatterns
) -> None:
    """Poison the memory that a kernel is about to be given for results of these sizes, in bytes.

    Allocators hand back what was freed last. That may be the reference's result or an earlier
    run's, and then a kernel that writes nothing would look right. None stands for the host.
    """
    byte = _BYTES[fill.poison < 0]
    for device in devices:
        if device is not None:
            _on_gpu(sizes, byte, device)
    if None not in devices:
        return
    on_host = _several(size for size in sizes if size <= _LARGEST_RECYCLED)
    if torch := sys.modules.get("torch"):
        _decoys(lambda size: torch.full((size,), byte, dtype=torch.uint8, device="cpu"), on_host)
    _decoys(lambda size: np.full(size, byte, np.uint8), on_host)
