"""One thread's share of a launch: its native state, and what Python reads there."""

import ctypes
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refcheck.emulator.engine import state
from refcheck.emulator.engine.assembler import BLOCK_REGISTERS, THREAD_REGISTERS, Executable
from refcheck.emulator.engine.form import Allocation, Site
from refcheck.emulator.engine.library import runtime
from refcheck.emulator.engine.runtime import scheduler
from refcheck.emulator.engine.sanitizer import heap, predecessor
from refcheck.emulator.engine.state import LANES, Block, Launch, NativeOp, Region, Subscript, Warp
from refcheck.emulator.memory import CHANNELS, ArrayExtent, bytes_at
from refcheck.emulator.native.dialect import WORD, Array, set_bits
from refcheck.errors import UnsupportedError

Three = tuple[int, int, int]


@dataclass(frozen=True)
class LaunchShape:
    grid: Three
    block: Three
    dynamic_bytes: int = 0
    # In blocks; None if the launch does not say.
    cluster: Three | None = None

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster or ())

    def block_at(self, number: int) -> Three:
        """Blocks are numbered cluster by cluster."""
        (number, rank), position = divmod(number, self.cluster_size), []
        for length, size in zip(self.grid, self.cluster or (1, 1, 1), strict=True):
            (number, cluster), (rank, own) = divmod(number, length // size), divmod(rank, size)
            position.append(cluster * size + own)
        return position[0], position[1], position[2]


class FaultRecord(NamedTuple):
    kind: int
    site: Site
    other_site: Site | None
    count: int  # type: ignore[assignment]
    address_or_value: int
    thread: int
    other_thread: int
    # How far apart a pair is; or whether a thread that exited met a `return`.
    variant: int = 0
    # Of a subscript, whose array starts at the address.
    indexes: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()

    @property
    def lines(self) -> set[tuple[object, ...]]:
        return {site.location[:2] for site in (self.site, self.other_site) if site}


class Shadow(NamedTuple):
    """A region's cells."""

    # The first one's address, and the bytes in each.
    start: int
    step: int
    # Which had a weak write, and the roles of their other accesses if any was strong.
    is_written: np.ndarray
    roles: np.ndarray
    # See `predecessor.mark_released`. Empty if the launch has no flags.
    released: np.ndarray


class Waiter(NamedTuple):
    """Lanes of one warp that stand at one operation."""

    first_thread: int
    lanes: int
    op: int
    warp: Warp


def words_at(address: int, count: int, kind: Any = ctypes.c_int64) -> np.ndarray:
    return np.ctypeslib.as_array((kind * count).from_address(address))


def lazy_zeros(size: int) -> np.ndarray:
    """Only the pages that are touched take memory."""
    try:
        return np.frombuffer(mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY), np.uint8)
    except OSError as error:
        raise UnsupportedError(f"the emulator cannot reserve its shadow memory: {error}") from None


def _default_environment() -> int:
    if sys.platform == "darwin":
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(None), "_FE_DFL_ENV"))
    return -1


class Worker:
    def __init__(
        self, executable: Executable, shape: LaunchShape, template: np.ndarray, horizons: np.ndarray
    ) -> None:
        self.executable, self.launch = executable, Launch.new()
        self._held = [template, horizons]
        launch, program = self.launch, executable.program
        launch.entry = NativeOp.at(executable.entry)
        launch.default_environment = _default_environment()
        words_at(launch.grid.address, 3)[:] = shape.grid
        words_at(launch.cluster.address, 3)[:] = shape.cluster or 1
        launch.cluster_size = shape.cluster_size
        launch.maps_ranks = "%cluster_ctarank" in executable.used_registers
        launch.block_x, launch.block_y, _ = shape.block
        launch.threads, launch.blocks = shape.threads, shape.blocks
        launch.template, launch.register_bytes = template.ctypes.data, template.size
        launch.poisoned_start = executable.poisoned_start
        launch.poisoned_bytes = executable.poisoned_bytes
        for slots, names in (
            (launch.thread_slots, THREAD_REGISTERS),
            (launch.block_slots, BLOCK_REGISTERS),
        ):
            words_at(slots.address, len(names))[:] = [
                executable.slots[program.presets[name]] for name in names
            ]
        shared = self._extents(program.shared, state.MAX_SHARED_ARRAYS)
        self.dynamic_extents = shared[: program.dynamic_arrays]
        self.dynamic_extents[:, 1] = shape.dynamic_bytes
        if 1 < program.dynamic_arrays <= 8:
            self.dynamic_extents[:, 2] = 1 << np.arange(program.dynamic_arrays)
        launch.shared_arrays = Array.at(shared.ctypes.data)
        launch.shared_bytes = int(shared[0, :2].sum()) - state.RESERVED_SHARED_BYTES
        launch.writers = self._reserve(launch.shared_bytes)
        launch.zeroed_bytes = program.reserved.size if program.reserved else 0
        launch.page_shift = max(4, (launch.shared_bytes - 1).bit_length() - 6)
        local = self._extents(program.local, state.MAX_LOCAL_ARRAYS)
        launch.local_arrays, launch.local_bytes = Array.at(local.ctypes.data), int(local[0, 1])
        launch.horizons = Array.at(horizons.ctypes.data)
        launch.regions = Array.at(self._reserve(state.MAX_REGIONS * Region.BYTES))
        launch.nodes = self._reserve(heap.MAX_NODES * heap.NODE_BYTES)
        launch.node_marks = self._reserve(heap.MAX_NODES)
        launch.node_cache = Array.at(self._reserve(4 * heap.CACHE_SIZE))
        launch.strays = Array.at(self._reserve(state.STRAY_SLOTS * 1024 * Subscript.BYTES))
        self.counts = np.zeros(len(executable.counted), np.int64)
        launch.counts = Array.at(self.counts.ctypes.data)
        launch.until_collection = heap.LEAST_GARBAGE

    def _reserve(self, size: int) -> int:
        self._held.append(lazy_zeros(size))
        return int(self._held[-1].ctypes.data)

    def _extents(self, arrays: list[Allocation], most: int) -> np.ndarray:
        table = np.zeros((most, state.Extent.BYTES // WORD), np.int64)
        table[: len(arrays), :2] = [(array.offset, array.size) for array in arrays]
        self._held.append(table)
        return table

    def region(self, number: int) -> Region:
        return Region.at(self.launch.regions.address + number * Region.BYTES)

    def map(self, number: int, start: int, span: ArrayExtent, status: int) -> None:
        region, early = self.region(number), start % 32
        region.start, region.size, region.status = start, span.end - span.start, status
        region.host = span.start - early
        region.marks = 0 if span.marks is None else span.marks.ctypes.data - early
        region.original = 0 if span.original is None else span.original.ctypes.data - early
        if span.reads is not None:
            region.reads, region.read_shift = span.reads.ctypes.data, span.read_shift
        self.launch.region_count = max(self.launch.region_count, number + 1)

    def note_unfinished(self, number: int, runs: np.ndarray, earlier: Sequence[int]) -> None:
        """Runs of a region that earlier work may still be using, as the words of an `Earlier`."""
        region, words = self.region(number), np.array(earlier, np.int64)
        offsets = np.ascontiguousarray(runs - region.host, np.int64)
        addresses = self.launch.address, region.address, words.ctypes.data, offsets.ctypes.data
        runtime().call(predecessor.note_unfinished, *addresses, len(offsets))

    @cached_property
    def _released_clocks(self) -> np.ndarray | None:
        """By channel. None if it has no flags."""
        launch, clocks = self.launch, np.zeros(2 * CHANNELS, np.int64)
        if not (launch.has_communicated and launch.may_overlap):
            return None
        flags = runtime().call(predecessor.gather_releases, launch.address, clocks.ctypes.data)
        return clocks if flags else None

    def shadowed(self, number: int) -> Shadow | None:
        """Once the launch has ended. None if the region has no cells."""
        if not (region := self.region(number)).cells.address:
            return None
        page_count, per_page = (region.size + 64 >> heap.PAGE_SHIFT) + 1, heap.PAGE_SHIFT
        if not (pages := np.flatnonzero(bytes_at(region.pages, page_count))).size:
            return None
        low, high = (int(page) << per_page - region.shift for page in (pages[0], pages[-1] + 1))
        cells, readers = (
            bytes_at(each.address + 4 * low, 4 * (high - low)).view(np.uint32)
            for each in (region.cells, region.readers)
        )
        is_written, roles = cells & heap.WRITER != 0, np.zeros(high - low, np.uint16)
        if self.launch.depends_on_order:
            others = np.where(cells & 3 == heap.BOTH, readers, np.where(is_written, 0, cells))
            nodes = bytes_at(self.launch.nodes, heap.MAX_NODES * heap.NODE_BYTES).view(np.uint32)
            # An access has its site here, and a list its roles.
            word = nodes[4 * (others >> heap.NODE_SHIFT) + 3]
            roles[:] = np.where(others & heap.LIST, word, 1 << (word >> state.ROLE_SHIFT & 15))
        released = np.zeros((0, 2), np.int64)
        if (clocks := self._released_clocks) is not None:
            released = np.zeros((high - low, 2), np.int64)
            words = region.address, clocks.ctypes.data, low, high, released.ctypes.data
            runtime().call(predecessor.mark_released, self.launch.address, *words)
        start = region.host + (low << region.shift)
        return Shadow(start, 1 << region.shift, is_written, roles, released)

    def resume(self, budget: int) -> int:
        self.launch.budget = budget
        self.executable.link(build := runtime())
        return build.call(scheduler.resume, self.launch.address)

    def close(self) -> None:
        runtime().call(scheduler.dispose, self.launch.address)

    def faults(self) -> list[FaultRecord]:
        """In the order in which they first happened."""
        found, fault, sites = [], self.launch.faults, self.executable.sites
        while fault:
            site = sites[fault.site]
            assert site is not None
            details = fault.count, fault.address_or_value, fault.thread, fault.other_thread
            _, rank, *words = words_at(fault.subscript.address, Subscript.BYTES // WORD).tolist()
            subscript = tuple(words[:rank]), tuple(words[state.MAX_RANK :][:rank])
            other = sites[fault.other_site]
            found.append(FaultRecord(fault.kind, site, other, *details, fault.key, *subscript))
            fault = fault.next
        return found[::-1]

    def blocks(self) -> Iterator[Block]:
        block = self.launch.resident
        while block:
            yield block
            block = block.next

    def warps(self, block: Block) -> list[Warp]:
        count = -(-self.launch.threads // LANES)
        return [Warp.at(int(address)) for address in words_at(block.warps.address, count)]

    def positions(self, block: Block) -> Iterator[Waiter]:
        for warp in self.warps(block):
            places: dict[int, int] = {}
            pcs = words_at(warp.pcs.address, LANES)
            for lane in set_bits(warp.live):
                places[int(pcs[lane])] = places.get(int(pcs[lane]), 0) | 1 << lane
            for op, lanes in places.items():
                first = block.number << 10 | warp.index * LANES + set_bits(lanes)[0]
                yield Waiter(first, lanes, op, warp)

    def awaited(self, warp: Warp) -> tuple[int, int] | None:
        """The address and the state of the `mbarrier` that a warp polls."""
        if not warp.awaited:
            return None
        offset = warp.awaited % (1 << state.SHARED_ARRAY_SHIFT) - state.RESERVED_SHARED_BYTES
        return warp.awaited, int(words_at(warp.block.shared.host + offset, 1)[0])

    def lanes_of(self, warp: Warp, slot: int, width: int) -> np.ndarray:
        kind = ctypes.c_uint64 if width == 8 * WORD else ctypes.c_uint32
        return words_at(warp.address + slot, 1 if width == 1 else LANES, kind)
