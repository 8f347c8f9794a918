"""Memory between two fences: addresses that are reserved, and fault when touched."""

import ctypes
import mmap
import weakref

import numpy as np

from refcheck.arrays.view import View
from refcheck.gpu import driver
from refcheck.gpu.driver import api, checked

# Reserved addresses cost nothing, so a fence is wide enough for an access many rows away.
FENCE = 2**26


def _rounded_up(size: int, unit: int) -> int:
    return max(size + -size % unit, unit)


def _on_host(size: int) -> tuple[int, int, object]:
    size = _rounded_up(size, mmap.PAGESIZE)
    mapping = np.frombuffer(mmap.mmap(-1, size + 2 * FENCE, flags=mmap.MAP_PRIVATE), np.uint8)
    start = mapping.ctypes.data + FENCE
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for fence in (start - FENCE, start + size):
        if protect(fence, FENCE, 0):
            raise OSError(ctypes.get_errno(), "a guard page could not be protected")
    return start, size, mapping


def _unmap(start: int, size: int) -> None:
    api().cuMemUnmap(start, size)
    api().cuMemAddressFree(start - FENCE, size + 2 * FENCE)


class _DeviceMapping:
    def __init__(self, size: int, device: int) -> None:
        cuda = api()
        kind = cuda.CUmemAllocationProp()
        kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = device
        access = cuda.CUmemAccessDesc()
        access.location = kind.location
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with driver.context(device) as context, driver.running_out_of_memory(size):
            self.size = _rounded_up(size, checked(cuda.cuMemGetAllocationGranularity(kind, least)))
            memory = checked(cuda.cuMemCreate(self.size, kind, 0))
            try:
                reserved = checked(cuda.cuMemAddressReserve(self.size + 2 * FENCE, 0, 0, 0))
                self.start = int(reserved) + FENCE
                weakref.finalize(
                    self, context.release, _unmap, self.start, self.size
                ).atexit = False
                checked(cuda.cuMemMap(self.start, self.size, 0, memory, 0))
                checked(cuda.cuMemSetAccess(self.start, self.size, [access], 1))
            finally:
                # The mapping alone keeps the memory from here on.
                cuda.cuMemRelease(memory)


def allocate_fenced(size: int, device: int | None) -> View:
    """All the bytes between the fences: `size` or more, in whole pages."""
    if device is None:
        start, size, owner = _on_host(size)
    else:
        owner = mapping = _DeviceMapping(size, device)
        start, size = mapping.start, mapping.size
    return View(start, (size,), (1,), np.dtype(np.uint8), device, owner)
