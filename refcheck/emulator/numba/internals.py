"""The private parts of Numba's two CUDA targets, under one set of names."""

import importlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import numba
from numba import cuda
from numba.core import types

from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import finish_loading

if numba.config.ENABLE_CUDASIM:
    raise UnsupportedError(
        "The emulator cannot run under Numba's simulator. Unset NUMBA_ENABLE_CUDASIM."
    )

finish_loading()

IS_NUMBA_CUDA = getattr(cuda, "implementation", "") == "NVIDIA"
COMPUTE_CAPABILITY = (9, 0)
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (numba.__file__, cuda.__file__, __file__)
)


def private_module(in_numba_cuda: str, built_in: str | None = None) -> Any:
    name = f"numba.cuda.{in_numba_cuda}"
    return importlib.import_module(name if IS_NUMBA_CUDA or not built_in else f"numba.{built_in}")


dispatchers = private_module("dispatcher")
nvvm_module = private_module("cudadrv.nvvm")
cgutils = private_module("cgutils", "core.cgutils")
cuda_target = private_module("descriptor").cuda_target
Dispatcher = dispatchers.CUDADispatcher
LaunchConfiguration = dispatchers._LaunchConfiguration
ForAll = dispatchers.ForAll
UfuncMechanism = private_module("vectorizers").CUDAUFuncMechanism
ArgumentHint = private_module("args").ArgHint
compiler_lock = private_module("core.compiler_lock", "core.compiler_lock").global_compiler_lock
_signatures = private_module("core.sigutils", "core.sigutils")
is_signature, normalize_signature = _signatures.is_signature, _signatures.normalize_signature
VOID = types.void
config = dispatchers.config

compiling = threading.local()
_DECLARED = "_refcheck_signatures"


def is_compiling() -> bool:
    return getattr(compiling, "active", False)


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def declare_signature(dispatcher: Any, arguments: Sequence[Any], result: Any) -> None:
    """Notes a signature that could not be compiled for a GPU, there being none."""
    vars(dispatcher).setdefault(_DECLARED, []).append((tuple(arguments), result))


def declared_signatures(dispatcher: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """The argument and result types given to `@cuda.jit`; empty for a lazy function."""
    if hasattr(dispatcher, _DECLARED) or dispatcher._can_compile:
        return getattr(dispatcher, _DECLARED, [])
    signatures = [overload.signature for overload in dispatcher.overloads.values()]
    return [(tuple(signature.args), signature.return_type) for signature in signatures]


def compiler_options() -> list[str]:
    """Those with which numba-cuda compiles linked CUDA C++."""
    own = os.path.dirname(cuda.__file__)
    extra = getattr(config, "CUDA_NVRTC_EXTRA_SEARCH_PATHS", None) or ""
    folders = own, os.path.join(own, "memory_management"), *filter(None, extra.split(":"))
    return [f"-I{folder}" for folder in folders]


def has_device_allocator() -> bool:
    return bool(getattr(config, "CUDA_ENABLE_NRT", False))
