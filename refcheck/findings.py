"""One failure, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal[
    "mismatch",
    "shape",
    "dtype",
    "unwritten",
    "uninitialized-read",
    "input-modified",
    "out-of-bounds-read",
    "out-of-bounds-write",
    "race",
    "barrier",
    "nondeterministic",
    "compile",
    "launch",
    "crash",
    "timeout",
]
Region = Literal["before", "gap", "after"]
Phase = Literal["forward", "backward"]


@dataclass(frozen=True)
class Access:
    """What one thread did, and where in the source."""

    action: str
    thread: tuple[int, int, int]
    block: tuple[int, int, int]
    line: int | None = None
    file: str | None = None


@dataclass(frozen=True)
class Finding:
    """A failure. `message` is a whole sentence that needs none of the other fields."""

    kind: Kind
    message: str
    argument: str | None = None
    line: int | None = None
    file: str | None = None
    count: int = 1
    index: tuple[int, ...] | None = None
    # Damage to guard memory: which part, and where, in elements from the array's first one.
    region: Region | None = None
    offsets: tuple[int, ...] = ()
    # The faulty access; for a race, both.
    accesses: tuple[Access, ...] = ()
    # The pass that it is from, in a check of gradients.
    phase: Phase | None = None
    # The text that its lines count in, where that is no file's.
    _source: str | None = field(default=None, repr=False, compare=False)
    # Whether it is of a launch that polls global memory, which later work could release.
    _is_polling: bool = field(default=False, repr=False, compare=False)


class FindingError(Exception):
    """A launch failed in a way that is already put into words."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


CauseKind = Literal["launch", "aliased", "unread"]


class Cause(NamedTuple):
    """What the emulator saw that is no fault in itself, but may explain a failure."""

    kind: CauseKind
    message: str
    argument: str = ""
