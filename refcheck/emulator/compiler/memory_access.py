"""Sends each load, store and atomic through the runtime's checks."""

from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler.layout import READ, WRITE
from refcheck.emulator.compiler.rewriter import Rewriter, size_of_type, typed
from refcheck.emulator.native.emitter import Value
from refcheck.emulator.runtime import accesses, regions

_WIDEST_ACCESS = 16


def _is_compilers_own(pointer: Any) -> bool:
    """Whether this points at a variable or a return slot, not into an array."""
    while isinstance(pointer, ir.GEPInstr | ir.CastInstr):
        pointer = pointer.operands[0]
    if isinstance(pointer, ir.Argument):
        return pointer is pointer.parent.args[0]
    return isinstance(pointer, ir.AllocaInstr | ir.GlobalVariable)


def _require_declared_alignment(rewriter: Rewriter, pointer: Any, site: Any) -> None:
    """An intrinsic declares one to get a vector instruction, which faults on any other address."""
    alignment = min(getattr(rewriter.instruction, "align", None) or 1, _WIDEST_ACCESS)
    if alignment > 1:
        rewriter.call(regions.require_alignment, rewriter.widen(pointer), alignment, site)


def checked_load(rewriter: Rewriter, pointer: Any) -> None:
    kind = rewriter.instruction.type
    site = rewriter.site(READ, tested=rewriter.origin.usage.tested)
    _require_declared_alignment(rewriter, pointer, site)
    address = rewriter.call(accesses.read, rewriter.widen(pointer), size_of_type(kind), site)
    rewriter.define(f"load {kind}, ptr {rewriter.pointer(address)}, align 1")


def checked_store(rewriter: Rewriter, pointer: Any, value: Any) -> None:
    copy = rewriter.fresh()
    rewriter.allocas.append(f"{copy} = alloca {value.type}")
    rewriter.lines.append(f"store {typed(value)}, ptr {copy}")
    site = rewriter.site(WRITE)
    _require_declared_alignment(rewriter, pointer, site)
    address = rewriter.call(
        accesses.write,
        rewriter.widen(pointer),
        size_of_type(value.type),
        site,
        Value(rewriter.emit(f"ptrtoint ptr {copy} to i64"), int),
    )
    rewriter.lines.append(f"store {typed(value)}, ptr {rewriter.pointer(address)}, align 1")


def checked_copy(rewriter: Rewriter) -> None:
    """`llvm.memcpy` and `llvm.memmove`."""
    target, source, size = (rewriter.widen(value) for value in rewriter.instruction.args[:3])
    rewriter.call(accesses.copy_bytes, target, source, size, rewriter.site(READ))


def rewrite(rewriter: Rewriter) -> bool:
    instruction = rewriter.instruction
    if rewriter.origin.counts and isinstance(instruction, ir.LoadInstr | ir.StoreInstr):
        return False
    if isinstance(instruction, ir.LoadInstr) and not _is_compilers_own(instruction.operands[0]):
        checked_load(rewriter, instruction.operands[0])
    elif isinstance(instruction, ir.StoreInstr) and not _is_compilers_own(instruction.operands[1]):
        checked_store(rewriter, instruction.operands[1], instruction.operands[0])
    elif isinstance(instruction, ir.AtomicRMW):
        pointer, value = instruction.operands
        pointer = rewriter.atomic_pointer(pointer, value.type, instruction.operation)
        rewriter.define(
            f"atomicrmw {instruction.operation} ptr {pointer}, {typed(value)} monotonic"
        )
    elif isinstance(instruction, ir.CmpXchg):
        pointer, expected, value = instruction.operands
        pointer = rewriter.atomic_pointer(pointer, value.type, "cas")
        operands = f"ptr {pointer}, {typed(expected)}, {typed(value)}"
        rewriter.define(f"cmpxchg {operands} monotonic monotonic")
    elif isinstance(instruction, ir.AllocaInstr) and not instruction.operands:
        # One inside a loop would grow the stack without end.
        rewriter.allocas.append(
            f"{instruction.get_reference()} = alloca {instruction.allocated_type}"
        )
    else:
        return False
    return True
