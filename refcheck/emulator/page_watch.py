"""Sees the host touch pinned memory that work on a stream may still be using.

Such pages are protected, so that the access faults. If it was to another byte of the page, the
page is opened for that one instruction.
"""

import contextlib
import ctypes
import mmap
import platform
import signal
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from refcheck.emulator.memory import ArrayExtent, bytes_at, common_runs, runs_of
from refcheck.emulator.places import Place, calling_line

PAGE = mmap.PAGESIZE
CLOSED, READABLE, OPEN = 0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
_IS_LINUX = sys.platform == "linux"
_CAN_STEP = _IS_LINUX and platform.machine() == "x86_64"
# Places in Linux's `siginfo_t` and `ucontext_t`, and the bits there.
_ADDRESS, _FLAGS, _ERROR = 16, 176, 192
_TRAP_FLAG, _IS_WRITE = 0x100, 2
# A step takes two signals, so after this many a page that is touched stays open.
_MOST_STEPS = 2**12
_POISON = 0xFF


class Ended(Exception):
    """The host's process is gone."""


class Host(Protocol):
    """The process that runs host code."""

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: Any) -> None: ...

    def protect(self, address: int, size: int, access: int) -> None: ...

    def catch_faults(self, watch: "PageWatch", is_on: bool) -> None:
        """While on, `watch.on_signal` gets its faults first."""


@dataclass(eq=False)
class Pinned:
    """Memory that the host and the device both reach. `start` and `end` are the emulator's."""

    span: ArrayExtent
    start: int
    end: int
    host: Host
    # Of `start`, in the host.
    address: int
    # Whether nothing else lies in its first and its last page.
    owns_pages: bool


@dataclass
class _Guard:
    # The host's address of the first page, and what each allows.
    first: int
    pages: np.ndarray
    # Outside those pages: an address, the bytes that belong there, and those that stand in.
    edges: list[tuple[int, bytes, bytes]] = field(default_factory=list)
    steps: int = 0


class PageWatch:
    """`on_access` says whether an access is a race."""

    def __init__(self, on_access: Callable[[Pinned, int, bool, Callable[[], Place]], bool]) -> None:
        self._on_access = on_access
        self._guards: dict[Pinned, _Guard] = {}
        # The pages that are open for one instruction.
        self._stepping: list[tuple[Pinned, int]] = []

    def guard(
        self, pinned: Pinned, reads: Sequence[np.ndarray], writes: Sequence[np.ndarray]
    ) -> None:
        """The runs are those that unfinished work uses."""
        if reads or writes:
            with contextlib.suppress(Ended):
                self._guard(pinned, reads, writes)

    def _guard(
        self, pinned: Pinned, reads: Sequence[np.ndarray], writes: Sequence[np.ndarray]
    ) -> None:
        host, moved = pinned.host, pinned.address - pinned.start
        low, high, slack = pinned.address, pinned.end + moved, (PAGE - 1) * pinned.owns_pages
        first = -(-low // PAGE) * PAGE
        count = max((high + slack - first) // PAGE, 0) * _IS_LINUX
        guard, last = _Guard(first, np.full(count, OPEN)), first + count * PAGE
        outside = np.array([[low, first], [last, high]] if count else [[low, high]])
        for access, all_runs in ((READABLE, reads), (CLOSED, writes)):
            for runs in all_runs:
                inside = common_runs(runs + moved, np.array([[first, last]])) - first
                starts = np.bincount(inside[:, 0] // PAGE, minlength=count + 1)
                ends = np.bincount(-(-inside[:, 1] // PAGE), minlength=count + 1)
                guard.pages[np.cumsum(starts - ends)[:count] > 0] = access
                edges = common_runs(runs + moved, outside[outside[:, 0] < outside[:, 1]])
                for start, end in edges.tolist():
                    # No fault can show a read here, so what is not there yet is hidden.
                    values = host.read(start, end - start)
                    shown = values if access == READABLE else bytes([_POISON]) * len(values)
                    if shown != values:
                        host.write(start, shown)
                    guard.edges.append((start, values, shown))
        self._guards[pinned] = guard
        host.catch_faults(self, True)
        for access in (READABLE, CLOSED):
            for start, end in runs_of(guard.pages == access, first, PAGE).tolist():
                host.protect(start, end - start, access)

    def release(self, pinned: Pinned) -> None:
        if (guard := self._guards.pop(pinned, None)) is not None:
            with contextlib.suppress(Ended):
                self._release(pinned, guard)

    def _release(self, pinned: Pinned, guard: _Guard) -> None:
        host = pinned.host
        if guard.pages.size:
            host.protect(guard.first, guard.pages.size * PAGE, OPEN)
        if all(other.host is not host for other in self._guards):
            host.catch_faults(self, False)
        for start, values, shown in reversed(guard.edges):
            now = host.read(start, len(shown))
            is_changed = np.frombuffer(now, np.uint8) != np.frombuffer(shown, np.uint8)
            if is_changed.any():
                address = start + int(is_changed.argmax()) - pinned.address + pinned.start
                self._on_access(pinned, address, True, lambda: (None, None))
            kept = np.where(is_changed, *(np.frombuffer(each, np.uint8) for each in (now, values)))
            if shown != values:
                host.write(start, kept)

    def release_all(self) -> None:
        for pinned in list(self._guards):
            self.release(pinned)

    def on_signal(
        self, host: Host, number: int, info: int, context: int, place: Callable[[], Place]
    ) -> bool:
        """Whether it was this watch's doing, so that the host may go on."""

        def word(address: int) -> int:
            return int(struct.unpack("Q", host.read(address, 8))[0])

        def step(is_on: bool) -> None:
            flags = word(context + _FLAGS) & ~_TRAP_FLAG | _TRAP_FLAG * is_on
            host.write(context + _FLAGS, struct.pack("Q", flags))

        if number == signal.SIGTRAP and _CAN_STEP and word(context + _FLAGS) & _TRAP_FLAG:
            step(False)
            while self._stepping:
                pinned, page = self._stepping.pop()
                if guard := self._guards.get(pinned):
                    host.protect(page, PAGE, int(guard.pages[(page - guard.first) // PAGE]))
            return True
        address = word(info + _ADDRESS)
        for pinned, guard in list(self._guards.items()) if number == signal.SIGSEGV else ():
            index = (address - guard.first) // PAGE
            if pinned.host is host and 0 <= index < guard.pages.size:
                is_write = guard.pages[index] == READABLE or (
                    _CAN_STEP and word(context + _ERROR) & _IS_WRITE
                )
                own = address - pinned.address + pinned.start
                if self._on_access(pinned, own, bool(is_write), place):
                    # One race here says enough.
                    guard.pages[:] = OPEN
                    host.protect(guard.first, guard.pages.size * PAGE, OPEN)
                    return True
                host.protect(page := guard.first + index * PAGE, PAGE, OPEN)
                guard.steps += 1
                if _CAN_STEP and guard.steps < _MOST_STEPS:
                    self._stepping.append((pinned, page))
                    step(True)
                return True
        return False


_libc = ctypes.CDLL(None)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)
_SA_SIGINFO = 4


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _ThisProcess:
    """The host of Python code. Its handler is in place only while a page is protected."""

    def __init__(self) -> None:
        self._watches: set[PageWatch] = set()
        self._handler = _Handler(self._on_signal)
        self._displaced: dict[int, _Action] = {}

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: Any) -> None:
        values = np.frombuffer(data, np.uint8)
        bytes_at(address, values.size)[:] = values

    def protect(self, address: int, size: int, access: int) -> None:
        _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access)

    def catch_faults(self, watch: PageWatch, is_on: bool) -> None:
        self._watches = self._watches | {watch} if is_on else self._watches - {watch}
        if not self._watches:
            self._step_aside()
        elif not self._displaced and _IS_LINUX:
            own = _Action(ctypes.cast(self._handler, ctypes.c_void_p), flags=_SA_SIGINFO)
            for number in (signal.SIGSEGV, signal.SIGTRAP):
                displaced = self._displaced[number] = _Action()
                _libc.sigaction(number, ctypes.byref(own), ctypes.byref(displaced))

    def _step_aside(self) -> None:
        while self._displaced:
            number, action = self._displaced.popitem()
            _libc.sigaction(number, ctypes.byref(action), None)

    def _on_signal(self, number: int, info: int, context: int) -> None:
        if not any(w.on_signal(self, number, info, context, calling_line) for w in self._watches):
            # The fault comes again, to the handler that was there before.
            self._step_aside()


THIS_PROCESS = _ThisProcess()
