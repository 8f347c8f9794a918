"""An arithmetic instruction apart from its operands' values, and the table of their meanings."""

from collections.abc import Callable
from typing import NamedTuple

from refcheck.emulator.engine.lanes import Lanes, Lanewise, bits_in
from refcheck.emulator.ptx.syntax import TYPE_BITS

_NARROW_TYPES = ("u2", "s2", "u4", "s4", "e4m3", "e5m2")


class Malformed(Exception):
    """No assembler would take the instruction."""


class NotEmulated(Exception):
    """The instruction may well be right, but the emulator lacks it."""


class Modifiers:
    """One that nobody asks for makes the instruction unsupported, so none is ever ignored."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.types = [word for word in words if word in TYPE_BITS or word in _NARROW_TYPES]
        self.unread = [word for word in words if word not in self.types]

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise NotEmulated
        return self.types[0]

    def has(self, word: str) -> bool:
        return self.choice(word) is not None

    def choice(self, *words: str) -> str | None:
        found = next((word for word in self.unread if word in words), None)
        if found is not None:
            self.unread.remove(found)
        return found

    def one_of(self, *words: str) -> str:
        if (found := self.choice(*words)) is None:
            raise NotEmulated if self.unread else Malformed(f"it needs one of {', '.join(words)}")
        return found

    def ignore(self, *prefixes: str) -> None:
        self.unread = [word for word in self.unread if not word.startswith(prefixes)]

    def require_all_read(self) -> None:
        if self.unread:
            raise NotEmulated


class Shape(NamedTuple):
    """An operand, or a group of them."""

    # Its place among the operation's words; None for a group and for the sink.
    number: int | None = None
    # Of its register; 0 for a literal.
    width: int = 0
    is_negated: bool = False
    selector: str = ""
    parts: "tuple[Shape, ...]" = ()


def lane_type(kind: str) -> str:
    """A type that LLVM can compute in. Narrow and packed floats are raw bits."""
    is_native = kind in ("pred", "f32", "f64") or (kind[0] in "us" and "x" not in kind)
    return kind if is_native else f"u{TYPE_BITS[kind]}"


class Form(Modifiers):
    """Builds the handler, and notes how each operand is used."""

    def __init__(self, opcode: str, words: tuple[str, ...], shapes: tuple[Shape, ...]) -> None:
        super().__init__(words)
        self.opcode, self.shapes = opcode, shapes
        self.handler = Lanewise()
        # By number: the type that a literal there must get.
        self.read_as: dict[int, str] = {}
        self.written: list[int] = []
        self.used: set[Shape] = set()

    def shape(self, operand: int | Shape) -> Shape:
        if isinstance(operand, int) and operand >= len(self.shapes):
            raise Malformed("an operand is missing")
        shape = self.shapes[operand] if isinstance(operand, int) else operand
        self.used.add(shape)
        return shape

    def read(self, operand: int | Shape, kind: str, *, is_raw: bool = False) -> Lanes:
        """With `is_raw` the caller sees to a selector or a minus sign."""
        shape, wanted = self.shape(operand), lane_type(kind)
        if shape.number is None:
            raise Malformed("it takes a register or a number there")
        if not is_raw and (shape.selector or (shape.is_negated and kind != "pred")):
            raise Malformed("it takes a plain register")
        self.read_as.setdefault(shape.number, kind)
        width = shape.width or slot_width(self.read_as[shape.number])
        _require_fit(kind, width)
        value = self.handler.load(shape.number, width)
        if kind == "pred":
            return ~value if shape.is_negated else value
        return value.to(f"u{bits_in(wanted)}").view(wanted)

    def sources(self, count: int, kind: str = "") -> list[Lanes]:
        return [self.read(n + 1, kind or self.type) for n in range(count)]

    def write(self, operand: int | Shape, value: Lanes) -> None:
        shape = self.shape(operand)
        if shape.number is None and not shape.parts:
            return
        if shape.number is None or not shape.width or shape.is_negated:
            raise Malformed("its result needs a register")
        _require_fit(value.type, shape.width)
        if value.type != "pred":
            value = (value.view(f"u{value.bits}") if value.is_float else value).to(
                f"u{shape.width}"
            )
        self.written.append(shape.number)
        self.handler.store(shape.number, value)

    def results(self) -> tuple[Shape, Shape]:
        """`d|p`, or `d` and the sink."""
        first, second, *_ = (*(self.shape(0).parts or self.shapes[:1]), Shape())
        return first, second


def slot_width(kind: str) -> int:
    return 1 if kind == "pred" else max(32, TYPE_BITS[kind])


def _require_fit(kind: str, width: int) -> None:
    if (kind == "pred") != (width == 1) or TYPE_BITS.get(kind, 128) > width:
        raise Malformed("a register does not fit its type")


Meaning = Callable[[Form], Lanes | None]
# By opcode, and whether the last type is a floating one. What is returned is the first operand.
MEANINGS: dict[tuple[str, bool], Meaning] = {}


def is_floating(kind: str) -> bool:
    return kind.startswith(("f", "bf", "tf", "e"))


def meaning(*opcodes: str, floating: bool | None = None) -> Callable[[Meaning], Meaning]:
    def register(function: Meaning) -> Meaning:
        for opcode in opcodes:
            for is_float in (False, True) if floating is None else (floating,):
                MEANINGS[opcode, is_float] = function
        return function

    return register


def unpacked(value: Lanes, kind: str) -> list[Lanes]:
    """From the low end up."""
    bits = bits_in(kind)
    return [(value >> at).to(kind) for at in range(0, value.bits, bits)]


def packed(parts: list[Lanes], bits: int = 0) -> Lanes:
    bits = bits or parts[0].bits
    kind = f"u{bits * len(parts)}"
    whole = parts[0].handler.constant(0, kind)
    for n, part in enumerate(parts):
        whole |= part.to(f"u{bits}").to(kind) << n * bits
    return whole


def saturated(value: Lanes, kind: str) -> Lanes:
    """An integer clamped to the range of another type, and still of its own."""
    bits = bits_in(kind)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind[0] == "s" else (0, 2**bits - 1)
    if high < 2 ** (value.bits - value.is_signed):
        value = value.min(high)
    return value.max(low) if value.is_signed and low >= -(2 ** (value.bits - 1)) else value
