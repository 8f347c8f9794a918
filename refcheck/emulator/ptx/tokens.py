"""The words of PTX text, and its constant expressions."""

import operator
import re
import struct
from collections.abc import Callable

from refcheck.emulator.ptx.syntax import Float, Module, PtxError

MAX_DEPTH = 100
END = ""

_TOKEN = re.compile(
    r"""(?:\s++|//.*+|/\*(?s:.*?)\*/)*+
    (   \.section\s++[\w.]++\s*+\{[^{}]*+\}
      | \.loc\s[^\n/]*+
      | \.\w++(?:::\w++)*+
      | \d++(?:\.\d*+)?[eE][-+]?\d++
      | [%$\w](?:[\w$.]|::)*+
      | "(?:[^"\\\n]|\\.)*+"
      | /\*(?s:.*+)
      | <<|>>|<=|>=|==|!=|&&|\|\|
      | \S | \Z
    )""",
    re.VERBOSE | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0[0-7]{0,32}|[1-9]\d{0,19})U?")
_FLOAT_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
_DECIMAL = re.compile(r"\d+(\.\d*)?([eE][-+]?\d+)?")


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
)
_BINARY = {
    symbol: (level, function)
    for level, functions in enumerate(_LEVELS)
    for symbol, function in functions.items()
}


class Tokens:
    """A cursor. `next` is the token ahead."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._matches = _TOKEN.finditer(module.text)
        self._depth = 0
        self.next = END
        self.position = self.last_position = 0
        self.take()

    def take(self) -> str:
        token, self.last_position = self.next, self.position
        if match := next(self._matches, None):
            self.next, self.position = match[1], match.start(1)
        return token

    def accept(self, token: str) -> bool:
        if self.next != token:
            return False
        self.take()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def expected(self, what: str) -> PtxError:
        if self.next == END:
            return self._module.error(f"the text ends where {what} must come", self.position)
        if self.next.startswith("/*"):
            return self._module.error("this comment never ends", self.position)
        return self._module.error(f"expected {what}, not {self.next[:40]!r}", self.position)

    def error(self, problem: str) -> PtxError:
        """At the token that was just taken."""
        return self._module.error(problem, self.last_position)

    def __enter__(self) -> None:
        """Goes into a bracket."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"brackets are nested more than {MAX_DEPTH} deep")

    def __exit__(self, *error: object) -> None:
        self._depth -= 1

    @property
    def is_at_name(self) -> bool:
        first = self.next[:1]
        return first.isascii() and (first.isalpha() or (first in "_%$" and len(self.next) > 1))

    def name(self) -> str:
        if not self.is_at_name:
            raise self.expected("a name")
        return self.take()

    def count(self) -> int:
        if not self.next[:1].isdigit() or not isinstance(value := self._primary(), int):
            raise self.expected("a whole number")
        return value

    def integer(self) -> int:
        value = self.constant()
        if not isinstance(value, int):
            raise self.error("expected a whole number")
        return value

    def constant(self, level: int = 0, left: int | Float | None = None) -> int | Float:
        """An expression, or the rest of one that starts with `left`."""
        left = self._primary() if left is None else left
        while self.next in _BINARY and _BINARY[self.next][0] >= level:
            binding, function = _BINARY[symbol := self.take()]
            right = self.constant(binding + 1)
            if not (isinstance(left, int) and isinstance(right, int)):
                raise self.error(f"'{symbol}' joins whole numbers only")
            if symbol in "/%" and not right:
                raise self.error("this divides by zero")
            left = (int(function(left, right)) + 2**63) % 2**64 - 2**63
        return left

    def unary(self, symbol: str) -> int | Float:
        with self:
            value = self._primary()
        if isinstance(value, int):
            return {"-": -value, "+": value, "~": ~value, "!": int(not value)}[symbol]
        if symbol in "~!":
            raise self.error(f"'{symbol}' takes a whole number")
        return Float(value.bits ^ (symbol == "-") << value.width - 1, value.width)

    def _primary(self) -> int | Float:
        if self.next in ("-", "+", "~", "!"):
            return self.unary(self.take())
        if self.accept("("):
            with self:
                value = self.constant()
            self.expect(")")
            return value
        if self.accept("WARP_SZ"):
            return 32
        if match := _INTEGER.fullmatch(self.next):
            self.take()
            return int(match[1], 8 if match[1].isdigit() and match[1][0] == "0" else 0)
        if match := _FLOAT_BITS.fullmatch(self.next):
            self.take()
            return Float(int(match[1] or match[2], 16), 32 if match[1] else 64)
        if _DECIMAL.fullmatch(self.next):
            return Float(int.from_bytes(struct.pack("<d", float(self.take())), "little"), 64)
        raise self.expected("a number")
