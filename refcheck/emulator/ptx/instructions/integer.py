"""Integer arithmetic, logic and bit fields."""

import operator
from collections.abc import Callable

from refcheck.emulator.engine.lanes import Lanes, where
from refcheck.emulator.ptx.instructions.form import (
    Form,
    Malformed,
    NotEmulated,
    meaning,
    packed,
    saturated,
    unpacked,
)

LOGIC: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
# The source bytes of each mode of `prmt`, a nibble each, for the four values of its selector.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def uses_carry(opcode: str, modifiers: tuple[str, ...]) -> bool:
    """Then the carry flag is passed as one more operand."""
    return opcode in ("addc", "subc", "madc") or "cc" in modifiers


def _numbers(f: Form, count: int) -> list[Lanes]:
    if f.type == "pred" or "x" in f.type:
        raise NotEmulated
    return f.sources(count)


def _doubled(value: Lanes) -> Lanes:
    return value.to(f"{value.type[0]}{2 * value.bits}")


def _each_half(f: Form, function: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    if not f.type.endswith("x2"):
        return function(*_numbers(f, 2))
    return packed(list(map(function, *(unpacked(v, f.type[:3]) for v in f.sources(2)))))


def _sum(f: Form, a: Lanes, b: Lanes) -> Lanes:
    subtracts, carry = f.opcode.startswith("sub"), len(f.shapes) - 1
    if f.has("sat"):
        a, b = _doubled(a), _doubled(b)
        return saturated(a - b if subtracts else a + b, "s32").to("s32")
    sets_carry, takes_carry = f.has("cc"), f.opcode.endswith("c")
    if not (sets_carry or takes_carry):
        return a - b if subtracts else a + b
    # A GPU subtracts by adding the complement, so its flag is set where nothing was borrowed.
    kind = f"u{a.bits}"
    a, b = a.view(kind), (~b if subtracts else b).view(kind)
    incoming = f.read(carry, "pred").to(kind) if takes_carry else a.like(subtracts)
    total = a + b + incoming
    if sets_carry:
        f.write(carry, (a + b < a) | (total < a + b))
    return total


@meaning("add", "sub", "addc", "subc", floating=False)
def _add(f: Form) -> Lanes:
    return _each_half(f, lambda a, b: _sum(f, a, b))


@meaning("mul", "mad", "madc", "mul24", "mad24", floating=False)
def _multiply(f: Form) -> Lanes:
    a, b = _numbers(f, 2)
    part, is_narrow = f.one_of("lo", "hi", "wide"), f.opcode.endswith("24")
    if is_narrow:
        a, b = a << 8 >> 8, b << 8 >> 8
    product = a * b if part == "lo" else _doubled(a) * _doubled(b)
    if part == "hi":
        product = (product >> (16 if is_narrow else a.bits)).to(a.type)
    if product.bits > 64:
        raise Malformed("its result would be too wide")
    return product if f.opcode.startswith("mul") else _sum(f, product, f.read(3, product.type))


@meaning("sad", floating=False)
def _sum_of_absolute_differences(f: Form) -> Lanes:
    a, b, c = _numbers(f, 3)
    return c + where(a < b, b - a, a - b)


@meaning("div", "rem", floating=False)
def _divide(f: Form) -> Lanes:
    a, b = _numbers(f, 2)
    is_negation = b.eq(-1) & int(a.is_signed)
    safe = where(b.eq(0) | is_negation, 1, b)
    result = where(is_negation, -a, a / safe) if f.opcode == "div" else a % safe
    return where(b.eq(0), -1, result)


@meaning("abs", "neg", floating=False)
def _sign(f: Form) -> Lanes:
    (a,) = _numbers(f, 1)
    return abs(a) if f.opcode == "abs" else -a


@meaning("min", "max", floating=False)
def _extreme(f: Form) -> Lanes:
    is_relu = f.has("relu")

    def pick(a: Lanes, b: Lanes) -> Lanes:
        result = a.min(b) if f.opcode == "min" else a.max(b)
        return result.max(0) if is_relu else result

    return _each_half(f, pick)


@meaning("inc", "dec", floating=False)
def _wrapping_count(f: Form) -> Lanes:
    """Only `atom` and `red` have these."""
    old, limit = _numbers(f, 2)
    if f.opcode == "inc":
        return where(old >= limit, 0, old + 1)
    return where(old.eq(0) | (old > limit), limit, old - 1)


@meaning("popc", "clz", floating=False)
def _count_bits(f: Form) -> Lanes:
    (a,) = _numbers(f, 1)
    return (a.call("ctpop") if f.opcode == "popc" else a.call("ctlz", "i1 0")).to("u32")


@meaning("brev", floating=False)
def _reverse_bits(f: Form) -> Lanes:
    return _numbers(f, 1)[0].call("bitreverse")


@meaning("bfind", floating=False)
def _find_top_bit(f: Form) -> Lanes:
    (a,) = _numbers(f, 1)
    a = where(a < 0, ~a, a)
    zeros = a.call("ctlz", "i1 0").to("u32")
    return where(a.eq(0), -1, zeros if f.has("shiftamt") else a.bits - 1 - zeros)


@meaning("fns", floating=False)
def _find_nth_set_bit(f: Form) -> Lanes:
    mask, base, offset = f.read(1, "u32"), f.read(2, "u32") & 31, f.read(3, "s32")
    is_down = offset < 0
    bits = where(is_down, (mask << 31 - base).call("bitreverse"), mask >> base)
    bits, rest = where(offset.eq(0), bits & 1, bits), abs(offset).to("u32").max(1)
    is_found, steps = bits.call("ctpop") >= rest, mask.like(0)
    for width in (16, 8, 4, 2, 1):
        below = (bits >> steps & (1 << width) - 1).call("ctpop")
        steps, rest = (
            where(below < rest, steps + width, steps),
            where(below < rest, rest - below, rest),
        )
    return where(is_found, where(is_down, base - steps, base + steps), -1)


def _shift_left(value: Lanes, amount: Lanes) -> Lanes:
    return where(amount >= value.bits, 0, value << amount.to(value.type))


def _shift_right(value: Lanes, amount: Lanes) -> Lanes:
    shifted = value >> amount.min(value.bits - 1).to(value.type)
    return shifted if value.is_signed else where(amount >= value.bits, 0, shifted)


def _low_bits(count: Lanes, model: Lanes) -> Lanes:
    return ~_shift_left(model.like(-1), count)


@meaning("shl", "shr", floating=False)
def _shift(f: Form) -> Lanes:
    return (_shift_left if f.opcode == "shl" else _shift_right)(_numbers(f, 1)[0], f.read(2, "u32"))


def _amount(amount: Lanes, mode: str) -> Lanes:
    return amount.min(32) if mode == "clamp" else amount & 31


@meaning("shf", floating=False)
def _funnel_shift(f: Form) -> Lanes:
    low, high, amount = f.sources(3, "u32")
    whole, amount = packed([low, high]), _amount(amount, f.one_of("clamp", "wrap")).to("u64")
    return (whole << amount >> 32 if f.one_of("l", "r") == "l" else whole >> amount).to("u32")


def _sign_extended(value: Lanes, length: Lanes) -> Lanes:
    spare = value.bits - length.min(value.bits)
    return where(length.eq(0), 0, _shift_right(_shift_left(value, spare), spare))


def _field(f: Form, first: int) -> list[Lanes]:
    """Its start and length. Only the 32-bit forms wrap them at 256."""
    return [f.read(n, "u32") & (0xFF if "32" in f.type else -1) for n in (first, first + 1)]


@meaning("bfe", floating=False)
def _extract_field(f: Form) -> Lanes:
    start, length = _field(f, 2)
    return _sign_extended(_shift_right(_numbers(f, 1)[0], start), length)


@meaning("bfi", floating=False)
def _insert_field(f: Form) -> Lanes:
    field, into = _numbers(f, 2)
    start, length = _field(f, 3)
    mask = _shift_left(_low_bits(length, into), start)
    return into & ~mask | _shift_left(field, start) & mask


@meaning("szext", floating=False)
def _extend(f: Form) -> Lanes:
    return _sign_extended(_numbers(f, 1)[0], _amount(f.read(2, "u32"), f.one_of("clamp", "wrap")))


@meaning("bmsk", floating=False)
def _bit_mask(f: Form) -> Lanes:
    mode = f.one_of("clamp", "wrap")
    start, length = (_amount(value, mode) for value in f.sources(2, "u32"))
    return _shift_left(_low_bits(length, length), start)


@meaning("dp4a", "dp2a", floating=False)
def _dot_product(f: Form) -> Lanes:
    if len(f.types) != 2:
        raise Malformed("it needs two types")
    a, b, total = f.sources(3, "u32")
    left = unpacked(a, f.types[0][0] + ("8" if f.opcode == "dp4a" else "16"))
    right = unpacked(b, f.types[1][0] + "8")
    if f.opcode == "dp2a":
        right = right[:2] if f.one_of("lo", "hi") == "lo" else right[2:]
    for x, y in zip(left, right, strict=True):
        total += x.to("u32") * y.to("u32")
    return total


@meaning(*LOGIC, floating=False)
def _logic(f: Form) -> Lanes:
    return LOGIC[f.opcode](*f.sources(2))


@meaning("not", "cnot", floating=False)
def _not(f: Form) -> Lanes:
    (a,) = f.sources(1)
    return ~a if f.opcode == "not" else a.eq(0).to(a.type)


@meaning("lop3", floating=False)
def _truth_table(f: Form) -> None:
    *inputs, table = f.sources(4, "u32")
    rows = [-(table >> row & 1) for row in range(8)]
    for value in reversed(inputs):
        rows = [no & ~value | yes & value for no, yes in zip(rows[::2], rows[1::2], strict=True)]
    result, flag = f.results()
    f.write(result, rows[0])
    if joint := f.choice("and", "or"):
        f.write(flag, LOGIC[joint](rows[0].ne(0), f.read(5, "pred")))


@meaning("prmt", floating=False)
def _permute(f: Form) -> Lanes:
    low, high, control = f.sources(3, "u32")
    if mode := f.choice(*_PERMUTATIONS):
        table = sum(nibbles << 16 * n for n, nibbles in enumerate(_PERMUTATIONS[mode]))
        control = (table >> ((control & 3) * 16).to("u64")).to("u32")
    result = control.like(0)
    for n in range(4):
        nibble = control >> 4 * n
        byte = where((nibble & 4).eq(0), low, high) >> (nibble & 3) * 8 & 0xFF
        result |= where((nibble & 8).eq(0), byte, (byte >> 7) * 0xFF) << 8 * n
    return result
