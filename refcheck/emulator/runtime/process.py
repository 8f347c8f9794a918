"""Host code in a process of its own, where a crash ends nothing else."""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from refcheck.emulator.page_watch import CLOSED, OPEN, PAGE, Ended, PageWatch
from refcheck.emulator.patching import patched
from refcheck.emulator.runtime import calls
from refcheck.emulator.runtime.calls import REPLY, REQUEST, BadAddress, Call, CallError, Error
from refcheck.emulator.runtime.image import Image
from refcheck.emulator.runtime.server import Server
from refcheck.emulator.session import Session
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding

# Far below where Linux puts a process's own memory, and each has a range of its own.
_SHARED_RANGES = itertools.cycle(range(2**44, 2**46, 2**38))
_MAP_FIXED_NOREPLACE = 0x100000
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t] * 2
_libc.madvise.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]


class _Again(Exception):
    """The host's thread is to sleep, and then repeat its request."""


class HostProcess:
    """Use it in a `with` block. `arguments` start with the program's name."""

    is_this_process = False

    def __init__(self, image: Image, session: Session, arguments: Sequence[str]) -> None:
        self._image, self._session, self._arguments = image, session, arguments
        self.server = Server(image, self)
        self.server.attach(session)
        self._base, self._shared_bytes = next(_SHARED_RANGES), 0

    def __enter__(self) -> "HostProcess":
        self._socket, theirs = socket.socketpair()
        self._shared = os.memfd_create("refcheck")
        sys.stdout.flush()
        with theirs:
            self._process = subprocess.Popen(
                self._arguments,
                executable=self._image.path,
                stdout=subprocess.DEVNULL if self._session.is_repeat else None,
                env={**os.environ, "REFCHECK_CHANNEL": f"{theirs.fileno()} {self._shared}"},
                pass_fds=[theirs.fileno(), self._shared, self._image.descriptor],
            )
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self.server.allocations.free_all()
        self._socket.close()
        os.close(self._shared)
        _libc.munmap(self._base, self._shared_bytes)

    def _send(self, verb: int, *words: int, data: Any = b"") -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(REPLY.pack(verb, *(*words, 0, 0, 0, 0)[:4]), socket.MSG_NOSIGNAL)
            if len(data):
                self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _receive(self, size: int) -> bytes:
        data = bytearray(size)
        rest = memoryview(data)
        with contextlib.suppress(ConnectionError):
            while rest and (count := self._socket.recv_into(rest)):
                rest = rest[count:]
        if rest:
            raise Ended
        return data  # type: ignore[return-value]

    def _check_memory(self) -> None:
        if self._receive(1) != b"\1":
            raise BadAddress

    def read(self, address: int, size: int) -> bytes:
        self._send(calls.READ, address, size)
        self._check_memory()
        return self._receive(size)

    def write(self, address: int, data: Any) -> None:
        view = memoryview(data).cast("B")
        self._send(calls.WRITE, address, len(view), data=view)
        self._check_memory()

    def protect(self, address: int, size: int, access: int) -> None:
        self._send(calls.PROTECT, address, size, access)

    def catch_faults(self, watch: PageWatch, is_on: bool) -> None:
        """It always does."""

    def share(self, size: int) -> int:
        # A page is left free after each, so that an overrun faults.
        offset, size = self._shared_bytes, size + -size % PAGE
        address, self._shared_bytes = self._base + offset, offset + size + PAGE
        os.ftruncate(self._shared, self._shared_bytes)
        flags = mmap.MAP_SHARED | _MAP_FIXED_NOREPLACE
        if _libc.mmap(address, size, OPEN, flags, self._shared, offset) != address:
            raise CallError(Error.OUT_OF_MEMORY)
        self._send(calls.MAP, address, size, offset)
        if self.serve_until("returned")[0] != address:
            raise UnsupportedError("the emulator cannot share memory with the host code's process")
        return address

    def unshare(self, address: int, size: int) -> None:
        self.protect(address, size, CLOSED)
        _libc.madvise(address, size, mmap.MADV_REMOVE)

    def call(self, function: int, *words: int) -> int:
        self._send(calls.CALL, function, *words)
        return self.serve_until("returned")[0]

    def serve_until(self, request: str | None) -> tuple[int, ...]:
        """The words of that request. Raises Ended if the process ends first."""
        while True:
            data = self._receive(REQUEST.size)
            if (call := Call.of(data, self._image.place_of)).request == request:
                return call.words
            order, reply = self._session.order, (calls.DONE, 0, 0)
            if call.request in ("idle", "lock"):
                order.run_unasked(is_due=call.request == "lock")
            else:
                try:
                    with patched([(order.backlog, "pause", self._pause)]):
                        reply = calls.DONE, *self.server.serve(data)
                except _Again:
                    reply = calls.AGAIN, 0, 0
            self._send(*reply, bool(order.backlog), order.backlog.has_new_callback)

    def _pause(self) -> bool:
        """While one thread's request is served, no other's can be."""
        # One more is the runtime's own.
        if len(os.listdir(f"/proc/{self._process.pid}/task")) > 2:
            raise _Again
        return False

    def exit_code(self) -> int:
        """Once it has ended."""
        return self._process.wait()

    def crash(self) -> Finding | None:
        """What ended it, unless that was an exit."""
        if self.server.end or (code := self.exit_code()) >= 0:
            return self.server.end
        name = f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
        return Finding("crash", f"The host code dies of {name}.")
