"""The caller's handles on the fork server and its workers, and the pool of idle ones."""

import atexit
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from refcheck.backends.worker.state import Environment, Stamps, stamps
from refcheck.errors import UnsupportedError

# Not `multiprocessing`, which would run the caller's main module again.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from refcheck.backends.worker.server import serve; "
    "serve(int(sys.argv[1]))"
)
# Slow to import. The server loads those that the caller has.
_LIBRARIES = ("torch", "numba.cuda", "triton", "jax")
# Compiling and importing do not count against a timeout, but they too must end.
_LONGEST_SETUP = 600.0
_LONGEST_EXIT = 5.0
_POLL_SECONDS = 0.25
_FRAME = re.compile(r'File "(.+)", line (\d+) in')


class WorkerLost(Exception):
    """The worker died, or ran out of time and was killed."""

    def __init__(self, exit_code: int | None, frames: list[tuple[str, int]]) -> None:
        # None for a timeout; negative for a signal.
        self.exit_code = exit_code
        # Its Python stack at the end, innermost first.
        self.frames = frames


class _Server:
    """The process that forks the workers, and so is the one to learn how they ended."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        with theirs:
            # In a session of its own, Ctrl-C reaches only the caller.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request: str, *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
        with _pool.lock:
            try:
                self.connection.send((request, arguments))
                for descriptor in descriptors:
                    send_handle(self.connection, descriptor, self.process.pid)
                return self.connection.recv()
            except BaseException:
                self.kill()
                raise

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class WorkerProcess:
    """`key` stands for all that it may be asked to run: no other kernel meets what is left."""

    def __init__(self, server: _Server, key: object) -> None:
        ours, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection = Connection(ours.detach())
        self._server, self._sources = server, Stamps()
        self._exit_code: int | None = None
        self.key, self.is_fresh = key, True
        try:
            descriptors = (theirs.fileno(), lifeline, self._stack.fileno())
            self._pid: int = server.ask("fork", descriptors=descriptors)
        finally:
            theirs.close()
            os.close(lifeline)
        _pool.living.add(self)

    def _has_ended(self, *, wait: bool = False) -> bool:
        if self._exit_code is None:
            # Without its server, only a closed channel shows the end.
            with contextlib.suppress(EOFError, OSError):
                self._exit_code = self._server.ask("reap", self._pid, wait)
        return self._exit_code is not None

    def note_sources(self, files: set[str]) -> None:
        self._sources = stamps(files) | self._sources

    def is_usable(self) -> bool:
        """Alive, and with no code loaded that has since been edited or rebuilt."""
        return not self._has_ended() and stamps(self._sources) == self._sources

    def ask(self, request: str, *arguments: Any, timeout: float | None = None) -> tuple[str, Any]:
        """The worker's answer. Whatever interrupts the wait also ends the worker."""
        try:
            self._connection.send((request, arguments))
            return self._answer(timeout)
        except (EOFError, ConnectionError):
            deadline = time.monotonic() + _LONGEST_EXIT
            while not self._has_ended() and time.monotonic() < deadline:
                time.sleep(0.002)
            frames = self._frames()
            self.kill()
            exit_code = -signal.SIGKILL if self._exit_code is None else self._exit_code
            raise WorkerLost(exit_code, frames) from None
        except BaseException:
            self.kill()
            raise

    def _answer(self, timeout: float | None) -> tuple[str, Any]:
        left = {True: timeout or float("inf"), False: _LONGEST_SETUP if timeout else float("inf")}
        running = False
        while True:
            start = time.monotonic()
            has_message = self._connection.poll(max(min(left[running], _POLL_SECONDS), 0))
            left[running] -= time.monotonic() - start
            if has_message:
                kind, content = self._connection.recv()
                if kind != "clock":
                    return kind, content
                running = content
            elif self._has_ended():
                # A child of the kernel may hold the channel open.
                raise EOFError
            elif left[running] <= 0:
                os.kill(self._pid, signal.SIGUSR1)
                time.sleep(0.02)
                raise WorkerLost(None, self._frames())

    def _frames(self) -> list[tuple[str, int]]:
        text = os.pread(self._stack.fileno(), 2**20, 0).decode(errors="replace")
        return [(file, int(line)) for file, line in _FRAME.findall(text)]

    def disown(self) -> None:
        _pool.living.discard(self)
        for handle in (self._connection, self._lifeline, self._stack):
            handle.close()

    def kill(self) -> None:
        if self in _pool.living:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            self._has_ended(wait=True)
            self.disown()


class _WorkerPool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.server: _Server | None = None
        self.can_warm = True
        self.living: set[WorkerProcess] = set()
        self.idle: list[WorkerProcess] = []

    def warm_server(self, environment: Environment, emulator: bool) -> _Server:
        while True:
            if self.server is None or self.server.process.poll() is not None:
                self.server = _Server()
            libraries = [name for name in _LIBRARIES if name in sys.modules and self.can_warm]
            if self.server.ask("warm", environment, libraries, emulator and self.can_warm):
                return self.server
            self.server.kill()
            if not self.can_warm:
                raise UnsupportedError("Python starts CUDA as it starts, so no worker can use it")
            # One of the libraries started CUDA, so each worker must import them for itself.
            self.can_warm = False


_pool = _WorkerPool()


def take_worker(key: bytes = b"", *, emulator: bool = False) -> WorkerProcess:
    """A clean worker, or one that has served only this `key` and still has its code compiled."""
    if os.name != "posix":
        raise UnsupportedError("isolate, timeout and guard pages need Linux or macOS")
    environment = Environment.of_this_process()
    with _pool.lock:
        matching = [worker for worker in _pool.idle if worker.key == (key, environment)]
        # An idle worker holds memory, so a new one takes the place of the oldest.
        for worker in (matching or _pool.idle)[:1]:
            _pool.idle.remove(worker)
            if matching and worker.is_usable():
                worker.is_fresh = False
                return worker
            worker.kill()
        try:
            return WorkerProcess(_pool.warm_server(environment, emulator), (key, environment))
        except (EOFError, ConnectionError) as error:
            raise UnsupportedError("the process that starts refcheck's workers died") from error


def return_worker(worker: WorkerProcess) -> None:
    with contextlib.suppress(WorkerLost):
        worker.note_sources(worker.ask("forget")[1])
        _pool.idle.append(worker)


@atexit.register
def end_workers() -> None:
    _pool.idle.clear()
    for worker in list(_pool.living):
        worker.kill()
    if _pool.server:
        _pool.server.kill()


def _leave_workers_to_the_parent() -> None:
    global _pool
    for worker in list(_pool.living):
        worker.disown()
    if _pool.server:
        _pool.server.connection.close()
        # It is not this process's child to wait for.
        _pool.server.process.returncode = 0
    _pool = _WorkerPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_workers_to_the_parent)
