"""The functions of the device's C library that Python answers: `printf`, `assert` and the heap."""

import ctypes
import re
import struct

from refcheck.emulator.engine import state
from refcheck.emulator.engine.address_space import AddressSpace
from refcheck.emulator.engine.state import Warp

# Their numbers of arguments.
SERVICES = {"vprintf": 2, "__assertfail": 5, "malloc": 1, "free": 1}
_LONGEST_TEXT = 2**16
_CONVERSION = re.compile(r"%([-+ #0]*)(\d*|\*)(?:\.(\d*|\*))?(hh|h|ll|l|z|j|t)?([a-zA-Z%])")


class ThreadMemory:
    """Memory as one thread sees it. What is outside every allocation reads as nothing."""

    def __init__(self, space: AddressSpace, warp: Warp, lane: int) -> None:
        self._space, self._warp, self._lane = space, warp, lane

    def read(self, address: int, size: int) -> bytes:
        launch, tag = self._warp.launch, address >> state.TAG_SHIFT
        if tag == state.LOCAL_TAG:
            offset, room = address % (1 << state.LOCAL_ARRAY_SHIFT), launch.local_bytes
            start = self._warp.local + self._lane * room
        elif tag == state.SHARED_TAG:
            offset = address % (1 << state.SHARED_ARRAY_SHIFT) - state.RESERVED_SHARED_BYTES
            start, room = self._warp.block.shared.host, launch.shared_bytes
        elif (span := self._space.span_at(address)) is not None:
            start, room = span.start, span.end - span.start
            offset = address - self._space.start_of(span)
        else:
            return b""
        return (
            ctypes.string_at(start + offset, min(size, room - offset))
            if 0 <= offset < room
            else b""
        )

    def text(self, address: int) -> str:
        return self.read(address, _LONGEST_TEXT).partition(b"\0")[0].decode(errors="replace")


def formatted(memory: ThreadMemory, template: int, values: int) -> tuple[str, int]:
    """What `printf` shows, and the number of values that it took."""
    taken = 0

    def take(code: str) -> int:
        nonlocal values, taken
        size = struct.calcsize(code)
        values, taken = values + -values % size + size, taken + 1
        return struct.unpack(code, memory.read(values - size, size).ljust(size, b"\0"))[0]

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, letter = match.groups()
        width, precision = (str(take("i")) if part == "*" else part for part in (width, precision))
        head = "%" + flags + width + ("" if precision is None else "." + precision.lstrip("-"))
        if letter in "diuoxXc":
            code = "i" if length in (None, "h", "hh") else "q"
            bits = 8 if letter == "c" else {"hh": 8, "h": 16}.get(length, 8 * struct.calcsize(code))
            number = take(code) % 2**bits
            is_negative = letter in "di" and number >> bits - 1
            return (head + letter) % (number - 2**bits if is_negative else number)
        if letter in "eEfFgG":
            return (head + letter) % take("d")
        if letter in "aA":
            return float(take("d")).hex()
        if letter in "sp":
            address = take("Q")
            return (head + "s") % (hex(address) if letter == "p" else memory.text(address))
        return "%" if letter == "%" else match[0]

    return _CONVERSION.sub(convert, memory.text(template)), taken
