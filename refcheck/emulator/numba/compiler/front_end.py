"""Runs Numba's own front end, under its compiler lock and with the hooks in place."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numba.core import types

from refcheck.compiling import jit_enabled
from refcheck.emulator.engine.limits import LaunchError
from refcheck.emulator.numba.compiler.contexts import (
    contexts,
    private_copy,
    users_functions,
)
from refcheck.emulator.numba.compiler.hooks import hooks
from refcheck.emulator.numba.internals import (
    COMPUTE_CAPABILITY,
    IS_NUMBA_CUDA,
    compiler_lock,
    compiling,
    declared_signatures,
    nvvm_module,
    private_module,
)
from refcheck.emulator.patching import patched

if not IS_NUMBA_CUDA:
    from refcheck.emulator.numba.compiler import built_in_target


class Lowered(NamedTuple):
    """A kernel in NVVM's dialect of LLVM IR."""

    kernel: Any
    modules: list[Any]
    # Paths, and numba-cuda's objects for code. It has some of its own, for 16-bit floats.
    linked: list[Any]


@contextlib.contextmanager
def _private_target() -> Iterator[None]:
    with jit_enabled(), compiler_lock, patched(hooks()), patched([(compiling, "active", True)]):
        yield


def type_of(dispatcher: Any, value: Any) -> Any:
    if IS_NUMBA_CUDA:
        return dispatcher.typeof_pyval(value)
    return built_in_target.type_of(value, dispatcher.typeof_pyval)


def choose_signature(dispatcher: Any, given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The types that a launch converts its arguments to; None if no declared ones fit."""
    declared = [types.void(*arguments) for arguments, _ in declared_signatures(dispatcher)]
    if not declared:
        return given
    with _private_target():
        try:
            best = contexts()[0].resolve_overload(
                dispatcher.py_func, declared, given, {}, allow_ambiguous=False
            )
        except TypeError as ambiguity:
            raise LaunchError(" ".join(str(ambiguity).split())) from None
    return best and best.args


def result_type(dispatcher: Any, argument_types: Sequence[Any]) -> Any:
    """What a device function returns."""
    with _private_target():
        copy = private_copy(dispatcher)
        return copy.compile_device(tuple(argument_types)).signature.return_type


def lower_kernel(dispatcher: Any, argument_types: tuple[Any, ...]) -> Lowered:
    """Raises whatever the CUDA target raises for a kernel that it cannot compile."""
    options = dispatcher.targetoptions
    users_functions.add(dispatcher.py_func)
    compiling.kernel_file = dispatcher.py_func.__code__.co_filename
    with _private_target():
        result = private_module("compiler").compile_cuda(
            dispatcher.py_func,
            types.void,
            argument_types,
            debug=bool(options.get("debug")),
            fastmath=options.get("fastmath", False),
            nvvm_options={"fastmath": options.get("fastmath", False), "opt": 3},
            cc=COMPUTE_CAPABILITY,
        )
    library = result.library
    kernel = library.get_function(result.fndesc.llvm_func_name)
    if IS_NUMBA_CUDA:
        nvvm_module.set_launch_bounds(kernel, options.get("launch_bounds"))
    return Lowered(
        kernel,
        list({id(module): module for module in library.modules if module is not None}.values()),
        [*library._linking_files, *(options.get("link") or ())],
    )
