"""The global memory of a session: which bytes belong to an array, and which were written."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

# The mark of a byte.
UNWRITTEN, WRITTEN, GAP = range(3)
# A launch's flags are told apart by their addresses, modulo this prime. A set of channels has a bit
# for each one's last value, and above those a bit for the value that it had before.
CHANNELS = 31


class _Bytes:
    """Gives NumPy a view of raw memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "u1",
        }


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.asarray(_Bytes(address, size))


def runs_of(mask: np.ndarray, start: int, step: int = 1) -> np.ndarray:
    """Runs are rows of a first address and an end, ascending. An entry here has `step` bytes."""
    return start + step * np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def runs_by_value(values: np.ndarray, start: int, step: int) -> dict[int, np.ndarray]:
    """For each value but 0."""
    edges = np.flatnonzero(np.diff(values, prepend=0, append=0))
    runs, keys = start + step * np.stack([edges[:-1], edges[1:]], 1), values[edges[:-1]]
    return {int(key): runs[keys == key] for key in np.unique(keys) if key}


def common_runs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    first, end = np.searchsorted(b[:, 1], a[:, 0], "right"), np.searchsorted(b[:, 0], a[:, 1])
    own = np.repeat(np.arange(len(a)), end - first)
    other = first[own] + np.arange(own.size) - np.searchsorted(own, own)
    return np.stack([np.maximum(a[own, 0], b[other, 0]), np.minimum(a[own, 1], b[other, 1])], 1)


def other_runs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """What `a` has and `b` lacks."""
    return common_runs(a, np.concatenate([[0], b.ravel(), [2**62]]).reshape(-1, 2))


class _Identity:
    """Of some memory, for as long as any span holds it."""


@dataclass(frozen=True)
class Tracked:
    """The geometry of a named array. It does not keep the memory alive."""

    name: str | None
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, name: str | None, array: np.ndarray) -> "Tracked":
        return cls(name, array.ctypes.data, array.shape, array.strides, array.itemsize)

    def index_of(self, address: int) -> tuple[int, ...] | None:
        """The element that holds this byte, if one does."""
        if 0 in self.shape:
            return None
        axes = list(zip(self.shape, self.strides, strict=True))
        rest = address - self.address - sum((n - 1) * step for n, step in axes if step < 0)
        index = [0] * len(axes)
        for axis, (length, step) in sorted(enumerate(axes), key=lambda a: -abs(a[1][1])):
            count = min(max(rest // abs(step), 0), length - 1) if step else 0
            rest -= count * abs(step)
            index[axis] = length - 1 - count if step < 0 else count
        return tuple(index) if 0 <= rest < self.itemsize else None


@dataclass(eq=False)
class ArrayExtent:
    """The bytes from the first to the last of some overlapping arrays."""

    start: int
    end: int
    marks: np.ndarray | None = None  # None: every byte is WRITTEN.
    original: np.ndarray | None = None  # The bytes while unwritten, where the host may write.
    arrays: list[Tracked] = field(default_factory=list)
    # Of an input: for each 2**read_shift bytes, whether a kernel read them.
    reads: np.ndarray | None = None
    read_shift: int = 0
    # What to call it where no array has a name.
    origin: object = None
    identities: list[_Identity] = field(default_factory=lambda: [_Identity()])

    def watch_reads(self, itemsize: int) -> None:
        self.read_shift = itemsize.bit_length() - 1
        self.reads = np.zeros((self.end - self.start >> self.read_shift) + 1, bool)

    def unread(self, array: np.ndarray) -> np.ndarray | None:
        """Which elements no kernel read; None if that is not known."""
        places = array.ctypes.data - self.start, *array.strides
        if self.reads is None or array.itemsize != 1 << self.read_shift:
            return None
        if any(place % array.itemsize for place in places):
            return None
        offset, *strides = (place >> self.read_shift for place in places)
        return ~np.ndarray(array.shape, bool, self.reads.data, offset, strides)

    def bytes(self) -> np.ndarray:
        return bytes_at(self.start, self.end - self.start)

    def part(self, values: np.ndarray, array: np.ndarray) -> np.ndarray:
        """The entries of `values`, one for each byte here, that belong to each element."""
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        return np.ndarray(shape, np.uint8, values.data, array.ctypes.data - self.start, strides)

    def marks_of(self, array: np.ndarray) -> np.ndarray:
        if self.marks is None:
            self.marks = np.full(self.end - self.start, WRITTEN, np.uint8)
        return self.part(self.marks, array)


def _is_dense(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or array.flags.f_contiguous


class Releases(NamedTuple):
    """Of a launch's writes, those that its flags release; of its atomics, those flags."""

    runs: np.ndarray
    # The same: writes by the channels that release them, and flags by their own.
    by_channels: dict[int, np.ndarray]
    # Of flags: rows of an address, and the word that it held before its last change.
    previous: np.ndarray = np.zeros((0, 2), np.int64)


class Footprint(NamedTuple):
    """The bytes of one span that a launch or a copy uses in one way."""

    span: ArrayExtent
    action: Literal["read", "write", "atomic"]
    runs: np.ndarray
    # Of a write: where it starts, and the values on its other side. Before a copy these are the
    # new ones, and after a launch the old.
    other_values: tuple[int, np.ndarray] | None = None
    released: Releases | None = None
    # Of a launch's reads, those that came once it had let a dependent launch start.
    after_trigger: np.ndarray | None = None

    @classmethod
    def of(
        cls, span: ArrayExtent, action: Literal["read", "write"], array: np.ndarray
    ) -> "Footprint":
        low, high = byte_bounds(array)
        if _is_dense(array):
            return cls(span, action, np.array([[low, high]]))
        step = math.gcd(array.itemsize, *array.strides)
        mask = np.zeros((high - low) // step, bool)
        shape, strides = (*array.shape, array.itemsize // step), (*array.strides, step)
        offset = (array.ctypes.data - low) // step
        np.ndarray(shape, bool, mask.data, offset, [n // step for n in strides])[...] = True
        return cls(span, action, runs_of(mask, low, step))

    @property
    def channels(self) -> list[int]:
        """For each part of a write, the channels that release it."""
        if self.released is None:
            return [0]
        is_whole = np.array_equal(self.runs, self.released.runs)
        return [*self.released.by_channels] + [0] * (not is_whole)

    def first_change(self, runs: np.ndarray) -> int | None:
        """The first address in some runs whose value this write may change."""
        if self.other_values is None:
            return int(runs[0, 0])
        start, values = self.other_values
        low, high = int(runs[0, 0]), int(runs[-1, 1])
        differs = bytes_at(low, high - low) != values[low - start : high - start]
        changed = common_runs(runs, runs_of(differs, low))
        return int(changed[0, 0]) if len(changed) else None


class Memory:
    def __init__(self) -> None:
        self.spans: list[ArrayExtent] = []
        self.empty: list[Tracked] = []

    def add(
        self, name: str | None, array: np.ndarray, written: bool, watch: bool = False
    ) -> ArrayExtent:
        """With `watch`, a byte whose value changes counts as written, whoever changed it."""
        tracked = Tracked.of(name, array)
        if not array.nbytes:
            self.empty.append(tracked)
            return ArrayExtent(tracked.address, tracked.address)
        low, high = byte_bounds(array)
        overlapping = [span for span in self.spans if span.start < high and low < span.end]
        span = _joined(low, high, overlapping)
        span.arrays.append(tracked)
        if overlapping or not written or not _is_dense(array):
            span.marks = _joined_marks(span, overlapping)
            marks = span.marks_of(array)
            # Memory that any argument gives a value has one.
            marks[...] = WRITTEN if written else marks == WRITTEN
        if (watch and not written) or any(old.original is not None for old in overlapping):
            span.original = span.bytes().copy()
            for old in overlapping:
                if old.original is not None:
                    span.original[old.start - span.start : old.end - span.start] = old.original
        self.spans = [old for old in self.spans if old not in overlapping] + [span]
        return span

    def add_while_alive(
        self, name: str | None, array: np.ndarray, written: bool, watch: bool = False
    ) -> None:
        """For memory of the emulator's own, which overlaps nothing."""
        if array.nbytes:
            span = self.add(name, array, written, watch)
            weakref.finalize(array, _forget, weakref.ref(self), span.start).atexit = False

    def forget(self, address: int) -> None:
        self.spans = [span for span in self.spans if not span.start <= address < span.end]

    def span_of(self, array: np.ndarray) -> ArrayExtent | None:
        low, high = byte_bounds(array)
        spans = (span for span in self.spans if span.start <= low and high <= span.end)
        return next(spans, None) if array.nbytes else None

    def name_of(self, array: np.ndarray) -> str | None:
        """The name of the tracked array that this is the whole of."""
        span = self.span_of(array)
        same = [a.name for a in (span.arrays if span else []) if a == Tracked.of(a.name, array)]
        return same[0] if same else None

    def unwritten(self, array: np.ndarray) -> np.ndarray | None:
        """Which elements hold nothing yet; None if all are written."""
        span = self.span_of(array)
        if span is None or span.marks is None or span.marks_of(array).all():
            return None
        blank = span.marks_of(array) == UNWRITTEN
        if span.original is not None:
            blank &= span.part(span.original, array) == span.part(span.bytes(), array)
        return np.asarray(blank.all(axis=-1))

    def mark(self, array: np.ndarray, unwritten: np.ndarray | None = None) -> None:
        """Notes that the host has filled `array`, but for some elements."""
        span = self.span_of(array)
        if span is None or (span.marks is None and unwritten is None):
            return
        span.marks_of(array)[...] = WRITTEN if unwritten is None else ~unwritten[..., None]

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """Copies values, and with them the knowledge of which were never written."""
        blank = self.unwritten(source)
        if blank is not None:
            blank = np.broadcast_to(blank, target.shape)
        # An output that gets nothing keeps its own poison, so that it is reported as unwritten.
        kept, span = self.unwritten(target) if blank is not None else None, self.span_of(target)
        if kept is None or span is None or span.original is None:
            np.copyto(target, source, casting="unsafe")
        else:
            np.copyto(target, source, casting="unsafe", where=~(kept & blank))
        self.mark(target, blank)

    def footprints(
        self, reads: Iterable[np.ndarray], writes: Iterable[np.ndarray]
    ) -> list[Footprint]:
        """Of those arrays that are in this memory."""
        found = []
        for action, arrays in (("read", reads), ("write", writes)):
            for array in arrays:
                if (span := self.span_of(array)) is not None:
                    found.append(Footprint.of(span, action, array))  # type: ignore[arg-type]
        return found

    def view_for(self, arguments: Iterable[tuple[str | None, np.ndarray]]) -> "Memory":
        """The memory that one launch may touch. An unknown array counts as written."""
        view = Memory()
        view.spans, view.empty = list(self.spans), list(self.empty)
        arguments = list(arguments)
        for name, array in arguments:
            if view.span_of(array) is None:
                view.add(name, array, written=True)
        used = {view.span_of(array) for _, array in arguments}
        view.spans.sort(key=lambda span: span not in used)
        return view


def _forget(memory: "weakref.ref[Memory]", start: int) -> None:
    if (alive := memory()) is not None:
        alive.forget(start)


def _joined(low: int, high: int, spans: list[ArrayExtent]) -> ArrayExtent:
    return ArrayExtent(
        min([low, *(span.start for span in spans)]),
        max([high, *(span.end for span in spans)]),
        arrays=[array for span in spans for array in span.arrays],
        identities=[each for span in spans for each in span.identities] or [_Identity()],
    )


def _joined_marks(span: ArrayExtent, parts: list[ArrayExtent]) -> np.ndarray:
    marks = np.full(span.end - span.start, GAP, np.uint8)
    for part in parts:
        marks[part.start - span.start : part.end - span.start] = (
            WRITTEN if part.marks is None else part.marks
        )
    return marks
