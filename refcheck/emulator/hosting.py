"""Turns each library's GPU interface over to the emulator while any session is hosting."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from refcheck.emulator import current

# A library, and the module whose `take_over(undo)` stands in for it once it is imported.
_STAND_INS = {
    "cuda.bindings.driver": "refcheck.emulator.driver_bindings",
    "numba.cuda": "refcheck.emulator.numba.host.activation",
    "torch": "refcheck.emulator.pytorch.activation",
    "torch._dynamo": "refcheck.emulator.pytorch.dynamo",
    "torch._inductor.runtime.triton_heuristics": "refcheck.emulator.triton.inductor",
    "torch.utils.cpp_extension": "refcheck.emulator.extensions.loading",
    "triton": "refcheck.emulator.triton.activation",
}

_lock = threading.RLock()
_undo = contextlib.ExitStack()
# Its `undo` closes with this thread's innermost session.
_thread = threading.local()


class _WatchedLoader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
        self._spec, self._on_import = spec, on_import
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # Python does this only afterwards, and a stand-in may need it.
        if (parts := self._spec.name.rpartition("."))[0]:
            setattr(sys.modules[parts[0]], parts[2], module)
        self._on_import(self._spec.name)


class _ImportWatch:
    """Hosted code may be the first to import a library, and most never import all of them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _STAND_INS:
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        # numba-cuda's finder asks this one again.
        if (spec := next(filter(None, specs), None)) and type(spec.loader) is not _WatchedLoader:
            spec.loader = _WatchedLoader(spec, _on_import)  # type: ignore[assignment]
        return spec


def _on_import(library: str) -> None:
    with _lock:
        if current.is_hosting():
            importlib.import_module(_STAND_INS[library]).take_over(_undo)
    if library == "torch" and current.own_session():
        _take_over_thread(_thread.undo)


def _take_over(undo: contextlib.ExitStack) -> None:
    for library, stand_in in _STAND_INS.items():
        # Numba takes a second to load, which a user of Triton is spared.
        if sys.modules.get(library) or (library == "numba.cuda" and "triton" not in sys.modules):
            importlib.import_module(stand_in).take_over(undo)
    sys.meta_path.insert(0, watch := _ImportWatch())
    undo.callback(sys.meta_path.remove, watch)


def _take_over_thread(undo: contextlib.ExitStack) -> None:
    if sys.modules.get("torch"):
        from refcheck.emulator.pytorch.tensors import standing_in

        undo.enter_context(standing_in())


def _start(session: Any) -> None:
    global _undo
    with _lock:
        if not current.is_hosting():
            with contextlib.ExitStack() as undo:
                _take_over(undo)
                _undo = undo.pop_all()
        if (outer := current.own_session()) and not session.memory.spans:
            session.memory = outer.memory  # What an inner block writes stays written.
        current.push(session)


def _stop() -> None:
    with _lock:
        current.pop()
        if not current.is_hosting():
            _undo.close()


@contextlib.contextmanager
def hosted(session: Any) -> Iterator[None]:
    is_outermost = current.own_session() is None
    _start(session)
    with contextlib.ExitStack() as undo:
        undo.callback(_stop)
        if is_outermost:
            _thread.undo = undo
        _take_over_thread(undo)
        yield
