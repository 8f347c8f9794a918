"""The other side: a server with the slow imports done, and the clean workers that it forks."""

import contextlib
import ctypes
import faulthandler
import fcntl
import importlib
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from refcheck.backends.base import BackendChoice, LocalBackend, Outcome
from refcheck.backends.emulator import warm_up
from refcheck.backends.poison import FillPatterns
from refcheck.backends.worker.pickling import SerializedArrays, pack, unpack_arguments
from refcheck.backends.worker.state import Environment, ProcessState, users_files
from refcheck.errors import UsageError
from refcheck.gpu import driver, numba_target


class _Stopwatch:
    """Tells the caller, who keeps the time, when the kernel starts and stops running."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._process = connection, os.getpid()
        self._lock, self._pauses = threading.Lock(), 1

    def _add(self, pauses: int) -> None:
        # The kernel may compile on other threads, or in processes that it forks.
        if os.getpid() == self._process:
            with self._lock:
                was_running, self._pauses = not self._pauses, self._pauses + pauses
                if was_running or not self._pauses:
                    self._connection.send(("clock", not was_running))

    def pause(self) -> None:
        self._add(1)

    def resume(self) -> None:
        self._add(-1)


class _Requests:
    """What a worker can be asked."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._backend: LocalBackend | None = None

    def load(self, state: ProcessState, pickled: bytes, choice: BackendChoice) -> None:
        state.apply()
        # The caller has had this advice already, when it configured the kernel.
        with numba_target.allowing_small_grids():
            job = pickle.loads(pickled)
        state.apply_constants()
        numba_target.finish_loading()
        job = replace(job, arguments=unpack_arguments(job.arguments))
        clock = _Stopwatch(self._connection) if job.timeout else None
        self._backend = choice.backend(job, choice.devices, clock)

    def run(self, fill: FillPatterns) -> tuple[Outcome, dict[Any, SerializedArrays]]:
        assert self._backend is not None
        with numba_target.allowing_small_grids():
            outcome = self._backend.run(fill)
        arrays = {key: pack([view]) for key, view in (outcome.outputs or {}).items()}
        return replace(outcome, outputs=None if outcome.outputs is None else {}), arrays

    def call(self, pickled: bytes) -> Any:
        """For work that must not take the caller's process with it, as a sweep's `build` may."""
        function, *arguments = pickle.loads(pickled)
        return function(*arguments)

    def forget(self) -> set[str]:
        """Free the job, and say which files the worker's code came from."""
        self._backend = None
        return users_files()

    def answer(self, request: str, arguments: tuple[Any, ...]) -> None:
        try:
            with driver.explaining_errors():
                reply = "done", getattr(self, request)(*arguments)
        except (UsageError, MemoryError, KeyboardInterrupt) as error:
            reply = "raised", error
        except (Exception, SystemExit) as error:
            cause = "".join(traceback.format_exception_only(error)).strip()
            reply = "failed", (cause, traceback.format_exc())
        _flush()
        self._connection.send(reply)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _die_with_the_caller(lifeline: int) -> None:
    """The system sends SIGIO when the pipe closes, which ends even code that holds the GIL."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _work(channel: int, lifeline: int, stack_file: int) -> None:
    # In a group of its own, one signal ends it and all that the kernel has started.
    os.setpgid(0, 0)
    _die_with_the_caller(lifeline)
    for descriptor in (channel, lifeline, stack_file):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If a kernel exhausts the machine's memory, this process should be the one to go.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=True)
    connection = Connection(channel)
    requests = _Requests(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            requests.answer(*connection.recv())


def _has_started_cuda() -> bool:
    """A process that is forked after that cannot use a GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not library.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


class _ForkServer:
    """It runs none of the user's code."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_emulator = False

    def warm(self, environment: Environment, libraries: list[str], emulator: bool) -> bool:
        """Whether it can still fork workers. What fails here is left for them to report."""
        environment.apply()
        for library in libraries:
            with contextlib.suppress(Exception):
                importlib.import_module(library)
        with contextlib.suppress(Exception):
            numba_target.finish_loading()
            if emulator and not self._has_emulator:
                self._has_emulator = True
                warm_up()
        return not _has_started_cuda()

    def fork(self) -> int:
        descriptors = [recv_handle(self._connection) for _ in range(3)]
        _flush()
        with warnings.catch_warnings():
            # The idle threads of a BLAS, which starts them anew in the child.
            warnings.simplefilter("ignore", DeprecationWarning)
            process = os.fork()
        if not process:
            try:
                self._connection.close()
                _work(*descriptors)
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(process, process)
        for descriptor in descriptors:
            os.close(descriptor)
        return process

    def reap(self, process: int, wait: bool) -> int | None:
        """A worker's exit code; None if it is running."""
        ended, status = os.waitpid(process, 0 if wait else os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None


def serve(channel: int) -> None:
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    server = _ForkServer(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, arguments = connection.recv()
            connection.send(getattr(server, request)(*arguments))
    os._exit(0)
