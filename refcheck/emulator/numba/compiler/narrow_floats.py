"""float16 and bfloat16: each operation is done in float64 and rounded once.

numba-cuda calls small CUDA C++ functions for them, and the common ones need no compiler here.
"""

import re
from typing import Any, NamedTuple

from llvmlite import ir

from refcheck.emulator.native.emitter import Value
from refcheck.emulator.numba.compiler import mathematics as m
from refcheck.emulator.numba.compiler.arithmetic import float_to_integer
from refcheck.emulator.numba.compiler.libdevice import ON_DOUBLES, ROUNDINGS
from refcheck.emulator.numba.compiler.markers import DECODE_BFLOAT, ENCODE_BFLOAT
from refcheck.emulator.numba.compiler.rewriter import Rewriter, typed


class NarrowFormat(NamedTuple):
    llvm: Any
    ptx: str = ""  # Of a 16-bit float.
    signed: bool = True


HALF, BFLOAT = NarrowFormat(ir.IntType(16), "f16"), NarrowFormat(ir.IntType(16), "bf16")
_BOOL = NarrowFormat(ir.IntType(8), signed=False)
_C_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64, "long long": 64}
_C_TYPES = {
    "__half": HALF,
    "__nv_bfloat16": BFLOAT,
    "float": NarrowFormat(ir.FloatType()),
    "double": NarrowFormat(ir.DoubleType()),
    "bool": _BOOL,
    "signed char": NarrowFormat(ir.IntType(8)),
    **{name: NarrowFormat(ir.IntType(bits)) for name, bits in _C_INTEGERS.items()},
    **{
        f"unsigned {name}": NarrowFormat(ir.IntType(n), signed=False)
        for name, n in _C_INTEGERS.items()
    },
}
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "+=": "add", "-=": "sub", "*=": "mul",
    "/=": "div", "==": "eq", "!=": "neu", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip
_FUNCTIONS = {
    **ON_DOUBLES,
    "abs": m.fabs,
    "rcp": m.reciprocal,
    "max": m.fmax,
    "min": m.fmin,
    "fma": m.fma,
    "tanh_approx": ON_DOUBLES["tanh"],
}
_COMPARISON = re.compile("(eq|ne|lt|le|gt|ge)(u?)")


def _decode(rewriter: Rewriter, name: str, form: NarrowFormat) -> Value:
    if form.ptx:
        return Value(rewriter.compute(f"cvt.f64.{form.ptx}", "double", f"i16 {name}"), float)
    value = rewriter.widen_text(form.llvm, name, form.signed)
    if value.type is int:
        return Value(rewriter.emit(f"{'s' if form.signed else 'u'}itofp {value} to double"), float)
    return value


def _encode(rewriter: Rewriter, value: Value, form: NarrowFormat, rounding: str | None) -> str:
    if value.type is not float:
        return rewriter.narrow(value, form.llvm)
    if form.ptx:
        return rewriter.compute(f"cvt.{ROUNDINGS[rounding or 'rn']}.{form.ptx}.f64", "i16", value)
    if form is _BOOL:
        return rewriter.emit(f"zext i1 {rewriter.emit(f'fcmp une {value}, 0.0')} to i8")
    if isinstance(form.llvm, ir.IntType):
        single, mode = rewriter.narrow(value, "float"), ROUNDINGS[rounding or "rz"]
        return float_to_integer(rewriter, "float", single, form.llvm, form.signed, mode)
    return rewriter.narrow(value, form.llvm)


def _compute(rewriter: Rewriter, operation: str, values: list[Value]) -> Value | None:
    first, last = values[0], values[-1]
    if operation == "convert" or (operation == "add" and len(values) == 1):
        return first
    if operation == "neg" or (operation == "sub" and len(values) == 1):
        return Value(rewriter.emit(f"fneg {first}"), float)
    if operation in ("add", "sub", "mul", "div"):
        return Value(rewriter.emit(f"f{operation} {first}, {last.text}"), float)
    if match := _COMPARISON.fullmatch(operation):
        flag = rewriter.emit(f"fcmp {match[2] or 'o'}{match[1]} {first}, {last.text}")
        return Value(rewriter.emit(f"zext i1 {flag} to i64"), int)
    if operation in ("isnan", "isinf"):
        return rewriter.call(m.isnan if operation == "isnan" else m.signed_isinf, first)
    if operation in ("max_nan", "min_nan"):
        call = f"call double @llvm.{operation[:3]}imum.f64({first}, {last})"
        return Value(rewriter.emit(call), float)
    if operation in _FUNCTIONS:
        return rewriter.call(_FUNCTIONS[operation], *values)
    plain, _, variant = operation.rpartition("_")
    value = _compute(rewriter, plain, values) if variant in ("rn", "sat", "relu") else None
    if value is None or variant == "rn":
        return value
    if variant == "sat":
        return rewriter.call(m.saturate, value)
    return Value(rewriter.emit(f"call double @llvm.maximum.f64({value}, double 0.0)"), float)


def rewrite_call(rewriter: Rewriter, name: str, linked_source: str) -> bool:
    if name in (DECODE_BFLOAT, ENCODE_BFLOAT):
        wide = _C_TYPES["double"]
        source, target = (BFLOAT, wide) if name == DECODE_BFLOAT else (wide, BFLOAT)
        given = _decode(rewriter, rewriter.instruction.args[0].get_reference(), source)
        rewriter.alias(_encode(rewriter, given, target, None))
        return True
    # The others follow Numba's convention: the result goes through the first argument.
    output, *inputs = rewriter.instruction.args or [None]
    if name.startswith("__numba_wrapper_h"):
        values = [_decode(rewriter, argument.get_reference(), HALF) for argument in inputs]
        value = _compute(rewriter, name.removeprefix("__numba_wrapper_h"), values)
        if value is None:
            return False
        rewriter.lines.append(f"store i16 {_encode(rewriter, value, HALF, None)}, {typed(output)}")
    elif match := re.search(
        rf"\b{re.escape(name)}\((.*?&(?:retval|ignore).*?)\) {{\s*(?:retval = )?(.*?);",
        linked_source,
    ):
        if not _rewrite_shim(rewriter, match[1].split(","), match[2]):
            return False
    else:
        return False
    rewriter.alias("0")
    return True


def _operation_of(statement: str) -> tuple[str, str | None]:
    """The operation and the rounding of a line of CUDA C++."""
    function = statement.partition("(")[0]
    if statement.startswith(("new ", "self->operator ")):
        return "convert", None
    if function.startswith("operator"):
        return _OPERATORS.get(function.removeprefix("operator"), function), None
    if "_as_" in function:
        return "reinterpret", None
    if match := re.fullmatch(
        r"__(?:\w+2(?:half|bfloat16)|(?:half|bfloat16)2\w+?)(?:_(r.))?", function
    ):
        return "convert", match[1]
    return function.removeprefix("__").removeprefix("h"), None


def _rewrite_shim(rewriter: Rewriter, parameters: list[str], statement: str) -> bool:
    pointers = list(rewriter.instruction.args)
    if statement.startswith("new "):  # A constructor fills its second argument.
        parameters, pointers = parameters[1:], pointers[1:]
    names = [re.sub(r"\s*[&*]\s*\w+\s*$", "", parameter).strip() for parameter in parameters]
    if len(names) < 2 or any(name not in _C_TYPES for name in names):
        return False
    target, *sources = (_C_TYPES[name] for name in names)
    loaded = [
        rewriter.emit(f"load {source.llvm}, {typed(pointer)}")
        for source, pointer in zip(sources, pointers[1:], strict=True)
    ]
    operation, rounding = _operation_of(statement)
    if operation == "reinterpret":
        result = loaded[0]
    else:
        values = [_decode(rewriter, *pair) for pair in zip(loaded, sources, strict=True)]
        value = _compute(rewriter, operation, values)
        if value is None:
            return False
        result = _encode(rewriter, value, target, rounding)
    rewriter.lines.append(f"store {target.llvm} {result}, {typed(pointers[0])}")
    return True
