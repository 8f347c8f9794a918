"""Device addresses for the host's memory and for a module's variables, kept through a session."""

import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np

from refcheck.emulator.engine.form import Allocation, Space
from refcheck.emulator.engine.state import CENTRE, FIRST_GLOBAL_TAG, MAX_REGIONS, TAG_SHIFT
from refcheck.emulator.memory import UNWRITTEN, ArrayExtent, Tracked
from refcheck.errors import UnsupportedError

ALIGNMENT = 256


@dataclass(eq=False)
class Owned:
    """Memory of the emulator's own: a variable, the parameters, or what `malloc` gave."""

    span: ArrayExtent
    space: Space
    storage: np.ndarray


def allocate(allocation: Allocation, is_written: bool = True) -> Owned:
    storage = np.zeros(allocation.size + ALIGNMENT, np.uint8)
    data = storage[-storage.ctypes.data % ALIGNMENT :][: allocation.size]
    start = storage.ctypes.data + -storage.ctypes.data % ALIGNMENT
    span = ArrayExtent(start, start + allocation.size, arrays=[layout_of(allocation, start)])
    if allocation.initial is not None:
        data[: allocation.initial.size] = allocation.initial
    if not is_written:
        span.marks = np.full(allocation.size, UNWRITTEN, np.uint8)
    return Owned(span, allocation.space, storage)


def layout_of(allocation: Allocation, address: int) -> Tracked:
    shape, step, strides = allocation.shape, allocation.itemsize, []
    shape = (allocation.size // step,) if shape is None else shape
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return Tracked(allocation.name, address, shape, tuple(strides[::-1]), allocation.itemsize)


class AddressSpace:
    def __init__(self) -> None:
        self.variables: dict[Allocation, Owned] = {}
        # By device address.
        self.heap: dict[int, Owned] = {}
        self.heap_bytes, self.heap_limit = 0, 8 * 2**20
        # So that a use after `free` can be named.
        self._freed: deque[Owned] = deque(maxlen=1024)
        self._spans: weakref.WeakValueDictionary[int, ArrayExtent] = weakref.WeakValueDictionary()
        self._numbers: weakref.WeakKeyDictionary[ArrayExtent, int] = weakref.WeakKeyDictionary()
        self._next = 0

    def number_of(self, span: ArrayExtent) -> int:
        """Of its region. One that is given up is used again as late as can be."""
        if span not in self._numbers:
            if len(self._spans) >= MAX_REGIONS:
                raise UnsupportedError(f"the emulator holds {MAX_REGIONS:,} allocations at most")
            while self._next in self._spans:
                self._next = (self._next + 1) % MAX_REGIONS
            self._numbers[span], self._spans[self._next] = self._next, span
            self._next = (self._next + 1) % MAX_REGIONS
        return self._numbers[span]

    def start_of(self, span: ArrayExtent) -> int:
        return (
            FIRST_GLOBAL_TAG + self.number_of(span) << TAG_SHIFT | CENTRE | span.start % ALIGNMENT
        )

    def span_at(self, address: int) -> ArrayExtent | None:
        """The one whose range holds a device address, though the address may be far outside it."""
        return self._spans.get((address >> TAG_SHIFT) - FIRST_GLOBAL_TAG)

    def add_to_heap(self, owned: Owned) -> int:
        self.heap[address := self.start_of(owned.span)] = owned
        self.heap_bytes += owned.span.end - owned.span.start
        return address

    def take_from_heap(self, address: int) -> Owned | None:
        if (owned := self.heap.pop(address, None)) is not None:
            self._freed.append(owned)
            self.heap_bytes -= owned.span.end - owned.span.start
        return owned

    def variable(self, allocation: Allocation) -> Owned:
        todo = [allocation]
        added = []
        while todo:
            if (each := todo.pop()) not in self.variables:
                self.variables[each] = allocate(each)
                added.append(each)
                todo += [target for _, target, _, _ in each.pointers]
        for each in added:
            for place, target, offset, byte in each.pointers:
                address = self.start_of(self.variables[target].span) + offset
                value = np.array([address % 2**64], np.uint64).view(np.uint8)
                value = value if byte is None else value[byte : byte + 1]
                self.variables[each].span.bytes()[place : place + value.size] = value
        return self.variables[allocation]
