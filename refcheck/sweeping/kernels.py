"""A Numba kernel that `build` defines is a new one in each case, and would compile each time."""

import contextlib
import hashlib
import threading
import weakref
from typing import Any

from refcheck.backends.worker.pickling import dumps
from refcheck.backends.worker.state import users_constants
from refcheck.gpu.numba_target import is_unconfigured, launch_of, relauncher
from refcheck.kernels.callable import function_of

_MOST_KEPT = 64


def _digest(dispatcher: Any) -> bytes | None:
    """Of its code, its options, and all that it closes over or names."""
    try:
        pickled = dumps(dispatcher, by_value=False)
    except Exception:
        return None
    # A module is pickled by name, and `build` may have set a constant in it.
    constants = repr(users_constants()).encode(errors="replace")
    return hashlib.sha256(pickled + constants).digest()


class Kernels:
    """Puts an earlier kernel in the place of a new one that is provably the same."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_digest: dict[bytes, Any] = {}
        self._codes: set[Any] = set()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def reused(self, kernel: Any) -> tuple[Any, bool]:
        """The kernel to run, and whether it is a new variant of an earlier case's Numba kernel."""
        if launch := launch_of(kernel):
            known, is_new = self._known(launch.dispatcher)
            return kernel if known is launch.dispatcher else relauncher(kernel)(known), is_new
        any_new = False
        for cell in getattr(function_of(kernel), "__closure__", None) or ():
            # A cell is empty until its variable is assigned.
            with contextlib.suppress(ValueError):
                if is_unconfigured(cell.cell_contents):
                    cell.cell_contents, is_new = self._known(cell.cell_contents)
                    any_new |= is_new
        return kernel, any_new

    def _known(self, dispatcher: Any) -> tuple[Any, bool]:
        with self._lock:
            if dispatcher in self._seen:
                return dispatcher, False
            # One with a signature is compiled already, and its signature is not in the digest.
            digest = None if dispatcher.overloads else _digest(dispatcher)
            if digest in self._by_digest:
                return self._by_digest[digest], False
            self._seen.add(dispatcher)
            if digest is not None and len(self._by_digest) < _MOST_KEPT:
                self._by_digest[digest] = dispatcher
            code = dispatcher.py_func.__code__
            is_variant = code in self._codes
            if len(self._codes) < _MOST_KEPT:
                self._codes.add(code)
            return dispatcher, is_variant
