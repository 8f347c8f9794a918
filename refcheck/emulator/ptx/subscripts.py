"""Bounds for the rows and the members of shared variables, which are one allocation each.

A debug build forms an address step by step: the variable, then a member's offset or a scaled index
at a time. Code that flattens an array on purpose has the same steps, so the source must agree.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from refcheck.emulator.ptx.dwarf import CType
from refcheck.emulator.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Operand,
    Register,
    SourceLine,
    Symbol,
    Variable,
)
from refcheck.emulator.ptx.variables import source_name

_BRACKETS = re.compile(r"\[[^\[\]]*\]")
_MEMBER_ARRAY = re.compile(r"\.\s*\w+\s*@")


class Index(NamedTuple):
    # It holds the index times the stride.
    scaled: Register
    stride: int


class Bound(NamedTuple):
    step: Index
    length: int
    # As in "a row of tile".
    what: str


Steps = list[Index | int]
TypeOf = Callable[[Variable], CType | None]


class _Addresses:
    def __init__(self, instructions: list[Instruction]) -> None:
        writers = defaultdict(list)
        for each in instructions:
            if len(each.operands) > 1 and isinstance(each.operands[0], Register):
                writers[each.operands[0]].append(each)
        self._writers = {register: all_[0] for register, all_ in writers.items() if len(all_) == 1}

    def _index(self, scaled: Register) -> Index:
        writer = self._writers.get(scaled)
        if writer and writer.opcode in ("shl", "mul") and isinstance(n := writer.operands[2], int):
            return Index(scaled, 1 << n if writer.opcode == "shl" else n)
        return Index(scaled, 1)

    def steps_to(self, address: Address, line: SourceLine) -> tuple[Variable, Steps] | None:
        """From a shared variable, if this one statement makes all of them."""
        base: Operand = address.base
        steps, seen = Steps([address.offset]), set[Register]()
        while isinstance(base, Register) and base in self._writers and base not in seen:
            seen.add(base)
            writer = self._writers[base]
            base, term = writer.operands[1], writer.operands[-1]
            if (
                writer.name == "add.s64"
                and writer.source == line
                and isinstance(term, int | Register)
            ):
                steps.append(term if isinstance(term, int) else self._index(term))
            elif writer.opcode not in ("mov", "cvt", "cvta"):
                return None
        if isinstance(base, Symbol) and isinstance(variable := base.target, Variable):
            return (
                (variable, [base.offset, *reversed(steps)]) if variable.space == "shared" else None
            )
        return None


def _spelling(statement: str, name: str, indexes: int) -> str | None:
    """What follows the name, as `.a@@` with two indexes. None if a use may take a pointer."""
    while (plain := _BRACKETS.sub("@", statement)) != statement:
        # A use inside an index is looked at too.
        inner = " ; ".join(found[1:-1] for found in _BRACKETS.findall(statement))
        statement = f"{plain} ; {inner}"
    pattern = rf"(&[\s(]*)?(?<![\w.]){re.escape(name)}\b((?:\s*@|\s*\.\s*\w+)*)([\s)]*@)?"
    uses = re.findall(pattern, statement.replace("&&", "||"))
    is_plain = all(not (taken or more) and path.count("@") >= indexes for taken, path, more in uses)
    return "".join(path for _, path, _ in uses) if uses and is_plain else None


def _axes(kind: CType, offset: int, name: str) -> Iterator[tuple[int, int, str]]:
    """The stride, the length and the name of each array that starts at an offset."""
    if kind.kind == "array" and kind.target and kind.size:
        stride = kind.size
        for axis, length in enumerate(kind.shape):
            stride //= length
            if not offset % (stride * length):
                yield stride, length, f"a row of {name}" if axis else name
        yield from _axes(kind.target, offset % kind.target.size, f"{name}[]")
    for member, start, inner in kind.members:
        if start <= offset < start + inner.size:
            yield from _axes(inner, offset - start, f"{name}.{member}")


def _bounds(name: str, steps: Steps, kind: CType | None) -> Iterator[Bound]:
    """A plain array needs no type, which is slow to get: a row is as long as its stride."""
    offset, row = 0, 0
    for step in steps:
        if isinstance(step, int):
            offset += step
            continue
        if kind is not None:
            axes = [axis for axis in _axes(kind, offset, name) if axis[0] == step.stride]
            # Several are members of a union. After a constant row, an index may be a flat one.
            if len(axes) == 1 and (row or not axes[0][2].startswith("a row")):
                yield Bound(step, *axes[0][1:])
        elif row > step.stride > 0 and not row % step.stride and not offset % row:
            yield Bound(step, row // step.stride, f"a row of {name}")
        row = step.stride


def bounds_in(
    function: Function, statement_at: Callable[[SourceLine], str], type_of: TypeOf
) -> Iterator[tuple[int, list[Bound]]]:
    """The position of each load and store that may have some, and its bounds."""
    instructions = [item for item in function.body or () if isinstance(item, Instruction)]
    addresses = _Addresses(instructions)
    for access in instructions:
        if access.opcode not in ("ld", "st") or "shared" in access.modifiers or not access.source:
            continue
        address = access.operands[access.opcode == "ld"]
        if not isinstance(address, Address):
            continue
        if found := addresses.steps_to(address, access.source):
            name, steps = source_name(found[0].name), found[1]
            indexes = sum(isinstance(step, Index) for step in steps)
            path = _spelling(statement_at(access.source), name, indexes) if indexes else None
            kind = type_of(found[0]) if path and _MEMBER_ARRAY.search(path) else None
            if path and (kind or not _MEMBER_ARRAY.search(path)):
                yield access.position, [*_bounds(name, steps, kind)]
