"""The memory that host code allocates."""

import contextlib
import enum
import functools
import mmap
import os
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from refcheck.emulator.engine.address_space import ALIGNMENT
from refcheck.emulator.memory import WRITTEN, ArrayExtent, Tracked
from refcheck.emulator.page_watch import Pinned
from refcheck.emulator.places import at_place
from refcheck.emulator.runtime import windows
from refcheck.emulator.runtime.calls import Call, CallError, Error, NativeHost
from refcheck.emulator.session import Session
from refcheck.errors import UnsupportedError

MEMORY_BYTES = 80 * 2**30
# NaN in float32 and in float64. Host code is unlikely to write these very bytes.
_POISON = np.uint32(0x7FF7A5C3)
# A larger allocation is left as zeros, so that only the pages which are used take memory.
_MOST_POISONED_BYTES = 2**28
_MAP_NORESERVE = 0x4000
# Beside a byte that is used stand its mark, its shadow, and copies from before a launch.
_BYTES_PER_BYTE = 6


class MemoryKind(enum.IntEnum):
    DEVICE, PINNED, MANAGED, REGISTERED = range(4)


@dataclass(frozen=True)
class _Origin:
    """Looks its line up only if a finding needs it."""

    call: Call

    def __str__(self) -> str:
        return f"the memory from the {self.call.name}{at_place(self.call.place())}"


@dataclass(eq=False)
class RuntimeAllocation:
    kind: MemoryKind
    span: ArrayExtent
    # As host code has it.
    address: int
    storage: np.ndarray | None = None
    pinned: Pinned | None = None
    # Of registered memory in another process, which is a copy here: whether kernels can reach it.
    is_mapped: bool = False
    # A graph's memory is there again at each launch, at the same address.
    is_in_graph: bool = False

    @property
    def size(self) -> int:
        return self.span.end - self.span.start

    @property
    def is_mirror(self) -> bool:
        return self.kind == MemoryKind.REGISTERED and self.address != self.span.start


@functools.cache
def machine_bytes() -> int:
    """A container may have less than its machine."""
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        return min(whole, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return whole


def _zeros(size: int) -> np.ndarray:
    if size <= _MOST_POISONED_BYTES:
        return np.zeros(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)


def _poison(span: ArrayExtent) -> None:
    data = span.bytes()
    if data.size <= _MOST_POISONED_BYTES:
        data[data.size // 4 * 4 :] = 0xFF
        data[: data.size // 4 * 4].view(np.uint32)[:] = _POISON
    span.marks = _zeros(data.size)


def _span(start: int, size: int, call: Call) -> ArrayExtent:
    whole = Tracked(None, start, (size,), (1,), 1)
    return ArrayExtent(start, start + size, arrays=[whole], origin=_Origin(call))


class Allocations:
    session: Session

    def __init__(self, host: NativeHost) -> None:
        self._host = host
        # By address.
        self._live: dict[int, RuntimeAllocation] = {}
        # So that a use after free can be named.
        self._freed: deque[RuntimeAllocation] = deque(maxlen=1024)
        # For each span that has been used, how many of its bytes.
        self._used: dict[ArrayExtent, int] = {}

    @property
    def bytes_in_use(self) -> int:
        return sum(each.size for each in self._live.values() if each.kind == MemoryKind.DEVICE)

    def attach(self, session: Session) -> None:
        """An extension's memory outlives a session."""
        self.session = session
        for each in self._live.values():
            self._show(each)

    def _show(self, allocation: RuntimeAllocation) -> None:
        memory, span = self.session.memory, allocation.span
        if not any(other.start < span.end and span.start < other.end for other in memory.spans):
            memory.spans = [*memory.spans, span]
        if allocation.pinned:
            self.session.order.pin(allocation.pinned)

    def _add(
        self, kind: MemoryKind, span: ArrayExtent, address: int, storage: np.ndarray | None
    ) -> int:
        allocation = self._live[address] = RuntimeAllocation(kind, span, address, storage)
        if kind != MemoryKind.DEVICE:
            owns_pages = kind != MemoryKind.REGISTERED
            allocation.pinned = Pinned(span, span.start, span.end, self._host, address, owns_pages)
        self._show(allocation)
        return address

    def device_address(self, span: ArrayExtent, address: int) -> int:
        """What host code has for the emulator's address in a span."""
        if not self._host.is_this_process:
            return self.for_engine(span, address)
        return windows.address_of(span, span.start, span.end - span.start) + address - span.start

    def for_engine(self, span: ArrayExtent, address: int) -> int:
        return self.session.address_space.start_of(span) + address - span.start

    def translate(self, data: np.ndarray) -> None:
        """Turns an extension's device pointers, in bytes that go to the device, into kernels'."""
        if self._host.is_this_process:
            words = data[: data.size // 8 * 8].view(np.uint64)
            for place in windows.pointers_in(words):
                if located := self.locate(int(words[place])):
                    words[place] = self.for_engine(*located[:2])

    def allocate(self, call: Call, kind: MemoryKind, size: int) -> int:
        if not size:
            return 0
        if size + self.bytes_in_use > MEMORY_BYTES:
            text = f"The {call.name}{at_place(call.place())} asks for {size:,} bytes, and fails."
            self.session.warn(("memory", call.place()), text + " An H100 has 80 GiB.")
            raise CallError(Error.OUT_OF_MEMORY)
        if kind == MemoryKind.DEVICE:
            storage = _zeros(size + 2 * ALIGNMENT)
            span = _span(storage.ctypes.data + -storage.ctypes.data % ALIGNMENT, size, call)
            address = self.device_address(span, span.start)
        else:
            storage, span = None, _span(address := self._host.share(size), size, call)
        _poison(span)
        return self._add(kind, span, address, storage)

    def require_room(self, call: Call, span: ArrayExtent, size: int) -> None:
        """Memory costs nothing until it is used, and then too much would end the process."""
        if span.origin and size > self._used.get(span, 0):
            self._used[span] = size
            if (used := sum(self._used.values())) * _BYTES_PER_BYTE > machine_bytes():
                raise UnsupportedError(
                    f"the host code uses {used / 2**30:.1f} GiB of device memory"
                    f"{at_place(call.place())}; to check that takes {_BYTES_PER_BYTE} times as "
                    f"much, and this machine has {machine_bytes() / 2**30:.1f} GiB; "
                    "run a smaller problem"
                )

    def share_variable(self, call: Call, span: ArrayExtent) -> int:
        """Moves a `__managed__` variable, which no kernel has used yet, to managed memory."""
        values, size = span.bytes().copy(), span.end - span.start
        span.start = self._host.share(size)
        span.end, span.arrays = span.start + size, [replace(span.arrays[0], address=span.start)]
        span.bytes()[:] = values
        return self._add(MemoryKind.MANAGED, span, span.start, None)

    def register(self, call: Call, address: int, size: int) -> None:
        if self.holding(address):
            raise CallError(Error.ALREADY_REGISTERED)
        storage, start = None, address
        if not self._host.is_this_process:
            storage = np.zeros(size + ALIGNMENT, np.uint8)
            start = storage.ctypes.data + (address - storage.ctypes.data) % ALIGNMENT
        self._add(MemoryKind.REGISTERED, _span(start, size, call), address, storage)

    def freeable(self, call: Call, address: int, *kinds: MemoryKind) -> RuntimeAllocation:
        if (allocation := self._live.get(address)) and allocation.kind in kinds:
            return allocation
        if kinds == (MemoryKind.REGISTERED,):
            raise CallError(Error.NOT_REGISTERED)
        if allocation:
            problem = f"{allocation.span.origin}, which another function must free"
        elif freed := [each for each in self._freed if each.address == address]:
            problem = f"{freed[-1].span.origin} a second time"
        else:
            problem = "a pointer that no allocation of its kind gave"
        finding = call.finding("crash", f"The {call.name}{{at}} frees {problem}.")
        raise CallError(Error.INVALID_VALUE, finding)

    def free(self, allocation: RuntimeAllocation) -> None:
        del self._live[allocation.address]
        span, memory = allocation.span, self.session.memory
        memory.spans = [other for other in memory.spans if other is not span]
        self._used.pop(span, None)
        if allocation.pinned:
            self.session.order.unpin(allocation.pinned)
        if allocation.kind in (MemoryKind.PINNED, MemoryKind.MANAGED):
            self._host.unshare(allocation.address, allocation.size)
        if allocation.kind != MemoryKind.REGISTERED:
            span.marks = None
            allocation.storage = allocation.storage if allocation.is_in_graph else None
            self._freed.append(allocation)

    def renew(self, allocation: RuntimeAllocation) -> None:
        if allocation in self._freed:
            self._freed.remove(allocation)
        self._live[allocation.address] = allocation
        _poison(allocation.span)
        self._show(allocation)

    def free_all(self) -> None:
        for allocation in list(self._live.values()):
            self.free(allocation)

    def holding(self, address: int) -> RuntimeAllocation | None:
        """Of those that are live, or else of the freed."""
        if allocation := self._live.get(address):
            return allocation
        everything = (*self._live.values(), *reversed(self._freed))
        return next((a for a in everything if a.address <= address < a.address + a.size), None)

    def is_freed(self, allocation: RuntimeAllocation) -> bool:
        return self._live.get(allocation.address) is not allocation

    def was_freed(self, span: ArrayExtent) -> bool:
        return span.origin is windows.FREED_TENSOR or any(a.span is span for a in self._freed)

    def shared(self) -> list[RuntimeAllocation]:
        """Those that the host can reach."""
        return [each for each in self._live.values() if each.kind != MemoryKind.DEVICE]

    def locate(self, address: int) -> tuple[ArrayExtent, int, MemoryKind | None] | None:
        """The span and the emulator's address; the kind is None for a plain tensor.

        None for pageable memory.
        """
        space = self.session.address_space
        if (span := space.span_at(address)) is not None:
            return span, address - space.start_of(span) + span.start, MemoryKind.DEVICE
        if window := windows.window_at(address):
            own = address - window.address + window.start
            return window.span_for(own, self.session.memory), own, MemoryKind.DEVICE
        if allocation := self.holding(address):
            span = allocation.span
            return span, address - allocation.address + span.start, allocation.kind
        if self._host.is_this_process:
            for span in self.session.memory.spans:
                if span.start <= address < span.end:
                    return span, address, None
        return None

    def note_padding(self, span: ArrayExtent, start: int, padding: np.ndarray) -> None:
        """A kernel has a pointer to structs there. A copy of one reads what no member writes."""
        if span.marks is not None and padding.any() and start >= span.start:
            marks = span.marks[start - span.start :]
            whole = marks[: marks.size - marks.size % padding.size]
            whole.reshape(-1, padding.size)[:, padding] = WRITTEN

    def after_write(self, span: ArrayExtent) -> None:
        """Kernels are faster with no marks to check."""
        if span.origin and span.marks is not None and span.marks[-1] and span.marks.all():
            span.marks = None

    def note_host_writes(self, span: ArrayExtent) -> None:
        """The host writes pinned and managed memory unseen, so what is not poison is written."""
        allocation = self._live.get(span.start)
        if span.marks is not None and allocation and allocation.kind != MemoryKind.DEVICE:
            whole = span.marks.size // 4 * 4
            words = span.marks[:whole].view(np.uint32)
            words[span.bytes()[:whole].view(np.uint32) != _POISON] = WRITTEN * 0x01010101
            span.marks[whole:] = WRITTEN
            self.after_write(span)
