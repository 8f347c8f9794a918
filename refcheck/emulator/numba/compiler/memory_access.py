"""Gives each of the user's loads, stores and atomics its place, and keeps it from the optimiser."""

from typing import Any

from llvmlite import ir

from refcheck.emulator.numba.compiler.origins import origin_of
from refcheck.emulator.numba.compiler.rewriter import Rewriter, as_written, typed

_WIDEST_ACCESS = 16
_PTX_TYPES = {"float": "f32", "double": "f64", "half": "noftz.f16"}
# LLVM's name for an atomic: PTX's, and the letter of its type.
_ATOMICS = {
    **{name: (name, "b") for name in ("and", "or", "xor", "cas")},
    **dict.fromkeys(("add", "fadd", "sub", "fsub"), ("add", "u")),
    **{name: (name, "s") for name in ("max", "min")},
    **{"u" + name: (name, "u") for name in ("max", "min")},
    **{name: (name, "u") for name in ("inc", "dec")},
    "xchg": ("exch", "b"),
}


def _is_compilers_own(pointer: Any) -> bool:
    """Whether this points at a variable or a return slot, not into an array."""
    while isinstance(pointer, ir.GEPInstr | ir.CastInstr):
        pointer = pointer.operands[0]
    if isinstance(pointer, ir.Argument):
        return pointer is pointer.parent.args[0]
    return isinstance(pointer, ir.AllocaInstr | ir.GlobalVariable)


def _alignment(instruction: Any) -> str:
    """An intrinsic declares one to get a vector instruction, which faults on any other address."""
    declared = getattr(instruction, "align", None)
    return f", align {min(declared, _WIDEST_ACCESS)}" if declared else ""


def copy(rewriter: Rewriter, name: str) -> None:
    """`llvm.memcpy` and its like."""
    *arguments, _ = rewriter.instruction.args
    with rewriter.at_new_place("copy"):
        rewriter.lines.append(f"call void @llvm.{name}({', '.join(map(typed, arguments))}, i1 1)")


def atomic(rewriter: Rewriter, operation: str, pointer: Any, *values: Any) -> str:
    """Returns the old value."""
    kind, operands = values[0].type, list(map(typed, values))
    name, letter = _ATOMICS[operation]
    if operation in ("sub", "fsub"):
        negation = (
            f"fneg {operands[0]}"
            if operation == "fsub"
            else f"sub {kind} 0, {operands[0].split()[1]}"
        )
        operands = [f"{kind} {rewriter.emit(negation)}"]
    suffix = _PTX_TYPES.get(str(kind)) or f"{letter}{kind.width}"
    suffix = suffix.replace("f", "b") if name == "exch" else suffix
    text = f"atom.{name}.{suffix} $0, [$1], {', '.join(['$2', '$3'][: len(values)])};"
    return rewriter.located(text, kind, typed(pointer), *operands, what=name)


def rewrite(rewriter: Rewriter) -> bool:
    instruction = rewriter.instruction
    operands = instruction.operands
    if origin_of(instruction).counts and isinstance(instruction, ir.LoadInstr | ir.StoreInstr):
        return False
    if isinstance(instruction, ir.LoadInstr) and not _is_compilers_own(operands[0]):
        # A record is loaded as bytes, of which some may be unwritten.
        with rewriter.at_new_place("copy" * isinstance(instruction.type, ir.ArrayType)):
            source = typed(operands[0]) + _alignment(instruction)
            rewriter.define(f"load volatile {instruction.type}, {source}")
    elif isinstance(instruction, ir.StoreInstr) and not _is_compilers_own(operands[1]):
        with rewriter.at_new_place():
            both = ", ".join(map(typed, operands))
            rewriter.lines.append(f"store volatile {both}{_alignment(instruction)}")
    elif isinstance(instruction, ir.AtomicRMW):
        if instruction.operation not in _ATOMICS:
            raise rewriter.unsupported(f"the atomic {instruction.operation}")
        rewriter.alias(atomic(rewriter, instruction.operation, *operands))
    elif isinstance(instruction, ir.CmpXchg):
        old, kind = atomic(rewriter, "cas", *operands), instruction.type
        has_swapped = rewriter.emit(f"icmp eq {typed(operands[1])}, {old}")
        half = rewriter.emit(f"insertvalue {kind} undef, {operands[1].type} {old}, 0")
        rewriter.define(f"insertvalue {kind} {half}, i1 {has_swapped}, 1")
    elif isinstance(instruction, ir.AllocaInstr):
        count = getattr(operands[0], "constant", None) if operands else 1
        if count is None:
            raise rewriter.unsupported("stack memory whose size is not constant")
        # One inside a loop would grow the stack without end.
        rewriter.allocas.append(
            f"{instruction.get_reference()} = alloca {instruction.allocated_type}, i64 {count}"
            + _alignment(instruction)
        )
    elif isinstance(instruction, ir.GEPInstr):
        # An address may well be outside its array, and that is for the engine to find.
        rewriter.lines.append(
            as_written(instruction).replace("getelementptr inbounds", "getelementptr")
        )
    else:
        return False
    return True
