"""Reuse device memory within a check: the driver takes longer to free it than a kernel to run."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

from refcheck.gpu import driver

# More than this could be missed by the kernel or the reference.
_MOST_KEPT = 2**28
_UNIT = 512


class _Shelf:
    """Blocks that are not in use, by their context and size."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int], list[driver.DeviceMemory]] = {}
        self._room = _MOST_KEPT

    def take(self, key: tuple[int, int]) -> driver.DeviceMemory | None:
        if not (kept := self._blocks.get(key)):
            return None
        self._room += key[1]
        return kept.pop()

    def put(self, key: tuple[int, int], memory: driver.DeviceMemory) -> None:
        if key[1] < self._room:
            self._room -= key[1]
            self._blocks.setdefault(key, []).append(memory)

    def close(self) -> None:
        self._blocks, self._room = {}, 0


_shelf: ContextVar[_Shelf | None] = ContextVar("shelf", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Nothing is kept past the end of the block."""
    shelf = _Shelf()
    token = _shelf.set(_shelf.get() or shelf)
    try:
        yield
    finally:
        _shelf.reset(token)
        shelf.close()


class Block:
    """Device memory with any contents. Wait for the device before the first write to it."""

    def __init__(self, ordinal: int, size: int) -> None:
        shelf, size = _shelf.get() or _Shelf(), size + -size % _UNIT
        key = driver.context(ordinal).identity, size
        try:
            memory = shelf.take(key) or driver.DeviceMemory(ordinal, size)
        except MemoryError:
            shelf.close()
            memory = driver.DeviceMemory(ordinal, size)
        self.address = memory.address
        weakref.finalize(self, shelf.put, key, memory).atexit = False
