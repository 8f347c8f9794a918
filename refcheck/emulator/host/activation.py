"""Turns `numba.cuda` over to the emulator for as long as any session is hosting."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from refcheck.emulator.host import current, kernels
from refcheck.emulator.host.api import REPLACEMENTS
from refcheck.emulator.host.devices import GPUS
from refcheck.emulator.numba_internals import cuda
from refcheck.emulator.patching import copy_of, patched, redirected

_lock = threading.Lock()
_undo = contextlib.ExitStack()


def _take_over(undo: contextlib.ExitStack) -> None:
    replacements = {**REPLACEMENTS, "jit": kernels.lazy_jit(copy_of(cuda.jit))}
    for name, replacement in replacements.items():
        if hasattr(cuda, name):
            undo.enter_context(redirected(getattr(cuda, name), replacement))
    undo.enter_context(patched([(cuda, "gpus", GPUS), *kernels.dispatcher_patches()]))
    undo.callback(kernels.remove_stand_ins)


@contextlib.contextmanager
def hosted(session: Any) -> Iterator[None]:
    global _undo
    with _lock:
        if not current.is_hosting():
            with contextlib.ExitStack() as undo:
                _take_over(undo)
                _undo = undo.pop_all()
        if (outer := current.own_session()) and not session.memory.spans:
            session.memory = outer.memory  # What an inner block writes stays written.
        current.push(session)
    try:
        yield
    finally:
        with _lock:
            current.pop()
            if not current.is_hosting():
                _undo.close()
