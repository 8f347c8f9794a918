"""The memory that host code allocates, copies and fills."""

import contextlib
import enum
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from refcheck.emulator.engine.address_space import ALIGNMENT
from refcheck.emulator.memory import GAP, UNWRITTEN, WRITTEN, Footprint, Span, Tracked, bytes_at
from refcheck.emulator.page_watch import Pinned
from refcheck.emulator.places import at_place
from refcheck.emulator.runtime import windows
from refcheck.emulator.runtime.calls import Call, Error, NativeHost, Refused
from refcheck.emulator.session import Session
from refcheck.emulator.streams import Stream, Work
from refcheck.errors import UnsupportedError
from refcheck.wording import count_of

MEMORY_BYTES = 80 * 2**30
# NaN in float32 and in float64. Host code is unlikely to write these very bytes.
_POISON = np.uint32(0x7FF7A5C3)
# A larger allocation is left as zeros, so that only the pages which are used take memory.
_MOST_POISONED_BYTES = 2**28
_MAP_NORESERVE = 0x4000
# Beside a byte that is used stand its mark, its shadow, and copies from before a launch.
_BYTES_PER_BYTE = 6
# What each `cudaMemcpyKind` but the default says of the source and of the target.
_IS_ON_DEVICE = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}


class Kind(enum.IntEnum):
    DEVICE, PINNED, MANAGED, REGISTERED = range(4)


@dataclass(frozen=True)
class _Origin:
    """Looks its line up only if a finding needs it."""

    call: Call

    def __str__(self) -> str:
        return f"the memory from the {self.call.name}{at_place(self.call.place())}"


@dataclass(eq=False)
class Allocation:
    kind: Kind
    span: Span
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
        return self.kind == Kind.REGISTERED and self.address != self.span.start


@dataclass(frozen=True)
class Rows:
    """What one side of a copy or a fill covers."""

    address: int
    pitch: int
    width: int
    height: int
    # The bytes up to the end of its block of the host's heap, if it is in one.
    room: int = 2**64

    @property
    def extent(self) -> int:
        return (self.height - 1) * self.pitch + self.width

    def of(self, data: np.ndarray) -> np.ndarray:
        return np.ndarray((self.height, self.width), np.uint8, data.data, 0, (self.pitch, 1))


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


def _poison(span: Span) -> None:
    data = span.bytes()
    if data.size <= _MOST_POISONED_BYTES:
        data[data.size // 4 * 4 :] = 0xFF
        data[: data.size // 4 * 4].view(np.uint32)[:] = _POISON
    span.marks = _zeros(data.size)


def _span(start: int, size: int, call: Call) -> Span:
    whole = Tracked(None, start, (size,), (1,), 1)
    return Span(start, start + size, arrays=[whole], origin=_Origin(call))


class Allocations:
    session: Session

    def __init__(self, host: NativeHost) -> None:
        self._host = host
        # By address.
        self._live: dict[int, Allocation] = {}
        # So that a use after free can be named.
        self._freed: deque[Allocation] = deque(maxlen=1024)
        # Where the last fill of each span ended.
        self._fill_ends: weakref.WeakKeyDictionary[Span, int] = weakref.WeakKeyDictionary()
        # The blocks, and the threads in each, of the launches that had a pointer to each span.
        self._shapes: weakref.WeakKeyDictionary[Span, set[tuple[int, int]]]
        self._shapes = weakref.WeakKeyDictionary()
        # For each span that has been used, how many of its bytes.
        self._used: dict[Span, int] = {}

    @property
    def bytes_in_use(self) -> int:
        return sum(each.size for each in self._live.values() if each.kind == Kind.DEVICE)

    def attach(self, session: Session) -> None:
        """An extension's memory outlives a session."""
        self.session = session
        for each in self._live.values():
            self._show(each)

    def _show(self, allocation: Allocation) -> None:
        memory, span = self.session.memory, allocation.span
        if not any(other.start < span.end and span.start < other.end for other in memory.spans):
            memory.spans = [*memory.spans, span]
        if allocation.pinned:
            self.session.order.pin(allocation.pinned)

    def _add(self, kind: Kind, span: Span, address: int, storage: np.ndarray | None) -> int:
        allocation = self._live[address] = Allocation(kind, span, address, storage)
        if kind != Kind.DEVICE:
            owns_pages = kind != Kind.REGISTERED
            allocation.pinned = Pinned(span, span.start, span.end, self._host, address, owns_pages)
        self._show(allocation)
        return address

    def device_address(self, span: Span, address: int) -> int:
        """What host code has for the emulator's address in a span."""
        if not self._host.is_this_process:
            return self.for_engine(span, address)
        return windows.address_of(span, span.start, span.end - span.start) + address - span.start

    def for_engine(self, span: Span, address: int) -> int:
        return self.session.address_space.start_of(span) + address - span.start

    def translate(self, data: np.ndarray) -> None:
        """Turns an extension's device pointers, in bytes that go to the device, into kernels'."""
        if self._host.is_this_process:
            words = data[: data.size // 8 * 8].view(np.uint64)
            for place in windows.pointers_in(words):
                if located := self.locate(int(words[place])):
                    words[place] = self.for_engine(*located[:2])

    def allocate(self, call: Call, kind: Kind, size: int) -> int:
        if not size:
            return 0
        if size + self.bytes_in_use > MEMORY_BYTES:
            text = f"The {call.name}{at_place(call.place())} asks for {size:,} bytes, and fails."
            self.session.warn(("memory", call.place()), text + " An H100 has 80 GiB.")
            raise Refused(Error.OUT_OF_MEMORY)
        if kind == Kind.DEVICE:
            storage = _zeros(size + 2 * ALIGNMENT)
            span = _span(storage.ctypes.data + -storage.ctypes.data % ALIGNMENT, size, call)
            address = self.device_address(span, span.start)
        else:
            storage, span = None, _span(address := self._host.share(size), size, call)
        _poison(span)
        return self._add(kind, span, address, storage)

    def require_room(self, call: Call, span: Span, size: int) -> None:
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

    def share_variable(self, call: Call, span: Span) -> int:
        """Moves a `__managed__` variable, which no kernel has used yet, to managed memory."""
        values, size = span.bytes().copy(), span.end - span.start
        span.start = self._host.share(size)
        span.end, span.arrays = span.start + size, [replace(span.arrays[0], address=span.start)]
        span.bytes()[:] = values
        return self._add(Kind.MANAGED, span, span.start, None)

    def register(self, call: Call, address: int, size: int) -> None:
        if self.holding(address):
            raise Refused(Error.ALREADY_REGISTERED)
        storage, start = None, address
        if not self._host.is_this_process:
            storage = np.zeros(size + ALIGNMENT, np.uint8)
            start = storage.ctypes.data + (address - storage.ctypes.data) % ALIGNMENT
        self._add(Kind.REGISTERED, _span(start, size, call), address, storage)

    def freeable(self, call: Call, address: int, *kinds: Kind) -> Allocation:
        if (allocation := self._live.get(address)) and allocation.kind in kinds:
            return allocation
        if kinds == (Kind.REGISTERED,):
            raise Refused(Error.NOT_REGISTERED)
        if allocation:
            problem = f"{allocation.span.origin}, which another function must free"
        elif freed := [each for each in self._freed if each.address == address]:
            problem = f"{freed[-1].span.origin} a second time"
        else:
            problem = "a pointer that no allocation of its kind gave"
        finding = call.finding("crash", f"The {call.name}{{at}} frees {problem}.")
        raise Refused(Error.INVALID_VALUE, finding)

    def free(self, allocation: Allocation) -> None:
        del self._live[allocation.address]
        span, memory = allocation.span, self.session.memory
        memory.spans = [other for other in memory.spans if other is not span]
        self._used.pop(span, None)
        if allocation.pinned:
            self.session.order.unpin(allocation.pinned)
        if allocation.kind in (Kind.PINNED, Kind.MANAGED):
            self._host.unshare(allocation.address, allocation.size)
        if allocation.kind != Kind.REGISTERED:
            span.marks = None
            allocation.storage = allocation.storage if allocation.is_in_graph else None
            self._freed.append(allocation)

    def renew(self, allocation: Allocation) -> None:
        if allocation in self._freed:
            self._freed.remove(allocation)
        self._live[allocation.address] = allocation
        _poison(allocation.span)
        self._show(allocation)

    def free_all(self) -> None:
        for allocation in list(self._live.values()):
            self.free(allocation)

    def holding(self, address: int) -> Allocation | None:
        """Of those that are live, or else of the freed."""
        if allocation := self._live.get(address):
            return allocation
        everything = (*self._live.values(), *reversed(self._freed))
        return next((a for a in everything if a.address <= address < a.address + a.size), None)

    def is_freed(self, allocation: Allocation) -> bool:
        return self._live.get(allocation.address) is not allocation

    def locate(self, address: int) -> tuple[Span, int, Kind | None] | None:
        """The span and the emulator's address; the kind is None for a plain tensor.

        None for pageable memory.
        """
        space = self.session.address_space
        if (span := space.span_at(address)) is not None:
            return span, address - space.start_of(span) + span.start, Kind.DEVICE
        if window := windows.window_at(address):
            own = address - window.address + window.start
            return window.span_for(own, self.session.memory), own, Kind.DEVICE
        if allocation := self.holding(address):
            span = allocation.span
            return span, address - allocation.address + span.start, allocation.kind
        if self._host.is_this_process:
            for span in self.session.memory.spans:
                if span.start <= address < span.end:
                    return span, address, None
        return None

    def _checked(
        self, call: Call, rows: Rows, action: Literal["read", "write"]
    ) -> tuple[Span, np.ndarray] | None:
        """Raises Refused unless the rows are all in one allocation, or are pageable."""
        kind: Literal["out-of-bounds-read", "out-of-bounds-write"]
        kind = "out-of-bounds-read" if action == "read" else "out-of-bounds-write"
        if (located := self.locate(rows.address)) is None:
            if rows.extent <= rows.room:
                return None
            text = (
                f"The {call.name}{{at}} {action}s {count_of(rows.extent, 'byte')} of the host's "
                f"heap, but its block ends after {rows.room:,}."
            )
            raise Refused(Error.INVALID_VALUE, call.finding(kind, text))
        span, start, _ = located
        name = next((array.name for array in span.arrays if array.name), None)
        offset, size = start - span.start, span.end - span.start
        problem = None
        if span.origin is windows.FREED_TENSOR or any(each.span is span for each in self._freed):
            problem = "which is freed"
        elif offset < 0 or offset + rows.extent > size:
            problem = f"but it has {count_of(size, 'byte')}"
        else:
            self.require_room(call, span, offset + rows.extent)
            array = rows.of(bytes_at(start, rows.extent))
            if span.origin or span.marks is None or span.marks_of(array).max() < GAP:
                return span, array
            problem = "but its elements have gaps"
        text = (
            f"The {call.name}{{at}} {action}s bytes {offset} to {offset + rows.extent - 1} of "
            f"{name or span.origin or 'an array'}, {problem}."
        )
        raise Refused(Error.INVALID_VALUE, call.finding(kind, text, name))

    def _kind_at(self, address: int) -> Kind | None:
        located = self.locate(address)
        return located[2] if located else None

    def _check_direction(self, call: Call, target: Rows, source: Rows, direction: int) -> None:
        for rows, side, is_said in zip(
            (source, target), ("source", "target"), _IS_ON_DEVICE.get(direction, ()), strict=False
        ):
            located = self.locate(rows.address)
            if located is None if is_said else located and located[2] == Kind.DEVICE:
                actual, said = ("host", "device")[:: 1 if is_said else -1]
                reason = f"its {side} is in {actual} memory, but its cudaMemcpyKind says {said}"
                raise call.refused(Error.INVALID_VALUE, reason)

    def copy(
        self, call: Call, target: Rows, source: Rows, direction: int, is_asynchronous: bool
    ) -> Callable[[Stream], None]:
        """Checks a copy, and returns what does it."""
        if target.width > min(target.pitch, source.pitch):
            raise call.refused(Error.INVALID_PITCH, "its rows are wider than their pitch")
        if not target.address or not source.address:
            raise call.refused(Error.INVALID_VALUE, "it is given a null pointer")
        self._check_direction(call, target, source, direction)
        if target.height == 1 and 0 < abs(target.address - source.address) < target.width:
            self._note_overlap(call, target, source)

        def run(stream: Stream) -> None:
            read, written = (
                self._checked(call, source, "read"),
                self._checked(call, target, "write"),
            )
            kinds = self._kind_at(source.address), self._kind_at(target.address)
            with self._mirrored(source, target):
                self._copy(call, stream, target, source, written, read)
            is_between_hosts = all(k in (Kind.PINNED, Kind.REGISTERED) for k in kinds)
            is_on_device = read and written and {*kinds} <= {Kind.DEVICE, None}
            # The driver stages pageable memory: a source at once, and a target before it returns.
            if not written or is_between_hosts or not (is_asynchronous or is_on_device):
                self.session.order.synchronize(stream)

        return run

    def _note_overlap(self, call: Call, target: Rows, source: Rows) -> None:
        """Where the two are different allocations, one is too small, which is said elsewhere."""
        first, second = self.locate(target.address), self.locate(source.address)
        if first and second and first[0] is second[0]:
            text = (
                f"The source and the target of the {call.name}{{at}} overlap, and a GPU copies "
                "their bytes in no order. Copy through other memory."
            )
            self.session.note([call.finding("race", text)])

    def _copy(
        self,
        call: Call,
        stream: Stream,
        target: Rows,
        source: Rows,
        written: tuple[Span, np.ndarray] | None,
        read: tuple[Span, np.ndarray] | None,
    ) -> None:
        memory, footprints = self.session.memory, []
        values = read[1] if read else source.of(self._pageable(source))
        if read:
            self.note_host_writes(read[0])
            footprints.append(Footprint.of(read[0], "read", values))
            if (marks := read[0].reads) is not None:
                low, high = footprints[0].runs.ravel()[[0, -1]] - read[0].start
                marks[low >> read[0].read_shift : (high - 1 >> read[0].read_shift) + 1] = True
        if written:
            new = (written[1].ctypes.data, values[0]) if target.height == 1 else None
            footprints.append(
                Footprint.of(written[0], "write", written[1])._replace(other_values=new)
            )
        is_for_host = not written or self._kind_at(target.address) in (Kind.PINNED, Kind.REGISTERED)
        blank = memory.unwritten(values) if read and is_for_host else None
        with self.session.enqueued(Work(f"the {call.name}", stream, call.place), footprints):
            if written:
                memory.copy(written[1], values)
                if not is_for_host and target.height == 1:
                    self.translate(written[1][0])
                self._after_write(written[0])
            elif target.pitch == target.width:
                self._host.write(target.address, np.ascontiguousarray(values))
            else:
                for number, row in enumerate(values):
                    self._host.write(target.address + number * target.pitch, row)
        if read and blank is not None and self._kind_at(source.address) != Kind.PINNED:
            self._note_unwritten(call, read[0], blank)

    def _pageable(self, rows: Rows) -> np.ndarray:
        return np.frombuffer(self._host.read(rows.address, rows.extent), np.uint8)

    def _note_unwritten(self, call: Call, span: Span, blank: np.ndarray) -> None:
        """Right code often copies a buffer that is only partly filled, or a struct's padding."""
        name = next((array.name for array in span.arrays if array.name), None)
        text = f"The {call.name}{{at}} copies {name or span.origin} to the host, but nothing has "
        flat = blank.ravel()
        if flat.all():
            self.session.note([call.finding("uninitialized-read", text + "written it.", name)])
        elif self._is_rounded_down(span, flat):
            text += (
                f"written its last {flat.sum():,} bytes. The rest are as many as a launch had "
                "threads for, so its grid may be rounded down."
            )
            self.session.note([call.finding("uninitialized-read", text, name)])
        elif flat[: flat.size // 8 * 8].reshape(-1, 8).all(1).any() or flat[-4:].all():
            text += f"written {flat.sum():,} of those {flat.size:,} bytes, "
            finding = call.finding("uninitialized-read", text + f"first byte {flat.argmax():,}.")
            self.session.warn(("copied", finding.file, finding.line), finding.message)

    def note_shape(self, span: Span, blocks: int, threads: int) -> None:
        self._shapes.setdefault(span, set()).add((blocks, threads))

    def _is_rounded_down(self, span: Span, blank: np.ndarray) -> bool:
        """Whether each thread of a launch wrote its share, and less than a block's is left."""
        written = int(blank.argmax())
        return bool(written and blank[written:].all()) and any(
            written % (blocks * threads) == 0 and blank.size - written < written // blocks
            for blocks, threads in self._shapes.get(span, ())
            if threads >= 32 and blocks > 1
        )

    def fill(self, call: Call, rows: Rows, pattern: bytes) -> Callable[[Stream], None]:
        if self.locate(rows.address) is None:
            raise call.refused(Error.INVALID_VALUE, "its pointer is to no memory of the device's")

        def run(stream: Stream) -> None:
            written = self._checked(call, rows, "write")
            assert written is not None
            span, array = written
            row = np.tile(np.frombuffer(pattern, np.uint8), rows.width // len(pattern))
            new = (array.ctypes.data, row) if rows.height == 1 else None
            footprint = Footprint.of(span, "write", array)._replace(other_values=new)
            work = Work(f"the {call.name}", stream, call.place)
            with self._mirrored(rows), self.session.enqueued(work, [footprint]):
                array[...] = row
                self.session.memory.mark(array)
                self._fill_ends[span] = int(footprint.runs[-1, 1])
                self._after_write(span)
            if "Async" not in call.name and self._kind_at(rows.address) == Kind.PINNED:
                self.session.order.synchronize(stream)

        return run

    def note_numbers(self, span: Span, start: int, size: int) -> None:
        """A kernel has a pointer to numbers there. One that a fill stopped inside has no value."""
        end, marks = self._fill_ends.pop(span, span.end) - span.start, span.marks
        if marks is not None and end < marks.size and marks[end] == UNWRITTEN:
            marks[end - (end + span.start - start) % size : end] = UNWRITTEN

    def note_padding(self, span: Span, start: int, padding: np.ndarray) -> None:
        """A kernel has a pointer to structs there. A copy of one reads what no member writes."""
        if span.marks is not None and padding.any() and start >= span.start:
            marks = span.marks[start - span.start :]
            whole = marks[: marks.size - marks.size % padding.size]
            whole.reshape(-1, padding.size)[:, padding] = WRITTEN

    def _after_write(self, span: Span) -> None:
        """Kernels are faster with no marks to check."""
        if span.origin and span.marks is not None and span.marks[-1] and span.marks.all():
            span.marks = None

    def note_host_writes(self, span: Span) -> None:
        """The host writes pinned and managed memory unseen, so what is not poison is written."""
        allocation = self._live.get(span.start)
        if span.marks is not None and allocation and allocation.kind != Kind.DEVICE:
            whole = span.marks.size // 4 * 4
            words = span.marks[:whole].view(np.uint32)
            words[span.bytes()[:whole].view(np.uint32) != _POISON] = WRITTEN * 0x01010101
            span.marks[whole:] = WRITTEN
            self._after_write(span)

    @contextlib.contextmanager
    def _mirrored(self, *parts: Rows) -> Iterator[None]:
        """Registered memory is fetched from the host, and goes back if it was changed."""
        fetched = []
        for rows in parts:
            if (each := self.holding(rows.address)) and each.is_mirror:
                own = bytes_at(rows.address - each.address + each.span.start, rows.extent)
                own[:] = values = self._pageable(rows)
                fetched.append((rows.address, own, values))
        try:
            yield
        finally:
            for address, own, values in fetched:
                if not np.array_equal(own, values):
                    self._host.write(address, own)

    def for_kernel(self) -> contextlib.AbstractContextManager[None]:
        """Around a launch, which may reach any memory that the host shares."""
        shared = [each for each in self._live.values() if each.kind != Kind.DEVICE]
        for each in shared:
            self.note_host_writes(each.span)
        return self._mirrored(*(Rows(a.address, a.size, a.size, 1) for a in shared if a.is_mapped))
