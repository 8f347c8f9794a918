"""Copies of a reference's code in which names lead elsewhere. The process itself is not changed."""

import builtins
import functools
import sys
import sysconfig
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_INSTALLED = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")
# A larger container holds data.
_MOST_NAMES = 64


class Rebinder:
    """`replace` gets each value that the user's code names, and may return another for it."""

    def __init__(self, reference: object, replace: Callable[[Any, "Rebinder"], Any]) -> None:
        own = str(getattr(reference, "__module__", "")).partition(".")[0]
        self._packages = {own, "refcheck", "refcheck_kernels"} - {"torch", "jax", "scipy"}
        self._replace = replace
        self._made: dict[int, tuple[object, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._made:
            # What refers to itself finds the original.
            self._made[id(value)] = value, value
            found = self._replace(value, self)
            self._made[id(value)] = value, self._rebound(value) if found is value else found
        return self._made[id(value)][1]

    def close(self) -> None:
        """The copies refer back to this, and that cycle would keep a run's arrays."""
        self._made.clear()
        self._replace = lambda value, _: value

    def _is_users(self, module: object, file: str | None) -> bool:
        is_installed = file is None or file.startswith(_INSTALLED)
        return not is_installed or str(module).partition(".")[0] in self._packages

    def _rebound(self, value: Any) -> Any:
        kind = type(value)
        if kind in (tuple, list, dict) and len(value) <= _MOST_NAMES:
            old = list(value.values() if kind is dict else value)
            # A list or a dict with no function in it may be there to be changed.
            new = list(map(self, old)) if kind is tuple or any(map(callable, old)) else old
            is_same = all(a is b for a, b in zip(old, new, strict=True))
            return value if is_same else kind(zip(value, new, strict=True) if kind is dict else new)
        if kind is CodeType:
            return value.replace(co_consts=tuple(map(self, value.co_consts)))
        if kind is functools.partial:
            return kind(self(value.func), *self(value.args), **self(value.keywords))
        if kind is MethodType:
            return kind(self(value.__func__), self(value.__self__))
        if kind is ModuleType:
            is_users = self._is_users(value.__name__, vars(value).get("__file__"))
            return Namespace(value, self) if is_users else value
        # A cache, or torch.compile, would hide the work.
        for attribute in ("cache_info", "_torchdynamo_orig_callable"):
            if hasattr(kind, attribute) or (kind is FunctionType and hasattr(value, attribute)):
                return self(value.__wrapped__)
        if kind is FunctionType:
            is_users = self._is_users(value.__module__, value.__code__.co_filename)
            return self._function(value) if is_users else value
        if kind is type:
            return self._class(value)
        if self(kind) is kind or not hasattr(value, "__dict__"):
            return value
        instance = object.__new__(self(kind))
        instance.__dict__ = vars(value)
        return instance

    def _class(self, original: Any) -> Any:
        """A subclass whose attributes are rebound as they are read."""
        file = getattr(sys.modules.get(original.__module__), "__file__", "")
        is_plain = original.__new__ is object.__new__ and "__dict__" in dir(original)
        is_library = original.__module__ == "builtins" or not self._is_users(
            original.__module__, file
        )
        if is_library or not is_plain or hasattr(original, "_is_rebound"):
            return original

        def read(instance: object, name: str) -> Any:
            found = original.__getattribute__(instance, name)
            return found if name.startswith("__") else self(found)

        members = {"__getattribute__": read, "_is_rebound": True}
        for name, member in vars(original).items():
            if name == "__call__" or type(member) is staticmethod:
                found = self(getattr(original, name))
                members[name] = found if name == "__call__" else staticmethod(found)
        return type(original.__name__, (original,), members)

    def _function(self, function: FunctionType) -> FunctionType:
        def rebound(name: str, cell: CellType) -> CellType:
            if cell == CellType() or name == "__class__":
                return cell
            inside = self(cell.cell_contents)
            return cell if inside is cell.cell_contents else CellType(inside)

        cells = tuple(map(rebound, function.__code__.co_freevars, function.__closure__ or ()))
        names, defaults = _Globals(function.__globals__, self), self(function.__defaults__)
        copy = FunctionType(self(function.__code__), names, function.__name__, defaults, cells)
        copy.__kwdefaults__ = {k: self(v) for k, v in (function.__kwdefaults__ or {}).items()}
        copy.__dict__ = function.__dict__
        return copy


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], rebind: Rebinder) -> None:
        super().__init__({name: v for name, v in original.items() if name.startswith("__")})
        importing = {"__import__": lambda *given, **named: rebind(__import__(*given, **named))}
        self["__builtins__"] = vars(builtins) | importing
        self._original, self._rebind = original, rebind

    def __missing__(self, name: str) -> Any:
        return self._rebind(self._original[name])


class Namespace:
    def __init__(self, module: ModuleType, rebind: Rebinder) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))
