"""Host code's copies and fills."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from refcheck.emulator.memory import GAP, UNWRITTEN, ArrayExtent, Footprint, bytes_at
from refcheck.emulator.patching import patched
from refcheck.emulator.runtime.allocations import Allocations, MemoryKind
from refcheck.emulator.runtime.calls import Call, CallError, Error, NativeHost
from refcheck.emulator.session import Session
from refcheck.emulator.streams import Stream, Work
from refcheck.wording import count_of

# What each `cudaMemcpyKind` but the default says of the source and of the target.
_IS_ON_DEVICE = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}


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


class Copies:
    def __init__(self, allocations: Allocations, host: NativeHost) -> None:
        self._allocations, self._host = allocations, host
        # Where the last fill of each span ended.
        self._fill_ends: weakref.WeakKeyDictionary[ArrayExtent, int] = weakref.WeakKeyDictionary()
        # The blocks, and the threads in each, of the launches that had a pointer to each span.
        self._shapes: weakref.WeakKeyDictionary[ArrayExtent, set[tuple[int, int]]]
        self._shapes = weakref.WeakKeyDictionary()

    @property
    def _session(self) -> Session:
        return self._allocations.session

    def _checked(
        self, call: Call, rows: Rows, action: Literal["read", "write"]
    ) -> tuple[ArrayExtent, np.ndarray] | None:
        """Raises Refused unless the rows are all in one allocation, or are pageable."""
        kind: Literal["out-of-bounds-read", "out-of-bounds-write"]
        kind = "out-of-bounds-read" if action == "read" else "out-of-bounds-write"
        if (located := self._allocations.locate(rows.address)) is None:
            if rows.extent <= rows.room:
                return None
            text = (
                f"The {call.name}{{at}} {action}s {count_of(rows.extent, 'byte')} of the host's "
                f"heap, but its block ends after {rows.room:,}."
            )
            raise CallError(Error.INVALID_VALUE, call.finding(kind, text))
        span, start, _ = located
        name = next((array.name for array in span.arrays if array.name), None)
        offset, size = start - span.start, span.end - span.start
        problem = None
        if self._allocations.was_freed(span):
            problem = "which is freed"
        elif offset < 0 or offset + rows.extent > size:
            problem = f"but it has {count_of(size, 'byte')}"
        else:
            self._allocations.require_room(call, span, offset + rows.extent)
            array = rows.of(bytes_at(start, rows.extent))
            if span.origin or span.marks is None or span.marks_of(array).max() < GAP:
                return span, array
            problem = "but its elements have gaps"
        text = (
            f"The {call.name}{{at}} {action}s bytes {offset} to {offset + rows.extent - 1} of "
            f"{name or span.origin or 'an array'}, {problem}."
        )
        raise CallError(Error.INVALID_VALUE, call.finding(kind, text, name))

    def _kind_at(self, address: int) -> MemoryKind | None:
        located = self._allocations.locate(address)
        return located[2] if located else None

    def _check_direction(self, call: Call, target: Rows, source: Rows, direction: int) -> None:
        for rows, side, is_said in zip(
            (source, target), ("source", "target"), _IS_ON_DEVICE.get(direction, ()), strict=False
        ):
            located = self._allocations.locate(rows.address)
            if located is None if is_said else located and located[2] == MemoryKind.DEVICE:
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
            kinds = self._kind_at(source.address), self._kind_at(target.address)
            is_staged = is_asynchronous and kinds == (None, MemoryKind.DEVICE)
            if {*kinds} != {MemoryKind.DEVICE} and not is_staged:
                self._session.order.make_ready(stream)
            read, written = (
                self._checked(call, source, "read"),
                self._checked(call, target, "write"),
            )
            with self._mirrored(source, target):
                self._copy(call, stream, target, source, written, read)
            is_between_hosts = all(k in (MemoryKind.PINNED, MemoryKind.REGISTERED) for k in kinds)
            is_on_device = read and written and {*kinds} <= {MemoryKind.DEVICE, None}
            # The driver stages pageable memory: a source at once, and a target before it returns.
            if not written or is_between_hosts or not (is_asynchronous or is_on_device):
                self._session.order.synchronize(stream)

        return run

    def _note_overlap(self, call: Call, target: Rows, source: Rows) -> None:
        """Where the two are different allocations, one is too small, which is said elsewhere."""
        first, second = (
            self._allocations.locate(target.address),
            self._allocations.locate(source.address),
        )
        if first and second and first[0] is second[0]:
            text = (
                f"The source and the target of the {call.name}{{at}} overlap, and a GPU copies "
                "their bytes in no order. Copy through other memory."
            )
            self._session.note([call.finding("race", text)])

    def _copy(
        self,
        call: Call,
        stream: Stream,
        target: Rows,
        source: Rows,
        written: tuple[ArrayExtent, np.ndarray] | None,
        read: tuple[ArrayExtent, np.ndarray] | None,
    ) -> None:
        memory, footprints = self._session.memory, []
        values = read[1] if read else source.of(self._pageable(source))
        if read:
            self._allocations.note_host_writes(read[0])
            footprints.append(Footprint.of(read[0], "read", values))
            if (marks := read[0].reads) is not None:
                low, high = footprints[0].runs.ravel()[[0, -1]] - read[0].start
                marks[low >> read[0].read_shift : (high - 1 >> read[0].read_shift) + 1] = True
        if written:
            new = (written[1].ctypes.data, values[0]) if target.height == 1 else None
            footprints.append(
                Footprint.of(written[0], "write", written[1])._replace(other_values=new)
            )
        is_for_host = not written or self._kind_at(target.address) in (
            MemoryKind.PINNED,
            MemoryKind.REGISTERED,
        )
        blank = memory.unwritten(values) if read and is_for_host else None
        with self._session.enqueued(Work(f"the {call.name}", stream, call.place), footprints):
            if written:
                memory.copy(written[1], values)
                if not is_for_host and target.height == 1:
                    self._allocations.translate(written[1][0])
                self._allocations.after_write(written[0])
            elif target.pitch == target.width:
                self._host.write(target.address, np.ascontiguousarray(values))
            else:
                for number, row in enumerate(values):
                    self._host.write(target.address + number * target.pitch, row)
        if read and blank is not None and self._kind_at(source.address) != MemoryKind.PINNED:
            self._note_unwritten(call, read[0], blank)

    def _pageable(self, rows: Rows) -> np.ndarray:
        return np.frombuffer(self._host.read(rows.address, rows.extent), np.uint8)

    def _note_unwritten(self, call: Call, span: ArrayExtent, blank: np.ndarray) -> None:
        """Right code often copies a buffer that is only partly filled, or a struct's padding."""
        name = next((array.name for array in span.arrays if array.name), None)
        text = f"The {call.name}{{at}} copies {name or span.origin} to the host, but nothing has "
        flat = blank.ravel()
        if flat.all():
            self._session.note([call.finding("uninitialized-read", text + "written it.", name)])
        elif self._is_rounded_down(span, flat):
            text += (
                f"written its last {flat.sum():,} bytes. The rest are as many as a launch had "
                "threads for, so its grid may be rounded down."
            )
            self._session.note([call.finding("uninitialized-read", text, name)])
        elif flat[: flat.size // 8 * 8].reshape(-1, 8).all(1).any() or flat[-4:].all():
            text += f"written {flat.sum():,} of those {flat.size:,} bytes, "
            finding = call.finding("uninitialized-read", text + f"first byte {flat.argmax():,}.")
            self._session.warn(("copied", finding.file, finding.line), finding.message)

    def note_shape(self, span: ArrayExtent, blocks: int, threads: int) -> None:
        self._shapes.setdefault(span, set()).add((blocks, threads))

    def _is_rounded_down(self, span: ArrayExtent, blank: np.ndarray) -> bool:
        """Whether each thread of a launch wrote its share, and less than a block's is left."""
        written = int(blank.argmax())
        return bool(written and blank[written:].all()) and any(
            written % (blocks * threads) == 0 and blank.size - written < written // blocks
            for blocks, threads in self._shapes.get(span, ())
            if threads >= 32 and blocks > 1
        )

    def fill(self, call: Call, rows: Rows, pattern: bytes) -> Callable[[Stream], None]:
        if self._allocations.locate(rows.address) is None:
            raise call.refused(Error.INVALID_VALUE, "its pointer is to no memory of the device's")

        def run(stream: Stream) -> None:
            if self._kind_at(rows.address) != MemoryKind.DEVICE:
                self._session.order.make_ready(stream)
            written = self._checked(call, rows, "write")
            assert written is not None
            span, array = written
            row = np.tile(np.frombuffer(pattern, np.uint8), rows.width // len(pattern))
            new = (array.ctypes.data, row) if rows.height == 1 else None
            footprint = Footprint.of(span, "write", array)._replace(other_values=new)
            work = Work(f"the {call.name}", stream, call.place)
            with self._mirrored(rows), self._session.enqueued(work, [footprint]):
                array[...] = row
                self._session.memory.mark(array)
                self._fill_ends[span] = int(footprint.runs[-1, 1])
                self._allocations.after_write(span)
            if "Async" not in call.name and self._kind_at(rows.address) == MemoryKind.PINNED:
                self._session.order.synchronize(stream)

        return run

    def note_numbers(self, span: ArrayExtent, start: int, size: int) -> None:
        """A kernel has a pointer to numbers there. One that a fill stopped inside has no value."""
        end, marks = self._fill_ends.pop(span, span.end) - span.start, span.marks
        if marks is not None and end < marks.size and marks[end] == UNWRITTEN:
            marks[end - (end + span.start - start) % size : end] = UNWRITTEN

    @contextlib.contextmanager
    def _mirrored(self, *parts: Rows) -> Iterator[None]:
        """Registered memory is fetched from the host, and goes back if it was changed."""
        fetched = []
        for rows in parts:
            if (each := self._allocations.holding(rows.address)) and each.is_mirror:
                own = bytes_at(rows.address - each.address + each.span.start, rows.extent)
                own[:] = values = self._pageable(rows)
                fetched.append((rows.address, own, values))
        try:
            yield
        finally:
            for address, own, values in fetched:
                if not np.array_equal(own, values):
                    self._host.write(address, own)

    @contextlib.contextmanager
    def for_kernel(self, polls: bool) -> Iterator[None]:
        """Around a launch, which may reach any memory that the host shares."""
        shared = self._allocations.shared()
        # Another host thread may write these while the launch waits for its flag.
        spans = [each.span for each in shared if polls and each.span.marks is not None]
        with (
            patched((span, "original", span.bytes().copy()) for span in spans),
            self._mirrored(*(Rows(a.address, a.size, a.size, 1) for a in shared if a.is_mapped)),
        ):
            for each in shared:
                self._allocations.note_host_writes(each.span)
            yield
