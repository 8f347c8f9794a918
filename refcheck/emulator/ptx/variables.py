"""Gives a module's variables their names, shapes, initial values and places."""

import re
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from refcheck.emulator.engine.form import Allocation, Program, Space
from refcheck.emulator.engine.state import (
    MAX_SHARED_ARRAYS,
    RESERVED_SHARED_BYTES,
    SHARED_ARRAY_SHIFT,
    TAG_SHIFT,
)
from refcheck.emulator.ptx.dwarf import CType, DebugInfo
from refcheck.emulator.ptx.instructions.form import Malformed, is_floating
from refcheck.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Float,
    Function,
    Group,
    Instruction,
    Module,
    Operand,
    Symbol,
    Variable,
)
from refcheck.errors import UnsupportedError

MAX_VARIABLE_BYTES = 2**32
_FUNCTION_TAG = 130
# An optimiser may make a variable of each member of a struct.
_SPLIT_PART = re.compile(r"(_\$_\d{1,4}){1,8}$")
_MANGLED_END = re.compile(r"(?=(\d{1,4})([A-Za-z_]\w*?)(?:E|_\d|__\d+_)?$)")


def literal_bits(value: int | Float, kind: str) -> int:
    """A literal as an operand of this type."""
    if kind == "pred":
        return int(value != 0)
    if kind not in ("f32", "f64"):
        if isinstance(value, Float) and is_floating(kind):
            raise Malformed("a 16-bit float has no literal")
        return value.bits if isinstance(value, Float) else value % 2**64
    if isinstance(value, Float) and value.width == TYPE_BITS[kind]:
        return value.bits
    if isinstance(value, Float):
        code = "<f" if value.width == 32 else "<d"
        value = struct.unpack(code, value.bits.to_bytes(value.width // 8, "little"))[0]
    with np.errstate(over="ignore"):
        return int.from_bytes(np.dtype(f"<f{TYPE_BITS[kind] // 8}").type(value).tobytes(), "little")


def source_name(symbol: str) -> str:
    """The last part of a mangled name."""
    symbol = _SPLIT_PART.sub("", symbol)
    if symbol.startswith("_Z") and len(symbol) < 4096:
        for match in _MANGLED_END.finditer(symbol):
            if int(match[1]) == len(match[2]):
                return match[2]
    return symbol


def described(allocation: Allocation, name: str, kind: CType) -> Allocation:
    element = kind.target if kind.kind == "array" and kind.target else kind
    allocation.name, allocation.itemsize = name or allocation.name, max(element.size, 1)
    allocation.shape = kind.shape if all(kind.shape) else None
    allocation.has_padding = element.kind == "struct" and element.size > 2
    return allocation


def symbols_in(operands: Iterable[Operand]) -> Iterator[Symbol]:
    for operand in operands:
        if type(operand) is Symbol:
            yield operand
        elif type(operand) is Address:
            yield from symbols_in((operand.base, *operand.more))
        elif type(operand) is Group:
            yield from symbols_in(operand.parts)


class Linkage:
    """What all builds of one source have in common: variables, and the addresses of functions."""

    def __init__(self) -> None:
        self.variables: dict[object, Allocation] = {}
        self.functions: dict[str, int] = {}


class Variables:
    """Those in global and constant memory are the same for every kernel of the module."""

    def __init__(self, module: Module, debug: DebugInfo, linkage: Linkage) -> None:
        self.module, self.debug, self._linkage = module, debug, linkage
        self._globals: dict[Variable, Allocation] = {}

    def number_of(self, function: Function) -> int:
        return self._linkage.functions.setdefault(function.name, len(self._linkage.functions) + 1)

    def address_of(self, function: Function) -> int:
        return _FUNCTION_TAG << TAG_SHIFT | self.number_of(function)

    def allocation(self, variable: Variable, space: Space) -> Allocation:
        if variable.size > MAX_VARIABLE_BYTES:
            raise UnsupportedError(
                f"{variable.name} takes {variable.size:,} bytes, and the emulator gives a variable "
                f"{MAX_VARIABLE_BYTES:,} at most"
            )
        made = Allocation(source_name(variable.name), space, variable.size)
        if variable.type != "b8":
            made.itemsize, made.shape = variable.itemsize, variable.shape if made.size else None
        for _, name, kind in self.debug.variables_in(variable.name) if space != "local" else ():
            if kind.size == made.size or not made.size:
                described(made, source_name(name), kind)
        return made

    def in_global_memory(self, variable: Variable) -> Allocation:
        todo, made = [variable], []
        while todo:
            if (each := todo.pop()) not in self._globals:
                if each.is_extern or each.space not in ("global", "const"):
                    raise UnsupportedError(f"the emulator has no memory for {each.name}")
                space: Space = "global" if each.space == "global" else "constant"
                # Builds number their string literals differently, so the name is not enough.
                key = (
                    each.name,
                    each.size,
                    *(v for v in each.initial.values() if type(v) is not Symbol),
                )
                if key not in self._linkage.variables:
                    self._linkage.variables[key] = self.allocation(each, space)
                    made.append(each)
                self._globals[each] = self._linkage.variables[key]
                targets = (symbol.target for symbol in symbols_in(each.initial.values()))
                todo += [target for target in targets if isinstance(target, Variable)]
        for each in made:
            self._initialize(each, self._globals[each])
        return self._globals[variable]

    def _initialize(self, variable: Variable, allocation: Allocation) -> None:
        size = variable.itemsize
        data = bytearray(size * (max(variable.initial, default=-1) + 1))
        for number, value in variable.initial.items():
            if isinstance(value, Symbol) and isinstance(value.target, Variable):
                if size != 8 and value.byte is None:
                    raise Malformed(f"an address does not fit an element of {variable.name}")
                target = self._globals[value.target]
                allocation.pointers.append((number * size, target, value.offset, value.byte))
                continue
            if isinstance(value, Symbol) and isinstance(value.target, Function):
                value = self.address_of(value.target) >> 8 * (value.byte or 0)
            assert isinstance(value, int | Float)
            bits = literal_bits(value, variable.type) % 2 ** (8 * size)
            data[number * size : (number + 1) * size] = bits.to_bytes(size, "little")
        allocation.initial = np.frombuffer(data, np.uint8)


def _uses(owner: Variable | Function) -> Iterator[tuple[bool, Variable | Function | None]]:
    """Whether it is called, and what is named. None stands for the target of an indirect call."""
    if isinstance(owner, Variable):
        yield from ((False, symbol.target) for symbol in symbols_in(owner.initial.values()))
        return
    for item in owner.body or ():
        if isinstance(item, Instruction):
            is_call = item.opcode == "call"
            yield from ((is_call, symbol.target) for symbol in symbols_in(item.operands))
            if is_call and not any(type(operand) is Symbol for operand in item.operands):
                yield True, None


class Reach:
    """What a kernel can get at. A pointer may come from another kernel, so an indirect call can
    reach every function of the module whose address is taken."""

    def __init__(self, module: Module, entry: Function) -> None:
        self.named: set[Variable | Function] = set()
        self.pointed_at: list[Function] = []
        todo: list[Variable | Function | None] = [entry]
        has_indirect_call = False
        while todo:
            owner = todo.pop()
            if owner is None and not has_indirect_call:
                has_indirect_call = True
                everything: list[Variable | Function] = [
                    *module.variables,
                    *module.functions.values(),
                ]
                uses = (use for each in everything for use in _uses(each))
                taken = (f for is_call, f in uses if isinstance(f, Function) and not is_call)
                self.pointed_at = [f for f in dict.fromkeys(taken) if not f.is_entry]
                todo += self.pointed_at
            elif owner is not None and owner not in self.named:
                self.named.add(owner)
                todo += [target for _, target in _uses(owner)]


def lay_out_shared(
    program: Program, variables: Variables, reach: Reach, least_alignment: int
) -> dict[Variable, int]:
    """Each array's 32-bit address. They lie in the order of their declarations, as on a GPU."""
    used = [v for v in reach.named if isinstance(v, Variable) and v.space == "shared"]
    used.sort(key=lambda variable: variable.position)
    dynamic = [variable for variable in used if variable.is_extern and not variable.size]
    # Each name of dynamic memory has a number of its own, so that a fault has the right one.
    program.shared = [variables.allocation(each, "shared") for each in dynamic]
    program.shared = program.shared or [Allocation(None, "shared", 0)]
    program.dynamic_arrays, addresses, start = len(program.shared), {}, RESERVED_SHARED_BYTES
    if "%reserved_smem_offset" in variables.module.text:
        program.reserved = Allocation("that CUDA reserves", "shared", RESERVED_SHARED_BYTES, start)
        program.shared.append(program.reserved)
        start += RESERVED_SHARED_BYTES
    end = start
    for variable in (variable for variable in used if variable not in dynamic):
        array = variables.allocation(variable, "shared")
        array.offset = end + -end % max(variable.alignment, least_alignment)
        addresses[variable] = (len(program.shared) << SHARED_ARRAY_SHIFT) + array.offset
        program.shared.append(array)
        end = array.offset + array.size
    if len(program.shared) > MAX_SHARED_ARRAYS:
        raise UnsupportedError(
            f"{program.name} has more than the emulator's {MAX_SHARED_ARRAYS - 1} shared variables"
        )
    program.static_shared_bytes = end - start
    end += -end % max([16, *(variable.alignment for variable in dynamic)])
    for array in program.shared[: program.dynamic_arrays]:
        array.offset = end
    return addresses | {each: (n << SHARED_ARRAY_SHIFT) + end for n, each in enumerate(dynamic)}
