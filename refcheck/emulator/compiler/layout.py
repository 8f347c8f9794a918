"""What a compiled kernel knows about itself: its sites and its arrays."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refcheck.emulator.compiler.origins import Declaration, Origin
from refcheck.emulator.runtime.state import MAX_SITES
from refcheck.errors import UnsupportedError

# A site is a place's number times ACTIONS, plus one of these.
READ, WRITE, ATOMIC, OTHER = range(4)
ACTIONS = 4
_LOCAL_ALIGNMENT = 16


class CompileError(Exception):
    """The CUDA toolchain would refuse the kernel."""

    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message)
        self.origin = origin


class Place(NamedTuple):
    """A line of the user's source, and what is done there."""

    file: str | None
    line: int | None
    what: str = ""
    tested: bool = False
    loop_end: int = 0


def size_of(declaration: Declaration) -> int:
    return math.prod(declaration.shape or (0,)) * declaration.itemsize


@dataclass
class Layout:
    places: list[Place] = field(default_factory=lambda: [Place(None, None)])
    # The arrays in each slot of shared memory. All dynamic ones are the same memory.
    shared: list[list[Declaration]] = field(default_factory=list)
    local: dict[Declaration, int] = field(default_factory=dict)
    local_bytes: int = 0
    constants: list[tuple[str | None, np.ndarray]] = field(default_factory=list)
    device_arrays: list[Any] = field(default_factory=list)
    cooperative: bool = False
    _numbers: dict[Place, int] = field(default_factory=dict)

    def site(self, place: Place, action: int) -> int:
        if place not in self._numbers:
            if len(self.places) * ACTIONS >= MAX_SITES:
                raise UnsupportedError(
                    "The kernel is too long for the emulator, which tells apart "
                    f"{MAX_SITES // ACTIONS} accesses and calls in the source."
                )
            self._numbers[place] = len(self.places)
            self.places.append(place)
        return self._numbers[place] * ACTIONS + action

    def place(self, site: int) -> Place:
        return self.places[site // ACTIONS]

    def shared_slot(self, declaration: Declaration) -> int:
        for slot, arrays in enumerate(self.shared):
            if declaration.shape is None and arrays[0].shape is None:
                arrays.append(declaration)
                return slot
        self.shared.append([declaration])
        return len(self.shared) - 1

    def local_offset(self, declaration: Declaration) -> int:
        self.local[declaration] = self.local_bytes
        self.local_bytes += -(-size_of(declaration) // _LOCAL_ALIGNMENT) * _LOCAL_ALIGNMENT
        return self.local[declaration]

    @property
    def static_shared_bytes(self) -> int:
        return sum(size_of(arrays[0]) for arrays in self.shared)
