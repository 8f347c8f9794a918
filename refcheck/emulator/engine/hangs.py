"""Proves that a launch will never end: its state comes round again.

A register that only counts the rounds of a loop is left out, since it can change nothing.
"""

import ctypes
import zlib
from collections.abc import Iterable
from functools import cache

from refcheck.emulator.engine.assembler import bytes_of
from refcheck.emulator.engine.form import Op
from refcheck.emulator.engine.state import LANES, Block, PlainOp, Warp
from refcheck.emulator.engine.worker import Worker
from refcheck.emulator.memory import ArrayExtent

_HAS_RUN = PlainOp.OFFSETS["operands"] + 8
_PLACES = Warp.OFFSETS["pcs"], 8 * LANES


class HangWatch:
    """`look` at each pause of a worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._executable = worker, worker.executable
        self._exits, self._pauses, self._patience = -1, 0, 1
        self._seen: dict[int, int] = {}
        # While a cycle is being confirmed: the pause at which it must close, and its start.
        self._due: int | None = None
        self._start: tuple[int, dict[int, bytes]] = 0, {}
        self.latches: set[Op] = set()
        self._state_of = cache(self._executable.loop_state)

    def look(self, written: Iterable[ArrayExtent]) -> bool:
        launch = self._worker.launch
        self._pauses += 1
        if launch.exits != self._exits:
            self._exits, self._due, launch.is_starved = launch.exits, None, False
            self._seen.clear()
            return False
        if self._due is None:
            self.latches.clear()
        self._collect_latches()
        blocks = list(self._worker.blocks())
        if self._due is None:
            self._suspect(blocks, written)
        elif self._pauses == self._due:
            self._due, (memory, warps) = None, self._start
            now = self._warps(blocks)
            return memory == self._memory(blocks, written) and self._hash(warps) == self._hash(now)
        return False

    def _collect_latches(self) -> None:
        for latch in self._executable.loops:
            has_run = ctypes.c_int64.from_address(self._executable.addresses[latch] + _HAS_RUN)
            if has_run.value:
                self.latches.add(latch)
                has_run.value = 0

    def _suspect(self, blocks: list[Block], written: Iterable[ArrayExtent]) -> None:
        sample = self._hash(self._warps(blocks[:1] + blocks[-1:]))
        period = self._pauses - self._seen.get(sample, self._pauses)
        self._seen[sample] = self._pauses
        if not period or not self.latches:
            return
        if self._worker.launch.is_starved:
            # Each false alarm makes the next try longer, since reading all memory is slow.
            self._due, self._patience = self._pauses + period * self._patience, self._patience + 1
            self._start = self._memory(blocks, written), self._warps(blocks)
        self._worker.launch.is_starved = True
        self._seen.clear()

    def _warps(self, blocks: list[Block]) -> dict[int, bytes]:
        size = Warp.BYTES + 64 + self._worker.launch.register_bytes
        warps = (warp for block in blocks for warp in self._worker.warps(block) if warp.live)
        return {warp.address: ctypes.string_at(warp.address, size) for warp in warps}

    def _hash(self, warps: dict[int, bytes]) -> int:
        registers = set().union(*map(self._state_of, self.latches))
        parts = sorted((self._executable.slots[r], bytes_of(r.width)) for r in registers)
        parts += [_PLACES, *((Warp.OFFSETS[name], 8) for name in ("fuel", "ready", "waiting"))]
        return hash(tuple(data[at : at + size] for data in warps.values() for at, size in parts))

    def _memory(self, blocks: list[Block], written: Iterable[ArrayExtent]) -> int:
        launch, digests = self._worker.launch, [zlib.crc32(span.bytes().data) for span in written]
        for block in blocks:
            digests.append(hash(ctypes.string_at(block.shared.host, launch.shared_bytes)))
            for warp in self._worker.warps(block):
                digests.append(hash(ctypes.string_at(warp.local, LANES * launch.local_bytes)))
        return hash(tuple(digests))
