"""Bounds for the rows and the members of shared variables, and of structs behind a pointer.

A debug build forms an address step by step: the variable, then a member's offset or a scaled index
at a time. Code that flattens an array on purpose has the same steps, so the source must agree.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from refcheck.emulator.ptx.dwarf import CType
from refcheck.emulator.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Operand,
    PtxRegister,
    SourceLine,
    Symbol,
    Variable,
)
from refcheck.emulator.ptx.variables import source_name

_BRACKETS = re.compile(r"\[[^\[\]]*\]")
_MEMBERS = re.compile(r"\.\s*(\w+)")
_MEMBER_ARRAY = re.compile(r"\.\s*\w+\s*@")


class Index(NamedTuple):
    # It holds the index times the stride.
    scaled: PtxRegister
    stride: int


class SubscriptBound(NamedTuple):
    step: Index
    length: int
    # As in "a row of tile".
    what: str


Steps = list[Index | int]
TypeOf = Callable[[Variable], CType | None]
# A register's name or an offset in the frame, and the name and the type of a variable there.
Local = tuple[str | int, str, CType]


def _pointee(kind: CType) -> CType | None:
    target = kind.target if kind.kind == "pointer" else None
    return target if target and target.kind == "struct" and target.has_array else None


class _Addresses:
    def __init__(self, instructions: list[Instruction], variables: Iterable[Local]) -> None:
        self._variables = defaultdict[str | int, list[Local]](list)
        for variable in variables:
            self._variables[variable[0]].append(variable)
        writers = defaultdict(list)
        for each in instructions:
            if len(each.operands) > 1 and isinstance(each.operands[0], PtxRegister):
                writers[each.operands[0]].append(each)
        self._writers = {register: all_[0] for register, all_ in writers.items() if len(all_) == 1}

    def _index(self, scaled: PtxRegister) -> Index:
        writer = self._writers.get(scaled)
        if writer and writer.opcode in ("shl", "mul") and isinstance(n := writer.operands[2], int):
            return Index(scaled, 1 << n if writer.opcode == "shl" else n)
        return Index(scaled, 1)

    def _held_by(self, register: PtxRegister, line: SourceLine) -> list[Local]:
        match self._writers[register]:
            case Instruction("ld", _, (_, Address(PtxRegister("%SP"), slot))) as load:
                return self._variables[slot] * (load.source == line)
        return self._variables[register.name]

    def steps_to(self, address: Address, line: SourceLine) -> tuple[Variable | Local, Steps] | None:
        """From a shared variable or a pointer, if this one statement makes all of them."""
        base: Operand = address.base
        steps, seen, is_own = Steps([address.offset]), set[PtxRegister](), True
        while isinstance(base, PtxRegister) and base in self._writers and base not in seen:
            held = [each for each in self._held_by(base, line) if _pointee(each[2])]
            if is_own and len(held) == 1:
                return held[0], steps[::-1]
            seen.add(base)
            writer = self._writers[base]
            is_own = is_own and writer.source == line
            base, term = writer.operands[1], writer.operands[-1]
            if (
                writer.name == "add.s64"
                and writer.source == line
                and isinstance(term, int | PtxRegister)
            ):
                steps.append(term if isinstance(term, int) else self._index(term))
            elif writer.opcode not in ("mov", "cvt", "cvta"):
                return None
        if isinstance(base, Symbol) and isinstance(variable := base.target, Variable):
            return (
                (variable, [base.offset, *reversed(steps)]) if variable.space == "shared" else None
            )
        return None


def _spellings(statement: str, name: str) -> list[str]:
    """What follows each use of the name, as `.a@@` with two indexes. None may take a pointer."""
    while (plain := _BRACKETS.sub("@", statement)) != statement:
        # A use inside an index is looked at too.
        inner = " ; ".join(found[1:-1] for found in _BRACKETS.findall(statement))
        statement = f"{plain} ; {inner}"
    pattern = rf"(&[\s(]*)?(?<![\w.]){re.escape(name)}\b((?:\s*@|\s*\.\s*\w+)*)([\s)]*@)?"
    uses = re.findall(pattern, statement.replace("&&", "||").replace("->", "."))
    is_plain = all(not (taken or more) and "@" in path for taken, path, more in uses)
    return [path for _, path, _ in uses] * is_plain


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


def _bounds(name: str, steps: Steps, kind: CType | None) -> Iterator[SubscriptBound]:
    """A plain array needs no type, which is slow to get: a row is as long as its stride."""
    offset, row = 0, 0
    for step in steps:
        if isinstance(step, int):
            offset += step
            continue
        if kind is not None:
            every = _axes(kind, offset % kind.size, name)
            axes = [axis for axis in every if axis[0] == step.stride]
            # Several are members of a union. After a constant row, an index may be a flat one.
            # An array of one element stands for one whose length only the allocation says.
            if len(axes) == 1 and axes[0][1] > 1 and (row or not axes[0][2].startswith("a row")):
                yield SubscriptBound(step, *axes[0][1:])
        elif row > step.stride > 0 and not row % step.stride and not offset % row:
            yield SubscriptBound(step, row // step.stride, f"a row of {name}")
        row = step.stride


def _is_spelled(bound: SubscriptBound, steps: Steps, paths: list[str]) -> bool:
    """Whether each use of that member has a subscript for every index."""
    own = [path for path in paths if _MEMBERS.findall(path) == _MEMBERS.findall(bound.what)]
    indexes = sum(isinstance(step, Index) for step in steps)
    return all(path.count("@") >= indexes for path in own or paths)


def bounds_in(
    function: Function,
    variables: Iterable[Local],
    statement_at: Callable[[SourceLine], str],
    type_of: TypeOf,
) -> Iterator[tuple[int, list[SubscriptBound]]]:
    """The position of each load and store that may have some, and its bounds."""
    instructions = [item for item in function.body or () if isinstance(item, Instruction)]
    addresses = _Addresses(instructions, variables)
    statements = defaultdict(list)
    for access in instructions:
        if access.opcode not in ("ld", "st") or "shared" in access.modifiers or not access.source:
            continue
        address = access.operands[access.opcode == "ld"]
        if isinstance(address, Address) and (found := addresses.steps_to(address, access.source)):
            statements[access.source, found[0]].append((access.position, address, found[1]))
    for (line, root), accesses in statements.items():
        name = source_name(root.name) if isinstance(root, Variable) else root[1]
        paths = _spellings(statement_at(line), name)
        has_members, kind = any(map(_MEMBER_ARRAY.search, paths)), None
        if has_members and isinstance(root, Variable):
            kind = type_of(root)
        # With more addresses than uses, another pointer has the same value, and so the register.
        elif has_members and len({address for _, address, _ in accesses}) <= len(paths):
            kind = _pointee(root[2])  # type: ignore[index]
        if paths and (kind or (isinstance(root, Variable) and not has_members)):
            for position, _, steps in accesses:
                bounds = _bounds(name, steps, kind)
                yield position, [each for each in bounds if _is_spelled(each, steps, paths)]
