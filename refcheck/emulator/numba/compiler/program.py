"""A kernel in the engine's form, compiled once for each list of argument types."""

import os
import re
import threading
import traceback
import weakref
from typing import Any

import llvmlite.binding as llvm

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.numba import internals
from refcheck.emulator.numba.compiler import front_end
from refcheck.emulator.numba.compiler.layout import CompileError, Layout
from refcheck.emulator.numba.compiler.linking import link
from refcheck.emulator.numba.compiler.lowering import NumbaLowering
from refcheck.emulator.numba.compiler.origins import Origin
from refcheck.emulator.numba.compiler.refusals import check_memory, compile_error
from refcheck.emulator.numba.compiler.translation import ENTRY, Translation
from refcheck.emulator.ptx.parser import parse
from refcheck.emulator.ptx.syntax import PtxError
from refcheck.errors import UnsupportedError

_INVALID = re.compile(r"error: (.*)\n(.*)")
_PLACE = re.compile(r"\.loc 0 (\d+) ")
_TRIPLE = "nvptx64-nvidia-cuda"


class NumbaProgram:
    def __init__(self, dispatcher: Any, argument_types: tuple[Any, ...]) -> None:
        lowered, options = _lower(dispatcher, argument_types), dispatcher.targetoptions
        layout = Layout(
            is_fast=bool(options.get("fastmath")), has_strict_nvvm=internals.IS_NUMBA_CUDA
        )
        layout.flushes = layout.is_fast and not options.get("lto")
        shims = (getattr(each, "data", None) for each in lowered.linked)
        shim_source = "\n".join(text for text in shims if isinstance(text, str))
        layout.has_allocator = internals.has_device_allocator()
        translation = Translation(lowered.kernel, lowered.modules, shim_source, layout)
        check_memory(layout)
        self.layout, self._translation = layout, translation
        self._linked, self._name = lowered.linked, dispatcher.py_func.__name__
        self._executables: dict[tuple[int, ...], Executable] = {}

    def executable(self, block: tuple[int, ...]) -> Executable:
        """With a bound on each thread's index, LLVM drops most checks of a tile's subscripts."""
        bounds = tuple(1 << (length - 1).bit_length() for length in block)
        with _compiling:
            if bounds not in self._executables:
                self._executables[bounds] = self._lowered(_ptx(self._translation, bounds))
            return self._executables[bounds]

    def _lowered(self, ptx: str) -> Executable:
        try:
            module = parse(ptx)
            linked = link(module, self.layout, self._linked, internals.compiler_options())
            return Executable(NumbaLowering(module, self.layout, linked, self._name).program)
        except PtxError as error:
            before = "\n".join(ptx.splitlines()[: error.line])
            place = self.layout.places[int(["0", *_PLACE.findall(before)][-1])]
            problem = f"Its PTX is invalid at line {place.line}: {error.problem}."
            raise CompileError(problem, Origin(*place[:2])) from None


def _lower(dispatcher: Any, argument_types: tuple[Any, ...]) -> front_end.Lowered:
    try:
        return front_end.lower_kernel(dispatcher, argument_types)
    except Exception as error:
        if _is_emulators_fault(error):
            raise
        if "No launch config set" in str(error):
            raise UnsupportedError(
                "The emulator cannot compile a kernel that asks for its launch's configuration."
            ) from error
        raise compile_error(error, dispatcher.py_func.__code__) from error


def _ptx(translation: Translation, bounds: tuple[int, ...]) -> str:
    text = str(translation)
    for axis, bound in zip("xyz", bounds, strict=True):
        read = f'i32 @"llvm.nvvm.read.ptx.sreg.tid.{axis}"'
        text = text.replace(f"call {read}", f"call range(i32 0, {bound}) {read}")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine("sm_90", "+ptx80", opt=2)
    header = f'target triple = "{_TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        module = llvm.parse_assembly(header + text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        match = _INVALID.search(str(error))
        if match and (origin := translation.origin_of_text(match[2].strip())):
            where = f" at line {origin.line}" if origin.line else ""
            raise CompileError(f"Numba makes invalid code{where}: {match[1]}.", origin) from error
        raise UnsupportedError(
            f"The emulator cannot translate this kernel: {match[1] if match else error}. "
            'Check it on a GPU, with device="cuda".'
        ) from error
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return str(machine.emit_assembly(module))


def _is_emulators_fault(error: Exception) -> bool:
    """An error in the hooks must not be passed off as the kernel's."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("refcheck.")


_programs: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], NumbaProgram]]
_programs = weakref.WeakKeyDictionary()
# Threads that want one kernel at the same time must not each compile it.
_compiling = threading.RLock()


def _unlock_after_fork() -> None:
    global _compiling
    _compiling = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def program_for(dispatcher: Any, argument_types: tuple[Any, ...]) -> NumbaProgram:
    """Raises `CompileError`, or `UnsupportedError`."""
    programs = _programs.setdefault(dispatcher, {})
    if argument_types not in programs:
        with _compiling:
            if argument_types not in programs:
                programs[argument_types] = NumbaProgram(dispatcher, argument_types)
    return programs[argument_types]


def forget(dispatcher: Any) -> None:
    """The next launch sees the globals as they are then."""
    _programs.pop(dispatcher, None)
