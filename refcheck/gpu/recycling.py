"""Reuse device memory within a check: the driver takes longer to free it than a kernel to run."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

from refcheck.gpu import driver

# More than this could be missed by the kernel or the reference.
_MOST_KEPT = 2**28
_UNIT = 512
# An allocation takes as long at any size, so blocks up to this size come several at a time.
_LARGEST_BATCHED, _BATCH = 2**24, 4

# A context's identity and a size; and an address with its allocation.
_Key = tuple[int, int]
_Place = tuple[int, driver.DeviceMemory]


class _Shelf:
    """Blocks that are not in use."""

    def __init__(self, room: int) -> None:
        self._blocks: dict[_Key, list[_Place]] = {}
        self._room = room

    def take(self, ordinal: int, key: _Key) -> _Place:
        size = key[1]
        if kept := self._blocks.get(key):
            self._room += size
            return kept.pop()
        count = _BATCH if size <= min(_LARGEST_BATCHED, self._room // _BATCH) else 1
        memory = driver.DeviceMemory(ordinal, size * count)
        for number in range(1, count):
            self.put(key, (memory.address + number * size, memory))
        return memory.address, memory

    def put(self, key: _Key, place: _Place) -> None:
        if key[1] < self._room:
            self._room -= key[1]
            self._blocks.setdefault(key, []).append(place)

    def close(self) -> None:
        self._blocks, self._room = {}, 0


_shelf: ContextVar[_Shelf | None] = ContextVar("shelf", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Nothing is kept past the end of the block."""
    shelf = _Shelf(_MOST_KEPT)
    token = _shelf.set(_shelf.get() or shelf)
    try:
        yield
    finally:
        _shelf.reset(token)
        shelf.close()


class RecycledMemory:
    """Device memory with any contents. Wait for the device before the first write to it."""

    def __init__(self, ordinal: int, size: int) -> None:
        shelf = _shelf.get() or _Shelf(0)
        key = driver.context(ordinal).identity, size + _UNIT - size % _UNIT
        try:
            place = shelf.take(ordinal, key)
        except MemoryError:
            shelf.close()
            place = shelf.take(ordinal, key)
        self.address = place[0]
        weakref.finalize(self, shelf.put, key, place).atexit = False
