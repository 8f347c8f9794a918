"""A call, with the work that it leaves for later."""

import threading
from collections.abc import Callable
from typing import Any

from refcheck.arrays.reading import JAX, leaves, library_of, looks_like_array, map_leaves, values_of

# A thread that outlasts this serves some other purpose, as a pool's does. After a few such,
# none is waited for.
_PATIENCE_SECONDS, _MOST_OUTLASTING = 1.0, 2


def _is_lazy(leaf: Any) -> bool:
    """JAX computes in the background, and an array of an unknown kind may do so when read."""
    library = library_of(leaf)
    return library is JAX or (library is None and looks_like_array(leaf))


def _computed(path: Any, leaf: Any) -> Any:
    if JAX.owns(leaf):
        return leaf.block_until_ready()
    if not _is_lazy(leaf):
        return leaf
    view = values_of(leaf, "the result")
    return view.numpy() if view.device is None else leaf


class Finisher:
    """Makes a call last until its result exists and the threads that it started have ended."""

    def __init__(self) -> None:
        self.left_threads = False
        self._has_lazy_results = False
        self._outlasting = 0

    def whole(self, call: Callable[[], Any]) -> Callable[[], Any]:
        def finished() -> Any:
            known = threading.enumerate()
            result = call()
            if threading.enumerate() != known:
                self._join(known)
            return map_leaves(_computed, result) if self._has_lazy_results else result

        return finished

    def note(self, result: Any) -> None:
        """Looked at afterwards, so that a plain result costs the timed part nothing."""
        self._has_lazy_results |= any(map(_is_lazy, leaves(result).values()))

    def _join(self, known: list[threading.Thread]) -> None:
        while self._outlasting < _MOST_OUTLASTING and (started := _started_since(known)):
            started[0].join(_PATIENCE_SECONDS)
            if started[0].is_alive():
                self._outlasting += 1
                return
            self.left_threads = True


def _started_since(known: list[threading.Thread]) -> list[threading.Thread]:
    # A dummy stands for a thread that C code started, and cannot be joined.
    return [
        thread
        for thread in threading.enumerate()
        if thread not in known and type(thread).__name__ != "_DummyThread" and thread.is_alive()
    ]
