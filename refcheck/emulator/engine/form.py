"""The typed form of a kernel: what a front end makes, and the engine runs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.state import WEAK

Space = Literal["global", "constant", "parameter", "shared", "local"]


@dataclass(eq=False)
class Register:
    """A value for each lane, of 1, 32 or 64 bits."""

    width: int
    # Whether it must keep a slot to itself, since the runtime or a call also uses it.
    is_pinned: bool = False


class Constant(NamedTuple):
    bits: int
    width: int


class Label:
    """A place in a routine."""


class Location(NamedTuple):
    """The innermost line of the user's own source."""

    file: str | None = None
    line: int | None = None
    # Whether the instruction itself is in a library's header, which that line calls.
    is_in_library: bool = False
    # Equal for copies of one instruction that the optimiser made, and for no others.
    path: Hashable = None


class Site(NamedTuple):
    """An operation as findings name it."""

    action: str
    location: Location
    size: int = 1
    scope: int = WEAK
    is_volatile: bool = False
    # Whether the program can learn from it which write came before.
    observes: bool = False
    is_asynchronous: bool = False
    # Of a write that the async proxy sees with no fence.
    needs_no_fence: bool = False
    # Of an access in the async proxy: the instruction, and the wait that ends it.
    operation: tuple[str, str] | None = None
    # What a finding says that it does, where that is more than its action.
    verb: str | None = None
    # Whether an optimiser may have moved it out of a branch, as it can a load from a fixed place.
    may_be_hoisted: bool = False
    # Whether some of what it loads is only masked, or stored again in shared memory, as padding is.
    is_copied: bool = False
    # Whether it can take only a whole matrix, of which a part may have no use.
    is_of_tile: bool = False
    # Of an index into a part of a C++ variable: that part in words, and its length.
    axis: tuple[str, int] | None = None
    # Of a use of an undefined value: where that may come from.
    origins: "tuple[Site, ...]" = ()


Value = Register | Constant
Word = Value | Label | Site | int


@dataclass(eq=False)
class Op:
    """`operands` are the words of the handler's record, in order."""

    handler: Lanewise | Callable[..., Any]
    operands: list[Word]
    reads: tuple[Register, ...] = ()
    writes: tuple[Register, ...] = ()
    guard: Register | None = None
    is_negated: bool = False
    site: Site | None = None
    flags: int = 0
    # Of a memory operation: its space, if the instruction names one.
    space: str | None = None
    # What a compare-and-swap takes the memory to hold.
    expected: tuple[Register, ...] = ()
    # Operations that the handler runs itself, as an atomic does its arithmetic.
    inner: "tuple[Op, ...]" = ()
    location: Location = Location()  # noqa: RUF009

    @property
    def inputs(self) -> tuple[Register, ...]:
        return self.reads if self.guard is None else (*self.reads, self.guard)

    @property
    def labels(self) -> list[Label]:
        return [word for word in self.operands if isinstance(word, Label)]


class LineMark(NamedTuple):
    """Says that a line has code here. Of its marks in one copy, the one most run counts."""

    file: str | None
    line: int
    copy: Hashable
    place: Hashable


Routine = list[Op | Label | LineMark]


@dataclass(eq=False)
class Allocation:
    """A variable of the program, in memory."""

    name: str | None
    space: Space
    size: int
    # In shared or local memory.
    offset: int = 0
    # Empty for a scalar; None if the element type is not known.
    shape: tuple[int, ...] | None = None
    itemsize: int = 1
    # Whether its elements are structs, which are copied whole though only parts are written.
    has_padding: bool = False
    initial: np.ndarray | None = None
    # Pointers among its initial values: their place, target, offset, and the one byte meant.
    pointers: "list[tuple[int, Allocation, int, int | None]]" = field(default_factory=list)


class ParameterSlot(NamedTuple):
    offset: int
    size: int


@dataclass(eq=False)
class Program:
    name: str
    # The kernel's own routine is first.
    routines: list[Routine] = field(default_factory=list)
    # Registers that are set before the kernel starts: by a special register's name, or by the
    # allocation whose address they hold.
    presets: dict[str | Allocation, Register] = field(default_factory=dict)
    parameters: list[ParameterSlot] = field(default_factory=list)
    parameter_memory: Allocation = field(default_factory=lambda: Allocation(None, "parameter", 0))
    # By the number in their addresses. First come the names of dynamic memory, and all the stack.
    shared: list[Allocation] = field(default_factory=list)
    dynamic_arrays: int = 1
    # The part that CUDA keeps for its own libraries, if the kernel uses it.
    reserved: Allocation | None = None
    local: list[Allocation] = field(default_factory=list)
    static_shared_bytes: int = 0
    # Whether it has an instruction that only a build for Hopper alone allows.
    is_for_hopper: bool = False
    # Whether a register that no branch assigned is a fault. An optimiser leaves such on purpose.
    checks_assignment: bool = False
    # Whether the front end itself says where a variable is undefined.
    marks_undefined: bool = False
    # Whether a thread that ends with no mark in `Warp.returned` met no `return` statement.
    marks_returns: bool = False
    # Whether all its loads are of tiles, as in Triton.
    loads_tiles: bool = False
    # Each file and line that has code, even if none of it can be reached.
    lines: set[tuple[str | None, int]] = field(default_factory=set)
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None
    required_cluster: tuple[int, ...] | None = None
