"""Choices and options as text: for a person, for a seed, and as Python that reproduces a case."""

import ast
import contextlib
import enum
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from refcheck.sweeping.variations import AS_BUILT

_LONGEST_SEARCHED = 1000


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    if type(value) is float:
        return bool(np.isfinite(value))
    return value is None or type(value) in (bool, int, str, bytes)


def stable_text(value: Any) -> str:
    """The same in every process, so it holds no address. Objects of one class may share it."""
    if isinstance(value, np.generic):
        value = value.item()
    if _is_literal(value) or type(value) in (float, complex):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(stable_text, value))})"
    if isinstance(value, Mapping):
        items = (f"{stable_text(key)}: {stable_text(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, np.dtype | enum.Enum) or type(value).__name__ == "dtype":
        return str(value)
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else f"<{type(value).__name__}>"


def shown(value: object) -> str:
    """For a person: an object's own words, if they are short and hold no address."""
    text = stable_text(value)
    if text == f"<{type(value).__name__}>":
        own = " ".join(repr(value).split())
        return own if len(own) <= 80 and " at 0x" not in own else text
    return text


def describe(sizes: Mapping[str, Any], layout: str, values: str) -> str:
    parts = [f"{name}={shown(size)}" for name, size in sizes.items()]
    parts += [f"{layout} layout"] * (layout != AS_BUILT)
    parts += [f"{values} values"] * (values != AS_BUILT)
    return ", ".join(parts)


class Reproducer:
    """Writes expressions with the names that the caller of `sweep` has."""

    def __init__(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith("refcheck."):
            frame = frame.f_back
        # A test's own names come first, and hide the module's.
        names = {**frame.f_locals, **frame.f_globals, **frame.f_locals}
        # Names with an underscore include a notebook's `_`, which changes with each cell.
        usable = [name for name in names if str(name).isidentifier() and name.strip("_0123456789")]
        self._names = {name: names[name] for name in usable if not name.startswith("__")}
        # What had to be written with names that the caller does not have.
        self.assumed: list[str] = []

    def source_of(self, value: object, otherwise: str) -> str:
        found = self._expression(value)
        if found is None:
            self.assumed.append(otherwise)
        return found or otherwise

    def of_package(self, name: str) -> str:
        return self._name_of(getattr(sys.modules["refcheck"], name)) or (
            f"{self._name_of(sys.modules['refcheck']) or 'refcheck'}.{name}"
        )

    def _name_of(self, value: object) -> str | None:
        return next((name for name, held in self._names.items() if held is value), None)

    def _module(self, name: str) -> str:
        plain = f"__import__({name!r})" if "." not in name else None
        return self._name_of(sys.modules[name]) or plain or f"__import__('sys').modules[{name!r}]"

    def _expression(self, value: Any) -> str | None:
        if _is_literal(value):
            return repr(value)
        return next(self._expressions(value), None)

    def _expressions(self, value: Any) -> Iterator[str]:
        if type(value) in (float, complex):
            yield f"{type(value).__name__}({str(value)!r})"
        if isinstance(value, np.dtype) and value.names is None and value.isnative:
            yield f"{self._module('numpy')}.dtype({value.name!r})"
        if isinstance(value, np.generic) and (kind := self._expression(type(value))):
            yield f"{kind}({self._expression(value.item())})"
        yield from self._imported(value, only_named=True)
        if name := self._name_of(value):
            yield name
        if isinstance(value, enum.Enum) and (kind := self._expression(type(value))):
            yield f"{kind}({self._expression(value.value)})"
        yield from self._composed(value)
        for name, held in self._names.items():
            yield from (name + path for path in _paths_to(value, held, 2))
        yield from self._constructed(value)
        yield from self._imported(value, only_named=False)

    def _imported(self, value: Any, *, only_named: bool) -> Iterator[str]:
        name = stable_text(value).rpartition(".")[2]
        home = getattr(value, "__module__", None) or type(value).__module__
        for module_name in (str(home).partition(".")[0], str(home)):
            module = sys.modules.get(module_name)
            is_there = isinstance(module, ModuleType) and vars(module).get(name) is value
            if is_there and (self._name_of(module) or not only_named):
                yield f"{self._module(module_name)}.{name}"

    def _composed(self, value: Any) -> Iterator[str]:
        if type(value) not in (tuple, list, dict):
            return
        items = [x for pair in value.items() for x in pair] if type(value) is dict else value
        parts: list[Any] = [self._expression(item) for item in items]
        if None in parts:
            return
        if type(value) is dict:
            yield f"{{{', '.join(map('{}: {}'.format, parts[::2], parts[1::2]))}}}"
        else:
            joined = ", ".join(parts)
            yield f"[{joined}]" if type(value) is list else f"({joined}{',' * (len(parts) == 1)})"

    def _constructed(self, value: Any) -> Iterator[str]:
        """A value such as `Pointwise(rtol=0.01)`, from its fields."""
        kind = type(value)
        is_ours = getattr(sys.modules["refcheck"], kind.__name__, None) is kind
        maker = self.of_package(kind.__name__) if is_ours else self._name_of(kind)
        with contextlib.suppress(Exception):
            call: Any = ast.parse(repr(value), mode="eval").body
            arguments = [ast.literal_eval(argument) for argument in call.args]
            keywords = {key.arg: ast.literal_eval(key.value) for key in call.keywords}
            if maker and kind(*arguments, **keywords) == value:
                yield f"{maker}({repr(value).partition('(')[2]}"
        with contextlib.suppress(Exception):
            fields = {name: getattr(value, name) for name in kind.__dataclass_fields__}
            parts = {name: self._expression(field) for name, field in fields.items()}
            if maker and None not in parts.values() and kind(**fields) == value:
                yield f"{maker}({', '.join(f'{name}={part}' for name, part in parts.items())})"


def _paths_to(value: object, held: Any, depth: int) -> Iterator[str]:
    """The subscripts that lead to an object in nested lists and dicts."""
    if not depth or type(held) not in (dict, list, tuple) or len(held) > _LONGEST_SEARCHED:
        return
    for key, item in list(held.items() if isinstance(held, dict) else enumerate(held)):
        if _is_literal(key):
            rests = [""] if item is value else _paths_to(value, item, depth - 1)
            yield from (f"[{key!r}]{rest}" for rest in rests)
