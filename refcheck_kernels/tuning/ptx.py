"""Inline PTX as a function that a Numba kernel can call.

    multiply = assembly("mma... @0, @1, @2, @0;", "+4f", "4r", "2r")
    multiply(sums, 8, a, 0, b, 2)

`@n` stands for the nth operand. An operand is a register class: `r` for 32 bits, `l` for 64 and `f`
for float32. With a count it is so many registers of a local array, and the call gives the array and
the first of them. `=` marks what is written, and `+` what is also read. A lone `=r` is returned.
"""

import re
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from refcheck_kernels.tuning.vectors import element_pointer

_TYPES = {"r": types.uint32, "l": types.uint64, "f": types.float32}


class _Register(NamedTuple):
    operand: int
    letter: str
    # What goes in, and where the result is kept. Either may be None.
    value: Any
    home: Any
    is_written: bool


def _registers(context: Any, builder: Any, operands: Any, given: Any) -> list[_Register]:
    registers = []
    for number, operand in enumerate(operands):
        letter, count, is_written = operand[-1], operand[:-1].lstrip("+="), operand[0] in "+="
        if count:
            first = element_pointer(context, builder, *zip(next(given), next(given), strict=True))
            for i in range(int(count)):
                home = builder.gep(first, [cgutils.int32_t(i)], True)
                value = None if operand[0] == "=" else builder.load(home)
                registers.append(_Register(number, letter, value, home, is_written))
        elif is_written:
            registers.append(_Register(number, letter, None, None, True))
        else:
            kind, value = next(given)
            value = context.cast(builder, value, kind, _TYPES[letter])
            registers.append(_Register(number, letter, value, None, False))
    # LLVM numbers the results first.
    return sorted(registers, key=lambda register: not register.is_written)


def _spelled(text: str, operands: Any, registers: list[_Register]) -> str:
    def spell(match: re.Match[str]) -> str:
        number = int(match[1])
        names = ", ".join(f"${i}" for i, r in enumerate(registers) if r.operand == number)
        return f"{{{names}}}" if operands[number][:-1].lstrip("+=") else names

    return re.sub(r"@(\d+)", spell, " ".join(text.split()))


def assembly(text: str, *operands: str, pure: bool = False) -> Any:
    """The compiler may move, merge or drop a `pure` instruction, and no other."""
    returned = next((_TYPES[o[1]] for o in operands if re.fullmatch("=[rlf]", o)), types.none)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kinds = signature.args[0]
        given = zip(kinds, cgutils.unpack_tuple(builder, arguments[0], len(kinds)), strict=True)
        registers = _registers(context, builder, operands, given)
        written = [register for register in registers if register.is_written]
        read = [(i, register) for i, register in enumerate(registers) if register.value is not None]
        # Those that are tied to a result take numbers too, so they go last.
        read.sort(key=lambda entry: entry[1].is_written)
        constraints = [f"={register.letter}" for register in written]
        constraints += [str(i) if register.is_written else register.letter for i, register in read]
        results = [context.get_value_type(_TYPES[register.letter]) for register in written]
        result = ir.LiteralStructType(results) if len(results) > 1 else [*results, ir.VoidType()][0]
        values = [register.value for _, register in read]
        code = ir.InlineAsm(
            ir.FunctionType(result, [value.type for value in values]),
            _spelled(text, operands, registers),
            ",".join(constraints if pure else [*constraints, "~{memory}"]),
            side_effect=not pure,
        )
        # Convergent: the threads of a warp must still reach it together after optimisation.
        call = builder.call(code, values, attrs=() if pure else ("convergent",))
        answer = context.get_dummy_value()
        for i, register in enumerate(written):
            value = builder.extract_value(call, i) if len(written) > 1 else call
            if register.home is None:
                answer = value
            else:
                builder.store(value, register.home)
        return answer

    @intrinsic
    def instruction(typing: Any, *arguments: Any) -> Any:
        return returned(types.StarArgTuple.from_types(arguments)), emit

    return instruction


shared_address = assembly(
    "{ .reg .u64 wide; cvta.to.shared.u64 wide, @1; cvt.u32.u64 @0, wide; }", "=r", "l", pure=True
)
# Two float32 values as a word of two float16, the first in the low half.
pack_halves = assembly("cvt.rn.f16x2.f32 @0, @2, @1;", "=r", "f", "f", pure=True)
