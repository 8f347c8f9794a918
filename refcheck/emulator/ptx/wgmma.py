"""Lowers a warpgroup's asynchronous matrix product."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from refcheck.emulator.engine.form import Op, Register
from refcheck.emulator.engine.runtime import warpgroups
from refcheck.emulator.ptx.context import LoweringContext
from refcheck.emulator.ptx.fragments import BITS, Types, factors_of_a, fragment, multiply
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted, literal
from refcheck.emulator.ptx.synchronization import converge
from refcheck.emulator.ptx.syntax import Group

_RESULTS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",)}
_RESULTS |= {"e4m3": ("f16", "f32"), "e5m2": ("f16", "f32"), "s8": ("s32",), "u8": ("s32",)}


class _Stage(NamedTuple):
    """The product of eight columns, and the words for its registers."""

    ops: list[Op]
    words: list[Register | int]
    width: int


def _stage(c: LoweringContext, types: Types, sign: int) -> _Stage:
    if (key := (_stage, types, sign)) not in c.common:
        width = 2 if types.result == "f16" else 4
        a, b, sums = ([Register(32) for _ in range(count)] for count in (4, 2, width))
        with c.inner_operations() as ops:
            results = multiply(c, types, factors_of_a(c, a, types.a, sign), b, sums)
        spare = [0] * (4 - width)
        c.common[key] = _Stage(ops, [*a, *b, *sums, *spare, *results, *spare], width)
    stage: _Stage = c.common[key]
    return stage


def _multiply(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    shape = re.fullmatch(r"m64n(\d{1,3})k(8|16|32)", m.unread.pop(0) if m.unread else "")
    if not shape or len(m.types) != 3 or m.types[0] not in _RESULTS.get(m.types[1], ()):
        raise NotEmulated
    result, left, right = m.types
    if int(shape[1]) % 8 or {BITS[left], BITS.get(right)} != {256 // int(shape[2])}:
        raise Malformed("its types do not fit its shape")
    has_registers = len(operands) > 1 and type(operands[1]) is Group
    signs, transposes = 2 * (result != "s32"), (2 - has_registers) * (BITS[left] == 16)
    sums, a, b, adds, *literals = counted(operands, 4 + signs + transposes)
    numbers = [literal(each) for each in literals]
    sign = numbers[0] * numbers[1] if signs else 1
    a_is_transposed, b_is_transposed = [0, 0, *numbers[signs:]][-2:]
    stage = _stage(c, Types(result, left, right, result, m.has("satfinite")), sign)
    results = [c.result(part, "b32") for part in c.scalars(sums)]
    if len(results) != int(shape[1]) // 8 * stage.width:
        raise Malformed("a fragment does not fit its shape")
    group = Register(32, is_pinned=True)
    words: list[Any] = [0, group, c.value(adds, "pred"), BITS[left] // 8]
    if has_registers:
        words += [0, 0, *fragment(c, a, left, 4)]
    else:
        words += [c.exactly(a, "b64"), a_is_transposed, 0, 0, 0, 0]
    words += [c.exactly(b, "b64"), b_is_transposed, *stage.words, stage.width, len(results)]
    reads = [word for word in words if isinstance(word, Register) and not word.is_pinned]
    operation = "wgmma", "wgmma.wait_group"
    site = c.site("read", size=16, is_asynchronous=True, operation=operation, is_of_tile=True)
    op = Op(warpgroups.multiply, words + results, (*reads, *results), tuple(results), site=site)
    c.add(op).inner = tuple(replace(each) for each in stage.ops)


def _wgmma(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("sync", "aligned")
    name = m.one_of("mma_async", "fence", "commit_group", "wait_group")
    converge(c, "wgmma")
    c.program.is_for_hopper = True
    if name == "mma_async":
        _multiply(c, m, operands)
    elif name == "wait_group":
        c.until_done(warpgroups.try_wait, [literal(*counted(operands, 1))], "wgmma.wait_group")
    else:
        c.emit(getattr(warpgroups, name), site=c.site(f"wgmma.{name}"))


LOWERINGS = {"wgmma": _wgmma}
