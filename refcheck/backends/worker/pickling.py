"""Send a kernel as it is now in this process, with its closure, globals, libraries and arrays."""

import contextlib
import ctypes
import gc
import hashlib
import importlib.machinery
import importlib.util
import io
import marshal
import operator
import os
import pickle
import pkgutil
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from refcheck.arrays.reading import LIBRARIES
from refcheck.arrays.transfer import ALIGNMENT, allocate, copy_span, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.gpu.numba_target import is_unconfigured, launch_of
from refcheck.kernels import KINDS
from refcheck.kernels.base import Recipe, is_installed
from refcheck.plan.arguments import Arguments

# cloudpickle has one list of the modules that travel by value, for all threads.
_registering = threading.RLock()


def _unlock_after_fork() -> None:
    global _registering
    _registering = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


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


def _reduce_c(value: Any) -> Recipe | None:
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


@cache
def _extension(name: str, file: str) -> ModuleType:
    if getattr(sys.modules.get(name), "__file__", None) == file:
        return sys.modules[name]
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _extension_function(name: str, file: str, function: str) -> Any:
    return getattr(_extension(name, file), function)


def _built_file(namespace: dict[str, Any]) -> str | None:
    """The file of an extension module that no import may find, as `load_inline` builds them."""
    file, suffixes = namespace.get("__file__"), tuple(importlib.machinery.EXTENSION_SUFFIXES)
    is_built = isinstance(file, str) and file.endswith(suffixes) and not is_installed(file)
    return file if is_built and "." not in namespace["__name__"] else None


def _reduce_module(value: Any) -> Recipe | None:
    if isinstance(value, ModuleType):
        if type(value) is not ModuleType:
            # Such as `torch.backends` and `torch.ops.aten`.
            return pkgutil.resolve_name, (value.__name__,)
        if file := _built_file(vars(value)):
            return _extension, (value.__name__, file)
    elif isinstance(value, BuiltinFunctionType) and (name := value.__module__):
        # A function of pybind11 knows only the name of its module, which may be in no list.
        holders = [vars(sys.modules[name])] if name in sys.modules else gc.get_referrers(value)
        for holder in holders:
            is_module = isinstance(holder, dict) and holder.get("__name__") == name
            if is_module and (file := _built_file(holder)):
                return _extension_function, (name, file, value.__name__)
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
            or _reduce_module(value)
            or next(filter(None, (kind.reduce(value) for kind in KINDS)), None)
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


class _ShapelessPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        launch = launch_of(value)
        return (id, (launch.dispatcher,)) if launch else super().reducer_override(value)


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


def _dumps(pickler: type[_Pickler], value: Any, by_value: bool) -> bytes:
    # A package is left out, since cloudpickle would take all that is in it, compiled parts too.
    modules = [
        module
        for module in (users_modules().values() if by_value else ())
        if str(module.__file__).endswith(".py") and not hasattr(module, "__path__")
    ]
    stream = io.BytesIO()
    with _registering, _by_value(modules):
        pickler(stream).dump(value)
    return stream.getvalue()


def dumps(value: Any, *, by_value: bool) -> bytes:
    """With `by_value`, the user's code travels itself. Without, the worker imports it by name."""
    return _dumps(_KernelKeepingPickler, value, by_value)


def fingerprint(value: Any, *, by_value: bool) -> bytes:
    """Equal for the same code on the same data, whatever the grids of its Numba kernels."""
    return hashlib.sha256(_dumps(_ShapelessPickler, value, by_value)).digest()


class SerializedArrays(NamedTuple):
    """Views that share one stretch of memory. Their addresses count from its start."""

    content: Array
    skew: int
    views: list[View]


def pack(views: list[View]) -> SerializedArrays:
    low, high = min(view.bounds[0] for view in views), max(view.bounds[1] for view in views)
    content = to_numpy(views[0].bytes_between(low, high))
    layouts = [replace(view, address=view.address - low, owner=None) for view in views]
    return SerializedArrays(content, low % ALIGNMENT, layouts)


def unpack(serialized: SerializedArrays, *, to_host: bool = False) -> list[View]:
    size = serialized.content.size
    memory = allocate(serialized.skew + size, None if to_host else serialized.views[0].device)
    start = memory.address + serialized.skew
    copy_span(memory.bytes_between(start, start + size), View.of(serialized.content))
    return [view.moved(memory, serialized.skew + view.address) for view in serialized.views]


class PackedArguments(NamedTuple):
    # With no memory behind any view, no mask, and a number for each library.
    arguments: Arguments
    groups: dict[int, SerializedArrays]


def pack_arguments(arguments: Arguments) -> PackedArguments:
    arrays = []
    for array in arguments.arrays:
        library: Any = LIBRARIES.index(array.library)
        arrays.append(
            replace(array, view=replace(array.view, owner=None), where=None, library=library)
        )
    groups = {
        place: pack([arguments.arrays[number].view for number in group])
        for place, group in enumerate(arguments.groups)
        if arguments.arrays[group[0]].has_values
    }
    return PackedArguments(replace(arguments, arrays=arrays), groups)


def unpack_arguments(packed: PackedArguments) -> Arguments:
    shells: list[Any] = packed.arguments.arrays
    arrays = [replace(array, library=LIBRARIES[array.library]) for array in shells]
    for place, serialized in packed.groups.items():
        for number, view in zip(packed.arguments.groups[place], unpack(serialized), strict=True):
            arrays[number] = replace(arrays[number], view=view)
    return replace(packed.arguments, arrays=arrays)
