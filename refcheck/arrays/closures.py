"""What a function reaches by name, and copies of it in which those names lead elsewhere."""

from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _globals(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


def _is_helper(value: object, of: FunctionType) -> bool:
    return isinstance(value, FunctionType) and value.__module__ == of.__module__


def named_by(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> dict[str, Any]:
    """Its free and global variables, and those of the functions of its file that it names."""
    cells = _cells(function).items()
    own = _globals(function) | {name: c.cell_contents for name, c in cells if c != CellType()}
    found: dict[str, Any] = {}
    for value in own.values():
        if _is_helper(value, function) and value not in (function, *callers):
            found |= named_by(value, (function, *callers))
    return found | own


def rebound(function: FunctionType, others: dict[int, Any]) -> FunctionType:
    """A copy that finds `others`, by id, in place of what it names. The copies made join them."""

    def is_replaced(value: Any) -> bool:
        named = named_by(value).values() if _is_helper(value, function) else ()
        return any(id(each) in others for each in (value, *named))

    def other(value: Any) -> Any:
        return others[id(value)] if id(value) in others else rebound(value, others)

    # The rest stay shared, so that `nonlocal` still works.
    cells, scope = _cells(function), dict(function.__globals__)
    free = {name: c.cell_contents for name, c in cells.items() if c != CellType()}
    free = {name: value for name, value in free.items() if is_replaced(value)}
    closure = {name: CellType() if name in free else cell for name, cell in cells.items()}
    name, defaults = function.__name__, function.__defaults__
    copy = FunctionType(function.__code__, scope, name, defaults, tuple(closure.values()))
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, dict(vars(function))
    # It may call itself.
    others[id(function)] = copy
    scope.update({name: other(v) for name, v in _globals(function).items() if is_replaced(v)})
    for name, value in free.items():
        closure[name].cell_contents = other(value)
    return copy
