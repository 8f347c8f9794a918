"""The video instructions, which work on the bytes and halves of a register."""

import re

from refcheck.emulator.engine.lanes import Lanes, where
from refcheck.emulator.ptx.instructions.form import (
    Form,
    Malformed,
    NotEmulated,
    meaning,
    packed,
    saturated,
)
from refcheck.emulator.ptx.instructions.selection import ORDERS

_OPERATIONS = ("vadd", "vsub", "vabsdiff", "vmin", "vmax", "vset")
_BITS = {"b": 8, "h": 16, "w": 32}


def _signs(f: Form) -> list[str]:
    """Of the result and of the two sources."""
    signs = ["u"] * f.opcode.startswith("vset") + [kind[0] for kind in f.types]
    if len(signs) != 3 or not set(f.types) <= {"u32", "s32"}:
        raise Malformed("its types are wrong")
    return signs


def _selected(f: Form, operand: int, default: str, span: int) -> tuple[int, list[int]]:
    """The bits in a part, and the parts' numbers from the low end up."""
    selector = f.shape(operand).selector or default
    if not re.fullmatch(r"[bhw]\d{1,4}", selector):
        raise Malformed(f".{selector} selects nothing")
    bits, numbers = _BITS[selector[0]], [int(digit) for digit in reversed(selector[1:])]
    if max(numbers) >= span // bits:
        raise Malformed(f".{selector} selects nothing")
    return bits, numbers


def _scalar(f: Form, operand: int, sign: str) -> Lanes:
    bits, (number, *_) = _selected(f, operand, "w0", 32)
    return (f.read(operand, "u32", is_raw=True) >> number * bits).to(f"{sign}{bits}").to("s64")


def _operate(name: str, a: Lanes, b: Lanes) -> Lanes:
    if name in ORDERS:
        return ORDERS[name](a, b).to(a.type)
    if name == "avrg":
        return where(a + b >= 0, a + b + 1, a + b) >> 1
    if name in ("min", "max"):
        return a.min(b) if name == "min" else a.max(b)
    return a + b if name == "add" else a - b if name == "sub" else abs(a - b)


def _operation(f: Form) -> str:
    return f.one_of(*ORDERS) if f.opcode.startswith("vset") else f.opcode[1:].rstrip("24")


@meaning(*_OPERATIONS, "vshl", "vshr", floating=False)
def _scalar_video(f: Form) -> Lanes:
    sign, *signs = _signs(f)
    a, b = _scalar(f, 1, signs[0]), _scalar(f, 2, signs[1])
    if f.opcode in ("vshl", "vshr"):
        b = b.min(32) if f.one_of("clamp", "wrap") == "clamp" else b & 31
        # The intermediate result has 34 bits.
        result = a << b << 30 >> 30 if f.opcode == "vshl" else a >> b
    else:
        result = _operate(_operation(f), a, b)
    bits, (number, *_) = _selected(f, 0, "w0", 32)
    if f.has("sat"):
        if bits < 32:
            # A GPU does not do what the manual says.
            raise NotEmulated
        # Nor does it clamp an unsigned sum from above.
        wraps = sign == "u" and f.opcode in ("vadd", "vsub", "vabsdiff")
        result = result.max(0) if wraps else saturated(result, f"{sign}32")
    if second := f.choice("add", "min", "max"):
        result = _operate(second, result, f.read(3, f"{sign}32").to("s64"))
    elif bits < 32:
        mask = 2**bits - 1 << number * bits
        result = result << number * bits & mask | f.read(3, "u32").to("s64") & ~mask
    return result.to("u32")


@meaning("vmad", floating=False)
def _multiply_add(f: Form) -> Lanes:
    _, *signs = _signs(f)
    negates, subtracts = f.shape(1).is_negated != f.shape(2).is_negated, f.shape(3).is_negated
    sign = "s" if "s" in signs or negates or subtracts else "u"
    product = _scalar(f, 1, signs[0]).to("s128") * _scalar(f, 2, signs[1]).to("s128")
    addend = f.read(3, "s32", is_raw=True).to("s128")
    total = (-product if negates else product) + (-addend if subtracts else addend) + f.has("po")
    if scale := f.choice("shr7", "shr15"):
        total = (total.to("u64").to("s128") if sign == "u" else total) >> int(scale[3:])
    return (saturated(total, f"{sign}32") if f.has("sat") else total).to("u32")


@meaning(*(name + n for name in (*_OPERATIONS, "vavrg") for n in "24"), floating=False)
def _vector_video(f: Form) -> Lanes:
    sign, *signs = _signs(f)
    count, name = int(f.opcode[-1]), _operation(f)
    defaults = ("h10", "h10", "h32") if count == 2 else ("b3210", "b3210", "b7654")
    both, bits = packed([f.read(n, "u32", is_raw=True) for n in (1, 2)]), 32 // count
    sources = []
    for operand in (1, 2):
        numbers = _selected(f, operand, defaults[operand], 64)[1]
        if len(numbers) != count or max(numbers) >= 2 * count:
            raise Malformed("a selector does not fit it")
        kind = f"{signs[operand - 1]}{bits}"
        sources.append([(both >> n * bits).to(kind).to("s32") for n in numbers])
    is_clamped, accumulates, total = f.has("sat"), f.has("add"), f.read(3, "s32")
    for n in _selected(f, 0, defaults[0], 32)[1]:
        if n >= count:
            raise Malformed("a selector does not fit it")
        result = _operate(name, sources[0][n], sources[1][n])
        result = saturated(result, f"{sign}{bits}") if is_clamped else result
        mask = 2**bits - 1 << n * bits
        total = total + result if accumulates else total & ~mask | result << n * bits & mask
    return total
