"""Turns functions of the subset into LLVM IR text."""

import ast
import functools
import inspect
import struct
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple, get_args

from refcheck.emulator.native.dialect import Struct, bytes_of, embedded_length, trailing_zeros, u32

_INTEGER = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr",
}  # fmt: skip
_FLOAT = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_COMPARE = {
    ast.Eq: ("eq", "oeq"), ast.NotEq: ("ne", "une"), ast.Is: ("eq", ""), ast.IsNot: ("ne", ""),
    ast.Lt: ("slt", "olt"), ast.LtE: ("sle", "ole"),
    ast.Gt: ("sgt", "ogt"), ast.GtE: ("sge", "oge"),
}  # fmt: skip


class Value(NamedTuple):
    text: str
    type: Any

    def __str__(self) -> str:
        return f"{llvm_type(self.type)} {self.text}"


def llvm_type(declared: Any) -> str:
    return "void" if declared is None else "double" if declared is float else "i64"


def symbol_of(function: Any) -> str:
    if hasattr(function, "symbol"):
        return function.symbol
    return f"refcheck_{function.__module__.rpartition('.')[2]}_{function.__name__}"


def result_of(function: Any) -> Any:
    return function.returns if hasattr(function, "returns") else function.__annotations__["return"]


def constant(value: Any) -> Value:
    if isinstance(value, float):
        return Value("0x" + struct.pack(">d", value).hex(), float)
    if isinstance(value, Struct):
        return Value(str(value.address), type(value))
    return Value(str((int(value) + 2**63) % 2**64 - 2**63), int)


@functools.cache
def _definitions(module: ModuleType) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(inspect.getsource(module))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class Unit:
    """The text of some functions and all that they call."""

    def __init__(self, exported: Collection[Any] = ()) -> None:
        self.exported = exported
        self._texts: dict[str, str] = {}

    def call(
        self, function: Any, arguments: list[Value], result: str, may_jump: bool = False
    ) -> str:
        """The instructions that call `function` and leave its value, if any, in `result`."""
        if hasattr(function, "template"):
            return function.template.format(*(value.text for value in arguments), r=result)
        symbol, returns = symbol_of(function), llvm_type(result_of(function))
        if hasattr(function, "symbol"):
            parameters = ", ".join(llvm_type(value.type) for value in arguments)
            self._texts.setdefault(symbol, f"declare {returns} @{symbol}({parameters}) nounwind")
        else:
            self.define(function)
        call = f"{'tail ' * may_jump}call {returns} @{symbol}({', '.join(map(str, arguments))})"
        return call if returns == "void" else f"{result} = {call}"

    def define(self, function: Callable[..., Any]) -> None:
        symbol = symbol_of(function)
        if symbol not in self._texts:
            self._texts[symbol] = ""  # A recursive call finds it here.
            self._texts[symbol] = _Function(self, function).text()

    def add(self, symbol: str, text: str) -> None:
        """Adds a definition that is already LLVM IR."""
        self._texts[symbol] = text

    def __str__(self) -> str:
        return "\n".join(self._texts.values())


class _Function:
    def __init__(self, unit: Unit, function: Any) -> None:
        self.unit, self.function = unit, function
        self.lines: list[str] = []
        self.variables: dict[str, Any] = {}
        self.loops: list[tuple[str, str]] = []
        self.names = 0

    def text(self) -> str:
        function = self.function
        parameters = {
            name: Value(f"%{name}.in", declared)
            for name, declared in function.__annotations__.items()
            if name != "return"
        }
        for name, value in parameters.items():
            self.assign(name, value)
        self.block(_definitions(inspect.getmodule(function))[function.__name__].body)
        returns = llvm_type(result_of(function))
        linkage = "" if function in self.unit.exported else "internal"
        return "\n".join([
            f"define {linkage} {returns} @{symbol_of(function)}"
            f"({', '.join(map(str, parameters.values()))}) "
            f"nounwind {getattr(function, 'attributes', '')} {{",
            *(f"%{name}.at = alloca {llvm_type(t)}" for name, t in self.variables.items()),
            *self.lines,
            "ret void" if returns == "void" else "unreachable",
            "}",
        ])  # fmt: skip

    def fresh(self) -> str:
        self.names += 1
        return f"t{self.names}"

    def emit(self, instruction: str, declared: Any = int) -> Value:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Value(name, declared)

    def jump(self, target: str, then: str | None = None) -> None:
        self.lines += [f"br label %{target}", f"{then or self.fresh()}:"]

    def branch(self, test: ast.expr, yes: str, no: str, then: str) -> None:
        if isinstance(test, ast.BoolOp):
            for part in test.values[:-1]:
                more = self.fresh()
                targets = (more, no) if isinstance(test.op, ast.And) else (yes, more)
                self.branch(part, *targets, then=more)
            self.branch(test.values[-1], yes, no, then)
        else:
            flag = self.emit(f"icmp ne {self.value(test)}, 0")
            self.lines += [f"br i1 {flag.text}, label %{yes}, label %{no}", f"{then}:"]

    def assign(self, name: str, value: Value) -> None:
        known = self.variables.setdefault(name, value.type)
        if llvm_type(known) != llvm_type(value.type):
            raise TypeError(f"{name} changes its type in {self.function.__name__}.")
        self.lines.append(f"store {value}, ptr %{name}.at")

    def variable(self, name: str) -> Value:
        declared = self.variables[name]
        return self.emit(f"load {llvm_type(declared)}, ptr %{name}.at", declared)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for pair in zip(targets, [self.value(value) for value in values], strict=True):
                    self.store(*pair)
            case ast.Assign([target], value):
                self.store(target, self.value(value))
            case ast.AugAssign(target, operator, value):
                self.store(target, self.value(ast.BinOp(target, operator, value)))
            case ast.Return(value):
                self.lines += [f"ret {self.value(value) if value else 'void'}", self.fresh() + ":"]
            case ast.If(test, body, otherwise):
                yes, no, end = self.fresh(), self.fresh(), self.fresh()
                self.branch(test, yes, no, then=yes)
                self.block(body)
                self.jump(end, then=no)
                self.block(otherwise)
                self.jump(end, then=end)
            case ast.While(test, body):
                self.loop(test, body, [])
            case ast.For(ast.Name(name) as counter, ast.Call(ast.Name("range"), bounds), body):
                start, stop = bounds if len(bounds) == 2 else (ast.Constant(0), *bounds)
                limit = self.fresh()
                self.assign(limit, self.value(stop))
                self.assign(name, self.value(start))
                test = ast.Compare(counter, [ast.Lt()], [ast.Name(limit)])
                self.loop(test, body, [ast.AugAssign(counter, ast.Add(), ast.Constant(1))])
            case ast.For(ast.Name(name), ast.Call(ast.Name("set_bits"), [mask]), body):
                rest = self.fresh()
                self.assign(rest, self.value(mask))
                first = f"{name} = __lowest({rest}); {rest} &= {rest} - 1"
                self.loop(ast.Name(rest), ast.parse(first).body + body, [])
            case ast.Continue():
                self.jump(self.loops[-1][0])
            case ast.Break():
                self.jump(self.loops[-1][1])
            case _:
                raise SyntaxError(f"Outside the native subset: {ast.unparse(node)}")

    def loop(self, test: ast.expr, body: list[ast.stmt], step: list[ast.stmt]) -> None:
        head, inside, again, end = self.fresh(), self.fresh(), self.fresh(), self.fresh()
        self.jump(head, then=head)
        self.branch(test, inside, end, then=inside)
        self.loops.append((again, end))
        self.block(body)
        self.loops.pop()
        self.jump(again, then=again)
        self.block(step)
        self.jump(head, then=end)

    def store(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.assign(target.id, value)
        else:
            place = self.place(target)
            stored = (
                f"i32 {self.emit(f'trunc {value} to i32').text}" if place.type is u32 else value
            )
            self.lines.append(f"store {stored}, ptr {self.pointer(place)}")

    def load(self, place: Value) -> Value:
        if embedded_length(place.type) is not None:
            return Value(place.text, get_args(place.type)[0])
        if place.type is u32:
            word = self.emit(f"load i32, ptr {self.pointer(place)}")
            return self.emit(f"zext i32 {word.text} to i64")
        return self.emit(f"load i64, ptr {self.pointer(place)}", place.type)

    def pointer(self, address: Value) -> str:
        return self.emit(f"inttoptr {address} to ptr").text

    def place(self, node: ast.expr) -> Value:
        """The address of a field or an element, with the type of what is there."""
        if isinstance(node, ast.Attribute):
            record = self.value(node.value)
            offset = record.type.OFFSETS[node.attr]
            return self.emit(f"add {record}, {offset}", record.type.type_of(node.attr))
        assert isinstance(node, ast.Subscript)
        array = self.value(node.value)
        (item,) = get_args(array.type)
        step = bytes_of(item) if item in (int, u32) else item.BYTES
        offset = self.emit(f"mul {self.value(node.slice)}, {step}")
        return self.emit(f"add {array}, {offset.text}", item)

    def static(self, node: ast.expr) -> Any:
        names = self.function.__globals__
        if isinstance(node, ast.Name) and node.id in names:
            return names[node.id]
        return eval(ast.unparse(node), names, {"__lowest": trailing_zeros})

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return constant(value)
            case ast.Name(name):
                known = name in self.variables
                return self.variable(name) if known else constant(self.static(node))
            case ast.Attribute(_, name) if name.isupper():
                return constant(self.static(node))
            case ast.Attribute(record, "address"):
                return Value(self.value(record).text, int)
            case ast.Attribute() | ast.Subscript():
                place = self.place(node)
                is_record = isinstance(node, ast.Subscript) and place.type not in (int, u32)
                return place if is_record else self.load(place)
            case ast.BinOp(left, operator, right):
                a, b = self.operands(left, right)
                table: dict[Any, str] = _FLOAT if a.type is float else _INTEGER
                return self.emit(f"{table[type(operator)]} {a}, {b.text}", a.type)
            case ast.Compare(left, [comparison], [right]):
                a, b = self.operands(left, right)
                integer, floating = _COMPARE[type(comparison)]
                test = f"fcmp {floating}" if a.type is float else f"icmp {integer}"
                return self.emit(f"zext i1 {self.emit(f'{test} {a}, {b.text}').text} to i64")
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.UnaryOp(ast.Invert(), operand):
                return self.emit(f"xor {self.value(operand)}, -1")
            case ast.UnaryOp(ast.USub(), operand):
                a = self.value(operand)
                return self.emit(f"fneg {a}" if a.type is float else f"sub i64 0, {a.text}", a.type)
            case ast.BoolOp():
                return self.value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, yes, no):
                name = self.fresh()
                arms: list[ast.stmt] = [ast.Assign([ast.Name(name)], arm) for arm in (yes, no)]
                self.statement(ast.If(test, arms[:1], arms[1:]))
                return self.variable(name)
            case ast.Call(ast.Attribute(declared, "at"), [address]):
                return Value(self.value(address).text, self.static(declared))
            case ast.Call(function, arguments):
                return self.call(self.static(function), [self.value(a) for a in arguments])
        raise SyntaxError(f"Outside the native subset: {ast.unparse(node)}")

    def operands(self, left: ast.expr, right: ast.expr) -> tuple[Value, Value]:
        a, b = self.value(left), self.value(right)
        if float in (a.type, b.type):
            return self.call(float, [a]), self.call(float, [b])
        return a, b

    def call(self, function: Any, arguments: list[Value]) -> Value:
        if function is float:
            (a,) = arguments
            return a if a.type is float else self.emit(f"sitofp {a} to double", float)
        if function is int:
            return self.emit(f"call i64 @llvm.fptosi.sat.i64.f64({arguments[0]})")
        if function in (min, max):
            a, b = arguments
            return self.emit(f"call i64 @llvm.s{function.__name__}.i64({a}, {b})")
        result = "%" + self.fresh()
        # The subset takes no variable's address, so a last call may reuse the frame.
        self.lines.append(self.unit.call(function, arguments, result, may_jump=True))
        return Value(result, result_of(function))
