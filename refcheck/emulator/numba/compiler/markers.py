"""Calls that the front end leaves in the IR where only it knows what is going on."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from refcheck.emulator.engine.runtime.language import SLICED
from refcheck.emulator.numba.compiler.origins import Captured, Declaration

PREFIX = "refcheck."
DECODE_BFLOAT, ENCODE_BFLOAT = "decode_bfloat", "encode_bfloat"
WORD = ir.IntType(64)


def mark(builder: Any, name: str, *words: Any, about: object = None) -> Any:
    """It takes words, and gives one."""
    kind = ir.FunctionType(WORD, [], var_arg=True)
    function = builder.module.globals.get(PREFIX + name)
    call = builder.call(function or ir.Function(builder.module, kind, PREFIX + name), words)
    call.refcheck_about = about
    return call


def address_of(builder: Any, memory: Declaration | Captured, pointer_type: Any) -> Any:
    call = mark(builder, "address", about=memory)
    call.type = ir.PointerType(ir.IntType(8))
    return builder.bitcast(call, pointer_type)


def checked_pointer(
    builder: Any,
    pointer: Any,
    data: Any,
    indexes: Sequence[Any],
    lengths: Sequence[Any],
    wraps: bool = True,
) -> Any:
    """`pointer`, or one that faults when used if an index is outside its axis.

    An index is None where the axis is sliced.
    """
    inside, words = None, []
    for index, length in zip(indexes, lengths, strict=True):
        words += [WORD(0), WORD(SLICED)] if index is None else [index, length]
        if index is not None:
            fits = builder.icmp_unsigned("<", index, length)
            inside = fits if inside is None else builder.and_(inside, fits)
    if inside is None:
        return pointer
    before = builder.block
    with builder.if_then(builder.not_(inside)):
        addresses = (builder.ptrtoint(each, WORD) for each in (pointer, data))
        detour, odd = mark(builder, "odd_index", *addresses, *words, about=wraps), builder.block
    # An offset, and no other pointer, so that LLVM still sees which memory this is.
    offset = builder.phi(WORD)
    offset.add_incoming(WORD(0), before)
    offset.add_incoming(detour, odd)
    moved = builder.gep(builder.bitcast(pointer, ir.PointerType(ir.IntType(8))), [offset])
    return builder.bitcast(moved, pointer.type)
