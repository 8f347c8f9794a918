"""A kernel as checked machine code, compiled once for each list of argument types."""

import ctypes
import os
import re
import threading
import traceback
import weakref
from typing import Any

from refcheck.emulator import numba_internals
from refcheck.emulator.compiler.layout import CompileError
from refcheck.emulator.compiler.refusals import compile_error
from refcheck.emulator.compiler.translation import Translation
from refcheck.emulator.native.jit import NativeCode, object_code
from refcheck.emulator.runtime.library import compiled_meanwhile
from refcheck.errors import UnsupportedError

_INVALID = re.compile(r"error: (.*)\n(.*)")


class Program:
    def __init__(self, dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
        with compiled_meanwhile():
            lowered = _lower(dispatcher, argument_types)
        translation = Translation(*lowered)
        self.layout = translation.layout
        self.argument_words = len(lowered.kernel.args) - 1
        self._code = _assemble(translation)
        self.entry = self._code.address("refcheck_kernel")
        table = self._code.function("refcheck_data")()
        words = (ctypes.c_int64 * (2 * translation.data_count)).from_address(table)
        # The address and size of each literal in the code, such as a string.
        self.literals = list(zip(words[::2], words[1::2], strict=True))


def _lower(dispatcher: Any, argument_types: tuple[Any, ...]) -> numba_internals.Lowered:
    try:
        return numba_internals.lower_kernel(dispatcher, argument_types)
    except Exception as error:
        if _is_emulators_fault(error):
            raise
        raise compile_error(error, dispatcher.py_func.__code__) from error


def _assemble(translation: Translation) -> NativeCode:
    try:
        return NativeCode(object_code([str(translation)], ["refcheck_kernel", "refcheck_data"]))
    except RuntimeError as error:
        match = _INVALID.search(str(error))
        if match and (origin := translation.origin_of_text(match[2].strip())):
            where = f" at line {origin.line}" if origin.line else ""
            raise CompileError(f"Numba makes invalid code{where}: {match[1]}.", origin) from error
        raise UnsupportedError(
            f"The emulator cannot translate this kernel: {match[1] if match else error}. "
            'Check it on a GPU, with device="cuda".'
        ) from error


def _is_emulators_fault(error: Exception) -> bool:
    """An error in the hooks must not be passed off as the kernel's."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("refcheck.")


_programs: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Program]]
_programs = weakref.WeakKeyDictionary()
# Threads that want one kernel at the same time must not each compile it.
_compiling = threading.RLock()


def _unlock_after_fork() -> None:
    global _compiling
    _compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def program_for(dispatcher: Any, argument_types: tuple[Any, ...]) -> Program:
    """Raises `CompileError`, or `UnsupportedError`."""
    programs = _programs.setdefault(dispatcher, {})
    if argument_types not in programs:
        with _compiling:
            if argument_types not in programs:
                programs[argument_types] = Program(dispatcher, argument_types)
    return programs[argument_types]
