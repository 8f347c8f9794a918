"""Device pointers for host code in Python's own process.

The host faults on one, as with a GPU. Each allocation has a range far from any other, which unlike
the emulator's own addresses outlasts a session, as a library's static variables do.
"""

import itertools
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from refcheck.emulator.engine.address_space import ALIGNMENT
from refcheck.emulator.memory import ArrayExtent, Memory, Tracked
from refcheck.errors import UnsupportedError

# As floats these bits are a signalling NaN, so numbers are not taken for a pointer.
_TAG, _TAG_SHIFT, _NUMBER_SHIFT = 0x7FA, 52, 38
_COUNT = 1 << _TAG_SHIFT - _NUMBER_SHIFT
FREED_TENSOR = "the memory of a tensor"


@dataclass(eq=False)
class Window:
    # A span, or the storage of a tensor.
    owner: "weakref.ref[Any]"
    start: int
    size: int
    address: int

    @cached_property
    def _freed(self) -> ArrayExtent:
        whole = Tracked(None, self.start, (self.size,), (1,), 1)
        return ArrayExtent(self.start, self.start + self.size, arrays=[whole], origin=FREED_TENSOR)

    def span_for(self, own: int, memory: Memory) -> ArrayExtent:
        """Of the emulator's address. A storage may hold several arguments and their redzones."""
        if isinstance(owner := self.owner(), ArrayExtent):
            return owner
        spans = [s for s in memory.spans if s.start < self.start + self.size and self.start < s.end]
        if owner is None or not spans:
            return self._freed
        return min(spans, key=lambda span: max(span.start - own, own - span.end + 1))


_by_number: dict[int, Window] = {}
_by_owner: "weakref.WeakKeyDictionary[Any, Window]" = weakref.WeakKeyDictionary()
_numbers = itertools.cycle(range(_COUNT))


def address_of(owner: Any, start: int, size: int) -> int:
    """The device pointer to some memory, for as long as its owner lives."""
    known = _by_owner.get(owner)
    if known and (known.start, known.size) == (start, size):
        return known.address
    if known:
        # It was resized, which freed what it had.
        known.owner = lambda: None  # type: ignore[assignment]
    for number in itertools.islice(_numbers, _COUNT):
        if number not in _by_number or _by_number[number].owner() is None:
            address = _TAG << _TAG_SHIFT | (2 * number + 1) << _NUMBER_SHIFT - 1 | start % ALIGNMENT
            _by_number[number] = _by_owner[owner] = Window(weakref.ref(owner), start, size, address)
            return address
    raise UnsupportedError(f"extensions can have {_COUNT:,} tensors and allocations at most")


def has(owner: Any) -> bool:
    return owner in _by_owner


def window_at(address: int) -> Window | None:
    is_tagged = address >> _TAG_SHIFT == _TAG
    return _by_number.get(address >> _NUMBER_SHIFT & _COUNT - 1) if is_tagged else None


def pointers_in(words: np.ndarray) -> list[int]:
    """The places of those that look like a device pointer."""
    return list(np.flatnonzero(words >> _TAG_SHIFT == _TAG))
