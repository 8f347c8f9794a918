"""Comparisons, selections and moves."""

import operator
from collections.abc import Callable

from refcheck.emulator.engine.lanes import Lanes, where
from refcheck.emulator.ptx.instructions.floating import element_of, floats
from refcheck.emulator.ptx.instructions.form import (
    Form,
    Malformed,
    NotEmulated,
    is_floating,
    meaning,
    packed,
    unpacked,
)
from refcheck.emulator.ptx.instructions.formats import FORMATS
from refcheck.emulator.ptx.instructions.integer import LOGIC
from refcheck.emulator.ptx.syntax import TYPE_BITS

Test = Callable[[Lanes, Lanes], Lanes]

ORDERS: dict[str, Test] = {
    "eq": Lanes.eq,
    "ne": Lanes.ne,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _compared(f: Form, kind: str) -> list[Lanes]:
    """A result for each element."""
    if not is_floating(kind):
        name = f.one_of(*ORDERS, *_UNSIGNED)
        return [ORDERS[_UNSIGNED.get(name, name)](*f.sources(2, kind))]
    name, is_ftz = f.one_of(*ORDERS, *(f"{n}u" for n in ORDERS), "num", "nan"), f.has("ftz")

    def compare(a: Lanes, b: Lanes) -> Lanes:
        is_unordered = a.is_nan | b.is_nan
        if name in ("num", "nan"):
            return is_unordered ^ (name == "num")
        return where(is_unordered, name.endswith("u"), ORDERS[name[:2]](a, b))

    return list(map(compare, floats(f, 1, kind, is_ftz), floats(f, 2, kind, is_ftz)))


def _joined(f: Form, tests: list[Lanes]) -> list[Lanes]:
    joint = f.choice(*LOGIC)
    return [LOGIC[joint](test, f.read(3, "pred")) if joint else test for test in tests]


@meaning("setp")
def _set_predicate(f: Form) -> None:
    tests = _compared(f, f.type)
    for result, test in zip(f.results(), _joined(f, [*tests, ~tests[0]]), strict=False):
        f.write(result, test)


def _two_types(f: Form) -> tuple[str, str]:
    if len(f.types) != 2 or not set(f.types) <= set(TYPE_BITS) - {"pred", "b128"}:
        raise Malformed("it needs two types")
    return f.types[0], f.types[1]


@meaning("set")
def _set(f: Form) -> Lanes:
    result, kind = _two_types(f)
    tests = _joined(f, _compared(f, kind))
    true = -1
    if is_floating(result):
        form = FORMATS[element_of(result)]
        true = form.bias << form.fraction_bits
    return packed([where(test, true, 0, f"u{TYPE_BITS[result] // len(tests)}") for test in tests])


@meaning("selp")
def _select(f: Form) -> Lanes:
    f.handler.is_copy = f.handler.is_select = True
    return where(f.read(3, "pred"), f.read(1, f.type), f.read(2, f.type))


@meaning("slct")
def _select_by_sign(f: Form) -> Lanes:
    result, kind = _two_types(f)
    sign = floats(f, 3, kind, f.has("ftz"))[0] if is_floating(kind) else f.read(3, kind)
    return where(sign >= 0, f.read(1, result), f.read(2, result))


@meaning("mov")
def _move(f: Form) -> None:
    f.handler.is_copy = True
    target, source = f.shape(0), f.shape(1)
    targets, sources = target.parts or (target,), source.parts or (source,)
    if f.choice("v2", "v4", "v8"):
        values = [f.read(part, f.type) for part in sources]
    elif len(targets) == len(sources) == 1:
        values = [f.read(sources[0], f.type)]
    else:
        bits = TYPE_BITS.get(f.type, 0)
        if any(bits / len(parts) not in (8, 16, 32, 64) for parts in (targets, sources)):
            raise NotEmulated
        whole = packed([f.read(part, f"b{bits // len(sources)}") for part in sources])
        values = unpacked(whole, f"u{bits // len(targets)}")
    if len(values) != len(targets):
        raise Malformed("its vectors differ in length")
    for part, value in zip(targets, values, strict=True):
        f.write(part, value)
