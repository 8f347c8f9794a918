"""Temporary changes to attributes and functions."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

Patch = tuple[Any, str, Any]
_ABSENT = object()


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Sets each `(owner, name, value)`, and puts back exactly what was there."""
    saved = []
    try:
        for owner, name, value in patches:
            saved.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(saved):
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def copy_of(function: Any) -> Callable[..., Any]:
    """A function that goes on doing the same while `function` is redirected."""
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _forwarding_code(free_variables: int) -> CodeType:
    """Code that calls its constant `...`. It must have as many free variables as it replaces."""
    names = "".join(f"free{n}, " for n in range(free_variables))
    source = f"lambda {names}: lambda *args, **kwargs: [{names}...][-1](*args, **kwargs)"
    return eval(compile(source, "<redirected>", "eval"))(*range(free_variables)).__code__


@contextlib.contextmanager
def redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes a function call another, under every name that it was ever imported by."""
    original = function.__code__
    code = _forwarding_code(len(original.co_freevars))
    constants = tuple(replacement if value is ... else value for value in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    try:
        yield
    finally:
        function.__code__ = original
