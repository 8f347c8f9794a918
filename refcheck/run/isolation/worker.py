"""The worker's side: load a job, run it when asked, and answer."""

import contextlib
import faulthandler
import fcntl
import importlib
import os
import pickle
import resource
import signal
import sys
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from refcheck.arrays.reading import TORCH
from refcheck.cuda_target import ignore_small_grids
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.memory.patterns import Fill
from refcheck.run.isolation.parcels import pack, unpack_arguments
from refcheck.run.isolation.stopwatch import Stopwatch
from refcheck.run.isolation.surroundings import Surroundings, users_files
from refcheck.run.job import Job
from refcheck.run.local import LocalRunner


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._runner: LocalRunner | None = None
        self._is_timed = False

    def _clock(self) -> contextlib.AbstractContextManager[None]:
        if not self._is_timed:
            return contextlib.nullcontext()
        return Stopwatch(lambda running: self._connection.send(("clock", running))).watching()

    def load(self, surroundings: Surroundings, job: bytes, is_timed: bool) -> None:
        surroundings.apply_before_loading()
        loaded: Any = pickle.loads(job)
        self._job: Job = replace(loaded, arguments=unpack_arguments(loaded.arguments))
        self._runner, self._is_timed = None, is_timed
        if any(array.library is TORCH for array in self._job.arguments.arrays):
            importlib.import_module("torch")
        surroundings.apply_after_loading()

    def run(self, fill: Fill) -> Any:
        self._runner = self._runner or LocalRunner(self._job, self._clock)
        outcome = self._runner.run(fill)
        parcels = {key: pack([view]) for key, view in (outcome.outputs or {}).items()}
        return replace(outcome, outputs=None if outcome.outputs is None else {}), parcels

    def call(self, pickled: bytes) -> Any:
        """For work that must not take the caller's process with it, as a sweep's `build` may."""
        function, *arguments = pickle.loads(pickled)
        return function(*arguments)

    def forget(self) -> set[str]:
        """Free the job, and say which files the worker's code came from."""
        vars(self).pop("_job", None)
        self._runner = None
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
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._connection.send(reply)


def _die_with_the_caller(lifeline: int) -> None:
    """The system sends SIGIO when the pipe closes, which ends even code that holds the GIL."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def serve(channel: int, lifeline: int, stack_file: int) -> None:
    _die_with_the_caller(lifeline)
    for descriptor in (channel, lifeline, stack_file):
        os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If a kernel exhausts the machine's memory, this process should be the one to go.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=True)
    # The caller has had this advice already, when it configured the kernel.
    ignore_small_grids()
    connection = Connection(channel)
    server = _Server(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            server.answer(*connection.recv())
