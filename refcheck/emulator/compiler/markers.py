"""Calls that the front end leaves in the IR where only it knows what is going on."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler.origins import Declaration

ODD_INDEX = "refcheck.odd_index"
DECLARE = "refcheck.declare"
SHUFFLED = "refcheck.shuffled"
USES_SHUFFLED = "refcheck.uses_shuffled"
DECODE_BFLOAT = "refcheck.decode_bfloat"
ENCODE_BFLOAT = "refcheck.encode_bfloat"
UNCHECKED_LENGTH = -1

_WORD = ir.IntType(64)


def _call(builder: Any, name: str, arguments: Sequence[Any]) -> Any:
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(_WORD, [_WORD] * len(arguments)), name
    )
    return builder.call(function, arguments)


def declared_memory(builder: Any, declaration: Declaration, pointer_type: Any) -> Any:
    call = _call(builder, DECLARE, [])
    call.refcheck_declaration = declaration
    return builder.inttoptr(call, pointer_type)


def note_shuffles(builder: Any, name: str, bits: int) -> None:
    """`bits` has one for each shuffle whose result has just arrived, or is about to be used."""
    if bits:
        _call(builder, name, [_WORD(bits)])


def checked_pointer(
    builder: Any, pointer: Any, data: Any, indexes: Sequence[Any], lengths: Sequence[Any]
) -> Any:
    """`pointer`, or one that faults when used if an index is outside its axis.

    An index is None where the axis is sliced.
    """
    pairs = list(zip(indexes, lengths, strict=True))
    inside = None
    for index, length in pairs:
        if index is not None:
            fits = builder.icmp_unsigned("<", index, length)
            inside = fits if inside is None else builder.and_(inside, fits)
    if inside is None:
        return pointer
    words = [_WORD(0) if index is None else index for index, _ in pairs]
    words += [_WORD(UNCHECKED_LENGTH) if index is None else length for index, length in pairs]
    with builder.goto_entry_block():
        buffer = builder.alloca(_WORD, len(words))
    before = builder.block
    with builder.if_then(builder.not_(inside)):
        for position, word in enumerate(words):
            builder.store(word, builder.gep(buffer, [_WORD(position)]))
        address, start, where = (builder.ptrtoint(p, _WORD) for p in (pointer, data, buffer))
        judged = _call(builder, ODD_INDEX, [address, start, _WORD(len(pairs)), where])
        judged = builder.inttoptr(judged, pointer.type)
        odd = builder.block
    result = builder.phi(pointer.type)
    result.add_incoming(pointer, before)
    result.add_incoming(judged, odd)
    return result
