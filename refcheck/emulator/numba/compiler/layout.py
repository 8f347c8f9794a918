"""What a compiled kernel knows about itself: its places and its arrays."""

from dataclasses import dataclass, field
from typing import NamedTuple

from refcheck.emulator.numba.compiler.origins import Captured, Declaration, Origin


class CompileError(Exception):
    """The CUDA toolchain would refuse the kernel."""

    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message)
        self.origin = origin


class SourceOperation(NamedTuple):
    """An operation of the user's source. Each call of a device function has its own."""

    file: str | None
    line: int | None
    what: str = ""
    is_tested: bool = False
    # The kernel's own line, if this is in a device function.
    root_line: int | None = None


@dataclass
class Layout:
    places: list[SourceOperation] = field(default_factory=lambda: [SourceOperation(None, None)])
    # For each block of Numba's IR: which copy of a function it is in, and its files and lines.
    blocks: list[tuple[str, set[tuple[str, int]]]] = field(default_factory=list)
    shared: list[Declaration] = field(default_factory=list)
    local: list[Declaration] = field(default_factory=list)
    constants: list[Captured] = field(default_factory=list)
    # Their addresses follow the kernel's arguments.
    device_arrays: list[Captured] = field(default_factory=list)
    argument_words: int = 0
    is_cooperative: bool = False
    # The blocks of a cluster, if the kernel's annotations give them.
    cluster: tuple[int, ...] | None = None
    # Whether the kernel has `fastmath`, which also governs all that it calls.
    is_fast: bool = False
    # Whether its plain arithmetic flushes subnormals. Link-time optimisation forgets to.
    flushes: bool = False
    # Whether it is for the NVVM of numba-cuda, whose refusals are known.
    has_strict_nvvm: bool = False
    # Whether numba-cuda's device allocator is switched on.
    has_allocator: bool = False
    # Functions that linked code must define, and where each is first called.
    externals: dict[str, Origin] = field(default_factory=dict)


def number_in(items: list, item: object) -> int:  # type: ignore[type-arg]
    if item not in items:
        items.append(item)
    return items.index(item)
