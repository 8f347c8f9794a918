"""Names and C++ types, from the DWARF that a debug build has in its PTX."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from refcheck.emulator.ptx.syntax import Module

_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _REFERENCE = 1, 2, 4, 5, 0xD, 0xF, 0x10
_STRUCT, _UNION, _BASE_CLASS, _RANGE, _BASE_TYPE, _CONST = 0x13, 0x17, 0x1C, 0x21, 0x24, 0x26
_TYPEDEF, _FUNCTION, _VARIABLE, _VOLATILE, _RESTRICT = 0x16, 0x2E, 0x34, 0x35, 0x37
_LOCATION, _NAME, _SIZE, _UPPER_BOUND, _ORIGIN, _COUNT = 2, 3, 0xB, 0x2F, 0x31, 0x37
_OFFSET, _ENCODING, _SPECIFICATION, _TYPE, _LINKAGE_NAME = 0x38, 0x3E, 0x47, 0x49, 0x2007
_RVALUE_REFERENCE = 0x42
_ADDRESS, _PLUS, _REGISTER = 3, 0x23, 0x90
# Bytes of a value, and of a block's length; None for LEB128.
_NUMBERS = {1: 8, 5: 2, 6: 4, 7: 8, 0xB: 1, 0xC: 1, 0xD: None, 0xE: 4, 0xF: None, 0x10: 8}
_NUMBERS |= {0x11: 1, 0x12: 2, 0x13: 4, 0x14: 8, 0x15: None, 0x17: 4, 0x19: 0}
_BLOCKS = {3: 2, 4: 4, 9: None, 0xA: 1, 0x18: None}
_STRING = 8
_DATA = re.compile(r"\.b(8|16|32|64)\s+([^\n/]+)")

Kind = Literal["void", "bool", "signed", "unsigned", "float", "pointer", "array", "struct"]
_ENCODINGS: dict[int, Kind] = {2: "bool", 4: "float", 5: "signed", 6: "signed"}


@dataclass(eq=False)
class CType:
    kind: Kind
    name: str
    size: int
    # What a pointer points at, or an array's element.
    target: "CType | None" = None
    shape: tuple[int, ...] = ()
    # Each with its offset.
    members: "list[tuple[str, int, CType]]" = field(default_factory=list)
    is_const: bool = False

    @property
    def has_array(self) -> bool:
        if self.kind == "array":
            return self.size > 0 and self.target is not None and self.target.kind != "void"
        return any(member.has_array for _, _, member in self.members)


VOID = CType("void", "void", 1)


@dataclass(eq=False, slots=True)
class _Entry:
    tag: int
    attributes: dict[int, Any]
    children: "list[_Entry]"


class _Section:
    def __init__(self, text: str) -> None:
        data = bytearray()
        self.symbols: dict[int, str] = {}
        for bits, values in _DATA.findall(text):
            try:
                data += (
                    bytes(map(int, values.split(","))) if bits == "8" else self._wide(bits, values)
                )
            except ValueError:
                self.symbols[len(data)] = values.strip()
                data += bytes(int(bits) // 8)
        self.data, self.at = bytes(data), 0

    @staticmethod
    def _wide(bits: str, values: str) -> bytes:
        numbers = (int(value, 0) % 2 ** int(bits) for value in values.split(","))
        return b"".join(number.to_bytes(int(bits) // 8, "little") for number in numbers)

    def number(self, size: int | None = None) -> int:
        if size is not None:
            self.at += size
            return int.from_bytes(self.data[self.at - size : self.at], "little")
        value = shift = 0
        while True:
            byte = self.data[self.at]
            self.at += 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128 or shift > 70:
                return value

    def value(self, form: int) -> Any:
        if form == _STRING:
            start, self.at = self.at, self.data.index(0, self.at) + 1
            return self.data[start : self.at - 1].decode(errors="replace")
        if form in _NUMBERS:
            return self.number(_NUMBERS[form])
        length = self.number(_BLOCKS[form])
        end, symbol, offset = self.at + length, None, 0
        if length and self.data[self.at] == _ADDRESS:
            symbol, self.at = self.symbols.get(self.at + 1), self.at + 9
        elif length and self.data[self.at] == _REGISTER:
            # Its number is its name.
            self.at += 1
            symbol = self.number().to_bytes(16).lstrip(b"\0").decode(errors="replace")
        if self.at < end and self.number(1) == _PLUS:
            offset = self.number()
        self.at = end
        return symbol, offset


class DebugInfo:
    """Empty if the module has none, or none that can be read."""

    def __init__(self, module: Module) -> None:
        self._entries: dict[int, _Entry] = {}
        self._types: dict[int, CType] = {}
        self._functions: dict[str, _Entry] = {}
        # By PTX symbol: the variables that lie in it, each with its offset.
        self._variables: dict[str, list[tuple[int, _Entry]]] = {}
        sections = (module.sections.get(f".debug_{name}", "") for name in ("abbrev", "info"))
        try:
            self._read(*map(_Section, sections))
        except (IndexError, KeyError, ValueError):
            self._entries.clear()
        for entry in self._entries.values():
            place = entry.attributes.get(_LOCATION)
            if entry.tag == _FUNCTION:
                name = self._inherited(entry, _LINKAGE_NAME) or self._inherited(entry, _NAME)
                if entry.children or name not in self._functions:
                    self._functions[name] = entry
            elif isinstance(place, tuple) and place[0]:
                self._variables.setdefault(place[0], []).append((place[1], entry))

    def _read(self, abbreviations: _Section, info: _Section) -> None:
        table = {}
        while abbreviations.data and (code := abbreviations.number()):
            tag, has_children, fields = abbreviations.number(), abbreviations.number(1), []
            while (pair := (abbreviations.number(), abbreviations.number())) != (0, 0):
                fields.append(pair)
            table[code] = tag, has_children, fields
        # One compilation unit, after its header.
        info.at, parents = 11, [_Entry(0, {}, [])]
        while info.at < len(info.data) and parents:
            offset, code = info.at, info.number()
            if not code:
                parents.pop()
                continue
            tag, has_children, fields = table[code]
            entry = _Entry(tag, {name: info.value(form) for name, form in fields}, [])
            self._entries[offset] = entry
            parents[-1].children.append(entry)
            if has_children:
                parents.append(entry)

    def _inherited(self, entry: _Entry, attribute: int) -> Any:
        for _ in range(3):
            origin = entry.attributes.get(_ORIGIN) or entry.attributes.get(_SPECIFICATION)
            if attribute in entry.attributes or origin not in self._entries:
                break
            entry = self._entries[origin]
        return entry.attributes.get(attribute)

    def _named(self, entry: _Entry) -> tuple[str, CType]:
        return str(self._inherited(entry, _NAME) or ""), self._type(self._inherited(entry, _TYPE))

    def parameters(self, function: str) -> list[tuple[str, CType]]:
        children = self._functions[function].children if function in self._functions else []
        return [self._named(child) for child in children if child.tag == _PARAMETER]

    def variables_in(self, symbol: str) -> Iterator[tuple[int, str, CType]]:
        return ((offset, *self._named(entry)) for offset, entry in self._variables.get(symbol, ()))

    def locals_of(self, function: str) -> Iterator[tuple[str | int, str, CType]]:
        """Those with one place: a register's name, or an offset in the frame."""
        entries = list(self._functions[function].children) if function in self._functions else []
        for entry in entries:
            entries += entry.children
            match entry.attributes.get(_LOCATION):
                case str(symbol), offset if symbol.startswith(("%", "__local_depot")):
                    yield (symbol if symbol[0] == "%" else offset, *self._named(entry))

    def variables_named(self, name: str) -> list[CType]:
        variables = (entry for entry in self._entries.values() if entry.tag == _VARIABLE)
        return [self._named(e)[1] for e in variables if self._inherited(e, _NAME) == name]

    def _type(self, offset: Any) -> CType:
        if offset not in self._entries:
            return VOID
        if offset not in self._types:
            # Filled in afterwards, since a struct may point at itself.
            made = self._types[offset] = CType("void", "void", 1)
            vars(made).update(vars(self._described(self._entries[offset])))
        return self._types[offset]

    def _described(self, entry: _Entry) -> CType:
        name, inner = self._named(entry)
        tag, size = entry.tag, _whole(entry.attributes.get(_SIZE))
        if tag in (_TYPEDEF, _CONST, _VOLATILE, _RESTRICT):
            name = name if tag == _TYPEDEF and inner.kind != "struct" else inner.name or name
            is_const = inner.is_const or tag == _CONST
            return CType(**{**vars(inner), "name": name, "is_const": is_const})
        if tag in (_POINTER, _REFERENCE, _RVALUE_REFERENCE):
            return CType("pointer", f"{'const ' * inner.is_const}{inner.name}*", 8, inner)
        if tag == _ARRAY:
            ranges = [child.attributes for child in entry.children if child.tag == _RANGE]
            shape = [_whole(r.get(_COUNT, _whole(r.get(_UPPER_BOUND, -1)) + 1)) for r in ranges]
            size = inner.size
            for length in shape:
                size *= length
            element = inner.target if inner.kind == "array" else inner
            return CType("array", inner.name, size, element, (*shape, *inner.shape))
        if tag == _BASE_TYPE:
            return CType(_ENCODINGS.get(entry.attributes.get(_ENCODING, 0), "unsigned"), name, size)
        if tag == _ENUM:
            return CType("signed" if inner is VOID else inner.kind, name, size)
        if tag not in (_STRUCT, _CLASS, _UNION):
            return VOID
        members = []
        for child in entry.children:
            place = child.attributes.get(_OFFSET, 0 if tag == _UNION else None)
            if child.tag in (_MEMBER, _BASE_CLASS) and place is not None:
                member, kind = self._named(child)
                start = place[1] if isinstance(place, tuple) else _whole(place)
                inherited = [(n, start + at, t) for n, at, t in kind.members]
                # Older compilers make a base class a member with a name of their own.
                is_base = child.tag == _BASE_CLASS or member.startswith("__b_")
                members += inherited if is_base else [(member, start, kind)]
        return CType("struct", name, size, members=members)


def _whole(value: Any) -> int:
    return value if isinstance(value, int) else 0
