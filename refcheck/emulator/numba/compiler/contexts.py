"""A second copy of the installed target's contexts, and of each device function.

So nothing compiled here reaches a real GPU, and nothing compiled for one is used here.
"""

import functools
import weakref
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types

from refcheck.emulator.numba.compiler import markers
from refcheck.emulator.numba.compiler.origins import Captured, origin_of
from refcheck.emulator.numba.internals import (
    IS_NUMBA_CUDA,
    Dispatcher,
    compiling,
    cuda_target,
    declared_signatures,
    private_module,
)
from refcheck.emulator.patching import patched

if not IS_NUMBA_CUDA:
    from refcheck.emulator.numba.compiler import built_in_target

_WORD = ir.IntType(64)
_private_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
users_functions: weakref.WeakSet[Any] = weakref.WeakSet()


def private_copy(function: Any) -> Any:
    """A device function, or an `njit` one, with compiled forms of its own."""
    if getattr(function, "_refcheck_private", False):
        return function
    if function not in _private_copies:
        options = {"debug": False, "opt": True, **function.targetoptions, "device": True}
        copy = Dispatcher(function.py_func, targetoptions=options)
        copy._refcheck_private = True
        _private_copies[function] = copy
        users_functions.add(function.py_func)
        signatures = declared_signatures(function) if isinstance(function, Dispatcher) else []
        try:
            with private_module("core.typeinfer", "core.typeinfer").register_dispatcher(copy):
                for arguments, result in signatures:
                    copy.compile_device(arguments, result)
        except BaseException:
            del _private_copies[function]
            raise
        copy._can_compile = not signatures
    return _private_copies[function]


@functools.cache
def contexts() -> tuple[Any, Any]:
    target = private_module("target")
    # Foreign functions are declared straight into the real contexts, and are kept there.
    with patched([(compiling, "active", False)]):
        real_typing, real_target = cuda_target.typing_context, cuda_target.target_context

    additions = () if IS_NUMBA_CUDA else (built_in_target.Typing,)

    class TypingContext(*additions, target.CUDATypingContext):  # type: ignore[misc, name-defined]
        def insert_user_function(self, function: Any, *rest: Any, **options: Any) -> None:
            owner: Any = real_typing if _is_foreign(function) else super()
            owner.insert_user_function(function, *rest, **options)

        def resolve_value_type(self, value: Any) -> Any:
            if _is_foreign(value):
                return real_typing.resolve_value_type(value)
            if isinstance(value, numba.core.dispatcher.Dispatcher):
                value = private_copy(value)
            return super().resolve_value_type(value)

    class TargetContext(target.CUDATargetContext):  # type: ignore[name-defined]
        def insert_user_function(self, function: Any, *rest: Any, **options: Any) -> None:
            owner: Any = real_target if _is_foreign(function) else super()
            owner.insert_user_function(function, *rest, **options)

        def load_additional_registries(self) -> None:
            super().load_additional_registries()
            if not IS_NUMBA_CUDA:
                self.install_registry(built_in_target.implementations)

        def get_function(self, function: Any, signature: Any, *rest: Any, **options: Any) -> Any:
            is_function = isinstance(function, types.Function)
            if _is_foreign(key := function.typing_key if is_function else function):
                self._defns[key] = real_target._defns[key]
            return super().get_function(function, signature, *rest, **options)

        def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
            if hasattr(value, "host_array") and isinstance(kind, types.Array):
                return _captured(self, builder, kind, value.host_array, is_constant=False)
            return super().get_constant_generic(builder, kind, value)

        def make_constant_array(self, builder: Any, kind: Any, array: np.ndarray) -> Any:
            return _captured(self, builder, kind, array.copy(order="A"), is_constant=True)

    typing_context = TypingContext()
    return typing_context, TargetContext(typing_context)


def _is_foreign(function: Any) -> bool:
    """Whether it comes from `cuda.declare_device`."""
    return type(function).__name__ == "ExternFunction"


def is_private(context: Any) -> bool:
    return isinstance(context, type(contexts()[1]))


def populate(context: Any, array: Any, data: Any, shape: Any, strides: Any, itemsize: int) -> None:
    context.populate_array(
        array,
        data=data,
        shape=[_WORD(length) for length in shape],
        strides=[_WORD(stride) for stride in strides],
        itemsize=_WORD(itemsize),
        meminfo=None,
    )


def _captured(context: Any, builder: Any, kind: Any, array: np.ndarray, is_constant: bool) -> Any:
    structure = context.make_array(kind)(context, builder)
    captured = Captured(origin_of(builder).variable, array, is_constant)
    data = markers.address_of(builder, captured, structure.data.type)
    populate(context, structure, data, array.shape, array.strides, array.itemsize)
    return structure._getvalue()
