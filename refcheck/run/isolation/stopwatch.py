"""Tells the caller when the kernel runs, as against compiling, importing or checking."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SAMPLE_SECONDS = 0.02
# Time with one of these modules on the stack is not the kernel's.
_SETUP_MODULES = (
    "importlib._bootstrap",
    "numba.core.compiler",
    "numba.cuda.core.compiler",
    "numba.cuda.compiler",
    "numba.cuda.codegen",
    "llvmlite",
    "refcheck.emulator.compiler",
    "refcheck.emulator.native",
    "triton.compiler",
    "triton.runtime.build",
    "cupy.cuda.compiler",
)


def _is_setting_up(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_SETUP_MODULES):
            return True
        frame = frame.f_back
    return False


class Stopwatch:
    """For a kernel on this thread. `tell` hears each time that it starts or stops running."""

    def __init__(self, tell: Callable[[bool], None]) -> None:
        self._tell, self._process, self._thread = tell, os.getpid(), threading.get_ident()
        self._running = False
        self._lock, self._done = threading.RLock(), threading.Event()

    def _set(self, running: bool) -> None:
        with self._lock:
            if running != self._running:
                self._running = running
                self._tell(running)

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            # Under the lock, or an import could begin between the look and the telling.
            with self._lock:
                self._set(not _is_setting_up(sys._current_frames().get(self._thread)))

    def find_spec(self, *arguments: Any) -> None:
        """As a finder it sees an import begin. An extension may then hold the GIL for seconds."""
        if (os.getpid(), threading.get_ident()) == (self._process, self._thread):
            self._set(False)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sampler = threading.Thread(target=self._sample, daemon=True)
        self._set(True)
        sampler.start()
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            self._done.set()
            sampler.join()
            self._set(False)
