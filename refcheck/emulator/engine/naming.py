"""Puts names to the runtime's numbers: threads, arrays and elements."""

import math
import mmap
from dataclasses import dataclass

import numpy as np

from refcheck.emulator.engine import state
from refcheck.emulator.engine.address_space import AddressSpace, layout_of
from refcheck.emulator.engine.form import Allocation, Program, Site
from refcheck.emulator.engine.worker import LaunchShape, Three
from refcheck.emulator.memory import ArrayExtent, Tracked
from refcheck.findings import Access

_LARGEST_NULL_OFFSET, _LONGEST_OVERRUN = 2**32, 2**12


@dataclass(frozen=True)
class Target:
    """What an address means. `array` is None for one that is near nothing."""

    address: int
    space: str = "global"
    array: Tracked | None = None
    # From the array's first element.
    offset: int = 0
    has_padding: bool = False
    is_dynamic: bool = False
    # Whether all that is known of the array is its bytes.
    is_untyped: bool = False

    @property
    def name(self) -> str | None:
        return self.array.name if self.array else None

    @property
    def whole(self) -> str:
        if self.array is None:
            is_null = self.space == "global" and self.address < _LARGEST_NULL_OFFSET
            return (
                "through a null pointer" if is_null else f"{self.space} memory outside every array"
            )
        if self.space == "global":
            return self.name or "an array"
        noun = "array" if self.array.shape else "variable"
        return f"the {self.space} {noun} {self.name}" if self.name else f"a {self.space} {noun}"

    @property
    def is_inside(self) -> bool:
        return bool(
            self.array and self.array.index_of(self.array.address + self.offset) is not None
        )

    @property
    def index(self) -> tuple[int, ...] | None:
        """Outside a dense array, the first axis runs on."""
        if (array := self.array) is None:
            return None
        if self.is_inside:
            return array.index_of(array.address + self.offset)
        inner = array.shape[1:]
        if not array.shape or array != _dense(array) or 0 in inner:
            return None
        row, rest = divmod(self.offset // array.itemsize, math.prod(inner))
        return row, *map(int, np.unravel_index(rest, inner))

    @property
    def element(self) -> str:
        if self.array is None or (self.is_inside and not self.array.shape):
            return self.whole
        if self.index is None or not self.name or " " in self.name or self.is_untyped:
            unit = "byte" if self.array.itemsize == 1 else "element"
            return f"{unit} {self.offset // self.array.itemsize} of {self.whole}"
        return f"{self.whole}[{', '.join(map(str, self.index))}]"


def _dense(array: Tracked) -> Tracked:
    model = Allocation(array.name, "global", 0, shape=array.shape, itemsize=array.itemsize)
    dense = layout_of(model, array.address)
    steps = zip(array.shape, array.strides, dense.strides, strict=True)
    return array if all(length <= 1 or a == b for length, a, b in steps) else dense


def _unravel(number: int, shape: Three) -> Three:
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def _is_beside(address: int, span: ArrayExtent) -> bool:
    """Pinned and managed memory has the host's addresses, and a free page on each side."""
    return bool(span.origin) and span.start - mmap.PAGESIZE <= address < span.end + mmap.PAGESIZE


class Names:
    """`arguments` are the arrays that the launch was given, by the kernel's own names for them."""

    def __init__(
        self,
        program: Program,
        shape: LaunchShape,
        space: AddressSpace,
        spans: list[ArrayExtent],
        arguments: list[Tracked],
    ) -> None:
        self.program, self.shape = program, shape
        self._space, self._spans, self._arguments = space, spans, arguments

    def access(self, site: Site, thread: int) -> Access:
        own, block = (
            _unravel(thread % 1024, self.shape.block),
            self.shape.block_at(thread >> 10),
        )
        return Access(site.action, own, block, site.location.line, site.location.file)

    def thread(self, access: Access) -> str:
        def brief(position: Three, shape: Three) -> str:
            rank = max((n + 1 for n, length in enumerate(shape) if length > 1), default=1)
            return str(position[0] if rank == 1 else position[:rank])

        thread = brief(access.thread, self.shape.block)
        return f"thread {thread} of block {brief(access.block, self.shape.grid)}"

    def element(self, target: Target) -> str:
        return target.element

    def target(self, address: int, lengths: tuple[int, ...] = ()) -> Target:
        """Of arrays that alias, one whose shape starts with `lengths` is preferred."""
        address %= 2**64
        if address >> state.TAG_SHIFT == state.SHARED_TAG:
            inside = address - state.SHARED_WINDOW
            if self.shape.cluster_size > 1 and 0 <= inside < state.MAX_CLUSTER << state.RANK_SHIFT:
                inside %= 1 << state.RANK_SHIFT
            return self._in_window(address, inside, state.SHARED_ARRAY_SHIFT, self.program.shared)
        if address >> state.TAG_SHIFT == state.LOCAL_TAG:
            inside = address - state.LOCAL_WINDOW
            return self._in_window(address, inside, state.LOCAL_ARRAY_SHIFT, self.program.local)
        if (span := self._space.span_at(address)) is not None:
            host = address - self._space.start_of(span) + span.start
            return self._in_span(address, span, host, lengths)
        # The host's own address, as from a table of pointers, belongs to the array that it left.
        near = (span for span in self._spans if span.start <= address < span.end + _LONGEST_OVERRUN)
        span = max(near, key=lambda span: span.start, default=None)
        span = span or next((span for span in self._spans if _is_beside(address, span)), None)
        return Target(address) if span is None else self._in_span(address, span, address, lengths)

    def _in_window(self, address: int, inside: int, shift: int, arrays: list[Allocation]) -> Target:
        number, space = inside + (1 << shift - 2) >> shift, arrays[0].space
        if not 0 <= number < len(arrays):
            return Target(address, space)
        array, is_dynamic = (
            arrays[number],
            space == "shared" and number < self.program.dynamic_arrays,
        )
        if is_dynamic:
            array = Allocation(
                array.name, space, self.shape.dynamic_bytes, array.offset, None, array.itemsize
            )
        offset = inside - (number << shift) - array.offset
        facts = array.has_padding, is_dynamic, array.shape is None and array.itemsize == 1
        return Target(address, space, layout_of(array, 0), offset, *facts)

    def _in_span(
        self, address: int, span: ArrayExtent, host: int, lengths: tuple[int, ...]
    ) -> Target:
        passed = [array for array in self._arguments if span.start <= array.address <= span.end]
        arrays = [array for array in span.arrays if array.name] + passed + span.arrays

        def distance(array: Tracked) -> tuple[int, bool, bool]:
            # Of arrays that alias, a stray address belongs to the last that starts before it.
            gap = 0 if array.index_of(host) is not None else 1 + (host - array.address) % 2**64
            differs = any(a not in (-1, b) for a, b in zip(lengths, array.shape, strict=False))
            return gap, differs, bool(lengths) and array.address != host

        array, space = min(arrays, key=distance), "global"
        for allocation, owned in self._space.variables.items():
            space = allocation.space if owned.span is span else space
        return Target(address, space, array, host - array.address)
