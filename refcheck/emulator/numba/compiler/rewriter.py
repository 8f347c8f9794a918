"""Builds the text that takes the place of one LLVM instruction."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from refcheck.emulator.native.emitter import Unit, Value, constant, result_of
from refcheck.emulator.numba.compiler.layout import Layout, SourceOperation
from refcheck.emulator.numba.compiler.origins import Origin, origin_of
from refcheck.errors import UnsupportedError

_METADATA = re.compile(r"(, ![\w.]+ !\d+)+\s*$")
_CONSTRAINTS = {"i16": "h", "i32": "r", "float": "f", "double": "d"}


def typed(value: Any) -> str:
    return f"{value.type} {value.get_reference()}"


def as_written(instruction: Any) -> str:
    return _METADATA.sub("", str(instruction).rstrip())


class Rewriter:
    """Collects the instructions of one function. `instruction` is the one being replaced."""

    def __init__(self, unit: Unit, layout: Layout, callers: list[Origin]) -> None:
        """`callers` are the user's lines that lead to this function, from the kernel's on."""
        self.unit, self.layout, self.callers = unit, layout, callers
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.instruction: Any = None
        self._names = 0

    @property
    def origin(self) -> Origin:
        """For library code, the line that called it."""
        own = origin_of(self.instruction)
        return own if own.file or not self.callers else self.callers[-1]

    def unsupported(self, feature: str) -> UnsupportedError:
        origin = self.origin
        return UnsupportedError(
            f"The emulator cannot run {feature}, at line {origin.line} of {origin.file}. "
            'Check this kernel on a GPU, with device="cuda".'
        )

    def fresh(self) -> str:
        self._names += 1
        return f"%checked.{self._names}"

    def emit(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def define(self, instruction: str) -> None:
        """Gives the replaced instruction's name to this one."""
        self.lines.append(f"{self.instruction.get_reference()} = {instruction}")

    def alias(self, name: str) -> None:
        kind = self.instruction.type
        self.define(f"select i1 true, {kind} {name}, {kind} {name}")

    def call(self, function: Any, *arguments: Value | int | float) -> Value:
        values = [a if isinstance(a, Value) else constant(a) for a in arguments]
        name = self.fresh()
        self.lines.append(self.unit.call(function, values, name))
        return Value(name, result_of(function))

    def widen(self, value: Any, signed: bool = True) -> Value:
        """An LLVM value as a value of the native subset."""
        return self.widen_text(value.type, value.get_reference(), signed)

    def widen_text(self, kind: Any, name: str, signed: bool = True) -> Value:
        if isinstance(kind, ir.PointerType):
            return Value(self.emit(f"ptrtoint {kind} {name} to i64"), int)
        if isinstance(kind, ir.IntType):
            extend = "sext" if signed and kind.width > 1 else "zext"
            return Value(
                name if kind.width == 64 else self.emit(f"{extend} {kind} {name} to i64"), int
            )
        is_double = isinstance(kind, ir.DoubleType)
        return Value(name if is_double else self.emit(f"fpext {kind} {name} to double"), float)

    def narrow(self, value: Value, kind: Any) -> str:
        if str(kind) in ("i64", "double"):
            return value.text
        return self.emit(f"{'fptrunc' if value.type is float else 'trunc'} {value} to {kind}")

    def result(self, value: Value) -> None:
        """Makes a value of the native subset the replaced instruction's result."""
        if not isinstance(self.instruction.type, ir.VoidType):
            self.alias(self.narrow(value, self.instruction.type))

    def assembly(self, text: str, result: Any, *operands: object, is_pure: bool = False) -> str:
        """Inline PTX. Each operand has its type before it; `$0` is the result, if there is one."""
        given, returns = list(map(str, operands)), str(result or "void")
        letters = [_CONSTRAINTS.get(operand.partition(" ")[0], "l") for operand in given]
        letters = ["=" + _CONSTRAINTS.get(returns, "l")] * (returns != "void") + letters
        text, arguments = text.replace("\n", "\\0A"), ", ".join(given)
        call = f'call {returns} asm {"sideeffect" * (not is_pure)} "{text}", "{",".join(letters)}"'
        call += f"({arguments}) nounwind {'memory(none) willreturn' if is_pure else 'convergent'}"
        if returns == "void":
            self.lines.append(call)
            return ""
        return self.emit(call)

    def compute(self, name: str, result: Any, *operands: object) -> str:
        """One PTX instruction, which only gives a value."""
        places = ", ".join(f"${n}" for n in range(len(operands) + 1))
        return self.assembly(f"{name} {places};", result, *operands, is_pure=True)

    def place(self, what: str = "", is_inline_ptx: bool = False) -> str:
        """A directive that gives the instructions after it a new place, at this line."""
        origin, lines = self.origin, [each.line for each in self.callers]
        root = next((line for line in lines[:1] if line != origin.line), None)
        self.layout.places.append(SourceOperation(*origin[:2], what, origin.is_tested, root))
        return f".loc 0 {len(self.layout.places) - 1} {int(is_inline_ptx)}\n"

    def located(self, text: str, result: Any, *operands: object, what: str = "") -> str:
        return self.assembly(self.place(what) + text, result, *operands)

    @contextlib.contextmanager
    def at_new_place(self, what: str = "", is_inline_ptx: bool = False) -> Iterator[None]:
        """With the directive on both sides, LLVM cannot merge what is between with its like."""
        directive = self.place(what, is_inline_ptx)
        self.directive(directive)
        yield
        self.directive(directive[:-2] + "0")

    def directive(self, text: str) -> None:
        """Unlike an instruction, it does not keep a loop from being unrolled."""
        escaped = text.strip().replace("\n", "\\0A")
        self.lines.append(f'call void asm sideeffect "{escaped}", ""() nounwind')
