"""Tells host code that is written for a GPU from plain PyTorch, without running it."""

import contextlib
import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from refcheck.kernels.base import is_installed

# Their code leads to no kernel of the user's.
_FRAMEWORKS = {"torch", "numpy", "jax", "cupy", "numba", "refcheck", *sys.stdlib_module_names}
_WORDS = "cuda", "triton", "load_inline", "cpp_extension"
# What these run cannot be seen.
_LOADERS = {"exec", "exec_module", "import_module", "run_path"}
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 256


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, FunctionType | type) else type(value)
    return str(owner.__module__).partition(".")[0]


def _attributes(value: Any) -> dict[str, Any]:
    """Without running any of the object's own code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def named_by(function: FunctionType) -> Iterator[Any]:
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    found += [sys.modules.get(name) for name in names if name not in function.__globals__]
    modules = set()
    while found:
        yield (value := found.pop())
        if isinstance(value, ModuleType) and value not in modules:
            modules.add(value)
            found += [vars(value).get(name) for name in names]
    yield from function.__defaults__ or ()


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, list | tuple | dict):
        yield from list(value.values() if isinstance(value, dict) else value)[:_MOST_ITEMS]
    elif isinstance(value, type):
        for base in value.__mro__:
            yield from vars(base).values() if _package_of(base) not in _FRAMEWORKS else ()
    elif not isinstance(value, ModuleType):
        # `Function.apply` is bound to its class, and a container of modules is PyTorch's own.
        yield from (type(value), *_attributes(value).values())
        if isinstance(value, FunctionType) and _package_of(value) not in _FRAMEWORKS:
            yield from named_by(value)


def _imports_gpu_code(function: FunctionType) -> bool:
    """A module of the user's that is not loaded yet may build a kernel as it is imported."""
    steps = (step for code in codes_in(function.__code__) for step in dis.get_instructions(code))
    for name in {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}:
        spec = importlib.util.find_spec(name) if name and name not in sys.modules else None
        if spec and spec.has_location and not is_installed(file := str(spec.origin)):
            text = Path(file).read_bytes()
            if spec.submodule_search_locations or any(w.encode() in text for w in _WORDS):
                return True
    return False


def _is_for_gpu(value: Any) -> bool:
    if _package_of(value) == "triton" or "_torchdynamo_orig_callable" in _attributes(value):
        return True
    if str(type(value).__module__).startswith("refcheck.emulator.extensions"):
        return True
    # A library often has a branch for CUDA, though it is used on the CPU.
    if not isinstance(value, FunctionType) or is_installed(value.__code__.co_filename):
        return False
    words = (w for code in codes_in(value.__code__) for w in (*code.co_names, *code.co_consts))
    names = [word for word in words if isinstance(word, str) and " " not in word]
    if _package_of(value) in _FRAMEWORKS:
        return False
    is_named = any(word in name for name in names for word in _WORDS)
    return is_named or not _LOADERS.isdisjoint(names) or _imports_gpu_code(value)


def _reached_from(given: object) -> Iterator[Any]:
    seen, todo = {id(given): given}, [given]
    for value in todo:
        yield value
        for part in _parts(value) if len(todo) < _MOST_OBJECTS else ():
            if id(part) not in seen:
                seen[id(part)] = part
                todo.append(part)


def is_gpu_code(given: object) -> bool:
    """Whether it can reach a Triton kernel, `torch.compile`, an extension, or talk of CUDA."""
    return any(map(_is_for_gpu, _reached_from(given)))


def reaches_triton(given: object) -> bool:
    return any(_package_of(value) == "triton" for value in _reached_from(given))
