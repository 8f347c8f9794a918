"""Builds the text that takes the place of one LLVM instruction."""

from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler.layout import ATOMIC, OTHER, Layout, Place
from refcheck.emulator.compiler.origins import Origin, origin_of
from refcheck.emulator.native.emitter import Unit, Value, constant, result_of
from refcheck.emulator.runtime import accesses, inlined
from refcheck.errors import UnsupportedError


def typed(value: Any) -> str:
    return f"{value.type} {value.get_reference()}"


def size_of_type(kind: Any) -> Value:
    return Value(f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)", int)


class Rewriter:
    """Collects the instructions of one function. `instruction` is the one being replaced."""

    def __init__(self, unit: Unit, layout: Layout, caller: Origin) -> None:
        self.unit, self.layout, self.caller = unit, layout, caller
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.instruction: Any = None
        # What library code does, such as a shuffle. The line that calls it gets the name.
        self.deeds: set[str] = set()
        self._names = 0

    @property
    def origin(self) -> Origin:
        return origin_of(self.instruction)

    def unsupported(self, feature: str) -> UnsupportedError:
        origin = self.origin if self.origin.file else self.caller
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

    def field(self, record: Value, name: str) -> Value:
        address = self.emit(f"add {record}, {record.type.OFFSETS[name]}")
        return Value(self.emit(f"load i64, ptr {self.pointer(Value(address, int))}"), int)

    def pointer(self, address: Value) -> str:
        return self.emit(f"inttoptr {address} to ptr")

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

    def pair(self, number: Value, flag: Value) -> None:
        """Makes the result an `{i32, i1}`."""
        kind = self.instruction.type
        half = self.emit(f"insertvalue {kind} undef, i32 {self.narrow(number, 'i32')}, 0")
        truth = self.emit(f"icmp ne {flag}, 0")
        self.define(f"insertvalue {kind} {half}, i1 {truth}, 1")

    def site(self, action: int = OTHER, what: str = "", tested: bool = False) -> Value:
        file, line = self.origin[:2]
        if file is None:
            if what and action == OTHER:
                self.deeds.add(what)
            return self.call(inlined.callers_site, action)
        return constant(
            self.layout.site(Place(file, line, what, tested, self.origin.loop_end), action)
        )

    def atomic_pointer(self, pointer: Any, kind: Any, operation: str) -> str:
        usage = self.origin.usage
        use = accesses.OBSERVES if usage.used else 0
        use |= accesses.COUNTS if usage.equated else 0
        use |= accesses.OVERWRITES if operation == "xchg" and not usage.used else 0
        site = self.site(ATOMIC, operation)
        address = self.call(accesses.atomic, self.widen(pointer), size_of_type(kind), site, use)
        return self.pointer(address)
