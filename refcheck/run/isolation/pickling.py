"""Send a kernel as it is now in this process: its closure, its globals and its C libraries."""

import contextlib
import ctypes
import io
import marshal
import operator
import os
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from refcheck.cuda_target import is_unconfigured, reduce_for_worker
from refcheck.triton_kernels import reduce_triton

# cloudpickle has one list of the modules that travel by value, for all threads.
_registering = threading.RLock()


def _unlock_after_fork() -> None:
    global _registering
    _registering = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_installed(file: str) -> bool:
    return file.startswith(_installed_folders())


def users_modules() -> dict[str, ModuleType]:
    """The Python modules that are loaded from outside any installation."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        is_users = isinstance(file, str) and not is_installed(file)
        if is_users and name.partition(".")[0] != "refcheck" and module.__name__ == name:
            found[name] = module
    return found


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _c_function(file: str, symbol: str, flags: int, argtypes: Any, restype: Any) -> Any:
    loader = (
        ctypes.PyDLL
        if flags & ctypes.PyDLL._func_flags_ & ~ctypes.CDLL._func_flags_
        else ctypes.CDLL
    )
    function = loader(file)[symbol]
    function.restype = restype
    if argtypes is not None:
        function.argtypes = argtypes
    return function


def _c_library(loader: Any, file: str, functions: dict[str, Any]) -> Any:
    library = loader(file)
    vars(library).update(functions)
    return library


def _c_structure(name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    metaclass: Any = type(bases[0])
    return metaclass(name, bases, body)


def _reduce_c(value: Any) -> Any:
    function_type = getattr(ctypes, "_CFuncPtr")  # noqa: B009
    if isinstance(value, ctypes.CDLL):
        functions = {name: f for name, f in vars(value).items() if isinstance(f, function_type)}
        file = value._name
        return _c_library, (
            type(value),
            os.path.abspath(file) if file and os.sep in file else file,
            functions,
        )
    if isinstance(value, function_type):
        info, address = _SymbolInfo(), ctypes.cast(value, ctypes.c_void_p)
        if ctypes.CDLL(None).dladdr(address, ctypes.byref(info)):
            symbol = getattr(value, "__name__", None) or (info.symbol or b"").decode()
            file = os.path.abspath(os.fsdecode(info.file))
            return _c_function, (file, symbol, value._flags_, value.argtypes, value.restype)
    if (
        isinstance(value, type)
        and issubclass(value, ctypes.Structure)
        and "_fields_" in vars(value)
    ):
        body = {key: vars(value)[key] for key in ("_pack_", "_fields_") if key in vars(value)}
        return _c_structure, (value.__name__, value.__bases__, body)
    if isinstance(value, type) and issubclass(value, ctypes.Array) and hasattr(value, "_length_"):
        return operator.mul, (value._type_, value._length_)
    # ctypes and NumPy make these classes on demand, and check arguments by their identity.
    if isinstance(value, type) and issubclass(value, ctypes._Pointer) and hasattr(value, "_type_"):
        return ctypes.POINTER, (value._type_,)
    if isinstance(value, type) and issubclass(value, ctypes.c_void_p) and hasattr(value, "_dtype_"):
        pointer: Any = value
        return np.ctypeslib.ndpointer, (
            pointer._dtype_,
            pointer._ndim_,
            pointer._shape_,
            pointer._flags_,
        )
    return None


def _marshalled(code: CodeType) -> bytes:
    try:
        # Later versions mark objects by their reference counts, so that equal code differs.
        return marshal.dumps(code, 2)
    except ValueError:
        return marshal.dumps(code)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle drops the name of the source file, which findings need.
            return marshal.loads, (_marshalled(value),)
        return (
            _reduce_c(value)
            or reduce_for_worker(value)
            or reduce_triton(value)
            or super().reducer_override(value)
        )


@lru_cache(64)
def _load_dispatcher(pickled: bytes) -> Any:
    """A kernel that comes again is the same object, and so is not compiled again."""
    return pickle.loads(pickled)


class _KernelKeepingPickler(_Pickler):
    """Pickles each Numba kernel apart, also one that a host function launches."""

    def reducer_override(self, value: Any) -> Any:
        if not is_unconfigured(value):
            return super().reducer_override(value)
        stream = io.BytesIO()
        _Pickler(stream).dump(value)
        return _load_dispatcher, (stream.getvalue(),)


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in modules if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def dumps(value: Any, *, by_value: bool) -> bytes:
    """With `by_value`, the user's code travels itself. Without, the worker imports it by name."""
    # A package is left out, since cloudpickle would take all that is in it, compiled parts too.
    modules = [
        module
        for module in (users_modules().values() if by_value else ())
        if str(module.__file__).endswith(".py") and not hasattr(module, "__path__")
    ]
    stream = io.BytesIO()
    with _registering, _by_value(modules):
        _KernelKeepingPickler(stream).dump(value)
    return stream.getvalue()
