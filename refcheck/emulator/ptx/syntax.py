"""A PTX module as a tree. Names are resolved; nothing is interpreted."""

import bisect
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from refcheck.errors import UsageError

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), 32),
    "f64": 64,
    "b128": 128,
    "pred": 1,
}


class PtxError(UsageError):
    """The text is not PTX."""

    def __init__(self, problem: str, line: int, column: int) -> None:
        super().__init__(problem, line, column)
        self.problem, self.line, self.column = problem, line, column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column} of the PTX: {self.problem}"


class SourceLine(NamedTuple):
    """A `.loc`: the number of a `.file`, and the call that was inlined to get here."""

    file: int
    line: int
    column: int
    caller: "SourceLine | None"


@dataclass(eq=False, frozen=True)
class PtxRegister:
    name: str
    type: str


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    # A vector's length is the last axis. An axis of 0 is one whose length is not given.
    shape: tuple[int, ...]
    alignment: int
    position: int
    is_extern: bool = False
    # By the element's number.
    initial: "dict[int, Operand]" = field(default_factory=dict)

    @property
    def itemsize(self) -> int:
        return max(TYPE_BITS[self.type] // 8, 1)

    @property
    def size(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(eq=False)
class PtxLabel:
    name: str
    # Set for a `.branchtargets` list.
    targets: "tuple[PtxLabel, ...]" = ()


class Special(NamedTuple):
    """A predefined register, such as `%tid.x`."""

    name: str


class Float(NamedTuple):
    """A floating-point literal by its bits. Decimal ones are doubles."""

    bits: int
    width: int


class Symbol(NamedTuple):
    """The address of a variable or a function."""

    target: "Variable | Function"
    offset: int = 0
    is_generic: bool = False
    # In an initializer, the one byte of the address that is meant.
    byte: int | None = None


class Sum(NamedTuple):
    base: "Operand"
    offset: int


class Address(NamedTuple):
    base: "Operand"
    offset: int
    # The coordinates of a tensor or a texture.
    more: "tuple[Operand, ...]" = ()


class Selected(NamedTuple):
    """Part of a register, as a video instruction names it: `%r1.h0`."""

    register: PtxRegister
    selector: str


class Negated(NamedTuple):
    operand: "Operand"


class Group(NamedTuple):
    """Operands in braces or in parentheses, or joined by `|`."""

    bracket: str
    parts: "tuple[Operand, ...]"


# None is the sink, `_`.
Operand = (
    PtxRegister
    | Special
    | int
    | Float
    | Symbol
    | Sum
    | Address
    | Selected
    | Negated
    | Group
    | PtxLabel
) | None


# A vector register is a group.
Named = PtxRegister | Group | Variable


class Instruction(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Operand
    position: int
    source: SourceLine | None

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    position: int
    results: list[Named] = field(default_factory=list)
    parameters: list[Named] = field(default_factory=list)
    # Such as `maxntid`, with their numbers.
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    # None if it is only declared.
    body: list[Instruction | PtxLabel] | None = None


@dataclass(eq=False)
class Module:
    text: str
    version: str = ""
    target: str = ""
    # What follows the target, such as `debug`.
    options: tuple[str, ...] = ()
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)
    # The text between the braces of each debug section.
    sections: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_of(self, position: int) -> int:
        return bisect.bisect_right(self._line_starts, position)

    def error(self, problem: str, position: int) -> PtxError:
        line = self.line_of(position)
        return PtxError(problem, line, position - self._line_starts[line - 1] + 1)

    @property
    def entries(self) -> list[Function]:
        return [f for f in self.functions.values() if f.is_entry and f.body is not None]
