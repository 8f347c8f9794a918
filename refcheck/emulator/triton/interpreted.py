"""Compiles the kernels that were made under `TRITON_INTERPRET=1`, which would check nothing."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITFunction, KernelInterface

from refcheck.emulator.patching import Patch, patched

_INTERPRETER = "triton.runtime.interpreter"


class _Layout(KernelInterface):
    """Python lets an object change its class only for one whose first bases lead to the same."""


class _Compiled(_Layout, JITFunction):
    pass


@contextlib.contextmanager
def _as_compiled(function: Any) -> Iterator[None]:
    """The object itself must change: kernels and autotuners hold it, and so does `tl`."""
    kind, own = type(function), vars(function)
    if "_compiled" not in own:
        own["_compiled"] = vars(JITFunction(function.fn, **function.kwargs))
        own["_compiled"]["pre_run_hooks"] = function.pre_run_hooks
    function.__class__, function.__dict__ = _Compiled, own["_compiled"]
    try:
        yield
    finally:
        function.__class__, function.__dict__ = kind, own


def _language_patches(functions: list[Any]) -> Iterator[Patch]:
    """A tensor's methods wrap interpreted functions, and a past run leaves builtins replaced."""
    for function in functions:
        if getattr(tl, name := function.fn.__name__, None) is function and name in vars(tl.tensor):
            yield tl.tensor, name, function
    for name, value in list(vars(tl.core).items()):
        inner = getattr(value, "func", value)
        if getattr(inner, "__module__", None) == _INTERPRETER or inner is print:
            defaults = getattr(inner, "__kwdefaults__", None) or {}
            yield tl.core, name, getattr(tl, name, defaults.get("member", value))


def take_over(undo: contextlib.ExitStack) -> None:
    # Not the knob's own setter, which writes to the environment.
    undo.enter_context(patched([(type(knobs.runtime), "interpret", False)]))
    if (interpreter := sys.modules.get(_INTERPRETER)) is not None:
        kind = interpreter.InterpretedFunction
        functions = [each for each in gc.get_referrers(kind) if type(each) is kind]
        for function in functions:
            undo.enter_context(_as_compiled(function))
        undo.enter_context(patched(_language_patches(functions)))
