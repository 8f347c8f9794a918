"""Gives the GPU's result where LLVM leaves one undefined, and fuses as NVVM does."""

from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler.rewriter import Rewriter, typed

_FUSING = ("fadd", "fsub", "fmul")
_SUFFIXES = {"float": "f32", "double": "f64"}


def suffix_of(kind: Any) -> str:
    return _SUFFIXES.get(str(kind), str(kind))


def float_to_integer(rewriter: Rewriter, source: Any, name: str, bits: int, signed: bool) -> str:
    """PTX's `cvt`: it saturates, and NaN gives 0, or the top bit where either side has 64."""
    target = f"i{bits}"
    function = f"llvm.fpto{'s' if signed else 'u'}i.sat.{target}.{suffix_of(source)}"
    result = rewriter.emit(f"call {target} @{function}({source} {name})")
    if bits < 64 and str(source) != "double":
        return result
    is_nan = rewriter.emit(f"fcmp uno {source} {name}, {name}")
    return rewriter.emit(f"select i1 {is_nan}, {target} {-(1 << (bits - 1))}, {target} {result}")


def _convert(rewriter: Rewriter, value: Any, signed: bool) -> None:
    bits = rewriter.instruction.type.width
    # The GPU has no 8-bit registers: it converts to 16 bits, and the store drops the rest.
    result = float_to_integer(rewriter, value.type, value.get_reference(), max(bits, 16), signed)
    rewriter.alias(result if bits >= 16 else rewriter.emit(f"trunc i16 {result} to i{bits}"))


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
    if operation in (*_FUSING, "fdiv", "frem"):
        # Other fast-math flags are dropped: they would let this processor lose NaN.
        flag = "contract" if operation in _FUSING else ""
        rewriter.define(f"{operation} {flag} {typed(operands[0])}, {operands[1].get_reference()}")
    elif isinstance(instruction, ir.FCMPInstr):
        rewriter.define(
            f"fcmp {instruction.op} {typed(operands[0])}, {operands[1].get_reference()}"
        )
    elif operation in ("fptosi", "fptoui"):
        _convert(rewriter, operands[0], signed=operation == "fptosi")
    elif operation in ("shl", "lshr", "ashr") and isinstance(instruction.type, ir.IntType):
        _shift(rewriter, operation, *operands)
    elif operation in ("sdiv", "udiv", "srem", "urem") and isinstance(instruction.type, ir.IntType):
        _divide(rewriter, operation, *operands)
    else:
        return False
    return True
