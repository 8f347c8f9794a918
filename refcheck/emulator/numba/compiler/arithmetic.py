"""Gives the GPU's result where LLVM leaves one undefined, and fuses as NVVM does."""

from typing import Any

from llvmlite import ir

from refcheck.emulator.numba.compiler.rewriter import Rewriter, typed

_FUSING = ("fadd", "fsub", "fmul")
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}


def ptx_type(kind: Any, signed: bool = True) -> str:
    return _SUFFIXES.get(str(kind)) or f"{'s' if signed else 'u'}{kind.width}"


def float_to_integer(
    rewriter: Rewriter, source: Any, name: str, target: Any, signed: bool, rounding: str = "rz"
) -> str:
    """It saturates. The GPU has no 8-bit registers: it converts to 16 bits, and drops the rest."""
    wide = ir.IntType(min(max(target.width, 16), 64))
    instruction = f"cvt.{rounding}i.{ptx_type(wide, signed)}.{ptx_type(source)}"
    result = rewriter.compute(instruction, wide, f"{source} {name}")
    return result if wide == target else rewriter.emit(f"trunc {wide} {result} to {target}")


def _remainder(rewriter: Rewriter, value: Any, divisor: Any) -> None:
    """NVVM's is not exact: it goes by way of a rounded quotient."""
    kind = value.type
    x, y = (rewriter.emit(f"call {kind} @llvm.fabs({typed(each)})") for each in (value, divisor))
    quotient = rewriter.emit(f"fdiv {kind} {x}, {y}")
    times = rewriter.emit(
        f"fneg {kind} {rewriter.emit(f'call {kind} @llvm.floor({kind} {quotient})')}"
    )
    rest = rewriter.emit(f"call {kind} @llvm.fma({kind} {times}, {kind} {y}, {kind} {x})")
    is_negative = rewriter.emit(f"fcmp olt {typed(value)}, 0.0")
    negated = rewriter.emit(f"fneg {kind} {rest}")
    rewriter.define(f"select i1 {is_negative}, {kind} {negated}, {kind} {rest}")


def _shift(rewriter: Rewriter, operation: str, value: Any, amount: Any) -> None:
    """A shift by the width or more moves every bit out."""
    kind = value.type
    count = amount.get_reference()
    if kind.width > 32:  # Only the low 32 bits of the amount reach the instruction.
        count = rewriter.emit(f"and {kind} {count}, {2**32 - 1}")
    fits = rewriter.emit(f"icmp ult {kind} {count}, {kind.width}")
    count = rewriter.emit(f"select i1 {fits}, {kind} {count}, {kind} {kind.width - 1}")
    shifted = rewriter.emit(f"{operation} {typed(value)}, {count}")
    beyond = shifted if operation == "ashr" else 0
    rewriter.define(f"select i1 {fits}, {kind} {shifted}, {kind} {beyond}")


def _divide(rewriter: Rewriter, operation: str, value: Any, divisor: Any) -> None:
    """A GPU does not trap on a division by zero, or on one that overflows."""
    kind = value.type
    traps = rewriter.emit(f"icmp eq {typed(divisor)}, 0")
    if operation in ("sdiv", "srem"):
        lowest = rewriter.emit(f"icmp eq {typed(value)}, {-(1 << (kind.width - 1))}")
        negates = rewriter.emit(f"icmp eq {typed(divisor)}, -1")
        overflows = rewriter.emit(f"and i1 {lowest}, {negates}")
        traps = rewriter.emit(f"or i1 {traps}, {overflows}")
    safe = rewriter.emit(f"select i1 {traps}, {kind} 1, {typed(divisor)}")
    rewriter.define(f"{operation} {typed(value)}, {safe}")


def rewrite(rewriter: Rewriter) -> bool:
    instruction = rewriter.instruction
    operation, operands = instruction.opname, instruction.operands
    if operation == "frem":
        _remainder(rewriter, *operands)
    elif operation == "fdiv" and rewriter.layout.is_fast and str(instruction.type) == "float":
        rewriter.alias(rewriter.compute("div.approx.ftz.f32", "float", *map(typed, operands)))
    elif operation in (*_FUSING, "fdiv"):
        # Other fast-math flags are dropped, since LLVM and NVVM would make other things of them.
        flag = "contract" if operation in _FUSING else ""
        rewriter.define(f"{operation} {flag} {typed(operands[0])}, {operands[1].get_reference()}")
    elif isinstance(instruction, ir.FCMPInstr):
        rewriter.define(
            f"fcmp {instruction.op} {typed(operands[0])}, {operands[1].get_reference()}"
        )
    elif operation in ("fptosi", "fptoui"):
        value, kind, signed = operands[0], instruction.type, operation == "fptosi"
        rewriter.alias(float_to_integer(rewriter, value.type, value.get_reference(), kind, signed))
    elif operation in ("shl", "lshr", "ashr") and isinstance(instruction.type, ir.IntType):
        _shift(rewriter, operation, *operands)
    elif operation in ("sdiv", "udiv", "srem", "urem") and isinstance(instruction.type, ir.IntType):
        _divide(rewriter, operation, *operands)
    else:
        return False
    return True
