"""Writes the handler of an arithmetic instruction, as expressions over 32 lanes at once.

A type is `pred`, or `u`, `s` or `f` and a number of bits. A shift by the width or more, like a
division by zero, is undefined: keep it out of the result.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import cached_property

from refcheck.emulator.engine.state import LANES, NativeOp, PlainOp, Warp

# As `llvm.set.rounding` numbers them.
_ROUNDINGS = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_MASK = f"<{LANES} x i1>"
_numbers = itertools.count()


def bits_in(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])


def _scalar(kind: str) -> str:
    return {"f32": "float", "f64": "double"}.get(kind) or f"i{bits_in(kind)}"


def _vector(kind: str) -> str:
    return f"<{LANES} x {_scalar(kind)}>"


def _binary(integer: str, floating: str = "") -> "Callable[[Lanes, Lanes | float], Lanes]":
    """`integer` is one name, or those for unsigned and signed operands."""

    def apply(a: "Lanes", b: "Lanes | float") -> "Lanes":
        name = floating if a.is_float else integer.split("|")[-a.is_signed]
        kind = "pred" if "cmp" in name else a.type
        return a.handler.emit(f"{name} {a}, {a.like(b).text}", kind)

    return apply


class Lanes:
    """A value in every lane."""

    def __init__(self, handler: "Lanewise", text: str, kind: str) -> None:
        self.handler, self.text, self.type = handler, text, kind
        self.bits = bits_in(kind)
        self.is_float, self.is_signed = kind[0] == "f", kind[0] == "s"

    def __str__(self) -> str:
        return f"{_vector(self.type)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("Lanes differ: use `where`.")

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__ = _binary("sub", "fsub")
    __truediv__ = _binary("udiv|sdiv", "fdiv")
    __mod__ = _binary("urem|srem")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr|ashr")
    __lt__ = _binary("icmp ult|icmp slt", "fcmp olt")
    __le__ = _binary("icmp ule|icmp sle", "fcmp ole")
    __gt__ = _binary("icmp ugt|icmp sgt", "fcmp ogt")
    __ge__ = _binary("icmp uge|icmp sge", "fcmp oge")
    eq = _binary("icmp eq", "fcmp oeq")
    ne = _binary("icmp ne", "fcmp une")

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    def __rlshift__(self, other: int) -> "Lanes":
        return self.like(other) << self

    def __rrshift__(self, other: int) -> "Lanes":
        return self.like(other) >> self

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __neg__(self) -> "Lanes":
        return self.handler.emit(f"fneg {self}", self.type) if self.is_float else 0 - self

    def __abs__(self) -> "Lanes":
        return self.call("fabs") if self.is_float else self.call("abs", "i1 0")

    @property
    def is_nan(self) -> "Lanes":
        return self.ne(self)

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else self.handler.constant(other, self.type)

    def min(self, other: "Lanes | float") -> "Lanes":
        return self.call(self.type[0] + "min", self.like(other))

    def max(self, other: "Lanes | float") -> "Lanes":
        return self.call(self.type[0] + "max", self.like(other))

    def call(self, intrinsic: str, *others: "Lanes | str", kind: str = "") -> "Lanes":
        arguments, kind = ", ".join(map(str, (self, *others))), kind or self.type
        return self.handler.emit(f"call {_vector(kind)} @llvm.{intrinsic}({arguments})", kind)

    def rounded(self, operation: str, mode: str, *others: "Lanes", kind: str = "") -> "Lanes":
        """An IEEE operation, by LLVM's name for it, in a directed rounding mode."""
        handler = self.handler
        handler.is_strict = True
        handler.lines.append(f"call void @llvm.set.rounding(i32 {_ROUNDINGS[mode]})")
        how = 'metadata !"round.dynamic", metadata !"fpexcept.strict"'
        result = self.call(f"experimental.constrained.{operation}", *others, how, kind=kind)
        handler.lines.append(f"call void @llvm.set.rounding(i32 {_ROUNDINGS['rn']})")
        return result

    def permuted(self, sources: Sequence[int]) -> "Lanes":
        """Each lane gets another's value. Only for an instruction that the whole warp runs."""
        order = f"<{LANES} x i32> <{', '.join(f'i32 {lane}' for lane in sources)}>"
        return self.handler.emit(f"shufflevector {self}, {self}, {order}", self.type)

    def view(self, kind: str) -> "Lanes":
        """The same bits."""
        return self.handler.emit(f"bitcast {self} to {_vector(kind)}", kind)

    def to(self, kind: str) -> "Lanes":
        """The same value, as C converts it, but a float saturates."""
        bits = bits_in(kind)
        if self.is_float and kind[0] != "f":
            return self.call(f"fpto{kind[0]}i.sat", kind=kind)
        if self.is_float:
            name = "fpext" if bits > self.bits else "fptrunc" if bits < self.bits else "bitcast"
        elif kind[0] == "f":
            name = "sitofp" if self.is_signed else "uitofp"
        elif bits > self.bits:
            name = "sext" if self.is_signed else "zext"
        else:
            name = "trunc" if bits < self.bits else "bitcast"
        return self.handler.emit(f"{name} {self} to {_vector(kind)}", kind)


def where(test: Lanes, yes: Lanes | float, no: Lanes | float, kind: str = "") -> Lanes:
    kind = kind or next(value.type for value in (yes, no) if isinstance(value, Lanes))
    model = test.handler.constant(0, kind)
    return test.handler.emit(f"select {test}, {model.like(yes)}, {model.like(no)}", kind)


class Lanewise:
    """A handler in the making. It reads all its operands before it writes any."""

    def __init__(self, is_copy: bool = False) -> None:
        self.symbol = f"lanewise{next(_numbers)}"
        # Whether it only moves bits, so that an undefined value may pass through.
        self.is_copy = is_copy
        # Whether it keeps some bits of a value, by a constant.
        self.is_mask = False
        self.is_select = False
        self.lines: list[str] = []
        self.is_strict = False
        # Of the machine code, once that is loaded.
        self.address = 0
        self._results: list[tuple[str, Lanes]] = []

    def emit(self, instruction: str, kind: str) -> Lanes:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Lanes(self, name, kind)

    def constant(self, value: float, kind: str) -> Lanes:
        if kind[0] == "f":
            exact = struct.unpack("f", struct.pack("f", value))[0] if kind == "f32" else value
            literal = "0x" + struct.pack(">d", exact).hex()
        else:
            half = 1 << bits_in(kind) - 1
            literal = str((int(value) + half) % (2 * half) - half)
        return Lanes(self, f"splat ({_scalar(kind)} {literal})", kind)

    def pattern(self, tests: Sequence[bool]) -> Lanes:
        return Lanes(self, f"<{', '.join(f'i1 {int(test)}' for test in tests)}>", "pred")

    def _field(self, record: str, offset: int | str, kind: str) -> str:
        address = self.emit(f"getelementptr i8, ptr {record}, i64 {offset}", "u64")
        return self.emit(f"load {kind}, ptr {address.text}", "u64").text

    def _register(self, number: int) -> str:
        offset = self._field("%op", PlainOp.OFFSETS["operands"] + 8 * number, "i64")
        return self.emit(f"getelementptr i8, ptr %warp, i64 {offset}", "u64").text

    def load(self, number: int, width: int) -> Lanes:
        """The operand with this number, from a register of this width."""
        if width == 1:
            word = self.emit(f"load i32, ptr {self._register(number)}", "u32")
            return self.emit(f"bitcast i32 {word.text} to {_MASK}", "pred")
        kind = f"u{width}"
        return self.emit(f"load {_vector(kind)}, ptr {self._register(number)}, align 64", kind)

    def store(self, number: int, value: Lanes) -> None:
        self._results.append((self._register(number), value))

    @cached_property
    def definition(self) -> str:
        """LLVM IR, once all is stored."""
        guard = self._field("%op", NativeOp.OFFSETS["guard"], "i32")
        lanes = self._field("%warp", self.emit(f"zext i32 {guard} to i64", "u64").text, "i32")
        negation = self._field("%op", NativeOp.OFFSETS["negation"], "i32")
        active = self._field("%warp", Warp.OFFSETS["active"], "i32")
        following = self._field("%op", NativeOp.OFFSETS["next"], "i64")
        whole, blended = [], []
        for n, (pointer, value) in enumerate(self._results):
            if value.type == "pred":
                self.lines.append(f"%new{n} = bitcast {value} to i32")
                whole.append(f"store i32 %new{n}, ptr {pointer}")
                blended += [
                    f"%old{n} = load i32, ptr {pointer}",
                    f"%flips{n} = xor i32 %old{n}, %new{n}",
                    f"%own{n} = and i32 %flips{n}, %mask",
                    f"%both{n} = xor i32 %old{n}, %own{n}",
                    f"store i32 %both{n}, ptr {pointer}",
                ]
            else:
                vector = _vector(value.type)
                whole.append(f"store {value}, ptr {pointer}, align 64")
                blended += [
                    f"%old{n} = load {vector}, ptr {pointer}, align 64",
                    f"%both{n} = select {_MASK} %lanes, {value}, {vector} %old{n}",
                    f"store {vector} %both{n}, ptr {pointer}, align 64",
                ]
        return "\n".join([
            f"define i64 @{self.symbol}(ptr %warp, ptr %op) nounwind "
            f"{'strictfp' * self.is_strict} {{",
            *self.lines,
            f"%guarded = xor i32 {lanes}, {negation}",
            f"%mask = and i32 %guarded, {active}",
            "%all = icmp eq i32 %mask, -1",
            "br i1 %all, label %whole, label %some",
            "whole:", *whole, f"ret i64 {following}",
            "some:", f"%lanes = bitcast i32 %mask to {_MASK}", *blended, f"ret i64 {following}",
            "}",
        ])  # fmt: skip
