"""One call of the host code's, as channel.h sends it, and the ways in which it can fail."""

import enum
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from refcheck.emulator.page_watch import Host
from refcheck.emulator.places import Place, at_place
from refcheck.findings import Finding, Kind

REQUEST = struct.Struct("32s64sQ22Q48Q")
REPLY = struct.Struct("5Q")
DONE, READ, WRITE, PROTECT, MAP, CALL, ABANDON, AGAIN = range(8)


class Error(enum.IntEnum):
    """Of `cudaError_t`."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_PITCH = 12
    INVALID_SYMBOL = 13
    INVALID_FUNCTION = 98
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    ASSERTION = 710
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713
    LAUNCH_FAILURE = 719
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_UNJOINED = 904
    CAPTURE_IMPLICIT = 906
    GRAPH_UPDATE = 910
    UNKNOWN = 999


class BadAddress(Exception):
    """The host has no such memory."""


class CallError(Exception):
    """The call returns an error. It has no finding if right code may try it to find out."""

    def __init__(self, error: Error, finding: Finding | None = None) -> None:
        self.error, self.finding = error, finding


@dataclass(frozen=True)
class Call:
    # What is asked for, and the function of CUDA's that asks.
    request: str
    name: str
    words: tuple[int, ...]
    place: Callable[[], Place]

    @classmethod
    def of(cls, data: bytes, place_of: Callable[[tuple[int, ...]], Place]) -> "Call":
        request, name, count, *rest = REQUEST.unpack(data)
        request, name = (text.rstrip(b"\0").decode() for text in (request, name))
        stack = tuple(filter(None, rest[22:]))
        return cls(request, name, tuple(rest[:count]), lambda: place_of(stack))

    def finding(self, kind: Kind, text: str, argument: str | None = None) -> Finding:
        """`{at}` in the text stands for the line."""
        file, line = place = self.place()
        return Finding(kind, text.replace("{at}", at_place(place)), argument, line, file)

    def refused(self, error: Error, reason: str) -> CallError:
        text = f"CUDA refuses the {self.name}{{at}}: {reason}."
        return CallError(error, self.finding("launch", text))


class NativeHost(Host, Protocol):
    """A process that runs host code in C++."""

    # Whether it is Python's own, so that the two have the same addresses.
    is_this_process: bool

    def call(self, function: int, *words: int) -> int: ...

    def share(self, size: int) -> int:
        """The address of new pages that are the same here and there, until `unshare`."""

    def unshare(self, address: int, size: int) -> None:
        """From now on the host faults there."""


def text_at(host: Host, address: int) -> str:
    text = b""
    while address and b"\0" not in text:
        # Never past the end of a page.
        text += host.read(address + len(text), 256 - (address + len(text)) % 256)
    return text.partition(b"\0")[0].decode(errors="replace")


def words_at(host: Host, address: int, count: int, code: str = "Q") -> tuple[int, ...]:
    layout = struct.Struct(f"{count}{code}")
    return layout.unpack(host.read(address, layout.size) if count else b"")
